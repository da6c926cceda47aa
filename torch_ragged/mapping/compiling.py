"""per_item under the compiler. Its front end traces the function, and each call on the items is one node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._private import assume, memory_id, tree_flatten, tree_unflatten, without_modes
from ..tensor import tracing
from ..tensor.arguments import Args, Kwargs
from ..tensor.batch import Batch, is_any_ragged, wrap
from ..tensor.errors import Refused
from ..tensor.gradients import running_for
from ..tensor.items import joined, picked
from ..tensor.length import Length
from ..tensor.levels import has_levels
from ..tensor.number import Items
from ..tensor.structure import Structure
from ..tensor.tracing import TracedLength, TracedSplit
from ..tensor.type import RaggedTensor
from . import boundary
from .backward import serve_backward
from .descending import from_level_below, has_level_below, to_level_below
from .mode import Run
from .nodes import Traced
from .shares import LossShares
from .state import CallState, Settings


def _started(items: Items, batches: list[Batch], is_whole_batch: bool, shares: Any) -> list[Tensor]:
    """The anchor, and then the function's tensors."""
    items.run = Run(CallState(Settings(False, shares), items.count), items, is_whole_batch)
    items.run.arguments = {memory_id(batch.rows) for batch in batches}
    return [items.run.anchor, *[wrap(batch.rows, batch.structure) for batch in batches]]


def _enter(tensors: list[Tensor], shares_losses: bool) -> list[Tensor]:
    with without_modes():
        batches, count = boundary.as_batches(tensors)
        inward = boundary.Translator(Items(count, batches[0].rows.device, hidden=True))
        batches = [inward.batch(boundary.as_item_of_one(batch)) for batch in batches]
        return _started(inward.items, batches, True, LossShares() if shares_losses else None)


def _enter_group(anchor: RaggedTensor, tensors: list[Tensor], comparison: Any, sample: int) -> list[Tensor]:
    """For the items that agree with the longest one, or with ``sample`` 1 the shortest. Their numbers come first."""
    name, first, second = comparison
    outer = anchor._structure.items
    if any(map(has_levels, tensors)):
        raise Refused("per_item cannot compile a branch on which the items disagree, on a batch with nested levels.")
    if step := outer.run.call.step_for_all:
        raise Refused(f"per_item: the items disagree on a comparison of a length. They cannot split after {step}.")
    with without_modes(), running_for(outer):
        index = (first.truths(name, second) == first.sampled_truths(name, second)[sample]).nonzero()[:, 0]
        assume(index.shape[0] >= 1)
        items, lengths, batches = Items(index.shape[0], outer.device, hidden=True), {}, []
        for batch in map(Batch.of, tensors):
            for length in batch.structure.lengths:
                if length.serial not in lengths:
                    lengths[length.serial] = own = Length.of_sizes(items, length.each[index], length.padded)
                    own.samples = length.samples[sample : sample + 1]
            chosen = tuple([lengths[length.serial] for length in batch.structure.lengths])
            structure = Structure(items, chosen, batch.structure.dims, None)
            rows = ops.take_windows(
                batch.rows, batch.offsets()[index], structure.offsets(index.device), structure.total
            )
            batches.append(Batch(rows, structure))
        return [index, *_started(items, batches, False, outer.run.call.settings.shares)]


def _join_groups(anchor: RaggedTensor, indices: list[Tensor], anchors: list[Any], results: list[Any]) -> list[Tensor]:
    """``results`` has those of each group."""
    items = anchor._structure.items
    with without_modes():
        order, columns = torch.cat(indices).argsort(), []
        assume(order.shape[0] == items.count)
        for own, values in zip(anchors, results, strict=True):
            with running_for(own._structure.items):
                outward = boundary.Translator(Items(own._structure.items.count, items.device))
                columns.append([boundary.as_result(value, outward) for value in values])
        batches = [picked(joined(parts), order, items) for parts in zip(*columns, strict=True)]
        return [wrap(batch.rows, batch.structure) for batch in batches]


def _leave(anchor: RaggedTensor, results: list[Any]) -> list[Tensor]:
    items = anchor._structure.items
    with without_modes(), running_for(items):
        for x in filter(is_any_ragged, results):
            serve_backward(x, items.run)
        outward = boundary.Translator(Items(items.count, items.device))
        batches = [boundary.revealed(boundary.as_result(x, outward)) for x in results]
        return [wrap(batch.rows, batch.structure) for batch in batches]


class _Tree:
    """Arguments or results, taken apart. ``tensors`` are those that differ by item."""

    def __init__(self, value: Any, least_rank: int) -> None:
        self.leaves, self.tree = tree_flatten(value)
        self.places = [
            place
            for place, x in enumerate(self.leaves)
            if (isinstance(x, Tensor) and x.dim() >= least_rank) or (isinstance(x, TracedLength) and least_rank == 0)
        ]
        self.tensors = [self.leaves[place] for place in self.places]

    def with_tensors(self, tensors: list[Tensor]) -> Any:
        leaves = list(self.leaves)
        for place, x in zip(self.places, tensors, strict=True):
            leaves[place] = x
        return tree_unflatten(leaves, self.tree)


def _results(function: Callable[..., Any], arguments: _Tree, anchor: Tensor, tensors: list[Tensor]) -> _Tree:
    """Where the longest and the shortest item take different branches, the graph has the function once for each."""
    args, kwargs = arguments.with_tensors(tensors)
    try:
        with Traced(anchor):
            result = function(*args, **kwargs)
        return _Tree(result, 0)
    except TracedSplit as split:
        comparison = split.args
    indices, anchors, parts = [], [], []
    for sample in (0, 1):
        index, own_anchor, *own = tracing.call(_enter_group, (anchor, tensors, comparison, sample), {})
        indices.append(index)
        anchors.append(own_anchor)
        parts.append(_results(function, arguments, own_anchor, own))
    parts[0].tensors = tracing.call(_join_groups, (anchor, indices, anchors, [part.tensors for part in parts]), {})
    return parts[0]


def call_traced(function: Callable[..., Any], args: Args, kwargs: Kwargs, shares_losses: bool) -> Any:
    arguments = _Tree((args, kwargs), 1)
    tensors, models = arguments.tensors, [x for x in arguments.tensors if has_level_below(x)]
    if models:
        tensors = tracing.call(to_level_below, (models[0], tensors), {})
    anchor, *tensors = tracing.call(_enter, (tensors, shares_losses), {})
    results = _results(function, arguments, anchor, tensors)
    tensors = tracing.call(_leave, (anchor, results.tensors), {})
    return results.with_tensors(tracing.call(from_level_below, (models[0], tensors), {}) if models else tensors)
