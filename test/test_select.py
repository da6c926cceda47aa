import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import SAMPLES, Inputs
from support import assert_same, batches, check_gradients, leaf, lengths_lists, make, offsets_of
from torch.utils._pytree import tree_leaves

from torch_ragged import constant_pad_nd, ops

ON_OFFSETS = {name for name in SAMPLES if "offsets" in inspect.signature(getattr(ops, name)).parameters}
bounds = st.none() | st.integers(-20, 20) | st.sampled_from([2**63 - 1, -(2**63)])
nonempty = lengths_lists.map(lambda sizes: [n + 1 for n in sizes])


def joined(items, like):
    return torch.cat([like[:0], *items]), offsets_of(map(len, items), like.device)


def sliced(item, *bounds):
    return item[list(range(len(item))[slice(*bounds)])]


@settings(max_examples=settings().max_examples * 3)
@given(batch=batches(), start=bounds, stop=bounds, step=st.sampled_from([1, 1, 2, 7, -1, -3, 2**62, -(2**63)]))
def test_slice_follows_pythons_rules(device, batch, start, stop, step):
    values, offsets, items = batch(device)
    assert_same(
        ops.slice(values, offsets, start, stop, step), joined([sliced(x, start, stop, step) for x in items], values)
    )
    starts = torch.randint(-9, 9, (len(items),), device=device)
    expected = [sliced(x, first, stop, step) for x, first in zip(items, starts.tolist(), strict=True)]
    assert_same(ops.slice(values, offsets, starts, stop, step), joined(expected, values))


@given(batch=batches(), shift=st.integers(-50, 50))
def test_flip_and_roll(device, batch, shift):
    values, offsets, items = batch(device)
    assert_same(ops.flip(values, offsets), joined([x.flip(0) for x in items], values)[0])
    assert_same(ops.roll(values, offsets, shift), joined([x.roll(shift, 0) for x in items], values)[0])


@given(batch=batches())
def test_pick_items_and_keep_rows(device, batch):
    values, offsets, items = batch(device)
    index = torch.randint(-len(items), max(len(items), 1), (2 * len(items),), device=device)
    assert_same(ops.pick_items(values, offsets, index), joined([items[i] for i in index], values))
    mask = torch.rand(len(items), device=device) < 0.5
    assert_same(ops.pick_items(values, offsets, mask), joined([items[i] for i in mask.nonzero()], values))
    mask = torch.rand(len(values), device=device) < 0.5
    kept = [x[mask[start : start + len(x)]] for x, start in zip(items, offsets, strict=False)]
    assert_same(ops.keep_rows(values, offsets, mask), joined(kept, values))


@pytest.mark.parametrize("index", [[], [1], [3, 1, 0, 2, 4], [4, 0], [2, 2, 0, -3], [1, 1]])
@pytest.mark.parametrize("row", [(), (0,), (5000,)])
def test_the_gradient_of_picked_items(device, index, row):
    lengths = [7, 0, 30, 1, 12]
    values = torch.randn(sum(lengths), *row, device=device, requires_grad=True)
    chosen = torch.tensor(index, dtype=torch.int64, device=device)
    picked, _ = ops.pick_items(values, offsets_of(lengths, device), chosen)
    expected, _ = joined([values.split(lengths)[i] for i in index], values)
    grad = torch.randint_like(picked, 100)  # exact in any order of addition
    assert_same(torch.autograd.grad(picked, values, grad), torch.autograd.grad(expected, values, grad))


@pytest.mark.parametrize("width", [1, 5, 32, 50])
def test_threads_share_the_gradient_of_one_long_gather(width):
    values = torch.randn(40_000, width, requires_grad=True)
    index, grad = torch.randint(40_000, (50_000, width)), torch.randint(100, (50_000, width)).float()
    ours = ops.gather(values, offsets_of([40_000]), index, offsets_of([50_000]))
    assert_same(torch.autograd.grad(ours, values, grad), torch.autograd.grad(values.gather(0, index), values, grad))


@given(batch=batches(lengths=nonempty.filter(len)), whole_rows=st.booleans())
def test_gather_and_select(device, batch, whole_rows):
    values, offsets, items = batch(device)
    row = () if whole_rows else values.shape[1:]
    indices = [torch.randint(len(x), (i % 4, *row), device=device) for i, x in enumerate(items)]
    expected = [x[i] if whole_rows else x.gather(0, i) for x, i in zip(items, indices, strict=True)]
    assert_same(ops.gather(values, offsets, *ops.nested_tensor(indices)), torch.cat(expected))
    for index in (0, -1):
        assert_same(ops.select(values, offsets, index), torch.stack([x[index] for x in items]))
    assert_same(ops.select(values, offsets, offsets.diff() // 2), torch.stack([x[len(x) // 2] for x in items]))


@pytest.mark.parametrize("index_shape", [(3,), (3, 0)])
def test_gather_of_rows_without_elements(device, index_shape):
    values, index = leaf(5, 0, device=device), torch.zeros(index_shape, dtype=torch.int64, device=device)
    result = ops.gather(values, offsets_of([2, 3], device), index, offsets_of([1, 2], device))
    assert_same((result, *torch.autograd.grad(result.sum(), values)), (values[:3], values))


@given(batch=batches(lengths=nonempty), pads=st.sampled_from([(0, 0), (2, 3), (-1, 2), (3, -1), (-1, 0)]))
def test_pad_items(device, batch, pads):
    values, offsets, items = batch(device)
    expected = [constant_pad_nd(x, (0, 0) * (x.dim() - 1) + pads, 101) for x in items]
    assert_same(ops.pad_items(values, offsets, *pads, 101), joined(expected, values))


@given(batch=batches(), others=st.sampled_from([0, 1, 2, 40]))
def test_cat_items(device, batch, others):
    values, offsets, items = batch(device)
    parts = [(values, offsets)]
    for _ in range(others):
        lengths = torch.randint(3, (len(items),)).tolist()
        parts.append((make((sum(lengths), *values.shape[1:]), values.dtype, device), offsets_of(lengths, device)))
    expected = [torch.cat([v[o[i] : o[i + 1]] for v, o in parts]) for i in range(len(items))]
    assert_same(ops.cat_items(*zip(*parts, strict=True)), joined(expected, values))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, o: ops.slice(x, o, 1, None)[0],
        lambda x, o: ops.slice(x, o, -1, 0, -1)[0],
        lambda x, o: ops.slice(x, o, o[1:] % 2, None, 2)[0],
        lambda x, o: ops.slice(x, o, None, None, -2)[0],
        lambda x, o: ops.select(x, o, -1),
        lambda x, o: ops.gather(x, o, torch.zeros_like(x, dtype=torch.int64), o),
        lambda x, o: ops.gather(x, o, ops.positions(o) // 2, o),
        lambda x, o: ops.pick_items(x, o, o.new_tensor([2, 0, 2]))[0],
        lambda x, o: ops.keep_rows(x, o, ops.positions(o) != 1)[0],
        lambda x, o: ops.pad_items(x, o, -1, 2, 1.5)[0],
        lambda x, o: ops.cat_items([x, x[:3] * 2, x], [o, o.new_tensor([0, 2, 2, 3]), o])[0],
        lambda x, o: ops.roll(x, o, 2),
        ops.flip,
    ],
)
def test_gradients(device, function):
    check_gradients(lambda x: function(x, offsets_of([3, 1, 4], device)), leaf(8, 2, device=device))


@pytest.mark.parametrize("row", [(), (5,)])
def test_threads_share_a_long_gather_and_its_gradient(device, row):
    values, offsets = leaf(50_003, *row, device=device), offsets_of([3, 50_000], device)
    index = torch.randint(50_000, (70_000, *row), device=device)
    result, expected = ops.gather(values, offsets, index, offsets_of([0, 70_000], device)), values[3:].gather(0, index)
    assert_same(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, values, expected) for y in (result, expected)))


def test_indices_out_of_range_name_the_item(device, rejects_contents):
    values, offsets = make((4, 2), device=device), offsets_of([3, 1], device)
    for message, call in [
        ("index 1 is out of range for item 1, which has 1 rows", lambda: ops.select(values, offsets, 1)),
        ("index -2 is out of range for item 1", lambda: ops.select(values[:, 0], offsets, -2)),
        ("index -1 is out of range for item 0", lambda: ops.gather(values, offsets, -values.long().sign(), offsets)),
        ("item 1 has 1 rows, but needs at least 2", lambda: ops.pad_items(values, offsets, 5, -2)),
        ("index 3 is out of bounds", lambda: ops.pick_items(values, offsets, offsets[:2])),
    ]:
        with rejects_contents(message):
            call()


def test_nothing_pads(device):
    """The padded form of this batch would have 10^11 elements."""
    inputs = Inputs(5, device)
    inputs.lengths = [1] * 100_000 + [10**6]
    inputs.items, inputs.total = len(inputs.lengths), sum(inputs.lengths)
    inputs.offsets, inputs.values = offsets_of(inputs.lengths, device), inputs.leaf(inputs.total, 3)
    for name in sorted(ON_OFFSETS - {"to_padded", "from_padded"}):
        result = tree_leaves(getattr(ops, name)(*SAMPLES[name](inputs)))[0]
        assert result.numel() <= 8 * inputs.total
        if result.requires_grad:
            result.sum().real.backward()


def test_bad_arguments_raise(device):
    values, offsets = make((4, 2), device=device), offsets_of([3, 1], device)
    for message, call in {
        "step must not be 0": lambda: ops.slice(values, offsets, step=0),
        "one number for each of the 2 items": lambda: ops.slice(values, offsets, offsets),
        "mask must cover the 2 items": lambda: ops.pick_items(values, offsets, offsets > 0),
        r"mask must be bool of shape \[4\]": lambda: ops.keep_rows(values, offsets, offsets > 0),
        "batch 0 has 2 items, but batch 1 has 1": lambda: ops.cat_items([values] * 2, [offsets, offsets[::2]]),
        "overflows int64": lambda: ops.pad_items(values, offsets, 2**62, 2**62),
    }.items():
        with pytest.raises((RuntimeError, ValueError, IndexError), match=message):
            call()


@pytest.mark.parametrize("name", sorted(ON_OFFSETS))
@pytest.mark.parametrize("fault", [2**40, -(2**40), 0])
def test_every_operator_rejects_bad_offsets(device, rejects_contents, name, fault):
    inputs = Inputs(5, device)
    arguments = SAMPLES[name](inputs)
    inputs.offsets[3] = fault
    with rejects_contents("must not decrease"):
        getattr(ops, name)(*arguments)


def test_the_gradient_of_gather_in_deterministic_mode(device):
    values, offsets = leaf(9, 2, device=device), offsets_of([3, 2, 4], device)
    index = torch.tensor([[0, 0], [0, 2], [0, 2], [1, 1], [1, 0], [3, 3], [3, 3], [0, 3], [3, 1]], device=device)
    torch.use_deterministic_algorithms(True)
    try:
        for own in (index, index[:, 0]):
            check_gradients(lambda x, own=own: ops.gather(x, offsets, own, offsets), values)
    finally:
        torch.use_deterministic_algorithms(False)
