"""Running sums, products and extremes."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..batch import Batch, widened_by_autocast
from ..blocks import lines_along
from ..errors import unsupported
from ..registry import Function, rule
from ..type import RaggedTensor
from .along import along, item_dim


@rule("cumsum cumprod logcumsumexp")
def running(func: Function, input: RaggedTensor, dim: int, **options: Any) -> RaggedTensor:
    batch, dim, name = Batch.of(input), item_dim(func, input, dim), func.__name__
    if options.keys() - {"dtype"} or (name == "logcumsumexp" and input.is_complex() and not batch.is_dense(dim)):
        raise unsupported(func, f"of {input.dtype} with {options}")
    if batch.is_dense(dim):
        return batch.results(func(batch.rows, batch.structure.rows_dim(dim), **options))
    if (dtype := options.get("dtype")) is not None:
        result = along(batch.with_rows(batch.rows.to(dtype)), dim, getattr(ops, name))
        return result.results(result.rows.to(dtype))
    rows = batch.rows if name == "logcumsumexp" else widened_by_autocast(batch.rows)
    return along(batch.with_rows(rows), dim, getattr(ops, name)).result()


def _running_argmax(rows: Tensor, offsets: Tensor) -> Tensor:
    """Among all rows. Ranks that count on from item to item never fall, so one scan of them all serves each item."""
    trailing = [1] * (rows.dim() - 1)
    starts = ops.spread(offsets[:-1].long(), offsets, rows.shape[0]).view(rows.shape[0], *trailing)
    order = ops.argsort(rows, offsets) + starts
    numbers = torch.arange(rows.shape[0], device=rows.device).view(rows.shape[0], *trailing).expand_as(order)
    ranks = torch.empty_like(order).scatter(0, order, numbers)
    return order.gather(0, ranks.cummax(0).values) - starts


@rule("cummax cummin")
def running_extreme(func: Function, input: RaggedTensor, dim: int) -> Any:
    batch, dim = Batch.of(input), item_dim(func, input, dim)
    if batch.is_dense(dim):
        return batch.results(func(batch.rows, batch.structure.rows_dim(dim)))
    batch, offsets = lines_along(batch, dim)
    keys = batch.rows.detach()
    if func.__name__ == "cummin":  # not a descending sort, since a nan must still win
        keys = -keys if keys.is_floating_point() else ~keys
    indices = _running_argmax(keys, offsets)
    values = ops.gather(batch.rows, offsets, indices, offsets)
    return batch.results(getattr(torch.return_types, func.__name__)((values, indices)))
