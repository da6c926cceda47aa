"""Module-level functions that take dense tensors, ours, and torch's nested ones."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import ops
from .._private import JaggedTensor
from ..ops._common import Number, Side
from .arguments import Args, Kwargs, mapped, written_by
from .constructors import as_nested_tensor
from .errors import unsupported
from .registry import Function, step
from .type import RaggedTensor


def is_nested(x: Any) -> bool:
    """Whether ``x`` is a RaggedTensor or one of torch's nested tensors."""
    return isinstance(x, Tensor) and x.is_nested


def as_ours(x: Any) -> Any:
    """One of torch's nested tensors as a RaggedTensor. Anything else stays."""
    return as_nested_tensor(x) if not isinstance(x, RaggedTensor) and is_nested(x) else x


@step("with torch's jagged")
def _with_jagged(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if any(type(x) is JaggedTensor for x in written_by(func, args, kwargs)):
        raise unsupported(func, "into one of torch's nested tensors")
    args, kwargs = mapped(as_ours, (args, kwargs))
    return func(*args, **kwargs)


def to_padded_tensor(
    input: Tensor,
    padding: Number = 0,
    output_size: Sequence[int] | None = None,
    *,
    side: Side = "right",
    truncate: bool = False,
) -> Tensor:
    """The dense form. ``output_size`` may be larger than the shape, or with ``truncate`` smaller."""
    if not is_nested(input):
        raise TypeError(f"to_padded_tensor: expected a ragged tensor, but got a {type(input).__name__}.")
    return as_nested_tensor(input).to_padded_tensor(padding, output_size, side=side, truncate=truncate)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Like ``torch.cat``, for dense and ragged tensors."""
    if len(tensors) > 0 and (tensors[0].is_nested or tensors[-1].is_nested):
        tensors = [as_ours(x) for x in tensors]
    return ops.cat(tensors, dim)


def constant_pad_nd(input: Tensor, pad: Sequence[int], value: Number = 0) -> Tensor:
    """Like ``F.pad`` with a constant, for dense and ragged tensors. Negative pads crop, down to a size of 0."""
    return ops.constant_pad_nd(as_ours(input), pad, value)
