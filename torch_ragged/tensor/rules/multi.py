"""The rules for a batch with several ragged dims, beyond those that it shares with the ordinary kind."""

import itertools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from ..blocks import Blocks, assembled, blocks_of, columns, dense_dims, extents_of, flattened, line_offsets, reordered
from ..history import unwrap, wrap
from ..layout import like, listed, wrapped_dim
from ..registry import MULTI_RULES, Function, rule, unsupported
from ..type import RaggedTensor
from . import along, indexing, reductions, shape


def _as_lines(blocks: Blocks, count: int) -> RaggedTensor:
    """A batch with an item for each run along the last ``count`` flattened dims, and the ragged dim last."""
    return wrap(blocks.values, line_offsets(blocks, count), math.prod(blocks.extents[-count:]), blocks.values.dim())


def _unflattened(values: Any, sizes: Any, dims: tuple[int, ...]) -> Any:
    """Turns the values of each item into the item."""
    items = map(torch.unflatten, values, itertools.repeat(-1), sizes)
    return map(operator.methodcaller("movedim", list(range(-len(dims), 0)), [d - 1 for d in dims]), items)


@rule("unbind", table=MULTI_RULES)
def unbind(func: Function, input: RaggedTensor, dim: int = 0) -> tuple[Tensor, ...]:
    blocks, dim = blocks_of(input), wrapped_dim(dim, input.dim())
    if dim != 0:
        return tuple(getitem(func, input, (slice(None),) * dim + (i,)) for i in range(input.shape[dim]))
    parts = blocks.values.split_with_sizes(blocks.sizes.prod(1).tolist(), -1)
    return tuple(_unflattened(parts, blocks.sizes.tolist(), blocks.dims))


@rule("tolist", table=MULTI_RULES)
def tolist(func: Function, input: RaggedTensor) -> list[Any]:
    on_host = assembled(input._data.detach().cpu(), input._offsets.cpu(), *blocks_of(input)[2:])
    return list(map(Tensor.tolist, unbind(func, on_host)))


@rule("__getitem__", table=MULTI_RULES)
def getitem(func: Function, input: Any, index: Any) -> Tensor:
    if not isinstance(input, RaggedTensor):
        return indexing.getitem(func, input, index)
    blocks, (first, *rest) = blocks_of(input), indexing.keys_of(input, index) or [slice(None)]
    if isinstance(first, RaggedTensor) or first is None:
        raise unsupported("indexing", "by None or a ragged tensor, with several ragged dims,")
    if not indexing.is_everything(first):
        taken: Any = indexing.take(_as_lines(blocks, len(blocks.dims)), 0, first)
        if not isinstance(taken, RaggedTensor):
            return next(_unflattened([taken], [blocks.sizes[first].tolist()], blocks.dims))[tuple(rest)]
        if any(isinstance(key, Tensor) for key in rest):
            raise unsupported("indexing", "by several tensors")
        sizes = blocks.sizes[first.to(input.device) if isinstance(first, Tensor) else first]
        blocks = Blocks(
            unwrap(taken),
            sizes,
            blocks.dims,
            tuple(torch.cat([sizes, sizes.new_zeros(1, len(blocks.dims))]).amax(0).tolist()),
        )
    keys = [*rest, *[slice(None)] * (input.dim() - 1 - len(rest))]
    if any(key is None or isinstance(key, Tensor) for key in keys) or not all(
        indexing.is_everything(keys[d - 1]) for d in blocks.dims
    ):
        raise unsupported("indexing", "of one of several ragged dims, or of a dense dim by None or a tensor,")
    dims = [d - len([key for key in keys[: d - 1] if not isinstance(key, slice)]) for d in blocks.dims]
    values = blocks.values[tuple([keys[d - 1] for d in dense_dims(blocks)])]
    return assembled(values, blocks.sizes, dims, blocks.extents, input)


@rule("unsqueeze", table=MULTI_RULES)
def unsqueeze(func: Any, input: RaggedTensor, dim: int) -> RaggedTensor:
    blocks, dim = blocks_of(input), wrapped_dim(dim, input.dim() + 1)
    if dim == 0:
        raise unsupported(func, "ahead of the batch dim")
    values = blocks.values.unsqueeze(len([d for d in dense_dims(blocks) if d < dim]))
    return assembled(values, blocks.sizes, [d + (d >= dim) for d in blocks.dims], blocks.extents, input)


@rule("flatten", table=MULTI_RULES)
def flatten(func: Function, input: RaggedTensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, end = wrapped_dim(start_dim, input.dim()), wrapped_dim(end_dim, input.dim())
    if start == end:
        return input
    if not 0 < start < end or not any(start <= d <= end for d in input._dim):
        raise unsupported(func, "with several ragged dims, unless it merges one of them and not the batch,")
    return flattened(input, start, end)


@rule("sum mean prod amax amin any all logsumexp", table=MULTI_RULES)
def reduce(func: Function, input: RaggedTensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    blocks, rank = blocks_of(input), input.dim()
    dims = [] if dim is None else [wrapped_dim(d, rank) for d in listed(dim)]
    if len(set(dims)) != len(dims):
        raise RuntimeError(f"{func.__name__}: a dim appears more than once in {tuple(dims)}.")
    if not dims and dim is not None and func.__name__ in ("any", "all"):
        return like(input, func(blocks.values, ()))
    dims = sorted(dims) or list(range(rank))
    gone, kept = [d for d in blocks.dims if d in dims], [d for d in blocks.dims if d not in dims]
    if 0 in dims and kept:
        raise unsupported(func, "over the batch without all ragged dims")
    blocks = reordered(blocks, [*kept, *gone])
    lines = _as_lines(blocks, len(gone) or len(kept))
    inner = [0] * (0 in dims) + [i + 1 for i, d in enumerate(dense_dims(blocks)) if d in dims] + [-1] * bool(gone)
    result = reductions.reduce(func, lines, inner[0] if len(inner) == 1 else inner, **options)
    if kept:
        places = [d - len([other for other in dims if other < d]) for d in kept]
        values = result.movedim(0, -1) if gone else unwrap(result)
        result = assembled(values, columns(blocks, kept), places, extents_of(blocks, kept))
    for d in dims if keepdim else ():
        result = (
            (unsqueeze(func, result, d) if len(kept) > 1 else shape.unsqueeze(func, result, d))
            if kept
            else result.unsqueeze(d)
        )
    return result


@rule("softmax log_softmax", table=MULTI_RULES)
def softmax(func: Function, input: RaggedTensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Tensor:
    blocks, dim = blocks_of(input), along.item_dim(func, input, dim)
    if dim not in blocks.dims:
        return like(input, func(blocks.values, dense_dims(blocks).index(dim), dtype=dtype))
    blocks = reordered(blocks, [*[d for d in blocks.dims if d != dim], dim])
    # The lines of all heads are one batch, so that nothing is transposed.
    offsets = line_offsets(blocks, 1, math.prod(blocks.values.shape[:-1]))
    lines = wrap(blocks.values.flatten(), offsets, blocks.extents[-1], 1)
    result = Blocks(unwrap(along.softmax(func, lines, 1, dtype)).view(blocks.values.shape), *blocks[1:])
    return assembled(*reordered(result, input._dim))
