"""Views and reshapes. The batch stays dim 0, and the ragged dim may stand anywhere after it."""

import math
from typing import Any

import torch
from torch import Tensor

from ..blocks import flattened
from ..checks import expected, known
from ..history import own_alias, unwrap, wrap
from ..layout import (
    batch_first,
    leading,
    like,
    listed,
    max_length,
    operand,
    time_first,
    total_rows,
    view_of,
    wrapped_dim,
)
from ..registry import Function, rule, unsupported
from ..type import RaggedTensor


def _sizes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Of a function that takes either one sequence or its elements."""
    given = args or tuple(kwargs.values())
    return list(given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given)


def permuted(func: Any, x: RaggedTensor, order: list[int]) -> RaggedTensor:
    if sorted(order) != list(range(x.dim())):
        raise RuntimeError(f"permute: {tuple(order)} is not an order of the {x.dim()} dims.")
    if x._dim == 0:
        return permuted(func, batch_first(x), [1 - d if d < 2 else d for d in order])
    if order[0] == x._dim and order[1] == 0:
        return time_first(permuted(func, x, [0, x._dim, *order[2:]]))
    if order[0] != 0:
        raise unsupported(func, "of the batch dim, other than to (T, B, ...),")
    if isinstance(x._dim, tuple):
        dense = [d for d in range(1, x.dim()) if d not in x._dim]
        values = unwrap(x).permute([*[dense.index(d) for d in order if d in dense], len(dense)])
        return view_of(x, values, tuple([order.index(d) for d in x._dim]))
    return view_of(x, unwrap(x).permute([d - 1 for d in order[1:]]), order.index(x._dim))


@rule("permute")
def permute(func: Function, input: RaggedTensor, *dims: Any, **kwargs: Any) -> RaggedTensor:
    return permuted(func, input, [wrapped_dim(d, input.dim()) for d in _sizes(dims, kwargs)])


@rule("transpose swapaxes swapdims")
def transpose(func: Any, input: RaggedTensor, dim0: int, dim1: int) -> RaggedTensor:
    rank = input.dim()
    a, b, dim = wrapped_dim(dim0, rank), wrapped_dim(dim1, rank), input._dim
    if a == b:
        return input
    if a == 0 or b == 0 or dim == 0 or isinstance(dim, tuple):
        return permuted(func, input, [b if d == a else a if d == b else d for d in range(rank)])
    return view_of(input, unwrap(input).transpose(a - 1, b - 1), b if dim == a else a if dim == b else dim)


@rule("", Tensor.mT.__get__, torch.ops.aten.mT)  # type: ignore[attr-defined]
def matrix_transpose(func: Function, input: RaggedTensor) -> RaggedTensor:
    return transpose("mT", input, -2, -1)


@rule("movedim moveaxis")
def movedim(func: Any, input: RaggedTensor, source: Any, destination: Any) -> RaggedTensor:
    sources, places = ([wrapped_dim(d, input.dim()) for d in listed(dims)] for dims in (source, destination))
    order = [d for d in range(input.dim()) if d not in sources]
    for place, d in sorted(zip(places, sources, strict=True)):
        order.insert(place, d)
    return permuted(func, input, order)


@rule("unsqueeze")
def unsqueeze(func: Any, input: RaggedTensor, dim: int) -> RaggedTensor:
    dim = wrapped_dim(dim, input.dim() + 1)
    if dim == 0:
        raise unsupported(func, "ahead of the batch dim")
    return view_of(input, unwrap(input).unsqueeze(dim - 1), input._dim + (dim <= input._dim))


@rule("squeeze")
def squeeze(func: Function, input: RaggedTensor, dim: Any = None) -> RaggedTensor:
    """Never the batch or the ragged dim, so that the rank does not depend on the data."""
    dims = range(input.dim()) if dim is None else [wrapped_dim(d, input.dim()) for d in listed(dim)]
    gone = [d for d in dims if d not in (0, input._dim) and known(input.shape[d] == 1)]
    return view_of(
        input, unwrap(input).squeeze([d - 1 for d in gone]), input._dim - len([d for d in gone if d < input._dim])
    )


def _merged(x: RaggedTensor, values: Tensor, dim: int, factor: int) -> RaggedTensor:
    """``values`` has ``factor`` rows for each row of ``x``."""
    if known(factor == 1):
        return view_of(x, values, dim)
    return wrap(values, x._offsets.long() * factor, max_length(x) * factor, dim, x)


@rule("flatten")
def flatten(func: Any, input: RaggedTensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, end, dim = wrapped_dim(start_dim, input.dim()), wrapped_dim(end_dim, input.dim()), input._dim
    if start == end:
        return input
    if start == 0 and dim == 1:
        return own_alias(unwrap(input)).flatten(0, end - 1)
    if start == 0:
        raise unsupported(func, "of the batch with dims ahead of the ragged one")
    if start < dim <= end:
        return flattened(input, start, end)
    values = unwrap(input).flatten(start - 1, end - 1)
    if start == dim:
        return _merged(input, values, dim, math.prod(input.shape[dim + 1 : end + 1]))
    return view_of(input, values, dim - (end - start) if end < dim else dim)


@rule("unflatten")
def unflatten(func: Function, input: RaggedTensor, dim: int, sizes: Any) -> RaggedTensor:
    dim = wrapped_dim(dim, input.dim())
    if dim in (0, input._dim):
        raise unsupported(func, "of the batch or the ragged dim")
    return view_of(
        input, unwrap(input).unflatten(dim - 1, sizes), input._dim + (len(sizes) - 1 if dim < input._dim else 0)
    )


def _filled(sizes: list[Any], count: int) -> list[Any] | None:
    """``sizes`` with its -1 worked out, if it can hold ``count`` elements."""
    given = math.prod([size for size in sizes if not known(size == -1)])
    free = len([size for size in sizes if known(size == -1)])
    if free == 0:
        return sizes if known(given == count) else None
    if free > 1 or known(given == 0) or not known(count % given == 0):
        return None
    return [count // given if known(size == -1) else size for size in sizes]


@rule("view reshape")
def reshape(func: Function, input: RaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    size, values, dim, shape = _sizes(args, kwargs), unwrap(input), input._dim, input.shape
    if len(size) == 1 and isinstance(size[0], torch.dtype):
        if size[0].itemsize != input.dtype.itemsize and dim == input.dim() - 1:
            raise unsupported(func, "of the ragged dim as a dtype of another width")
        return view_of(input, values.view(size[0]))
    before, after, length = math.prod(shape[1:dim]), math.prod(shape[dim + 1 :]), shape[dim]
    any_batch = len(size) > 0 and known(size[0] == -1)
    if len(size) > 1 and (any_batch or known(size[0] == shape[0])):
        for place in [*[dim] * (dim < len(size)), *[d for d in range(1, len(size)) if d != dim]]:
            lead, trail = _filled(size[1:place], before), _filled(size[place + 1 :], after)
            free = known(size[place] == -1)
            # view(-1, 1) must not turn ragged just because the longest length happens to be 1.
            if lead is None or (any_batch and not free and known(size[place] == 1)):
                continue
            if trail is not None and (free or known(size[place] == length)):
                return view_of(input, func(values, [*lead, total_rows(input), *trail]), place)
            trail = _filled([-1, *size[place + 1 :]], after)
            merges = (
                trail is not None
                and not any_batch
                and not known(length == 1)
                and known(size[place] == length * trail[0])
            )
            if trail is not None and (free or merges):
                return _merged(input, func(values, [*lead, total_rows(input) * trail[0], *trail[1:]]), place, trail[0])
    # Without the batch dim, the real rows of all items.
    flat = _filled([-1, *size[1:]], after) if dim == 1 and size else None
    if flat is not None and (
        any_batch or known(size[0] == shape[0] * length * flat[0]) or known(size[0] == total_rows(input) * flat[0])
    ):
        return func(values, [total_rows(input) * flat[0], *flat[1:]])
    raise unsupported(func, f"from {tuple(shape)} to {tuple(size)}, which mixes items or splits the ragged dim,")


@rule("view_as reshape_as")
def reshape_as(func: Function, input: Tensor, other: Tensor) -> Tensor:
    if not isinstance(input, RaggedTensor):
        return like(other, input.reshape(other._data.shape))  # type: ignore[arg-type, attr-defined]
    return reshape(Tensor.view if func is Tensor.view_as else Tensor.reshape, input, other.shape)


@rule("expand broadcast_to")
def expand(func: Function, input: RaggedTensor, *args: Any, **kwargs: Any) -> RaggedTensor:
    size, dim = _sizes(args, kwargs), input._dim
    if len(size) != input.dim() or not all(
        known(size[d] == -1) or expected(size[d] == input.shape[d]) for d in (0, dim)
    ):
        raise unsupported(
            func, f"from {tuple(input.shape)} to {tuple(size)}, which changes the batch or the ragged dim,"
        )
    return view_of(input, unwrap(input).expand([-1 if d == dim else size[d] for d in range(1, len(size))]))


@rule("expand_as")
def expand_as(func: Function, input: Tensor, other: Tensor) -> RaggedTensor:
    if not isinstance(other, RaggedTensor):
        return expand(func, input, other.shape)  # type: ignore[arg-type]
    return like(other, operand(other, input).expand_as(other._data))


@rule("broadcast_tensors")
def broadcast_tensors(func: Function, *tensors: Tensor) -> tuple[RaggedTensor, ...]:
    x = leading(tensors)
    return tuple(like(x, values) for values in torch.broadcast_tensors(*[operand(x, tensor) for tensor in tensors]))


@rule("repeat tile")
def repeat(func: Function, input: RaggedTensor, *args: Any, **kwargs: Any) -> RaggedTensor:
    counts = _sizes(args, kwargs)
    if func is not Tensor.repeat:
        counts = [1] * (input.dim() - len(counts)) + counts
    if len(counts) != input.dim() or counts[0] != 1 or counts[input._dim] != 1:
        raise unsupported(func, "on the batch or the ragged dim")
    return like(input, unwrap(input).repeat(counts[1:]))
