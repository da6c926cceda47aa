"""Batches of batches, such as documents of sentences: their structure, and the ways between one level and the next."""

from typing import Any

import torch
from torch import Tensor

from .batch import Batch, plain, wrap
from .errors import Unsupported, name_of
from .operands import Frame
from .sizes import LowerLength, shape_of
from .structure import Structure
from .type import NestedRaggedTensor, RaggedTensor


class Levels:
    """In place of a Structure: ``outer`` shares out the items of the batch ``below``, whose rows are the rows.

    The shape is ``(B, S, ...)``, and goes on as that of ``below`` does after its batch dim. Inside per_item it is
    ``(1, S, ...)`` or ``(S, ...)``. ``below`` is never hidden, and may have levels itself.
    """

    def __init__(self, outer: Structure, below: Any) -> None:
        self.outer, self.below = outer, below
        self.items, self.lengths, self.batch_dim, self.hidden = (
            outer.items,
            outer.lengths,
            outer.batch_dim,
            outer.hidden,
        )
        (self.dim,) = outer.dims  # where the batch dim of `below` stands
        self.dims: tuple[int, ...] = (self.dim, *[d + self.dim for d in below.dims])
        self.special_dims = [*range(self.dim), *sorted(self.dims)]
        self.all: list[Structure] = [*below.all, outer]  # from the innermost on

    @property
    def form(self) -> tuple[Any, ...]:
        return (*self._first_sizes(), self.outer.count.padded, *self.below.form[1:])

    def _first_sizes(self) -> list[int]:
        return [1 if self.hidden else self.items.count] * self.dim

    def length(self, dim: int) -> Any:
        return (
            self.outer.count if dim == self.dim else LowerLength.of(self.below.length(dim - self.dim), self.outer.count)
        )

    def sizes(self, rows: Tensor) -> list[Any]:
        rest = enumerate(self.below.sizes(rows)[1:], self.dim + 1)
        return [*self._first_sizes(), self.outer.count, *[self.length(d) if d in self.dims else n for d, n in rest]]

    def shape(self, rows: Tensor) -> tuple[Any, ...]:
        return shape_of(self.sizes(rows))

    def with_outer(self, outer: Structure) -> Any:
        return Levels(outer, self.below)

    def placed(self, dim: int, batch_dim: int | None) -> Any:
        """With the outer level at ``dim``."""
        return self.with_outer(Structure(self.items, self.lengths, (dim,), batch_dim))


def has_levels(x: Any) -> bool:
    return type(x) is NestedRaggedTensor


def not_for_levels(func: Any, what: str = "") -> Unsupported:
    return Unsupported(
        f"{name_of(func)}{what and ' '}{what} is not supported on a batch with nested levels. Call it on x.values(), "
        "and put the result back with x.with_values. Inside per_item, call it in a second per_item."
    )


def below(x: Any) -> RaggedTensor:
    """The level below, on the very same rows."""
    result = wrap(Batch.of(x).rows, x._structure.below)
    result._source, result._levels = x._source, x._strides_below
    return result


def numbers_of(outer: Structure, device: torch.device) -> RaggedTensor:
    """A batch that has, in the place of each item of the level below, its number."""
    return covered(torch.arange(outer.total, device=device), outer)


def covered(lower: Any, outer: Structure) -> Any:
    """The way back from ``below``, for a batch or a dense tensor whose dim 0 is the level below."""
    if isinstance(lower, RaggedTensor):
        result = wrap(Batch.of(lower).rows, Levels(outer, lower._structure))
        result._strides_below = lower._levels
    else:
        result = wrap(plain(lower)[:, None] if outer.hidden and outer.dims == (1,) else plain(lower), outer)
    if (source := getattr(lower, "_source", None)) is not None:
        result._source = source
    return result


def for_level_below(operand: Any, levels: Levels, rank: int) -> Any:
    """An operand that broadcasts against a batch of ``rank`` dims, as one that does against its level below."""
    if has_levels(operand):
        own = operand._structure
        if own.hidden != levels.hidden or operand.dim() - own.dim != rank - levels.dim:
            raise RuntimeError(
                f"a batch of shape {tuple(operand.shape)} with nested levels does not combine with one of {rank} dims."
            )
        levels.outer.count.require_same(own.outer.count)
        return below(operand)
    if not isinstance(operand, RaggedTensor) and operand.dim() < rank - levels.dim:
        return operand
    rows = Frame(levels.outer, rank).all_rows_of(plain(operand))
    return rows.squeeze(1) if levels.hidden and levels.dim == 1 else rows
