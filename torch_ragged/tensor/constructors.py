"""The constructors of ``torch.nested``, with its signatures."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import ops
from .._extension import _C
from .._private import JaggedTensor, jagged_dim_of
from ..ops._common import ragged
from .aliasing import as_view
from .batch import Batch, plain, wrap
from .blocks import with_ragged
from .checks import expected, require_all
from .length import Length
from .levels import covered
from .number import Items
from .reading import Device, Dims, as_dims, read_items
from .structure import Structure
from .type import RaggedTensor, as_one_call

Constructor = TypeVar("Constructor", bound=Callable[..., Any])


def constructor(function: Constructor) -> Constructor:
    """Under the compiler, the function is one node of the graph."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return as_one_call(function, *args, **kwargs)

    return cast(Constructor, call)


def _check_layout(layout: torch.layout | None) -> None:
    if layout not in (None, torch.strided, torch.jagged):
        raise RuntimeError(f"layout must be torch.jagged, torch.strided or None, but is {layout}.")


@constructor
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
    Items that are batches, or lists whose own lists differ in length, give nested levels.
    """
    _check_layout(layout)
    with torch.no_grad():
        batch = read_items(tensor_list, dtype, device, _kept_dims(tensor_list, jagged_dim)).result()
        if pin_memory:
            batch = batch.pin_memory()
    return batch.requires_grad_() if requires_grad else batch


def _kept_dims(items: Any, jagged_dim: Dims | None) -> Dims | None:
    """A batch that is built again stays ragged where it was."""
    if jagged_dim is None and type(items) is JaggedTensor:
        return jagged_dim_of(items)
    return items.ragged_dim if jagged_dim is None and isinstance(items, RaggedTensor) else jagged_dim


@constructor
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
        return read_items(ts, dtype, device, jagged_dim).result()
    source: Any = ts
    if isinstance(ts, RaggedTensor):
        batch = ts
    elif ts.layout == torch.jagged:
        batch = nested_tensor_from_jagged(source.values(), source.offsets(), source.lengths(), jagged_dim_of(source))
    elif ts.is_nested:
        batch = read_items(ts.unbind(), None, None, jagged_dim).result()
    else:
        dims = as_dims(1 if jagged_dim is None else jagged_dim)
        if dims[-1] >= ts.dim():
            raise RuntimeError(
                f"as_nested_tensor: a tensor of shape {tuple(ts.shape)} cannot be ragged on dim {dims[-1]}."
            )
        equal = with_ragged(Batch(ts.view_as(ts), Structure(Items(ts.shape[0], ts.device))), dims)
        batch = wrap(equal.rows, _as_differing(equal.structure))
    return batch if dtype is None and device is None else batch.to(device=device, dtype=dtype)  # type: ignore[return-value]


def _as_differing(structure: Structure) -> Structure:
    """The items only happen to be equal."""
    lengths = tuple([length.for_items(structure.items) for length in structure.lengths])
    return Structure(structure.items, lengths, structure.dims)


def _one_ragged_dim(
    rows: Tensor, dim: int, offsets: Tensor, lengths: Tensor, padded: int | None = None
) -> RaggedTensor:
    items = Items(offsets.shape[0] - 1, offsets.device)
    return wrap(rows, Structure(items, (Length.of_offsets(items, offsets, padded, rows.shape[0], lengths),), (dim,)))


def from_blocks(rows: Tensor, sizes: Tensor, dims: Sequence[int], padded: Sequence[int]) -> RaggedTensor:
    """From checked parts. ``sizes`` has a row for each item."""
    items = Items(sizes.shape[0], sizes.device)
    structure = Structure(
        items, tuple([Length.of_sizes(items, sizes[:, d], n) for d, n in enumerate(padded)]), tuple(dims)
    )
    structure.count.note_total(rows.shape[0])
    return wrap(rows, structure)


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
    offsets = ragged()._offsets(lengths)
    return ops.take_windows(rows, starts=starts, offsets=offsets), offsets


@constructor
def nested_tensor_from_jagged(
    values: Tensor,
    offsets: Tensor | None = None,
    lengths: Tensor | None = None,
    jagged_dim: int | None = None,
    min_seqlen: int | None = None,
    max_seqlen: int | None = None,
) -> RaggedTensor:
    """A batch on ``values``, without a copy. With both ``offsets`` and ``lengths``, the rows in use are copied out.

    ``max_seqlen`` becomes the padded size of the ragged dim, and spares a GPU a sync. If ``values`` is a batch itself,
    the offsets count its items, and the result has nested levels.
    """
    name, dim = "nested_tensor_from_jagged", 1 if jagged_dim is None else jagged_dim
    if isinstance(values, RaggedTensor) or values.is_nested:
        if dim != 1:
            raise ValueError(f"{name}: with ragged values, jagged_dim must be 1, but is {dim}.")
        return _on_ragged_values(as_nested_tensor(values), offsets, lengths, None, min_seqlen, max_seqlen)
    if not 1 <= dim <= values.dim():
        raise ValueError(f"{name}: jagged_dim must be from 1 to the {values.dim()} dims of dense values, but is {dim}.")
    if values.layout != torch.strided:
        raise RuntimeError(f"{name}: values must be dense, but its layout is {values.layout}.")
    offsets, lengths = (
        x if x is None or isinstance(x, Tensor) else torch.as_tensor(x, device=values.device)
        for x in (offsets, lengths)
    )
    source, values = getattr(values, "_source", None), plain(values)
    rows = values.movedim(dim - 1, 0)  # a new tensor, so that hooks on the one do not see the other
    if offsets is None:
        if lengths is None:
            raise RuntimeError(f"{name}: At least one of offsets or lengths is required.")
        offsets = ragged()._offsets(lengths)
    elif lengths is not None:
        source, (rows, offsets) = None, _compacted(name, rows, offsets[:-1], lengths, rows.shape[0])
    if offsets.device != values.device:
        raise RuntimeError(f"{name}: values is on {values.device}, but offsets is on {offsets.device}.")
    offsets = plain(offsets)
    found = ragged()._lengths(offsets, rows.shape[0], min_seqlen or 0, name)
    if max_seqlen is not None:
        max_seqlen = max_seqlen.padded if type(max_seqlen) is Length else max_seqlen
        if not expected(max_seqlen >= 0):
            raise ValueError(f"{name}: max_seqlen must not be negative, but is {max_seqlen}.")
        require_all(
            found <= max_seqlen,
            f"{name}: max_seqlen is too small",
            lambda i: f"it is {max_seqlen}, but item {i} has {found[i]} rows",
        )
    batch = _one_ragged_dim(rows, dim, offsets, found, max_seqlen)
    if source is not None:
        batch._source = source
    return batch


def _on_ragged_values(values: RaggedTensor, offsets: Any, lengths: Any, *options: Any) -> RaggedTensor:
    every = torch.arange(values._structure.items.count, device=values.device)
    numbers = nested_tensor_from_jagged(every, offsets, lengths, *options)
    if offsets is not None and lengths is not None:
        values = values[numbers.values()]  # type: ignore[assignment]
    return with_level_below("nested_tensor_from_jagged", numbers._structure, values)


def with_level_below(name: str, outer: Structure, values: RaggedTensor) -> RaggedTensor:
    own = values._structure
    if own.batch_dim != 0 or (outer.batch_dim, outer.dims) != (0, (1,)) or not expected(own.items.count == outer.total):
        raise ValueError(
            f"{name}: for nested levels, values must have a batch of {outer.total} items as dim 0, and the outer level "
            f"must be dim 1. But values has shape {tuple(values.shape)}, and the ragged dims are {outer.dims}."
        )
    rows = Batch.of(values).rows
    return covered(as_view(values, Batch(rows.view_as(rows), own)), outer)


@constructor
def nested_tensor_from_padded(padded: Tensor, lengths: Any, jagged_dim: Dims | None = None) -> RaggedTensor:
    """Copies the items out of a batch that is padded on the right, and keeps its shape and history.

    ``lengths`` is ``(B,)`` for dim 1, or ``(B, k)`` for the last ``k`` dims, unless ``jagged_dim`` names others.
    """
    padded, sizes = plain(padded), plain(torch.as_tensor(lengths, device=padded.device))
    default = 1 if sizes.dim() == 1 else tuple(range(padded.dim() - sizes.shape[-1], padded.dim()))
    dims = as_dims(default if jagged_dim is None else jagged_dim)
    sizes = sizes[:, None] if sizes.dim() == 1 else sizes
    if dims[-1] >= padded.dim() or sizes.shape[1:] != (len(dims),):
        raise ValueError(
            f"nested_tensor_from_padded: lengths of shape {tuple(sizes.shape)} on dims {tuple(dims)} "
            f"do not fit the shape {tuple(padded.shape)}."
        )
    first = dims[0]
    values = ops.unpad_blocks(padded.movedim(dims, list(range(first, first + len(dims)))), sizes, first - 1)
    rows = _C.own_history(values.movedim(first - 1, 0))
    return from_blocks(rows, sizes.long().clone(), dims, [padded.shape[d] for d in dims])


@constructor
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
    whole = Batch.of(as_nested_tensor(tensor, jagged_dim=dim))
    offsets = whole.offsets()
    starts, lengths = (torch.as_tensor(x, device=tensor.device).expand(tensor.shape[0]) for x in (start, length))
    require_all(starts >= 0, "narrow: start must not be negative", lambda i: f"it is {starts[i]} for item {i}")
    rows, offsets = _compacted("narrow", whole.rows, offsets[:-1] + starts, lengths, offsets[1:])
    return _one_ragged_dim(rows, dim, offsets, lengths.long().clone())


@constructor
def masked_select(tensor: Tensor, mask: Tensor) -> RaggedTensor:
    """The elements for which ``mask`` is true, with an item for each run along a dense tensor's last dim."""
    if isinstance(tensor, RaggedTensor) or tensor.is_nested:
        return as_nested_tensor(tensor).masked_select(as_nested_tensor(mask) if mask.is_nested else mask)  # type: ignore[return-value]
    tensor, mask = plain(tensor), plain(mask)
    lengths = mask.expand(tensor.shape).sum(-1).flatten()
    return _one_ragged_dim(tensor.masked_select(mask), 1, ragged()._offsets(lengths), lengths)
