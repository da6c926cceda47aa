"""Taking a batch apart into its items, choosing some of them, and joining batches."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._private import assume, is_compiling
from .batch import Batch
from .blocks import with_ragged
from .checks import known, larger, size_from
from .length import Length
from .levels import Levels
from .number import Items
from .structure import Structure


def _as_items(parts: Any, sizes: Any, structure: Structure) -> tuple[Tensor, ...]:
    """Turns the rows of each item into the item."""
    dims = structure.without_batch().dims
    items = map(torch.unflatten, parts, itertools.repeat(0), sizes)
    return tuple(map(operator.methodcaller("movedim", list(range(len(dims))), dims), items))


def unbound(batch: Batch) -> tuple[Tensor, ...]:
    """Each item as a view."""
    structure = batch.structure
    if not structure.dims or known(structure.items.count == 0):
        return batch.rows.unbind() if not structure.dims else ()
    if len(structure.dims) == 1:
        return batch.values().split_with_sizes(structure.count.tolist(), structure.values_dim)
    sizes = zip(*[length.tolist() for length in structure.lengths], strict=True)
    return _as_items(batch.rows.split_with_sizes(structure.count.tolist()), sizes, structure)


def _rows_between(batch: Batch, first: int, last: int) -> Tensor:
    offsets = batch.structure.offsets(batch.structure.count.on_host().device)
    start, count = size_from(offsets[first]), size_from(offsets[last] - offsets[first])
    if is_compiling():
        assume(start + count <= batch.rows.shape[0])
        assume(start <= batch.rows.shape[0])  # or the size is a formula, which Inductor cannot take for a gradient
    return batch.rows.narrow(0, start, count)


def item_at(batch: Batch, index: int) -> Tensor:
    """One item as a view."""
    structure, count = batch.structure, batch.structure.items.count
    if not -count <= index < count:
        raise IndexError(f"index {index} is out of range for a batch of {count} items.")
    index = index + count if index < 0 else index
    if not structure.dims:
        return batch.rows[index]
    rows = _rows_between(batch, index, index + 1)
    if len(structure.dims) == 1:
        return batch.with_rows(rows).values()
    return _as_items([rows], [[size_from(length.on_host()[index]) for length in structure.lengths]], structure)[0]


def _for_chosen(structure: Structure, key: Any, rows: Tensor, items: Items | None = None) -> Batch:
    chosen = [
        length.on_host()[key.to(length.each.device) if isinstance(key, Tensor) else key] for length in structure.lengths
    ]
    items = items or Items(chosen[0].shape[0] if chosen else rows.shape[0], rows.device)
    result = Structure(
        items, tuple([Length.of_sizes(items, each) for each in chosen]), structure.dims, structure.batch_dim
    )
    result.count.note_total(rows.shape[0])
    return Batch(rows, result)


def _apart(batch: Batch) -> tuple[Batch, Batch]:
    """Of a batch with nested levels: the numbers of the items below, as each item has them, and those items."""
    levels: Any = batch.structure
    numbers = torch.arange(levels.outer.total, device=batch.rows.device)
    # With its dense dim of size 1, if it has one.
    return Batch(numbers[:, None] if levels.dim and levels.batch_dim is None else numbers, levels.outer), Batch(
        batch.rows, levels.below
    )


def _together(numbers: Batch, lower: Batch) -> Batch:
    return Batch(lower.rows, Levels(numbers.structure, lower.structure))


def items_between(batch: Batch, first: int, last: int) -> Batch:
    """The items from ``first`` to before ``last``, as a view."""
    if isinstance(batch.structure, Levels):
        numbers, lower = _apart(batch)
        numbers = items_between(numbers, first, last)
        start = numbers.rows.storage_offset()
        return _together(numbers, items_between(lower, start, start + numbers.rows.shape[0]))
    return _for_chosen(batch.structure, slice(first, last), _rows_between(batch, first, last))


def picked(batch: Batch, index: Tensor, items: Items | None = None) -> Batch:
    """A copy of the items that a 1-D index names, or for which a mask is true. They become ``items``, if given."""
    if isinstance(batch.structure, Levels):
        numbers, lower = _apart(batch)
        numbers = picked(numbers, index, items)
        return _together(numbers, picked(lower, numbers.rows.flatten()))
    if index.dtype == torch.bool and is_compiling():
        index = index.nonzero()[:, 0]
    rows, _ = ops.pick_items(batch.rows, batch.offsets(), index.to(batch.rows.device))
    return _for_chosen(batch.structure, index, rows, items)


def joined(batches: Sequence[Batch]) -> Batch:
    """The items of all these batches. The result is ragged wherever one of them is, or two of them differ."""
    first = batches[0]
    if len({len(batch.structure.all) for batch in batches}) > 1:
        raise ValueError("Batches must have the same number of nested levels to be joined.")
    if isinstance(first.structure, Levels):
        return _together(*map(joined, zip(*map(_apart, batches), strict=True)))
    shapes = [batch.sizes() for batch in batches]
    dims = [
        d
        for d in range(first.dim())
        if d != first.structure.batch_dim
        and any(
            type(shape[d]) is Length or (type(shapes[0][d]) is not Length and known(shape[d] != shapes[0][d]))
            for shape in shapes
        )
    ]
    dims = list(first.structure.dims) if sorted(first.structure.dims) == dims else dims
    parts = [with_ragged(batch, dims) for batch in batches]
    rows = ops.cat([part.rows for part in parts])
    items = Items(sum(part.structure.items.count for part in parts), rows.device)
    lengths = []
    for dim in dims:
        each, padded = [part.structure.length(dim) for part in parts], 0
        for length in each:
            padded = larger(padded, length.padded)
        device = rows.device if is_compiling() else items.device
        lengths.append(Length.of_sizes(items, torch.cat([length.on(device) for length in each]), padded))
    structure = Structure(items, tuple(lengths), tuple(dims), first.structure.batch_dim)
    structure.count.note_total(rows.shape[0])
    return Batch(rows, structure)
