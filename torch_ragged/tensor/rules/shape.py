"""Views that move, add or drop dims. The batch and the ragged dims may stand anywhere."""

from typing import Any

import torch
from torch import Tensor

from ..._private import is_compiling
from ..aliasing import as_view, view_of
from ..batch import Batch, unwrap
from ..checks import known, listed, wrapped_dim, wrapped_dims
from ..errors import unsupported
from ..registry import Function, getters, rule
from ..sizes import given_sizes
from ..strides import levels_of, with_levels, without_singles
from ..type import RaggedTensor


def permuted(input: RaggedTensor, order: list[int]) -> RaggedTensor:
    structure, rows_order = input._structure.permuted(tuple(order))
    result, levels = as_view(input, Batch(unwrap(input).permute(rows_order), structure)), levels_of(input)
    return with_levels(result, tuple([levels[dim] for dim in order]))


@rule("permute", takes_lengths=True)
def permute(func: Function, input: RaggedTensor, *dims: Any, **kwargs: Any) -> RaggedTensor:
    order = [wrapped_dim(d, input.dim()) for d in given_sizes(dims, kwargs)]
    if sorted(order) != list(range(input.dim())):
        raise RuntimeError(f"permute: {tuple(order)} is not an order of the {input.dim()} dims.")
    return permuted(input, order)


@rule("transpose swapaxes swapdims", takes_lengths=True)
def transpose(func: Any, input: RaggedTensor, dim0: int, dim1: int) -> RaggedTensor:
    order = list(range(rank := input.dim()))
    a, b = wrapped_dim(dim0, rank), wrapped_dim(dim1, rank)
    if a != b:
        order[a], order[b] = b, a
    return permuted(input, order)


@rule("", *getters("mT"), torch.ops.aten.mT)
def matrix_transpose(func: Function, input: RaggedTensor) -> RaggedTensor:
    return transpose(func, input, -2, -1)


@rule("t", *getters("T"))
def reverse_dims(func: Function, input: RaggedTensor) -> RaggedTensor:
    if input.dim() > 2:
        raise unsupported(func, "of more than two dims")
    return permuted(input, list(range(input.dim()))[::-1])


@rule("adjoint", *getters("mH H"))
def adjoint(func: Function, input: RaggedTensor) -> RaggedTensor:
    if input.dim() < 2 or (func == Tensor.H.__get__ and input.dim() > 2):  # type: ignore[attr-defined]
        raise unsupported(func, f"of {input.dim()} dims")
    return transpose(func, view_of(input, lambda batch: batch.with_rows(batch.rows.conj())), -2, -1)


@rule("movedim moveaxis")
def movedim(func: Any, input: RaggedTensor, source: Any, destination: Any) -> RaggedTensor:
    sources, places = (wrapped_dims("movedim", dims, input.dim()) for dims in (source, destination))
    order = [d for d in range(input.dim()) if d not in sources]
    for place, d in sorted(zip(places, sources, strict=True)) if input.dim() else ():
        order.insert(place, d)
    return permuted(input, order)


@rule("unsqueeze", takes_lengths=True)
def unsqueeze(func: Any, input: RaggedTensor, dim: int) -> RaggedTensor:
    dim, levels = wrapped_dim(dim, input.dim() + 1), input._levels
    view = as_view(input, Batch.of(input).unsqueezed(dim))
    return view if levels is None else with_levels(view, (*levels[:dim], None, *levels[dim:]))


@rule("squeeze")
def squeeze(func: Function, input: RaggedTensor, *args: Any, dim: Any = None) -> Tensor:
    """Outside per_item and without a dim, it keeps the batch and the ragged dims, so data cannot change the rank."""
    structure, rank, sizes = input._structure, input.dim(), input._structure.sizes(input._rows)
    if args or dim is not None:
        dims = wrapped_dims("squeeze", given_sizes(args, {}) if args else listed(dim), rank)[:rank]
    else:
        dims = [d for d in range(rank) if structure.hidden or d not in structure.special_dims]
    gone = [d for d in dims if d != structure.batch_dim and _is_one(sizes[d], d in structure.dims)]
    view = view_of(input, lambda batch: batch.squeezed(gone))
    if input._levels is None:
        return view
    levels = without_singles(input._levels, [1 if d in gone else 2 for d in range(rank)])
    return with_levels(view, tuple([level for d, level in enumerate(levels) if d not in gone]))


def _is_one(size: Any, is_ragged_dim: bool) -> bool:
    if not is_ragged_dim:
        return known(size == 1)
    if is_compiling() and known(size.padded == 1):
        size.require(size.each == 1, "squeeze: the items must all have one row")
        return True
    return size == 1  # raises, or splits the batch, if some have and others have not
