import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, make

from torch_ragged import ops, sparse_mul, sparse_zero_

COO, CSR, CSC, BSR, BSC = LAYOUTS = (
    torch.sparse_coo,
    torch.sparse_csr,
    torch.sparse_csc,
    torch.sparse_bsr,
    torch.sparse_bsc,
)


def random_sparse(shape, layout, dense_dim=0, block=(1, 1), share=0.5, dtype=torch.float64, index=torch.int64):
    """Returns the tensor and the mask of what it stores. It stores no zeros."""
    lead, tail = tuple(shape[: len(shape) - dense_dim]), tuple(shape[len(shape) - dense_dim :])
    if layout == COO:
        indices = (torch.rand(lead) < share).nonzero().T
        build = lambda values: torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True)  # noqa: E731
        entries = (indices.size(1), *tail)
    else:
        block = block if layout in (BSR, BSC) else ()
        grid = [n // b for n, b in zip(lead[-2:], block or (1, 1), strict=True)]
        lines, width = grid[::-1] if layout in (CSC, BSC) else grid
        count = round(lines * width * share)
        keys = torch.rand(*lead[:-2], lines * width).argsort()[..., :count].sort().values
        starts = (keys[..., None, :] < (torch.arange(lines + 1) * width)[:, None]).sum(-1).to(index)
        plain = (keys % max(width, 1)).to(index)
        build = lambda values: torch.sparse_compressed_tensor(starts, plain, values, shape, layout=layout)  # noqa: E731
        entries = (*keys.shape, *block, *tail)
    return build(make(entries, dtype)), densify(build(torch.ones(entries))) != 0


def densify(x):
    if x.layout == torch.strided:
        return x
    return x.to_dense() if x.numel() else torch.zeros(x.shape, dtype=x.dtype, device=x.device)


def arrays(x):
    if x.layout == COO:
        return x._indices(), x._values()
    return (
        *((x.crow_indices(), x.col_indices()) if x.layout in (CSR, BSR) else (x.ccol_indices(), x.row_indices())),
        x.values(),
    )


def check_invariants(x):
    parts = [part.detach() for part in arrays(x)]
    if x.layout == COO:
        torch.sparse_coo_tensor(*parts, x.shape, check_invariants=True, is_coalesced=x.is_coalesced())
    else:
        torch.sparse_compressed_tensor(*parts, x.shape, layout=x.layout, check_invariants=True)


@st.composite
def operands(draw, full, layouts, dtype):
    layout = draw(st.sampled_from(layouts))
    rank = draw(st.integers(2 if layout in LAYOUTS[1:] else 0, len(full)))
    shape = [draw(st.sampled_from([n, n, n, 1])) for n in full[len(full) - rank :]]
    if layout == torch.strided:
        return make(shape, dtype, layout=draw(st.sampled_from(["contiguous", "reversed", "gaps"]))), None
    dense_dim = draw(st.integers(0, rank - (0 if layout == COO else 2)))
    block = [draw(st.sampled_from([b for b in (1, 2, 3) if n % b == 0])) for n in shape[: rank - dense_dim][-2:]]
    share, index = draw(st.sampled_from([0, 0.4, 0.7, 1])), draw(st.sampled_from([torch.int64, torch.int32]))
    return random_sparse(shape, layout, dense_dim, block, share, dtype, index)


@st.composite
def products(draw, dtype=torch.float64):
    full = draw(st.lists(st.sampled_from([2, 2, 3, 4, 4, 6, 6, 0]), min_size=2, max_size=4))
    return draw(operands(full, LAYOUTS, dtype)), draw(operands(full, [*LAYOUTS, *[torch.strided] * 3], dtype))


@settings(max_examples=settings().max_examples * 8)
@given(product=products(), swap=st.booleans())
def test_equals_the_dense_product(device, product, swap):
    a, b = (tensor.to(device) for tensor, _ in product)
    result = sparse_mul(b, a) if swap and b.layout == torch.strided else sparse_mul(a, b)
    check_invariants(result)
    assert_same(densify(result), densify(a) * densify(b))
    assert (result.layout, result.dense_dim()) == (a.layout, a.dense_dim())
    if a.layout in (BSR, BSC):
        block = [x.values().shape[x.values().dim() - x.dense_dim() - 2 :][:2] for x in (a, result)]
        assert block[0] == block[1]


@settings(max_examples=settings().max_examples * 5)
@given(product=products(torch.complex128) | products(), grad_layout=st.sampled_from(["dense", "own", "coo"]))
def test_gradients_are_the_dense_ones_masked(device, product, grad_layout):
    inputs = [(tensor * (1 + 2j if tensor.is_complex() else 1)).to(device).requires_grad_() for tensor, _ in product]
    dense = [densify(tensor.detach()).clone().requires_grad_() for tensor in inputs]
    result, expected = sparse_mul(*inputs), dense[0] * dense[1]
    weights = make(result.shape, result.dtype, device) * (torch.rand(result.shape, device=device) < 0.7)
    weights *= 2 - 1j if result.is_complex() else 1
    grad = {"dense": lambda: weights, "coo": weights.to_sparse, "own": result.detach}[grad_layout]()
    wanted = torch.autograd.grad(expected, dense, densify(grad))
    for got, want, tensor, (_, stored) in zip(
        torch.autograd.grad(result, inputs, grad), wanted, inputs, product, strict=True
    ):
        assert got.layout == tensor.layout
        assert_same(densify(got), want if stored is None else want * stored.to(device))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradcheck(device, layout):
    a, b = (random_sparse((4, 4), layout, block=(2, 2))[0].to(device).requires_grad_() for _ in range(2))
    dense = make((4,), torch.float64, device).requires_grad_()
    for other in (b, dense, dense[0].detach().requires_grad_()):
        assert torch.autograd.gradcheck(
            lambda x, y: sparse_mul(x, y).to_dense(masked_grad=True), (a, other), masked=True
        )


@pytest.mark.parametrize("layout", [COO, CSR])  # torch cannot store a .grad of the other layouts
def test_backward_fills_grad(device, layout):
    a = random_sparse((4, 4), layout, block=(2, 2))[0].to(device).requires_grad_()
    sparse_mul(a, a).backward(torch.ones(4, 4, dtype=a.dtype, device=device))
    assert_same(a.grad.to_dense(), 2 * a.detach().to_dense())


@pytest.mark.parametrize("layout", [COO, CSR, BSC])
@pytest.mark.parametrize(
    "dtype",
    [
        torch.bool,
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.half,
        torch.bfloat16,
        torch.float,
        torch.cfloat,
    ],
    ids=str,
)
def test_dtypes_and_promotion(device, layout, dtype):
    a, b = (random_sparse((4, 6), layout, block=(2, 3), dtype=dtype)[0].to(device) for _ in range(2))
    dense = make((6,), dtype, device)
    for other in (b, dense, b.to(torch.cdouble), make((4, 1), device=device), 3, 2.5, True):
        expected = a.to_dense() * (densify(other) if torch.is_tensor(other) else other)
        assert_same(sparse_mul(a, other).to_dense(), expected)
        assert_same(sparse_mul(other, a).to_dense(), expected)
    number = torch.tensor(3.0, dtype=torch.float64)
    assert_same(sparse_mul(a, number).to_dense(), a.to_dense() * number)


def test_repeated_entries_add_up_first(device):
    def repeated(values):
        return torch.sparse_coo_tensor([[2, 0, 2]], values, (3,), device=device)

    floats, infinite = repeated([2.0, 5.0, -1.0]), torch.tensor([1, 1, torch.inf], device=device)
    assert sparse_mul(floats, 3).to_dense().tolist() == [15, 0, 3]
    assert sparse_mul(floats, floats).to_dense().tolist() == [25, 0, 1]
    assert sparse_mul(floats, infinite).to_dense().tolist() == [5, 0, torch.inf]
    assert sparse_mul(repeated([True, False, True]), 2.5).to_dense().tolist() == [0, 0, 2.5]
    weights = torch.tensor([1.0, 2.0, 3.0], device=device, requires_grad=True)
    grads = torch.autograd.grad(sparse_mul(floats.requires_grad_(), weights).to_dense().sum(), [floats, weights])
    assert [densify(grad).tolist() for grad in grads] == [[1, 0, 3], [5, 0, 1]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(4, 6), (2, 4, 6)])
def test_unstored_positions_stay_zero_against_nan(device, layout, shape):
    a, in_a = random_sparse(shape, layout, block=(2, 3))
    b, in_b = random_sparse(shape, COO)
    nan = torch.full(shape, torch.nan, dtype=a.dtype)
    for x, y, stored in [(a, nan, in_a), (a, b * torch.nan, in_a & in_b), (a * torch.nan, b, in_a & in_b)]:
        assert_same(sparse_mul(x.to(device), y.to(device)).to_dense().cpu(), nan.where(stored, 0))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(4, 6, 5), (0, 6, 5), (4, 6, 0), (2, 4, 6, 5), (0, 4, 6, 5)])
def test_structure_survives_having_no_entries(device, layout, shape):
    empty, full = (random_sparse(shape, layout, 1, (2, 3), share)[0].to(device) for share in (0, 1))
    results = [sparse_mul(empty, other) for other in (empty, full, 2, densify(full))]
    if layout == COO or len(shape) == 3:
        results.append(sparse_mul(full, empty))
    for result in [*results, sparse_zero_(full)]:
        check_invariants(result)
        assert (result.shape, result.layout, result.sparse_dim(), result.dense_dim()) == (
            shape,
            layout,
            empty.sparse_dim(),
            1,
        )
        assert [part.shape for part in arrays(result)] == [part.shape for part in arrays(empty)]


@pytest.mark.parametrize("layout", [COO, CSR])
@pytest.mark.parametrize("shares", [(0.3, 0.3), (0.002, 0.9), (0.9, 0.002)])
def test_many_entries(device, layout, shares):
    a, b = (make((300, 400), device=device) * (torch.rand(300, 400, device=device) < share) for share in shares)
    for other in (b, b.to_sparse(layout=layout)):
        assert_same(sparse_mul(a.to_sparse(layout=layout), other).to_dense(), a * b)


def test_nothing_is_made_dense(device):
    n = 2**31 + 5
    matrix = torch.sparse_coo_tensor([[3, n - 1], [n - 2, 7]], [2.0, 3.0], (n, n), device=device).coalesce()
    row = torch.sparse_coo_tensor([[0], [n - 2]], [5.0], (1, n), device=device)
    assert sparse_mul(matrix, matrix).values().tolist() == [4, 9]
    assert sparse_mul(matrix, torch.tensor([2.0], device=device).expand(n, n)).values().tolist() == [4, 6]
    assert_same(
        arrays(sparse_mul(row, matrix)), (torch.tensor([[3], [n - 2]]).to(device), torch.tensor([10.0]).to(device))
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_share_no_memory_with_inputs(device, layout):
    a = random_sparse((4, 4), layout, block=(2, 2))[0].to(device)
    for other in (1, a, a.to_dense()):
        assert not {x.data_ptr() for x in arrays(sparse_mul(a, other))} & {x.data_ptr() for x in arrays(a)}


def malformed(device):
    def csr(crow, col, size=(2, 3)):
        col = torch.tensor(col)
        return torch.sparse_csr_tensor(crow, col, torch.ones(col.shape), size, device=device, check_invariants=False)

    for index in (3, -1, 2**40):
        yield torch.sparse_coo_tensor([[0, 1], [index, 0]], [1.0, 2.0], (2, 3), device=device), f"index {index}"
        yield csr([0, 1, 2], [0, index]), f"index {index}"
    yield csr([0, 3, 2], [0, 1]), "must not decrease"
    yield csr([-1, 1, 2], [0, 1]), "must start at 0"
    yield csr([0, 1, 2**40], [0, 1]), "must end at"
    yield csr([0, 2], [0, 1]), "do not fit the size"
    yield csr([[0, 1, 2], [0, 1, 3]], [[0, 1], [0, 1]], (2, 2, 3)), "in batch 1"


def test_malformed_indices_raise(device, rejects_contents):
    dense = torch.ones(2, 3, device=device)
    for bad, message in malformed(device):
        for other in (2, dense, dense.expand(2, 2, 3), dense.to_sparse(), dense.to_sparse_csr(), bad):
            for pair in ((bad, other), (other, bad)):
                with rejects_contents(message):
                    sparse_mul(*pair)


def test_unsorted_columns_are_right_or_refused(device, rejects_contents):
    unsorted = torch.sparse_csr_tensor([0, 2], [2, 0], [1.0, 2.0], (1, 3), device=device)
    assert sparse_mul(unsorted, torch.tensor([3.0, 4, 5], device=device)).to_dense().tolist() == [[6, 0, 5]]
    with rejects_contents("sorted and distinct"):
        sparse_mul(unsorted, unsorted)


def test_bad_operands_raise(device):
    dense = torch.ones(2, 3, device=device)
    with pytest.raises(RuntimeError, match="one operand must be sparse"):
        sparse_mul(dense, dense)
    with pytest.raises(RuntimeError, match="must match"):
        sparse_mul(dense.to_sparse(), dense.T)
    with pytest.raises(RuntimeError, match="must be sparse"):
        sparse_zero_(dense)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_zero_and_autograd(device, layout):
    a = random_sparse((4, 4), layout, block=(2, 2))[0].to(device).requires_grad_()
    with pytest.raises(RuntimeError, match="leaf"):
        sparse_zero_(a)
    product = sparse_mul(a, 2)
    assert sparse_zero_(product) is product
    assert product._version == 1
    assert_same(torch.autograd.grad(product, a, a.detach())[0].to_dense(), torch.zeros_like(a.to_dense()))


def test_zero_leaves_the_users_arrays_alone(device):
    crow = torch.tensor([0, 1, 2], device=device)
    sparse_zero_(torch.sparse_csr_tensor(crow, crow[:2], torch.ones(2, device=device)))
    assert crow.tolist() == [0, 1, 2]


def test_operators_on_indices_and_values(device):
    dense = make((6, 1), torch.float64, device)
    for layout, by_dense, by_sparse in [
        (COO, ops.coo_mul_dense, ops.coo_mul_coo),
        (CSR, ops.csr_mul_dense, ops.csr_mul_csr),
    ]:
        a, b = (random_sparse((5, 6, 2), layout, 1)[0].to(device) for _ in range(2))
        assert_same(by_dense(*arrays(a), a.shape, dense), arrays(sparse_mul(a, dense))[-1])
        values, *indices = by_sparse(*arrays(a), *arrays(b), a.shape)
        assert_same((*indices, values), arrays(sparse_mul(a, b)))
        with pytest.raises(RuntimeError, match="values has 1 entries"):
            by_dense(*arrays(a)[:-1], arrays(a)[-1][:1], a.shape, dense)
        with pytest.raises(RuntimeError, match="does not broadcast"):
            by_dense(*arrays(a), a.shape, dense.T)
