"""Convolution, its transpose and unfolding, on one to three dims."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ..aliasing import view_of
from ..batch import Batch, for_autocast
from ..blocks import strided
from ..checks import expected, known, wrapped_dim
from ..errors import unsupported
from ..length import Length, at_most
from ..planes import Planes, per_dim
from ..registry import Function, rule
from ..sliding import Window, by_operator, columns, output_structure, taps_of
from ..structure import Structure
from ..type import RaggedTensor
from .nn import check_shared


def _within_rows(func: Function, input: RaggedTensor, *args: Any) -> Tensor:
    """For items without a ragged dim."""
    batch = Batch.of(input)
    return batch.results(func(batch.rows.flatten(0, 1), *args).unflatten(0, batch.rows.shape[:2]))


def _windows(func: Function, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> list[Window]:
    strides, dilations = per_dim(func, "stride", stride, 1), per_dim(func, "dilation", dilation, 1)
    if weight.dim() != len(strides) + 2:
        raise RuntimeError(f"{func.__name__}: a weight cannot have the shape {tuple(weight.shape)}.")
    spans = [step * (size - 1) + 1 for step, size in zip(dilations, weight.shape[2:], strict=True)]
    if padding == "same" and set(strides) == {1}:
        sides = [((span - 1) // 2, span // 2) for span in spans]
    elif isinstance(padding, str) and padding != "valid":
        raise RuntimeError(
            f"{func.__name__}: padding must be a number, 'valid', or 'same' at stride 1, but is '{padding}'."
        )
    else:
        sides = [(n, n) for n in per_dim(func, "padding", 0 if padding == "valid" else padding, 0)]
    return [
        Window(int(size), stride, dilation, *side)
        for size, stride, dilation, side in zip(weight.shape[2:], strides, dilations, sides, strict=True)
    ]


def _require_channels(func: Function, planes: Planes, weight: Tensor, groups: int, channels: int) -> None:
    if not expected(channels == planes.batch.rows.shape[2]):
        raise RuntimeError(
            f"{func.__name__}: a weight of shape {tuple(weight.shape)} in {groups} groups "
            f"does not fit {planes.batch.rows.shape[2]} channels."
        )


def _convolved(
    batch: Batch, target: Structure, weight: Tensor, bias: Any, windows: list[Window], groups: int, transposed: bool
) -> Batch:
    parameters = for_autocast(weight), None if bias is None else for_autocast(bias)

    def operator(values: Tensor, sizes: Tensor, new_sizes: Tensor, total: int) -> Tensor:
        options: tuple[Any, ...] = *columns(windows)[1:], groups, transposed, total
        return ops.convolve(for_autocast(values), sizes, new_sizes, *parameters, *options)

    return by_operator(batch, target, operator)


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
        return _within_rows(func, input, weight, bias, stride, padding, dilation, groups)
    planes, windows = Planes(func, input), _windows(func, weight, stride, padding, dilation)
    _require_channels(func, planes, weight, groups, weight.shape[1] * groups)
    target = output_structure(func.__name__, planes.batch.structure, windows)
    if input.is_floating_point():
        return planes.after(_convolved(planes.batch, target, weight, bias, windows, groups, False), windows)
    taps = taps_of(planes.batch, target, windows, 0).unflatten(3, (groups, -1))
    rows = torch.einsum("wtngi,goit->wngo", taps, weight.flatten(2).unflatten(0, (groups, -1))).flatten(2)
    return planes.after(Batch(rows if bias is None else rows + bias, target), windows)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def convolve_transposed(
    func: Function,
    input: RaggedTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    check_shared(func, input, weight, bias)
    if not input._structure.dims and input.dim() == weight.dim():
        return _within_rows(func, input, weight, bias, stride, padding, output_padding, groups, dilation)
    if not input.is_floating_point() or isinstance(padding, str):
        raise unsupported(func, f"of {input.dtype}, with padding {padding!r},")
    planes, windows = Planes(func, input), _windows(func, weight, stride, padding, dilation)
    _require_channels(func, planes, weight, groups, weight.shape[0])
    structure, lengths, sizes = planes.batch.structure, {}, []
    extras = per_dim(func, "output_padding", output_padding, 0)
    for dim, old, window, extra in zip(planes.dims, planes.sizes, windows, extras, strict=True):
        if extra >= max(window.stride, window.dilation):
            raise RuntimeError(f"{func.__name__}: output_padding must be below stride or dilation, but is {extra}.")
        length, growth = structure.length(dim), window.span - window.stride - 2 * window.left + extra
        # An empty item stays empty.
        lengths[dim] = new = length * window.stride + (at_most(length, 1) * growth if growth else 0)
        length.require((new.each > 0) | (length.each == 0), f"{func.__name__}: the padding leaves nothing of an item")
        new.is_size = True
        sizes.append(new if type(old) is Length else old * window.stride + growth)
    target = structure.with_levels(structure.dims, lengths)
    return planes.result(_convolved(planes.batch, target, weight, bias, windows, groups, True), sizes)


@rule("", F.unfold)
def patches(
    func: Function, input: RaggedTensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    if not input._structure.dims and input.dim() == 4:
        return _within_rows(func, input, kernel_size, dilation, padding, stride)
    planes, paddings = Planes(func, input), per_dim(func, "padding", padding, 0)
    settings = [per_dim(func, *each, 1) for each in (("size", kernel_size), ("stride", stride), ("dilation", dilation))]
    windows = [Window(*each) for each in zip(*settings, paddings, paddings, strict=True)]
    target = output_structure("unfold", planes.batch.structure, windows)
    rows = taps_of(planes.batch, target, windows, 0).permute(0, 2, 3, 1).flatten(2)
    line = planes.item_of(Batch(rows, target.with_levels(planes.dims[:1], {planes.dims[0]: target.count})))
    return line.result()


def frames(batch: Batch, dim: int, size: int, step: int) -> Batch:
    """As ``Tensor.unfold``."""
    structure, last = batch.structure, batch.dim()
    if batch.is_dense(dim):
        return batch.with_rows(batch.rows.unfold(structure.rows_dim(dim), size, step))
    if size < 0 or step < 1:
        raise RuntimeError(f"unfold: the size is {size} and the step {step}, but they must be at least 0 and 1.")
    length, strides = structure.length(dim), structure.strides()
    length.require(length.each >= size, f"unfold: an item is shorter than the window, which spans {size}")
    count = ((length + (step - size)) // step).as_size("unfold")
    target = structure.with_levels([*structure.dims, last], {dim: count, last: Length.repeated(structure.items, size)})
    steps = [strides[d] * (step if d == dim else 1) for d in structure.dims]
    return strided(batch, target, [*steps, strides[dim]]).narrowed(size)


@rule("", Tensor.unfold)
def unfold(func: Function, input: RaggedTensor, dimension: int, size: int, step: int) -> Tensor:
    dim = wrapped_dim(dimension, input.dim())
    if dim == input._structure.batch_dim or input.dim() == 0 or known(size < 0):
        raise unsupported(func, "across the batch, or without a dim,")
    return view_of(input, lambda batch: frames(batch, dim, size, step))
