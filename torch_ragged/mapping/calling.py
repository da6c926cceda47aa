"""Calls a per_item function: on the whole batch, and again on groups of items where they disagree."""

import collections
import contextlib
import functools
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._private import (
    has_memory,
    innermost_mode,
    memory_id,
    run_eagerly,
    version_of,
    with_rules,
    without_innermost_mode,
    without_modes,
)
from ..tensor.aliasing import WriteToShared, first_origin
from ..tensor.arguments import Args, Kwargs
from ..tensor.batch import Batch, is_any_ragged, is_ragged
from ..tensor.errors import Disagreement, Refused, is_library, running, user_line
from ..tensor.gradients import running_for
from ..tensor.levels import has_levels
from ..tensor.number import Items, Number, Unhashable
from . import boundary
from .backward import serve_backward
from .containers import Contents, overwrite
from .descending import from_level_below, to_level_below
from .looping import ItemFailed
from .mode import Run
from .results import Outcome, joined_result
from .state import CALL_ERRORS, CallState, Settings


class Group(NamedTuple):
    """Some items, by their numbers in the batch, with their arguments and the draws that they have already had."""

    numbers: list[int]
    arguments: list[Any]
    draws: list[Any]

    def part(self, places: list[int], draws: list[Any], stays_ragged: bool) -> "Group":
        index = torch.tensor(places, device="cpu")

        def part_of(x: Any) -> Any:
            if not isinstance(x, Batch | Number):
                return x
            is_plain = len(places) == 1 and not stays_ragged
            return boundary.alone(x, places[0]) if is_plain else boundary.for_group(x, index, stays_ragged)

        return Group([self.numbers[i] for i in places], list(map(part_of, self.arguments)), list(map(part_of, draws)))


@run_eagerly
def call_eagerly(function: Callable[..., Any], settings: Settings, args: Args, kwargs: Kwargs) -> Any:
    with without_modes():
        contents = Contents((args, kwargs))
        given = list({id(x): x for x in contents.leaves if boundary.is_split(x)}.values())
        has_a_batch = any(is_any_ragged(x) and not x._structure.hidden for x in given)
        model = next((x for x in given if has_levels(x) and x._structure.hidden), None)
    if model is not None:
        result, changed = _on_level_below(function, settings, contents, given, model)
    elif running.items is not None and not has_a_batch:
        return _within_an_item(function, contents)
    else:
        result, changed = _Call(function, settings, contents, given).result()
    for place, value in changed.items():
        overwrite([*args, *kwargs.values()][place], value)
    return result


def _on_level_below(
    function: Callable[..., Any], settings: Settings, contents: Contents, given: list[Any], model: Any
) -> Any:
    """Inside another per_item, whose item ``model`` is a batch. That call need not see what this one does."""
    run, lower = innermost_mode(), dict(zip(map(id, given), to_level_below(model, given), strict=True))
    with contextlib.ExitStack() as aside:
        if isinstance(run, Run):
            aside.enter_context(without_innermost_mode())
            aside.enter_context(run.serving_checkpoints())
        arguments = Contents(contents.mapped(lambda x: lower.get(id(x), x)))
        call = _Call(function, settings, arguments, list(filter(boundary.is_split, lower.values())))
        results = Contents(call.result(), any_tensor=True)
    if isinstance(run, Run) and call.step_for_all:
        run.take_once("a per_item call with " + call.step_for_all, user_line())
    return results.rebuilt(iter(from_level_below(model, results.leaves)))


def _within_an_item(function: Callable[..., Any], contents: Contents) -> Any:
    """Inside another per_item, the batch is one item's own dense dim 0. That is mostly of size 1."""
    tensors = [x for x in contents.leaves if isinstance(x, Tensor) and x.dim() > 0]
    counts = {int(x.shape[0]) for x in tensors}
    if len(counts) != 1 or counts == {0}:
        raise ValueError(
            f"per_item inside per_item: the tensors must have one size above 0 on dim 0, but have {counts}."
        )
    (count,) = counts

    def item(i: int, x: Any) -> Any:
        is_whole = not any(x is y for y in tensors) or (count == 1 and type(x.shape[0]) is int)
        return x if is_whole else x[i][None]

    def join(parts: tuple[Any, ...]) -> Any:
        if not isinstance(parts[0], Tensor):
            return parts[0] if all(part == parts[0] for part in parts) else torch.tensor(parts)
        has_batch_dim = parts[0].dim() > 0 and type(parts[0].shape[0]) is int and parts[0].shape[0] == 1
        return (parts[0] if count == 1 else torch.cat(parts)) if has_batch_dim else torch.stack(parts)

    results = []
    for i in range(count):
        args, kwargs = contents.mapped(functools.partial(item, i))
        results.append(Contents(function(*args, **kwargs)))
    return results[0].rebuilt(map(join, zip(*[result.leaves for result in results], strict=True)))


class _Call:
    def __init__(self, function: Callable[..., Any], settings: Settings, contents: Contents, given: list[Any]) -> None:
        with without_modes():
            self.batches, self.count = boundary.as_batches(given)
        self.function, self.contents, self.given = function, contents, given
        self.state = CallState(settings, self.count)
        self.step_for_all: str | None = None
        # An item that is a batch has no form as plain tensors, so even one alone stays hidden.
        self.has_levels = any(map(has_levels, given))

    def result(self) -> tuple[Any, dict[int, Any]]:
        """Also gives the containers among the arguments that the function has changed, by their places."""
        with without_modes():
            arguments = [x if isinstance(x, Number) else boundary.as_item_of_one(x) for x in self.batches]
        try:
            outcomes = self._outcomes(Group(list(range(self.count)), arguments, []))
        finally:
            self.step_for_all = self.state.step_for_all
            self.state.forget()
        with without_modes():
            return joined_result(outcomes, self.batches)

    def _outcomes(self, group: Group, is_alone: bool = False) -> list[Outcome]:
        with without_modes():
            items = None if is_alone and not self.has_levels else Items(len(group.numbers), hidden=True)
            run = Run(self.state, items, len(group.numbers) == self.count)
        try:
            return [self._run(run, group)]
        except WriteToShared as write:
            line = run.shared.line_of(write.tensor)
            if line is not None and line not in self.state.lines_of_buffers:
                self.state.lines_of_buffers.add(line)
                self.state.undo()
                values = None
            else:
                values, what, line = group.numbers, "a write to a tensor that the items share", _line_of(write)
            may_be_an_error = False
        except Disagreement as split:
            values, what, line, may_be_an_error = list(split.values), split.what, split.line, False
        except (Refused, torch.OutOfMemoryError):
            raise
        except (*CALL_ERRORS, ItemFailed) as error:
            line = error.line if isinstance(error, ItemFailed) else _line_of(error)
            may_be_an_error = not (isinstance(error, Unhashable) and error.values is not None)
            if may_be_an_error:
                self._raise_unless_items_may_run_alone(error, line, group, is_alone)
            values = group.numbers if may_be_an_error else error.values  # type: ignore[union-attr]
            what = (
                f"an error that single items do not have ({str(error)[:200]})"
                if may_be_an_error
                else "hashing a length"
            )
        if values is None:
            return self._outcomes(group, is_alone)
        if is_alone and self.has_levels:
            raise Refused(f"per_item cannot serve {what}, at {line}, on a batch with nested levels.")
        return self._after_split(group, run, values, f"the batch splits for {what}", str(line), may_be_an_error)

    def _raise_unless_items_may_run_alone(self, error: BaseException, line: str, group: Group, is_alone: bool) -> None:
        """Alone, they either work, or give torch's own error and tell which item has it."""
        if not (is_alone or self.count == 0 or self.state.step_for_all or not self.state.settings.loop):
            return
        item, cause = (error.item, error.error) if isinstance(error, ItemFailed) else (0 if is_alone else None, error)
        where = f"per_item, at {line}" if item is None else f"per_item, item {group.numbers[item]}, at {line}"
        has_text = bool(cause.args) and isinstance(cause.args[0], str)
        cause.args = (f"{where}: {cause.args[0]}", *cause.args[1:]) if has_text else (*cause.args, where)
        raise cause

    def _after_split(
        self, group: Group, run: Run, values: Any, what: str, line: str, may_be_an_error: bool
    ) -> list[Outcome]:
        state, has_several = self.state, len(group.numbers) > 1
        if state.step_for_all and has_several:
            raise Refused(f"per_item: {what}, at {line}. It cannot split after {state.step_for_all}.")
        state.undo()
        if has_several and not may_be_an_error:
            state.settings.allow_loop(what, line)
        places = collections.defaultdict(list)
        for place, value in enumerate(values):
            places[value].append(place)
        outcomes = []
        for chosen in places.values():
            with without_modes(), running_for(run.items or Items(0)):
                part = group.part(chosen, run.draws.made, self.has_levels)
            outcomes += self._outcomes(part, is_alone=len(chosen) == 1)
        if has_several and may_be_an_error:
            state.settings.allow_loop(what, line)
        return outcomes

    def _run(self, run: Run, group: Group) -> Outcome:
        with without_modes():
            inward = boundary.Translator(run.items or Items(1))
            arguments, run.draws.to_repeat = (
                [boundary.hidden(x, inward) if isinstance(x, Batch | Number) else x for x in xs]
                for xs in (group.arguments, group.draws)
            )
            tensors = [vars(x).get("_rows", x) for x in arguments if isinstance(x, Tensor)]
            run.arguments = {memory_id(x) for x in tensors if has_memory(x)}
            by_identity = {id(given): own for given, own in zip(self.given, arguments, strict=True)}
            for given in self.given if run.items is not None and run.is_whole_batch else ():
                if (source := boundary.source_of(given)) is not None:
                    by_identity[id(given)]._source = source
                if is_ragged(given) and given._structure.batch_dim == 0:
                    by_identity[id(given)]._levels = given._levels
            args, kwargs = self.contents.mapped(lambda x: by_identity.get(id(x), x))
            containers = {i: Contents(x) for i, x in enumerate([*args, *kwargs.values()]) if not isinstance(x, Tensor)}
        try:
            with run.first_entered():
                result = self.function(*args, **kwargs)
        finally:
            run.has_ended = True
        with without_modes(), running_for(inward.items):
            if run.items is None and run.is_whole_batch and self.state.step_for_all:
                self._copy_back(arguments)
            changed = {i: before.value for i, before in containers.items() if before.has_changed()}
            return self._outcome(run, group, inward, Contents((result, changed), any_tensor=True))

    def _outcome(self, run: Run, group: Group, inward: boundary.Translator, contents: Contents) -> Outcome:
        outward = boundary.Translator(Items(len(group.numbers)))
        if run.is_whole_batch and run.items is not None:  # results with an argument's lengths share its structure
            lengths = {
                x.serial: x for batch in self.batches if isinstance(batch, Batch) for x in batch.structure.lengths
            }
            outward.known = {own.serial: lengths[serial] for serial, own in reversed(inward.known.items())}
        own = {place: x for place, x in enumerate(contents.leaves) if is_any_ragged(x) and has_memory(x._rows)}
        for x in own.values():
            serve_backward(x, run)
        held = run.arguments | {memory_id(x._rows) for x in own.values() if x._source is None}
        slices = {i for i, x in own.items() if x._source is not None and memory_id(first_origin(x)._rows) in held}
        run.draws.made = []
        return Outcome(group.numbers, contents, [boundary.as_result(x, outward) for x in contents.leaves], slices)

    def _copy_back(self, arguments: list[Any]) -> None:
        """The only item ran on copies of the arguments, and may have changed them."""
        for own, given in zip(arguments, self.given, strict=True):
            if isinstance(own, Tensor) and version_of(own) != 0:
                with with_rules():
                    given[0] = own[0]


def _line_of(error: BaseException) -> str:
    """The innermost line of its traceback that is neither torch's nor ours."""
    lines = [(frame, number) for frame, number in traceback.walk_tb(error.__traceback__) if not is_library(frame)]
    return f"{lines[-1][0].f_code.co_filename}:{lines[-1][1]}" if lines else user_line()
