"""Operators that choose and rearrange rows. Those that change the lengths return ``(values, offsets)``."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ._common import Number, fake, ragged

Ragged = tuple[Tensor, Tensor]
Bound = int | Tensor | None


def pick_items(values: Tensor, offsets: Tensor, index: Tensor) -> Ragged:
    """The items that ``index`` names, or for which a mask is true."""
    return ragged().pick_items(values, offsets, index)


def slice(values: Tensor, offsets: Tensor, start: Bound = None, stop: Bound = None, step: int = 1) -> Ragged:
    """``item[start:stop:step]`` for each item. A tensor gives each item a bound of its own."""
    if not isinstance(start, Tensor) and not isinstance(stop, Tensor):
        return ragged().slice(values, offsets, start, stop, step)
    start, stop = (
        b if b is None or isinstance(b, Tensor) else torch.full((), b, device=offsets.device) for b in (start, stop)
    )
    return torch.ops.ragged.slice.Tensor(values, offsets, start, stop, step)


def select(values: Tensor, offsets: Tensor, index: int | Tensor) -> Tensor:
    """``item[index]`` for each item, ``(B, *rest)``. A tensor gives each item an index of its own."""
    if isinstance(index, Tensor):
        return torch.ops.ragged.select.Tensor(values, offsets, index)
    return ragged().select(values, offsets, index)


def gather(values: Tensor, offsets: Tensor, index: Tensor, index_offsets: Tensor) -> Tensor:
    """``item.gather(0, item_of_index)`` for each item. A 1-D index takes whole rows."""
    return ragged().gather(values, offsets, index, index_offsets)


def keep_rows(values: Tensor, offsets: Tensor, mask: Tensor) -> Ragged:
    """The rows for which ``mask`` is true."""
    return ragged().keep_rows(values, offsets, mask)


def flip(values: Tensor, offsets: Tensor) -> Tensor:
    """Reverses each item."""
    return ragged().flip(values, offsets)


def roll(values: Tensor, offsets: Tensor, shift: int) -> Tensor:
    """Rolls each item by ``shift`` rows."""
    return ragged().roll(values, offsets, shift)


def pad_items(values: Tensor, offsets: Tensor, left: int, right: int, value: Number = 0) -> Ragged:
    """Adds rows before and after each item. A negative number crops."""
    return ragged().pad_items(values, offsets, left, right, value)


def cat_items(values: Sequence[Tensor], offsets: Sequence[Tensor]) -> Ragged:
    """Joins batches item by item: item i is their items i, end to end."""
    return ragged().cat_items(values, offsets)


@fake("flip")
@fake("roll")
def _(values: Tensor, *rest: object) -> Tensor:
    return values.new_empty(values.shape)


@fake("_gather")
def _(values: Tensor, offsets: Tensor | None, index: Tensor, *rest: object) -> Tensor:
    return values.new_empty(index.shape[0], *values.shape[1:])


@fake("_scatter_add")
def _(source: Tensor, offsets: Tensor | None, index: Tensor, groups: Tensor | None, bounds: int, total: int) -> Tensor:
    return source.new_empty(total, *source.shape[1:])


@fake("cat_items")
def _(values: list[Tensor], offsets: list[Tensor]) -> Ragged:
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in values))
    joined = values[0].new_empty(sum(part.shape[0] for part in values), *values[0].shape[1:], dtype=dtype)
    return joined, offsets[0].new_empty(offsets[0].shape, dtype=torch.int64)
