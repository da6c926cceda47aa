"""Finds the tensors in arguments and results, and builds the same containers around others."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._private import tree_flatten, tree_unflatten
from ..tensor.number import Number
from ..tensor.sizes import Shape
from ..tensor.type import RaggedTensor

_DEEPEST_OBJECT = 4


class Contents:
    """The ``leaves`` of a value. It looks into dataclasses and mappings, and into any other object that holds a batch,
    such as a cache of keys and values. With ``any_tensor``, also into one that holds a dense tensor."""

    def __init__(self, value: Any, any_tensor: bool = False, depth: int = 0) -> None:
        self.value = value
        found, self._tree = tree_flatten(value)
        self._parts = [(leaf, _inside(leaf, any_tensor, depth)) for leaf in found]
        self.leaves: list[Any] = [x for leaf, inner in self._parts for x in ([leaf] if inner is None else inner.leaves)]

    def form(self) -> str:
        """Equal for two values whose leaves correspond."""
        return f"{self._tree} {[inner and inner.form() for _, inner in self._parts]}"

    def has_changed(self) -> bool:
        """Whether the value now holds something else."""
        now = Contents(self.value)
        return now.form() != self.form() or any(a is not b for a, b in zip(now.leaves, self.leaves, strict=True))

    def rebuilt(self, leaves: Iterator[Any]) -> Any:
        parts = [next(leaves) if inner is None else _like(leaf, inner.rebuilt(leaves)) for leaf, inner in self._parts]
        return tree_unflatten(parts, self._tree)

    def mapped(self, convert: Callable[[Any], Any]) -> Any:
        return self.rebuilt(map(convert, self.leaves))


def _inside(value: Any, any_tensor: bool, depth: int) -> Contents | None:
    if isinstance(value, Tensor | Number | nn.Module | type | ModuleType | str) or depth > _DEEPEST_OBJECT:
        return None
    is_container = isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value)
    if not is_container and (callable(value) or not hasattr(value, "__dict__")):
        return None
    fields = _fields(value)
    if not is_container and any(isinstance(field, torch.Size | Shape) for field in fields.values()):
        return None  # such as a distribution, which would keep the shape of one item
    contents = Contents(fields, any_tensor, depth + 1)
    wanted = (Tensor if is_container or any_tensor else RaggedTensor, Number)
    return contents if any(isinstance(leaf, wanted) for leaf in contents.leaves) else None


def _fields(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(vars(value))


def _like(model: Any, fields: Any) -> Any:
    if isinstance(model, list | tuple):
        return tuple(fields) if type(model) is Shape else type(model)(fields)
    result = copy.copy(model)
    _set_fields(result, fields)
    return result


def _set_fields(target: Any, fields: dict[Any, Any]) -> None:
    for name, value in fields.items():
        if isinstance(target, Mapping):
            target[name] = value  # type: ignore[index]
        else:
            object.__setattr__(target, name, value)


def overwrite(target: Any, value: Any) -> None:
    """Makes the caller's container hold what the function has left in its copy."""
    if isinstance(target, tuple):
        for old, new in zip(target, value, strict=True):
            if isinstance(old, list | Mapping):
                overwrite(old, new)
    elif isinstance(target, list):
        target[:] = value
    elif target is not value:
        for name in set(target) - set(value) if isinstance(target, Mapping) else ():
            del target[name]
        _set_fields(target, _fields(value))
