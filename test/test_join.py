import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DTYPES,
    WIDTHS,
    assert_same,
    assert_same_bytes,
    check_gradients,
    layouts,
    leaf,
    lengths_lists,
    make,
    offsets_of,
    row_shapes,
)

from torch_ragged import cat, ops, rnn

JOINS = [cat, ops.nested_tensor, ops.pad_sequence]


@given(lengths=lengths_lists.filter(len), row=row_shapes, dtype=st.sampled_from(WIDTHS), data=st.data())
def test_cat_matches_torch(device, lengths, row, dtype, data):
    dim = data.draw(st.integers(0, len(row)))
    items = [make((*row[:dim], n, *row[dim:]), dtype, device, data.draw(layouts)) for n in lengths]
    assert_same(cat(items, dim), torch.cat(items, dim))
    assert_same(cat(items, dim - len(row) - 1), torch.cat(items, dim))


@given(lengths=lengths_lists.filter(len), row=row_shapes, dtype=st.sampled_from(WIDTHS), data=st.data())
def test_nested_tensor_and_pad_sequence_match_torch(device, lengths, row, dtype, data):
    items = [make((n, *row), dtype, device, data.draw(layouts)) for n in lengths]
    assert_same(ops.nested_tensor(items), (torch.cat(items), offsets_of(lengths, device)))
    options = data.draw(st.tuples(st.booleans(), st.sampled_from([0, 7]), st.sampled_from(["left", "right"])))
    assert_same(rnn.pad_sequence(items, *options), torch.nn.utils.rnn.pad_sequence(items, *options))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(device, dtype):
    items = [make((n, 3), dtype, device) for n in (2, 0, 5)]
    assert_same_bytes(cat(items), torch.cat(items))
    assert_same_bytes(ops.nested_tensor(items)[0], torch.cat(items))


def test_dtypes_promote(device):
    items = [make((2, 3), dtype, device) for dtype in (torch.bool, torch.int32, torch.float16)]
    items.append(torch.empty(0, dtype=torch.float64, device=device))
    assert_same(cat(items, 1), torch.cat(items, 1))
    assert_same(ops.nested_tensor(items[:3])[0], torch.cat(items[:3]))


def test_conjugate_and_negative_views(device):
    x = torch.randn(3, 2, dtype=torch.complex64, device=device)
    for items in ([x.conj(), x], [x.conj().imag, x.real]):
        assert_same(cat(items), torch.cat(items))


@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("mixed", [False, True])
def test_memory_format_is_torchs(device, dim, mixed):
    items = [make((2, 3, 4, 5), device=device).contiguous(memory_format=torch.channels_last) for _ in range(3)]
    items[1] = items[1].contiguous() if mixed else items[1]
    assert_same(cat(items, dim), torch.cat(items, dim))
    assert cat(items, dim).stride() == torch.cat(items, dim).stride()


@pytest.mark.parametrize("shapes", [[(0,)], [(0,), (0,)], [(0, 3), (0, 3)], [(2, 0), (0,), (2, 0)], [(0,)] * 100])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_cat_of_nothing_but_empty_tensors(device, shapes, dim):
    items = [torch.empty(shape, device=device, requires_grad=True) for shape in shapes]
    result = cat(items, dim)
    assert_same(result, torch.cat(items, dim))
    assert [grad.shape for grad in torch.autograd.grad(result.sum(), items)] == shapes


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_cat_skips_a_1d_empty_on_any_dim(device, dim, position):
    items = [leaf(2, 3, 2, device=device), leaf(2, 3, 2, device=device)]
    expected = torch.cat(items, dim)
    items.insert(position, leaf(0, device=device))
    assert_same(cat(items, dim), expected)
    assert cat([item.to("meta") for item in items], dim).shape == expected.shape
    assert_same(torch.autograd.grad(cat(items, dim).sum(), items), [torch.ones_like(item) for item in items])


def test_empty_lists():
    for join in (cat, ops.pad_sequence):
        with pytest.raises(ValueError, match="expected a non-empty list of Tensors"):
            join([])
    assert_same(ops.nested_tensor([]), (torch.empty(0), torch.tensor([0])))


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2,), ()], r"zero-dimensional tensor \(at position 1\) cannot be concatenated"),
        ([(2, 3), (1, 3), (0, 4)], r"item 0 has shape \[2, 3\] and item 2 has shape \[0, 4\]"),
        ([(2, 3), (2,)], "same number of dimensions"),
    ],
)
def test_items_that_do_not_fit_are_named(device, meta, join, shapes, message):
    with pytest.raises(RuntimeError, match=message):
        join([torch.ones(shape, device="meta" if meta else device) for shape in shapes])


@pytest.mark.parametrize("join", JOINS)
def test_other_bad_items(device, join):
    x = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="item 1 must be a dense tensor"):
        join([x, x.to_sparse()])
    with pytest.raises(RuntimeError, match=f"item 0 is on {device}.* and item 1 is on meta"):
        join([x, x.to("meta")])
    with pytest.raises(RuntimeError, match="overflows int64"):
        join([x[:1].expand(2**62)] * 2)


def test_cat_rejects_a_dim_out_of_range(device):
    with pytest.raises(IndexError, match="but got 2"):
        cat([torch.ones(2, 2, device=device)], 2)


@pytest.mark.parametrize(
    "join",
    [
        lambda *items: cat(items),
        lambda *items: cat([item.T for item in items], -1),
        lambda *items: ops.nested_tensor(items)[0],
        lambda *items: ops.pad_sequence(items, False, 1.0),
        lambda *items: ops.pad_sequence(items, True, 1.0, "left"),
    ],
)
def test_gradients(device, join):
    check_gradients(join, leaf(2, 2, device=device), leaf(0, 2, device=device), leaf(3, 2, device=device))
    check_gradients(join, leaf(2, 2, device=device), leaf(1, 2, device=device, dtype=torch.complex128))


def test_torch_func_works_and_forward_mode_raises(device):
    x = make((3,), device=device)
    assert_same(torch.func.grad(lambda x: cat([x, x]).square().sum())(x), 4 * x)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: cat([x, x]), (x,), (x,))
