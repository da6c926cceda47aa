"""per_item under the compiler. Its front end traces the function, and each call on the items is one node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._private import tree_flatten, tree_unflatten, without_modes
from ..tensor import tracing
from ..tensor.arguments import Args, Kwargs
from ..tensor.batch import wrap
from ..tensor.gradients import running_for
from ..tensor.number import Items
from ..tensor.registry import Function
from ..tensor.structure import Structure
from ..tensor.tracing import TracedLength, TracedShape
from ..tensor.type import RaggedTensor, Wrapper
from . import boundary, drawing
from .mode import BUFFERS, Run
from .state import CallState, Settings

_SEEN_WITHOUT_ITEMS = drawing.MAY_DRAW | BUFFERS


class _Traced(TorchFunctionMode):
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
    if _has_items((args, list(kwargs.values()))) or func in _SEEN_WITHOUT_ITEMS:
        return tracing.call(func, args, kwargs, _in_mode, anchor)
    return func(*args, **kwargs)


def _in_mode(anchor: RaggedTensor, name: str, *args: Any, **kwargs: Any) -> Any:
    """What a node does."""
    with without_modes():
        run = Run(CallState(Settings(loop=False)), anchor._structure.items)
    with running_for(anchor._structure.items):
        return run.__torch_function__(tracing.registered(name), (), args, kwargs)


def _enter(tensors: list[Tensor]) -> list[Tensor]:
    """The anchor, and the tensors with their batch dim hidden."""
    with without_modes():
        batches, count = boundary.as_batches(tensors)
        inward = boundary.Translator(Items(count, batches[0].rows.device, hidden=True))
        anchor = wrap(torch.empty(count, device=inward.items.device), Structure(inward.items, batch_dim=None))
        return [anchor, *[boundary.hidden(boundary.as_item_of_one(batch), inward) for batch in batches]]


def _leave(anchor: RaggedTensor, results: list[Any]) -> list[Tensor]:
    items = anchor._structure.items
    with without_modes(), running_for(items):
        outward = boundary.Translator(Items(items.count, items.device))
        batches = [boundary.revealed(boundary.as_result(x, outward)) for x in results]
        return [wrap(batch.rows, batch.structure) for batch in batches]


def call_traced(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    leaves, tree = tree_flatten((args, kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.dim() > 0]
    anchor, *hidden = tracing.call(_enter, ([leaves[i] for i in places],), {})
    for place, x in zip(places, hidden, strict=True):
        leaves[place] = x
    args, kwargs = tree_unflatten(leaves, tree)
    with _Traced(anchor):
        result = function(*args, **kwargs)
    leaves, tree = tree_flatten(result)
    places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor | TracedLength)]
    for place, x in zip(places, tracing.call(_leave, (anchor, [leaves[i] for i in places]), {}), strict=True):
        leaves[place] = x
    return tree_unflatten(leaves, tree)
