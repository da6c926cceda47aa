"""The operators that copy runs and blocks of rows, and attention's mask in blocks, against loops."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, assert_same_training, batches, check_gradients, leaf, lengths_lists, make, offsets_of

from torch_ragged import ops

nonempty = lengths_lists.map(lambda sizes: [n + 1 for n in sizes])


def joined(items, like):
    return torch.cat([like[:0], *items])


def rows_or_fill(item, rows, fill=0):
    blank = item.new_full((1, *item.shape[1:]), fill)
    return joined([item[row : row + 1] if 0 <= row < len(item) else blank for row in rows], item)


def numbers(low, high, count):
    return torch.randint(low, high, (count,)).tolist()


def index(entries, device):
    return torch.tensor(entries, dtype=torch.int64, device=device)


@given(batch=batches(), count=st.integers(0, 9), knows_total=st.booleans())
def test_take_windows(device, batch, count, knows_total):
    values = batch(device)[0]
    windows = [sorted(numbers(0, len(values) + 1, 2)) for _ in range(count)]
    expected = [values[start:stop] for start, stop in windows]
    starts, offsets = index([start for start, _ in windows], device), offsets_of(map(len, expected), device)
    total = sum(map(len, expected)) if knows_total else None
    assert_same(ops.take_windows(values, starts, offsets, total), joined(expected, values))


@given(batch=batches(), step=st.sampled_from([1, 1, 2, 7, -1, -3, 2**62, -(2**62)]), has_firsts=st.booleans())
def test_take_steps(device, batch, step, has_firsts):
    values, offsets, items = batch(device)
    lengths, firsts = numbers(0, 7, len(items)), numbers(-4, 9, len(items)) if has_firsts else [0] * len(items)
    expected = [
        rows_or_fill(x, [first + p * step for p in range(n)])
        for x, first, n in zip(items, firsts, lengths, strict=True)
    ]
    given_firsts = index(firsts, device) if has_firsts else None
    actual = ops.take_steps(values, offsets, offsets_of(lengths, device), given_firsts, step)
    assert_same(actual, joined(expected, values))


@given(batch=batches(), shift=st.integers(-6, 6) | st.sampled_from([2**63 - 1, -(2**63)]))
def test_shift_items(device, batch, shift):
    values, offsets, items = batch(device)
    lengths = numbers(0, 9, len(items))
    expected = [rows_or_fill(x, [p - shift for p in range(n)], 101) for x, n in zip(items, lengths, strict=True)]
    assert_same(ops.shift_items(values, offsets, offsets_of(lengths, device), shift, 101), joined(expected, values))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("left", [0, 1, 2])
def test_extend_items_pads_as_torch_does(device, mode, left):
    lengths, rights = [3, 7, 4, 40], [2, 0, 3, 17]
    values = leaf(sum(lengths), 3, device=device)
    expected = [F.pad(x.T, (left, right), mode).T for x, right in zip(values.split(lengths), rights, strict=True)]
    actual = ops.extend_items(values, offsets_of(lengths, device), offsets_of(map(len, expected), device), left, mode)
    assert_same_training(actual, torch.cat(expected), [values])


@given(batch=batches(lengths=nonempty), bins=st.sampled_from([1, 2, 3, 7]))
def test_bin_items(device, batch, bins):
    values, offsets, items = batch(device)
    edges = [(x, b * len(x) // bins, math.ceil((b + 1) * len(x) / bins)) for x in items for b in range(bins)]
    expected = [x[start:stop] for x, start, stop in edges]
    rows, bin_offsets, firsts = ops.bin_items(values, offsets, bins)
    assert_same(rows, joined(expected, values))
    assert bin_offsets.diff().tolist() == list(map(len, expected))
    assert firsts.tolist() == [start for _, start, _ in edges]


def test_the_means_of_bins_are_adaptive_pooling(device):
    lengths = [1, 7, 3, 10]
    values = leaf(sum(lengths), 2, device=device)
    rows, offsets, _ = ops.bin_items(values, offsets_of(lengths, device), 3)
    expected = torch.cat([F.adaptive_avg_pool1d(x.T, 3).T for x in values.split(lengths)])
    assert_same_training(ops.mean(rows, offsets), expected, [values])


@given(batch=batches(lengths=nonempty.filter(len)), count=st.integers(0, 6), rank=st.integers(1, 3))
def test_take_blocks(device, batch, count, rank):
    values = batch(device)[0]
    starts, sizes, strides, rows = [], [], [], []
    for _ in range(count):
        size, stride = numbers(0, 5, rank), numbers(-3, 6, rank)
        steps = [sum(map(math.prod, zip(at, stride, strict=True))) for at in itertools.product(*map(range, size))]
        low, high = min(steps, default=0), max(steps, default=0)
        if high - low < len(values):
            (start,) = numbers(-low, len(values) - high, 1)
            starts.append(start), sizes.append(size), strides.append(stride)
            rows += [start + step for step in steps]
    sizes, strides = (index(table, device).view(-1, rank) for table in (sizes, strides))
    assert_same(ops.take_blocks(values, index(starts, device), sizes, strides), rows_or_fill(values, rows))


def test_take_blocks_transposes_flips_and_broadcasts(device):
    values = leaf(12, 2, device=device)
    first, second, third = values[:6].view(2, 3, 2), values[6:10].view(2, 2, 2), values[10:].view(1, 2, 2)
    expected = [first.transpose(0, 1), second.flip(1), third.expand(3, -1, -1)]
    tables = [0, 7, 10], [[3, 2], [2, 2], [3, 2]], [[1, 3], [2, -1], [0, 1]]
    actual = ops.take_blocks(values, *(index(table, device) for table in tables))
    assert_same_training(actual, torch.cat([x.flatten(0, 1) for x in expected]), [values])


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, o: ops.take_windows(x, o.new_tensor([0, 3, 6]), o), id="disjoint windows"),
        pytest.param(lambda x, o: ops.take_windows(x, o.new_tensor([2, 0, 2]), o), id="overlapping windows"),
        pytest.param(lambda x, o: ops.take_steps(x, o, o * 2, None, 2), id="steps"),
        pytest.param(lambda x, o: ops.take_steps(x, o, o, o.new_tensor([3, 1, 0]), -2), id="steps back"),
        pytest.param(lambda x, o: ops.shift_items(x, o, o * 2, 2, 1.5), id="shift right"),
        pytest.param(lambda x, o: ops.shift_items(x, o, o, -1), id="shift left"),
        pytest.param(lambda x, o: ops.extend_items(x, o, o * 2, 1, "circular"), id="extend"),
        pytest.param(lambda x, o: ops.bin_items(x, o, 2)[0], id="bins"),
        pytest.param(
            lambda x, o: ops.take_blocks(x, o[:2], o.new_tensor([[2, 3], [2, 2]]), o.new_tensor([[0, 2], [-1, 1]])),
            id="blocks",
        ),
    ],
)
def test_gradients(device, function):
    offsets = offsets_of([3, 3, 1], device)
    check_gradients(lambda x: function(x, offsets), leaf(7, 2, device=device))


@pytest.mark.parametrize("kind", ["bool", "bias"])
@pytest.mark.parametrize("mask_heads", [1, 2])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_with_a_mask_in_blocks(device, kind, mask_heads, is_causal):
    queries, keys = [3, 0, 1, 37, 2], [4, 2, 1, 70, 1]
    q, k, v = (leaf(sum(lengths), 2, 4, device=device) for lengths in (queries, keys, keys))
    masks = [leaf(mask_heads, t, s, device=device) for t, s in zip(queries, keys, strict=True)]
    if kind == "bool":  # every query sees the first key
        masks = [(mask > 0) | (torch.arange(mask.shape[2], device=device) == 0) for mask in masks]

    def alone(q, k, v, mask):
        scores = torch.einsum("thd,shd->hts", q, k) / 2
        scores = scores.masked_fill(~mask, -math.inf) if kind == "bool" else scores + mask
        if is_causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        return torch.einsum("hts,shd->thd", scores.softmax(-1), v)

    expected = torch.cat(list(map(alone, q.split(queries), k.split(keys), v.split(keys), masks)))
    blocks, offsets = torch.cat([x.flatten(1) for x in masks], 1), [offsets_of(n, device) for n in (queries, keys)]
    actual = ops.attention(q, k, v, *offsets, blocks, is_causal=is_causal, mask_in_blocks=True)
    assert_same_training(actual, expected, [q, k, v, *masks * (kind == "bias")])


def attend_in_blocks(mask, offsets):
    x = make((4, 2, 2), device=offsets.device)
    return ops.attention(x, x, x, offsets, offsets, mask, mask_in_blocks=True)


def test_bad_arguments_raise(device):
    values, offsets = make((4, 2), device=device), offsets_of([3, 1], device)
    table = index([[1, 1], [1, 1]], device)
    for message, call in {
        "there are 2 items, but 3 first rows": lambda: ops.take_windows(values, offsets, offsets),
        "the step cannot be 0": lambda: ops.take_steps(values, offsets, offsets, step=0),
        "describes 2 items, but new_offsets 1": lambda: ops.shift_items(values, offsets, offsets[::2]),
        "mode must be .* but is 'constant'": lambda: ops.extend_items(values, offsets, offsets, 0, "constant"),
        "bins must be from 1": lambda: ops.bin_items(values, offsets, 0),
        r"strides has \[2, 1\]": lambda: ops.take_blocks(values, offsets[:2], table, table[:, :1]),
        r"must have the shape \(heads, pairs\)": lambda: attend_in_blocks(None, offsets),
        "with mask_in_blocks": lambda: attend_in_blocks(values.new_zeros(10), offsets),
        "must have 1 or 2 heads": lambda: attend_in_blocks(values.new_zeros(3, 10), offsets),
    }.items():
        with pytest.raises((RuntimeError, ValueError), match=message):
            call()


def test_bad_contents_raise(device, rejects_contents):
    values, offsets = make((4, 2), device=device), offsets_of([3, 1], device)
    sizes = index([[1, 2], [2, 1]], device)
    for message, call in {
        "item 1, which starts at row 3, leaves the 4 rows": lambda: ops.take_blocks(values, offsets[:2], sizes, sizes),
        "item 0, which starts at row 0, leaves": lambda: ops.take_blocks(values, offsets[:2], sizes, -sizes),
        "bin_items": lambda: ops.bin_items(values, offsets_of([4, 0], device), 2),
        "the items' pairs": lambda: attend_in_blocks(values.new_zeros(1, 9), offsets),
    }.items():
        with rejects_contents(message):
            call()
