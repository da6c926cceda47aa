"""Each item's size on a ragged dim, with its offsets, its total and its padded size."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from .._private import is_compiling, is_fake, without_modes
from ..ops._common import ragged
from .checks import depends_on_data, expected, known, larger, require_all, size_from
from .number import Items, Number, on_sizes, sent_to


class Factors(NamedTuple):
    """A length as a constant times some other lengths, named by their serial numbers."""

    constant: int
    serials: tuple[int, ...]


class Real(Number, torch.SymFloat):  # type: ignore[misc, override]
    """A float for each item."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return float

    def made_from(self, name: str, operands: tuple[Any, ...], each: Tensor, samples: tuple[Any, ...]) -> Number:
        return (Real if each.is_floating_point() else Length)(self.items, each, samples)


class Length(Number, torch.SymInt):  # type: ignore[misc, override]
    """An int for each item. ``x.size(dim)`` gives the very object that the structure of ``x`` holds."""

    if TYPE_CHECKING:  # Arithmetic makes these. The checker would take those of SymInt.

        def __add__(self, other: Any) -> Any: ...
        def __radd__(self, other: Any) -> Any: ...
        def __sub__(self, other: Any) -> Any: ...
        def __mul__(self, other: Any) -> Any: ...
        def __rmul__(self, other: Any) -> Any: ...
        def __floordiv__(self, other: Any) -> Any: ...
        def __rfloordiv__(self, other: Any) -> Any: ...

    _padded: Any = None
    _total: Any = None
    _given_offsets: Tensor | None = None
    is_size = False  # known not to be negative
    constant: Any = None  # the value, if all items have it by construction

    def __init__(self, items: Items, each: Tensor | None, samples: tuple[Any, ...] = ()) -> None:
        super().__init__(items, each, samples)
        self.factors = Factors(1, (self.serial,))
        # The length that this one grows with, so that both are largest for the same item.
        self.root = self.serial

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """So that code which asks ``isinstance(size, int)`` takes the branch that it takes for a dense tensor."""
        return int

    def __index__(self) -> int:
        return self.one()

    @staticmethod
    def of_sizes(items: Items, each: Tensor | None, padded: Any = None, total: Any = None) -> "Length":
        """From sizes that are known not to be negative."""
        length = Length(items, each, () if padded is None or depends_on_data(padded) else (padded,))
        length._padded, length._total, length.is_size = padded, total, True
        return length

    @staticmethod
    def of_offsets(
        items: Items, offsets: Tensor, padded: Any = None, total: Any = None, each: Tensor | None = None
    ) -> "Length":
        """From offsets that have been checked."""
        length = Length.of_sizes(items, each, padded, total)
        length._given_offsets = length.cache["offsets", offsets.device] = offsets
        return length

    @staticmethod
    def repeated(items: Items, size: int) -> "Length":
        length = Length.of_sizes(items, torch.full((items.count,), size, device=items.device), size, items.count * size)
        length.constant, length.factors, length.samples = size, Factors(size, ()), (size, size)
        return length

    def for_items(self, items: Items, padded: Any = None) -> "Length":
        """The same sizes as those of ``items``, or with another padded size."""
        length = Length.of_sizes(items, self._each, self.padded if padded is None else padded, self._total)
        length._given_offsets, length.samples = self._given_offsets, self.samples
        length.cache = {key: x for key, x in list(self.cache.items()) if isinstance(x, Tensor)}
        return length

    @property
    def each(self) -> Tensor:
        if self._each is None:
            offsets: Any = self._given_offsets
            with without_modes():
                each = offsets.diff().long()
            if is_compiling() and type(offsets) is Tensor:
                return each
            self._each = each
        return self._each

    @property
    def is_on_host(self) -> bool:
        """Whether the sizes can be read without waiting for a device."""
        sizes: Any = self._given_offsets if self._each is None else self._each
        return sizes.is_cpu and not is_fake(sizes)

    @property
    def padded(self) -> int:
        """The size of the dim in the padded form: that of the longest item, unless a larger one was asked for."""
        if self._padded is None:
            self._padded = self.longest
        return self._padded

    @property
    def largest(self) -> int:
        return self._padded if self.is_size and self._padded is not None else super().largest

    @property
    def longest(self) -> int:
        def find() -> int:
            each = self.on_host()
            return size_from(each.max() if known(each.shape[0] > 0) else torch.nn.functional.pad(each, (0, 1)).max())

        return self.cached("longest", find)

    @property
    def total(self) -> int:
        if self._total is None:
            self._total = self.cached("sum", lambda: size_from(self.on_host().sum()))
        return self._total

    def note_total(self, total: int) -> None:
        if self._total is None:
            self._total = total

    def offsets(self, device: torch.device) -> Tensor:
        if (offsets := self.cache.get(("offsets", device))) is not None:
            return offsets

        def make() -> Tensor:
            given = self._given_offsets
            if given is not None and is_compiling():
                return sent_to(given, device)
            # Not the given ones, which their owner may have reused since the batch left their device.
            offsets = ragged()._offsets(self.each)
            return sent_to(offsets if given is None else offsets.to(given.dtype), device)

        return self.cached(("offsets", device), make)

    def positions(self, device: torch.device) -> Tensor:
        """Each row's position in its item. It is shared, so it must not be handed out."""
        return self.cached(("positions", device), lambda: ops.positions(self.offsets(device), self.total))

    def as_size(self, name: str) -> "Length":
        """Raises if it is negative for an item."""
        if not self.is_size:
            self.require(self.each >= 0, f"{name}: a size must not be negative")
            self.is_size = True
            self._padded = None if self._padded is None else larger(self._padded, 0)
        return self

    def require(self, good: Tensor, fault: str, error: type[Exception] = RuntimeError) -> None:
        require_all(good, fault, lambda item: f"item {item} has {self.tolist()[item]}", error)

    def is_all(self, size: int) -> bool:
        """Whether each item is known to have ``size``."""
        if self.constant is not None:
            return known(self.constant == size)
        return not is_compiling() and self.items.count > 0 and self.common_value() == size

    def is_same(self, other: "Length") -> bool:
        """Whether the two are known to be equal for each item."""
        if self is other or (
            self.factors.serials == other.factors.serials and known(self.factors[0] == other.factors[0])
        ):
            return True
        if self._given_offsets is not None and self._given_offsets is other._given_offsets:
            return True
        return not is_compiling() and torch.equal(self.on_host(), other.on_host())

    def require_same(self, other: "Length") -> None:
        fault = "ragged tensors must have equal lengths to combine"
        if self.items is not other.items and not expected(self.items.count == other.items.count):
            raise RuntimeError(f"{fault}, but they have {self.items.count} and {other.items.count} items.")
        if not self.is_same(other):
            require_all(
                self.on_host() == other.on_host(),
                fault,
                lambda item: (
                    f"item {item} has {self.tolist()[item]} rows in one and {other.tolist()[item]} in the other"
                ),
            )

    def made_from(self, name: str, operands: tuple[Any, ...], each: Tensor, samples: tuple[Any, ...]) -> Number:
        if each.is_floating_point():
            return Real(self.items, each, samples)
        result = Length(self.items, each, samples)
        if len(operands) == 2 and not any(type(x) is Real for x in operands):
            result._inherit(name, *operands)
        return result

    def _inherit(self, name: str, first: Any, second: Any) -> None:
        """Works out from the operands what would otherwise take a look at the data."""
        operands = first, second
        lengths = [x for x in operands if type(x) is Length]
        sizes = [x.is_size if type(x) is Length else known(x >= 0) for x in operands]
        self.is_size = (name in ("add", "mul", "floordiv", "mod", "sym_min") and all(sizes)) or (
            name == "sym_max" and any(sizes)
        )
        if name == "mul":
            self.factors = factors_of(operands)
        by_constant = type(second) is not Length
        rises = (
            name in ("add", "sym_max", "sym_min")
            or (name == "sub" and by_constant)
            or (name == "floordiv" and by_constant and sizes[1])
            or (name == "mul" and (all(sizes) or (len(lengths) == 1 and sizes[by_constant])))
        )
        if rises and lengths[0].root == lengths[-1].root and all(x._padded is not None for x in lengths):
            self.root = lengths[0].root
            self._padded = on_sizes(name, *[x._padded if type(x) is Length else x for x in operands])
        if all(x._total is not None for x in lengths):
            if name == "mul" and len(lengths) == 1:
                self._total = lengths[0]._total * (second if by_constant else first)
            elif name in ("add", "sub"):
                count = self.items.count
                self._total = on_sizes(name, *[x._total if type(x) is Length else x * count for x in operands])


Size = Length | int


def factors_of(sizes: Iterable[Size]) -> Factors:
    """Of the product of ``sizes``."""
    constant = 1
    serials: list[int] = []
    for size in sizes:
        constant = constant * (size.factors.constant if type(size) is Length else size)
        serials += size.factors.serials if type(size) is Length else ()
    return Factors(constant, tuple(sorted(serials)))


def product(sizes: Iterable[Size]) -> Any:
    """The same object for the same sizes in any order, so that it shares what it has worked out."""
    result: Any = 1
    constant = 1
    for size in sorted(sizes, key=lambda size: size.serial if type(size) is Length else -1):
        if type(size) is not Length:
            constant = constant * size
        else:
            result = size if type(result) is int else result * size
    return result * constant


def at_least(size: Any, bound: Any) -> Any:
    """``max`` for each item."""
    number = size if isinstance(size, Number) else bound
    if type(size) is Length and type(bound) is int and bound <= 0 and size.is_size:
        return size
    return number.calculate("sym_max", size, bound) if isinstance(number, Number) else larger(size, bound)


def at_most(size: Any, bound: Any) -> Any:
    """``min`` for each item."""
    number = size if isinstance(size, Number) else bound
    if size is bound:
        return size
    return number.calculate("sym_min", size, bound) if isinstance(number, Number) else on_sizes("sym_min", size, bound)
