"""Operators that copy runs of rows into items whose offsets the caller gives."""

from torch import Tensor

from ._common import Number, fake, new_size, ragged


def take_windows(values: Tensor, starts: Tensor, offsets: Tensor, total_length: int | None = None) -> Tensor:
    """Item i is the rows from ``starts[i]`` on, as many as ``offsets`` says. Rows that do not exist are 0."""
    return ragged().take_windows(values, starts, offsets, total_length)


def take_steps(
    values: Tensor,
    offsets: Tensor,
    new_offsets: Tensor,
    firsts: Tensor | None = None,
    step: int = 1,
    total_length: int | None = None,
) -> Tensor:
    """Row p of new item i is row ``firsts[i] + p * step`` of item i, or 0 if it has no such row."""
    return ragged().take_steps(values, offsets, new_offsets, firsts, step, total_length)


def shift_items(
    values: Tensor,
    offsets: Tensor,
    new_offsets: Tensor,
    shift: int = 0,
    value: Number = 0,
    total_length: int | None = None,
) -> Tensor:
    """Moves each item by ``shift`` rows into one of another length. ``value`` fills what is left."""
    return ragged().shift_items(values, offsets, new_offsets, shift, value, total_length)


def extend_items(
    values: Tensor, offsets: Tensor, new_offsets: Tensor, left: int, mode: str, total_length: int | None = None
) -> Tensor:
    """Grows each item as ``F.pad`` does in ``mode``, with ``left`` of the new rows before it."""
    return ragged().extend_items(values, offsets, new_offsets, left, mode, total_length)


def bin_items(values: Tensor, offsets: Tensor, bins: int) -> tuple[Tensor, Tensor, Tensor]:
    """The ``bins`` bins of adaptive pooling for each item, as values, offsets and each bin's first row in its item."""
    return ragged().bin_items(values, offsets, bins)


@fake("take_windows")
@fake("_add_windows")
def _(values: Tensor, starts: Tensor, offsets: Tensor, total_length: int | None = None) -> Tensor:
    return values.new_empty(new_size(total_length), *values.shape[1:])


@fake("take_steps")
@fake("_put_steps")
@fake("shift_items")
def _(
    values: Tensor,
    offsets: Tensor,
    new_offsets: Tensor,
    firsts_or_shift: object = None,
    step_or_value: object = None,
    total_length: int | None = None,
) -> Tensor:
    return values.new_empty(new_size(total_length), *values.shape[1:])
