import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DTYPES,
    assert_same,
    assert_same_bytes,
    batches,
    check_gradients,
    layouts,
    leaf,
    make,
    offsets_of,
    padded_reference,
)

from torch_ragged import constant_pad_nd, ops, rnn

sides = st.sampled_from(["left", "right"])


@given(batch=batches(), side=sides, fill=st.sampled_from([0, 3]), width=st.sampled_from([None, 0, 2, 45]))
def test_to_padded_matches_a_loop(device, batch, side, fill, width):
    values, offsets, items = batch(device)
    padded = ops.to_padded(values, offsets, fill, width, side=side, truncate=width in (0, 2))
    assert_same(padded, padded_reference(items, values, fill, width, side))


@given(batch=batches(), side=sides, layout=layouts, sized=st.booleans())
def test_from_padded_matches_a_loop(device, batch, side, layout, sized):
    values, offsets, items = batch(device)
    padded = make((len(items), 41, *values.shape[1:]), values.dtype, device, layout)
    kept = [p[: len(x)] if side == "right" else p[41 - len(x) :] for p, x in zip(padded, items, strict=True)]
    result = ops.from_padded(padded, offsets, len(values) if sized else None, side=side)
    assert_same(result, torch.cat([values[:0], *kept]))


def fill_with_each_operator(x, fill):
    """Each result ends in the fill value."""
    offsets = offsets_of([1], x.device)
    yield lambda: ops.to_padded(x, offsets, fill, 40)
    yield lambda: constant_pad_nd(x, (0, 40), fill)
    yield lambda: ops.pad_sequence([x.expand(2), x], True, fill)
    yield lambda: rnn.pad_packed_sequence(rnn.pack_sequence([x]), False, fill, 40)[0]


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *((dtype, 1) for dtype in DTYPES),
        (torch.int64, 2**62 + 1),
        (torch.int64, -(2**63)),
        (torch.uint64, 2**64 - 1),
        (torch.float32, -0.0),
        (torch.float16, float("-inf")),
        (torch.complex128, 1 + 2j),
    ],
    ids=str,
)
def test_fill_values_are_exact(device, dtype, fill):
    expected = torch.tensor([fill], dtype=dtype).to(device)
    for call in fill_with_each_operator(make((1,), dtype, device), fill):
        assert_same_bytes(call().flatten()[-1:], expected)


@pytest.mark.parametrize(("dtype", "fill"), [(torch.uint8, 300), (torch.int64, float("nan")), (torch.float32, 1j)])
def test_fill_values_that_do_not_fit_raise(device, dtype, fill):
    for call in fill_with_each_operator(make((1,), dtype, device), fill):
        with pytest.raises(RuntimeError, match=r"value = .* cannot be converted"):
            call()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("width", [None, 2])
def test_gradients(device, side, width):
    offsets, cut = offsets_of([3, 0, 1], device), width is not None
    check_gradients(lambda x: ops.to_padded(x, offsets, 1.5, width, side=side, truncate=cut), leaf(4, 2, device=device))
    check_gradients(lambda x: ops.from_padded(x, offsets, side=side, truncated=cut), leaf(3, width or 4, device=device))


def test_changing_saved_offsets_is_noticed(device):
    offsets = offsets_of([1, 2], device)
    padded = ops.to_padded(leaf(3, device=device), offsets)
    offsets[1] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        padded.sum().backward()


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 5, 2, 6], r"offsets\[1\] = 5 and offsets\[2\] = 2"),
        ([-1, 3, 4, 6], r"offsets\[0\] = -1"),
        ([1, 3, 4, 6], "must start at 0"),
        ([0, 3, 4, 5], r"6, but offsets\[3\] = 5"),
        ([0, 3, 4, 2**40], "must end at"),
        ([0, 2**62, -(2**63), 6], "must not decrease"),
        ([0, -(2**40), 2**40, 6], "must not decrease"),
    ],
)
def test_bad_offsets_raise(device, rejects_contents, offsets, message):
    offsets, values = torch.tensor(offsets, device=device), make((6, 2), device=device)
    for call in (
        lambda: ops.to_padded(values, offsets),
        lambda: ops.to_padded(values, offsets, 0, 6, side="left"),
        lambda: ops.from_padded(values.expand(3, 6, 2), offsets, 6),
    ):
        with rejects_contents(message):
            call()


def test_items_that_are_too_long_raise(device, rejects_contents):
    offsets = offsets_of([1, 3], device)
    with rejects_contents("item 1 has 3 rows, but max_length is 2"):
        ops.to_padded(make((4,), device=device), offsets, 0, 2)
    with rejects_contents(r"item 1 has 3 rows, but padded.size\(1\) is 2"):
        ops.from_padded(make((2, 2), device=device), offsets)


def test_bad_arguments_raise(device):
    values, offsets = make((4, 2), device=device), offsets_of([1, 3], device)
    for message, call in {
        "int64 or int32, but is Float": lambda: ops.to_padded(values, offsets.float()),
        "offsets must be 1-D": lambda: ops.to_padded(values, offsets[None]),
        "leading 0": lambda: ops.to_padded(values, offsets[:0]),
        "no items, but there are 4 rows": lambda: ops.to_padded(values, offsets[:1]),
        "values must have at least 1 dims": lambda: ops.to_padded(values[0, 0], offsets),
        "max_length must not be negative, but is -1": lambda: ops.to_padded(values, offsets, 0, -1),
        "overflows int64": lambda: ops.to_padded(values, offsets, 0, 2**62),
        "side must be 'left' or 'right', but is 'top'": lambda: ops.to_padded(values, offsets, side="top"),
        "offsets describes 2 items": lambda: ops.from_padded(values, offsets),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()


def test_strided_offsets(device):
    values, offsets = make((4,), device=device), offsets_of([1, 3], device)
    assert_same(ops.to_padded(values, offsets.repeat_interleave(2)[::2]), ops.to_padded(values, offsets))


@pytest.mark.parametrize("row", [(), (7,), (100_003,)])
def test_threads_share_items_and_rows(device, row):
    lengths = [1, 0, 2] if row == (100_003,) else [3, 50_001, 0, 7]
    values = make((sum(lengths), *row), torch.int16, device)
    padded = ops.to_padded(values, offsets_of(lengths, device), 258)
    assert_same(padded, padded_reference(values.split(lengths), values, 258))
    assert_same(ops.from_padded(padded, offsets_of(lengths, device)), values)
