"""Functions along one dim: an operator on a ragged dim, and torch's own function on a dense one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..batch import Batch, each_tensor, is_ragged, widened_by_autocast
from ..blocks import coordinates, lines_along, reordered
from ..checks import known_contiguous, listed, wrapped_dim, wrapped_dims
from ..errors import unsupported
from ..items import picked
from ..length import Length
from ..operands import Frame
from ..registry import Function, rule
from ..sizes import given_sizes
from ..type import RaggedTensor


def item_dim(func: Any, x: Any, dim: int | None) -> int:
    """``dim``, which must be one of each item's own."""
    structure = x.structure if isinstance(x, Batch) else x._structure
    if dim is None or x.dim() == 0 or (dim := wrapped_dim(dim, x.dim())) == structure.batch_dim:
        raise unsupported(func, "across the batch, or without a dim,")
    return dim


def along(batch: Batch, dim: int, operator: Callable[[Tensor, Tensor], Tensor]) -> Batch:
    """Runs an operator that keeps the shape on the lines along a ragged dim."""
    order = batch.structure.dims
    batch, offsets = lines_along(batch, dim)
    rows = batch.rows
    if (
        len(order) > 1
        and rows.dim() > 1
        and known_contiguous(heads := rows.movedim(0, -1))
        and not known_contiguous(rows)
    ):
        # Attention scores have their heads first in memory. The lines of all heads are one batch, so nothing moves.
        offsets = batch.structure.line_offsets(1, rows.device, math.prod(rows.shape[1:]))
        result = operator(heads.flatten(), offsets).view(heads.shape).movedim(-1, 0)
    else:
        result = operator(rows, offsets)
    return reordered(batch.with_rows(result), order)


def softmax_along(name: str, batch: Batch, dim: int, dtype: Any = None) -> Batch:
    if batch.is_dense(dim):
        return batch.with_rows(getattr(torch, name)(batch.rows, batch.structure.rows_dim(dim), dtype=dtype))
    rows = widened_by_autocast(batch.rows) if dtype is None else batch.rows.to(dtype)
    return along(batch.with_rows(rows), dim, getattr(ops, name))


@rule("softmax log_softmax softmin")
def softmax(
    func: Function, input: RaggedTensor, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0
) -> RaggedTensor:
    batch, name = Batch.of(input), func.__name__.removeprefix("special_")
    if name == "softmin":
        batch, name = batch.with_rows(-batch.rows), "softmax"
    return softmax_along(name, batch, item_dim(func, input, dim), dtype).result()


@rule("sort argsort")
def sort(
    func: Function, input: RaggedTensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> Any:
    batch, dim = Batch.of(input), item_dim(func, input, dim)
    if batch.is_dense(dim):
        rows_dim = batch.structure.rows_dim(dim)
        return batch.results(func(batch.rows, dim=rows_dim, descending=descending, stable=bool(stable)))
    batch, offsets = lines_along(batch, dim)
    if func in (torch.argsort, Tensor.argsort):
        return batch.results(ops.argsort(batch.rows, offsets, descending))
    return batch.results(torch.return_types.sort(ops.sort(batch.rows, offsets, descending)))


@rule("topk")
def topk(func: Function, input: RaggedTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    batch, dim = Batch.of(input), item_dim(func, input, dim)
    if batch.is_dense(dim):
        return batch.results(func(batch.rows, k, batch.structure.rows_dim(dim), largest, sorted))
    batch, offsets = lines_along(batch, dim)
    structure = batch.structure.with_levels(batch.structure.dims[:-1])
    results = torch.return_types.topk(ops.topk(batch.rows, offsets, k, largest))
    return Batch(batch.rows, structure).results(each_tensor(results, lambda x: x.movedim(1, structure.rows_dim(dim))))


@rule("flip")
def flip(func: Function, input: RaggedTensor, *args: Any, **kwargs: Any) -> RaggedTensor:
    batch = Batch.of(input)
    structure, dims = batch.structure, wrapped_dims("flip", given_sizes(args, kwargs), input.dim())[: input.dim()]
    dense = [structure.rows_dim(d) for d in dims if batch.is_dense(d)]
    if dense or not dims:
        batch = batch.with_rows(batch.rows.flip(dense))
    for dim in dims:
        if dim == structure.batch_dim:
            batch = picked(batch, torch.arange(structure.items.count - 1, -1, -1, device=input.device))
        elif dim in structure.dims:
            batch = along(batch, dim, ops.flip)
    return batch.result()


@rule("roll")
def roll(func: Function, input: RaggedTensor, shifts: Any, dims: Any = None) -> RaggedTensor:
    if dims is None or not listed(dims) or input.dim() == 0:
        raise unsupported(func, "without dims")
    batch = Batch.of(input)
    for shift, dim in zip(listed(shifts), listed(dims), strict=True):
        if (dim := wrapped_dim(dim, input.dim())) == batch.structure.batch_dim:
            batch = picked(batch, torch.arange(batch.structure.items.count, device=input.device).roll(shift))
        elif batch.is_dense(dim):
            batch = batch.with_rows(batch.rows.roll(shift, batch.structure.rows_dim(dim)))
        else:
            batch = along(batch, dim, lambda rows, offsets, shift=shift: ops.roll(rows, offsets, shift))  # type: ignore[misc]
    return batch.result()


def counting(batch: Batch, dim: int) -> Any:
    """Each element's position on ``dim``, as an operand for ``batch``."""
    trailing = [1] * (batch.dim() - 1 - dim)
    if batch.is_dense(dim):
        return torch.arange(batch.size(dim), device=batch.rows.device).view(-1, *trailing)  # type: ignore[call-overload]
    structure = batch.structure.with_levels([dim])
    positions = coordinates(structure, dim, batch.rows)
    return Batch(positions.view(positions.shape[0], *[1] * (batch.dim() - len(structure.special_dims))), structure)


@rule("tril triu", takes_lengths=True)
def triangle(func: Function, input: Any, diagonal: Any = 0) -> RaggedTensor:
    if not is_ragged(input) or input.dim() < 2:
        raise unsupported(func, "of a dense tensor or a vector")
    batch, dims = Batch.of(input), [item_dim(func, input, -2), item_dim(func, input, -1)]
    if batch.structure.leading <= dims[0] and type(diagonal) is not Length:
        return batch.results(func(batch.rows, diagonal))
    frame = Frame.of(batch)
    row, column = (frame.rows_of(counting(batch, dim)) for dim in dims)
    above = column - row - (frame.rows_of_number(diagonal.on(input.device)) if type(diagonal) is Length else diagonal)
    return batch.results(batch.rows.masked_fill(above > 0 if func.__name__ == "tril" else above < 0, 0))
