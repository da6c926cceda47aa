"""What the wrappers and fake kernels share."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch
from torch.compiler import is_dynamo_compiling

from .._extension import _C

Number: TypeAlias = bool | int | float | complex
Side: TypeAlias = Literal["left", "right"]


class _DirectCalls:
    """Each operator by name, without the microseconds that torch.ops takes to parse arguments."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        call = _C.direct_call(f"ragged::{name}", "", getattr(torch.ops.ragged, name).default)
        setattr(self, name, call)
        return call


_direct: Any = _DirectCalls()


def ragged() -> Any:
    """The operators. A call is fastest if it gives every argument, in the order of the schema."""
    return torch.ops.ragged if is_dynamo_compiling() else _direct


def fake(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Registers a fake kernel. It gives shapes only: the real kernel checks the arguments."""

    def register(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any, **kwargs: Any) -> Any:
            # One meta argument sends a whole call here, and a real result would hold garbage.
            given = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
            devices = [x.device.type for x in given if isinstance(x, torch.Tensor)]
            if "meta" not in devices:
                return kernel(*args, **kwargs)
            if devices[0] == "meta" or isinstance(args[0], list):  # a list's own check names the item
                result = kernel(*args, **kwargs)
                if devices[0] == (result[0] if isinstance(result, tuple) else result).device.type == "meta":
                    return result
            raise RuntimeError(f"{name}: Expected all tensors to be on the same device, but they are on {devices}.")

        torch.library.register_fake(f"ragged::{name}", checked)
        return kernel

    return register


def new_size(given: int | None = None) -> Any:
    """``given``, or else a size that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size() if given is None else given


def is_integral(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())
