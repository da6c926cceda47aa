"""To and from Arrow's list arrays. Needs ``pyarrow``."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..tensor import RaggedTensor, nested_tensor_from_jagged
from ..tensor.functions import as_ours
from ..tensor.levels import has_levels
from ..tensor.reading import as_dims


def from_arrow(array: Any, *, copy: bool | None = None, jagged_dim: tuple[int, ...] | None = None) -> RaggedTensor:
    """The batch of a list array, whole, sliced or chunked.

    Lists within the lists are its rows if they have one size, and else a nested level. ``jagged_dim=(1, 2)`` makes them
    a level whatever their sizes, and ``(1,)`` never.

    It shares the memory of a single chunk, except of booleans. Read-only memory, such as a mapped file, is copied,
    since writing to it would crash: ``copy=False`` shares that too, and ``copy=True`` shares nothing.
    """
    import pyarrow as pa

    if not isinstance(array, pa.Array | pa.ChunkedArray) or not _is_list(array.type):
        raise TypeError(f"from_arrow: expected an array of lists, but got {getattr(array, 'type', type(array))}.")
    if jagged_dim is not None and list(as_dims(jagged_dim)) != list(range(1, len(as_dims(jagged_dim)) + 1)):
        raise ValueError(f"from_arrow: jagged_dim must count from 1, as (1, 2) does, but is {jagged_dim}.")
    levels = _ragged_levels(array) if jagged_dim is None else len(as_dims(jagged_dim))
    return _from_lists(array, levels, copy, lambda row: row)


def _ragged_levels(array: Any) -> int:
    """Down to the last one whose lists differ in size."""
    import pyarrow.compute as pc

    levels, depth = 1, 1
    while isinstance(array.type, _plain_lists()) and isinstance(array.type.value_type, _plain_lists()):
        array, depth = pc.list_flatten(array), depth + 1
        levels = depth if pc.count_distinct(pc.list_value_length(array)).as_py() > 1 else levels
    return levels


def _from_lists(array: Any, levels: int, copy: bool | None, users_row: Callable[[int], int]) -> RaggedTensor:
    """``users_row`` gives, for a row of ``array``, the row of the user's array that holds it."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if levels > 1:
        if not isinstance(array.type, _plain_lists()) or not _is_list(array.type.value_type):
            raise TypeError(f"from_arrow: jagged_dim names more levels than the type {array.type} has.")
        if array.null_count:
            raise ValueError(f"from_arrow: row {users_row(pc.index(array.is_null(), True).as_py())} holds a null.")
        sizes = pc.list_value_length(array).to_numpy().astype(np.int64)
        lower = _from_lists(
            pc.list_flatten(array),
            levels - 1,
            copy,
            lambda row: users_row(int(sizes.cumsum().searchsorted(row, "right"))),
        )
        return nested_tensor_from_jagged(lower, lengths=torch.from_numpy(sizes))
    if isinstance(array, pa.ChunkedArray):
        chunks = [chunk for chunk in array.chunks if len(chunk)] or [pa.array([], array.type)]
    else:
        chunks = [array]
    firsts = np.cumsum([0, *map(len, chunks)])
    parts = [
        _read(chunk, first, users_row, len(chunks) == 1 and copy) for chunk, first in zip(chunks, firsts, strict=False)
    ]
    if len(parts) == 1:
        return nested_tensor_from_jagged(parts[0][0], lengths=parts[0][1])
    values = [rows for rows, _ in parts if len(rows)] or [parts[0][0]]
    return nested_tensor_from_jagged(ops.cat(values), lengths=ops.cat([lengths for _, lengths in parts]))


def _plain_lists() -> tuple[Any, ...]:
    import pyarrow as pa

    return pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType


def _is_list(kind: Any) -> bool:
    return isinstance(getattr(kind, "storage_type", kind), _plain_lists())


def _read(chunk: Any, start: int, users_row: Callable[[int], int], copy: bool | None) -> tuple[Tensor, Tensor]:
    """The values and lengths of one chunk, whose first row is row ``start`` of its array."""
    import pyarrow as pa
    import pyarrow.compute as pc

    lengths, row = None, list[int]()

    def row_number(element: int) -> int:
        if lengths is None:
            return users_row(start + element)
        return users_row(start + int(lengths.cumsum().searchsorted(element // int(np.prod(row)), "right")))

    tensor_type = None
    while True:
        if isinstance(chunk.type, pa.FixedShapeTensorType):
            tensor_type = chunk.type
        chunk = getattr(chunk, "storage", chunk)
        if chunk.null_count:
            raise ValueError(f"from_arrow: row {row_number(pc.index(chunk.is_null(), True).as_py())} holds a null.")
        if not _is_list(chunk.type):
            break
        sizes = pc.list_value_length(chunk).to_numpy().astype(np.int64)
        if lengths is None:
            lengths = sizes
        elif (unlike := np.flatnonzero(sizes != sizes[:1])).size:
            raise ValueError(
                f"from_arrow: inner lists must have one size, but row {row_number(unlike[0])} has one of "
                f"{sizes[unlike[0]]} after one of {sizes[0]}."
            )
        else:
            row.append(int(sizes[0]) if len(sizes) else getattr(chunk.type, "list_size", 0))
        chunk = chunk.flatten()

    kind = chunk.type
    if pa.types.is_null(kind):  # what Arrow infers where all lists are empty
        chunk = chunk.cast(pa.int64())
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise TypeError(f"from_arrow: the lists must hold numbers or booleans, but hold {kind}.")
    if copy is None:
        copy = len(chunk) > 0 and not chunk.buffers()[1].is_mutable
    numbers = chunk.to_numpy(zero_copy_only=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # pyarrow marks all as read-only
        values = torch.from_numpy(numbers.copy() if copy or not numbers.flags.aligned else numbers)
    assert lengths is not None
    values = values.view(int(lengths.sum()), *row)
    if tensor_type is None:
        return values, torch.from_numpy(lengths)
    shape, order = tensor_type.shape, tensor_type.permutation or range(len(tensor_type.shape))
    if not row:  # the tensors are the items
        values = values.view(len(lengths), *shape).permute(0, *[d + 1 for d in order])
        return values.flatten(0, 1), torch.full((len(lengths),), values.shape[1])
    lead = values.dim() - 1
    return values.unflatten(-1, shape).permute(*range(lead), *[lead + d for d in order]), torch.from_numpy(lengths)


def to_arrow(batch: RaggedTensor) -> Any:
    """A large list array, with fixed-size lists for the dims of a row. It shares contiguous values on the CPU."""
    import pyarrow as pa

    batch = as_ours(batch)
    if has_levels(batch):
        return pa.LargeListArray.from_arrays(batch.offsets().long().numpy(force=True), to_arrow(batch.values()))
    if not isinstance(batch, RaggedTensor) or batch.ragged_dim != 1 or batch._structure.batch_dim != 0:
        raise TypeError("to_arrow: expected a RaggedTensor that is ragged on dim 1 alone.")
    values = batch.values()
    if values.dtype == torch.bfloat16 or values.is_complex() or 0 in values.shape[1:]:
        raise TypeError(f"to_arrow: Arrow has no type for {values.dtype} rows of shape {tuple(values.shape[1:])}.")
    rows = pa.array(values.flatten().numpy(force=True))
    for size in reversed(values.shape[1:]):
        rows = pa.FixedSizeListArray.from_arrays(rows, size)
    return pa.LargeListArray.from_arrays(batch.offsets().long().numpy(force=True), rows)
