"""Which rule serves which of torch's functions."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = Callable[..., Any]
Rule = TypeVar("Rule", bound=Function)

# A rule takes the function that was called, and then that call's arguments.
RULES: dict[Any, Function] = {}
# For the docs: the names that each file of rules serves.
FAMILIES: dict[str, set[str]] = {}

_NAMESPACES = torch, Tensor, torch.nn.functional, torch.special


def rule(names: str, *others: Any) -> Callable[[Rule], Rule]:
    """Registers a rule for each name, in torch, Tensor, torch.nn.functional and torch.special, and for ``others``."""

    def register(function: Rule) -> Rule:
        for name in names.split():
            found = [vars(space).get(name) or space is Tensor and getattr(space, name, None) for space in _NAMESPACES]
            if served := [
                getattr(space, name) for space, entry in zip(_NAMESPACES, found, strict=True) if callable(entry)
            ]:
                RULES.update(dict.fromkeys(served, function))
                FAMILIES.setdefault(function.__module__, set()).add(name)
        RULES.update(dict.fromkeys(others, function))
        return function

    return register


class Unsupported(NotImplementedError):
    """What a function cannot do on a RaggedTensor."""


def unsupported(func: Any, what: str = "") -> Unsupported:
    name = func if isinstance(func, str) else getattr(func, "__name__", "this function")
    return Unsupported(
        f"{name}{what and ' '}{what} is not supported on a RaggedTensor. Call to_padded_tensor() for a dense tensor."
    )
