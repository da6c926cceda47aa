"""Pooling, on one to three dims."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..arguments import has_numbers
from ..batch import Batch, autocasts_on_cpu, each_tensor, widened_on_cpu
from ..blocks import coordinates, per_row
from ..checks import listed
from ..errors import unsupported
from ..planes import Planes, per_dim, spatial_rank
from ..registry import Function, rule
from ..sliding import Window, by_operator, columns, output_structure, tap_places, taps_of
from ..structure import Structure
from ..type import RaggedTensor
from .resampling import resized


def within_rows(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Pooling, where the pooled dims are dense: each row is a sample. None if they are not."""
    rank = spatial_rank(func)
    if input._structure.leading > input.dim() - rank or not 1 <= input.dim() - rank <= 2:
        return None
    batch = Batch.of(input)
    lead = batch.rows.shape[:-rank]
    result = func(batch.rows.reshape(lead.numel(), 1, *batch.rows.shape[-rank:]), *args, **kwargs)
    return batch.results(each_tensor(result, lambda part: part.view(*lead, *part.shape[2:])))


def _autocast(func: Function, input: Any) -> Any:
    """On the CPU, autocast pools three dims in float32."""
    if spatial_rank(func) < 3 or not autocasts_on_cpu(input) or func.__name__ == "max_pool3d_with_indices":
        return input
    batch = Batch.of(input)
    return batch.results(widened_on_cpu(batch.rows))


def _pooling_windows(func: Function, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> list[Window]:
    sizes, paddings = per_dim(func, "kernel_size", size, 1), per_dim(func, "padding", padding, 0)
    if any(amount > size // 2 for amount, size in zip(paddings, sizes, strict=True)):
        raise RuntimeError(f"{func.__name__}: padding must be at most half of kernel_size {size}, but is {padding}.")
    strides = sizes if stride is None or listed(stride) == [] else per_dim(func, "stride", stride, 1)
    each = zip(sizes, strides, per_dim(func, "dilation", dilation, 1), paddings, paddings, strict=True)
    return [Window(*window, ceil) for window in each]


@rule(" ".join(f"max_pool{n}d max_pool{n}d_with_indices" for n in "123"))
def max_pool(func: Function, input: RaggedTensor, *args: Any, **kwargs: Any) -> Any:
    result = within_rows(func, input, *args, **kwargs)
    return _max_pool(func, _autocast(func, input), *args, **kwargs) if result is None else result


def _max_pool(
    func: Function,
    input: RaggedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    planes, windows = Planes(func, input), _pooling_windows(func, kernel_size, stride, padding, dilation, ceil_mode)
    batch, with_indices = planes.batch, return_indices or "indices" in func.__name__
    target = output_structure(func.__name__, batch.structure, windows)
    if input.is_floating_point() and not with_indices:
        return planes.after(_pooled(ops.max_pool, batch, target, *columns(windows)), windows)
    taps = taps_of(batch, target, windows, -math.inf if input.is_floating_point() else torch.iinfo(input.dtype).min)
    place, inside = tap_places(batch.structure, target, windows, taps)
    # Where all is the lowest value, the first tap wins, which must be a real one.
    best = torch.maximum(taps.detach().argmax(1, keepdim=True), inside.byte().argmax(1)[:, None, None, None])
    numbers = torch.arange(taps.shape[1], device=taps.device)[:, None, None]
    best = torch.maximum(best, (taps.isnan() * numbers).amax(1, keepdim=True))  # of several nans, the last wins
    chosen = numbers == best
    values = planes.after(Batch(torch.where(chosen, taps, 0).sum(1, dtype=taps.dtype), target), windows)
    if not with_indices:
        return values
    return values, planes.after(Batch(place.gather(1, best.flatten(1)).view(best[:, 0].shape), target), windows)


def _pooled(operator: Function, batch: Batch, target: Structure, *window: list[int]) -> Batch:
    return by_operator(batch, target, lambda *planes: operator(*planes[:3], *window, planes[3]))


@rule("avg_pool1d avg_pool2d avg_pool3d")
def avg_pool(func: Function, input: RaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    result = within_rows(func, input, *args, **kwargs)
    return _avg_pool(func, _autocast(func, input), *args, **kwargs) if result is None else result


def _avg_pool(
    func: Function,
    input: RaggedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    planes, windows = Planes(func, input), _pooling_windows(func, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override == 0:
        raise RuntimeError(f"{func.__name__}: divisor_override must not be 0.")
    batch, is_real = planes.batch, input.is_floating_point()
    target = output_structure(func.__name__, batch.structure, windows)
    sizes, strides, paddings, _ = columns(windows)
    if is_real:  # a sum may overflow a half type
        wide = batch.with_rows(batch.rows.to(torch.promote_types(input.dtype, torch.float32)))
        sums = _pooled(ops.sum_pool, wide, target, sizes, strides, paddings)
    else:
        sums = Batch(taps_of(batch, target, windows, 0).sum(1), target)
    divisor: Any = divisor_override or math.prod(sizes)
    if divisor_override is None and (ceil_mode or (not count_include_pad and any(paddings))):
        divisor = _counted(batch.structure, sums, windows, count_include_pad)
    means = sums.rows.div(divisor, rounding_mode=None if is_real else "trunc")
    return planes.after(sums.with_rows(means.to(input.dtype)), windows)


def _counted(source: Structure, result: Batch, windows: list[Window], with_padding: bool) -> Tensor:
    """How many places each window averages."""
    count: Any = 1
    for dim, window in zip(source.dims, windows, strict=True):
        reach = window.left if with_padding else 0
        first = coordinates(result.structure, dim, result.rows) * window.stride - window.left
        length: Any = per_row(source.length(dim), result.structure, result.rows)
        count = count * (torch.minimum(first + window.span, length + reach) - first.clamp_min(-reach))
    return count[:, None, None]


@rule("lp_pool1d lp_pool2d lp_pool3d")
def lp_pool(
    func: Function, input: RaggedTensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> Tensor:
    if (result := within_rows(func, input, norm_type, kernel_size, stride, ceil_mode)) is not None:
        return result
    if norm_type == 0 or math.isinf(norm_type):
        raise unsupported(func, f"with norm_type {norm_type}")
    batch = Batch.of(input)
    powers = _autocast(func, batch.results(batch.rows.pow(norm_type)))
    means = Batch.of(_avg_pool(func, powers, kernel_size, stride, 0, ceil_mode))
    rows = means.rows.sign() * means.rows.abs().relu()  # with torch's gradient at 0 and nan
    return means.results((rows * math.prod(per_dim(func, "kernel_size", kernel_size, 1))).pow(1 / norm_type))


def _maxima(rows: Tensor, offsets: Tensor, with_indices: bool) -> tuple[Tensor, Tensor]:
    """Of several nans, pooling takes the last and ``max`` the first. Only indices and gradients show that."""
    if not (with_indices or rows.requires_grad):
        return ops.max(rows, offsets)
    places = ops.positions(offsets, rows.shape[0]).view(rows.shape[0], *[1] * (rows.dim() - 1))
    indices = torch.maximum(ops.max(rows.detach(), offsets)[1], ops.amax(rows.isnan() * places, offsets))
    return ops.gather(rows, offsets, indices, torch.arange(offsets.shape[0], device=rows.device)), indices


@rule(
    " ".join(f"adaptive_avg_pool{n}d adaptive_max_pool{n}d adaptive_max_pool{n}d_with_indices" for n in "123"),
    takes_lengths=True,
)
def adaptive_pool(func: Function, input: RaggedTensor, output_size: Any, return_indices: bool = False) -> Any:
    """One dim after the other, each of which becomes dense."""
    input = _autocast(func, input)
    if has_numbers(output_size) or any(size is None for size in listed(output_size)):
        if "max" in func.__name__:
            raise unsupported(func, "with None or a length as a size")
        return resized(func, input, listed(output_size) * (spatial_rank(func) // len(listed(output_size))), "area")
    options = {"return_indices": True} if return_indices else {}
    if (result := within_rows(func, input, output_size, **options)) is not None:
        return result
    planes, sizes = Planes(func, input), per_dim(func, "output_size", output_size, 1)
    with_indices = return_indices or "indices" in func.__name__ or func is torch.adaptive_max_pool1d
    batch = planes.batch.with_rows(planes.batch.rows.squeeze(1)) if planes.lacks_n else planes.batch
    if with_indices and len(sizes) > 1:
        raise unsupported(func, "with indices, on several dims,")
    for dim, bins in reversed(list(zip(planes.dims, sizes, strict=True))):
        length = batch.structure.length(dim)
        length.require(length.each > 0, f"{func.__name__}: an item is empty")
        rows, offsets, firsts = batch.rows, batch.structure.line_offsets(1, batch.rows.device), None
        lines, structure = offsets.shape[0] - 1, batch.structure.with_levels(batch.structure.dims[:-1])
        if bins > 1:
            rows, offsets, firsts = ops.bin_items(rows, offsets, bins)
        rows, indices = (
            (ops.mean(rows, offsets), None) if "avg" in func.__name__ else _maxima(rows, offsets, with_indices)
        )
        batch = Batch(rows.unflatten(0, (lines, bins)).movedim(1, structure.rows_dim(dim)), structure)
    if not with_indices:
        return batch.result()
    assert indices is not None
    indices = indices if firsts is None else indices + firsts.view(firsts.shape[0], *[1] * (indices.dim() - 1))
    return batch.result(), batch.results(indices.unflatten(0, (lines, bins)).movedim(1, structure.rows_dim(dim)))
