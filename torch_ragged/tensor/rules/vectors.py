"""Functions that take a vector of places or counts on one dim. A ragged ``(B, n)`` vector gives each item its own."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..._private import with_rules
from ..batch import Batch, is_ragged, unwrap
from ..checks import expected, require_all
from ..errors import unsupported
from ..length import Length
from ..registry import Function, rule
from ..type import RaggedTensor
from .along import item_dim
from .dense_dims import rows_dim
from .gathering import gather, scatter
from .indexing import on_dim
from .reshape import repeated_along


def _is_vector_of_each_item(x: Any) -> bool:
    return is_ragged(x) and not x._structure.batch_dim and x.dim() == 1 + (not x._structure.hidden)


def _spread_over(vector: Any, dim: int, like: Any) -> Tensor:
    """Along ``dim``, with the sizes of ``like`` on the others."""
    own = [dim] if vector.dim() == 1 else [like._structure.batch_dim, dim]
    with with_rules():
        line = (vector if own == sorted(own) else vector.T).long()
        line = line[tuple([slice(None) if d in own else None for d in range(like.dim())])]
        return line + torch.zeros_like(like.detach().sum(dim, keepdim=True), dtype=torch.int64)


@rule("index_select")
def index_select(func: Function, input: Any, dim: int, index: Any) -> Tensor:
    """Indexing serves a vector that the items share, and inside per_item an input with one ragged dim."""
    places = (unwrap(index) if is_ragged(index) else index).flatten()
    require_all(places >= 0, "index_select: an index must not be negative", lambda i: f"one is {places[i]}")
    if not is_ragged(index):
        if index.dim() > 1:
            raise IndexError(f"index_select: the index must be a vector, but has shape {tuple(index.shape)}.")
        return on_dim(input, dim, index.reshape(-1))
    if not _is_vector_of_each_item(index) or index.dtype not in (torch.int64, torch.int32):
        raise unsupported(func, "unless the index is a vector of integers")
    if not is_ragged(input) or (index._structure.hidden and len(input._structure.dims) < 2):
        if not index._structure.hidden:
            raise unsupported(func, "of a dense tensor")
        return on_dim(input, dim, index)
    dim = item_dim(func, input, dim)
    return gather(func, input, dim, _spread_over(index, dim, input))


@rule("index_add index_copy index_fill index_reduce index_add_ index_copy_ index_fill_ index_reduce_")
def by_index(func: Function, input: Any, dim: int, index: Any, *args: Any, **kwargs: Any) -> Tensor:
    """As ``scatter``, with the same index for each line."""
    name, in_place = func.__name__.removesuffix("_"), "_" * func.__name__.endswith("_")
    source = args[0] if args else kwargs.pop("value" if name == "index_fill" else "source")
    has_vector = _is_vector_of_each_item(index) or (not is_ragged(index) and index.dim() == 1)
    if not has_vector or index.dtype not in (torch.int64, torch.int32) or input.dim() == 0:
        raise unsupported(func, "unless the index is a vector of integers")
    if not any(map(is_ragged, (input, source))) or (is_ragged(source) and name == "index_fill"):
        raise unsupported(func, "of a dense tensor, or with a value that differs by item,")
    dim = item_dim(func, input if is_ragged(input) else source, dim)
    places = _spread_over(index, dim, input if is_ragged(input) else source)
    with with_rules():
        if name == "index_fill":
            places = places + (places < 0) * input.shape[dim]
            source = torch.zeros_like(places, dtype=input.dtype) + source if isinstance(source, Tensor) else source
        elif source.dim() != input.dim() or source.dtype != input.dtype or source.shape[dim] != index.shape[-1]:
            raise RuntimeError(f"{name}: source of shape {tuple(source.shape)} does not fit the index or the input.")
        elif any(source.shape[d] != input.shape[d] for d in range(input.dim()) if d != dim):
            raise RuntimeError(f"{name}: the shapes {tuple(input.shape)} and {tuple(source.shape)} do not fit.")
        if (alpha := kwargs.pop("alpha", 1)) != 1:
            source = source * alpha
    method = {"index_add": "scatter_add", "index_reduce": "scatter_reduce"}.get(name, "scatter")
    if name == "index_reduce" and (args[1] if len(args) > 1 else kwargs.get("reduce")) == "sum":
        raise RuntimeError("index_reduce: reduce must be 'prod', 'mean', 'amax' or 'amin'.")
    return scatter(getattr(Tensor, method + in_place), input, dim, places, source, *args[1:], **kwargs)


def _by_durations(batch: Batch, dim: int, repeats: Batch) -> Batch:
    batch, repeats = batch.widened(dim), repeats.widened(repeats.dim() - 1)
    if batch.structure.dims != (dim,) or repeats.rows.dtype not in (torch.int64, torch.int32):
        raise unsupported("repeat_interleave", "with other ragged dims, or by counts that are no integers,")
    length, counts = batch.structure.count, repeats.rows
    length.require_same(repeats.structure.count)
    expected(counts.shape[0] == batch.rows.shape[0])
    require_all(counts >= 0, "repeat_interleave: repeats must not be negative", lambda i: f"one is {counts[i]}")
    new = Length.of_sizes(batch.structure.items, ops.sum(counts, batch.offsets()))
    rows = ops.spread(batch.rows, torch.ops.ragged._offsets(counts), new.total)
    return Batch(rows, batch.structure.with_length(dim, new))


@rule("repeat_interleave", takes_lengths=True)
def repeat_interleave(
    func: Function, input: Any, repeats: Any = None, dim: int | None = None, *, output_size: Any = None
) -> RaggedTensor:
    if is_ragged(repeats) and _is_vector_of_each_item(repeats) and output_size is None:
        batch = Batch.of(input) if is_ragged(input) else Batch.of_dense(input, repeats._structure)
        dim = 0 if dim is None and input.dim() == 1 else dim
        return _by_durations(batch, item_dim(func, batch, dim), Batch.of(repeats)).result()
    if not is_ragged(input) or is_ragged(repeats) or repeats is None:
        raise unsupported(func, "with these repeats")
    batch = Batch.of(input)
    dim = 0 if dim is None and input.dim() == 1 else dim
    if type(repeats) is Length or (not isinstance(repeats, Tensor) and not batch.is_dense(item_dim(func, batch, dim))):
        if output_size is not None:
            raise unsupported(func, "with an output_size along a ragged dim")
        return repeated_along(batch, item_dim(func, batch, dim), repeats, 1).result()
    return batch.results(func(batch.rows, repeats, rows_dim(func, batch, dim), output_size=output_size))
