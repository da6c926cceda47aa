"""Reductions of each item to one row, and the way back. Each equals the dense operator on dim 0 of each item."""

import torch
from torch import Tensor

from ._common import Number, fake, is_integral, new_size, ragged


def sum(values: Tensor, offsets: Tensor) -> Tensor:
    """The sum of each item, ``(B, *rest)``. An empty item gives 0."""
    return ragged().sum(values, offsets)


def mean(values: Tensor, offsets: Tensor) -> Tensor:
    """The mean of each item. An empty item gives nan."""
    return ragged().mean(values, offsets)


def prod(values: Tensor, offsets: Tensor) -> Tensor:
    """The product of each item. An empty item gives 1."""
    return ragged().prod(values, offsets)


def max(values: Tensor, offsets: Tensor, initial: Number | None = None) -> tuple[Tensor, Tensor]:
    """The maximum of each item and its first row. Where ``initial`` is larger, or the item empty, the row is -1."""
    return ragged().max(values, offsets, initial)


def min(values: Tensor, offsets: Tensor, initial: Number | None = None) -> tuple[Tensor, Tensor]:
    """The minimum of each item and its first row. Where ``initial`` is smaller, or the item empty, the row is -1."""
    return ragged().min(values, offsets, initial)


def amax(values: Tensor, offsets: Tensor, initial: Number | None = None) -> Tensor:
    """The maximum of each item and ``initial``. Ties share the gradient."""
    return ragged().amax(values, offsets, initial)


def amin(values: Tensor, offsets: Tensor, initial: Number | None = None) -> Tensor:
    """The minimum of each item and ``initial``. Ties share the gradient."""
    return ragged().amin(values, offsets, initial)


def logsumexp(values: Tensor, offsets: Tensor) -> Tensor:
    """The log of each item's sum of exponentials. An empty item gives -inf."""
    return ragged().logsumexp(values, offsets)


def var(values: Tensor, offsets: Tensor, correction: float = 1.0) -> Tensor:
    """The variance of each item."""
    return ragged().var(values, offsets, correction)


def any(values: Tensor, offsets: Tensor) -> Tensor:
    """Whether any row of each item is true."""
    return ragged().any(values, offsets)


def all(values: Tensor, offsets: Tensor) -> Tensor:
    """Whether all rows of each item are true."""
    return ragged().all(values, offsets)


def spread(rows: Tensor, offsets: Tensor, total_length: int | None = None) -> Tensor:
    """Repeats ``rows[i]`` for each row of item i."""
    return ragged().spread(rows, offsets, total_length)


def positions(offsets: Tensor, total_length: int | None = None) -> Tensor:
    """Each row's position within its item."""
    return ragged().positions(offsets, total_length)


def item_ids(offsets: Tensor, total_length: int | None = None) -> Tensor:
    """The number of each row's item."""
    return ragged().item_ids(offsets, total_length)


@fake("_reduce")
def _(values: Tensor, offsets: Tensor, op: str, initial: Number | None, correction: float) -> tuple[Tensor, Tensor]:
    items, row = offsets.shape[0] - 1, values.shape[1:]
    result = values.new_empty(items, *row, dtype=torch.int64 if op in ("sum", "prod") and is_integral(values) else None)
    return result, values.new_empty(items if op in ("max", "min") else 0, *row, dtype=torch.int64)


@fake("_reduce_backward")
def _(grad: Tensor, values: Tensor, *rest: object) -> Tensor:
    return values.new_empty(values.shape)


@fake("spread")
def _(rows: Tensor, offsets: Tensor, total_length: int | None = None) -> Tensor:
    return rows.new_empty(new_size(total_length), *rows.shape[1:])


@fake("positions")
def _(offsets: Tensor, total_length: int | None = None) -> Tensor:
    return offsets.new_empty(new_size(total_length), dtype=torch.int64)


@fake("_lengths")
def _(offsets: Tensor, *rest: object) -> Tensor:
    return offsets.new_empty(offsets.shape[0] - 1, dtype=torch.int64)


@fake("_offsets")
def _(lengths: Tensor) -> Tensor:
    return lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int64)
