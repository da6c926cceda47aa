"""Calls a per_item function: on the whole batch, and again on groups of items where they disagree."""

import collections
import functools
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._private import has_memory, memory_id, run_eagerly, with_rules, without_modes
from ..tensor.aliasing import ReadOnly, Source, WriteToShared, dense_view
from ..tensor.arguments import Args, Kwargs
from ..tensor.batch import Batch, is_ragged, wrap
from ..tensor.errors import Disagreement, Refused, user_line
from ..tensor.gradients import running_for
from ..tensor.items import joined, picked
from ..tensor.number import Items, Number, Unhashable, running
from . import boundary
from .containers import Contents
from .mode import CALL_ERRORS, Run
from .state import CallState, Settings


class Group(NamedTuple):
    """Some items, by their numbers in the batch, with their arguments and the draws that they have already had."""

    numbers: list[int]
    arguments: list[Any]
    draws: list[Any]


class Outcome(NamedTuple):
    """What the function returned for a group. Each tensor among the ``leaves`` is a Batch without a batch dim."""

    numbers: list[int]
    contents: Contents
    leaves: list[Any]


@run_eagerly
def call_eagerly(function: Callable[..., Any], settings: Settings, args: Args, kwargs: Kwargs) -> Any:
    with without_modes():
        contents = Contents((args, kwargs))
        given = [x for x in contents.leaves if boundary.is_split(x)]
        is_nested = running.items is not None and not any(is_ragged(x) and not x._structure.hidden for x in given)
    if is_nested:
        return _within_an_item(function, contents)
    return _Call(function, settings, contents, given).result()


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

    results = []
    for i in range(count):
        args, kwargs = contents.mapped(functools.partial(item, i))
        results.append(Contents(function(*args, **kwargs)))

    def join(parts: tuple[Any, ...]) -> Any:
        if not isinstance(parts[0], Tensor):
            return parts[0] if all(part == parts[0] for part in parts) else torch.tensor(parts)
        has_batch_dim = parts[0].dim() > 0 and type(parts[0].shape[0]) is int and parts[0].shape[0] == 1
        return (parts[0] if count == 1 else torch.cat(parts)) if has_batch_dim else torch.stack(parts)

    return results[0].rebuilt(map(join, zip(*[result.leaves for result in results], strict=True)))


class _Call:
    def __init__(self, function: Callable[..., Any], settings: Settings, contents: Contents, given: list[Any]) -> None:
        self.function, self.state, self.contents, self.given = function, CallState(settings), contents, given
        with without_modes():
            self.batches, self.count = boundary.as_batches(given)

    def result(self) -> Any:
        with without_modes():
            arguments = [x if isinstance(x, Number) else boundary.as_item_of_one(x) for x in self.batches]
        try:
            outcomes = self._outcomes(Group(list(range(self.count)), arguments, []))
        finally:
            self.state.forget()
        with without_modes():
            leaves = outcomes[0].leaves if len(outcomes) == 1 else self._joined(outcomes)
            return outcomes[0].contents.rebuilt(iter(self._revealed(leaves)))

    def _outcomes(self, group: Group, is_alone: bool = False) -> list[Outcome]:
        is_whole = len(group.numbers) == self.count
        while True:
            with without_modes():
                run = Run(self.state, None if is_alone else Items(len(group.numbers), hidden=True), is_whole)
            try:
                return [self._run(run, group)]
            except WriteToShared as write:
                line = run.made_at.get(memory_id(write.tensor)) if has_memory(write.tensor) else None
                if line is None or line in self.state.lines_of_buffers:
                    split = Disagreement(group.numbers, "a write to a tensor that the items share")
                    split.line = _line_of(write)
                    break
                self.state.lines_of_buffers.add(line)
                self.state.undo()
            except Disagreement as disagreement:
                split = disagreement.with_traceback(None)
                break
            except (Refused, torch.OutOfMemoryError):
                raise
            except CALL_ERRORS as error:
                split = self._split_for(error, group, is_alone)
                break
        return self._after_split(split, group, run)

    def _split_for(self, error: Exception, group: Group, is_alone: bool) -> Disagreement:
        """Each item runs alone. Either that works, or it gives torch's own error and tells the item."""
        line = _line_of(error)
        if isinstance(error, Unhashable) and error.split is not None:
            return error.split
        if is_alone or self.count == 0 or self.state.step_for_all or not self.state.settings.loop:
            item = 0 if is_alone else getattr(error, "item_of_batch", None)
            where = f"at {line}" if item is None else f"item {group.numbers[item]}, at {line}"
            if error.args and isinstance(error.args[0], str):
                error.args = (f"per_item, {where}: {error.args[0]}", *error.args[1:])
            else:
                error.args = (*error.args, f"per_item, {where}")
            raise error
        split = Disagreement(group.numbers, f"a {type(error).__name__} for the batch ({str(error)[:200]})")
        split.line, split.may_be_an_error = line, True
        return split

    def _after_split(self, split: Disagreement, group: Group, run: Run) -> list[Outcome]:
        state, what = self.state, f"the batch splits for {split.what}"
        if state.step_for_all and len(group.numbers) > 1:
            raise Refused(f"per_item: {what}, at {split.line}. It cannot split after {state.step_for_all}.")
        state.undo()
        if len(group.numbers) > 1 and not split.may_be_an_error:
            state.settings.allow_loop(what, split.line)
        places = collections.defaultdict(list)
        for place, value in enumerate(split.values):
            places[value].append(place)
        outcomes = []
        for chosen in places.values():
            with without_modes(), running_for(run.items or Items(0)):
                index = torch.tensor(chosen, device="cpu")

                def part_of(x: Any, chosen: list[int] = chosen, index: Tensor = index) -> Any:
                    if not isinstance(x, Batch | Number):
                        return x
                    return boundary.alone(x, chosen[0]) if len(chosen) == 1 else boundary.for_group(x, index)

                part = Group(
                    [group.numbers[i] for i in chosen], *[list(map(part_of, xs)) for xs in (group.arguments, run.draws)]
                )
            outcomes += self._outcomes(part, is_alone=len(chosen) == 1)
        if len(group.numbers) > 1 and split.may_be_an_error:
            state.settings.allow_loop(what, split.line)
        return outcomes

    def _run(self, run: Run, group: Group) -> Outcome:
        is_whole, count = run.is_whole_batch, len(group.numbers)
        with without_modes():
            inward = boundary.Translator(run.items or Items(1))
            arguments, run.draws_to_repeat = (
                [boundary.hidden(x, inward) if isinstance(x, Batch | Number) else x for x in xs]
                for xs in (group.arguments, group.draws)
            )
            tensors = [x._rows if is_ragged(x) else x for x in arguments if isinstance(x, Tensor)]
            run.arguments = {memory_id(x) for x in tensors if has_memory(x)}
            if run.items is not None and is_whole:
                for own, given in zip(arguments, self.given, strict=True):
                    if getattr(given, "_source", None) is not None:
                        own._source = given._source
            remaining = iter(arguments)
            args, kwargs = self.contents.mapped(lambda x: next(remaining) if boundary.is_split(x) else x)
        try:
            with run.entered():
                result = self.function(*args, **kwargs)
        finally:
            run.has_ended = True
        with without_modes(), running_for(inward.items):
            if run.items is None and is_whole and self.state.step_for_all:
                self._copy_back(arguments)
            contents = Contents(result, any_tensor=True)
            outward = boundary.Translator(Items(count))
            if is_whole and run.items is not None:  # results with an argument's lengths share its structure
                lengths = {
                    x.serial: x for batch in self.batches if isinstance(batch, Batch) for x in batch.structure.lengths
                }
                outward.known = {own.serial: lengths[serial] for serial, own in reversed(inward.known.items())}
            for leaf in contents.leaves:
                if is_ragged(leaf):
                    run.notice(leaf)
            leaves = [boundary.as_result(leaf, outward) for leaf in contents.leaves]
            self.cut_from_arguments = {
                id(batch.rows)
                for leaf, batch in zip(contents.leaves, leaves, strict=True)
                if _is_cut_from(leaf, run.arguments)
            }
        run.draws = []
        return Outcome(group.numbers, contents, leaves)

    def _copy_back(self, arguments: list[Any]) -> None:
        """The only item ran on copies of the arguments, and may have changed them."""
        for own, given in zip(arguments, self.given, strict=True):
            if isinstance(own, Tensor) and (own.is_inference() or own._version > 0):
                with with_rules():
                    given[0] = own[0]

    def _joined(self, outcomes: list[Outcome]) -> list[Any]:
        first = outcomes[0]
        order = torch.tensor([number for outcome in outcomes for number in outcome.numbers], device="cpu").argsort()
        kinds = [[(x.dim(), x.rows.dtype) if isinstance(x, Batch) else None for x in each.leaves] for each in outcomes]
        for outcome, kind in zip(outcomes, kinds, strict=True):
            if outcome.contents.form() != first.contents.form() or kind != kinds[0]:
                raise ValueError(
                    f"per_item: the results of items {first.numbers[0]} and {outcome.numbers[0]} cannot be joined. They "
                    f"differ in their containers, or in the ranks and dtypes of their tensors: {kinds[0]} and {kind}."
                )

        def join(parts: tuple[Any, ...]) -> Any:
            if isinstance(parts[0], Batch):
                return picked(joined(parts), order)
            if all(part is parts[0] or (type(part) is type(parts[0]) and part == parts[0]) for part in parts):
                return parts[0]
            each = [part for part, outcome in zip(parts, outcomes, strict=True) for _ in outcome.numbers]
            if all(isinstance(part, bool | int | float) for part in parts):
                return torch.tensor(each, dtype=torch.float64 if float in map(type, parts) else None, device="cpu")[
                    order
                ]
            return [each[place] for place in order.tolist()]

        return list(map(join, zip(*[outcome.leaves for outcome in outcomes], strict=True)))

    def _revealed(self, leaves: list[Any]) -> list[Any]:
        batches = [x for x in (*leaves, *self.batches) if isinstance(x, Batch) and has_memory(x.rows)]
        users = collections.Counter(memory_id(x.rows) for x in batches)

        def tensor(leaf: Batch) -> Tensor:
            batch = boundary.revealed(leaf)
            is_shared = has_memory(batch.rows) and users[memory_id(batch.rows)] > 1
            result = wrap(batch.rows, batch.structure) if is_shared else batch.result()
            if id(leaf.rows) not in self.cut_from_arguments:
                return result
            source = ReadOnly("it is a slice of an argument of a per_item function")
            if is_ragged(result):
                result._source = source
            return result if is_ragged(result) else dense_view(result, source)

        return [tensor(x) if isinstance(x, Batch) else x for x in leaves]


def _is_cut_from(x: Any, memory: set[int]) -> bool:
    """Whether ``x`` is a copy that stands for a view of that memory."""
    if not is_ragged(x) or x._source is None:
        return False
    while type(x._source) is Source:
        x = x._source.origin
    return memory_id(x._rows) in memory


def _line_of(error: BaseException) -> str:
    """The innermost line of its traceback that is neither torch's nor ours."""
    frames = list(traceback.walk_tb(error.__traceback__))
    users = [
        each
        for each in frames
        if each[0].f_globals.get("__name__", "").partition(".")[0] not in ("torch", "torch_ragged")
    ]
    if not users:
        return user_line()
    frame, number = users[-1]
    return f"{frame.f_code.co_filename}:{number}"
