"""The table of rules: which one serves which of torch's functions."""

from collections.abc import Callable
from inspect import isroutine
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = Callable[..., Any]
Rule = TypeVar("Rule", bound=Function)

# A rule takes the function that was called, and then that call's arguments.
RULES: dict[Any, Function] = {}
# The rules that take a length which differs by item where torch takes a number.
TAKE_LENGTHS: set[Function] = set()
# For the docs: the names that each file of rules serves.
FAMILIES: dict[str, set[str]] = {}

_METHODS = {name: getattr(Tensor, name) for name in dir(Tensor)}
_NAMESPACES = vars(torch), _METHODS, vars(torch.nn.functional), vars(torch.special)


def functions_named(names: str) -> list[Function]:
    """All that have one of the names in torch, Tensor, torch.nn.functional or torch.special."""
    found = []
    for name in names.split():
        functions = [space[name] for space in _NAMESPACES if callable(space.get(name))]
        if not functions:
            raise ValueError(f"torch has no function named {name!r}.")
        found += functions
    return found


def is_function(name: str) -> bool:
    return any(callable(space.get(name)) for space in _NAMESPACES)


def getters(names: str) -> list[Function]:
    """What torch passes as the function when one of these attributes of a tensor is read."""
    return [getattr(Tensor, name).__get__ for name in names.split()]


SIZE_QUERIES = {Tensor.size, *getters("shape")}


def step(name: str) -> Callable[[Rule], Rule]:
    """Registers what the tensor classes do for autograd or the compiler, so that they need not import it."""

    def register(function: Rule) -> Rule:
        RULES[name] = function
        return function

    return register


def rule(names: str, *others: Any, takes_lengths: bool = False) -> Callable[[Rule], Rule]:
    """Registers a rule for the functions with these names, and for ``others``."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys([*functions_named(names), *others], function))
        if takes_lengths:
            TAKE_LENGTHS.add(function)
        more = [other.__name__.removeprefix("linalg_").removeprefix("nested_") for other in others if isroutine(other)]
        FAMILIES.setdefault(function.__module__, set()).update(names.split(), more)
        return function

    return register
