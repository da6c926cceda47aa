"""A batch with nested levels as its level below, its lists or its padded form."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops._common import Number, Side
from ..aliasing import as_view
from ..batch import Batch
from ..levels import Levels, below, covered, not_for_levels, numbers_of
from ..registry import Function
from ..rules import dtypes
from ..rules import forms as ordinary
from ..sizes import LowerLength
from ..type import RaggedTensor
from .table import call, nested_rule


def _visible(func: Function, input: Any) -> Levels:
    if input._structure.hidden:
        raise not_for_levels(func, "inside per_item")
    return input._structure


@nested_rule("values")
def values(func: Function, input: Any) -> Any:
    """Inside per_item, it is the item without its batch dim."""
    levels, rows = input._structure, Batch.of(input).rows
    structure = levels.placed(0, None) if levels.hidden else levels.below
    return as_view(input, Batch(rows.view_as(rows), structure))  # hooks on the one must not see the other


@nested_rule("", RaggedTensor.with_values)
def with_values(func: Function, input: Any, values: Tensor) -> RaggedTensor:
    return ordinary.with_values(func, numbers_of(_visible(func, input).outer, input.device), values)


@nested_rule("", RaggedTensor.offsets, RaggedTensor.lengths, RaggedTensor.positions)
def of_outer_level(func: Function, input: Any) -> Any:
    return call(func, numbers_of(_visible(func, input).outer, input.device))


@nested_rule("", RaggedTensor.padding_mask)
def padding_mask(func: Function, input: Any, side: Side = "right") -> Tensor:
    lower = covered(call(func, below(input), side), _visible(func, input).outer)
    return call(RaggedTensor.to_padded_tensor, lower, True, side=side)


@nested_rule("", like=(ordinary.to_padded_tensor,))
def to_padded_tensor(
    func: Function, input: Any, padding: Number, output_size: Sequence[int] | None = None, **options: Any
) -> Tensor:
    outer, size_below = _visible(func, input).outer, None
    if output_size is not None:
        output_size = [size.padded if type(size) is LowerLength else size for size in output_size]
        size_below = [outer.total, *output_size[2:]]
    lower = call(RaggedTensor.to_padded_tensor, below(input), padding, size_below, **options)
    return call(RaggedTensor.to_padded_tensor, covered(lower, outer), padding, output_size, **options)


@nested_rule("tolist")
def tolist(func: Function, input: Any) -> list[Any]:
    edges, parts = _visible(func, input).outer.offsets(torch.device("cpu")).tolist(), call(func, below(input))
    return list(map(parts.__getitem__, itertools.starmap(slice, itertools.pairwise(edges))))


@nested_rule("", like=(dtypes.on_all_parts,))
def on_all_parts(func: Function, input: Any, *args: Any) -> Any:
    func(input._structure.outer.offsets(input.device), *args)
    return None if call(func, below(input), *args) is None else input
