"""Distances between the rows of an item, and the diagonals of its matrices."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..aliasing import view_of
from ..batch import Batch, first_structure, is_ragged
from ..blocks import strided, with_last
from ..checks import expected, known, wrapped_dims
from ..errors import unsupported
from ..length import Length, at_least, at_most
from ..registry import Function, rule
from ..structure import Structure, table_of
from .along import counting
from .dense_dims import on_last_dims
from .pointwise import calculate

# Up to so many rows, torch subtracts them. Above, it takes a matrix product, which is quicker and less exact.
_MOST_ROWS_SUBTRACTED = 25


def _points(x: Any, like: Structure, rank: int) -> Batch:
    batch = Batch.of(x) if is_ragged(x) else Batch.of_dense(x[(None,) * (rank - x.dim())], like)
    batch = batch.with_rank(rank) if like.hidden else batch
    if batch.dim() != rank or batch.structure.batch_dim or batch.structure.dims not in ((), (rank - 2,)):
        raise unsupported("cdist", "unless the points are dense or ragged on dim -2, as in (B, T, D),")
    batch = batch.widened(rank - 2)
    return batch.with_rows(batch.rows.float()) if torch.is_autocast_enabled(x.device.type) and x.itemsize < 4 else batch


def _differences(a: Batch, b: Batch, lengths: tuple[Length, Length]) -> Batch:
    """Of each pair among the first ``lengths`` points."""
    pairs = a.structure.with_levels([dim := a.dim() - 2, dim + 1], {dim: lengths[0], dim + 1: lengths[1]})
    return Batch(strided(a, pairs, [1, 0]).rows - strided(b, pairs, [0, 1]).rows, pairs)


def _norms(rows: Tensor, p: float) -> Tensor:
    if p not in (0, torch.inf):
        return torch.linalg.vector_norm(rows, p, -1)
    # Here cdist treats nan and ties in a way of its own.
    return torch.cdist(rows.flatten(0, -2), rows.new_zeros(1, rows.shape[-1]), p).view(rows.shape[:-1])


def _by_products(a: Batch, b: Batch, pairs: Structure) -> Tensor:
    """The squared distances, as (heads, pairs)."""

    def extended(x: Tensor, factor: int) -> Tensor:
        squares = x.square().sum(-1, keepdim=True)
        extras = [squares, torch.ones_like(squares)][:: 1 if factor == 1 else -1]
        return torch.cat([x * factor, *extras], -1).movedim(0, -2).flatten(-2)[None].flatten(0, -2)

    x, y = a.rows, b.rows
    heads = torch.broadcast_shapes(x.shape[1:], y.shape[1:])
    x, y = x.expand(-1, *heads), y.expand(-1, *heads)
    sizes = table_of(pairs.items, [pairs.lengths[0], x.shape[-1] + 2, pairs.lengths[1]], x.device)
    return ops.matmul_blocks(extended(x, -2), extended(y, 1), sizes, False, True, pairs.total)


class _Root(torch.autograd.Function):
    """In place, since there are many pairs. A distance of 0 has the gradient 0, as in torch."""

    @staticmethod
    def forward(squares: Tensor) -> Tensor:
        return squares.clamp_min_(0).sqrt_()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.mark_dirty(*inputs)
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (root,) = ctx.saved_tensors
        return (gradient / (2 * root)).masked_fill_(root == 0, 0)


@rule("cdist")
def cdist(
    func: Function, x1: Any, x2: Any, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> Tensor:
    like, rank = first_structure(x1, x2), max(x1.dim(), x2.dim())
    if min(x1.dim(), x2.dim()) < 2 or all(x._structure.leading <= x.dim() - 2 for x in (x1, x2) if is_ragged(x)):
        return on_last_dims(func, (2, 2), x1, x2, p, compute_mode)
    a, b = _points(x1, like, rank), _points(x2, like, rank)
    func(a.rows.new_zeros(1, a.rows.shape[-1]), b.rows.new_zeros(1, b.rows.shape[-1]), p, compute_mode)  # checks
    if not expected(a.structure.items.count == b.structure.items.count):
        a.structure.count.require_same(b.structure.count)
    n, m = a.structure.count, b.structure.count
    if p != 2 or compute_mode.startswith("donot"):
        differences = _differences(a, b, (n, m))
        result = differences.with_rows(_norms(differences.rows, p))
    else:
        pairs = a.structure.with_levels([rank - 2, rank - 1], {rank - 1: m})
        squares = _by_products(a, b, pairs)
        if compute_mode.endswith("necessary"):
            is_small = at_most(at_least(_MOST_ROWS_SUBTRACTED + 1 - at_least(n, m), 0), 1)
            small = _differences(a, b, (n * is_small, m))
            offsets, total = small.offsets(), small.structure.total
            places = ops.spread(pairs.offsets(a.rows.device)[:-1], offsets, total) + ops.positions(offsets, total)
            squares.index_copy_(1, places, small.rows.square().sum(-1)[..., None].flatten(1).T)
        heads = torch.broadcast_shapes(a.rows.shape[1:-1], b.rows.shape[1:-1])
        result = Batch(_Root.apply(squares).T.reshape(pairs.total, *heads), pairs)
    for x, dim in ((x2, rank - 1), (x1, rank - 2)):
        if not is_ragged(x) or not x._structure.dims:
            result = with_last(result, [dim]).narrowed(x.shape[-2])
    return result.result()


def _diagonal(batch: Batch, offset: int, dims: list[int]) -> Batch:
    if all(map(batch.is_dense, dims)):
        rows = batch.rows.diagonal(offset, *map(batch.structure.rows_dim, dims))
        return Batch(rows, batch.structure.removed(dims))
    batch = batch.widened(dims[0]).widened(dims[1])
    structure, last = batch.structure, batch.dim() - 2
    (down, across), (height, width) = map(structure.strides().get, dims), map(structure.length, dims)
    length = at_least(at_most(height + min(offset, 0), width - max(offset, 0)), 0)
    others = structure.removed(dims)
    strides = [stride for d, stride in structure.strides().items() if d not in dims]
    first = across * offset if offset >= 0 else down * -offset  # type: ignore[operator]
    return strided(batch, others.with_levels([*others.dims, last], {last: length}), [*strides, down + across], first)  # type: ignore[operator]


@rule("diagonal", torch.linalg.diagonal)
def diagonal(func: Function, input: Any, offset: int = 0, dim1: int | None = None, dim2: int | None = None) -> Tensor:
    defaults = (-2, -1) if func is torch.linalg.diagonal else (0, 1)
    dims = [default if dim is None else dim for dim, default in zip((dim1, dim2), defaults, strict=True)]
    dims = wrapped_dims("diagonal", dims, input.dim())
    if input._structure.batch_dim in dims:
        raise unsupported(func, "across the batch")
    return view_of(input, lambda batch: _diagonal(batch, offset, dims))


@rule("diag_embed")
def diag_embed(func: Function, input: Any, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    batch, rank = Batch.of(input), input.dim() + 1
    dims = wrapped_dims("diag_embed", (dim1, dim2), rank)
    if rank == 1 or batch.structure.batch_dim == rank - 2 or not (batch.is_dense(rank - 2) or known(offset == 0)):
        raise unsupported(func, "of the batch, or of a ragged dim with an offset,")
    if batch.is_dense(rank - 2):
        result = batch.with_rows(func(batch.rows, offset))
    else:
        column, row = batch.unsqueezed(rank - 1), batch.unsqueezed(rank - 2)
        on_diagonal = calculate(torch.eq, counting(column, rank - 2), counting(row, rank - 1))
        result = calculate(torch.where, on_diagonal, column, batch.rows.new_zeros(()))
    order = list(range(rank - 2))
    for place, dim in sorted(zip(dims, (rank - 2, rank - 1), strict=True)):
        order.insert(place, dim)
    return result.permuted(order).result()
