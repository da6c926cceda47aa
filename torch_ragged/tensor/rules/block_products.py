"""Matrix products that make or consume two ragged dims."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import ops
from ..blocks import assembled, blocks_of, columns
from ..checks import check_same_sizes, expected, total_of
from ..history import unwrap, wrap
from ..layout import dense_operand, for_autocast, offsets_from
from ..registry import unsupported
from ..type import RaggedTensor


class _Matrices(NamedTuple):
    values: Tensor  # the leading dims, then the matrices of all items, flattened
    rows: Tensor
    columns: Tensor
    transposed: bool


def _ragged_dims(x: Tensor) -> list[int]:
    """Counted from the end."""
    if not isinstance(x, RaggedTensor):
        return []
    return [d - x.dim() for d in (x._dim if isinstance(x._dim, tuple) else (x._dim,))]


def involves_blocks(a: Tensor, b: Tensor) -> bool:
    left, right = _ragged_dims(a), _ragged_dims(b)
    return len(left) > 1 or len(right) > 1 or (left == [-2] and right == [-1])


def _matrices(x: RaggedTensor) -> _Matrices:
    dims = _ragged_dims(x)
    if len(dims) == 2:
        blocks = blocks_of(x)
        sizes = columns(blocks, (x.dim() - 2, x.dim() - 1))
        return _Matrices(blocks.values, sizes[:, 0], sizes[:, 1], dims[0] == -1)
    values, lengths = unwrap(x) if dims == [-2] else unwrap(x).mT, x._offsets.diff().long()
    widths = torch.full_like(lengths, values.shape[-1])
    return _Matrices(values.flatten(-2), *((lengths, widths) if dims == [-2] else (widths, lengths)), dims == [-1])


def _cut(dense: Tensor, dim: int, lengths: Tensor, extent: int, rank: int) -> RaggedTensor:
    """A dense operand, with its inner dim ``dim`` cut to the other operand's lengths."""
    offsets, total = offsets_from(lengths), total_of(lengths)
    stand_in = wrap(
        offsets.new_empty(()).expand([total if d == dim else 1 for d in range(1 - rank, 0)]),
        offsets,
        extent,
        rank + dim,
    )
    values = dense_operand(stand_in, dense[(None,) * (rank - dense.dim())])
    return wrap(values.expand([total if d == dim else -1 for d in range(1 - rank, 0)]), offsets, extent, rank + dim)


def block_matmul(a: Any, b: Any, total: int | None = None) -> RaggedTensor:
    """``total`` is the number of rows of a result with one ragged dim, if the caller knows it."""
    rank = max(a.dim(), b.dim())
    for x in (a, b):
        if x.dim() < 2 or any(d < -2 or x.dim() != rank for d in _ragged_dims(x)):
            raise unsupported(
                "matmul", "with several ragged dims, unless they are the last two of operands of one rank,"
            )
    both_ragged = -1 in _ragged_dims(a) and -2 in _ragged_dims(b)
    if not both_ragged and not expected(a.shape[-1] == b.shape[-2]):
        raise RuntimeError(f"matmul: shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied.")
    a = a if isinstance(a, RaggedTensor) else _cut(a, -1, _matrices(b).rows, b.shape[-2], rank)
    b = b if isinstance(b, RaggedTensor) else _cut(b, -2, _matrices(a).columns, a.shape[-1], rank)
    left, right = _matrices(a), _matrices(b)
    check_same_sizes(left.columns[:, None], right.rows[:, None])
    heads = torch.broadcast_shapes(a.shape[1:-2], b.shape[1:-2])
    flat = [
        for_autocast(x.values).expand(*heads, -1).reshape(math.prod(heads), x.values.shape[-1]) for x in (left, right)
    ]
    tall, wide = -2 in _ragged_dims(a), -1 in _ragged_dims(b)
    sizes = torch.stack([left.rows, left.columns, right.columns], 1)
    if tall and wide:
        product = ops.matmul_blocks(flat[0], flat[1], sizes, left.transposed, right.transposed)
        values = product.view(*heads, product.shape[1])
        return assembled(values, sizes[:, ::2].contiguous(), (rank - 2, rank - 1), (a.shape[-2], b.shape[-1]))
    lengths, width = (left.rows, b.shape[-1]) if tall else (right.columns, a.shape[-2])
    total = total_of(lengths) if total is None else total
    if tall:
        product = ops.matmul_blocks(flat[0], flat[1], sizes, left.transposed, right.transposed, total * width)
        return wrap(product.view(*heads, total, width), offsets_from(lengths), a.shape[-2], rank - 2)
    # Transposed, so that the ragged dim varies slowest.
    product = ops.matmul_blocks(
        flat[1], flat[0], sizes.flip(1), not right.transposed, not left.transposed, total * width
    )
    return wrap(product.view(*heads, total, width).mT, offsets_from(lengths), b.shape[-1], rank - 1)
