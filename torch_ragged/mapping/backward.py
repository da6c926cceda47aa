"""The parts of the backward pass that run a per_item function's own code."""

import functools
import weakref
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .._extension import _C
from .._private import as_plain_tensors, takes_ragged_gradient, without_modes
from ..tensor.aliasing import shared_by_items
from ..tensor.batch import Batch, is_any_ragged
from ..tensor.gradients import running_for
from ..tensor.type import RaggedTensor
from .looping import split_into_items


def serve_backward(x: RaggedTensor, run: Any) -> None:
    """A mode does not see ``Function.apply``. Its output ``x`` tells us of it, and its backward then runs inside."""
    if _C.is_following(x) or run.items is None:
        return
    with as_plain_tensors():
        node = x.grad_fn
    if isinstance(node, BackwardCFunction) and "apply" not in vars(node):
        node.apply = functools.partial(_backward, run, weakref.ref(node))  # type: ignore[method-assign]


def _backward(run: Any, reference: Any, *grads: Any) -> tuple[Any, ...]:
    node, items, passes = reference(), run.items, run.backward_passes
    is_graph = items.run is run  # its nodes enter the mode themselves
    results = type(node).apply(node, *grads) if is_graph else run.later(type(node).apply, node, *grads)
    results = list(results) if isinstance(results, tuple) else [results]
    # A backward pass within, as in checkpointing, has already summed over the items.
    copies = items.count if run.backward_passes == passes else 1
    edges = iter([edge for edge in node.next_functions if edge[0] is not None])
    with running_for(items), without_modes():
        for place, is_needed in enumerate(node.needs_input_grad[: len(results)]):
            is_own, grad = is_needed and takes_ragged_gradient(*next(edges)), results[place]
            if not is_needed or not isinstance(grad, Tensor):
                results[place] = None if is_any_ragged(grad) else grad
            elif not is_own:  # the items share this input
                results[place] = Batch.of(grad).rows.sum(0) if is_any_ragged(grad) else grad * copies
            elif not is_any_ragged(grad):
                results[place] = shared_by_items(grad, items)
    return tuple(results)


class GuardedNode:
    """A ``grad_fn`` inside per_item. Its hooks would see the rows of all items, so for those each item runs alone."""

    def __init__(self, node: Any, items: Any) -> None:
        self._node, self._items = node, items

    def __getattr__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook"):
            split_into_items(self._items, "a hook on a grad_fn")
        return getattr(self._node, name)
