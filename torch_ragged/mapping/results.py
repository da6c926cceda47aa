"""Joins what a per_item function returned for each group of items, and brings the batch dim back."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._private import has_memory, memory_id
from ..tensor.aliasing import ReadOnly, dense_view
from ..tensor.batch import Batch, is_any_ragged, wrap
from ..tensor.items import joined, picked
from ..tensor.number import Items
from ..tensor.structure import Structure
from .boundary import revealed
from .containers import Contents


class Outcome(NamedTuple):
    """What the function returned for some items. Each tensor among the ``leaves`` is a Batch without a batch dim."""

    numbers: list[int]
    contents: Contents
    leaves: list[Any]
    slices: set[int]  # the places of those that are copies, but stand for views of an argument or another result


def _joined_leaf(parts: Sequence[Any], outcomes: list[Outcome], order: Tensor) -> Any:
    model = next((part for part in parts if isinstance(part, Batch)), None)
    if model is not None:
        batches = [_as_batch(part, len(outcome.numbers), model) for part, outcome in zip(parts, outcomes, strict=True)]
        for batch, outcome in zip(batches, outcomes, strict=True):
            if batch is None or (batch.dim(), batch.rows.dtype) != (model.dim(), model.rows.dtype):
                raise _cannot_join(
                    outcomes[0], outcomes[1] if outcome is outcomes[0] else outcome, "a tensor's rank or dtype"
                )
        return picked(joined(batches), order)
    if all(part is parts[0] or (type(part) is type(parts[0]) and part == parts[0]) for part in parts):
        return parts[0]
    each = [part for part, outcome in zip(parts, outcomes, strict=True) for _ in outcome.numbers]
    each = [each[place] for place in order.tolist()]
    if all(isinstance(part, bool | int | float) for part in parts):
        return torch.tensor(each, dtype=torch.float64 if float in map(type, parts) else None, device="cpu")
    return each


def _as_batch(part: Any, count: int, model: Batch) -> Any:
    """A length is a plain number in a group whose items share it."""
    if isinstance(part, int | float):
        return Batch(model.rows.new_full((count,), part), Structure(Items(count), batch_dim=None))
    return part if isinstance(part, Batch) else None


def _cannot_join(first: Outcome, second: Outcome, what: str) -> ValueError:
    return ValueError(
        f"per_item: the results of items {first.numbers[0]} and {second.numbers[0]} cannot be joined. "
        f"They differ in {what}."
    )


def joined_result(outcomes: list[Outcome], arguments: list[Any]) -> Any:
    first = outcomes[0]
    leaves = first.leaves
    if len(outcomes) > 1:
        if other := next((each for each in outcomes if each.contents.form() != first.contents.form()), None):
            raise _cannot_join(first, other, "their containers")
        order = torch.tensor([number for outcome in outcomes for number in outcome.numbers], device="cpu").argsort()
        leaves = [
            _joined_leaf(parts, outcomes, order) for parts in zip(*[each.leaves for each in outcomes], strict=True)
        ]
    batches = [x for x in (*leaves, *arguments) if isinstance(x, Batch) and has_memory(x.rows)]
    users = collections.Counter(memory_id(x.rows) for x in batches)

    def tensor(place: int, leaf: Batch) -> Tensor:
        batch = revealed(leaf)
        is_view = has_memory(batch.rows) and users[memory_id(batch.rows)] > 1
        result = wrap(batch.rows, batch.structure) if is_view else batch.result()
        if not any(place in outcome.slices for outcome in outcomes):
            return result
        source = ReadOnly("it is a slice of an argument or of another result of a per_item function")
        if not is_any_ragged(result):
            return dense_view(result, source)
        result._source = source
        return result

    return first.contents.rebuilt(tensor(i, x) if isinstance(x, Batch) else x for i, x in enumerate(leaves))
