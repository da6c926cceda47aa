"""Under the compiler, makes each call on the items one node of the graph."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._private import HigherOrderOperator, without_modes
from ..tensor import tracing
from ..tensor.arguments import Args, Kwargs
from ..tensor.gradients import running_for
from ..tensor.registry import RULES, Function
from ..tensor.tracing import TracedLength, TracedShape
from ..tensor.type import RaggedTensor, Wrapper
from . import drawing
from .sharing import BUFFERS

_SEEN_WITHOUT_ITEMS = drawing.MAY_DRAW | BUFFERS


class Traced(TorchFunctionMode):
    def __init__(self, anchor: Tensor) -> None:
        super().__init__()
        self.anchor = anchor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_in_graph(self.anchor, func, args, kwargs or {})


def _has_items(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if not isinstance(value, list | tuple):
        return isinstance(value, Wrapper | TracedLength | TracedShape)
    for part in value:  # noqa: SIM110  (the front end of torch 2.11 traces a loop faster)
        if _has_items(part):
            return True
    return False


def call_in_graph(anchor: Tensor, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """``anchor`` is a tensor without dims for each item."""
    if isinstance(func, HigherOrderOperator):
        return tracing.checkpointed(func, args, kwargs, lambda: Traced(anchor))
    if _has_items((args, list(kwargs.values()))) or func in _SEEN_WITHOUT_ITEMS:
        return tracing.call(func, args, kwargs, _in_mode, anchor)
    return func(*args, **kwargs)


def _in_mode(anchor: RaggedTensor, name: str, *args: Any, **kwargs: Any) -> Any:
    """What a node does."""
    items = anchor._structure.items
    with without_modes():
        run = items.run or RULES["run in a graph"](items)
    with running_for(items):
        return run.__torch_function__(tracing.registered(name), (), args, kwargs)
