"""per_item inside per_item, on an item that is a batch itself: the function runs on each item of the level below."""

from typing import Any

from torch import Tensor

from .._private import without_modes
from ..tensor.aliasing import ReadOnly, dense_view
from ..tensor.batch import plain
from ..tensor.gradients import running_for
from ..tensor.levels import covered, for_level_below, has_levels
from ..tensor.number import Number
from ..tensor.sizes import of_level_below
from ..tensor.type import RaggedTensor

_READ_ONLY = ReadOnly("it is an argument of a second per_item that is a slice, or that the level below shares")


def has_level_below(x: Any) -> bool:
    return has_levels(x) and not x._is_batch()


def to_level_below(model: Any, arguments: list[Any]) -> list[Any]:
    """Each tensor has the outer level where ``model`` has it, or size 1 there if its parts share it."""
    levels = model._structure

    def lowered(x: Any) -> Any:
        if isinstance(x, Number):
            return of_level_below(x)
        if x.dim() <= levels.dim or (has_levels(x) and x._structure.dim != levels.dim):
            raise ValueError(
                f"per_item inside per_item: each tensor must start as the shape {tuple(model.shape)} does, "
                f"up to dim {levels.dim}, but one has shape {tuple(x.shape)}."
            )
        lower = plain(for_level_below(x, levels, x.dim()))
        is_own = isinstance(x, RaggedTensor) and x._source is None and levels.dim in x._structure.dims
        if isinstance(lower, RaggedTensor):
            lower._source = None if is_own else _READ_ONLY
            return lower
        return lower if is_own else dense_view(lower, _READ_ONLY)

    with without_modes(), running_for(levels.items):
        return list(map(lowered, arguments))


def from_level_below(model: Any, results: list[Any]) -> list[Any]:
    with without_modes():
        return [covered(x, model._structure.outer) if isinstance(x, Tensor) else x for x in results]
