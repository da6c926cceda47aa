"""Functions that work on dense dims only, for which the rows are one more batch dim."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..batch import Batch, is_ragged
from ..checks import known, listed
from ..errors import unsupported
from ..operands import Frame
from ..registry import Function, functions_named, rule
from ..type import RaggedTensor
from .along import item_dim


def rows_dim(func: Function, batch: Batch, dim: int | None) -> int:
    dim = item_dim(func, batch, dim)
    if not batch.is_dense(dim):
        raise unsupported(func, "along a ragged dim")
    return batch.structure.rows_dim(dim)


def on_last_dims(func: Function, ranks: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    """The first arguments are tensors, of which ``func`` works on the last ``ranks`` dims. The other dims broadcast."""
    operands, rest, most = args[: len(ranks)], args[len(ranks) :], max(ranks)
    if len(operands) < len(ranks) or any(map(is_ragged, (*rest, *kwargs.values()))) or kwargs.get("out") is not None:
        raise unsupported(func, "with out=, ragged options or tensors as keywords")
    if any(isinstance(x, Tensor) and x.dim() > 0 for x in kwargs.values()):
        raise unsupported(func, "with a tensor as an option")
    levelled = []
    for x, rank in zip(operands, ranks, strict=True):
        if not isinstance(x, Tensor) or x.dim() - rank < (x._structure.leading if is_ragged(x) else 0):  # type: ignore[attr-defined]
            raise unsupported(func, f"on a ragged dim or the batch (it works on the last {rank} dims)")
        widen = (..., *[None] * (most - rank))
        levelled.append(Batch((batch := Batch.of(x)).rows[widen], batch.structure) if is_ragged(x) else x[widen])
    frame = Frame.common(levelled)
    rows = [frame.all_rows_of(x)[(..., *[0] * (most - rank))] for x, rank in zip(levelled, ranks, strict=True)]
    result = func(*rows, *rest, **kwargs)
    if any(part.dim() == 0 or known(part.shape[0] != rows[0].shape[0]) for part in listed(result)):
        raise unsupported(func, "with options that leave a result empty")
    return Batch(rows[0], frame.structure).results(result)


def _linalg(names: str) -> list[Function]:
    return [vars(torch.linalg)[name] for name in names.split() if name in vars(torch.linalg)]


_OF_A_MATRIX = (
    *_linalg("cholesky cholesky_ex cond det eig eigh eigvals eigvalsh inv inv_ex ldl_factor ldl_factor_ex lu"),
    *_linalg("lu_factor lu_factor_ex matrix_exp matrix_power matrix_rank matrix_sqrth pinv polar slogdet svdvals"),
    *functions_named("cholesky_inverse det geqrf inverse logdet matrix_exp matrix_power pinverse slogdet"),
    *_linalg("qr svd"),
    *functions_named("svd"),
)
# For each function, how many last dims it takes of each of its first arguments.
_RANKS: dict[Function, tuple[int, ...]] = {
    **dict.fromkeys(_OF_A_MATRIX, (2,)),
    **dict.fromkeys([*functions_named("cholesky_solve triangular_solve"), *_linalg("solve_triangular")], (2, 2)),
    **dict.fromkeys([*_linalg("householder_product"), *functions_named("orgqr lu_unpack")], (2, 1)),
    **dict.fromkeys([*_linalg("lu_solve ldl_solve"), *functions_named("ormqr")], (2, 1, 2)),
    **dict.fromkeys(functions_named("lu_solve"), (2, 2, 1)),
    **dict.fromkeys([*_linalg("vander"), torch._sample_dirichlet], (1,)),
}


@rule("", *_RANKS)
def of_matrices(func: Function, *args: Any, **kwargs: Any) -> Any:
    return on_last_dims(func, _RANKS[func], *args, **kwargs)


@rule("", torch.linalg.solve, torch.linalg.solve_ex)
def solve(func: Function, A: Any, B: Any, **options: Any) -> Any:
    """torch takes ``B`` for vectors if it has one dim, or the shape of ``A`` without its last."""
    if B.dim() == A.dim() - 1 > 1:
        sizes = [Batch.of(x).sizes() if is_ragged(x) else x.shape for x in (A, B)]
        if not all(a is b or (type(a) is type(b) is int and a == b) for a, b in zip(*sizes, strict=False)):
            raise unsupported(func, "where B may be vectors or matrices")
    return on_last_dims(func, (2, 1 if B.dim() in (1, A.dim() - 1) else 2), A, B, **options)


@rule("", torch.linalg.matrix_norm)
def matrix_norm(
    func: Function, input: Any, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, **options: Any
) -> Any:
    batch, dims = Batch.of(input), [item_dim(func, input, d) for d in dim]
    rows = func(batch.rows, ord, [rows_dim(func, batch, d) for d in dims], keepdim, **options)
    return Batch(rows, batch.structure if keepdim else batch.structure.removed(dims)).result()


@rule("cross", torch.linalg.cross)
def cross(func: Function, input: Any, other: Any, dim: int | None = None) -> Tensor:
    frame = Frame.common([input, other])
    if input.dim() != other.dim() or (dim is None and func is not torch.linalg.cross):
        raise unsupported(func, "without a dim, or of tensors that differ in rank,")
    batch = Batch(frame.all_rows_of(input), frame.structure)
    return batch.results(
        func(batch.rows, frame.all_rows_of(other), dim=rows_dim(func, batch, -1 if dim is None else dim))
    )


@rule("bilinear")
def bilinear(func: Function, input1: Any, input2: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return on_last_dims(func, (1, 1), input1, input2, weight, bias)


@rule("glu")
def glu(func: Function, input: RaggedTensor, dim: int = -1) -> RaggedTensor:
    batch = Batch.of(input)
    return batch.results(func(batch.rows, rows_dim(func, batch, dim)))
