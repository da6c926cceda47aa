"""Joins a list of items, as users hold them: tensors, NumPy arrays, pandas Series or lists."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import ops
from .._extension import _C
from .._private import JaggedTensor, is_compiling
from .batch import Batch, plain
from .checks import known, larger, listed
from .items import joined
from .length import Length
from .levels import Levels
from .lists import dims_of_levels, rows_alike
from .number import Items
from .structure import Structure
from .type import DenseView, RaggedTensor

Device = torch.device | str | int | None
Dims = int | tuple[int, ...]
_shape = operator.attrgetter("shape")
_dtype_and_rank = operator.attrgetter("dtype", "ndim")


def as_dims(given: Any) -> tuple[int, ...]:
    dims = sorted(listed(given))
    if not dims or dims[0] < 1 or len(set(dims)) != len(dims):
        raise ValueError(f"jagged_dim must be at least 1, without repeats, but is {given}: dim 0 is the batch.")
    return tuple(dims)


def _varying_dims(items: list[Any]) -> tuple[int, ...]:
    """The dims of the batch on which the items differ, or dim 1."""
    shapes = [item.shape for item in items] if is_compiling() else list(set(map(_shape, items)))
    first = shapes[0]
    if any(len(shape) != len(first) for shape in shapes):
        return (1,)  # the operator names the item
    return tuple([d + 1 for d in range(len(first)) if any(known(shape[d] != first[d]) for shape in shapes)] or [1])


def _with_sizes(rows: Tensor, sizes: list[list[int]], dims: tuple[int, ...]) -> Batch:
    """``sizes`` has, for each ragged dim, that of each item."""
    items = Items(len(sizes[0]), rows.device)

    def length(each: list[int]) -> Length:
        if is_compiling():
            return Length.of_sizes(
                items,
                torch.cat([torch.full((1,), n, device=rows.device) for n in each]),
                functools.reduce(larger, each, 0),
            )
        return Length.of_sizes(items, torch.from_numpy(np.array(each, np.int64)), max(each, default=0))

    structure = Structure(items, tuple(map(length, sizes)), dims)
    structure.count.note_total(rows.shape[0])
    return Batch(rows, structure)


def _sizes_on(items: list[Any], dims: tuple[int, ...]) -> list[list[int]]:
    shapes = list(map(_shape, items))
    return [list(map(operator.itemgetter(d - 1), shapes)) for d in dims]


def _from_offsets(rows: Tensor, offsets: Tensor, padded: int | None = None) -> Batch:
    items = Items(offsets.shape[0] - 1)
    return Batch(rows, Structure(items, (Length.of_offsets(items, offsets, padded, rows.shape[0]),), (1,)))


def _from_tensors(items: list[Tensor], dims: tuple[int, ...] | None, device: Device) -> Batch:
    dims = dims or (_varying_dims(items) if items and items[0].dim() > 1 else (1,))
    if dims == (1,):
        rows, offsets = ops.nested_tensor(items, device=None if device is None else torch.device(device))
        if offsets.is_cpu and not is_compiling():
            return _from_offsets(rows, offsets, int(offsets.diff().max()) if items else 0)
        batch = _with_sizes(rows, _sizes_on(items, dims), dims)
        if is_compiling():  # eager code sends its own, with a copy on the host
            batch.structure.count.cache["offsets", offsets.device] = offsets
        return batch
    own = [d - 1 for d in dims]
    values = ops.cat(items, own[0]) if len(dims) == 1 else ops.join_blocks(items, own)
    return _with_sizes(values.to(device).movedim(own[0], 0), _sizes_on(items, dims), dims)


def _alike(items: list[Any]) -> bool:
    return len(set(map(_dtype_and_rank, items))) <= 1


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list | tuple) and any(map(_holds_tensors, value)))


def _from_lists(items: list[Any], dtype: torch.dtype | None) -> Batch:
    tokens = None if is_compiling() else _C.read_token_lists(items)
    # torch.tensor raises for a number that does not fit, where a cast would wrap it.
    if tokens is not None and (dtype in (None, torch.int64) or torch.equal(tokens[0].to(dtype).long(), tokens[0])):
        return _from_offsets(*tokens)
    return _with_sizes(_as_tensor(list(itertools.chain.from_iterable(items)), dtype), [list(map(len, items))], (1,))


def _as_tensor(item: Any, dtype: torch.dtype | None) -> Tensor:
    """Tensors within lists keep their history."""
    if hasattr(item, "to_numpy"):  # pandas, whose items are found by label
        item = item.to_numpy()
    if isinstance(item, np.ndarray):
        return torch.as_tensor(item.copy(), dtype=dtype)  # torch takes no negative strides
    if isinstance(item, list | tuple) and not set(map(type, item)) <= {int, float, bool} and _holds_tensors(item):
        return torch.stack([_as_tensor(part, dtype) for part in item])
    return (
        torch.as_tensor(item, dtype=dtype)
        if isinstance(item, Tensor)
        else torch.tensor(item, dtype=dtype, device="cpu")
    )


def _from_mixed(items: list[Any], dtype: torch.dtype | None, dims: tuple[int, ...] | None, device: Device) -> Batch:
    """``[]``, and an array or tensor made from it, has no real dtype or row shape, so it takes another item's."""
    if (missing := next((i for i, item in enumerate(items) if item is None), None)) is not None:
        raise TypeError(f"nested_tensor: item {missing} is None. For an item without rows, pass [].")
    tensors = [_as_tensor(item, dtype) for item in items]
    if (full := next((x for x in tensors if known(x.numel() > 0)), None)) is not None:  # lists of [] have no dtype
        tensors = [
            x.to(full.dtype) if type(item) is list and x.numel() == 0 else x
            for x, item in zip(tensors, items, strict=True)
        ]
    is_blank = [x.dim() == 1 and not x.requires_grad and known(x.shape[0] == 0) for x in tensors]
    shaped = [x for x, blank in zip(tensors, is_blank, strict=True) if not blank] or [_as_tensor(items[0], None)]
    dims = dims or _varying_dims(shaped)
    empty = shaped[0].new_empty([0 if d + 1 in dims else size for d, size in enumerate(shaped[0].shape)])
    return _from_tensors([empty if blank else x for x, blank in zip(tensors, is_blank, strict=True)], dims, device)


def _with_outer_level(lengths: list[int], lower: Batch) -> Batch:
    outer = _with_sizes(lower.rows.new_empty(lower.structure.items.count, 0), [lengths], (1,)).structure
    return Batch(lower.rows, Levels(outer, lower.structure))


def _from_batches(items: list[Any]) -> Batch:
    """``[]`` is an item without parts."""
    from .constructors import as_nested_tensor  # which imports this file

    batches = {i: Batch.of(as_nested_tensor(x)) for i, x in enumerate(items) if not isinstance(x, list | tuple) or x}
    if (odd := next((i for i, batch in batches.items() if batch.structure.batch_dim != 0), None)) is not None:
        raise ValueError(f"nested_tensor: item {odd} is a batch whose batch dim is not 0, or is from inside per_item.")
    if len(forms := {(batch.dim(), batch.rows.dtype) for batch in batches.values()}) > 1:
        raise ValueError(f"nested_tensor: the items must have one rank and dtype, but have {forms}.")
    lengths = [batches[i].structure.items.count if i in batches else 0 for i in range(len(items))]
    return _with_outer_level(lengths, joined(list(batches.values())))


def read_items(given: Iterable[Any], dtype: torch.dtype | None, device: Device, jagged_dim: Any) -> Batch:
    items, dims = list(given), None if jagged_dim is None else as_dims(jagged_dim)
    kinds = set(map(type, items))
    items = list(map(plain, items)) if DenseView in kinds else items
    if kinds == {np.ndarray} and items[0].dtype == object:  # as pandas holds a column of nested lists
        items, kinds = list(map(list, items)), {list}
    if any(issubclass(kind, RaggedTensor | JaggedTensor) for kind in kinds):
        batch = _from_batches(items)
    elif kinds <= {list, tuple} and (levels := dims_of_levels(items, dims)) is not None:
        parts = list(itertools.chain.from_iterable(items))
        batch = _with_outer_level(list(map(len, items)), read_items(parts, dtype, device, [d - 1 for d in levels[1:]]))
    elif all(issubclass(kind, Tensor) for kind in kinds) and _alike(items):
        batch = _from_tensors(items, dims, device)
    elif kinds <= {list, tuple} and (dims == (1,) or (dims is None and rows_alike(items))):
        batch = _from_lists(items, dtype)
    elif kinds == {np.ndarray} and _alike(items) and len(ragged := dims or _varying_dims(items)) == 1:
        values = torch.from_numpy(np.concatenate(items, ragged[0] - 1))  # takes any strides and byte order
        batch = _with_sizes(values.movedim(ragged[0] - 1, 0), _sizes_on(items, ragged), ragged)
    else:
        batch = _from_mixed(items, dtype, dims, device)
    return batch if dtype is None and device is None else batch.with_rows(batch.rows.to(device=device, dtype=dtype))
