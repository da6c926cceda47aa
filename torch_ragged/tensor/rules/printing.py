"""The printed form."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._private import is_compiling
from ..batch import Batch
from ..items import item_at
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
    half = PRINTED_ITEMS // 2
    shown = range(count) if count <= PRINTED_ITEMS else [*range(half), None, *range(count - half, count)]
    batch = Batch(rows.detach(), structure)
    items = ["..." if i is None else "?" if structure.items.are_stale else _printed(item_at(batch, i)) for i in shown]
    lengths = ["..." if i is None else " x ".join(str(structure.length(d).tolist()[i]) for d in dims) for i in shown]
    body = "".join(f"  {item},\n" for item in items)
    return f"RaggedTensor([\n{body}], lengths=[{', '.join(lengths)}], {header})"


def _printed(item: Tensor) -> str:
    numbers = item.cpu().resolve_conj().resolve_neg()
    numbers = numbers.to(torch.cdouble if item.is_complex() else torch.double if item.is_floating_point() else None)
    return np.array2string(
        numbers.numpy(), precision=4, separator=", ", threshold=PRINTED_ELEMENTS, edgeitems=2, prefix="  "
    )
