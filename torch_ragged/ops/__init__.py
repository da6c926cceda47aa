"""Typed wrappers of ``torch.ops.ragged.*``, on plain tensors."""

from .joining import cat, constant_pad_nd, from_padded, nested_tensor, pad_sequence, to_padded
from .packing import from_packed, invert_permutation, pack_padded, pad_packed, to_packed
from .sparse import coo_mul_coo, coo_mul_dense, csr_mul_csr, csr_mul_dense, sparse_mul, sparse_zero_

__all__ = [
    "cat",
    "constant_pad_nd",
    "coo_mul_coo",
    "coo_mul_dense",
    "csr_mul_csr",
    "csr_mul_dense",
    "from_packed",
    "from_padded",
    "invert_permutation",
    "nested_tensor",
    "pack_padded",
    "pad_packed",
    "pad_sequence",
    "sparse_mul",
    "sparse_zero_",
    "to_packed",
    "to_padded",
]
