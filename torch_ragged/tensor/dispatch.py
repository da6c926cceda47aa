"""Hands a call of torch to its rule."""

import sys
from typing import Any

from .._private import as_plain_tensors, jit_tracing_state
from .arguments import Args, Kwargs, has_numbers, with_plain_numbers
from .errors import Unsupported, unsupported
from .registry import RULES, TAKE_LENGTHS, Function

_ALIASES = {"axis": "dim", "axis0": "dim0", "axis1": "dim1", "keepdims": "keepdim"}
# These parts of torch use a shape to describe or check a tensor, and never to compute its values.
_NEED_PADDED_SIZES = (
    *("torch._", "torch.autograd", "torch.distributed", "torch.export", "torch.fx", "torch.testing", "torch.utils"),
    *("torch.nn.modules.transformer", "torch.nn.parallel"),
)


def apply_rule(func: Function, args: Args, kwargs: Kwargs | None) -> Any:
    """The caller has turned the rules off, so that a rule can ask a wrapper for its dtype or rank."""
    rule = RULES.get(func)
    if rule is None:
        try:
            return func(*args, **(kwargs or {}))  # a question such as is_cuda, or else it raises further down
        except Unsupported:
            raise unsupported(func) from None
    if rule not in TAKE_LENGTHS and (has_numbers(args) or (kwargs and has_numbers(list(kwargs.values())))):
        args, kwargs = with_plain_numbers(func, (args, kwargs))
    if not kwargs:
        return rule(func, *args)
    return rule(func, *args, **with_usual_names(kwargs))


def with_usual_names(kwargs: Kwargs) -> Kwargs:
    """torch also takes NumPy's names for some arguments."""
    if _ALIASES.keys().isdisjoint(kwargs):
        return kwargs
    return {_ALIASES.get(name, name): value for name, value in kwargs.items()}


def dispatch(func: Function, args: Args, kwargs: Kwargs | None = None) -> Any:
    if jit_tracing_state():
        raise RuntimeError("torch.jit.trace cannot see into a RaggedTensor. Use torch.export, on values and offsets.")
    with as_plain_tensors():
        return apply_rule(func, args, kwargs)


def is_machinery(module: str) -> bool:
    """For the module that asks a batch for its sizes."""
    if module == "torch.nn.attention.flex_attention":  # torch 2.11 would go on, and fail deep in the compiler
        raise NotImplementedError("flex_attention does not support a RaggedTensor. Use scaled_dot_product_attention.")
    return module.startswith(_NEED_PADDED_SIZES)


def asking_module(depth: int = 0) -> str:
    """The module whose code made the call that is being dispatched, or that is ``depth`` calls above the caller."""
    frame: Any = sys._getframe(1)
    for _ in range(depth):
        frame = frame.f_back or frame  # autograd's threads call us straight from C++
    while frame.f_back and frame.f_code.co_name in ("__torch_function__", "with_lengths"):  # ours, and those of modes
        frame = frame.f_back
    # Generated code has no module. It is the compiler's if that runs it, unless it is a user's function from eval.
    from_eval = False
    while "__name__" not in frame.f_globals and frame.f_back:
        from_eval, frame = from_eval or frame.f_code.co_filename == "<string>", frame.f_back
    module = frame.f_globals.get("__name__", "")
    return "" if from_eval and module != "torch._dynamo.guards" else module
