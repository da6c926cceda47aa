"""The constructors of ``torch.nested``, with its signatures."""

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
from .._private import is_compiling, jagged_dim_of
from ..ops._common import ragged
from .blocks import assembled, blocks_of, widened
from .checks import expected, known, larger, longest, require_all
from .history import own_alias, wrap
from .layout import as_ragged, listed, offsets_from
from .type import RaggedTensor

Device = torch.device | str | int | None
Dims = int | tuple[int, ...]
_shape = operator.attrgetter("shape")
_dtype_and_rank = operator.attrgetter("dtype", "ndim")


def _check_layout(layout: torch.layout | None) -> None:
    if layout not in (None, torch.strided, torch.jagged):
        raise RuntimeError(f"layout must be torch.jagged, torch.strided or None, but is {layout}.")


def _varying_dim(items: list[Any]) -> Dims:
    """The dim or dims of the batch on which the items differ, or 1."""
    shapes = [item.shape for item in items] if is_compiling() else list(set(map(_shape, items)))
    first = shapes[0]
    if any(len(shape) != len(first) for shape in shapes):
        return 1  # the operator names the item
    return _as_dims([d + 1 for d in range(len(first)) if any(known(shape[d] != first[d]) for shape in shapes)] or 1)


def _as_dims(given: Any) -> Dims:
    dims = sorted(listed(given))
    if not dims or dims[0] < 1 or len(set(dims)) != len(dims):
        raise ValueError(f"jagged_dim must be at least 1, without repeats, but is {given}: dim 0 is the batch.")
    return dims[0] if len(dims) == 1 else tuple(dims)


def _from_blocks(items: list[Tensor], dims: tuple[int, ...], device: Device) -> RaggedTensor:
    own = [d - 1 for d in dims]
    values = ops.join_blocks(items, own).to(device).movedim(own[0], -1)
    if is_compiling():
        rows = [[x.shape[d] for d in own] for x in items]
        extents = [functools.reduce(larger, [row[i] for row in rows]) for i in range(len(own))]
        return wrap(values, torch.tensor(rows, device=values.device), tuple(extents), dims)
    sizes = np.array(list(map(operator.itemgetter(*own), map(_shape, items))), np.int64)
    return wrap(values, torch.from_numpy(sizes).to(values.device), tuple(sizes.max(0).tolist()), dims)


def _from_tensors(items: list[Tensor], dim: Dims | None, device: Device) -> RaggedTensor:
    if dim is None:
        dim = _varying_dim(items) if items and items[0].dim() > 1 else 1
    if isinstance(dim, tuple):
        return _from_blocks(items, dim, device)
    if dim == 1:
        values, offsets = ops.nested_tensor(items, device=None if device is None else torch.device(device))
        if offsets.is_cpu and not is_compiling():
            return wrap(values, offsets, longest(offsets.diff()), 1)
    else:
        values = ops.cat(items, dim - 1).to(device)
    lengths = (
        list(map(operator.itemgetter(dim - 1), map(_shape, items)))
        if not is_compiling()
        else [x.shape[dim - 1] for x in items]
    )
    if dim != 1:
        offsets = offsets_from(torch.tensor(lengths, device=values.device))
    if not is_compiling():
        return wrap(values, offsets, max(lengths, default=0), dim)
    length = 0
    for each in lengths:
        length = larger(length, each)
    return wrap(values, offsets, length, dim)


def _from_joined(values: Tensor, lengths: list[int], dim: int) -> RaggedTensor:
    return wrap(values, offsets_from(torch.from_numpy(np.array(lengths, np.int64))), max(lengths), dim)


def _alike(items: list[Any]) -> bool:
    forms = {(x.dtype, x.ndim) for x in items} if is_compiling() else set(map(_dtype_and_rank, items))
    return len(forms) <= 1


def _rows_alike(lists: list[Any]) -> bool:
    """Whether lists differ in their lengths alone, going by their first rows."""
    first = next(filter(None, lists), [0])[0]
    return (
        not isinstance(first, list | tuple)
        or len(set(map(np.shape, map(operator.itemgetter(0), filter(None, lists))))) == 1
    )


def _from_items(items: Iterable[Any], dtype: torch.dtype | None, device: Device, dim: Dims | None) -> RaggedTensor:
    items, dim = list(items), None if dim is None else _as_dims(dim)
    kinds = {type(item) for item in items} if is_compiling() else set(map(type, items))
    all_tensors = all(issubclass(kind, Tensor) for kind in kinds)
    if (all_tensors or kinds == {np.ndarray}) and not _alike(items):
        batch = _from_tensors(_mixed_as_tensors(items, dtype), dim, device)
    elif all_tensors:
        batch = _from_tensors(items, dim, device)
    elif kinds <= {list, tuple} and (dim == 1 or (dim is None and _rows_alike(items))):
        tokens = None if is_compiling() else _C.read_token_lists(items)
        # torch.tensor raises for a number that does not fit, where a cast would wrap it.
        if tokens is not None and (dtype in (None, torch.int64) or torch.equal(tokens[0].to(dtype).long(), tokens[0])):
            batch = wrap(tokens[0], tokens[1], tokens[2], 1)
        else:
            batch = _from_joined(
                torch.tensor(list(itertools.chain.from_iterable(items)), dtype=dtype, device="cpu"),
                list(map(len, items)),
                1,
            )
    elif kinds == {np.ndarray} and isinstance(dim := dim or _varying_dim(items), int):
        joined = np.concatenate(items, dim - 1)  # takes any strides and byte order
        batch = _from_joined(torch.from_numpy(joined), list(map(operator.itemgetter(dim - 1), map(_shape, items))), dim)
    else:
        batch = _from_tensors(_mixed_as_tensors(items, dtype), dim, device)
    return batch if dtype is None and device is None else batch.to(device=device, dtype=dtype)  # type: ignore[return-value]


def _mixed_as_tensors(items: list[Any], dtype: torch.dtype | None) -> list[Tensor]:
    """``[]``, and an array or tensor made from it, has no real dtype or row shape, so it takes another item's."""

    def convert(item: Any) -> Tensor | None:
        if isinstance(item, np.ndarray):
            item = item.copy()  # torch takes no negative strides
        tensor = torch.as_tensor(item, dtype=dtype)
        return None if tensor.dim() == 1 and not tensor.requires_grad and known(tensor.shape[0] == 0) else tensor

    tensors = list(map(convert, items))
    known_items = [tensor for tensor in tensors if tensor is not None]
    model = known_items[0] if known_items else torch.as_tensor(items[0])
    return [model.new_empty(0, *model.shape[1:]) if tensor is None else tensor for tensor in tensors]


def nested_tensor(
    tensor_list: Iterable[Any],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Device = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    jagged_dim: Dims | None = None,
) -> RaggedTensor:
    """Copies tensors, NumPy arrays or lists into a batch with no history.

    ``jagged_dim`` names the dim or dims on which the items differ, in case they happen to be equal. The batch is 0.
    """
    _check_layout(layout)
    with torch.no_grad():
        batch: Any = _from_items(tensor_list, dtype, device, jagged_dim)
        if pin_memory:
            batch = batch.pin_memory()
    return batch.requires_grad_() if requires_grad else batch


def as_nested_tensor(
    ts: Tensor | Iterable[Any],
    dtype: torch.dtype | None = None,
    device: Device = None,
    layout: torch.layout | None = None,
    *,
    jagged_dim: Dims | None = None,
) -> RaggedTensor:
    """A batch that keeps the history of its items. A dense or jagged tensor is not copied, if its strides allow."""
    _check_layout(layout)
    if not isinstance(ts, Tensor):
        return _from_items(ts, dtype, device, jagged_dim)
    source: Any = ts
    if isinstance(ts, RaggedTensor):
        batch = ts
    elif ts.layout == torch.jagged:
        batch = nested_tensor_from_jagged(source.values(), source.offsets(), source.lengths(), jagged_dim_of(source))
    elif ts.is_nested:
        batch = _from_items(ts.unbind(), None, None, jagged_dim)
    else:
        dim = 1 if jagged_dim is None else jagged_dim
        dims = sorted(listed(dim))
        if not 1 <= dims[0] <= dims[-1] < ts.dim():
            raise RuntimeError(f"as_nested_tensor: a tensor of shape {tuple(ts.shape)} cannot be ragged on dim {dim}.")
        batch = as_ragged(ts, dims[0])
        batch = batch if len(dims) == 1 else assembled(*widened(blocks_of(batch), _as_dims(dims)))
    return batch if dtype is None and device is None else batch.to(device=device, dtype=dtype)  # type: ignore[return-value]


def _compacted(name: str, rows: Tensor, starts: Tensor, lengths: Tensor, ends: Tensor | int) -> tuple[Tensor, Tensor]:
    """The rows from each of ``starts`` on, which must stop by ``ends``."""
    if lengths.shape != starts.shape:
        raise RuntimeError(
            f"{name}: there are {starts.shape[0]} items, but the lengths have shape {tuple(lengths.shape)}."
        )
    inside = (starts >= 0) & (lengths >= 0) & (lengths <= ends - starts)
    require_all(
        inside,
        f"{name}: an item is out of range",
        lambda i: f"item {i} starts at row {starts[i]} and has length {lengths[i]}",
    )
    offsets = offsets_from(lengths)
    return ragged()._stride_rows(rows, None, offsets, None, starts, 0, 1, False, 0), offsets


def nested_tensor_from_jagged(
    values: Tensor,
    offsets: Tensor | None = None,
    lengths: Tensor | None = None,
    jagged_dim: int | None = None,
    min_seqlen: int | None = None,
    max_seqlen: int | None = None,
) -> RaggedTensor:
    """A batch on ``values``, without a copy. With both ``offsets`` and ``lengths``, the rows in use are copied out.

    ``max_seqlen`` becomes the size of the ragged dim, and spares a GPU a sync.
    """
    name, dim = "nested_tensor_from_jagged", 1 if jagged_dim is None else jagged_dim
    if isinstance(values, RaggedTensor) or values.is_nested or not 1 <= dim <= values.dim():
        raise ValueError(f"{name}: jagged_dim must be from 1 to the {values.dim()} dims of dense values, but is {dim}.")
    offsets, lengths = (
        x if x is None or isinstance(x, Tensor) else torch.as_tensor(x, device=values.device)
        for x in (offsets, lengths)
    )
    if offsets is None:
        if lengths is None:
            raise RuntimeError(f"{name}: At least one of offsets or lengths is required.")
        offsets = offsets_from(lengths)
    elif lengths is not None:
        rows, offsets = _compacted(name, values.movedim(dim - 1, 0), offsets[:-1], lengths, values.shape[dim - 1])
        values = rows.movedim(0, dim - 1)
    if offsets.device != values.device:
        raise RuntimeError(f"{name}: values is on {values.device}, but offsets is on {offsets.device}.")
    found = ragged()._lengths(offsets, values.shape[dim - 1], min_seqlen or 0, name)
    if max_seqlen is None:
        max_seqlen = longest(found)
    else:
        if not expected(max_seqlen >= 0):
            raise ValueError(f"{name}: max_seqlen must not be negative, but is {max_seqlen}.")
        require_all(
            found <= max_seqlen,
            f"{name}: max_seqlen is too small",
            lambda i: f"it is {max_seqlen}, but item {i} has {found[i]} rows",
        )
    return wrap(own_alias(values), offsets, max_seqlen, dim)


def nested_tensor_from_padded(padded: Tensor, lengths: Any, jagged_dim: Dims | None = None) -> RaggedTensor:
    """Copies the items out of a batch that is padded on the right, and keeps its shape and history.

    ``lengths`` is ``(B,)`` for dim 1, or ``(B, k)`` for the last ``k`` dims, unless ``jagged_dim`` names others.
    """
    sizes = torch.as_tensor(lengths, device=padded.device)
    default = 1 if sizes.dim() == 1 else tuple(range(padded.dim() - sizes.shape[-1], padded.dim()))
    dims = listed(_as_dims(default if jagged_dim is None else jagged_dim))
    sizes = sizes[:, None] if sizes.dim() == 1 else sizes
    if dims[-1] >= padded.dim() or sizes.shape[1:] != (len(dims),):
        raise ValueError(
            f"nested_tensor_from_padded: lengths of shape {tuple(sizes.shape)} on dims {tuple(dims)} "
            f"do not fit the shape {tuple(padded.shape)}."
        )
    values = ops.unpad_blocks(padded.movedim(dims, list(range(dims[0], dims[0] + len(dims)))), sizes, dims[0] - 1)
    return assembled(values.movedim(dims[0] - 1, -1), sizes.long().clone(), dims, [padded.shape[d] for d in dims])


def narrow(
    tensor: Tensor, dim: int, start: int | Tensor, length: int | Tensor, layout: torch.layout = torch.strided
) -> RaggedTensor:
    """Copies ``length[i]`` entries along ``dim`` from ``start[i]`` on, out of each item of a dense tensor."""
    _check_layout(layout)
    if isinstance(tensor, RaggedTensor) or tensor.is_nested:
        raise TypeError("narrow: expected a dense tensor. To cut the items of a ragged one, slice it: x[:, a:b].")
    dim = dim + tensor.dim() if dim < 0 else dim
    if dim == 0 and not isinstance(start, Tensor) and not isinstance(length, Tensor):
        return as_nested_tensor(tensor.narrow(0, start, length))
    whole = as_nested_tensor(tensor, jagged_dim=dim)
    offsets = whole.offsets()
    starts, lengths = (torch.as_tensor(x, device=tensor.device).expand(tensor.shape[0]) for x in (start, length))
    require_all(starts >= 0, "narrow: start must not be negative", lambda i: f"it is {starts[i]} for item {i}")
    rows, offsets = _compacted(
        "narrow", whole.values().movedim(dim - 1, 0), offsets[:-1] + starts, lengths, offsets[1:]
    )
    return wrap(rows.movedim(0, dim - 1), offsets, longest(lengths), dim)


def masked_select(tensor: Tensor, mask: Tensor) -> RaggedTensor:
    """The elements for which ``mask`` is true, with an item for each run along a dense tensor's last dim."""
    if isinstance(tensor, RaggedTensor) or tensor.is_nested:
        return as_nested_tensor(tensor).masked_select(as_nested_tensor(mask) if mask.is_nested else mask)  # type: ignore[return-value]
    lengths = mask.expand(tensor.shape).sum(-1).flatten()
    return wrap(tensor.masked_select(mask), offsets_from(lengths), longest(lengths), 1)
