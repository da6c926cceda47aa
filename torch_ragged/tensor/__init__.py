"""RaggedTensor: the type, its constructors and its rules."""

from . import flattening, nested, rules  # noqa: F401  (they fill the table of rules)
from .constructors import (
    as_nested_tensor,
    masked_select,
    narrow,
    nested_tensor,
    nested_tensor_from_jagged,
    nested_tensor_from_padded,
)
from .functions import cat, constant_pad_nd, is_nested, to_padded_tensor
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
