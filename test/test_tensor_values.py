"""Values and dtypes at the edges, against those of dense items."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, assert_same_training, each_alone, leaf, offsets_of
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ragged as nested
from torch_ragged.tensor import registry


@pytest.mark.parametrize(
    "function", [lambda x: x.std(1), lambda x: x.std((1, 2), correction=0), lambda x: torch.std_mean(x, 1)[0]]
)
def test_std_in_float16_where_the_variance_overflows(device, function):
    items = [torch.linspace(-2000, 3000, 2 * n, device=device).view(n, 2).half() for n in (3, 9, 2)]
    expected = torch.stack(each_alone(function, items))
    assert expected.isfinite().all() and (expected > 256).all()
    assert_close(function(nested.nested_tensor(items)), expected)


@pytest.fixture
def cuda_autocast():
    """torch.autocast turns itself off on a machine without a GPU."""
    before = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)
    yield
    torch.set_autocast_enabled("cuda", before)


UNDER_AUTOCAST = {
    "sum": lambda x: x.sum(1),
    "sum with a dtype": lambda x: x.sum(1, dtype=torch.float16),
    "prod": lambda x: x.prod(1),
    "cumsum": lambda x: x.cumsum(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "norm": lambda x: x.norm(dim=1),
    "vector_norm": lambda x: torch.linalg.vector_norm(x, dim=1),
    "mean": lambda x: x.mean(1),
    "amax": lambda x: x.amax(1),
}


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_dtypes_under_cuda_autocast(cuda_autocast, name):
    with FakeTensorMode(shape_env=ShapeEnv()):
        dense = torch.empty(2, 3, 4, dtype=torch.float16, device="cuda")
        values, offsets = dense.new_empty(5, 4), dense.new_empty(3, dtype=torch.int64)
        x = nested.nested_tensor_from_jagged(values, offsets, max_seqlen=3)
        assert dense.sum(1).dtype == torch.float32
        assert UNDER_AUTOCAST[name](x).dtype == UNDER_AUTOCAST[name](dense).dtype


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("zeros", [[], [1], [0, 2, 5]])
def test_the_gradient_of_complex_prod_under_a_dispatch_mode(device, zeros):
    lengths = [3, 0, 1, 4]
    values, weights = leaf(8, 2, device=device, dtype=torch.complex128), torch.randn(4, 2, dtype=torch.complex128)
    values.detach()[zeros] = 0
    expected = torch.stack([x.prod(0) for x in values.split(lengths)])
    with PassThrough():
        actual = nested.nested_tensor_from_jagged(values, offsets_of(lengths, device)).prod(1)
        gradient = torch.autograd.grad(actual, values, weights.to(device))
    assert_close(actual, expected)
    assert_close(gradient, torch.autograd.grad(expected, values, weights.to(device)))


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_argmax_of_a_transposed_batch_counts_in_the_order_of_its_dims(device, name):
    lengths = [3, 1, 4]
    for place in range(2 * sum(lengths)):
        values = torch.zeros(sum(lengths), 2, device=device)
        values.view(-1)[place] = 1 if name == "argmax" else -1
        x = nested.nested_tensor_from_jagged(values, offsets_of(lengths, device)).transpose(1, 2)
        flat = torch.cat([item.T.flatten() for item in values.split(lengths)])
        assert_same(getattr(x, name)(), getattr(flat, name)())


@pytest.mark.parametrize("count_include_pad", [True, False])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(2, 2, 0), (3, 2, 0), (3, 2, 1), (4, 3, 2), (3, 3, 1)])
def test_integer_avg_pool_with_ceil_mode(kernel, stride, padding, count_include_pad):
    items = [torch.randint(-99, 100, (3, n)) for n in (4, 5, 9, 6, 7)]

    def pool(x):
        return F.avg_pool1d(x, kernel, stride, padding, True, count_include_pad)

    assert_same_training(pool(nested.nested_tensor(items)), each_alone(pool, items), [], tolerance=0)


def test_a_rule_for_a_misspelt_name_is_refused():
    before = dict(registry.RULES)
    with pytest.raises(ValueError, match="no function named 'sofmax'"):
        registry.rule("relu sofmax")(lambda func, x: x)
    assert before == registry.RULES
