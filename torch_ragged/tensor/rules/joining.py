"""Joining and padding, on the batch, the ragged dim or a dense dim."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..._private import builtin_pad
from ...ops._common import Number
from ..blocks import assembled, blocks_of, widened
from ..checks import known, larger, require_all, total_of
from ..constructors import as_nested_tensor
from ..history import unwrap, wrap
from ..layout import (
    as_ragged,
    from_rows,
    leading,
    like,
    listed,
    max_length,
    offsets_from,
    operand,
    rows_of,
    total_rows,
    wrapped_dim,
)
from ..registry import Function, rule, unsupported
from ..type import RaggedTensor
from .shape import unsqueeze


def _differing_dims(tensors: Sequence[Any]) -> list[int]:
    """The dims on which the items of all these batches differ."""
    ragged = [d for x in tensors if isinstance(x, RaggedTensor) for d in listed(x._dim)]
    shape = tensors[0].shape
    return [d for d in range(1, len(shape)) if d in ragged or any(known(x.shape[d] != shape[d]) for x in tensors)]


def _cat_blocks(batches: list[RaggedTensor], dims: list[int]) -> RaggedTensor:
    parts = [widened(blocks_of(x), dims) for x in batches]
    extents = parts[0].extents
    for part in parts:
        extents = tuple([larger(a, b) for a, b in zip(extents, part.extents, strict=True)])
    values, sizes = ops.cat([part.values for part in parts], -1), ops.cat([part.sizes for part in parts])
    return assembled(values, sizes, dims, extents)


@rule("cat concat concatenate", torch.ops.ragged.cat, torch.ops.ragged.cat.default)
def cat(func: Function, tensors: Sequence[Tensor], dim: int = 0) -> RaggedTensor:
    tensors = [as_nested_tensor(x) if x.is_nested and not isinstance(x, RaggedTensor) else x for x in tensors]
    tensors = [x for x in tensors if isinstance(x, RaggedTensor) or x.dim() != 1 or not known(x.shape[0] == 0)]
    first = next(x for x in tensors if isinstance(x, RaggedTensor))
    dim, ragged_dim = wrapped_dim(dim, first.dim()), first._dim
    if dim == 0 and all(x.dim() == first.dim() for x in tensors) and len(dims := _differing_dims(tensors)) > 1:
        return _cat_blocks([x if isinstance(x, RaggedTensor) else as_ragged(x, dims[0]) for x in tensors], dims)
    if any(isinstance(x, RaggedTensor) and isinstance(x._dim, tuple) for x in tensors):
        raise unsupported(func, "with several ragged dims, other than of one rank along the batch,")
    for i, x in enumerate(tensors):
        if x.dim() != first.dim() or (isinstance(x, RaggedTensor) and x._dim != ragged_dim):
            raise RuntimeError(
                f"cat: tensor {i} of shape {tuple(x.shape)} does not fit shape {tuple(first.shape)}, "
                f"ragged on dim {ragged_dim}."
            )
    if dim not in (0, ragged_dim):
        first = leading(tensors)
        rows = [total_rows(first) if d == ragged_dim else -1 for d in range(1, first.dim())]
        return like(
            first,
            ops.cat(
                [operand(first, x) if isinstance(x, RaggedTensor) else operand(first, x).expand(rows) for x in tensors],
                dim - 1,
            ),
        )
    batches = [x if isinstance(x, RaggedTensor) else as_ragged(x, ragged_dim) for x in tensors]
    if dim == ragged_dim:
        return from_rows(first, *ops.cat_items([rows_of(x) for x in batches], [x._offsets for x in batches]))
    length = 0
    for x in batches:
        length = larger(length, max_length(x))
    offsets = offsets_from(ops.cat([x._offsets.diff() for x in batches]))
    return wrap(ops.cat([unwrap(x) for x in batches], ragged_dim - 1), offsets, length, ragged_dim)


@rule("stack")
def stack(func: Function, tensors: Sequence[Tensor], dim: int = 0) -> RaggedTensor:
    return cat(
        func, [unsqueeze(func, x, dim) if isinstance(x, RaggedTensor) else x.unsqueeze(dim) for x in tensors], dim
    )


@rule("constant_pad_nd", torch.ops.ragged.constant_pad_nd, torch.ops.ragged.constant_pad_nd.default)
def constant_pad_nd(func: Any, input: RaggedTensor, pad: Sequence[int], value: Number = 0) -> RaggedTensor:
    rank, at = input.dim(), 2 * (input.dim() - 1 - input._dim)
    if len(pad) % 2 or len(pad) > 2 * rank:
        raise RuntimeError(f"pad must hold two numbers for each of at most {rank} dims, but is {tuple(pad)}.")
    pads = [*pad, *[0] * (2 * rank - len(pad))]
    if pads[-2] != 0 or pads[-1] != 0:
        raise unsupported(func, "of the batch dim")
    left, right = pads[at], pads[at + 1]
    pads[at] = pads[at + 1] = 0
    if left == 0 and right == 0:
        return like(input, ops.constant_pad_nd(unwrap(input), pads[:-2], value))
    if any(amount != 0 for amount in pads):
        input = like(input, ops.constant_pad_nd(unwrap(input), pads[:-2], value))
    return from_rows(
        input,
        *ops.pad_items(rows_of(input), input._offsets, left, right, value),
        larger(max_length(input) + left + right, 0),
    )


@rule("pad", builtin_pad)
def pad(
    func: Function, input: RaggedTensor, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> RaggedTensor:
    if mode == "constant":
        return constant_pad_nd(func, input, pad, 0 if value is None else value)
    if len(pad) // 2 < input.dim() - input._dim:
        return like(input, func(unwrap(input)[None], pad, mode, value)[0])
    if len(pad) != 2 or min(pad) < 0 or mode not in ("reflect", "replicate", "circular"):
        raise unsupported(func, f"of the ragged dim in mode '{mode}' by {tuple(pad)}")
    lengths, least = input._offsets.diff(), 1 if mode == "replicate" else max(max(pad) + (mode == "reflect"), 1)
    require_all(
        (lengths >= least) | (lengths == 0),
        f"pad: mode '{mode}' needs {least} rows",
        lambda i: f"item {i} has {lengths[i]}",
    )
    padded = lengths + sum(pad) * (lengths > 0)  # an empty item has nothing to repeat
    offsets, total = offsets_from(padded), total_of(padded)
    row, last = ops.positions(offsets, total) - pad[0], ops.spread(lengths - 1, offsets, total)
    if mode == "circular":
        row = row % (last + 1)
    else:
        row = last - (last - row.abs()).abs() if mode == "reflect" else row.clamp_min(0).minimum(last)
    rows = rows_of(input).index_select(0, row + ops.spread(input._offsets[:-1], offsets, total))
    return from_rows(input, rows, offsets, max_length(input) + sum(pad))
