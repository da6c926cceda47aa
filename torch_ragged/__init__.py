"""Fast PyTorch operators for batches whose items differ in length."""

from . import data, distributed, ops, rnn
from .mapping import per_item
from .ops import sparse_mul, sparse_zero_
from .tensor import (
    RaggedTensor,
    as_nested_tensor,
    cat,
    constant_pad_nd,
    is_nested,
    load_ragged_tensor,
    masked_select,
    narrow,
    nested_tensor,
    nested_tensor_from_jagged,
    nested_tensor_from_padded,
    to_padded_tensor,
)

__all__ = [
    "RaggedTensor",
    "as_nested_tensor",
    "cat",
    "constant_pad_nd",
    "data",
    "distributed",
    "is_nested",
    "load_ragged_tensor",
    "masked_select",
    "narrow",
    "nested_tensor",
    "nested_tensor_from_jagged",
    "nested_tensor_from_padded",
    "ops",
    "per_item",
    "rnn",
    "sparse_mul",
    "sparse_zero_",
    "to_padded_tensor",
]
