"""Distinct values, histograms and the places of true values, within each item."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..batch import Batch, is_ragged
from ..blocks import coordinates, per_row, reordered
from ..errors import unsupported
from ..length import Length
from ..registry import Function, rule
from ..reshaping import reshaped
from ..structure import Structure
from ..type import RaggedTensor
from .along import item_dim


def _as_one_line(func: Function, batch: Batch) -> Batch:
    if batch.structure.batch_dim:
        raise unsupported(func, "unless the batch is dim 0")
    return reshaped(batch.item(), [-1]).widened(0).with_batch(batch.structure.batch_dim)


def _kept(batch: Batch, keep: Tensor) -> Batch:
    rows, offsets = ops.keep_rows(batch.rows, batch.offsets(), keep)
    length = Length.of_offsets(batch.structure.items, offsets, None, rows.shape[0])
    return Batch(rows, batch.structure.with_length(batch.structure.dims[0], length))


@rule("unique unique_consecutive")
def unique(
    func: Function,
    input: RaggedTensor,
    *,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Each item has its own distinct values, also outside per_item."""
    given, sorts = Batch.of(input), func.__name__ == "unique"
    if dim is not None and (sorts or given.structure.dims != (item_dim(func, input, dim),)):
        raise unsupported(func, "along this dim")
    line = _as_one_line(func, given) if dim is None else given
    rows, offsets, total = line.rows.detach(), line.offsets(), line.rows.shape[0]
    rows, order = ops.sort(rows, offsets) if sorts else (rows, None)
    differs = (rows != ops.roll(rows, offsets, 1))[..., None].flatten(1).any(1)
    starts = differs | (line.structure.count.positions(rows.device) == 0)
    values = _kept(line.with_rows(rows), starts)
    results, batch_dim = [values.result()], None if given.structure.hidden else 0

    def vector(rows: Tensor, length: Length) -> Batch:
        return Batch(rows, Structure(length.items, (length,), (0,), None))

    if return_inverse:
        runs = ops.cumsum(starts, offsets) - 1
        runs = runs if order is None else ops.gather(runs, offsets, ops.argsort(order, offsets), offsets)
        inverse = vector(runs, line.structure.count)
        results.append(
            (reshaped(inverse, given.item().sizes()) if dim is None else inverse).with_batch(batch_dim).result()
        )
    if return_counts:
        counts = offsets.new_zeros(values.rows.shape[0], dtype=torch.int64)
        counts = counts.scatter_add(0, starts.cumsum(0) - 1, counts.new_ones(total))
        results.append(vector(counts, values.structure.count).with_batch(batch_dim).result())
    return tuple(results) if len(results) > 1 else results[0]


@rule("nonzero argwhere")
def nonzero(func: Function, input: RaggedTensor, *, as_tuple: bool = False) -> Any:
    if not input._structure.hidden or input.dim() == 0:
        raise unsupported(func)
    line = _as_one_line(func, batch := Batch.of(input))
    found = _kept(line.with_rows(coordinates(line.structure, 0, line.rows)), line.rows != 0)
    rest, columns = found.rows, []
    for size in reversed(batch.sizes()[1:]):
        size = per_row(size, found.structure, rest)
        columns.append(rest % size)
        rest = rest // size
    columns = [rest, *reversed(columns)]
    return found.results(tuple(columns) if as_tuple else torch.stack(columns, 1))


@rule("histc")
def histc(func: Function, input: RaggedTensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    batch = Batch.of(input)
    if not batch.structure.hidden:
        return func(batch.rows, bins, min, max)
    if min >= max:
        raise unsupported(func, "without a range")
    func(batch.rows.new_zeros(1), bins, min, max)  # raises as torch does
    line = _as_one_line(func, batch)
    values, count = line.rows.detach(), batch.structure.items.count
    inside = (values >= min) & (values <= max)
    own = ((values.masked_fill(~inside, min) - min) * bins / (max - min)).long().clamp_max(bins - 1)
    places = ops.item_ids(line.offsets(), values.shape[0]) * bins + own
    counts = places.new_zeros(count * bins).scatter_add(0, places, inside.long())
    return Batch(counts.view(count, bins).to(input.dtype), batch.structure.removed(range(input.dim()))).result()


@rule("", torch._grouped_mm)
def grouped_mm(func: Function, input: Any, mat2: Any, offs: Any = None, **options: Any) -> Tensor:
    """A mixture of experts. Each item's rows are sorted by expert, and one product serves those of all items."""
    operands: list[Any] = [input, mat2, offs, options.get("bias")]
    given = [is_ragged(x) and x._structure.hidden for x in operands]
    if given != [True, False, True, False] or input._structure.dims != (0,) or (input.dim(), mat2.dim()) != (2, 3):
        raise unsupported(func, "other than of ragged rows by shared matrices")
    batch, ends = Batch.of(input), reordered(Batch.of(offs), []).rows
    positions = batch.structure.count.positions(input.device)
    experts = (ops.spread(ends, batch.offsets(), positions.shape[0]) <= positions[:, None]).sum(1)
    order = experts.argsort(stable=True)
    products = func(batch.rows[order], mat2, ends.sum(0, dtype=ends.dtype), **options)
    return batch.results(products[ops.invert_permutation(order)])
