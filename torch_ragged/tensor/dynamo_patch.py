"""Our one change to torch: the compiler's front end calls ``__torch_function__`` on our tensors.

It does so for other subclasses, but not for those that wrap tensors. Without it, ``x.size(1)`` would be the padded
length, ``numel()`` the padded count, and nn.Transformer would take its fast path. The change affects no other class.

This imports the compiler, which takes over a second, so it is loaded only once the compiler meets a batch.
"""

import inspect
import threading
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, UserDefinedClassVariable, UserDefinedObjectVariable, builder
from torch._dynamo.variables import TorchInGraphFunctionVariable as Callee
from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable, can_dispatch_torch_function
from torch._guards import CompileContext
from torch.utils._device import _device_constructors

_PARAMETERS = ["target_cls", "tx", "proxy", "example_value", "subclass_type", "options"]
_state = threading.local()


def _cannot_compile(what: str) -> RuntimeError:
    return RuntimeError(
        f"torch_ragged cannot compile a RaggedTensor on torch {torch.__version__}, since {what}. Upgrade torch_ragged, "
        "or run without torch.compile."
    )


_construct: Any = getattr(builder, "construct_tensor_variable", None)
if _construct is None or list(inspect.signature(_construct).parameters) != _PARAMETERS:
    raise _cannot_compile("its construct_tensor_variable has changed")


def _with_rules(target_cls: Any, tx: Any, proxy: Any, example_value: Any, subclass_type: Any, options: Any) -> Any:
    if not getattr(type(example_value), "_has_rules", False):
        return _construct(target_cls, tx, proxy, example_value, subclass_type, options)
    _state.awaited = None
    variable = _construct(TensorWithTFOverrideVariable, tx, proxy, example_value, type(example_value), options)
    variable.install_global(tx)
    return variable


builder.construct_tensor_variable = _with_rules  # type: ignore[assignment]


def note_fake_made() -> None:
    """If the front end has asked for the fake of an input, it must now pass it through our change."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != builder.__name__:
        frame = frame.f_back
    if frame is not None:
        _state.awaited = CompileContext.try_get()


def check_applied() -> None:
    """The compiler flattens each real input as it builds a graph's guards. A failed compile does not count."""
    if (awaited := getattr(_state, "awaited", None)) is not None and awaited is CompileContext.try_get():
        _state.awaited = None
        raise _cannot_compile("its front end no longer makes tensors by construct_tensor_variable")


def _is_ours(variable: Any) -> bool:
    return isinstance(variable, UserDefinedObjectVariable) and variable.value_type.__module__.startswith(
        "torch_ragged."
    )


def _catch_up_with_later_releases() -> None:
    """Torch 2.11 hides calls such as ``arange`` from modes, and cannot trace ``F.pad`` of our intermediate results."""
    dispatches, has_attribute = Callee.torch_function_override_enabled, UserDefinedClassVariable.call_obj_hasattr
    constructors = _device_constructors()

    def dispatches_to_us(self: Any, tx: Any, args: Any, kwargs: Any) -> bool:
        if self.get_function() in constructors and any(
            map(_is_ours, [*args, *tx.symbolic_torch_function_state.mode_stack])
        ):
            return can_dispatch_torch_function(tx, args, kwargs)
        return dispatches(self, tx, args, kwargs)

    def has_our_attribute(self: Any, tx: Any, name: str) -> Any:
        is_wrapper = getattr(self.value, "_has_rules", False)
        return ConstantVariable.create(hasattr(self.value, name)) if is_wrapper else has_attribute(self, tx, name)

    Callee.torch_function_override_enabled = dispatches_to_us  # type: ignore[method-assign]
    UserDefinedClassVariable.call_obj_hasattr = has_our_attribute  # type: ignore[method-assign]


if torch.__version__.startswith("2.11."):
    _catch_up_with_later_releases()
