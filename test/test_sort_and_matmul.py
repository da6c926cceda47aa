import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, batches, check_gradients, layouts, leaf, make, offsets_of
from torch.testing import assert_close

from torch_ragged import ops

ORDERED = [
    getattr(torch, name)
    for name in "bool uint8 uint16 uint64 int8 int16 int32 int64 half bfloat16 float double".split()
]
lengths_lists = st.lists(st.sampled_from([0, 1, 2, 7, 9, 30, 100, 300, 1000]), min_size=1, max_size=5)


@settings(max_examples=settings().max_examples * 3)
@given(batch=batches(ORDERED, lengths_lists), descending=st.booleans(), k=st.sampled_from([0, 1, 3, 9, 70, 300]))
def test_sort_and_topk_match_a_stable_sort(device, batch, descending, k):
    values, offsets, _ = batch(device)
    if values.dtype.is_signed:
        values = values - 50
    if values.is_floating_point():
        for old, new in enumerate([torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0], 1):
            values = values.masked_fill(values == old, new)
    each = [
        item.sort(dim=0, descending=descending, stable=True) for item in values.cpu().split(offsets.diff().tolist())
    ]
    each = [(sorted_.to(device), order.to(device)) for sorted_, order in each]
    expected = tuple(map(torch.cat, zip(*each, strict=True)))
    assert_same(ops.sort(values, offsets, descending), expected)
    assert_same(ops.argsort(values, offsets, descending), expected[1])
    k = min(k, offsets.diff().min().item())
    best = tuple(torch.stack([part[:k] for part in column]) for column in zip(*each, strict=True))
    assert_same(ops.topk(values, offsets, k, descending), best)


def test_sort_gradients(device):
    offsets = offsets_of([3, 2, 4], device)
    check_gradients(lambda x: ops.sort(x, offsets)[0], leaf(9, 2, device=device))
    check_gradients(lambda x: ops.topk(x, offsets, 2)[0], leaf(9, device=device))


def test_topk_names_a_short_item(device, rejects_contents):
    with rejects_contents("item 1 has 1 rows, but needs at least 2"):
        ops.topk(make((4,), device=device), offsets_of([3, 1], device), 2)


sizes = st.sampled_from([0, 1, 3, 8, 16, 21, 70, 150])


@settings(max_examples=settings().max_examples * 2)
@given(
    lengths=lengths_lists,
    inner=sizes,
    columns=sizes,
    layout=layouts,
    dtype=st.sampled_from([torch.float, torch.double, torch.bfloat16, torch.cfloat]),
)
def test_products_match_each_item(device, lengths, inner, columns, layout, dtype):
    # Small whole numbers, whose products are exact in any order.
    shapes = (sum(lengths), inner), (len(lengths), inner, columns), (sum(lengths), columns)
    values, matrices, other = (make(shape, dtype, device, layout) for shape in shapes)
    offsets, wide = offsets_of(lengths, device), torch.cdouble if dtype.is_complex else torch.double
    items = values.to(wide).split(lengths)
    expected = torch.cat([x @ w for x, w in zip(items, matrices.to(wide), strict=True)])
    assert_close(ops.bmm(values, offsets, matrices), expected.to(dtype))
    expected = torch.stack([x.T @ y for x, y in zip(items, other.to(wide).split(lengths), strict=True)])
    assert_close(ops.bmm_transposed(values, offsets, other), expected.to(dtype))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integer_products_are_exact_and_wrap(device, dtype):
    lengths, info = [40, 0, 3, 17], torch.iinfo(dtype)
    values, matrices, other = (torch.randint(info.min, info.max, s, dtype=dtype) for s in [(60, 5), (4, 5, 3), (60, 3)])
    items, offsets = values.split(lengths), offsets_of(lengths, device)
    expected = torch.cat([x @ w for x, w in zip(items, matrices, strict=True)])
    assert_same(ops.bmm(values.to(device), offsets, matrices.to(device)).cpu(), expected)
    expected = torch.stack([x.T @ y for x, y in zip(items, other.split(lengths), strict=True)])
    assert_same(ops.bmm_transposed(values.to(device), offsets, other.to(device)).cpu(), expected)


@pytest.mark.parametrize(
    "lengths", [[3000] + [2] * 3000, list(range(600)), [2**n + 1 for n in range(13)] * 9], ids=["skewed", "even", "odd"]
)
def test_buckets_bound_the_padding_and_the_calls(lengths):
    values, matrices = make((sum(lengths), 4), torch.cfloat), make((len(lengths), 4, 4), torch.cfloat)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        ops.bmm(values, offsets_of(lengths), matrices)
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::bmm"]
    assert 1 < len(shapes) <= 2 * max(lengths).bit_length()
    assert sum(lengths) <= sum(items * rows for items, rows, _ in shapes) < 2 * sum(lengths)


@pytest.mark.parametrize("k", [2, 40])
def test_sorting_one_huge_item_among_small_ones(device, k):
    lengths = [50, 40_000, 41]
    values = make((sum(lengths), 4), device=device)
    expected = [item.sort(dim=0, descending=True, stable=True).indices[:k] for item in values.split(lengths)]
    assert_same(ops.topk(values, offsets_of(lengths, device), k)[1], torch.stack(expected))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_product_gradients(device, dtype):
    offsets = offsets_of([2, 0, 3], device)
    values, matrices, other = (leaf(*shape, device=device, dtype=dtype) for shape in [(5, 2), (3, 2, 3), (5, 3)])
    check_gradients(lambda x, w: ops.bmm(x, offsets, w), values, matrices)
    check_gradients(lambda x, y: ops.bmm_transposed(x, offsets, y), values, other)


def test_products_check_their_operands(device):
    values, offsets = make((5, 2), device=device), offsets_of([2, 3], device)
    with pytest.raises(RuntimeError, match=r"\(B, D, E\) with B = 2, but got \[5, 2\] and \[3, 2, 4\]"):
        ops.bmm(values, offsets, make((3, 2, 4), device=device))
    with pytest.raises(RuntimeError, match="one dtype"):
        ops.bmm_transposed(values, offsets, values.double())
