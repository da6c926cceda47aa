"""One run of a per_item function on a group of items. It sees every call of torch that the function makes."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._extension import _C
from .._private import (
    as_plain_tensors,
    has_memory,
    is_compiling,
    memory_id,
    run_eagerly,
    saved_tensor_hooks,
    takes_ragged_gradient,
    with_rules,
    without_modes,
)
from ..tensor.aliasing import Source, WriteToShared, shared_by_items
from ..tensor.arguments import Args, Kwargs, leaves, mapped, written_by
from ..tensor.batch import Batch, is_ragged, plain, wrap
from ..tensor.dispatch import apply_rule
from ..tensor.errors import Disagreement, Refused, name_of, unsupported, user_line
from ..tensor.gradients import running_for
from ..tensor.number import STALE, Items, Number, running
from ..tensor.registry import RULES, Function, functions_named
from ..tensor.rules import questions
from ..tensor.rules.dense_views import with_lengths
from ..tensor.rules.norms import BATCH_NORMS, spans_the_batch
from ..tensor.structure import Structure
from ..tensor.type import DenseView, RaggedTensor
from . import drawing
from .looping import Loop, on_equal_items
from .state import CallState

# What a rule or torch raises for a call that it does not take. Other exceptions steer, as checkpointing's do.
CALL_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, AssertionError, AttributeError, ArithmeticError)
_QUESTIONS = {
    questions.size,
    questions.ask_wrapper,
    questions.numel,
    questions.layout,
    questions.length,
    questions.only_value,
    questions.contains,
}
_BACKWARD = {Tensor.backward, torch.autograd.backward}
# A graph cannot start again, so there these give each item a tensor of its own at once.
BUFFERS = set(functions_named("zeros empty full new_zeros new_empty new_full"))


class Run(TorchFunctionMode):
    """Without ``items``, the function has one item as plain tensors, and the mode only watches what it changes."""

    def __init__(self, call: CallState, items: Items | None, is_whole_batch: bool = True) -> None:
        super().__init__()
        self.call, self.items, self.is_whole_batch = call, items, is_whole_batch
        self.has_ended = False
        self.made_at: dict[int, str] = {}  # for the memory of each shared tensor that the function made, the line
        self.arguments: set[int] = set()  # their memory
        self.draws: list[Any] = []
        self.draws_to_repeat: list[Any] = []
        self.outer_hooks = saved_tensor_hooks()
        # Stands for the items in the graph of a compiled function that this one calls.
        self.anchor = (
            None
            if items is None
            else wrap(torch.empty(items.count, device=items.device), Structure(items, batch_dim=None))
        )

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer, running.items = running.items, self.items
        try:
            with with_rules(), self:
                yield
        finally:
            running.items = outer

    @run_eagerly
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            from .compiling import call_in_graph

            if func in BATCH_NORMS and spans_the_batch(func, args, kwargs):
                self._take_once("batch norm in training", "a compiled function")
            return func(*args, **kwargs) if self.anchor is None else call_in_graph(self.anchor, func, args, kwargs)
        if (
            args
            and type(args[0]) is RaggedTensor
            and (RULES.get(func) in _QUESTIONS or (func not in RULES and func.__name__ == "__get__"))
        ):
            with as_plain_tensors():
                if args[0]._structure.hidden and RULES.get(func) not in (questions.only_value, questions.contains):
                    return apply_rule(func, args, kwargs)
        hooks = saved_tensor_hooks()
        if hooks is None or hooks == self.outer_hooks or not torch.is_grad_enabled():
            return self._call(func, types, args, kwargs)
        # Checkpointing runs a part of the function again when it unpacks a tensor.
        with saved_tensors_hooks(hooks[0], functools.partial(self._later, hooks[1])):
            return self._call(func, types, args, kwargs)

    def _call(self, func: Function, types: Any, args: Args, kwargs: Kwargs) -> Any:
        if func in BATCH_NORMS and spans_the_batch(func, args, kwargs):
            statistics = [
                x for x in (*args[1:5], kwargs.get("running_mean"), kwargs.get("running_var")) if type(x) is Tensor
            ]
            self._take_once("batch norm in training", user_line(), *statistics)
        elif func in _BACKWARD:
            self._take_once("a backward pass", user_line())
        if not self._has_items((args, kwargs) if kwargs else args):
            result = self._on_shared(func, types, args, kwargs)
        else:
            if DenseView in types:
                args, kwargs = mapped(plain, (args, kwargs))
            with as_plain_tensors():
                result = self._on_items(func, args, kwargs)
        return self._drawn(result) if func in drawing.REPLAYED and isinstance(result, Tensor) else result

    def _has_items(self, arguments: Any) -> bool:
        found = False
        for leaf in leaves(arguments):
            if type(leaf) is RaggedTensor:
                if leaf._structure.hidden:
                    found = True
                    self.notice(leaf)
            elif isinstance(leaf, Number) and leaf.items.hidden:
                if leaf.items.are_stale:
                    raise Refused(STALE)
                found = True
        return found

    def _on_items(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        for target in written_by(func, args, kwargs):
            if not is_ragged(target):
                raise (
                    WriteToShared(target)
                    if not is_compiling()
                    else unsupported(func, "into a tensor that the items share")
                )
            while type(target._source) is Source:  # type: ignore[attr-defined]
                target = target._source.origin  # type: ignore[attr-defined]
            if self.arguments and memory_id(rows := target._rows) in self.arguments:  # type: ignore[attr-defined]
                self._take_once("a change to an argument", user_line(), rows)
        if func is Tensor.register_hook:
            args = args[0], functools.partial(self._later, *args[1:], *kwargs.values())
            kwargs = {}
        try:
            if func not in RULES:
                raise unsupported(func)
            return apply_rule(func, args, kwargs)
        except (Refused, torch.OutOfMemoryError):
            raise
        except (*CALL_ERRORS, Disagreement) as error:
            is_question = isinstance(error, Disagreement) and RULES.get(func) in _QUESTIONS
            if (
                is_question
                or self.items is None
                or func in _BACKWARD
                or (func in BATCH_NORMS and spans_the_batch(func, args, kwargs))
            ):
                raise
            failure = error
        try:
            return self._without_rule(func, args, kwargs, failure)
        finally:
            del failure  # its traceback holds this frame

    def _without_rule(self, func: Function, args: Args, kwargs: Kwargs, failure: BaseException) -> Any:
        assert self.items is not None
        args, kwargs = mapped(lambda x: x.one() if isinstance(x, Number) and not x.items.hidden else x, (args, kwargs))
        if (result := on_equal_items(func, args, kwargs, self.items)) is not NotImplemented:
            return result
        if is_compiling():
            raise Refused(f"per_item cannot compile {name_of(func)} at {running.line}, since it would loop: {failure}")
        if self.items.count == 0:
            raise Refused(
                f"per_item: the batch is empty, and {name_of(func)} at {user_line()} needs an item: {failure}"
            )
        reason = "" if type(failure).__name__ in ("Unsupported", "Disagreement") else str(failure)
        return Loop(func, args, kwargs, self.items).run(
            lambda: self.call.settings.allow_loop(f"{name_of(func)} runs item by item", user_line(), reason)
        )

    def _on_shared(self, func: Function, types: Any, args: Args, kwargs: Kwargs) -> Any:
        """A call on tensors that all items share."""
        given = list(leaves((args, kwargs) if kwargs else args))
        if any(isinstance(x, Number) for x in given):  # of another batch, which the function closes over
            outer, running.items = running.items, None
            try:
                return with_lengths(func, types, args, kwargs)
            finally:
                running.items = outer
        items, written = self.items, [x for x in written_by(func, args, kwargs) if has_memory(x)]
        outside = [x for x in written if memory_id(x) not in self.made_at and not is_compiling()]
        if outside:
            self._take_once("a change to a tensor from outside the function", user_line(), *outside)
        elif items is not None and func in drawing.MAY_DRAW and drawing.draws_for_each_item(func, args, kwargs):
            with as_plain_tensors():
                if written:
                    raise WriteToShared(written[0])
                result = drawing.draw_from_sizes(func, args, kwargs, items)
                return (
                    self._on_items(func, *drawing.with_own_input(args, kwargs, items))
                    if result is NotImplemented
                    else result
                )
        result = func(*args, **kwargs)
        if (
            not isinstance(result, Tensor | tuple | list)
            or isinstance(result, torch.Size)
            or func.__name__ in ("__get__", "tolist")
        ):
            return result
        if is_compiling():
            return self._own_copy(result) if func in BUFFERS else result
        known_memory = [
            memory_id(x) for x in given if type(x) in (Tensor, torch.nn.Parameter, DenseView) and has_memory(x)
        ]
        new = [x for x in leaves(result) if type(x) is Tensor and has_memory(x) and memory_id(x) not in known_memory]
        if not new:
            return result
        line = user_line()
        if line in self.call.lines_of_buffers and items is not None:
            return mapped(lambda x: self._own_copy(x) if any(x is y for y in new) else x, result)
        self.made_at.update(dict.fromkeys(map(memory_id, new), line))
        return result

    def _own_copy(self, tensor: Tensor) -> Tensor:
        assert self.items is not None
        rows = tensor.expand(self.items.count, *tensor.shape).clone(memory_format=torch.contiguous_format)
        return wrap(
            rows.detach().requires_grad_() if tensor.requires_grad and tensor.is_leaf else rows,
            Structure(self.items, batch_dim=None),
        )

    def _take_once(self, step: str, line: str, *changed: Tensor) -> None:
        """For a step that would have another effect if each group of items took it."""
        if self.has_ended:
            return
        if not self.is_whole_batch:
            raise Refused(f"per_item has split the batch, so {step}, at {line}, cannot be for all items together.")
        self.call.step_for_all = self.call.step_for_all or f"{step}, at {line}"
        for tensor in changed if not is_compiling() else ():
            self.call.keep_for_undo(tensor)

    def _drawn(self, result: Tensor) -> Tensor:
        if self.has_ended and self.draws_to_repeat:
            raise Refused("per_item has split the batch after a random draw, and cannot repeat it for checkpointing.")
        if self.has_ended or is_compiling() or (is_ragged(result) and not result._structure.hidden):  # type: ignore[attr-defined]
            return result
        if len(self.draws) < len(self.draws_to_repeat):
            if result.requires_grad:
                raise Refused(
                    "per_item has split the batch after a random draw that has a gradient, and cannot repeat it."
                )
            before = self.draws_to_repeat[len(self.draws)]
            with as_plain_tensors():
                self._on_items(Tensor.copy_, (result, before), {}) if is_ragged(result) else result.copy_(before)
        with as_plain_tensors():
            batch = Batch.of(result) if is_ragged(result) else None
            self.draws.append(
                result.detach().clone() if batch is None else batch.with_rows(batch.rows.detach().clone())
            )
        return result

    def _later(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs a part of the function that autograd calls, during or after the run."""
        try:
            with self.entered():
                return function(*args)
        except (Disagreement, WriteToShared) as cause:
            if not self.has_ended:
                raise
            raise Refused(f"per_item cannot split the batch in the backward pass, as {cause} would need.") from None

    def notice(self, x: RaggedTensor) -> None:
        """A mode does not see ``Function.apply``. We learn of it from its output, and have its backward run in here."""
        if _C.is_following(x):
            return
        with as_plain_tensors():
            node = x.grad_fn
        if isinstance(node, BackwardCFunction) and "apply" not in vars(node):
            node.apply = functools.partial(self._backward, weakref.ref(node))  # type: ignore[method-assign]

    def _backward(self, reference: Any, *grads: Any) -> Any:
        node = reference()
        is_graph = self.items is not None and self.items.run is self  # its nodes enter the mode themselves
        results = type(node).apply(node, *grads) if is_graph else self._later(type(node).apply, node, *grads)
        results = list(results) if isinstance(results, tuple) else [results]
        edges = iter([edge for edge in node.next_functions if edge[0] is not None])
        with running_for(self.items or Items(0)), without_modes():
            for place, is_needed in enumerate(node.needs_input_grad[: len(results)]):
                takes_ragged, grad = is_needed and takes_ragged_gradient(*next(edges)), results[place]
                if is_ragged(grad) and not takes_ragged:  # the items share this input
                    results[place] = Batch.of(grad).rows.sum(0) if is_needed else None
                elif takes_ragged and isinstance(grad, Tensor) and not is_ragged(grad) and self.items is not None:
                    results[place] = shared_by_items(grad, self.items)
        return tuple(results)
