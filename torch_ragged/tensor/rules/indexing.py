"""Indexing, assignment and splitting. As in dense code, numbers and slices give views, and tensors give copies."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..aliasing import as_view, dense_view, note_write, places_of, put, rows_to_write, view_of, view_of_rows
from ..arguments import has_numbers
from ..batch import Batch, is_ragged, wrap, wrap_new
from ..blocks import coordinates, per_row
from ..checks import expected, known, listed, wrapped_dim
from ..errors import unsupported
from ..items import item_at, picked, unbound
from ..keys import across_items, differs_by_item, gathered, indexed, is_everything, is_mask, looked_up, masked, span_of
from ..length import Length, at_most
from ..number import Number
from ..operands import Frame
from ..registry import Function, rule
from ..reshaping import reshaped
from ..sizes import ordinary
from ..strides import after_cut, are_equal, item_sizes, levels_of, with_levels, without_singles
from ..structure import Structure
from ..type import RaggedTensor
from .reshape import per_item_view

Keys = list[Any]


def _key(key: Any, device: torch.device) -> Any:
    if isinstance(key, bool):
        raise unsupported("indexing", "by True or False")
    if isinstance(key, slice):
        bounds = [_key(bound, device) for bound in (key.start, key.stop, key.step)]
        if any(isinstance(bound, Tensor) for bound in bounds):
            raise unsupported("indexing", "by a slice whose bounds are tensors")
        return slice(*bounds)
    if key is None or key is Ellipsis or isinstance(key, int | torch.SymInt):
        return ordinary(key)
    if not isinstance(key, Tensor):
        if has_numbers(key) or any(isinstance(part, Tensor | slice | list | None) for part in listed(key)):
            raise unsupported("indexing", "by a list of anything but numbers")
        key = torch.as_tensor(key, dtype=torch.int64 if isinstance(key, list) and not key else None, device=device)
    if key.dim() > 0 or key.is_floating_point():
        return key
    if is_mask(key):
        raise unsupported("indexing", "by True or False")
    return Length(key._structure.items, Batch.of(key).rows.long().clone()) if is_ragged(key) else key.item()


def keys_of(x: Tensor, index: Any) -> Keys:
    """An entry for each dim that is indexed or passed over, and None for each new dim."""
    keys = [_key(key, x.device) for key in (index if isinstance(index, tuple) else (index,))]
    used = sum([key.dim() if is_mask(key) else 1 for key in keys if key is not None and key is not Ellipsis])
    if used > x.dim():
        raise IndexError(f"too many indices for a tensor of {x.dim()} dims")
    dots = [i for i, key in enumerate(keys) if key is Ellipsis]
    if len(dots) > 1:
        raise unsupported("indexing", "with more than one ellipsis")
    return [*keys[: dots[0]], *[slice(None)] * (x.dim() - used), *keys[dots[0] + 1 :]] if dots else keys


def _basic(batch: Batch, keys: Keys) -> tuple[Batch, dict[int, Tensor]]:
    """Applies all keys but the tensors, and gives those with the dims that they then index."""
    dim, tensors = 0, {}
    for key in keys:
        if key is None:
            batch = batch.unsqueezed(dim)
        elif isinstance(key, Tensor):
            tensors[dim] = key
            dim += key.dim() - 1 if is_mask(key) else 0
        elif not is_everything(key):
            batch = indexed(batch, dim, key)
        dim += key is None or isinstance(key, slice | Tensor)
    return batch, tensors


def _flat_rows(batch: Batch, rank: int) -> Tensor:
    """With the first ``rank`` dims as one."""
    return reshaped(batch.item(), [-1, *batch.sizes()[rank:]]).rows


def _by_tensors(batch: Batch, tensors: dict[int, Tensor]) -> Batch | Tensor:
    structure, (dim, first) = batch.structure, next(iter(tensors.items()))
    batch_dim = structure.batch_dim
    if is_mask(first) and first.dim() > 1 and dim == 0 == batch_dim and first.dim() >= structure.leading:
        mask = (
            Frame(structure, first.dim())
            .all_rows_of(first)
            .expand(batch.rows.shape[: first.dim() - len(structure.dims)])
        )
        rest = [tensors.get(d, slice(None)) for d in range(first.dim(), batch.dim())]
        return _flat_rows(batch, first.dim())[(_flat_rows(Batch(mask, structure), first.dim()), *rest)]
    if len(tensors) == 1 and first.dim() == 1:
        if dim == batch_dim:
            return picked(batch, first)
        if is_mask(first) and dim in structure.dims:
            return masked(batch, dim, first)
        if is_mask(first) and not is_ragged(first):
            return batch.with_rows(batch.rows[(slice(None),) * structure.rows_dim(dim) + (first,)])
    if any(is_mask(x) or (is_ragged(x) and not structure.hidden) for x in tensors.values()):
        raise unsupported("indexing", "by this mask, or by a ragged tensor that is no mask,")
    if batch_dim in tensors:
        return across_items(batch, tensors)
    if batch_dim is None:
        return gathered(batch, tensors)
    if batch_dim > 0 or max(tensors) - dim >= len(tensors):
        raise unsupported("indexing", "by tensors that would move the batch dim")
    return gathered(batch.item(), {d - 1: x for d, x in tensors.items()}).with_batch(0)


def _taken(batch: Batch, keys: Keys) -> Batch | Tensor:
    batch, tensors = _basic(batch, keys)
    return _by_tensors(batch, tensors) if tensors else batch


def _item_key(structure: Structure, keys: Keys) -> int | None:
    """Where the key is that picks one item, if there is one."""
    if structure.batch_dim is None:
        return None
    dim = 0
    for place, key in enumerate(keys):
        if dim == structure.batch_dim and key is not None:
            return None if isinstance(key, slice | Tensor) else place
        dim += 0 if key is None else key.dim() if is_mask(key) else 1
    return None


def _of_dense(table: Tensor, keys: Keys) -> Tensor:
    """A dense tensor, indexed by ragged tensors, or inside per_item by lengths."""
    indices, plain, dim = {}, [], 0
    for key in keys:
        if isinstance(key, Tensor) or differs_by_item(key):
            indices[dim], key = key, slice(None)
        plain.append(key)
        dim += key is None or isinstance(key, slice)
    table = table[tuple(plain)]
    if all(isinstance(key, Tensor) and not is_mask(key) for key in indices.values()):
        return looked_up(table, indices).result()
    shared = per_item_view(table, keys)
    if any(isinstance(key, Tensor) for key in indices.values()):
        raise unsupported("indexing a dense tensor", "by a mask, or by tensors and lengths together,")
    if not all(isinstance(key, slice) for key in indices.values()):
        return getitem(None, shared, tuple([indices.get(d, slice(None)) for d in range(table.dim())]))
    return view_of(shared, lambda batch: _slices_of_shared(table, indices, batch.structure))


def _slices_of_shared(table: Tensor, keys: dict[int, slice], structure: Structure) -> Batch:
    """By an index, since the gradient of a copy for each item would be a padded batch."""
    spans = {dim: span_of(key, table.shape[dim]) for dim, key in keys.items()}
    lengths = {d: n if type(n) is Length else Length.repeated(structure.items, n) for d, (_, n, _) in spans.items()}
    result = structure.with_levels(list(lengths), lengths)
    places = [
        coordinates(result, d, table) * step + per_row(first, result, table) for d, (first, _, step) in spans.items()
    ]
    table = table.movedim(list(keys), list(range(len(keys))))
    return Batch(table.index_select(0, places[0]) if len(places) == 1 else table[tuple(places)], result)


def _with_gaps(view: Any, x: RaggedTensor, keys: Keys) -> Any:
    """Notes how these numbers and slices would leave a dense item in memory."""
    if not hasattr(view, "_levels"):
        return view
    sizes, new_sizes = item_sizes(x), item_sizes(view)
    levels = without_singles(levels_of(x), sizes)
    kept: list[int | None] = []  # the dim of x that each new one is
    dim = 0
    for key in keys:
        if isinstance(key, slice) and not is_everything(key) and not are_equal(sizes[dim], new_sizes[len(kept)]):
            step = 1 if key.step is None else key.step
            levels = after_cut(levels, dim, step != 1, not are_equal(sizes[dim], new_sizes[len(kept)] * step))
        if key is None or isinstance(key, slice):
            kept.append(None if key is None else dim)
        dim += key is not None
    return with_levels(view, tuple([None if d is None else levels[d] for d in kept]) + levels[dim:])


@rule("__getitem__", takes_lengths=True)
def getitem(func: Any, input: Any, index: Any) -> Tensor:
    keys = keys_of(input, index)
    if not is_ragged(input):
        return _of_dense(input, keys)
    if (place := _item_key(input._structure, keys)) is not None:
        item, rest = item_at(Batch.of(input), keys[place]), (*keys[:place], *keys[place + 1 :])
        if has_numbers(rest):
            raise unsupported("indexing one item", "by a length")
        copies = any(isinstance(key, Tensor) for key in rest)
        item = item[rest] if rest else item
        return item if copies else view_of_rows(input, item)
    if not any(isinstance(key, Tensor) for key in keys):
        return _with_gaps(view_of(input, lambda batch: _basic(batch, keys)[0]), input, keys)
    result = _taken(Batch.of(input), keys)
    return result.result() if isinstance(result, Batch) else result


@rule("__setitem__", takes_lengths=True)
def setitem(func: Any, input: Any, index: Any, value: Any, accumulate: bool = False) -> None:
    if not is_ragged(input):
        raise unsupported("assignment", "into a dense tensor")
    keys, batch = keys_of(input, index), Batch(rows_to_write(input), input._structure)
    if (place := _item_key(batch.structure, keys)) is not None:
        item_at(batch, keys[place])[(*keys[:place], *keys[place + 1 :])] = value
    elif len(keys) == 1 and is_mask(keys[0]) and not accumulate and _is_one_value(value):
        mask = Batch.of(keys[0]) if is_ragged(keys[0]) else keys[0]
        for _ in range(batch.dim() - mask.dim()):
            mask = mask.unsqueezed(mask.dim()) if isinstance(mask, Batch) else mask[..., None]
        _fill_where(batch, keys[0], mask, value)
    elif all(_keeps_rows(batch, keys)) and not accumulate:
        target = _basic(batch, keys)[0]
        target.rows[...] = _value_for(target, value)
    else:
        places: Any = places_of(batch, lambda numbers: _taken(numbers, keys))  # type: ignore[arg-type, return-value]
        if isinstance(places, Batch):
            places, value = places.rows, _value_for(places, value)
        value = value.to(batch.rows) if isinstance(value, Tensor) else batch.rows.new_full((), value)
        put(batch.rows, places, value, accumulate)
    note_write(input)


def _is_one_value(value: Any) -> bool:
    return (
        not isinstance(value, Number) and not is_ragged(value) and not (isinstance(value, Tensor) and value.dim() > 0)
    )


def _fill_where(batch: Batch, given: Tensor, mask: Any, value: Any) -> None:
    sizes = given._structure.sizes(given._rows) if is_ragged(given) else given.shape  # type: ignore[attr-defined]
    for dim, (size, own) in enumerate(zip(sizes, batch.sizes(), strict=False)):
        if type(own) is not Length and (type(size) is Length or not expected(size == own)):
            raise IndexError(f"The mask has size {size} on dim {dim}, but the tensor has {own}.")
    if (
        batch.structure.batch_dim is not None
        and not is_ragged(given)
        and given.dim() == 1
        and batch.structure.batch_dim
    ):
        raise unsupported("assignment", "by this mask")
    batch.rows.masked_fill_(Frame.of(batch).rows_of(mask).bool().to(batch.rows.device), value)


def _keeps_rows(batch: Batch, keys: Keys) -> list[bool]:
    """For each key, whether it gives a view of the rows."""
    dims = itertools.accumulate([key is not None for key in keys], initial=0)
    return [
        key is None
        or is_everything(key)
        or (batch.is_dense(dim) and not isinstance(key, Tensor) and not differs_by_item(key))
        for key, dim in zip(keys, dims, strict=False)
    ]


def _value_for(target: Batch, value: Any) -> Any:
    frame = Frame.of(target)
    if isinstance(value, Number):
        return frame.rows_of_number(value.on(target.rows.device))
    if not isinstance(value, Tensor | int | float | complex):
        raise unsupported("assignment", f"of a {type(value).__name__}")
    while (
        isinstance(value, Tensor) and not is_ragged(value) and value.dim() > frame.rank and known(value.shape[0] == 1)
    ):
        value = value[0]
    return frame.rows_of(value)


@rule("index_put index_put_")
def index_put(func: Function, input: Any, indices: Any, values: Tensor, accumulate: bool = False) -> RaggedTensor:
    if not is_ragged(input):
        raise unsupported(func, "into a dense tensor")
    if func in (torch.index_put, Tensor.index_put):
        input = wrap(Batch.of(input).rows.clone(), input._structure)
    keys = keys_of(input, tuple(indices))
    if accumulate and _item_key(input._structure, keys) is not None:
        raise unsupported(func, "that accumulates into one item")
    setitem(func, input, tuple(keys), values, accumulate)
    return input


def on_dim(input: Tensor, dim: int, key: Any) -> Tensor:
    if input.dim() == 0:
        raise unsupported("indexing", "a tensor without dims")
    return getitem(None, input, (slice(None),) * wrapped_dim(dim, input.dim()) + (key,))


@rule("select", takes_lengths=True)
def select(func: Function, input: RaggedTensor, dim: int, index: int) -> Tensor:
    return on_dim(input, dim, index)


@rule("narrow", takes_lengths=True)
def narrow(func: Function, input: Any, dim: int, start: Any, length: Any) -> Tensor:
    if isinstance(start, Tensor):
        raise unsupported(func, "with a tensor as start")
    sizes = input._structure.sizes(input._rows) if is_ragged(input) else input.shape
    size = sizes[wrapped_dim(dim, input.dim())]
    start = start + size if type(start) is not Length and known(start < 0) else start
    for slack in (start, length, size - start - length):
        if type(slack) is Length:
            slack.as_size(f"narrow: start {start} and length {length} exceed the size {size} of dim {dim}, but")
        elif not expected(slack >= 0):
            raise RuntimeError(f"narrow: start {start} and length {length} exceed the size {size} of dim {dim}.")
    return on_dim(input, dim, slice(start, start + length))


def _split_points(func: Function, size: Length, how: Any) -> list[Any]:
    """Where the parts of a ragged dim start and end. Python needs their number, so the items must agree on it."""
    if isinstance(how, Tensor):
        raise unsupported(func, "by a tensor")
    if func.__name__ == "tensor_split":
        if isinstance(how, list | tuple):
            return [0, *how, None]
        return [size // how * i + at_most(size % how, i) for i in range(how + 1)]
    if isinstance(how, list | tuple):
        ends = list(itertools.accumulate(how))
        size.require_same(ends[-1] if type(ends[-1]) is Length else Length.repeated(size.items, ends[-1]))
        return [0, *ends]
    step = (size + (how - 1)) // how if func.__name__ == "chunk" else how
    size.require(size.each > 0, f"{func.__name__}: an item is empty")
    return [step * i for i in range(int((size + step - 1) // step) + 1)]


@rule("split split_with_sizes chunk tensor_split", takes_lengths=True)
def split(func: Function, input: Any, *args: Any, dim: int = 0, **kwargs: Any) -> tuple[Tensor, ...]:
    (how,) = args[:1] or kwargs.values()
    input = per_item_view(input, how)
    batch, dim = Batch.of(input), wrapped_dim(args[1] if len(args) > 1 else dim, input.dim())
    if input.dim() == 0 or is_ragged(how) or (has_numbers(how) and dim not in batch.structure.dims):
        raise unsupported(func, "of a fixed size by lengths")
    if batch.is_dense(dim):
        parts = func(batch.rows, how, batch.structure.rows_dim(dim))
        levels = after_cut(levels_of(input), dim) if len(parts) > 1 else input._levels
        return tuple(with_levels(as_view(input, batch.with_rows(part)), levels) for part in parts)
    if dim == batch.structure.batch_dim:
        points = list(itertools.accumulate([len(part) for part in func(batch.offsets()[:-1], how, 0)], initial=0))
    else:
        points = _split_points(func, batch.structure.length(dim), how)
    return tuple(on_dim(input, dim, slice(*bounds)) for bounds in itertools.pairwise(points))


@rule("unbind")
def unbind(func: Function, input: RaggedTensor, dim: int = 0) -> tuple[Tensor, ...]:
    batch, dim = Batch.of(input), wrapped_dim(dim, input.dim())
    structure = batch.structure
    if input.dim() == 0:
        raise unsupported(func, "of a tensor without dims")
    if dim == structure.batch_dim:
        items = unbound(batch)
        return items if input._source is None else tuple(map(dense_view, items, itertools.repeat(input._source)))
    if dim in structure.dims:
        return tuple(on_dim(input, dim, i) for i in range(structure.length(dim)))
    smaller = structure.removed([dim])
    levels = without_singles(levels_of(input), item_sizes(input))
    parts = batch.rows.unbind(structure.rows_dim(dim))
    return tuple(with_levels(as_view(input, Batch(part, smaller)), levels[:dim] + levels[dim + 1 :]) for part in parts)


@rule("masked_select")
def masked_select(func: Function, input: Any, mask: Tensor) -> RaggedTensor:
    frame = Frame.common([input, mask])
    structure = frame.structure
    if structure.batch_dim:
        raise unsupported(func, "unless the batch is dim 0")
    parts = torch.broadcast_tensors(frame.all_rows_of(input), frame.all_rows_of(mask))
    values, keep = (reshaped(Batch(part, structure).item(), [-1]) for part in parts)
    if not keep.structure.dims:
        values, keep = values.widened(0), keep.widened(0)
    rows = values.rows.masked_select(keep.rows)
    length = Length.of_sizes(structure.items, ops.sum(keep.rows, keep.offsets()), None, rows.shape[0])
    return wrap_new(rows, Structure(structure.items, (length,), (0,), None).with_batch(structure.batch_dim))
