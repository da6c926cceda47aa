"""Dynamically quantized Linear layers."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..batch import Batch, is_ragged
from ..blocks import repeated_rows
from ..errors import unsupported
from ..registry import Function, rule
from ..structure import Structure
from .dense_dims import on_last_dims

_quantized = torch.ops.quantized
_SMALLEST_SCALE = 6.1e-5  # as in torch


@rule("", _quantized.linear_dynamic_fp16, _quantized.linear_relu_dynamic_fp16)
def on_half_weights(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    return on_last_dims(func, (1,), *args, **kwargs)


def _scales_and_zeros(rows: Tensor, offsets: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """The grid from 0 to ``top`` on which torch would put each item."""
    low, high = (ops.amin(rows.amin(1), offsets, 0).double(), ops.amax(rows.amax(1), offsets, 0).double())
    scale = (high - low) / top
    scale = scale.masked_fill(scale.float().reciprocal().isinf(), 0.1)
    zero = torch.where(low.abs() / scale + high.abs() / scale > top, top - high / scale, -low / scale)
    return scale.clamp_min(_SMALLEST_SCALE).float(), zero.clamp(0, top).round().float()


@rule("", _quantized.linear_dynamic, _quantized.linear_relu_dynamic)
def on_int8_weights(func: Function, input: Any, weights: Any, reduce_range: bool = False) -> Tensor:
    """torch takes one scale from the whole input, so each item is put on its own grid first."""
    engine_fits = torch.backends.quantized.engine in ("x86", "fbgemm")
    if (
        not is_ragged(input)
        or input._structure.leading >= input.dim()
        or input.dtype != torch.float32
        or not engine_fits
    ):
        raise unsupported(func, "on a ragged dim, or with this dtype or engine,")
    batch, top = Batch.of(input), 127 if reduce_range else 255
    rows, each_item = batch.rows.detach(), Structure(batch.structure.items)
    scale, zero = (
        repeated_rows(Batch(x, each_item), batch.structure).view(-1, *[1] * (rows.dim() - 1))
        for x in _scales_and_zeros(rows.flatten(1), batch.offsets(), top)
    )
    steps = torch.addcmul(zero, rows, scale.reciprocal()).round_().clamp_(0, top).flatten(0, -2)
    # A row of 0 and one of `top` make torch's own grid the integers. They also give the bias and the weights' sums.
    ends = torch.tensor([[0.0], [top]]).expand(-1, steps.shape[1])
    result = _quantized.linear_dynamic(torch.cat([ends, steps]), weights, reduce_range)
    bias, sums = result[0], (result[1] - result[0]) / top
    result = torch.addcmul(bias, (result[2:] - bias).view(*rows.shape[:-1], len(bias)) - zero * sums, scale)
    return batch.results(result.relu_() if func is _quantized.linear_relu_dynamic else result)
