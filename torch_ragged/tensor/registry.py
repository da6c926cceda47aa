"""Which rule serves which of torch's functions."""

from collections.abc import Callable
from inspect import isroutine
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = Callable[..., Any]
Rule = TypeVar("Rule", bound=Function)

# A rule takes the function that was called, and then that call's arguments.
RULES: dict[Any, Function] = {}
# The same for a batch with several ragged dims, and for one that is transposed to (T, B, ...).
MULTI_RULES: dict[Any, Function] = {}
TIME_FIRST_RULES: dict[Any, Function] = {}
# For the docs: the names that each file of rules serves.
FAMILIES: dict[str, set[str]] = {}

_METHODS = {name: getattr(Tensor, name) for name in dir(Tensor)}
_NAMESPACES = vars(torch), _METHODS, vars(torch.nn.functional), vars(torch.special)


def rule(names: str, *others: Any, table: dict[Any, Function] = RULES) -> Callable[[Rule], Rule]:
    """Registers a rule for each name, in torch, Tensor, torch.nn.functional and torch.special, and for ``others``."""

    def register(function: Rule) -> Rule:
        family = FAMILIES.setdefault(function.__module__, set())
        for name in names.split():
            if served := [space[name] for space in _NAMESPACES if callable(space.get(name))]:
                table.update(dict.fromkeys(served, function))
                family.add(name)
        table.update(dict.fromkeys(others, function))
        family.update(
            other.__name__.removeprefix("linalg_").removeprefix("nested_") for other in others if isroutine(other)
        )
        return function

    return register


def share(table: dict[Any, Function], rules: list[Function]) -> None:
    """Has ``rules`` serve the same functions for another kind of batch."""
    table.update({func: function for func, function in RULES.items() if function in rules})


class Unsupported(NotImplementedError):
    """What a function cannot do on a RaggedTensor."""


def unsupported(func: Any, what: str = "") -> Unsupported:
    name = func if isinstance(func, str) else getattr(func, "__name__", "this function")
    if name == "__get__":  # a property
        name = func.__self__.__name__
    return Unsupported(
        f"{name}{what and ' '}{what} is not supported on a RaggedTensor. Call to_padded_tensor() for a dense tensor."
    )
