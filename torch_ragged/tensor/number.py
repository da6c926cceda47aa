"""A Python number that differs by item, such as ``x.size(1)`` or ``x.size(1) ** -0.5``."""

import contextlib
import itertools
import numbers
import sys
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from .._extension import _C
from .._private import backward_pass_id, is_compiling, without_modes
from .arithmetic import BINARY, COMPARISONS, UNARY, Arithmetic
from .checks import known, larger, require_all, smaller
from .errors import WAYS_OUT, Disagreement, Refused, is_library, running

Result = TypeVar("Result")
HOST = torch.device("cpu")
STALE = (
    "This value was made inside a call of per_item that has ended, and holds for that batch alone. Return it from the "
    "function, or make it again for each batch. A per_item function within that call takes it as an argument."
)
_serials = itertools.count()


def sent_to(sizes: Tensor, device: torch.device) -> Tensor:
    """Sizes from the host keep a copy there, which the operators read instead of waiting for the GPU."""
    if not sizes.is_cpu or device == HOST or is_compiling():
        return sizes.to(device, non_blocking=device.type == "cuda")
    copy = torch.empty(sizes.shape, dtype=sizes.dtype, device=HOST, pin_memory=device.type == "cuda").copy_(sizes)
    sent = copy.to(device, non_blocking=True)
    _C.set_host_copy(sent, copy)
    return sent


class Items:
    """Which items a batch has. ``hidden`` ones belong to one run of a per_item function, which sees no batch dim."""

    __slots__ = ("count", "device", "hidden", "run", "sources", "writes", "writes_to_data")

    def __init__(self, count: int, device: torch.device = HOST, hidden: bool = False) -> None:
        self.count = count
        self.device = device if is_compiling() else HOST  # where new lengths are kept
        self.hidden = hidden
        self.run: Any = None  # under the compiler, what per_item keeps from one node to the next
        self.sources: list[Any] = []  # weak references to the latest copies that stand for views (see aliasing.py)
        self.writes = 0  # stands in for the version that inference tensors lack
        self.writes_to_data = 0  # which no version counts

    @property
    def are_stale(self) -> bool:
        """Hooks in a backward pass see the tensors of a call that has ended. A graph has no earlier batch."""
        if not self.hidden or running.items is self:
            return False
        return not (is_compiling() or (running.items is None and backward_pass_id() != -1))


class Unhashable(TypeError):
    """einops takes a TypeError as the sign to skip its cache. If nothing catches it, per_item splits the batch."""

    def __init__(self, number: "Number") -> None:
        super().__init__(f"A length that differs by item cannot be hashed. {WAYS_OUT}")
        self.values = number.tolist() if number.items.hidden else None


class Number(Arithmetic):
    """One number for each item. It is never changed, and keeps all that is worked out from it.

    Its subclasses are SymInt and SymFloat to torch, whose argument parser then takes them wherever it takes a number.
    """

    def __init__(self, items: Items, each: Tensor | None, samples: tuple[Any, ...] = ()) -> None:
        self.items = items
        self._each = each
        # Under the compiler, its values for the longest and the shortest item, as far as known. They decide a branch.
        self.samples = samples
        self.serial = next(_serials)  # names this number in the caches of others, without keeping it alive
        self.cache: dict[Hashable, Any] = {}

    def made_from(self, name: str, operands: tuple[Any, ...], each: Tensor, samples: tuple[Any, ...]) -> "Number":
        raise NotImplementedError

    @property
    def each(self) -> Tensor:
        """A ``(B,)`` tensor of int64 or float64, on the host if it is known there."""
        assert self._each is not None
        return self._each

    def cached(self, key: Hashable, make: Callable[[], Result]) -> Result:
        if key in self.cache:
            return self.cache[key]
        # Autograd could not save an inference tensor later on.
        ordinary = torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()
        with without_modes(), ordinary:
            result = make()
            if not is_compiling() or type(self.each) is not Tensor:  # a fake tensor must not outlive its trace
                self.cache[key] = result
        return result

    def on(self, device: torch.device) -> Tensor:
        return self.cached(("each", device), lambda: self.each.to(device, non_blocking=device.type == "cuda"))

    def on_host(self) -> Tensor:
        """The first call costs a GPU a sync, if the numbers were made there. The compiler leaves them there."""
        if not is_compiling():
            self._each = self.on(HOST)
        return self.each

    def tolist(self) -> list[Any]:
        return self.cached("list", lambda: self.on_host().tolist())

    @property
    def largest(self) -> Any:
        """A bound on the absolute values."""
        return self.cached("largest", lambda: self.on_host().abs().max().item() if len(self.each) else 0)

    def common_value(self) -> Any:
        """The value that all items have, or None."""
        if is_compiling():
            return None
        return self.cached("common", lambda: _common(self.on_host()))

    def one(self, what: str = "a length as a plain number") -> Any:
        """The value for Python, which can hold only one."""
        if self.items.are_stale:
            raise Refused(STALE)
        value = self.common_value()
        if value is None and not is_compiling() and self.items.count == 0:
            return 0
        return self.disagree(self.tolist, what) if value is None else value

    def disagree(self, values: Callable[[], list[Any]], what: str) -> NoReturn:
        if self.items.hidden and is_compiling():
            raise Refused(f"per_item cannot compile {what} at {running.line}, since it may differ by item.")
        if self.items is running.items:
            raise Disagreement(values(), what)
        if self.items.hidden:
            raise Refused(f"per_item cannot split the batch in the backward pass, as {what} would need.")
        raise RuntimeError(f"The size of a ragged dim differs by item, so {what} has no one value. {WAYS_OUT}")

    def calculate(self, name: str, *operands: Any) -> Any:
        if any(isinstance(operand, Tensor) for operand in operands):
            return NotImplemented if name.startswith("sym_") else _with_tensor(name, *operands)
        if not all(map(_is_number, operands)):  # such as a list times a length
            return BINARY[name](*[x.one() if isinstance(x, Number) else x for x in operands])
        if any(isinstance(x, Number) and x.items.are_stale for x in operands):
            return _with_stale(name, operands)
        operands = tuple(map(_plain, operands))
        if type(self.each) is Tensor and not is_compiling() and _needs_python(name, operands):
            return on_sizes(name, *[x.one(f"the result of {name}") if isinstance(x, Number) else x for x in operands])
        if _changes_nothing(name, *operands):
            return self
        if name == "sub" and operands[0] is operands[1] and isinstance(self, torch.SymInt):
            return 0
        return self.cached((name, *map(_key, operands)), lambda: self._calculated(name, operands))

    def _calculated(self, name: str, operands: tuple[Any, ...]) -> "Number":
        each = _on_tensors(name, _as_tensors(operands))
        samples: tuple[Any, ...] = ()
        if is_compiling():
            with contextlib.suppress(ArithmeticError):
                samples = tuple([on_sizes(name, *values) for values in _samples(operands)])
        return self.made_from(name, operands, each, samples)

    def compare(self, name: str, other: Any) -> Any:
        """A plain bool, on which the items must agree."""
        if isinstance(other, Tensor):
            return COMPARISONS[_MIRRORED[name]](other, self)
        if not _is_number(other):
            return NotImplemented
        # A length from an earlier batch is less than any other, so a module sees that its cached table is too short.
        if isinstance(other, Number) and other.items.are_stale:
            return COMPARISONS[name](1, 0)
        if self.items.are_stale:
            return COMPARISONS[name](0, 1)
        if other is self:
            return COMPARISONS[name](0, 0)
        if isinstance(other, Number) and name in ("eq", "ne") and known(other.items.count != self.items.count):
            return name == "ne"
        other = _plain(other)
        return self.cached((name, _key(other)), lambda: self._agreed(name, other))

    def truths(self, name: str, other: Any) -> Tensor:
        """A comparison, for each item."""
        return COMPARISONS[name](*_as_tensors((self, other)))

    def sampled_truths(self, name: str, other: Any) -> list[bool]:
        """Under the compiler. If no sample is known, a length of 2 takes the usual branch of the usual checks."""
        samples = _samples((self, other)) or [[2 if isinstance(x, Number) else x for x in (self, other)]]
        return [known(COMPARISONS[name](*values)) for values in samples]

    def _agreed(self, name: str, other: Any) -> bool:
        truths = self.truths(name, other)
        if not is_compiling():
            truth = _common(truths) if len(truths) else False
            return self.disagree(truths.tolist, "a comparison of a length") if truth is None else truth
        truth, *others = self.sampled_truths(name, other)
        if others not in ([], [truth]):
            self.disagree(list, "a comparison of a length")
        fault = f"The items disagree on a comparison of a length at {running.line}, and the graph has only one branch"
        require_all(truths == truth, fault, str)
        return truth

    @property
    def __torch_function__(self) -> Callable[..., Any]:
        """Inside per_item the mode sees each call, and this would make ``ones(T, T)`` a TypeError."""
        if running.items is not None:
            raise AttributeError("__torch_function__")
        return Number.torch_function

    torch_function: Callable[..., Any]  # the dispatcher sets it

    @property
    def node(self) -> Any:
        """torch's C++ reads this from a SymInt, in a call that we did not get to see."""
        import sympy
        from torch.fx.experimental.sym_node import SymNode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        value = self.one()
        return SymNode(sympy.sympify(value), ShapeEnv(), type(value), value, constant=value)

    def __hash__(self) -> int:
        if self.items.are_stale:
            return self.serial
        if (value := self.common_value()) is None:
            raise Unhashable(self)
        return hash(value)

    def __int__(self) -> int:
        return int(self.one())

    def __float__(self) -> float:
        return float(self.one())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return torch.tensor(self.one(), dtype=self.each.dtype).numpy()

    def __repr__(self) -> str:
        if is_compiling() or self.each.is_meta or self.items.count == 0:
            return "ragged"
        low, high = min(self.tolist()), max(self.tolist())
        return str(low) if low == high else f"{low}..{high}"

    def __format__(self, spec: str = "") -> str:
        """Inside per_item, the user's text may become a key, so it must be the item's own."""
        is_users = self.items is running.items and not is_library(sys._getframe(1)) and not is_compiling()
        return format(self.one("a length as text"), spec) if spec or is_users else repr(self)

    __str__ = __format__

    def __deepcopy__(self, memo: dict[int, Any]) -> "Number":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        value = self.one()
        return type(value), (value,)


_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def on_sizes(name: str, *sizes: Any) -> Any:
    """The operation on plain or symbolic numbers."""
    special: dict[str, Any] = {"sym_max": larger, "sym_min": smaller, "sym_float": torch.sym_float}
    return (special.get(name) or BINARY.get(name) or UNARY[name])(*sizes)


def _samples(operands: tuple[Any, ...]) -> list[list[Any]]:
    """The operands for each item of which all have a sample."""
    count = min(len(x.samples) for x in operands if isinstance(x, Number))
    return [[x.samples[i] if isinstance(x, Number) else x for x in operands] for i in range(count)]


def _is_number(x: Any) -> bool:
    return isinstance(x, Number | int | float | torch.SymInt | torch.SymFloat | numbers.Real)


def _plain(x: Any) -> Any:
    """Without NumPy's types."""
    if isinstance(x, Number | torch.SymInt | torch.SymFloat):
        return x
    return int(x) if isinstance(x, numbers.Integral) else float(x)


def _key(x: Any) -> Hashable:
    return x.serial if isinstance(x, Number) else repr(x)


def _common(each: Tensor) -> Any:
    return each[0].item() if len(each) and bool((each == each[0]).all()) else None


def _changes_nothing(name: str, first: Any, second: Any = None) -> bool:
    if name in ("add", "mul") and type(first) is int:
        return first == (name == "mul")
    if name in ("add", "sub", "mul", "floordiv") and type(second) is int:
        return second == (name in ("mul", "floordiv"))
    return name in ("ceil", "floor", "trunc", "round") and second is None and isinstance(first, torch.SymInt)


def _needs_python(name: str, operands: tuple[Any, ...]) -> bool:
    """Where a tensor would give another result: it has no ZeroDivisionError, no long ints, and rounds in binary."""
    last = operands[-1]
    if name == "truediv":
        return last.cached("has zero", lambda: not last.on_host().all()) if isinstance(last, Number) else last == 0
    if name not in ("mul", "lshift") or any(isinstance(x, float) for x in operands):
        return name == "round" and len(operands) == 2
    a, b = (x.largest if isinstance(x, Number) else abs(x) for x in operands)
    return type(a) is type(b) is int and (a * b if name == "mul" else a << min(b, 64)) >= 2**63


def _with_tensor(name: str, first: Any, second: Any) -> Tensor:
    return getattr(second, f"__r{name}__")(first) if isinstance(first, Number) else BINARY[name](first, second)


def _with_stale(name: str, operands: tuple[Any, ...]) -> Any:
    stale = [x for x in operands if isinstance(x, Number) and x.items.are_stale]
    return next((x for x in operands if x is not stale[0]), stale[0]) if name == "sym_max" else stale[0]


def _as_tensors(operands: tuple[Any, ...]) -> list[Any]:
    numbers = [x for x in operands if isinstance(x, Number)]
    first, last = numbers[0], numbers[-1]
    if first.items.hidden != last.items.hidden or known(first.items.count != last.items.count):
        raise RuntimeError(
            f"lengths of two batches, of {first.items.count} and {last.items.count} items, do not combine."
        )
    device = first.each.device if is_compiling() or first.each.device == last.each.device else HOST
    return [x.on(device) if isinstance(x, Number) else x for x in operands]


def _stays_whole(base: Any, exponent: Any) -> bool:
    """Whether a power is an int that int64 holds."""
    if is_compiling():
        return not isinstance(exponent, Tensor) and 0 <= exponent <= 2
    base, exponent = torch.as_tensor(base).double(), torch.as_tensor(exponent)
    return bool(((exponent >= 0) & (base.abs() ** exponent < 2**62)).all())


def _on_tensors(name: str, operands: list[Any]) -> Tensor:
    """As Python would work it out for each item."""
    first, last = operands[0], operands[-1]
    is_real = name in ("truediv", "sym_float") or any(isinstance(x, float | torch.SymFloat) for x in operands)
    if is_real or (name == "pow" and not _stays_whole(first, last)):
        operands = [x.double() if isinstance(x, Tensor) else x for x in operands]
    if name in ("sym_max", "sym_min"):
        tensor, bound = operands if isinstance(first, Tensor) else operands[::-1]
        return tensor.clamp_min(bound) if name == "sym_max" else tensor.clamp_max(bound)
    if name == "round" and len(operands) == 2:
        return first.round(decimals=last)
    if name in ("ceil", "floor", "trunc", "round"):
        return getattr(first, name)().long()
    return operands[0] if name == "sym_float" else (BINARY.get(name) or UNARY[name])(*operands)
