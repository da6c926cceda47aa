"""Indexing one dim by a number or a slice, and several by tensors."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._private import is_compiling
from .batch import Batch, is_ragged
from .blocks import selected, sliced
from .checks import known, require_all
from .errors import unsupported
from .items import items_between, picked
from .length import Length, Size, at_least, at_most
from .number import Number
from .operands import Frame
from .structure import Structure


def is_everything(key: Any) -> bool:
    return isinstance(key, slice) and key.start is None and key.stop is None and key.step is None


def is_mask(key: Any) -> bool:
    return isinstance(key, Tensor) and key.dtype in (torch.bool, torch.uint8)


def differs_by_item(key: Any) -> bool:
    return any(isinstance(x, Number) for x in ((key.start, key.stop, key.step) if isinstance(key, slice) else (key,)))


def _from_front(index: Any, size: Size) -> Any:
    """A negative index counts from the end."""
    if type(index) is not Length:
        return index + size if known(index < 0) else index
    if index.is_size or (not is_compiling() and bool((index.on_host() >= 0).all())):
        return index
    return index - at_most(at_least(index, -1), 0) * size


def span_of(key: slice, size: Size) -> tuple[Size, Any, int]:
    """The first place, the number of places and the step of a slice, for each item."""
    start, stop, step = 0 if key.start is None else key.start, key.stop, 1 if key.step is None else key.step
    if step <= 0:
        raise ValueError("step must be greater than zero")
    step = int(step)
    from_front = type(start) is not Length and known(start >= 0)
    # In these forms, the padded size follows without a look at the data, and [1:] and [:-1] give one object.
    if from_front and stop is None:
        count = size - start
    elif from_front and type(stop) is not Length and known(stop < 0):
        count = size - (start - stop)
    elif stop is None and type(start) is not Length:
        count = at_most(size, -start)
        start = size - count
    else:
        start = start if from_front else at_least(_from_front(start, size), 0)
        stop = size if stop is None else _from_front(stop, size)
        fits = type(stop) is Length and type(size) is not Length and known(stop.padded <= size)
        count = (stop if fits else at_most(stop, size)) - start
    return start, (at_least(count, 0) + (step - 1)) // step, step


def _checked_index(index: Size, size: Any, structure: Structure) -> Size:
    size = size if type(size) is Length else Length.repeated(structure.items, size)
    each = index.on(size.each.device) if type(index) is Length else index
    size.require(
        (size.each > each) & (size.each >= -each), f"index {index} is out of range for an item's size", IndexError
    )
    return _from_front(index, size)


def indexed(batch: Batch, dim: int, key: Any) -> Batch:
    """By a number or a slice. On the batch dim, only by a slice."""
    structure = batch.structure
    if dim == structure.batch_dim:
        count = structure.items.count
        if key.step not in (None, 1):
            return picked(batch, torch.arange(count, device=batch.rows.device)[key])
        first, last = (
            default if bound is None else max(bound + count, 0) if bound < 0 else min(bound, count)
            for bound, default in ((key.start, 0), (key.stop, count))
        )
        return items_between(batch, first, max(first, last))
    if batch.is_dense(dim) and not differs_by_item(key):
        rows = batch.rows[(slice(None),) * structure.rows_dim(dim) + (key,)]
        return Batch(rows, structure if isinstance(key, slice) else structure.removed([dim]))
    size = batch.size(dim)
    if not isinstance(key, slice):
        if structure.dims == (dim,) and type(key) is not Length:
            return Batch(ops.select(batch.rows, batch.offsets(), key), structure.removed([dim]))
        return selected(batch.widened(dim), dim, _checked_index(key, size, structure))
    first, count, step = span_of(key, size)
    if count is size:
        return batch
    length = count if isinstance(count, Length) else Length.repeated(structure.items, count)
    return sliced(batch.widened(dim), dim, first, length, step)


def masked(batch: Batch, dim: int, mask: Any) -> Batch:
    """The places on the only ragged dim for which a mask of that dim is true."""
    if batch.structure.dims != (dim,):
        raise unsupported("indexing", "by a mask on one of several ragged dims")
    structure = batch.structure
    along = Structure(structure.items, structure.lengths, *((0,), None) if structure.hidden else ((1,), 0))
    keep = Frame(along, along.leading).all_rows_of(mask)
    rows, offsets = ops.keep_rows(batch.rows, batch.offsets(), keep.bool())
    return Batch(rows, structure.with_length(dim, Length.of_offsets(structure.items, offsets, None, rows.shape[0])))


def _within(index: Tensor, sizes: Any) -> Tensor:
    """Checks indices against the sizes of their items, and counts them from the front."""
    index, sizes = torch.broadcast_tensors(index, sizes)
    require_all(
        ((index >= -sizes) & (index < sizes)).flatten(),
        "an index is out of range",
        lambda i: f"an item has {sizes.flatten()[i]} rows, but the index is {index.flatten()[i]}",
        IndexError,
    )
    return torch.where(index < 0, index + sizes, index)


def _arranged(result: Batch, dims: list[int], rank: int) -> Batch:
    """The ``rank`` dims of the indices come first, and go to the place of the indexed dims if those are adjacent."""
    if dims[0] == 0 or dims[-1] - dims[0] >= len(dims):
        return result
    return result.permuted([*range(rank, rank + dims[0]), *range(rank), *range(rank + dims[0], result.dim())])


def looked_up(table: Tensor, indices: dict[int, Any]) -> Batch:
    """A dense tensor, indexed by tensors of which some are ragged."""
    frame, dims = Frame.common(indices.values()), list(indices)
    rows = table.movedim(dims, list(range(len(dims))))[tuple([frame.all_rows_of(x) for x in indices.values()])]
    return _arranged(Batch(rows, frame.structure), dims, frame.rank)


def gathered(item: Batch, indices: dict[int, Any]) -> Batch:
    """A batch without a batch dim, indexed by tensors that are shared, or else are hidden too."""
    dims, device = list(indices), item.rows.device
    item = item.permuted([*dims, *[d for d in range(item.dim()) if d not in dims]])
    structure, given = item.structure, [x if is_ragged(x) else x.to(device) for x in indices.values()]
    rank = max(x.dim() for x in given)
    if not any(map(is_ragged, given)) and all(d >= len(dims) for d in structure.dims):
        rest = structure.removed(range(len(dims))).inserted(0, rank)
        return _arranged(Batch(item.rows[(slice(None), *given)], rest), dims, rank)
    if any(d >= len(dims) for d in structure.dims):
        raise unsupported("indexing", "by tensors, unless they are shared or index all ragged dims,")
    frame = (
        Frame.common(given) if any(map(is_ragged, given)) else Frame(Structure(structure.items, batch_dim=None), rank)
    )
    places = [frame.all_rows_of(x) for x in given]
    row = frame.rows_of_number(item.offsets()[:-1])
    for dim, stride in structure.strides().items():
        place = _within(places[dim], frame.rows_of_number(structure.length(dim).on(device)))
        row = row + place * (frame.rows_of_number(stride.on(device)) if type(stride) is Length else stride)
    rows = item.rows[(row, *[place for d, place in enumerate(places) if d not in structure.dims])]
    return _arranged(Batch(rows, frame.structure), dims, rank)


def across_items(batch: Batch, indices: dict[int, Tensor]) -> Tensor:
    """Indexed by dense tensors on the batch and on all dims up to the last ragged one, which gives a dense tensor."""
    structure, device = batch.structure, batch.rows.device
    if list(indices) != list(range(len(indices))) or len(indices) < structure.leading:
        raise unsupported("indexing", "by several tensors, unless there is one for each dim up to the ragged one,")
    items = indices[structure.batch_dim or 0].to(device)
    row = batch.offsets()[:-1][items]
    for dim, stride in structure.strides().items():
        place = _within(indices[dim].to(device), structure.length(dim).on(device)[items])
        row = row + place * (stride.on(device)[items] if type(stride) is Length else stride)
    return batch.rows[(row, *[index for d, index in indices.items() if batch.is_dense(d)])]
