"""Walks through a model's outputs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def mapped(value: Any, convert: Callable[[str, Any], Any], name: str = "", kinds: Any = Tensor) -> Any:
    """The same containers, with ``convert(name, x)`` for each ``x`` of ``kinds``. ``name`` is the nearest key."""
    if isinstance(value, dict):
        fields = {key: mapped(x, convert, key, kinds) for key, x in value.items()}
        return fields if type(value) is dict else type(value)(**fields)
    if isinstance(value, list | tuple):
        parts = [mapped(x, convert, name, kinds) for x in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return convert(name, value) if isinstance(value, kinds) else value


def found_in(value: Any, kinds: Any) -> list[Any]:
    """In the order in which ``mapped`` meets them."""
    if not isinstance(value, (dict, list, tuple)):
        return [value] if isinstance(value, kinds) else []
    return [x for part in (value.values() if isinstance(value, dict) else value) for x in found_in(part, kinds)]
