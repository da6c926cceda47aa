"""The public function, and the module that it gives for a module."""

import functools
from collections.abc import Callable
from typing import Any, overload

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._private import MODULE_CONTENTS
from .calling import call_eagerly
from .state import Settings


@overload
def per_item(function: nn.Module, *, loop: bool = True) -> nn.Module: ...
@overload
def per_item(function: Callable[..., Any], *, loop: bool = True) -> Callable[..., Any]: ...
def per_item(function: Any, *, loop: bool = True) -> Any:
    """Makes a module or function for dense batches give each item of a batch what the item would get alone.

    Each tensor among the arguments is split on dim 0, and the results are joined there. The function sees a dense batch
    of one, whose sizes are each item's own, and its Python code runs once for all items.

    Where a call has no rule, it runs item by item. Where Python needs one value and the items disagree, the batch
    splits and the function runs again for each group. Either gives a warning once, or with ``loop=False`` an error.
    """
    if not callable(function):
        raise TypeError(f"per_item: function must be a module or a function, but is a {type(function).__name__}.")
    settings = Settings(loop)
    if isinstance(function, nn.Module):
        return PerItem(function, settings)

    def on_each_item(*args: Any, **kwargs: Any) -> Any:
        return call_with(function, settings, args, kwargs)

    # The compiler cannot trace wraps, and has no use for names.
    return on_each_item if is_dynamo_compiling() else functools.wraps(function, updated=())(on_each_item)


def call_with(function: Callable[..., Any], settings: Settings, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_dynamo_compiling():
        return call_eagerly(function, settings, args, kwargs)
    from .compiling import call_traced

    # The compiler cannot resume within a try block. So after a graph break, the whole call runs eagerly.
    try:
        return call_traced(function, args, kwargs, settings.shares is not None)
    finally:
        pass


class PerItem(nn.Module):
    """Shares the parameters, buffers, children and mode of ``module``, so its ``state_dict`` has the same keys."""

    _inner: nn.Module

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        training = module.training
        vars(self)["_inner"] = module  # not as a child, which would prefix the keys
        super().__init__()
        vars(self).update({name: vars(module)[name] for name in MODULE_CONTENTS})
        self.training, self._settings = training, settings

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_with(self._inner, self._settings, args, kwargs)

    @property
    def training(self) -> bool:
        return self._inner.training

    @training.setter
    def training(self, mode: bool) -> None:
        self._inner.training = mode

    def train(self, mode: bool = True) -> "PerItem":
        self._inner.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._inner._load_from_state_dict(*args, **kwargs)

    def apply(self, fn: Callable[[nn.Module], None]) -> "PerItem":
        self._inner.apply(fn)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in ("forward", "training") or "_settings" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self._inner, name, value)

    def _apply(self, *args: Any, **kwargs: Any) -> "PerItem":
        self._inner._apply(*args, **kwargs)
        return self

    def _replicate_for_data_parallel(self) -> "PerItem":
        raise NotImplementedError("A per_item module does not work under nn.DataParallel. Use DistributedDataParallel.")

    def __getattr__(self, name: str) -> Any:
        """Settings such as ``config`` show through. A method does not, since it would not run for each item."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or name == "_inner":
                raise
            value = getattr(self._inner, name)
        if getattr(value, "__self__", None) is self._inner:
            raise AttributeError(
                f"A per_item module has no method {name}. Call it on the module, or use per_item(module.{name})."
            )
        return value

    def __repr__(self) -> str:
        return f"per_item({self._inner!r})"
