import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import WIDTHS, assert_same, check_gradients, layouts, leaf, make

from torch_ragged import constant_pad_nd


def crop_then_pad(x, pad, value):
    for dim, (left, right) in zip(range(x.dim() - 1, -1, -1), zip(pad[::2], pad[1::2], strict=True), strict=False):
        x = x.narrow(dim, max(-left, 0), x.size(dim) + min(left, 0) + min(right, 0))
        edges = [x.new_full((*x.shape[:dim], max(n, 0), *x.shape[dim + 1 :]), value) for n in (left, right)]
        x = torch.cat([edges[0], x, edges[1]], dim)
    return x


def moving_strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()]


@settings(max_examples=settings().max_examples * 8)
@given(
    shape=st.lists(st.sampled_from([0, 1, 2, 3, 3, 4, 9]), max_size=5),
    dtype=st.sampled_from(WIDTHS),
    layout=layouts,
    data=st.data(),
)
def test_matches_cropping_then_padding(device, shape, dtype, layout, data):
    x = make(shape, dtype, device, layout)
    if x.dim() == 4 and data.draw(st.booleans()):
        x = x.contiguous(memory_format=torch.channels_last)
    count = 2 * data.draw(st.integers(0, len(shape)))
    pad = data.draw(st.lists(st.sampled_from([0, 0, 0, 1, 2, -1, -1, -2]), min_size=count, max_size=count))
    if any(n + min(a, 0) + min(b, 0) < 0 for n, a, b in zip(shape[::-1], pad[::2], pad[1::2], strict=False)):
        for tensor in (x, x.to("meta")):
            with pytest.raises(RuntimeError, match="to a negative size"):
                constant_pad_nd(tensor, pad)
        return
    result, meta = (
        constant_pad_nd(x, pad, 101),
        constant_pad_nd(torch.empty_strided(shape, x.stride(), device="meta"), pad),
    )
    assert_same(result, crop_then_pad(x, pad, 101))
    assert (meta.shape, moving_strides(meta)) == (result.shape, moving_strides(result))
    if result.numel():
        assert moving_strides(result) == moving_strides(torch.constant_pad_nd(x, pad))


def test_cropping_to_size_zero(device):
    x = leaf(5, 3, device=device)
    result = constant_pad_nd(x, (-1, -2, 1, 1))
    assert result.shape == constant_pad_nd(x.to("meta"), (-1, -2, 1, 1)).shape == (7, 0)
    assert_same(torch.autograd.grad(result.sum(), x)[0], torch.zeros_like(x))


@pytest.mark.compiles
@pytest.mark.parametrize("dynamic", [False, True])
def test_cropping_to_size_zero_compiled(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(constant_pad_nd, fullgraph=True, dynamic=dynamic)
    assert compiled(make((5, 3), device=device), (-1, -2, 1, 1)).shape == (7, 0)
    with pytest.raises(RuntimeError, match="to a negative size"):
        compiled(make((5, 3), device=device), (-2, -2, 1, 1))


@pytest.mark.parametrize(
    ("pad", "message"),
    [
        ((1,), "must be even"),
        ((0,) * 6, "no more than twice"),
        ((2**63 - 1, 1), "overflows int64"),
        ((2**40,) * 4, "overflows int64"),
        ((-(2**62), -(2**62)), "negative size"),
        ((-(2**63), -(2**63)), "overflows int64"),
    ],
)
def test_bad_pads_raise(device, pad, message):
    with pytest.raises(RuntimeError, match=message):
        constant_pad_nd(make((2, 3), device=device), pad)


@pytest.mark.parametrize("pad", [(1, 2), (-1, 2, 1, -1), (-3, 1), ()])
def test_gradients(device, pad):
    check_gradients(lambda x: constant_pad_nd(x, pad, 2.0), leaf(2, 3, device=device))
