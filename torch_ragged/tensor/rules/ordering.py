"""Functions that need the order of the values: medians, quantiles, searching and sampling."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..batch import Batch, first_structure, is_ragged, unwrap, widened_on_cpu, wrap
from ..blocks import lines_along
from ..checks import expected, known, require_all
from ..errors import unsupported
from ..length import Length
from ..operands import Frame
from ..registry import Function, rule
from ..reshaping import reshaped
from ..type import RaggedTensor
from .along import item_dim, topk
from .gathering import aligned, as_given
from .reductions import reduce_to_batch


class _Sorted:
    """The lines along a ragged dim, in order. An index has the shape (lines, picks, *row)."""

    def __init__(self, func: Function, batch: Batch, dim: int, least: int = 1) -> None:
        length = batch.structure.length(dim)
        length.require(length.each >= least, f"{func.__name__}: each item needs {least} rows or more")
        self.dim, (self.batch, self.offsets) = dim, lines_along(batch, dim)
        self.order = ops.argsort(self.batch.rows.detach(), self.offsets)
        self.nans = ops.sum(self.batch.rows.isnan(), self.offsets)[:, None]
        self.counts = self.offsets.diff().view(self.nans.shape[0], *[1] * (self.nans.dim() - 1))

    def picked(self, ranks: Tensor) -> tuple[Tensor, Tensor]:
        """The values with these ranks, and their indices."""
        groups = torch.arange(ranks.shape[0] + 1, device=ranks.device) * ranks.shape[1]
        indices = ops.gather(self.order, self.offsets, ranks.flatten(0, 1), groups)
        return ops.gather(self.batch.rows, self.offsets, indices, groups).view(ranks.shape), indices.view(ranks.shape)

    def reduced(self, rows: Tensor, keepdim: bool) -> Batch:
        result = Batch(rows, self.batch.structure.removed([self.dim]))
        return result.unsqueezed(self.dim) if keepdim else result


def _as_one_line(batch: Batch) -> Batch:
    return reshaped(batch, [-1]).widened(0)


def _median_ranks(func: Function, lines: _Sorted) -> Tensor:
    """A nan sorts last. The median is the first nan, if there is one."""
    real = lines.counts - lines.nans
    if func.__name__ == "median":
        return torch.where(lines.nans > 0, real, (real - 1) // 2)
    return (torch.where(real > 0, real, lines.counts) - 1) // 2


def _median_of_all(func: Function, batch: Batch) -> Tensor:
    if not batch.structure.hidden:
        return func(batch.rows)
    lines = _Sorted(func, line := _as_one_line(batch), 0)
    middle = lines.picked(_median_ranks(func, lines))[0][:, 0]
    if not middle.requires_grad:
        return lines.reduced(middle, False).result()
    # Without a dim, equal values share the gradient.
    each = ops.spread(middle.detach(), lines.offsets, line.rows.shape[0])
    number = reduce_to_batch("amax", line.with_rows(line.rows.masked_fill(line.rows != each, -math.inf)), [0])
    nan = ops.sum(line.rows.masked_fill(~line.rows.isnan(), 0), lines.offsets) / lines.nans[:, 0].clamp_min(1)
    return number.results(torch.where(middle.isnan(), nan, number.rows))


def _on_dense_dim(func: Function, batch: Batch, dim: int, keepdim: bool, *first: Any) -> Any:
    result = func(batch.rows, *first, batch.structure.rows_dim(dim), keepdim)
    return Batch(batch.rows, batch.structure if keepdim else batch.structure.removed([dim])).results(result)


def _by_rank(func: Function, lines: _Sorted, ranks: Tensor, keepdim: bool) -> Any:
    parts = [lines.reduced(part[:, 0], keepdim).result() for part in lines.picked(ranks)]
    return getattr(torch.return_types, func.__name__)(parts)


@rule("median nanmedian mode")
def middle_value(func: Function, input: RaggedTensor, dim: int | None = None, keepdim: bool = False) -> Any:
    batch, is_mode = Batch.of(input), func.__name__ == "mode"
    if dim is None and not is_mode:
        return _median_of_all(func, batch)
    if batch.is_dense(dim := item_dim(func, input, -1 if dim is None else dim)):
        return _on_dense_dim(func, batch, dim, keepdim)
    if is_mode:
        raise unsupported(func, "along a ragged dim")
    lines = _Sorted(func, batch, dim)
    return _by_rank(func, lines, _median_ranks(func, lines), keepdim)


@rule("kthvalue", takes_lengths=True)
def kthvalue(func: Function, input: RaggedTensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    if not is_ragged(input):
        raise unsupported(func, "of a dense tensor")
    batch, dim = Batch.of(input), item_dim(func, input, dim)
    if batch.is_dense(dim) and type(k) is not Length:
        return _on_dense_dim(func, batch, dim, keepdim, k)
    batch = batch.widened(dim)
    k = k if type(k) is Length else Length.repeated(batch.structure.items, k)
    length = batch.structure.length(dim)
    each = k.on(length.each.device)
    length.require((each >= 1) & (each <= length.each), f"kthvalue: k is {k}, which is out of range")
    lines = _Sorted(func, batch, dim)
    ranks = Frame.of(lines.reduced(lines.nans[:, 0], False)).rows_of_number(k.on(input.device) - 1)
    return _by_rank(func, lines, ranks[:, None].expand_as(lines.nans), keepdim)


def _quantiles(func: Function, lines: _Sorted, q: Tensor, interpolation: str) -> Tensor:
    last, q = lines.counts - 1, q.view(-1, *[1] * (lines.nans.dim() - 2))
    if func.__name__ == "quantile":
        ranks = torch.where(lines.nans > 0, last, q * last)
    else:
        ranks = (q * (last - lines.nans)).clamp_min(0)
    rounding = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
    if interpolation in rounding:
        return lines.picked(rounding[interpolation](ranks).long())[0]
    below, above = lines.picked(ranks.long())[0], lines.picked(ranks.ceil().long())[0]
    return below.lerp(above, 0.5 if interpolation == "midpoint" else ranks - ranks.long())


@rule("quantile nanquantile")
def quantile(
    func: Function, input: Any, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    if is_ragged(q):
        raise unsupported(func, "with a q that differs by item")
    batch, rank, has_several = Batch.of(input), input.dim(), isinstance(q, Tensor) and q.dim() > 0
    batch = batch.with_rows(widened_on_cpu(batch.rows))
    func(batch.rows.new_zeros(1), q, interpolation=interpolation)  # raises as torch does
    if dim is None and not batch.structure.hidden:
        return func(batch.rows.reshape(-1, *[1] * (rank - 1)), q, None, keepdim, interpolation=interpolation)
    batch, own = (_as_one_line(batch), 0) if dim is None else (batch, item_dim(func, input, dim))
    if batch.is_dense(own):
        rows = func(batch.rows, q, batch.structure.rows_dim(own), interpolation=interpolation)
        rows = rows.movedim(0, 1) if has_several else rows[:, None]
    else:
        lines = _Sorted(func, batch, own)
        rows = _quantiles(func, lines, torch.as_tensor(q, dtype=batch.rows.dtype, device=input.device), interpolation)
        batch = lines.batch
    result = Batch(rows, batch.structure.removed([own]).inserted(0))
    for kept in (range(rank) if dim is None else [own]) if keepdim else ():
        result = result.unsqueezed(kept + 1)
    return (result if has_several else result.squeezed([0])).result()


def searched(table: Tensor, offsets: Tensor, wanted: Tensor, wanted_offsets: Tensor, right: bool) -> Tensor:
    """``searchsorted`` along the rows of each item. A stable sort of both counts the entries before each value."""
    parts, groups = [wanted.detach(), table.detach()], [wanted_offsets, offsets]
    marks = [torch.full(part.shape[:1], part is parts[1], device=part.device) for part in parts]
    step = -1 if right else 1
    both, joined = ops.cat_items(parts[::step], groups[::step])
    order, in_table = ops.argsort(both, joined), ops.cat_items(marks[::step], groups[::step])[0]
    trailing = [1] * (both.dim() - 1)
    in_table = in_table.view(in_table.shape[0], *trailing).expand_as(order)
    before = ops.cumsum(ops.gather(in_table, joined, order, joined), joined)
    starts = ops.spread(joined[:-1], joined, both.shape[0]).view(both.shape[0], *trailing)
    counts = torch.empty_like(before).scatter(0, order + starts, before)
    return ops.take_steps(counts, joined, wanted_offsets, offsets.diff() if right else None, 1, wanted.shape[0])


@rule("searchsorted")
def searchsorted(
    func: Function,
    sorted_sequence: Any,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Tensor:
    options: dict[str, Any] = {"out_int32": out_int32, "right": right, "side": side}
    if not is_ragged(sorted_sequence) and sorted_sequence.dim() == 1 and not is_ragged(sorter):
        return wrap(func(sorted_sequence, unwrap(input).contiguous(), sorter=sorter, **options), input._structure)
    if sorter is not None or not isinstance(input, Tensor) or side not in (None, "right", None if right else "left"):
        raise unsupported(func, "with a sorter, of a number, or with this side,")
    if sorted_sequence.dim() == 1 and input.dim() != 1:
        given = Batch.of(input) if is_ragged(input) else Batch.of_dense(input, first_structure(sorted_sequence))
        found = searchsorted(func, sorted_sequence, reshaped(given, [-1]).result(), **options)
        return reshaped(Batch.of(found), given.sizes()).result()
    (table, wanted), dim = aligned(func, -1, sorted_sequence, input)
    if table.is_dense(dim):
        return wanted.results(func(table.rows.contiguous(), wanted.rows.contiguous(), **options))
    if not all(expected(a == b) for a, b in zip(table.rows.shape[1:], wanted.rows.shape[1:], strict=True)):
        raise RuntimeError(f"searchsorted: {tuple(sorted_sequence.shape)} does not fit {tuple(input.shape)}.")
    offsets = [batch.structure.line_offsets(1, batch.rows.device) for batch in (table, wanted)]
    counts = searched(table.rows, offsets[0], wanted.rows, offsets[1], right or side == "right")
    return as_given(wanted.with_rows(counts.int() if out_int32 else counts), input, dim)


@rule("bucketize")
def bucketize(func: Function, input: Any, boundaries: Any, **options: Any) -> Tensor:
    if boundaries.dim() != 1 + (is_ragged(boundaries) and not boundaries._structure.hidden):
        raise RuntimeError(f"bucketize: the boundaries must be a vector, but have shape {tuple(boundaries.shape)}.")
    return searchsorted(torch.searchsorted, boundaries, input, **options)


@rule("multinomial")
def multinomial(
    func: Function, input: RaggedTensor, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    batch, dim = Batch.of(input), item_dim(func, input, -1)
    if input.dim() > 2 or num_samples < 1 or not input.is_floating_point():
        raise RuntimeError(f"multinomial: cannot draw {num_samples} from {input.dtype} of shape {tuple(input.shape)}.")
    if batch.is_dense(dim):
        drawn = func(batch.rows.flatten(0, -2), num_samples, replacement, generator=generator)
        return batch.results(drawn.unflatten(0, batch.rows.shape[:-1]))
    batch, offsets = lines_along(batch, dim)
    weights = batch.rows.detach().double()
    sums = ops.sum(weights, offsets)
    is_valid = sums.isfinite() & (sums > 0) & ops.all(weights >= 0, offsets)
    fault = "multinomial: the weights must be finite and not negative, and have a sum above 0"
    require_all(is_valid.flatten(), fault, lambda line: f"row {line} has not")
    if not replacement or known(num_samples == 1):  # the winners of a race, in which each time is exponential
        times = torch.empty_like(weights).exponential_(generator=generator)
        return topk(torch.topk, batch.results(weights / times), num_samples, dim).indices
    running = ops.cumsum(weights, offsets)
    ends = ops.select(running, offsets, -1)[:, None]
    shape = ends.shape[0], num_samples, *ends.shape[2:]
    points = torch.rand(shape, dtype=ends.dtype, device=ends.device, generator=generator) * ends
    groups = torch.arange(ends.shape[0] + 1, device=ends.device) * num_samples
    drawn = searched(running, offsets, points.flatten(0, 1), groups, right=True).view(shape)
    structure = batch.structure.with_levels(batch.structure.dims[:-1])
    return Batch(drawn.movedim(1, structure.rows_dim(dim)), structure).result()
