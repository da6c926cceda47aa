"""Resizes one ragged dim as ``F.interpolate`` does: each new place is a weighted sum of a few old ones, its taps."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from .batch import Batch
from .blocks import coordinates, per_row, repeated_rows, strided
from .checks import require_all
from .length import Length, at_least
from .structure import Structure


class Method(NamedTuple):
    mode: str
    factor: float | None  # torch then measures places by it, and not by the ratio of the sizes
    align_corners: bool = False
    antialias: bool = False

    @property
    def reach(self) -> int:
        """Of the filter, to each side."""
        return 2 if self.mode == "bicubic" else 1


class _Taps(NamedTuple):
    """An entry for each tap of each new place of each item."""

    place: Tensor
    tap: Tensor
    old: Tensor  # the item's sizes
    new: Tensor

    def scale(self, method: Method, dtype: torch.dtype) -> Any:
        """How far apart the new places are among the old ones, rounded as in torch."""
        if method.align_corners:
            return (self.old - 1).to(dtype) / (self.new - 1).clamp_min(1) * (self.new > 1)
        if method.factor is None:
            return self.old.to(dtype) / self.new
        return torch.full_like(self.old, 1 / method.factor, dtype=dtype)


def _nearest(taps: _Taps, method: Method, dtype: torch.dtype) -> Tensor:
    def nearest(dtype: torch.dtype) -> Tensor:
        place = taps.place.to(dtype) + (0.5 if method.mode == "nearest-exact" else 0)
        return (place * taps.scale(method, dtype)).float().long().minimum(taps.old - 1)

    # Which of two formulas torch takes depends on the size and the memory layout of a tensor.
    index, other = nearest(dtype), nearest(torch.float32)
    if method.mode == "nearest":
        other = torch.where(taps.new == taps.old, taps.place, other)
        other = torch.where(taps.new == 2 * taps.old, taps.place // 2, other)
    require_all(
        index == other,
        "interpolate: torch's own kernels disagree on which place is nearest. Give a size, and float32",
        lambda i: f"an item goes from {taps.old[i]} to {taps.new[i]}",
    )
    return index


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return torch.where(distance < 1, near, far * (distance < 2))


def _filtered(taps: _Taps, method: Method, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale, is_cubic = taps.scale(method, dtype), method.mode == "bicubic"
    centre = scale * taps.place if method.align_corners else scale * (taps.place.to(dtype) + 0.5) - 0.5
    if not is_cubic:
        centre = torch.where(taps.old == taps.new, taps.place, centre.clamp_min(0))
    index = centre.floor().long() + taps.tap + (1 - method.reach)
    distance = (index - centre).abs()
    if not is_cubic:  # a dim that keeps its size does not read the neighbours, which may be inf
        index = torch.where(taps.old == taps.new, taps.place, index)
    return index.clamp_min(0).minimum(taps.old - 1), _cubic(distance, -0.75) if is_cubic else 1 - distance


def _antialiased(taps: _Taps, method: Method, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The filter widens when the item shrinks. Gives the places, weights not yet scaled, and which taps are spare."""
    scale = torch.where(taps.old == taps.new, 1, taps.scale(method, dtype))  # torch skips such a dim
    centre, width = scale * (taps.place.to(dtype) + 0.5), scale.clamp_min(1)
    index = (centre - width * method.reach + 0.5).long().clamp_min(0) + taps.tap
    end = (centre + width * method.reach + 0.5).long().minimum(taps.old)
    distance = ((index - centre + 0.5) / width).abs()
    weight = _cubic(distance, -0.5) if method.mode == "bicubic" else (1 - distance).clamp_min(0)
    return index.minimum(end - 1), weight, (index >= end) | ((taps.old == taps.new) & (index != taps.place))


def _in_bins(taps: _Taps, method: Method, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    index, end = taps.place * taps.old // taps.new + taps.tap, -(-(taps.place + 1) * taps.old // taps.new)
    return index.minimum(end - 1), torch.ones_like(index, dtype=dtype), index >= end


def _tap_count(old: Length, new: Length, method: Method) -> Length:
    if method.mode == "area":
        return ((old + new - 1) // new + 1).as_size("interpolate")
    if not method.antialias:
        return Length.repeated(old.items, 1 if method.mode.startswith("nearest") else 2 * method.reach)
    if method.align_corners or method.factor is None:
        widest = at_least((old + new) // at_least(new - 1, 1), 1)
        return (widest * (2 * method.reach) + 1).as_size("interpolate")
    return Length.repeated(old.items, 2 * method.reach * math.ceil(1 / method.factor) + 1)


def resampled(batch: Batch, dim: int, new: Length, method: Method) -> Batch:
    structure, rows, tap_dim = batch.structure, batch.rows, batch.dim()
    old, strides = structure.length(dim), structure.strides()
    target, count = structure.with_length(dim, new), _tap_count(old, new, method)
    line = Structure(structure.items, (new, count), (dim, tap_dim), None)
    sizes: Any = (per_row(length, line, rows) for length in (old, new))
    taps = _Taps(coordinates(line, dim, rows), coordinates(line, tap_dim, rows), *sizes)
    dtype, weight, is_spare = torch.promote_types(rows.dtype, torch.float32), None, None
    if method.mode.startswith("nearest"):
        index = _nearest(taps, method, dtype)
    elif method.mode == "area" or method.antialias:
        index, weight, is_spare = (_antialiased if method.antialias else _in_bins)(taps, method, dtype)
        weight, bags = weight.masked_fill(is_spare, 0), line.line_offsets(1, rows.device)
        sums = ops.spread(ops.sum(weight, bags), bags, weight.shape[0])
        weight = weight / sums.masked_fill(sums == 0, 1)
    else:
        index, weight = _filtered(taps, method, dtype)

    # The same for each line of the item.
    full = target.with_levels([*target.dims, tap_dim], {tap_dim: count})
    numbers = batch.with_rows(torch.arange(rows.shape[0], device=rows.device))
    firsts = strided(numbers, full, [0 if d in (dim, tap_dim) else strides[d] for d in full.dims]).rows
    places = firsts + repeated_rows(Batch(index * per_row(strides[dim], line, rows), line), full)
    taken = ops.gather(rows, _one_item(rows), places, _one_item(places))
    if weight is None:
        return Batch(taken, target)
    if is_spare is not None:  # a weight of 0 would turn inf into nan
        taken = taken.masked_fill(repeated_rows(Batch(is_spare, line), full)[:, None, None], 0)
    taken = taken * repeated_rows(Batch(weight, line), full)[:, None, None]
    if count.constant is not None:
        return Batch(taken.unflatten(0, (target.total, count.constant)).sum(1), target)
    return Batch(ops.sum(taken, full.line_offsets(1, rows.device)), target)


def _one_item(rows: Tensor) -> Tensor:
    return torch.arange(2, device=rows.device) * rows.shape[0]
