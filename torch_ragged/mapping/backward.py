"""The parts of the backward pass that run a per_item function's own code."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .._extension import _C
from .._private import innermost_mode, takes_ragged_gradient, without_innermost_mode, without_modes
from ..tensor.aliasing import shared_by_items
from ..tensor.batch import Batch, is_any_ragged
from ..tensor.errors import running
from ..tensor.gradients import running_for
from ..tensor.parts import new_wrapper
from ..tensor.type import RaggedTensor
from .looping import split_into_items


def serve_backward(x: RaggedTensor, run: Any) -> None:
    """A mode does not see ``Function.apply``. Its output ``x`` tells us of it, and its backward then runs inside."""
    if _C.is_following(x) or run.items is None:
        return
    with without_modes():  # the mode of an outer per_item would claim the node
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


@contextlib.contextmanager
def _outside_per_item() -> Iterator[None]:
    items, running.items = running.items, None
    try:
        with contextlib.ExitStack() as popped:
            while hasattr(innermost_mode(), "anchor"):  # a Run, which imports this file
                popped.enter_context(without_innermost_mode())
            yield
    finally:
        running.items = items


def saving_rows(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> tuple[Any, Any]:
    """Hooks that show these the rows alone. A checkpoint around per_item would give back a tensor of another run."""

    def pack_rows(x: Any) -> tuple[Any, Any]:
        with without_modes():
            is_own = is_any_ragged(x) and x._structure.hidden
            return pack(x._rows if is_own else x), (type(x), x._structure) if is_own else None

    def unpack_rows(saved: tuple[Any, Any]) -> Tensor:
        with _outside_per_item():  # where the checkpoint's function ran the first time
            rows, form = unpack(saved[0]), saved[1]
        with without_modes():
            return rows if form is None else new_wrapper(form[0], rows.detach(), form[1], follows=False)

    return pack_rows, unpack_rows


class GuardedNode:
    """A ``grad_fn`` inside per_item. Its hooks would see the rows of all items, so for those each item runs alone."""

    def __init__(self, node: Any, items: Any) -> None:
        self._node, self._items = node, items

    def __getattr__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook"):
            split_into_items(self._items, "a hook on a grad_fn")
        return getattr(self._node, name)
