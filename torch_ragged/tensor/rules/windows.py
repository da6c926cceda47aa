"""Convolution and pooling on (B, C, T). The items stand in one row, just far enough apart for no window to see two."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ...ops._common import ragged
from ..checks import depends_on_data, expected, known, larger, require_all, total_of
from ..layout import each, from_rows, like, listed, max_length, offsets_from, rows_of
from ..registry import Function, rule, unsupported
from ..type import RaggedTensor


class _Window(NamedTuple):
    span: int  # from its first row to its last
    stride: int
    dilation: int
    left: int
    right: int
    ceil: bool = False

    def count(self, length: Any) -> Any:
        """Of the windows on an item."""
        slack = self.left + self.right - self.span
        if self.ceil:  # a last window may be partial, but must not start in the padding
            slack = min(slack + self.stride - 1, self.left - 1)
        return (length + slack) // self.stride + 1


def _checked_rows(func: Function, x: Any) -> Tensor:
    if not isinstance(x, RaggedTensor) or x.dim() != 3 or x._dim != 2:
        raise unsupported(func, "unless the input alone is ragged, as in (B, C, T),")
    return rows_of(x)


def _one(func: Function, name: str, value: Any, least: int) -> int:
    (number, *more) = listed(value)
    if more or number < least:
        raise RuntimeError(f"{func.__name__}: {name} must be one number of at least {least}, but is {value}.")
    return number


def _copy_items(rows: Tensor, offsets: Tensor, new_offsets: Tensor, total: int, first: int, fill: Any) -> Tensor:
    return ragged()._stride_rows(rows, offsets, new_offsets, total, None, first, 1, False, fill)


def _slide(
    func: Function, x: RaggedTensor, window: _Window, fill: Any, dense: Callable[..., Any], on_taps: Callable[..., Any]
) -> tuple[list[RaggedTensor], Tensor]:
    """Returns the results, and where each item starts in the row.

    ``dense`` works on (1, C, 1, length), without padding. The compiler cannot lower that for a length that depends on
    data, so ``on_taps`` does the same on the gathered (windows, size, C) and their places in the row.
    """
    rows, offsets, items, stride = _checked_rows(func, x), x._offsets, x.shape[0], window.stride
    new_offsets, total = offsets, rows.shape[0]
    if stride != 1 or window.count(0) != 0:
        lengths = offsets.diff().long()
        counts = window.count(lengths)
        require_all(
            (counts > 0) | (lengths == 0),
            f"{func.__name__}: an item is shorter than the window",
            lambda i: f"item {i} has {lengths[i]} rows, but the window spans {window.span}",
        )
        counts = counts * (lengths > 0)
        new_offsets, total = offsets_from(counts), total_of(counts)

    gap = window.left + window.right + 2 * (stride - 1)
    length = rows.shape[0] + items * gap + window.span
    starts = (offsets[:-1] + torch.arange(items, device=x.device) * gap + (stride - 1)) // stride
    if known(items == 0):
        row = F.pad(rows, (0, 0, 0, length))
    else:
        slots = torch.cat([starts * stride, starts.new_full((1,), length)])
        row = _copy_items(rows, offsets, slots, length, -window.left, fill)
    if depends_on_data(length):
        firsts = torch.arange((length - window.span) // stride + 1, device=x.device)[:, None] * stride
        places = firsts + torch.arange(0, window.span, window.dilation, device=x.device)
        slid = listed(on_taps(row[places], places))
    else:  # channels last, so that nothing is transposed
        slid = [result[0, :, 0].t() for result in listed(dense(row[None, None].permute(0, 3, 1, 2)))]
    results = []
    for result in slid:
        if known(items == 0):
            result = result[:0]
        else:
            slots = torch.cat([starts, starts.new_full((1,), result.shape[0])])
            result = _copy_items(result, slots, new_offsets, total, 0, 0)
        results.append(from_rows(x, result, new_offsets, larger(window.count(max_length(x)), 0)))
    return results, starts * stride + window.left


@rule("conv1d")
def conv1d(
    func: Function,
    input: RaggedTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> RaggedTensor:
    stride, dilation = _one(func, "stride", stride, 1), _one(func, "dilation", dilation, 1)
    if weight.dim() != 3 or not expected(weight.shape[1] * groups == _checked_rows(func, input).shape[1]):
        raise RuntimeError(
            f"conv1d: a weight of shape {tuple(weight.shape)} in {groups} groups does not fit {tuple(input.shape)}."
        )
    span = dilation * (weight.shape[2] - 1) + 1
    if padding == "same" and stride == 1:
        left, right = (span - 1) // 2, span // 2
    elif isinstance(padding, str) and padding != "valid":
        raise RuntimeError(f"conv1d: padding must be a number, 'valid', or 'same' at stride 1, but is '{padding}'.")
    else:
        left = right = 0 if padding == "valid" else _one(func, "padding", padding, 0)

    def dense(row: Tensor) -> Tensor:
        return F.conv2d(row, weight[:, :, None], bias, (1, stride), 0, (1, dilation), groups)

    def on_taps(taps: Tensor, places: Tensor) -> Tensor:
        taps, filters = taps.mT.reshape(taps.shape[0], groups, weight[0].numel()), weight.flatten(1)
        if groups == 1:
            return F.linear(taps[:, 0], filters, bias)
        out = (taps[:, :, None] * filters.unflatten(0, (groups, -1))).sum(3).flatten(1)
        return out if bias is None else out + bias

    return _slide(func, input, _Window(span, stride, dilation, left, right), 0, dense, on_taps)[0][0]


def _pooling_window(func: Function, size: Any, stride: Any, padding: Any, dilation: int, ceil: bool) -> _Window:
    size, padding = _one(func, "kernel_size", size, 1), _one(func, "padding", padding, 0)
    if padding > size // 2:
        raise RuntimeError(f"{func.__name__}: padding must be at most half of kernel_size {size}, but is {padding}.")
    stride = size if stride in (None, [], ()) else _one(func, "stride", stride, 1)
    return _Window(dilation * (size - 1) + 1, stride, dilation, padding, padding, ceil)


def _or_within_rows(pool: Callable[..., Any]) -> Callable[..., Any]:
    """On (B, T, D) the pooled dim is dense, and each row is pooled as a channel."""

    @functools.wraps(pool)
    def either(func: Function, input: RaggedTensor, *args: Any, **kwargs: Any) -> Any:
        if input.dim() != 3 or input._dim != 1:
            return pool(func, input, *args, **kwargs)
        return each(func(rows_of(input)[:, None], *args, **kwargs), lambda part: like(input, part[:, 0]))

    return either


@rule("max_pool1d max_pool1d_with_indices")
@_or_within_rows
def max_pool1d(
    func: Function,
    input: RaggedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    dilation = _one(func, "dilation", dilation, 1)
    window = _pooling_window(func, kernel_size, stride, padding, dilation, ceil_mode)
    size, steps = (1, listed(kernel_size)[0]), (1, window.stride)
    lowest = -math.inf if input.is_floating_point() else torch.iinfo(input.dtype).min
    with_indices = return_indices or "indices" in func.__name__

    def dense(row: Tensor) -> Any:
        return F.max_pool2d_with_indices(row, size, steps, (0, 0), (1, dilation))[: 1 + with_indices]

    def on_taps(taps: Tensor, places: Tensor) -> Any:
        chosen = torch.arange(size[1], device=taps.device)[:, None] == taps.argmax(1, keepdim=True)
        return [torch.where(chosen, x, 0).sum(1, dtype=x.dtype) for x in (taps, places[:, :, None])[: 1 + with_indices]]

    results, starts = _slide(func, input, window, lowest, dense, on_taps)
    if not with_indices:
        return results[0]
    values, places = results
    indices = rows_of(places) - ops.spread(starts[:, None], places._offsets, rows_of(places).shape[0])
    # Where all is -inf, the first row wins, which must be a real one.
    return values, from_rows(places, torch.where(indices < 0, indices % dilation, indices))


@rule("avg_pool1d")
@_or_within_rows
def avg_pool1d(
    func: Function,
    input: RaggedTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> RaggedTensor:
    window = _pooling_window(func, kernel_size, stride, padding, 1, ceil_mode)
    (means,), _ = _slide(
        func,
        input,
        window,
        0,
        lambda row: F.avg_pool2d(row, (1, window.span), (1, window.stride)),
        lambda taps, _: taps.mean(1),
    )
    if not ceil_mode and (count_include_pad or window.left == 0):
        return means
    rows, reach = rows_of(means), window.left if count_include_pad else 0
    first = ops.positions(means._offsets, rows.shape[0]) * window.stride - window.left
    lengths = ops.spread(input._offsets.diff(), means._offsets, rows.shape[0])
    counted = torch.minimum(first + window.span, lengths + reach) - first.clamp_min(-reach)
    return from_rows(
        means,
        (rows * (window.span / counted[:, None].to(torch.promote_types(rows.dtype, torch.float32)))).to(rows.dtype),
    )


@rule("adaptive_avg_pool1d adaptive_max_pool1d adaptive_max_pool1d_with_indices")
@_or_within_rows
def adaptive_pool1d(func: Function, input: RaggedTensor, output_size: Any, return_indices: bool = False) -> Any:
    """The result is dense."""
    rows, offsets, bins = _checked_rows(func, input), input._offsets, _one(func, "output_size", output_size, 1)
    lengths = ragged()._lengths(offsets, rows.shape[0], 1, func.__name__)[:, None]
    edges = torch.arange(bins + 1, device=rows.device) * lengths
    first = edges[:, :-1] // bins
    if bins > 1:  # neighbouring bins may share a row
        starts = (offsets[:-1, None] + first).flatten()
        offsets = offsets_from(((edges[:, 1:] + bins - 1) // bins - first).flatten())
        rows = ragged()._stride_rows(rows, None, offsets, None, starts, 0, 1, False, 0)
    shape = input.shape[0], bins, input.shape[1]
    if "avg" in func.__name__:
        return ops.mean(rows, offsets).view(shape).mT
    values, indices = [x.view(shape).mT for x in ops.max(rows, offsets)]
    with_indices = return_indices or "indices" in func.__name__ or func is torch.adaptive_max_pool1d
    return (values, indices + first[:, None]) if with_indices else values


@rule("lp_pool1d")
@_or_within_rows
def lp_pool1d(
    func: Function, input: RaggedTensor, norm_type: float, kernel_size: int, stride: Any = None, ceil_mode: bool = False
) -> RaggedTensor:
    rows = _checked_rows(func, input)
    if norm_type == 0 or math.isinf(norm_type):
        raise unsupported(func, f"with norm_type {norm_type}")
    means = avg_pool1d(func, from_rows(input, rows.pow(norm_type)), kernel_size, stride, 0, ceil_mode)
    sums = rows_of(means) * kernel_size
    return from_rows(means, sums.masked_fill(sums == 0, 0).pow(1 / norm_type))  # with torch's gradient at 0
