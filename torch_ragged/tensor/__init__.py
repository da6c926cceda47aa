"""RaggedTensor: the type, its constructors and its rules."""

from .constructors import (
    as_nested_tensor,
    masked_select,
    narrow,
    nested_tensor,
    nested_tensor_from_jagged,
    nested_tensor_from_padded,
)
from .functions import cat, constant_pad_nd, is_nested, to_padded_tensor
from .rules import variants  # noqa: F401  (fills the registry: it comes after all the other rules)
from .saving import load_ragged_tensor
from .type import RaggedTensor

__all__ = [
    "RaggedTensor",
    "as_nested_tensor",
    "cat",
    "constant_pad_nd",
    "is_nested",
    "load_ragged_tensor",
    "masked_select",
    "narrow",
    "nested_tensor",
    "nested_tensor_from_jagged",
    "nested_tensor_from_padded",
    "to_padded_tensor",
]
