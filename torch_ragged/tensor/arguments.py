"""Looks into the arguments of a call to torch."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .errors import name_of
from .number import Number
from .sizes import ordinary

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_IN_PLACE_OPERATORS = {
    f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul".split()
} | {"__setitem__"}
PLAIN_OPTIONS: frozenset[type] = frozenset({int, float, bool, str, type(None)})
_NO_NUMBERS = PLAIN_OPTIONS | {Tensor}
_SEQUENCES, _CONTAINERS = (list, tuple), (list, tuple, slice, dict)  # a union would be built anew for each check
# They end in an underscore, but leave the values alone.
_OF_HISTORY = {"requires_grad_", "detach_", "share_memory_"}


def leaves(value: Any) -> Iterator[Any]:
    """All that lists, tuples, slices and dicts hold."""
    if isinstance(value, _SEQUENCES):
        for part in value:
            if type(part) in _NO_NUMBERS or not isinstance(part, _CONTAINERS):
                yield part
            else:
                yield from leaves(part)
    elif isinstance(value, slice):
        yield from (value.start, value.stop, value.step)
    elif isinstance(value, dict):
        yield from leaves(list(value.values()))
    else:
        yield value


def mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    """``value`` with each of its leaves converted."""
    if not isinstance(value, _CONTAINERS):
        return convert(ordinary(value))
    if isinstance(value, list):
        return [mapped(convert, part) for part in value]
    if isinstance(value, tuple):
        parts = [mapped(convert, part) for part in value]
        if hasattr(value, "n_fields"):  # such as torch.return_types.max
            return type(value)(parts)
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if isinstance(value, slice):
        return slice(convert(value.start), convert(value.stop), convert(value.step))
    return {name: mapped(convert, part) for name, part in value.items()}


def has_numbers(value: Any) -> bool:
    """Most calls pass here, so the commonest arguments are told apart first."""
    if isinstance(value, _SEQUENCES):
        for part in value:
            if type(part) not in _NO_NUMBERS and not isinstance(part, Tensor) and has_numbers(part):
                return True
        return False
    return any(isinstance(leaf, Number) for leaf in leaves(value))


def with_plain_numbers(func: Callable[..., Any], value: Any) -> Any:
    """Raises unless the items agree on each number."""
    return mapped(lambda leaf: leaf.one(f"an argument of {name_of(func)}") if isinstance(leaf, Number) else leaf, value)


def written_by(func: Callable[..., Any], args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors whose values a call changes."""
    name = getattr(getattr(func, "overloadpacket", func), "__name__", "")
    in_place = (
        name.endswith("_") and not name.endswith("__") and name not in _OF_HISTORY
    ) or name in _IN_PLACE_OPERATORS
    sets_data = (
        name == "__set__" and name_of(func) == "data" and args[0] is not args[1]
    )  # Module.to may set it to itself
    if in_place or kwargs.get("inplace") or sets_data:
        target = args[0] if args else next(iter(kwargs.values()), None)
    elif (target := kwargs.get("out")) is None:
        return []
    return [leaf for leaf in leaves(target) if isinstance(leaf, Tensor)]
