"""Rules that compute a function in their own way must still follow torch on inf, nan, ties, overflow and autocast."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from support import each_alone
from torch.testing import assert_close

import torch_ragged as nested

ITEMS = [[1, -inf, 3, 4], [nan, 1, nan, 2, 2, 0], [1, 1, 1, inf, 5], [2, 2, 1, 2], [nan] * 4]


def image(x):
    return torch.stack([x, x + 1], 1)[:, None]


def volume(x):
    return x[:, None, None, None].expand(-1, 1, 2, 2, -1)


# Of (1, T).
FUNCTIONS = {
    "area": lambda x: F.interpolate(x[:, None], 2, mode="area"),
    "same size": lambda x: F.interpolate(x[:, None], x.size(1), mode="linear"),
    "antialias": lambda x: F.interpolate(image(x), (2, 2), mode="bilinear", antialias=True),
    "adaptive mean": lambda x: F.adaptive_avg_pool2d(image(x), (None, 2)),
    "max_pool": lambda x: torch.cat(F.max_pool1d(x[:, None], 3, 1, 1, return_indices=True), 1),
    "adaptive maximum": lambda x: F.adaptive_max_pool2d(image(x), 1),
    "adaptive indices": lambda x: torch.cat(F.adaptive_max_pool1d(x[:, None], 2, return_indices=True), 1),
    "lp_pool": lambda x: F.lp_pool1d(x[:, None], 1, 2),
    "cdist of maxima": lambda x: torch.cdist(torch.stack([x, x], 2), torch.zeros(1, 1, 2), inf),
    "cdist of counts": lambda x: torch.cdist(torch.stack([x, x], 2), torch.zeros(1, 1, 2), 0),
    "median": lambda x: torch.stack([x.median(), x.nanmedian()])[None],
    "fft": lambda x: torch.view_as_real(torch.fft.fft(x.nan_to_num(0, 0, 0), norm="ortho")),
    "trapezoid": lambda x: torch.trapezoid(x.nan_to_num(0, 0, 0).byte() * 50),
}
UNDER_AUTOCAST = {
    "avg_pool3d": lambda x: F.avg_pool3d(volume(x), 2),
    "max_pool3d": lambda x: F.max_pool3d(volume(x), 2),
    "max_pool3d with indices": lambda x: F.max_pool3d(volume(x), 2, return_indices=True)[0],
    "lp_pool3d": lambda x: F.lp_pool3d(volume(x), 2, 2),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(volume(x), 2),
    "adaptive_max_pool3d": lambda x: F.adaptive_max_pool3d(volume(x), 2),
    "trace": lambda x: (x.T * x).trace()[None],
    "vecdot": lambda x: torch.linalg.vecdot(x.float(), x),
    "quantile": lambda x: x.quantile(0.5, 1),
    "outer product": lambda x: torch.einsum("bi,bj->bij", x.float() / 3, x.float()),
    "inner": lambda x: torch.inner(x[0].float() / 3, x[0].float())[None],
    "product over one place": lambda x: x[..., None].float() @ torch.ones(1, 1, 3),
    "cross-entropy": lambda x: F.cross_entropy(x, x.argmin(1), reduction="none"),
    "reflection": lambda x: F.pad(volume(x), [1] * 6, "reflect"),
    "area": lambda x: F.interpolate(volume(x), 2, mode="area"),
    "local_response_norm": lambda x: F.local_response_norm(x[:, None], 2),
    "own bias": lambda x: F.linear(x.float(), x.float(), x[0, :1].float()),
}


def both_ways(function, items):
    batch = nested.as_nested_tensor(items)
    return list(nested.per_item(function, loop=False)(batch).unbind()), each_alone(function, items)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_inf_nan_and_ties(name):
    items = [torch.tensor(item, dtype=torch.float32, requires_grad=True) for item in ITEMS]
    results = both_ways(FUNCTIONS[name], items)
    assert_close(*results, equal_nan=True)
    if results[1][0].requires_grad:
        assert_close(*[torch.autograd.grad([y.sum() for y in ys], items) for ys in results], equal_nan=True)


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_autocast_gives_torchs_dtype(name):
    with torch.autocast("cpu"):
        results = both_ways(UNDER_AUTOCAST[name], [torch.arange(n, dtype=torch.bfloat16) for n in (4, 7)])
    assert_close(*results)


def test_autocast_reaches_a_call_without_a_rule():
    def convolved_with_itself(x):
        return F.conv1d(x[:, None], x[:, None], x[0, :1])

    items = [torch.arange(4.0), torch.ones(4)]
    with torch.autocast("cpu"):
        actual = nested.per_item(convolved_with_itself)(torch.stack(items))
        assert_close(list(actual.unbind()), each_alone(convolved_with_itself, items))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("end", [lambda n: n - 1, lambda n: 12], ids=["length", "constant"])
def test_linspace_hits_the_whole_numbers_that_torch_hits(dtype, end):
    def places(x):
        return torch.linspace(0, end(x.size(1)), x.size(1), dtype=dtype).long()[None]

    assert_close(*both_ways(places, [torch.zeros(n) for n in range(1, 200)]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.avg_pool2d(image(x), 2, divisor_override=0), "divisor_override"),
        (lambda x: x.index_select(1, torch.tensor([-1])), "one is -1"),
        (lambda x: x.index_select(1, torch.tensor([[0]])), "must be a vector"),
        (lambda x: x.repeat_interleave(2, 1, output_size=3), "output_size"),
    ],
)
def test_what_torch_refuses_is_refused(function, message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        function(nested.nested_tensor([torch.ones(4), torch.ones(2)]))
