"""Gathering and scattering along one dim."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..aliasing import note_write, rows_to_write
from ..batch import Batch, first_structure, is_ragged
from ..blocks import with_ragged
from ..checks import expected
from ..errors import unsupported
from ..operands import Frame
from ..registry import Function, rule
from ..structure import Structure
from .along import item_dim
from .reshape import expand


def _beside(func: Function, x: Any, others: Structure, dim: int) -> Batch:
    """``x`` with the ragged dims of ``others``, in their order, and then ``dim`` if it is ragged there."""
    if not is_ragged(x):
        if not others.hidden and not all(expected(x.shape[d] == others.form[d]) for d in others.special_dims):
            raise unsupported(func, f"with a dense tensor of shape {tuple(x.shape)}, which does not cover all rows,")
        if others.hidden and others.dims:
            raise unsupported(func, "with a fixed size beside a ragged dim")
        return Batch(Frame(others, x.dim()).all_rows_of(x), others)
    batch = Batch.of(x)
    own = batch.structure
    if own.batch_dim != others.batch_dim or set(own.dims) - {dim} != set(others.dims):
        raise unsupported(func, "of tensors that differ in their other ragged dims")
    if not expected(own.items.count == others.items.count):
        raise RuntimeError(f"{func.__name__}: the batches have {others.items.count} and {own.items.count} items.")
    for d in others.dims:
        others.length(d).require_same(own.length(d))
    return with_ragged(batch, [*others.dims, *([dim] if dim in own.dims else [])])


def aligned(func: Function, dim: int, *tensors: Any) -> tuple[list[Batch], int]:
    """Tensors of one rank that may differ in their size on ``dim``. If that is ragged in one, it is in all."""
    x = next(filter(is_ragged, tensors))
    dim, structure = item_dim(func, x, dim), x._structure
    if any(other.dim() != x.dim() for other in tensors):
        raise RuntimeError(f"{func.__name__}: the shapes {[tuple(other.shape) for other in tensors]} differ in rank.")
    others = structure.with_levels([d for d in structure.dims if d != dim])
    batches = [_beside(func, other, others, dim) for other in tensors]
    if all(batch.is_dense(dim) for batch in batches):
        return batches, dim
    return [batch.widened(dim) for batch in batches], dim


def _line_offsets(batch: Batch) -> Tensor:
    return batch.structure.line_offsets(1, batch.rows.device)


def as_given(result: Batch, given: Tensor, dim: int) -> Tensor:
    """With ``dim`` dense again if it was in ``given``."""
    was_ragged = is_ragged(given) and dim in given._structure.dims  # type: ignore[attr-defined]
    return (result if was_ragged or result.is_dense(dim) else result.narrowed(given.shape[dim])).result()


@rule("gather")
def gather(func: Function, input: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Tensor:
    (source, places), dim = aligned(func, dim, input, index)
    if source.is_dense(dim):
        return places.results(source.rows.gather(source.structure.rows_dim(dim), places.rows))
    if places.rows.dim() > 1 and not all(
        expected(a >= b) for a, b in zip(source.rows.shape[1:], places.rows.shape[1:], strict=True)
    ):
        raise RuntimeError(
            f"gather: the index, of shape {tuple(index.shape)}, does not fit the shape {tuple(input.shape)}."
        )
    rows = source.rows[(slice(None), *[slice(size) for size in places.rows.shape[1:]])]
    return as_given(
        places.with_rows(ops.gather(rows, _line_offsets(source), places.rows, _line_offsets(places))), index, dim
    )


@rule("take_along_dim")
def take_along_dim(func: Function, input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    x = input if is_ragged(input) else indices
    dim = item_dim(func, x, dim)
    if input.dim() != indices.dim():
        raise RuntimeError(f"take_along_dim: input has {input.dim()} dims, but indices has {indices.dim()}.")
    special = first_structure(x).special_dims
    sizes = [-1 if d == dim or d in special else max(input.shape[d], indices.shape[d]) for d in range(x.dim())]
    wide = [expand(func, part, sizes) if is_ragged(part) else part.expand(sizes) for part in (input, indices)]
    return gather(func, wide[0], dim, wide[1])


@rule("scatter scatter_add scatter_reduce scatter_ scatter_add_ scatter_reduce_")
def scatter(func: Function, input: Any, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    name = func.__name__
    source = args[0] if args else kwargs.pop("src" if "src" in kwargs else "value")
    is_tensor = isinstance(source, Tensor) and (source.dim() > 0 or is_ragged(source))
    (target, places, *given), dim = aligned(func, dim, input, index, *[source] * is_tensor)
    dense = getattr(Tensor, name.removesuffix("_"))
    if target.is_dense(dim):
        rows = dense(
            target.rows,
            target.structure.rows_dim(dim),
            places.rows,
            given[0].rows if given else source,
            *args[1:],
            **kwargs,
        )
    else:
        if given:
            places.structure.length(dim).require_same(given[0].structure.length(dim))
        rows = dense(
            target.rows, 0, _row_numbers(target, places), given[0].rows if given else source, *args[1:], **kwargs
        )
    result = as_given(target.with_rows(rows), input, dim)
    if not name.endswith("_"):
        return result
    if not is_ragged(input):
        raise unsupported(func, "into a dense tensor")
    rows_to_write(input).copy_(Frame.of(input).rows_of(result))
    return note_write(input)


def _row_numbers(target: Batch, places: Batch) -> Tensor:
    """The rows of ``target`` that an index along its last ragged dim names. Gathering checks the index."""
    numbers = torch.arange(target.rows.shape[0], device=target.rows.device)
    numbers = numbers.view(numbers.shape[0], *[1] * (places.rows.dim() - 1)).expand(-1, *places.rows.shape[1:])
    return ops.gather(numbers, _line_offsets(target), places.rows, _line_offsets(places))
