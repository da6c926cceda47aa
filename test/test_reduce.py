import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, batches, check_gradients, leaf, make, offsets_of, run_python
from torch.testing import assert_close

from torch_ragged import ops

FLOATS = [torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
COMPLEX = [torch.complex64]
# Each operator, the dense one, and the dtypes that both take.
REDUCTIONS = {
    "sum": (lambda x: x.sum(0), FLOATS + INTEGERS + COMPLEX),
    "mean": (lambda x: x.mean(0), FLOATS + COMPLEX),
    "prod": (lambda x: x.prod(0), FLOATS + INTEGERS + COMPLEX),
    "amax": (lambda x: x.amax(0), FLOATS + INTEGERS),
    "amin": (lambda x: x.amin(0), FLOATS + INTEGERS),
    "max": (lambda x: tuple(x.max(0)), FLOATS + INTEGERS),
    "min": (lambda x: tuple(x.min(0)), FLOATS + INTEGERS),
    "logsumexp": (lambda x: x.logsumexp(0), [*FLOATS, torch.int32]),
    "var": (lambda x: x.var(0), FLOATS + COMPLEX),
    "any": (lambda x: x.any(0), [torch.float32, *INTEGERS]),
    "all": (lambda x: x.all(0), [torch.float32, *INTEGERS]),
}
SCANS = {
    "softmax": (lambda x: x.softmax(0), FLOATS),
    "log_softmax": (lambda x: x.log_softmax(0), FLOATS),
    "cumsum": (lambda x: x.cumsum(0), FLOATS + INTEGERS + COMPLEX),
}
DENSE = REDUCTIONS | SCANS
NEED_ROWS = ("amax", "amin", "max", "min")
DIFFERENTIABLE = [name for name in DENSE if name not in ("any", "all")]

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")
lengths_lists = st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 8, 9, 16, 17, 33, 70, 600]), min_size=1, max_size=8)
rows = st.sampled_from([(), (), (1,), (2,), (3,), (8,), (11,), (16,), (37,), (70,), (2, 3), (0,)])


def per_item(name, items):
    """The dense operator on each item. Half types compute in float32."""
    dtype = items[0].dtype
    half = dtype in (torch.float16, torch.bfloat16)
    results = [DENSE[name][0](item.float() if half else item) for item in items]
    columns = zip(*results, strict=True) if isinstance(results[0], tuple) else [results]
    joined = [(torch.cat if name in SCANS else torch.stack)(column) for column in columns]
    return tuple(x.to(dtype) if half and x.is_floating_point() else x for x in joined)


def ours(name, values, offsets):
    result = getattr(ops, name)(values, offsets)
    return result if isinstance(result, tuple) else (result,)


def varied(values, special):
    """Ties, both signs and zeros, near enough to 1 for long products; with `special`, nan and inf too."""
    if not values.is_floating_point():
        return torch.polar(torch.ones_like(values.real), values.real) if values.is_complex() else values
    choices = [1.0, -1.0, 1.0, 1.03125, 0.96875, -1.0625] * 8 + [0.0] + [torch.nan, torch.inf, -torch.inf] * special
    drawn = torch.tensor(choices, device=values.device)[torch.randint(len(choices), values.shape, device=values.device)]
    return torch.empty_like(values).copy_(drawn)


@pytest.mark.parametrize("name", DENSE)
@settings(max_examples=settings().max_examples * 2)
@given(data=st.data(), special=st.booleans())
def test_matches_each_item(device, name, data, special):
    lengths = lengths_lists.map(lambda sizes: [n or 1 for n in sizes]) if name in NEED_ROWS else lengths_lists
    values, offsets, _ = data.draw(batches(DENSE[name][1], lengths, rows))(device)
    values = varied(values, special)
    loose = {"atol": 2e-4, "rtol": 2e-5} if values.dtype in (torch.float32, torch.complex64) else {}
    assert_close(
        ours(name, values, offsets), per_item(name, values.split(offsets.diff().tolist())), equal_nan=True, **loose
    )


@pytest.mark.parametrize("name", ["sum", "max", "softmax"])
def test_every_number_of_vectors_in_a_row(name):
    lengths = [3, 1, 65, 2, 17, 1]
    for width in range(1, 300):
        values = torch.randn(sum(lengths), width)
        expected = per_item(name, values.split(lengths))
        assert_close(ours(name, values, offsets_of(lengths)), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@given(data=st.data())
def test_gradients_match_each_item(device, name, data):
    lengths = lengths_lists.map(lambda sizes: [max(n, 2 if name in (*NEED_ROWS, "var") else 0) for n in sizes])
    values, offsets, _ = data.draw(batches([torch.float32, torch.float64, torch.bfloat16], lengths, rows))(device)
    values = varied(values, False).requires_grad_()
    result, expected = ours(name, values, offsets)[0], per_item(name, values.split(offsets.diff().tolist()))[0]
    grad = torch.rand_like(result)
    tolerance = 0.05 if values.dtype == torch.bfloat16 else 1e-4
    wanted = torch.autograd.grad(expected, values, grad)
    for create_graph in (False, True):  # the fused kernel, and the formula that is differentiated again
        got = torch.autograd.grad(result, values, grad, retain_graph=True, create_graph=create_graph)
        assert_close(got, wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradcheck(device, name):
    lengths = [3, 2, 4] if name in (*NEED_ROWS, "mean", "var", "logsumexp") else [3, 0, 1, 5]
    offsets = offsets_of(lengths, device)
    dtypes = [torch.float64, torch.complex128] if COMPLEX[0] in DENSE[name][1] else [torch.float64]
    for dtype in dtypes:
        check_gradients(lambda x: ours(name, x, offsets)[0], leaf(9, 2, device=device, dtype=dtype))


def test_gradcheck_of_prod_at_zeros(device):
    x = torch.tensor([2, 0, 3, 0, 0, 5, 0, 0, 0], dtype=torch.float64, device=device, requires_grad=True)
    check_gradients(lambda x: ops.prod(x, offsets_of([3, 3, 3], device)), x)


@pytest.mark.parametrize("name", DENSE)
def test_an_empty_batch(device, name):
    for result in ours(name, torch.empty(0, 3, device=device), offsets_of([], device)):
        assert result.shape == (0, 3)


@pytest.mark.parametrize("name", NEED_ROWS)
def test_an_empty_item_needs_an_initial_value(device, rejects_contents, name):
    with rejects_contents("item 1 has 0 rows"):
        getattr(ops, name)(make((3,), device=device), offsets_of([3, 0], device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_the_initial_value_takes_part(device, dtype):
    values, offsets = torch.tensor([1, 7, 2, 3, 5], dtype=dtype, device=device), offsets_of([2, 0, 2, 1], device)
    assert [x.tolist() for x in ops.max(values, offsets, 5)] == [[7, 5, 5, 5], [1, -1, -1, 0]]
    assert ops.amin(values, offsets, 2).tolist() == [1, 2, 2, 2]
    if dtype.is_floating_point:
        for result in (ops.max(values.requires_grad_(), offsets, 4)[0], ops.amax(values, offsets, 4)):
            assert torch.autograd.grad(result.sum(), values)[0].tolist() == [0, 1, 0, 0, 1]
    else:
        with pytest.raises(RuntimeError, match="initial = 40000 cannot be converted"):
            ops.amax(values, offsets, 40000)


def test_integers_stay_exact(device):
    values, offsets = torch.tensor([2**60 + 1, 2**60 + 3, 2**60 + 2], device=device), offsets_of([3], device)
    assert ops.sum(values, offsets).item() == 3 * 2**60 + 6
    assert ops.cumsum(values, offsets).tolist() == [2**60 + 1, 2**61 + 4, 3 * 2**60 + 6]
    assert [x.item() for x in ops.max(values, offsets)] == [2**60 + 3, 1]
    assert ops.argsort(values, offsets).tolist() == [0, 2, 1]


def test_half_types_accumulate_in_float32(device):
    values, offsets = (
        torch.ones(100_000, dtype=torch.float16, device=device, requires_grad=True),
        offsets_of([100_000], device),
    )
    assert ops.mean(values, offsets).item() == 1
    assert ops.sum(values.bfloat16(), offsets) == torch.tensor(1e5).bfloat16()
    assert_close(torch.autograd.grad(ops.mean(values, offsets) * 1000, values)[0], torch.full_like(values, 0.01))


@pytest.mark.parametrize("row", [(), (3,)])
def test_ten_million_rows_are_as_accurate_as_torch_sum(device, row):
    offsets = offsets_of([3, 10**7, 2], device)
    for values in (torch.full((10**7 + 5, *row), 0.1, device=device), torch.rand(10**7 + 5, *row, device=device)):
        item = values[3:-2]
        exact = item.double().sum(0)
        allowed = max((item.sum(0) - exact).abs().max(), 2 * torch.finfo().eps * exact.max())
        assert (ops.sum(values, offsets)[1] - exact).abs().max() <= allowed
        assert (ops.cumsum(values, offsets)[-3] - exact).abs().max() <= allowed


def test_an_index_past_what_float32_counts(device):
    values = torch.zeros(2**24 + 9, device=device)
    values[[2**24 + 1, 2**24 + 3]] = 1
    assert ops.max(values, offsets_of([len(values)], device))[1].item() == 2**24 + 1


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize(
    ("lengths", "width"),
    [([2, 150_001, 3], 1), ([2, 40_001, 3], 3), ([5, 9001, 2], 21), ([3, 70, 2], 4500), ([2, 3] * 9000, 3)],
)
def test_threads_share_long_wide_and_many_items(device, name, lengths, width):
    values = (1 + torch.randn(sum(lengths), width, dtype=torch.float64, device=device) / 1000).requires_grad_()
    offsets = offsets_of(lengths, device)
    if len(lengths) > 3:  # the reference takes all the short items at once
        pairs = values.view(-1, 5, width).transpose(0, 1)
        parts = [DENSE[name][0](part) for part in (pairs[:2], pairs[2:])]
        parts = [part[0] if isinstance(part, tuple) else part for part in parts]
        expected = (torch.cat(parts) if name in SCANS else torch.stack(parts)).transpose(0, 1).flatten(0, 1)
    else:
        expected = per_item(name, values.split(lengths))[0]
    result, grad = ours(name, values, offsets)[0], torch.rand_like(expected)
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y, values, grad) for y in (result, expected)))
    assert_same(ours(name, values, offsets)[0], result)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 1), (torch.float32, 12), (torch.float16, 136)], ids=str)
def test_short_medium_and_long_items_in_one_batch(device, name, dtype, width):
    """On a GPU these go to a team, to a block and to several blocks. Two long ones share a tile."""
    long = 90_000 // min(width, 64)
    lengths = [2, 3] * 700 + [long, long + 7, 2, long // 5, 300, long // 2] + [3] * 700
    values = 1 + torch.randn(sum(lengths), width, device=device) / 300  # near 1, for the long products
    values = ((values - 1) * 3000 if name == "var" else values).to(dtype).requires_grad_()
    exact = values.detach().double().requires_grad_()
    result, expected = ours(name, values, offsets_of(lengths, device))[0], per_item(name, exact.split(lengths))[0]
    grad, tolerance = torch.rand_like(result), 2e-4 if dtype == torch.float32 else 1e-2
    assert_close(result.double(), expected, atol=1e-7, rtol=tolerance)
    wanted = torch.autograd.grad(expected, exact, grad.double())[0]
    assert_close(torch.autograd.grad(result, values, grad)[0].double(), wanted, atol=tolerance, rtol=tolerance)


def test_reverse_cumsum(device):
    lengths = [3, 0, 100_000, 1]
    values = make((sum(lengths), 2), torch.int64, device)
    expected = torch.cat([item.flip(0).cumsum(0).flip(0) for item in values.split(lengths)])
    assert_same(ops.cumsum(values, offsets_of(lengths, device), reverse=True), expected)


@given(batch=batches(), sized=st.booleans())
def test_spread_positions_and_item_ids(device, batch, sized):
    values, offsets, items = batch(device)
    lengths, total = offsets.diff().long(), len(values) if sized else None
    rows = make((len(items), *values.shape[1:]), values.dtype, device, "gaps")
    ids = torch.repeat_interleave(lengths)
    assert_same(ops.spread(rows, offsets, total), rows[ids])
    assert_same(ops.item_ids(offsets, total), ids)
    assert ops.positions(offsets, total).tolist() == [i for item in items for i in range(len(item))]


def test_gradcheck_of_spread(device):
    check_gradients(lambda x: ops.spread(x, offsets_of([2, 0, 3], device)), leaf(3, 2, device=device))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("mean", torch.int64), ("softmax", torch.int64), ("amax", torch.complex64), ("sum", torch.float8_e5m2)],
)
def test_unsupported_dtypes_are_named(device, name, dtype):
    with pytest.raises(RuntimeError, match=f"{name}: values"):
        getattr(ops, name)(make((2,), dtype, device), offsets_of([2], device))


CAPABILITIES = ["DEFAULT", "AVX2", "AVX512"]


@pytest.mark.parametrize("capability", CAPABILITIES[:-1])
def test_each_lower_instruction_set(capability):
    own = torch.backends.cpu.get_cpu_capability()
    if own not in CAPABILITIES[CAPABILITIES.index(capability) + 1 :]:
        pytest.skip(f"the other tests run on {own}")
    files = [
        __file__,
        __file__.replace("test_reduce", "test_sort_and_matmul"),
        __file__.replace("test_reduce", "test_sparse"),
    ]
    arguments = ["-q", "-x", "-p", "no:cacheprovider", "-k", "cpu and not instruction_set", *files]
    done = run_python(
        f"import pytest; raise SystemExit(pytest.main({arguments}))", ATEN_CPU_CAPABILITY=capability.lower()
    )
    assert done.returncode == 0, done.stdout[-3000:]


def test_a_large_mean_costs_the_variance_no_precision(device):
    values = torch.randn(64, 4, device=device) + 1e4
    expected = values.double().view(2, 32, 4).var(1).float()
    assert_close(ops.var(values, offsets_of([32, 32], device)), expected, atol=0, rtol=1e-4)
