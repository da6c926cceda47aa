"""Convolution and pooling, on one to three dims."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ..._private import is_compiling
from ..batch import Batch, each_tensor, for_autocast
from ..blocks import coordinates, per_row, with_last, with_ragged
from ..checks import expected, listed
from ..errors import unsupported
from ..registry import Function, rule
from ..sliding import Kernels, Window, slide, tap_places
from ..structure import Structure
from ..type import RaggedTensor
from .nn import check_shared


def spatial_rank(func: Function) -> int:
    return next(int(letter) for letter in func.__name__ if letter.isdigit())


def per_dim(func: Function, name: str, value: Any, least: int) -> list[int]:
    numbers, rank = listed(value), spatial_rank(func)
    if len(numbers) not in (1, rank) or min(numbers) < least:
        raise RuntimeError(f"{func.__name__}: {name} must be 1 or {rank} numbers of at least {least}, but is {value}.")
    return numbers * (rank // len(numbers))


class Planes:
    """A batch of shape (N, C, *spatial), with all spatial dims ragged and rows of shape (N, C)."""

    def __init__(self, func: Function, input: RaggedTensor) -> None:
        batch, self.dims = Batch.of(input), list(range(input.dim() - spatial_rank(func), input.dim()))
        structure = batch.structure
        if not 1 <= self.dims[0] <= 2 or structure.batch_dim or (structure.batch_dim == 0 and self.dims[0] == 1):
            raise unsupported(func, f"of shape {tuple(input.shape)}")
        if not set(structure.dims) <= set(self.dims):
            raise unsupported(func, "with ragged channels (transpose to (B, C, ...) first)")
        self.fixed = {d: input.shape[d] for d in self.dims if batch.is_dense(d)}
        batch = with_ragged(batch, self.dims)
        self.lacks_n = batch.rows.dim() == 2
        self.batch = batch.with_rows(batch.rows[:, None]) if self.lacks_n else batch

    def result(self, batch: Batch, sizes: Sequence[Any]) -> Tensor:
        """``sizes`` are the new sizes, which count for the dims that were dense."""
        batch = batch.with_rows(batch.rows.squeeze(1)) if self.lacks_n else batch
        for dim in reversed(self.fixed):
            batch = with_last(batch, [dim]).narrowed(sizes[dim - self.dims[0]])
        return batch.result()

    def slid(self, func: Function, windows: list[Window], fill: Any, kernels: Kernels) -> list[Batch]:
        return slide(func.__name__, self.batch, windows, fill, kernels)

    def after(self, batch: Batch, windows: list[Window]) -> Tensor:
        return self.result(
            batch, [window.count(self.fixed.get(d, 0)) for d, window in zip(self.dims, windows, strict=True)]
        )


def within_rows(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Pooling, where the pooled dims are dense: each row is a sample. None if they are not."""
    rank = spatial_rank(func)
    if input._structure.leading > input.dim() - rank or not 1 <= input.dim() - rank <= 2:
        return None
    batch = Batch.of(input)
    lead = batch.rows.shape[:-rank]
    result = func(batch.rows.reshape(lead.numel(), 1, *batch.rows.shape[-rank:]), *args, **kwargs)
    return batch.results(each_tensor(result, lambda part: part.view(*lead, *part.shape[2:])))


def _plane(values: Sequence[int], filler: int) -> list[int]:
    """For torch's 2-D kernels, which serve one dim too."""
    return [filler] * (2 - len(values)) + list(values)


@rule("conv1d conv2d conv3d")
def convolve(
    func: Function,
    input: RaggedTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    check_shared(func, input, weight, bias)
    if not input._structure.dims and input.dim() == weight.dim():
        batch = Batch.of(input)
        result = func(batch.rows.flatten(0, 1), weight, bias, stride, padding, dilation, groups)
        return batch.results(result.unflatten(0, batch.rows.shape[:2]))
    planes, strides, dilations = (
        Planes(func, input),
        per_dim(func, "stride", stride, 1),
        per_dim(func, "dilation", dilation, 1),
    )
    if weight.dim() != len(strides) + 2 or not expected(weight.shape[1] * groups == planes.batch.rows.shape[2]):
        raise RuntimeError(
            f"{func.__name__}: a weight of shape {tuple(weight.shape)} in {groups} groups "
            f"does not fit {tuple(input.shape)}."
        )
    spans = [step * (size - 1) + 1 for step, size in zip(dilations, weight.shape[2:], strict=True)]
    if padding == "same" and set(strides) == {1}:
        sides = [((span - 1) // 2, span // 2) for span in spans]
    elif isinstance(padding, str) and padding != "valid":
        raise RuntimeError(
            f"{func.__name__}: padding must be a number, 'valid', or 'same' at stride 1, but is '{padding}'."
        )
    else:
        sides = [(n, n) for n in per_dim(func, "padding", 0 if padding == "valid" else padding, 0)]
    windows = [
        Window(size, stride, dilation, *side)
        for size, stride, dilation, side in zip(weight.shape[2:], strides, dilations, sides, strict=True)
    ]

    def dense(plane: Tensor) -> Tensor:
        filters = weight if weight.dim() == 4 else weight[:, :, None]
        return F.conv2d(plane, filters, bias, _plane(strides, 1), 0, _plane(dilations, 1), groups)

    def on_taps(taps: Tensor) -> Tensor:
        filters, count = weight.flatten(2).mT, taps.shape[0]  # (out, taps, in)
        if groups == 1:
            return F.linear(taps.transpose(1, 2).flatten(2), filters.flatten(1), bias)
        taps, filters = taps.unflatten(3, (groups, -1)), filters.unflatten(0, (groups, -1))
        if is_compiling():  # it fuses this, and cannot lower bmm for a size that depends on data
            out = (for_autocast(taps)[:, :, :, :, None] * for_autocast(filters).permute(2, 0, 1, 3)[:, None]).sum(
                (1, 5)
            )
        else:
            out = torch.einsum("wtngi,goti->wngo", taps, filters)
        out = out.reshape(count, taps.shape[2], weight.shape[0])
        return out if bias is None else out + bias.to(out.dtype)

    if all(window == Window(1, 1, 1, 0, 0) for window in windows):
        return planes.after(planes.batch.with_rows(on_taps(planes.batch.rows[:, None])), windows)
    return planes.after(planes.slid(func, windows, 0, Kernels(dense, on_taps))[0], windows)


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
    return _max_pool(func, input, *args, **kwargs) if result is None else result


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
    lowest = -math.inf if input.is_floating_point() else torch.iinfo(input.dtype).min
    sizes, strides, dilations = (_plane([window[field] for window in windows], 1) for field in range(3))

    def dense(plane: Tensor) -> Tensor:
        return F.max_pool2d_with_indices(plane, sizes, strides, (0, 0), dilations)[0]

    def on_taps(taps: Tensor) -> list[Tensor]:
        best = taps.detach().argmax(1, keepdim=True)
        chosen = torch.arange(taps.shape[1], device=taps.device)[:, None, None] == best
        return [torch.where(chosen, taps, 0).sum(1, dtype=taps.dtype), best[:, 0]]

    if not (return_indices or "indices" in func.__name__):
        return planes.after(planes.slid(func, windows, lowest, Kernels(dense, on_taps))[0], windows)
    values, best = planes.slid(func, windows, lowest, Kernels(None, on_taps))
    place, inside = tap_places(planes.batch.structure, values.structure, windows, best.rows)
    # Where all is -inf, the first tap wins, which must be a real one.
    tap = torch.maximum(best.rows.flatten(1), inside.byte().argmax(1, keepdim=True))
    return planes.after(values, windows), planes.after(
        best.with_rows(place.gather(1, tap).view(best.rows.shape)), windows
    )


@rule("avg_pool1d avg_pool2d avg_pool3d")
def avg_pool(func: Function, input: RaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    result = within_rows(func, input, *args, **kwargs)
    return _avg_pool(func, input, *args, **kwargs) if result is None else result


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
    sizes, strides = (_plane([window[field] for window in windows], 1) for field in range(2))
    rows, is_real = planes.batch.rows, input.is_floating_point()
    varies = divisor_override is None and (ceil_mode or (not count_include_pad and any(w.left for w in windows)))
    divisor = 1 if varies else divisor_override or math.prod(sizes)
    if varies and is_real:  # a sum may overflow a half type
        planes.batch = planes.batch.with_rows(rows.to(torch.promote_types(rows.dtype, torch.float32)))

    def divided(sums: Tensor, count: Any) -> Tensor:
        return sums / count if is_real else sums.div(count, rounding_mode="trunc")

    def on_taps(taps: Tensor) -> Tensor:
        return divided(taps.sum(1, dtype=torch.promote_types(taps.dtype, torch.float32) if is_real else None), divisor)

    kernels = Kernels(lambda plane: F.avg_pool2d(plane, sizes, strides, divisor_override=divisor), on_taps)
    (sums,) = planes.slid(func, windows, 0, kernels)
    if varies:
        sums = sums.with_rows(divided(sums.rows, _counted(planes.batch.structure, sums, windows, count_include_pad)))
    return planes.after(sums.with_rows(sums.rows.to(rows.dtype)), windows)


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
    means = Batch.of(_avg_pool(func, batch.results(batch.rows.pow(norm_type)), kernel_size, stride, 0, ceil_mode))
    sums = means.rows * math.prod(per_dim(func, "kernel_size", kernel_size, 1))
    return means.results(sums.masked_fill(sums == 0, 0).pow(1 / norm_type))  # with torch's gradient at 0


@rule(" ".join(f"adaptive_avg_pool{n}d adaptive_max_pool{n}d adaptive_max_pool{n}d_with_indices" for n in "123"))
def adaptive_pool(func: Function, input: RaggedTensor, output_size: Any, return_indices: bool = False) -> Any:
    """One dim after the other, each of which becomes dense."""
    options = {"return_indices": True} if return_indices else {}
    if (result := within_rows(func, input, output_size, **options)) is not None:
        return result
    if None in listed(output_size):
        raise unsupported(func, "with None as a size")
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
        rows, indices = (ops.mean(rows, offsets), None) if "avg" in func.__name__ else ops.max(rows, offsets)
        batch = Batch(rows.unflatten(0, (lines, bins)).movedim(1, structure.rows_dim(dim)), structure)
    if not with_indices:
        return batch.result()
    assert indices is not None
    indices = indices if firsts is None else indices + firsts.view(firsts.shape[0], *[1] * (indices.dim() - 1))
    return batch.result(), batch.results(indices.unflatten(0, (lines, bins)).movedim(1, structure.rows_dim(dim)))
