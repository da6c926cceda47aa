"""What ``x.shape`` gives: a tuple that holds a length for each ragged dim."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

from .length import Length
from .number import Number


class _InShape(Length):
    """What a Shape really holds, for C code that reads a tuple directly. ``dense.shape == x.shape`` is such code."""

    def __init__(self, length: Length) -> None:
        self.__dict__ = {"length": length}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.length, name)

    def __eq__(self, other: Any) -> Any:
        return self.length.padded == other

    def __ne__(self, other: Any) -> Any:
        return self.length.padded != other

    def one(self, what: str = "a length as a plain number") -> Any:
        return self.length.one(what)


class LowerLength(Length):
    """A size in a batch with nested levels that differs among the items of the level below, as ``length`` says."""

    length: Any
    outer: Length  # how many of those items each item has

    @staticmethod
    def of(length: Any, outer: Length) -> "LowerLength":
        result = LowerLength(outer.items, None)
        result.length, result.outer = length, outer
        return result

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return self.length.__class__

    @property
    def each(self) -> NoReturn:
        raise RuntimeError(
            "This size differs among the items of the level below, so this call cannot take it. "
            "For the sizes as a tensor, use x.with_values(x.values().lengths())."
        )

    @property
    def padded(self) -> int:
        return self.length.padded

    def one(self, what: str = "a length as a plain number") -> Any:
        return self.length.one(what)

    def common_value(self) -> Any:
        return self.length.common_value()

    def calculate(self, name: str, *operands: Any) -> Any:
        if any(isinstance(x, torch.Tensor) for x in operands):
            return super().calculate(name, *operands)
        result = self.length.calculate(name, *map(of_level_below, operands))
        return LowerLength.of(result, self.outer) if isinstance(result, Number) else result

    def compare(self, name: str, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return super().compare(name, other)
        return self.length.compare(name, of_level_below(other))

    def __repr__(self) -> str:
        return repr(self.length)


def of_level_below(size: Any) -> Any:
    """An argument for a call on the level below, whose items do not know the lengths of the outer level."""
    if type(size) is LowerLength:
        return size.length
    return size.one("a length of the outer level") if isinstance(size, Number) else size


def ordinary(size: Any) -> Any:
    return size.length if type(size) is _InShape else size


def _is_padded(size: Any) -> bool:
    return type(size) in (Length, LowerLength) and not size.items.hidden


class Shape(tuple[Any, ...]):
    """Outside per_item, comparing it as a whole compares the padded form, so that checks of shapes pass."""

    def __new__(cls, sizes: Sequence[Any] = ()) -> "Shape":
        return super().__new__(cls, [_InShape(s) if _is_padded(s) else s for s in sizes])

    def __iter__(self) -> Iterator[Any]:
        return map(ordinary, super().__iter__())

    def __getitem__(self, index: Any) -> Any:
        return shape_of(list(self)[index]) if isinstance(index, slice) else ordinary(super().__getitem__(index))

    def __add__(self, other: Any) -> Any:
        return shape_of([*self, *other]) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return shape_of([*other, *self]) if isinstance(other, tuple) else NotImplemented

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, tuple) and len(self) == len(other) and _comparable(self) == _comparable(other)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(tuple(self))

    def numel(self) -> Any:
        return math.prod(self)

    def __repr__(self) -> str:
        return f"torch.Size([{', '.join(map(repr, self))}])"


def _comparable(sizes: tuple[Any, ...]) -> list[Any]:
    return [s.padded if _is_padded(s) else s for s in map(ordinary, sizes)]


def shape_of(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return Shape(sizes) if any(isinstance(size, Number) for size in sizes) else torch.Size(sizes)


def given_sizes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Of a function that takes either one sequence or its elements."""
    given = args or tuple(kwargs.values())
    return list(map(ordinary, given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given))
