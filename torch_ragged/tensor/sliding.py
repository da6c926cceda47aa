"""Slides a window over each item, with torch's dense kernels. No window sees two items."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .. import ops
from .._private import is_compiling
from .batch import Batch
from .blocks import coordinates, per_row
from .checks import depends_on_data, known, listed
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


class Kernels(NamedTuple):
    """Two ways to work out the same results. Each gives one tensor or several."""

    # On (N, C, height, width), without padding.
    dense: Callable[[Tensor], Any] | None
    # On the rows under each window, (windows, taps, N, C). It gives (windows, N, C).
    on_taps: Callable[[Tensor], Any]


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


def _by_taps(batch: Batch, target: Structure, windows: Sequence[Window], fill: Any, kernels: Kernels) -> list[Tensor]:
    """Needs no padding, but as many times the memory as a window has taps."""
    place, inside = tap_places(batch.structure, target, windows, batch.rows)
    starts = ops.spread(batch.offsets()[:-1].long(), target.offsets(place.device), target.total)
    rows = torch.cat([batch.rows, batch.rows.new_full((1, *batch.rows.shape[1:]), fill)])
    return listed(kernels.on_taps(rows[torch.where(inside, place + starts[:, None], batch.rows.shape[0])]))


def _side_by_side(batch: Batch, target: Structure, window: Window, fill: Any, kernels: Kernels) -> list[Tensor]:
    """The items stand in one line, each in a slot that starts at a multiple of the stride."""
    rows, device, stride = batch.rows, batch.rows.device, window.stride
    count, gap = target.items.count, window.left + window.right + 2 * (stride - 1)
    total = rows.shape[0] + count * gap + window.span
    starts = (batch.offsets()[:-1] + torch.arange(count, device=device) * gap + (stride - 1)) // stride
    slots = torch.cat([starts * stride, starts.new_full((1,), total)])
    line = ops.shift_items(rows, batch.offsets(), slots, window.left, fill, total)
    results = []
    assert kernels.dense is not None
    for result in listed(kernels.dense(line[None].permute(2, 3, 0, 1))):  # channels last, so that nothing is transposed
        result = result[:, :, 0].permute(2, 0, 1)
        slots = torch.cat([starts, starts.new_full((1,), result.shape[0])])
        results.append(ops.shift_items(result, slots, target.offsets(device), 0, 0, target.total))
    return results


def slide(name: str, batch: Batch, windows: Sequence[Window], fill: Any, kernels: Kernels) -> list[Batch]:
    """``batch`` has rows of shape (N, C), and one ragged dim for each window, in order."""
    target = output_structure(name, batch.structure, windows)
    total, count = batch.rows.shape[0], target.items.count
    fits_a_line = (
        len(windows) == 1 and kernels.dense is not None and not depends_on_data(total) and not known(count == 0)
    )
    if fits_a_line and not is_compiling():  # wide gaps between many tiny items would be most of the line
        fits_a_line = count * (windows[0].left + windows[0].right) <= total * windows[0].size + 4096
    if fits_a_line:
        results = _side_by_side(batch, target, windows[0], fill, kernels)
    else:
        results = _by_taps(batch, target, windows, fill, kernels)
    return [Batch(rows, target) for rows in results]
