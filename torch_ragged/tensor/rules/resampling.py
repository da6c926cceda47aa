"""Resizing, and trading channels for places."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._private import shares_memory
from ..arguments import has_numbers
from ..batch import Batch, widened_by_autocast, widened_on_cpu
from ..errors import unsupported
from ..interpolation import Method, resampled
from ..length import Length, Size
from ..planes import Planes
from ..registry import Function, rule
from ..reshaping import reshaped
from ..type import RaggedTensor
from .nn import channels_second, from_channels_second
from .reshape import per_item_view

_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2, "nearest": 0, "nearest-exact": 0, "area": 0}


def resized(
    func: Function, input: Any, sizes: Sequence[Any], mode: str, factors: Any = None, **options: bool
) -> Tensor:
    """One dim after the other. A size of None keeps that dim."""
    planes = Planes(func, per_item_view(input, sizes), len(sizes))
    batch, items = planes.batch, planes.batch.structure.items
    sizes = [old if size is None else size for old, size in zip(planes.sizes, sizes, strict=True)]
    if not mode.startswith("nearest"):
        if not input.is_floating_point():
            raise unsupported(func, f"of {input.dtype}")
        batch = batch.with_rows(batch.rows.to(torch.promote_types(input.dtype, torch.float32)))
    for dim, size, factor in reversed(list(zip(planes.dims, sizes, factors or [None] * len(sizes), strict=True))):
        old, new = batch.structure.length(dim), size if type(size) is Length else Length.repeated(items, size)
        for length in (old, new):
            length.require(length.each > 0, f"{func.__name__}: the old and the new sizes must be above 0")
        if options.get("antialias") and dim == planes.dims[-1] and batch.rows.is_cpu:
            new.require(new.each > 1, "interpolate: torch's own kernel is wrong with antialias for a width of 1")
        batch = resampled(batch, dim, new.as_size(func.__name__), Method(mode, factor, **options))
    return planes.result(batch.with_rows(batch.rows.to(input.dtype)), sizes)


@rule("", F.interpolate, takes_lengths=True)
def interpolate(
    func: Function,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    rank, given = input.dim() - 2, size if scale_factor is None else scale_factor
    given = list(given) if isinstance(given, list | tuple) else [given] * rank
    if (size is None) == (scale_factor is None) or len(given) != rank or not 1 <= rank <= 3:
        raise ValueError(f"interpolate: shape {tuple(input.shape)} needs a size or a scale_factor for {rank} dims.")
    fits = _RANKS.get(mode) in (0, rank) and (_RANKS[mode] or align_corners is None)
    if not fits or (antialias and _RANKS[mode] != 2) or (recompute_scale_factor and size is not None):
        raise unsupported(func, f"of {input.dim()} dims in mode '{mode}' with these options")
    if any(isinstance(x, Tensor) for x in given) or (size is not None and not all(map(_is_whole, given))):
        raise unsupported(func, f"to the size {size}")
    if has_numbers(scale_factor):
        raise unsupported(func, "by a factor that differs by item")
    batch = Batch.of(input := per_item_view(input, given))
    if batch.structure.leading <= 2 and batch.is_dense(1) and not has_numbers(given):  # each row holds whole samples
        options = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        rows = func(batch.rows.flatten(0, -rank - 2), *options)
        return batch.results(rows.unflatten(0, batch.rows.shape[: -rank - 1]))
    widened = widened_on_cpu if mode == "area" else widened_by_autocast
    if (mode != "area" or rank == 3) and (wide := widened(batch.rows)) is not batch.rows:
        input = batch.results(wide)
    if size is not None:
        sizes, factors = given, None
    else:
        sizes = [_scaled(old, factor) for old, factor in zip(batch.sizes()[2:], given, strict=True)]
        factors = None if recompute_scale_factor or mode == "area" else given
    return resized(func, input, sizes, mode, factors, align_corners=bool(align_corners), antialias=antialias)


def _is_whole(size: Any) -> bool:
    return hasattr(size, "__index__") and not isinstance(size, bool)


def _scaled(size: Any, factor: float) -> Size:
    return size * int(factor) if factor == int(factor) else math.floor(size * float(factor))


def _regrouped(func: Function, input: RaggedTensor, parts: list[Size], order: list[int], sizes: list[Size]) -> Tensor:
    """Splits the last three dims into five ``parts``, puts those in ``order``, and joins them to ``sizes``."""
    item, batch_dim = Batch.of(input).item(), input._structure.batch_dim
    lead = item.sizes()[:-3]
    result = reshaped(item, [*lead, *parts]).permuted([*range(len(lead)), *[len(lead) + d for d in order]])
    result = reshaped(result, [*lead, *sizes]).with_batch(batch_dim)
    return result.results(result.rows.clone() if shares_memory(result.rows, item.rows) else result.rows)


@rule("pixel_shuffle pixel_unshuffle")
def pixel_shuffle(func: Function, input: RaggedTensor, *args: int, **kwargs: int) -> Tensor:
    (factor,), batch = [*args, *kwargs.values()], Batch.of(input)
    if input.dim() < 3 or not batch.is_dense(input.dim() - 3) or (batch.structure.batch_dim or 0) > input.dim() - 3:
        raise unsupported(func, f"of shape {tuple(input.shape)}")
    channels, height, width = batch.sizes()[-3:]
    if factor < 1:
        raise RuntimeError(f"{func.__name__}: the factor must be above 0, but is {factor}.")
    if func.__name__ == "pixel_shuffle":
        channels = channels // factor**2
        parts, sizes = [channels, factor, factor, height, width], [channels, height * factor, width * factor]
        return _regrouped(func, input, parts, [0, 3, 1, 4, 2], sizes)
    for size in (height, width):
        if type(size) is Length:
            size.require(size.each % factor == 0, f"pixel_unshuffle: {factor} must divide the height and the width")
    height, width = height // factor, width // factor
    parts, sizes = [channels, height, factor, width, factor], [channels * factor**2, height, width]
    return _regrouped(func, input, parts, [0, 2, 4, 1, 3], sizes)


@rule("channel_shuffle local_response_norm")
def across_channels(func: Function, input: RaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    batch = Batch.of(input)
    samples = channels_second(func, batch)
    if input.dim() < 3:
        raise unsupported(func, f"of {input.dim()} dims")
    # With the rank of the input, since that decides the dtype under autocast.
    result = func(samples[..., None].flatten(2)[(..., *[None] * (input.dim() - 3))], *args, **kwargs)
    return from_channels_second(batch, result.view(samples.shape))
