"""Copies that rearrange the rows of each item: reordering, broadcasting and slicing its ragged dims."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .batch import Batch
from .checks import known
from .length import Length, Size
from .structure import Structure, table_of


def strided(source: Batch, target: Structure, strides: Sequence[Size], first: Size = 0) -> Batch:
    """``as_strided`` on each item's rows. ``strides`` has one entry for each ragged dim of ``target``."""
    device = source.rows.device
    starts = source.offsets()[:-1]
    if type(first) is Length or not known(first == 0):
        starts = starts + (first.on(device) if type(first) is Length else first)
    if not target.dims:
        return Batch(ops.take_windows(source.rows, starts, target.offsets(device), target.total), target)
    steps = table_of(target.items, strides, device)
    return Batch(ops.take_blocks(source.rows, starts, target.table(device), steps, target.total), target)


def reordered(batch: Batch, dims: Sequence[int]) -> Batch:
    """The same batch, with its ragged dims in the order ``dims`` among the rows. A copy, unless they are already."""
    if tuple(dims) == batch.structure.dims:
        return batch
    strides = batch.structure.strides()
    return strided(batch, batch.structure.with_levels(dims), [strides[d] for d in dims])


def with_last(batch: Batch, dims: Sequence[int]) -> Batch:
    """With these ragged dims varying fastest, so that each line along them is a run of rows."""
    return reordered(batch, [*[d for d in batch.structure.dims if d not in dims], *dims])


def lines_along(batch: Batch, dim: int) -> tuple[Batch, Tensor]:
    """The batch and the offsets for an operator that works along the ragged ``dim``."""
    batch = with_last(batch, [dim])
    return batch, batch.structure.line_offsets(1, batch.rows.device)


def with_ragged(batch: Batch, dims: Sequence[int]) -> Batch:
    """The same batch, ragged on exactly ``dims``, in that order. Some of them may have been dense."""
    for dim in dims:
        batch = batch.widened(dim)
    return reordered(batch, dims)


def repeated_rows(source: Batch, target: Structure) -> Tensor:
    """The rows of ``source`` for each row of ``target``, which has its ragged dims and may have more."""
    own = source.structure
    if own.dims == target.dims:
        return source.rows
    if not own.dims:
        return ops.spread(source.rows, target.offsets(source.rows.device), target.total)
    strides = own.strides()
    return strided(source, target, [strides.get(d, 0) for d in target.dims]).rows


def sliced(batch: Batch, dim: int, first: Size, length: Length, step: int = 1) -> Batch:
    """``length`` places from ``first`` on along the ragged ``dim``. The caller has checked that they exist."""
    structure, device = batch.structure, batch.rows.device
    target = structure.with_length(dim, length)
    if len(structure.dims) > 1:
        strides = structure.strides()
        return strided(
            batch, target, [strides[d] * (step if d == dim else 1) for d in target.dims], strides[dim] * first
        )
    firsts = None if type(first) is int and first == 0 else table_of(target.items, [first], device)[:, 0]
    return Batch(
        ops.take_steps(batch.rows, batch.offsets(), target.offsets(device), firsts, step, target.total), target
    )


def shifted(batch: Batch, dim: int, shift: Size, length: Length, filler: Any) -> Batch:
    """Moves each line along the ragged ``dim`` by ``shift`` places, into one of ``length``, which may cut it."""
    batch, offsets = lines_along(batch, dim)
    structure = batch.structure.with_length(dim, length)
    new_offsets, total = structure.line_offsets(1, batch.rows.device), structure.total
    if not isinstance(shift, Length):
        return Batch(ops.shift_items(batch.rows, offsets, new_offsets, shift, filler, total), structure)
    firsts: Any = per_row(-shift, structure.with_levels(structure.dims[:-1]), batch.rows)
    rows = ops.take_steps(batch.rows, offsets, new_offsets, firsts, 1, total)
    if filler != 0:
        is_real = batch.rows.new_ones(batch.rows.shape[0], *[1] * (rows.dim() - 1), dtype=torch.bool)
        rows = rows.masked_fill(~ops.take_steps(is_real, offsets, new_offsets, firsts, 1, total), filler)
    return Batch(rows, structure)


def selected(batch: Batch, dim: int, index: Size) -> Batch:
    """One place on the ragged ``dim``. The caller has checked that it exists."""
    strides = batch.structure.strides()
    others = [strides[d] for d in batch.structure.dims if d != dim]
    return strided(batch, batch.structure.removed([dim]), others, strides[dim] * index)


def coordinates(structure: Structure, dim: int, like: Tensor) -> Tensor:
    """Each row's position on the ragged ``dim``. It may be shared, so it must not be handed out."""
    along = structure.with_levels([dim])
    return repeated_rows(Batch(along.count.positions(like.device), along), structure)


def per_row(size: Size, structure: Structure, like: Tensor) -> Tensor | int:
    """For each row, its item's ``size``."""
    if not isinstance(size, Length):
        return size
    each = size.on(like.device)
    return ops.spread(each, structure.offsets(like.device), structure.total) if structure.dims else each
