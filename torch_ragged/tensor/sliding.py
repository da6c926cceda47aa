"""Slides a window over each item. No window sees two items."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .. import ops
from .batch import Batch
from .blocks import coordinates, per_row
from .checks import known
from .length import Length, at_least, at_most
from .structure import Structure


class Window(NamedTuple):
    """On one dim."""

    size: int
    stride: int
    dilation: int
    left: int
    right: int
    ceil: bool = False

    @property
    def span(self) -> int:
        """From its first row to its last."""
        return self.dilation * (self.size - 1) + 1

    def count(self, length: Any) -> Any:
        """Of the windows on an item."""
        slack = self.left + self.right - self.span
        if self.ceil:  # a last window may be partial, but must not start in the padding
            slack = min(slack + self.stride - 1, self.left - 1)
        return (length + (slack + self.stride)) // self.stride


def columns(windows: Sequence[Window]) -> list[list[int]]:
    """The sizes, strides, paddings and dilations, as the operators take them."""
    return [[int(getattr(window, name)) for window in windows] for name in ("size", "stride", "left", "dilation")]


def _output_length(name: str, length: Length, window: Window) -> Length:
    """An empty item stays empty."""
    count = window.count(length)
    if count is length:
        return length

    def checked() -> Length:
        long_enough = (count.on(length.each.device) > 0) | (length.each == 0)
        length.require(long_enough, f"{name}: an item is shorter than the window, which spans {window.span}")
        return at_least(count, 0) if window.count(0) <= 0 else at_most(count, length * window.count(1)).as_size(name)

    return length.cached(window, checked)


def output_structure(name: str, structure: Structure, windows: Sequence[Window]) -> Structure:
    lengths = [_output_length(name, *pair) for pair in zip(structure.lengths, windows, strict=True)]
    return structure.with_levels(structure.dims, dict(zip(structure.dims, lengths, strict=True)))


def tap_places(source: Structure, target: Structure, windows: Sequence[Window], like: Tensor) -> tuple[Tensor, Tensor]:
    """For each window and tap, the row's number within its item, and whether it is inside the item."""
    place: Any = 0
    inside: Any = True
    for level, (dim, window) in enumerate(zip(source.dims, windows, strict=True)):
        shape = [window.size if d == level else 1 for d in range(len(windows))]
        taps = (torch.arange(window.size, device=like.device) * window.dilation - window.left).view(shape)
        first, length = (
            cast(Tensor, x)[(slice(None), *[None] * len(windows))]
            for x in (coordinates(target, dim, like), per_row(source.length(dim), target, like))
        )
        at = first * window.stride + taps
        place, inside = place * length + at, (at >= 0) & (at < length) & inside
    return place.flatten(1), inside.flatten(1)


def taps_of(batch: Batch, target: Structure, windows: Sequence[Window], fill: Any) -> Tensor:
    """The rows under each window, as (windows, taps, *row). The operators take less time and memory."""
    place, inside = tap_places(batch.structure, target, windows, batch.rows)
    starts = ops.spread(batch.offsets()[:-1].long(), target.offsets(place.device), target.total)
    rows = torch.cat([batch.rows, batch.rows.new_full((1, *batch.rows.shape[1:]), fill)])
    return rows[torch.where(inside, place + starts[:, None], batch.rows.shape[0])]


def by_operator(batch: Batch, target: Structure, operator: Callable[[Tensor, Tensor, Tensor, int], Tensor]) -> Batch:
    """For rows of shape (N, C). ``operator`` takes values, sizes, new sizes and the number of new rows."""
    rows, count = batch.rows, batch.rows.shape[1]
    host = batch.structure.lengths[0].on_host().device
    sizes, new_sizes = batch.structure.table(host), target.table(host)
    if known(count == 1):
        return Batch(operator(rows.squeeze(1), sizes, new_sizes, target.total).unsqueeze(1), target)
    # Each of an item's N samples is an item to the operator.
    result = operator(
        rows.transpose(0, 1).flatten(0, 1), sizes.repeat(count, 1), new_sizes.repeat(count, 1), target.total * count
    )
    return Batch(result.unflatten(0, (count, target.total)).transpose(0, 1), target)
