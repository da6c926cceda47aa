"""Hides the batch dim of the arguments, and brings it back for the results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._private import is_compiling
from ..tensor.aliasing import ReadOnly
from ..tensor.batch import Batch, is_any_ragged, plain, wrap
from ..tensor.blocks import with_last
from ..tensor.checks import expected, known
from ..tensor.functions import as_ours
from ..tensor.gradients import running_for
from ..tensor.items import item_at, picked
from ..tensor.length import Length, Real
from ..tensor.levels import Levels
from ..tensor.number import Items, Number
from ..tensor.structure import Structure


def is_split(argument: Any) -> bool:
    """A tensor without dims has nothing to split, so the items share it."""
    return isinstance(argument, Number) or (isinstance(argument, Tensor) and argument.dim() > 0)


def as_batches(arguments: Sequence[Any]) -> tuple[list[Any], int]:
    """Each tensor as a Batch whose batch dim is 0, and their number of items."""
    batches = [x if isinstance(x, Number) else _as_batch(x) for x in arguments]
    if not batches:
        raise TypeError("per_item: no argument is a tensor with a batch dim, so there are no items.")
    counts = [(x if isinstance(x, Number) else x.structure).items.count for x in batches]
    for place, count in enumerate(counts):
        if not expected(count == counts[0]):
            raise ValueError(
                f"per_item: tensor 0 among the arguments has {counts[0]} items, but tensor {place} has {count}. "
                "Each is split on dim 0, so close over a tensor that all items share."
            )
    return batches, counts[0]


def _as_batch(x: Tensor) -> Batch:
    x = as_ours(x)
    if not is_any_ragged(x):
        if x.layout != torch.strided:
            raise TypeError(f"per_item: cannot split a tensor of layout {x.layout}. Close over it, or make it dense.")
        return Batch(plain(x), Structure(Items(x.shape[0], x.device)))
    batch = Batch.of(x)
    if batch.structure.batch_dim != 0:
        raise ValueError(f"per_item: the batch must be dim 0 of each argument, but is dim {batch.structure.batch_dim}.")
    return batch


def source_of(argument: Any) -> Any:
    """What a write to the function's own form of an argument must reach."""
    is_torchs = isinstance(argument, Tensor) and not is_any_ragged(argument) and argument.is_nested
    if is_torchs and (argument.layout == torch.strided or argument.lengths() is not None):
        return ReadOnly("it is a copy of one of torch's nested tensors, whose rows have gaps")
    return getattr(argument, "_source", None)


class Translator:
    """Moves lengths to other ``items``. Those that were one object stay one."""

    def __init__(self, items: Items) -> None:
        self.items = items
        self.known: dict[int, Length] = {}

    def length(self, length: Length) -> Length:
        if length.serial not in self.known:
            same = (
                next((other for other in self.known.values() if other.is_same(length)), None)
                if self.items.hidden
                else None
            )
            padded = length.longest if self.items.hidden and not is_compiling() else None
            self.known[length.serial] = length.for_items(self.items, padded) if same is None else same
        return self.known[length.serial]

    def batch(self, batch: Batch) -> Batch:
        structure = batch.structure
        if isinstance(structure, Levels):
            return Batch(batch.rows, structure.with_outer(self.batch(Batch(batch.rows, structure.outer)).structure))
        result = Structure(self.items, tuple(map(self.length, structure.lengths)), structure.dims, structure.batch_dim)
        if len(structure.dims) > 1:
            with running_for(self.items):  # hidden lengths do not multiply outside their run
                result.count.note_total(batch.rows.shape[0])
        return Batch(batch.rows, result)


def as_item_of_one(batch: Batch) -> Batch:
    """The batch dim becomes a dense dim of size 1."""
    if isinstance(batch.structure, Levels):
        return Batch(batch.rows, batch.structure.placed(1, None))
    return batch.item().unsqueezed(0)


def hidden(argument: Any, translator: Translator) -> Any:
    """What the function gets, from a Number or from a Batch without a batch dim."""
    if isinstance(argument, Number):
        return (Real if isinstance(argument, float) else Length)(translator.items, argument.each, argument.samples)
    batch = translator.batch(argument)
    return wrap(batch.rows, batch.structure)


def for_group(argument: Any, index: Tensor, stays_ragged: bool) -> Any:
    """Some of the items of a Number, or of a Batch without a batch dim. A size that they share may become plain."""
    if isinstance(argument, Number):
        chosen = (Real if isinstance(argument, float) else Length)(Items(len(index)), argument.on_host()[index])
        return chosen if chosen.common_value() is None else chosen.common_value()
    batch = picked(argument, index)
    if stays_ragged:
        return batch
    for dim, length in zip(batch.structure.dims, batch.structure.lengths, strict=True):
        if (size := length.common_value()) is not None:
            batch = with_last(batch, [dim]).narrowed(size)
    return batch


def alone(argument: Any, item: int) -> Any:
    """One item as a tensor of its own."""
    if isinstance(argument, Number):
        return argument.tolist()[item]
    return item_at(argument, item).clone(memory_format=torch.contiguous_format)


def as_result(value: Any, translator: Translator) -> Any:
    """A tensor or a Number that the function returned, as a Batch without a batch dim. All else stays."""
    items = translator.items
    if isinstance(value, Number):
        return Batch(value.each.clone(), Structure(items, batch_dim=None))
    if not isinstance(value, Tensor):
        return value
    if is_any_ragged(value) and value._structure.hidden:  # type: ignore[attr-defined]
        return translator.batch(Batch.of(value))
    if is_any_ragged(value) or value.is_nested or value.layout != torch.strided or value.is_quantized:
        raise TypeError(
            "per_item: each item's result must be a plain dense tensor, but one is ragged, sparse or quantized."
        )
    rows = plain(value)[None]
    return Batch(
        rows if known(items.count == 1) else rows.expand(items.count, *value.shape).clone(),
        Structure(items, batch_dim=None),
    )


def revealed(batch: Batch) -> Batch:
    """A first dim of size 1 is the item's batch dim. A result without one, such as a loss, gains one."""
    if isinstance(batch.structure, Levels):
        return Batch(batch.rows, batch.structure.placed(1, 0))
    has_batch_dim = batch.dim() > 0 and batch.is_dense(0) and known(batch.rows.shape[1] == 1)
    return (batch.squeezed([0]) if has_batch_dim else batch).with_batch(0)
