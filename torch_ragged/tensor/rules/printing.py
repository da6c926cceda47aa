"""The printed form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._private import is_compiling
from ..batch import Batch
from ..items import item_at
from ..levels import Levels
from ..number import HOST
from ..registry import Function, rule
from ..type import RaggedTensor

PRINTED_ITEMS, PRINTED_ELEMENTS = 6, 60


@rule("__repr__ __format__")
def describe(func: Function, input: RaggedTensor, *_: Any, **__: Any) -> str:
    rows, structure = input._rows, input._structure
    count, dims = structure.items.count, sorted(structure.dims)
    header = f"shape={tuple(input.shape)}, ragged_dim={dims[0] if len(dims) == 1 else tuple(dims)}, dtype={input.dtype}"
    if not rows.is_cpu:
        header += f", device='{input.device}'"
    if input.requires_grad:
        header += ", requires_grad=True"
    if structure.batch_dim or rows.is_meta or type(rows) is not Tensor or is_compiling():
        return f"RaggedTensor(..., {header})"
    if input._source is not None and not structure.items.are_stale:
        input._source.refresh()
    batch, outer = Batch(rows.detach(), structure), structure.all[-1]
    shown, stale = _shown(count), structure.items.are_stale
    items = ["..." if i is None else "?" if stale else _printed_item(batch, i, "  ") for i in shown]
    sizes = [outer.length(d).tolist() for d in sorted(outer.dims)]
    lengths = ["..." if i is None else " x ".join(str(each[i]) for each in sizes) for i in shown]
    body = "".join(f"  {item},\n" for item in items)
    return f"RaggedTensor([\n{body}], lengths=[{', '.join(lengths)}], {header})"


def _shown(count: int) -> Sequence[int | None]:
    half = PRINTED_ITEMS // 2
    return range(count) if count <= PRINTED_ITEMS else [*range(half), None, *range(count - half, count)]


def _printed_item(batch: Batch, index: int, indent: str) -> str:
    if not isinstance(levels := batch.structure, Levels):
        return _printed(item_at(batch, index), indent)
    first, last = levels.outer.offsets(HOST)[index : index + 2].tolist()
    lower = Batch(batch.rows, levels.below)
    parts = ["..." if i is None else _printed_item(lower, first + i, indent + " ") for i in _shown(last - first)]
    return "[" + f",\n {indent}".join(parts) + "]"


def _printed(item: Tensor, indent: str) -> str:
    numbers = item.cpu().resolve_conj().resolve_neg()
    numbers = numbers.to(torch.cdouble if item.is_complex() else torch.double if item.is_floating_point() else None)
    return np.array2string(
        numbers.numpy(), precision=4, separator=", ", threshold=PRINTED_ELEMENTS, edgeitems=2, prefix=indent
    )
