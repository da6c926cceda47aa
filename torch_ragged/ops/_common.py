"""What the wrappers and fake kernels share."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch

Number: TypeAlias = bool | int | float | complex
Side: TypeAlias = Literal["left", "right"]

ragged = torch.ops.ragged


def fake(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Registers a fake kernel. It gives shapes only: the real kernel checks the arguments."""
    return torch.library.register_fake(f"ragged::{name}")


def new_size() -> Any:
    """A size that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size()
