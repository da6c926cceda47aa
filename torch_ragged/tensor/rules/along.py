"""Functions along one dim: an operator on the ragged dim, and torch's own function on a dense one."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..checks import expected
from ..history import unwrap
from ..layout import as_ragged, each, from_rows, like, listed, on_all_rows, operand, rows_of, wrapped_dim
from ..registry import Function, rule, unsupported
from ..type import RaggedTensor
from .indexing import take
from .shape import expand


def item_dim(func: Any, x: RaggedTensor, dim: int | None) -> int:
    if dim is None or (dim := wrapped_dim(dim, x.dim())) == 0:
        raise unsupported(func, "across the batch, or without a dim,")
    return dim


def _dense_dim(func: Function, x: RaggedTensor, dim: int | None) -> int:
    """The dim of the values."""
    dim = item_dim(func, x, dim)
    if dim == x._dim:
        raise unsupported(func, "along the ragged dim")
    return dim - 1


@rule("softmax log_softmax softmin")
def softmax(
    func: Function, input: RaggedTensor, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0
) -> RaggedTensor:
    dim, name = item_dim(func, input, dim), func.__name__.removeprefix("special_")
    if dim != input._dim:
        return like(input, func(unwrap(input), dim - 1, dtype=dtype))
    rows = rows_of(input)
    if dtype is None and rows.is_cuda and torch.is_autocast_enabled("cuda") and rows.dtype != torch.float64:
        dtype = torch.float32
    rows = rows if dtype is None else rows.to(dtype)
    operator = ops.log_softmax if name == "log_softmax" else ops.softmax
    return from_rows(input, operator(-rows if name == "softmin" else rows, input._offsets))


@rule("cumsum")
def cumsum(func: Function, input: RaggedTensor, dim: int, *, dtype: Any = None) -> RaggedTensor:
    if (dim := item_dim(func, input, dim)) != input._dim:
        return like(input, func(unwrap(input), dim - 1, dtype=dtype))
    rows = rows_of(input)
    return from_rows(
        input,
        ops.cumsum(rows, input._offsets) if dtype is None else ops.cumsum(rows.to(dtype), input._offsets).to(dtype),
    )


@rule("sort argsort")
def sort(
    func: Function, input: RaggedTensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> Any:
    if (dim := item_dim(func, input, dim)) != input._dim:
        return each(
            func(unwrap(input), dim=dim - 1, descending=descending, stable=bool(stable)), lambda part: like(input, part)
        )
    if func in (torch.argsort, Tensor.argsort):
        return from_rows(input, ops.argsort(rows_of(input), input._offsets, descending))
    values, indices = ops.sort(rows_of(input), input._offsets, descending)
    return torch.return_types.sort((from_rows(input, values), from_rows(input, indices)))


@rule("topk")
def topk(func: Function, input: RaggedTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if (dim := item_dim(func, input, dim)) != input._dim:
        return each(func(unwrap(input), k, dim - 1, largest, sorted), lambda part: like(input, part))
    values, indices = ops.topk(rows_of(input), input._offsets, k, largest)
    return torch.return_types.topk((values.movedim(1, dim), indices.movedim(1, dim)))


@rule("flip")
def flip(func: Function, input: Any, *args: Any, dims: Any = None) -> RaggedTensor:
    chosen = [wrapped_dim(d, input.dim()) for d in (listed(args[0]) if len(args) == 1 else args or listed(dims))]
    if len(set(chosen)) != len(chosen):
        raise RuntimeError(f"flip: a dim appears more than once in {tuple(chosen)}.")
    dense = [d - 1 for d in chosen if d not in (0, input._dim)]
    if dense or not chosen:
        input = like(input, unwrap(input).flip(dense))
    if input._dim in chosen:
        input = from_rows(input, ops.flip(rows_of(input), input._offsets))
    return take(input, 0, torch.arange(input.shape[0] - 1, -1, -1, device=input.device)) if 0 in chosen else input  # type: ignore[return-value]


@rule("roll")
def roll(func: Function, input: Any, shifts: Any, dims: Any = None) -> RaggedTensor:
    if dims is None:
        raise unsupported(func, "without dims")
    for shift, dim in zip(listed(shifts), listed(dims), strict=True):
        if (dim := wrapped_dim(dim, input.dim())) == 0:
            input = take(input, 0, torch.arange(input.shape[0], device=input.device).roll(shift))
        elif dim == input._dim:
            input = from_rows(input, ops.roll(rows_of(input), input._offsets, shift))
        else:
            input = like(input, unwrap(input).roll(shift, dim - 1))
    return input


def _for_each_row(func: Function, x: RaggedTensor, other: Any) -> Any:
    """Like ``operand``, for the functions that do not broadcast."""
    if not isinstance(other, Tensor):
        return other
    if not isinstance(other, RaggedTensor) and (
        other.dim() != x.dim() or not all(expected(other.shape[d] == x.shape[d]) for d in (0, x._dim))
    ):
        raise unsupported(func, f"with a dense tensor of shape {tuple(other.shape)}, which does not cover all rows,")
    return on_all_rows(x, operand(x, other))


@rule("gather")
def gather(func: Function, input: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Tensor:
    x = input if isinstance(input, RaggedTensor) else index
    if (dim := item_dim(func, x, dim)) != x._dim:
        return like(x, _for_each_row(func, x, input).gather(dim - 1, _for_each_row(func, x, index)))
    source, chosen = (part if isinstance(part, RaggedTensor) else as_ragged(part, dim) for part in (input, index))
    if source._dim != chosen._dim or source.dim() != chosen.dim():
        raise RuntimeError(
            f"gather: the index, of shape {tuple(index.shape)}, does not fit the shape {tuple(input.shape)}."
        )
    places = rows_of(chosen)
    rows = rows_of(source)[(slice(None), *[slice(size) for size in places.shape[1:]])]
    rows = ops.gather(rows, source._offsets, places, chosen._offsets)
    return (
        from_rows(chosen, rows)
        if chosen is index
        else rows.unflatten(0, (index.shape[0], index.shape[dim])).movedim(1, dim)
    )


@rule("take_along_dim")
def take_along_dim(func: Function, input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    x: Any = input if isinstance(input, RaggedTensor) else indices
    dim = item_dim(func, x, dim)
    size = [-1 if d == dim else max(input.shape[d], indices.shape[d]) for d in range(x.dim())]
    wide = [
        expand(func, part, size) if isinstance(part, RaggedTensor) else part.expand(size) for part in (input, indices)
    ]
    return gather(func, wide[0], dim, wide[1])


@rule("scatter scatter_add")
def scatter(func: Function, input: Any, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> RaggedTensor:
    if not isinstance(input, RaggedTensor):
        raise unsupported(func, "into a dense tensor")
    dim, rest = _dense_dim(func, input, dim), [_for_each_row(func, input, a) for a in (index, *args)]
    kwargs = {name: _for_each_row(func, input, a) for name, a in kwargs.items()}
    return like(input, func(unwrap(input), dim, *rest, **kwargs))


@rule("cumprod cummax cummin logcumsumexp")
def scan(func: Function, input: RaggedTensor, dim: int, **options: Any) -> Any:
    return each(func(unwrap(input), _dense_dim(func, input, dim), **options), lambda part: like(input, part))


@rule("glu")
def glu(func: Function, input: RaggedTensor, dim: int = -1) -> RaggedTensor:
    return like(input, func(unwrap(input), _dense_dim(func, input, dim)))


@rule("repeat_interleave")
def repeat_interleave(
    func: Function, input: RaggedTensor, repeats: Any = None, dim: int | None = None, **options: Any
) -> RaggedTensor:
    return like(input, func(unwrap(input), repeats, _dense_dim(func, input, dim), **options))
