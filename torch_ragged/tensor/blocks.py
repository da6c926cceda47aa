"""The parts of a batch with any number of ragged dims, and the ways to rearrange them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops._common import ragged
from .checks import check_same_sizes, known, longest, total_of
from .history import unwrap, wrap
from .type import RaggedTensor, max_length


class Blocks(NamedTuple):
    values: Tensor  # the dense dims in order, then the ragged ones of all items, flattened into one
    sizes: Tensor  # (B, len(dims))
    dims: tuple[int, ...]  # the ragged dims of the batch, from the one that varies slowest in the values
    extents: tuple[int, ...]  # their padded sizes


def blocks_of(x: RaggedTensor) -> Blocks:
    if isinstance(x._dim, tuple):
        return Blocks(unwrap(x), x._offsets, x._dim, max_length(x))
    return Blocks(unwrap(x).movedim(x._dim - 1, -1), x._offsets.diff()[:, None], (x._dim,), (max_length(x),))


def assembled(values: Tensor, sizes: Tensor, dims: Any, extents: Any, viewed: Any = None) -> Any:
    """The batch of those parts. It is dense if it has no ragged dim."""
    if len(dims) > 1:
        return wrap(values, sizes, tuple(extents), tuple(dims), viewed)
    if len(dims) == 0:
        return values.movedim(-1, 0)
    return wrap(values.movedim(-1, dims[0] - 1), ragged()._offsets(sizes[:, 0]), extents[0], dims[0], viewed)


def dense_dims(blocks: Blocks) -> list[int]:
    """The dim of the batch for each dense dim of the values."""
    return [d for d in range(1, blocks.values.dim() + len(blocks.dims)) if d not in blocks.dims]


def columns(blocks: Blocks, dims: Any) -> Tensor:
    """The sizes of the items on some of the ragged dims."""
    if tuple(dims) == blocks.dims:
        return blocks.sizes
    return torch.stack([blocks.sizes[:, blocks.dims.index(d)] for d in dims], 1) if dims else blocks.sizes[:, :0]


def extents_of(blocks: Blocks, dims: Any) -> tuple[int, ...]:
    return tuple([blocks.extents[blocks.dims.index(d)] for d in dims])


def _taken(source: Blocks, target: Blocks) -> Tensor:
    """For each flattened row of ``target``, the values of ``source`` at its place. ``source`` may lack some dims."""
    sizes, total = target.sizes, target.values.shape[-1]
    offsets = ops.block_offsets(sizes)
    index: Any = None
    for column, dim in enumerate(source.dims):
        shape = [1, *[-1 if d == dim else 1 for d in target.dims]]
        counting = torch.arange(extents_of(target, [dim])[0], device=sizes.device)[(None,) * len(target.dims)]
        counting = counting.movedim(-1, shape.index(-1)).expand(sizes.shape[0], *target.extents)
        place = ops.unpad_blocks(counting, sizes, 0, total)
        index = place if index is None else index * ops.spread(source.sizes[:, column], offsets, total) + place
    return source.values.index_select(-1, index + ops.spread(ops.block_offsets(source.sizes)[:-1], offsets, total))


def reordered(blocks: Blocks, dims: Any) -> Blocks:
    """The same batch, flattened in the order ``dims``. A copy, unless that is the order already."""
    if tuple(dims) == blocks.dims:
        return blocks
    target = Blocks(blocks.values, columns(blocks, dims), tuple(dims), extents_of(blocks, dims))
    return Blocks(_taken(blocks, target), *target[1:])


def widened(blocks: Blocks, dims: Any) -> Blocks:
    """The same batch, ragged on ``dims``, of which some may have been dense."""
    for dim in [d for d in dims if d not in blocks.dims]:
        values = blocks.values.movedim(dense_dims(blocks).index(dim), -1)
        sizes = torch.nn.functional.pad(blocks.sizes, (0, 1), value=1)
        sizes[:, -1] *= values.shape[-1]
        blocks = Blocks(values.flatten(-2), sizes, (*blocks.dims, dim), (*blocks.extents, values.shape[-1]))
    return reordered(blocks, dims)


def flattened(x: RaggedTensor, start: int, end: int) -> RaggedTensor:
    """With the dims from ``start`` to ``end`` as one ragged dim. Its padded size is that of the longest item."""
    blocks, merged = blocks_of(x), list(range(start, end + 1))
    kept = [d for d in blocks.dims if d not in merged]
    blocks = widened(blocks, [*kept, *merged])
    lengths = columns(blocks, merged).prod(1)
    return assembled(
        blocks.values,
        torch.cat([columns(blocks, kept), lengths[:, None]], 1),
        [*[d - (end - start) * (d > end) for d in kept], start],
        [*extents_of(blocks, kept), longest(lengths)],
        x,
    )


def line_offsets(blocks: Blocks, count: int, repeats: int = 1) -> Tensor:
    """Where each run of values along the last ``count`` flattened dims starts, for ``repeats`` batches end to end."""
    sizes = blocks.sizes.repeat(repeats, 1)
    if count == len(blocks.dims):
        return ops.block_offsets(sizes)
    lines = ops.block_offsets(sizes[:, :-count])
    # The compiler cannot save offsets for the backward pass unless their size is a symbol by itself.
    entries = total_of(lines[-1:] + 1, 1)
    return ragged()._offsets(ops.spread(sizes[:, -count:].prod(1), lines, entries - 1))


def ragged_operand(x: RaggedTensor, other: RaggedTensor) -> Tensor | None:
    """The values of ``other`` for those of ``x``, if it is ragged on some of its dims and has size 1 on the rest."""
    target, source = blocks_of(x), blocks_of(other)
    lacking = [d for d in target.dims if d not in source.dims]
    if len(lacking) + len(source.dims) != len(target.dims) or not all(known(other.shape[d] == 1) for d in lacking):
        return None
    check_same_sizes(columns(target, source.dims), source.sizes)
    if source.dims == target.dims:
        return source.values
    return _taken(source, target).squeeze([dense_dims(source).index(d) for d in lacking])


def cut_to_blocks(x: RaggedTensor, dense: Tensor) -> Tensor:
    """``dense``, which has the rank of ``x`` and broadcasts to its shape, for its values."""
    blocks = blocks_of(x)
    others, total = dense_dims(blocks), blocks.values.shape[-1]
    dense = dense.permute(0, *others, *blocks.dims)
    own, spans = dense.shape[1 : 1 + len(others)], dense.shape[1 + len(others) :]
    if all(known(size == 1) for size in (dense.shape[0], *spans)):
        return dense.reshape(*own, 1)
    shared = not all(
        known(a == b) for a, b in zip((dense.shape[0], *spans), (x.shape[0], *blocks.extents), strict=True)
    )
    if not (shared and dense.requires_grad):
        whole = dense.reshape(dense.shape[0], math.prod(own), *spans).expand(x.shape[0], -1, *blocks.extents)
        return ops.unpad_blocks(whole, blocks.sizes, 1, total).view(*own, total)
    # By an index, since the gradient of the expanded operand would be a padded batch.
    places = torch.arange(dense.shape[0] * math.prod(spans), device=dense.device).view(dense.shape[0], *spans)
    index = ops.unpad_blocks(places.expand(x.shape[0], *blocks.extents), blocks.sizes, 0, total)
    return dense.movedim(0, len(others)).flatten(len(others)).index_select(-1, index)
