"""Every private name of torch that the Python code uses, each with its reason."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

# Inside a rule, calls on a RaggedTensor must not come back to the rules.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
# A backward pass started by a rule runs users' code, which needs the rules again.
with_rules = torch._C._EnableTorchFunction  # type: ignore[attr-defined]
# The compiler looks into F.pad, and so reaches a RaggedTensor by this function.
builtin_pad = torch._C._nn.pad
# nn.TransformerEncoder calls it on its input.
mask_is_left_aligned = torch._nested_tensor_from_mask_left_aligned
# torch.func would unwrap a subclass that has a history of its own.
in_func_transform = torch._C._are_functorch_transforms_active
# A check of data that the compiler keeps, and that does not wait for a GPU.
assert_async = torch._assert_async
# Tells the compiler a fact about a size that depends on data.
assume = torch._check
# nn.DataParallel copies a module by this method, which would leave a replaced forward bound to the original.
REPLICATE = "_replicate_for_data_parallel"
# The compiler treats these dims of an input as dynamic, without a mark on each tensor.
DYNAMIC_DIMS = "_dynamo_weak_dynamic_indices"


_get_mode, _FAKE = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE


def is_compiling() -> bool:
    """In torch 2.11, the public function is False while the compiler runs code on fake tensors."""
    return is_dynamo_compiling() or _get_mode(_FAKE) is not None


def view_base(tensor: Tensor) -> Tensor:
    """The tensor whose history an in-place change to ``tensor`` rewrites."""
    base = tensor._base
    return tensor if base is None else base


def excuse_hidden_sizes() -> None:
    """The compiler's front end runs some rules whole, and would insist that each new size shows in the result."""
    mode = torch._guards.detect_fake_mode()
    if mode is not None and mode.shape_env is not None:
        mode.shape_env.ignorable_fresh_unbacked_symbols.extend(mode.shape_env.pending_fresh_unbacked_symbols)


def hide_static_shape(subclass: type) -> None:
    """Where the compiler's front end knows a whole shape, it takes the product for numel() without asking."""
    from torch._dynamo.variables import TensorVariable

    variable: Any = TensorVariable
    specialize = variable.specialize

    def without_shape(value: Tensor) -> dict[str, Any]:
        facts = specialize(value)
        if isinstance(value, subclass):
            facts.pop("_size", None)
        return facts

    variable.specialize = staticmethod(without_shape)


def show_rules_to_modules(subclass: type) -> None:
    """The front end denies that a tensor made in the graph has rules, so nn.Transformer would take its fast path."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import torch as handlers

    module: Any = handlers
    has_rules = module.has_torch_function

    def also_in_graph(variable: Any) -> bool:
        caller = InstructionTranslator.current_tx().output.current_tx.f_globals.get("__name__", "")
        asked = caller.startswith("torch.nn.modules.") and variable.is_realized() and variable.is_tensor()
        return has_rules(variable) or (asked and issubclass(variable.python_type(), subclass))

    module.has_torch_function = also_in_graph


def jagged_dim_of(tensor: Any) -> int:
    """torch's jagged tensors have no public way to ask."""
    return tensor._ragged_idx
