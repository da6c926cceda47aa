"""One run of a per_item function on a group of items. It sees every call of torch that the function makes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .._extension import _C
from .._private import (
    DataDependentOutputException,
    as_plain_tensors,
    has_memory,
    is_compiling,
    memory_id,
    run_eagerly,
    saved_tensor_hooks,
    transform_depth,
    with_dropped_weight,
    with_rules,
)
from ..tensor.aliasing import WriteToShared, first_origin
from ..tensor.arguments import Args, Kwargs, leaves, mapped, written_by
from ..tensor.batch import is_any_ragged, plain, wrap
from ..tensor.dispatch import apply_rule, asking_module
from ..tensor.errors import Disagreement, Refused, Unsupported, name_of, running, unsupported, user_line
from ..tensor.number import STALE, Items, Number
from ..tensor.registry import RULES, Function, getters, step
from ..tensor.rules import questions
from ..tensor.rules.dense_views import with_lengths
from ..tensor.rules.norms import BATCH_NORMS, spans_the_batch
from ..tensor.structure import Structure
from ..tensor.type import DenseView, NestedRaggedTensor, RaggedTensor
from . import drawing
from .backward import GuardedNode, saving_rows, serve_backward
from .looping import Loop, on_equal_items, split_into_items
from .shares import LOSSES, has_share
from .sharing import SharedTensors
from .state import CALL_ERRORS, CallState, Settings

_ABOUT_THE_SHAPE = {questions.size, questions.ask_wrapper, questions.numel, questions.layout, questions.length}
_GIVE_ONE_VALUE = {questions.only_value, questions.contains}
_BACKWARD = {Tensor.backward, torch.autograd.backward}
(_GRAD_FN,) = getters("grad_fn")
_SPECIAL = {*BATCH_NORMS, *_BACKWARD, *LOSSES, Tensor.register_hook}


class Run(TorchFunctionMode):
    """Without ``items``, the function has one item as plain tensors, and the mode only watches what it changes."""

    def __init__(self, call: CallState, items: Items | None, is_whole_batch: bool = True) -> None:
        super().__init__()
        self.call, self.items, self.is_whole_batch = call, items, is_whole_batch
        self.has_ended = False
        self.shared = SharedTensors(call, items)
        self.draws = drawing.Draws()
        self.arguments: set[int] = set()  # their memory
        self.backward_passes = 0  # that parts of the function have started
        self.outer_hooks, self.outer_transforms = saved_tensor_hooks(), transform_depth()
        if self.outer_hooks is not None and not is_compiling():
            self.outer_hooks = saving_rows(*self.outer_hooks)
        self.anchor = None  # stands for the items in a graph
        if items is not None:
            self.anchor = wrap(torch.empty(items.count, device=items.device), Structure(items, batch_dim=None))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer = running.items, running.interruption
        running.items, running.interruption = self.items, None
        try:
            with with_rules(), self:
                yield
            if running.interruption is not None:  # the function has caught it, and gone on as if nothing had happened
                raise running.interruption
        finally:
            running.items, running.interruption = outer

    @contextlib.contextmanager
    def first_entered(self) -> Iterator[None]:
        hooks = contextlib.nullcontext() if self.outer_hooks is None else saved_tensors_hooks(*self.outer_hooks)
        with hooks, self.entered():
            yield

    @run_eagerly
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            from .nodes import call_in_graph

            if func in BATCH_NORMS and spans_the_batch(func, args, kwargs):
                self.take_once("batch norm in training", "a compiled function")
            return func(*args, **kwargs) if self.anchor is None else call_in_graph(self.anchor, func, args, kwargs)
        if args and isinstance(args[0], RaggedTensor) and args[0]._structure.hidden:
            rule = RULES.get(func)
            if rule in _ABOUT_THE_SHAPE or (rule is None and func.__name__ == "__get__"):
                with as_plain_tensors():
                    return apply_rule(func, args, kwargs)
        if func == _GRAD_FN and asking_module().startswith("torch."):
            return args[0].__torch_function__(func, types, args) if is_any_ragged(args[0]) else func(*args)
        if saved_tensor_hooks() is None:
            return self._call(func, types, args, kwargs)
        with self.serving_checkpoints():
            return self._call(func, types, args, kwargs)

    def serving_checkpoints(self) -> contextlib.AbstractContextManager[Any]:
        """Checkpointing runs a part of the function again when it unpacks a tensor."""
        hooks = saved_tensor_hooks()
        if hooks is None or hooks == self.outer_hooks or not torch.is_grad_enabled():
            return contextlib.nullcontext()
        return saved_tensors_hooks(hooks[0], functools.partial(self.later, hooks[1]))

    def _call(self, func: Function, types: Any, args: Args, kwargs: Kwargs) -> Any:
        if func in _SPECIAL:
            args, kwargs = self._before_special(func, args, kwargs)
            if self.call.settings.shares is not None and func in LOSSES and has_share(func, args, kwargs):
                with with_rules(), self:
                    return self.call.settings.shares.share(self, func, args, kwargs)
        if (
            kwargs
            and self.items is not None
            and not self.has_ended
            and drawing.is_newly_seeded(kwargs.get("generator"))
        ):
            split_into_items(self.items, "a generator that has just been seeded")
        if not (kind := self.has_items((args, kwargs) if kwargs else args)):
            result = self._on_shared(func, types, args, kwargs)
        elif kind is NestedRaggedTensor:
            with as_plain_tensors():
                for target in written_by(func, args, kwargs):
                    self._before_write(func, target)
                return RULES["nested"](func, args, kwargs)
        else:
            if DenseView in types:
                args, kwargs = mapped(plain, (args, kwargs))
            with as_plain_tensors():
                result = self.on_items(func, args, kwargs)
        if func in drawing.REPLAYED and isinstance(result, Tensor):
            self.draws.note(result, self)
        return result

    def _before_special(self, func: Function, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if func in BATCH_NORMS and spans_the_batch(func, args, kwargs):
            statistics = (*args[1:5], kwargs.get("running_mean"), kwargs.get("running_var"))
            self.take_once("batch norm in training", user_line(), *[x for x in statistics if type(x) is Tensor])
        elif func is torch.nn.functional.l1_loss:
            return args, with_dropped_weight(kwargs)
        elif func in _BACKWARD:
            self.backward_passes += 1
            if self.items is not None and not self.has_ended:  # a tensor that the items share would get the sum
                split_into_items(self.items, "a backward pass")
        elif func is Tensor.register_hook and self.items is not None:
            is_shared = not is_any_ragged(args[0]) and (self.shared.was_made(args[0]) or not args[0].is_leaf)
            if is_shared and not self.has_ended:
                raise WriteToShared(args[0])  # so that the hook sees each item's own gradient
            if is_any_ragged(args[0]):
                return (args[0], functools.partial(self.later, *args[1:], *kwargs.values())), {}
        return args, kwargs

    def has_items(self, arguments: Any) -> type | None:
        """The class whose rules serve them, if any differs by item.

        Also prepares the backward pass of those that a custom Function has made.
        """
        found: type | None = None
        for leaf in leaves(arguments):
            if (kind := type(leaf)) is RaggedTensor or kind is NestedRaggedTensor:
                if leaf._structure.hidden:
                    found = found if found is NestedRaggedTensor else kind
                    if not _C.is_following(leaf):
                        serve_backward(leaf, self)
            elif isinstance(leaf, Number) and leaf.items.hidden:
                if leaf.items.are_stale:
                    raise Refused(STALE)
                found = found or RaggedTensor
        return found

    def on_items(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """A call in which something differs by item."""
        if transform_depth() != self.outer_transforms and self.items is not None:
            split_into_items(self.items, "a transform of torch.func")
        for target in written_by(func, args, kwargs):
            self._before_write(func, target)
        interruption = running.interruption
        try:
            if func not in RULES:
                raise unsupported(func)
            result = apply_rule(func, args, kwargs)
            return GuardedNode(result, self.items) if func == _GRAD_FN and result is not None else result
        except (Refused, torch.OutOfMemoryError, DataDependentOutputException):
            raise
        except (*CALL_ERRORS, Disagreement) as error:
            is_answer = isinstance(error, Disagreement) and RULES.get(func) in _GIVE_ONE_VALUE
            spans = func in _BACKWARD or (func in BATCH_NORMS and spans_the_batch(func, args, kwargs))
            if is_answer or spans or self.items is None:
                raise
            running.interruption = interruption
            reason = "" if isinstance(error, Unsupported | Disagreement) else f" {error}"
        return self._without_rule(func, args, kwargs, self.items, reason)

    def _before_write(self, func: Function, target: Tensor) -> None:
        if not is_any_ragged(target):
            raise unsupported(func, "into a tensor that the items share") if is_compiling() else WriteToShared(target)
        rows = first_origin(target)._rows
        if self.arguments and has_memory(rows) and memory_id(rows) in self.arguments:
            if name_of(func) == "data":
                raise Refused("per_item cannot replace the data of an argument. Use copy_.")
            self.take_once("a change to an argument", user_line(), rows)

    def _without_rule(self, func: Function, args: Args, kwargs: Kwargs, items: Items, reason: str) -> Any:
        args, kwargs = mapped(lambda x: x.one() if isinstance(x, Number) and not x.items.hidden else x, (args, kwargs))
        if (result := on_equal_items(func, args, kwargs, items)) is not NotImplemented:
            return result
        if is_compiling():
            raise Refused(f"per_item cannot compile {name_of(func)} at {running.line}, since it would loop.{reason}")
        if items.count == 0:
            raise Refused(f"per_item: the batch is empty, and {name_of(func)} at {user_line()} needs an item.{reason}")
        return Loop(func, args, kwargs, items).run(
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
        if written and items is not None:
            items.writes += 1
        if outside := [x for x in written if not self.shared.was_made(x) and not is_compiling()]:
            self.take_once("a change to a tensor from outside the function", user_line(), *outside)
        elif items is not None and func in drawing.MAY_DRAW and drawing.draws_for_each_item(func, args, kwargs):
            if written:
                raise WriteToShared(written[0])
            with as_plain_tensors():
                result = drawing.draw_from_sizes(func, args, kwargs, items)
                return (
                    self.on_items(func, *drawing.with_own_input(args, kwargs, items))
                    if result is NotImplemented
                    else result
                )
        return self.shared.noted(func, given, func(*args, **kwargs))

    def take_once(self, step: str, line: str, *changed: Tensor) -> None:
        """For a step that would have another effect if each group of items took it."""
        if self.has_ended:
            return
        if not self.is_whole_batch:
            raise Refused(f"per_item has split the batch, so {step}, at {line}, cannot be for all items together.")
        self.call.step_for_all = self.call.step_for_all or f"{step}, at {line}"
        for tensor in changed if not is_compiling() else ():
            self.call.keep_for_undo(tensor)

    def later(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs a part of the function that autograd calls, during or after the run."""
        try:
            with self.entered():
                return function(*args)
        except (Disagreement, WriteToShared) as cause:
            if not self.has_ended:
                raise
            raise Refused(f"per_item cannot split the batch in the backward pass, as {cause} would need.") from None


@step("run in a graph")
def run_in_a_graph(items: Items) -> Run:
    """For a node whose items have no run: a graph cannot loop."""
    return Run(CallState(Settings(loop=False), items.count), items)
