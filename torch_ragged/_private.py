"""Every private name of torch that the Python code uses, each with its reason."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling
from torch.nested._internal.nested_tensor import NestedTensor, get_tensor_symint
from torch.utils import _pytree

# Inside a rule, calls on a RaggedTensor must not come back to the rules.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
# Our own bookkeeping must not be seen by the mode of per_item either.
without_modes = torch._C.DisableTorchFunction
# For code that per_item need not see, but that other modes and tensor subclasses must.
innermost_mode = torch.overrides._get_current_function_mode
without_innermost_mode = torch.overrides._pop_mode_temporarily
# A backward pass started by a rule runs users' code, which needs the rules again.
with_rules = torch._C._EnableTorchFunction  # type: ignore[attr-defined]
# The compiler looks into F.pad, and so reaches a RaggedTensor by this function.
builtin_pad = torch._C._nn.pad
# nn.TransformerEncoder calls it on its input.
mask_is_left_aligned = torch._nested_tensor_from_mask_left_aligned
# A check of data that the compiler keeps, and that does not wait for a GPU.
assert_async = torch._assert_async
# Tells the compiler a fact about a size that depends on data.
assume = torch._check
# torch.jit.trace would not see into a batch, and would keep it as a constant.
jit_tracing_state = torch._C._get_tracing_state
# The number of the running backward pass, or -1.
backward_pass_id = torch._C._current_graph_task_id
# They know every container that libraries have registered, such as transformers' outputs.
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
# The compiler passes one of these to __torch_function__ for checkpointing.
HigherOrderOperator = torch._ops.HigherOrderOperator
# The class of torch.nested's jagged layout.
JaggedTensor = NestedTensor
# For a change that gives a tensor another history, but the same values.
keeping_version = torch.autograd._unsafe_preserve_version_counter
# nn.DataParallel copies a module by this method, which would leave a replaced forward bound to the original.
REPLICATE = "_replicate_for_data_parallel"
# The compiler treats these dims of an input as dynamic, without a mark on each tensor.
DYNAMIC_DIMS = "_dynamo_weak_dynamic_indices"
# What a module holds, which a wrapper shares to have the same parameters under the same names.
MODULE_CONTENTS = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")

_get_mode, _FAKE = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE


def is_compiling() -> bool:
    """In torch 2.11, the public function is False while the compiler runs code on fake tensors."""
    return is_dynamo_compiling() or _get_mode(_FAKE) is not None


def allow_sizes_from_data() -> None:
    """Lets the graph that is being traced hold ``item()``, as with fullgraph."""
    mode: Any = _get_mode(_FAKE)
    if mode is not None:
        mode.allow_scalar_outputs = True


def is_fake(tensor: Tensor) -> bool:
    """The compiler also computes on its tensors while no mode of its own is on."""
    return isinstance(tensor, FakeTensor | FunctionalTensor)


def in_custom_forward() -> bool:
    """Whether the forward of a custom Function is running. Unlike no_grad, it turns off forward-mode gradients too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def hook_on_edge(edge: Any, hook: Callable[[Any], Any]) -> Any:
    """As ``register_hook`` on the tensor that ``edge`` belongs to. torch asks only for a tensor with its output_nr."""
    with torch.enable_grad():
        stand_in = torch.empty(edge.output_nr + 1, requires_grad=True).unbind()[-1]
    handle = stand_in.register_hook(hook)
    edge.node._register_hook_dict(stand_in)
    return handle


def tensors_of_custom_forward() -> list[Tensor]:
    """The tensors among the arguments of the custom Function whose forward is running."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "forward":
            names, rest, _, values = inspect.getargvalues(frame)
            arguments = [*map(values.get, names), *values.get(rest or "", ())]
            if not arguments or not isinstance(arguments[0], torch.nn.Module):
                return [x for x in arguments if isinstance(x, Tensor)]
        frame = frame.f_back
    return []


def view_base(tensor: Tensor) -> Tensor:
    """The tensor whose history an in-place change to ``tensor`` rewrites."""
    base = tensor._base
    return tensor if base is None else base


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Views of inference tensors have no base."""
    if a.is_inference():
        return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]
    return view_base(a) is view_base(b)


def memory_id(tensor: Tensor) -> int:
    """The same for all tensors on one storage, even an empty or a fake one."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def version_of(tensor: Tensor) -> int | None:
    """Counts the in-place changes to a tensor and its views. An inference tensor does not count them."""
    return None if tensor.is_inference() else tensor._version


def has_hooks(tensor: Tensor) -> bool:
    return tensor.retains_grad or bool(tensor._backward_hooks)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def saved_tensor_hooks() -> Any:
    """The pair by which checkpointing runs its second forward pass, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def takes_ragged_gradient(node: Any, slot: int) -> bool:
    """Whether this input of an autograd node is the gradient of a RaggedTensor."""
    return node._input_metadata[slot].is_nested_tensor


def excuse_hidden_sizes() -> None:
    """The compiler's front end runs each rule whole, and would insist that each new size shows in the result."""
    mode = torch._guards.detect_fake_mode()
    if mode is not None and mode.shape_env is not None:
        mode.shape_env.ignorable_fresh_unbacked_symbols.extend(mode.shape_env.pending_fresh_unbacked_symbols)


def traced_line() -> tuple[str, str]:
    """While the compiler's front end traces us: the module whose code called us, and the user's file and line."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frames = []
    frame: Any = InstructionTranslator.current_tx().output.current_tx
    while frame is not None:
        frames.append((frame.f_globals.get("__name__", ""), f"{frame.f_code.co_filename}:{frame.lineno}"))
        frame = getattr(frame, "parent", None)
    outside = [(module, line) for module, line in frames if not module.startswith("torch_ragged.")] or frames
    return outside[0][0], next((line for module, line in outside if not module.startswith("torch.")), outside[0][1])


def jagged_dim_of(tensor: Any) -> int:
    """torch's jagged tensors have no public way to ask."""
    return tensor._ragged_idx


def name_ragged_size(offsets: Tensor) -> Tensor:
    """torch keeps a symbol for the offsets of each of its jagged tensors, and libraries look it up."""
    if not is_compiling():
        get_tensor_symint(offsets)
    return offsets


def run_eagerly(function: Any) -> Any:
    """After a graph break, the compiler would try ``function`` and all that it calls as graphs of their own."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def has_memory(tensor: Tensor) -> bool:
    """Sparse tensors have no storage, nor have those of torch.func."""
    return torch._C._has_storage(tensor)


def transform_depth() -> int:
    """How many transforms of torch.func are running."""
    return torch._C._functorch.get_dynamic_layer_stack_depth()


def with_dropped_weight(kwargs: dict[str, Any]) -> dict[str, Any]:
    """``F.l1_loss`` does not hand its ``weight`` to ``__torch_function__``, so it is read from that call's frame."""
    frame: Any = inspect.currentframe()
    while frame is not None and frame.f_code is not torch.nn.functional.l1_loss.__code__:
        frame = frame.f_back
    weight = None if frame is None else frame.f_locals.get("weight")
    return kwargs if weight is None else {"weight": weight} | kwargs
