"""Typed wrappers of ``torch.ops.ragged.*``, on plain tensors."""

from .along import argsort, bmm, bmm_transposed, cumsum, log_softmax, softmax, sort, topk
from .attending import attention
from .blocks import block_offsets, join_blocks, matmul_blocks, pad_blocks, take_blocks, unpad_blocks
from .joining import cat, constant_pad_nd, from_padded, nested_tensor, pad_sequence, to_padded
from .packing import from_packed, invert_permutation, pack_padded, pad_packed, to_packed
from .reducing import all, amax, amin, any, item_ids, logsumexp, max, mean, min, positions, prod, spread, sum, var
from .selecting import cat_items, flip, gather, keep_rows, pad_items, pick_items, roll, select, slice
from .sparse import coo_mul_coo, coo_mul_dense, csr_mul_csr, csr_mul_dense, sparse_mul, sparse_zero_
from .windows import bin_items, extend_items, shift_items, take_steps, take_windows

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argsort",
    "attention",
    "bin_items",
    "block_offsets",
    "bmm",
    "bmm_transposed",
    "cat",
    "cat_items",
    "constant_pad_nd",
    "coo_mul_coo",
    "coo_mul_dense",
    "csr_mul_csr",
    "csr_mul_dense",
    "cumsum",
    "extend_items",
    "flip",
    "from_packed",
    "from_padded",
    "gather",
    "invert_permutation",
    "item_ids",
    "join_blocks",
    "keep_rows",
    "log_softmax",
    "logsumexp",
    "matmul_blocks",
    "max",
    "mean",
    "min",
    "nested_tensor",
    "pack_padded",
    "pad_blocks",
    "pad_items",
    "pad_packed",
    "pad_sequence",
    "pick_items",
    "positions",
    "prod",
    "roll",
    "select",
    "shift_items",
    "slice",
    "softmax",
    "sort",
    "sparse_mul",
    "sparse_zero_",
    "spread",
    "sum",
    "take_blocks",
    "take_steps",
    "take_windows",
    "to_packed",
    "to_padded",
    "topk",
    "unpad_blocks",
    "var",
]
