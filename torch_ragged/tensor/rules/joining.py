"""Joining and padding, on the batch, a ragged dim or a dense dim."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..._private import builtin_pad
from ...ops._common import Number
from ..arguments import has_numbers
from ..batch import Batch, first_structure, is_ragged, widened_on_cpu
from ..blocks import lines_along, shifted, with_last
from ..checks import expected, known, wrapped_dim
from ..errors import unsupported
from ..functions import as_ours
from ..items import joined
from ..keys import indexed
from ..length import Length, Size, at_least, at_most
from ..number import Items
from ..operands import Frame, common_structure
from ..registry import Function, rule
from ..structure import Structure
from .along import item_dim
from .pointwise import calculate
from .reshape import per_item_view


def _as_operand(x: Any, frame: Frame, dim: int) -> Batch:
    """``x`` with the ragged dims of ``frame``, and with its own size on ``dim``. Nothing is broadcast."""
    structure = frame.structure
    if not is_ragged(x):
        spans = [d for d in structure.special_dims if structure.hidden or not expected(x.shape[d] == structure.form[d])]
        if spans and (structure.hidden or not all(known(x.shape[d] == 1) for d in spans)):
            raise unsupported("cat", f"with a dense tensor of shape {tuple(x.shape)}, which does not cover all rows,")
        return Batch(frame.all_rows_of(x), structure)
    batch = Batch.of(x)
    own = batch.structure
    if own.batch_dim != structure.batch_dim or sorted(set(own.dims) - {dim}) != sorted(structure.dims):
        raise RuntimeError(
            f"cat: a tensor of shape {tuple(batch.sizes())} does not have the ragged dims of the others."
        )
    for d in structure.dims:
        structure.length(d).require_same(own.length(d))
    if not expected(own.items.count == structure.items.count):
        raise RuntimeError(f"cat: the batches have {structure.items.count} and {own.items.count} items.")
    return with_last(batch, [*structure.dims, *[dim] * (dim in own.dims)])


def concatenated(tensors: Sequence[Any], dim: int) -> Batch:
    """Within each item."""
    structures = [x._structure for x in tensors if is_ragged(x)]
    others = [own.with_levels([d for d in own.dims if d != dim]) if dim in own.dims else own for own in structures]
    frame = Frame(common_structure(others), tensors[0].dim())
    parts = [_as_operand(x, frame, dim) for x in tensors]
    if all(part.is_dense(dim) for part in parts):
        return Batch(ops.cat([part.rows for part in parts], frame.structure.rows_dim(dim)), frame.structure)
    parts = [part.widened(dim) for part in parts]
    device = parts[0].rows.device
    rows, _ = ops.cat_items([part.rows for part in parts], [part.structure.line_offsets(1, device) for part in parts])
    sizes = [part.structure.length(dim) for part in parts]
    length = functools.reduce(operator.add, [size if size.constant is None else size.constant for size in sizes])
    length = length if isinstance(length, Length) else Length.repeated(frame.structure.items, length)
    structure = frame.structure.with_levels([*frame.structure.dims, dim], {dim: length})
    structure.count.note_total(rows.shape[0])
    return Batch(rows, structure)


@rule("cat concat concatenate", torch.ops.ragged.cat, torch.ops.ragged.cat.default)
def cat(func: Function, tensors: Sequence[Any], dim: int = 0) -> Tensor:
    tensors = list(map(as_ours, tensors))
    kept = [x for x in tensors if is_ragged(x) or x.dim() != 1 or not known(x.shape[0] == 0)]
    structure, rank = first_structure(*kept), next(filter(is_ragged, kept)).dim()
    dim = wrapped_dim(dim, rank)
    for i, x in enumerate(kept):
        if x.dim() != rank or rank == 0 or (is_ragged(x) and x._structure.batch_dim != structure.batch_dim):
            raise RuntimeError(f"cat: tensor {i} of shape {tuple(x.shape)} does not fit a ragged one of {rank} dims.")
    if dim == structure.batch_dim:
        result = joined([Batch.of(x) if is_ragged(x) else _dense_items(x, dim) for x in kept])
    else:
        result = concatenated(kept, dim)
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in (tensors if structure.hidden else kept)])
    return result.with_rows(result.rows.to(dtype)).result()


def _dense_items(x: Tensor, batch_dim: int) -> Batch:
    return Batch(x.movedim(batch_dim, 0), Structure(Items(x.shape[batch_dim], x.device), batch_dim=batch_dim))


@rule("stack")
def stack(func: Function, tensors: Sequence[Any], dim: int = 0) -> Tensor:
    dim = wrapped_dim(dim, tensors[0].dim() + 1)
    ragged_dims = {tuple(sorted(x._structure.dims)) for x in tensors if is_ragged(x)}
    if len(ragged_dims) > 1:
        raise unsupported(func, "of tensors that are ragged on different dims")
    return cat(func, [Batch.of(x).unsqueezed(dim).result() if is_ragged(x) else x.unsqueeze(dim) for x in tensors], dim)


@rule("diff")
def diff(func: Function, input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    parts = [x for x in (prepend, input, append) if x is not None]
    dim = item_dim(func, next(filter(is_ragged, parts)), dim)
    if n < 1:
        raise unsupported(func, f"with n={n}")
    batch = concatenated(parts, dim) if len(parts) > 1 else Batch.of(input)
    for _ in range(n):
        later, earlier = indexed(batch, dim, slice(1, None)), indexed(batch, dim, slice(None, -1))
        batch = calculate(torch.logical_xor if batch.rows.dtype == torch.bool else torch.sub, later, earlier)
    return batch.result()


def _pads_by_dim(func: Function, batch: Batch, pad: Sequence[Size]) -> dict[int, tuple[Any, Any]]:
    pad, rank = list(pad), batch.dim()
    if len(pad) % 2 or len(pad) > 2 * rank:
        raise RuntimeError(f"pad must hold two numbers for each of at most {rank} dims, but is {tuple(pad)}.")
    pairs = {rank - 1 - i // 2: (pad[i], pad[i + 1]) for i in range(0, len(pad), 2)}
    pairs = {d: pair for d, pair in pairs.items() if has_numbers(pair) or not all(known(n == 0) for n in pair)}
    if batch.structure.batch_dim in pairs:
        raise unsupported(func, "of the batch dim")
    return pairs


def _with_length(batch: Batch, dim: int, length: Any) -> tuple[Structure, Tensor]:
    """The structure after ``dim``, which is the last ragged one, gets ``length``, and the offsets of its lines."""
    structure = batch.structure.with_length(dim, length.as_size("pad"))
    return structure, structure.line_offsets(1, batch.rows.device)


def padded_along(batch: Batch, dim: int, left: Size, right: Size, value: Number) -> Batch:
    batch = batch.widened(dim)
    size = batch.structure.length(dim)
    (size + at_most(left, 0) + at_most(right, 0)).as_size("pad: an item has too few rows to crop, and")
    return shifted(batch, dim, left, (size + (left + right)).as_size("pad"), value)


@rule("constant_pad_nd", torch.ops.ragged.constant_pad_nd, torch.ops.ragged.constant_pad_nd.default, takes_lengths=True)
def constant_pad_nd(func: Any, input: Any, pad: Sequence[Size], value: Number = 0) -> Tensor:
    if has_numbers(value):
        raise unsupported(func, "with a length as the value")
    batch = Batch.of(per_item_view(input, pad))
    pairs = _pads_by_dim(func, batch, pad)
    ragged = {d: pair for d, pair in pairs.items() if d in batch.structure.dims or has_numbers(pair)}
    if len(ragged) < len(pairs) or not pairs:
        dense = [d for d in reversed(range(batch.dim())) if batch.is_dense(d)]
        amounts = [n for d in dense for n in ((0, 0) if d in ragged else pairs.get(d, (0, 0)))]
        batch = batch.with_rows(ops.constant_pad_nd(batch.rows, amounts, value))
    for dim, (left, right) in ragged.items():
        batch = padded_along(batch, dim, left, right, value)
    return batch.result()


def extended(batch: Batch, dim: int, left: int, right: Size, mode: str) -> Batch:
    """Padded with its own rows. An empty item has none to repeat, and stays empty."""
    was_dense = batch.is_dense(dim) and type(right) is not Length
    batch, offsets = lines_along(batch.widened(dim), dim)
    size = batch.structure.length(dim)
    if type(left) is Length or left < 0 or (type(right) is not Length and right < 0):
        raise unsupported("pad", f"in mode '{mode}' by {(left, right)}")
    right = right.as_size("pad") if type(right) is Length else right
    least = 1 if mode == "replicate" else at_least(at_least(right, left) + (mode == "reflect"), 1)
    enough = size.each >= (least.on(size.each.device) if type(least) is Length else least)
    size.require(enough | (size.each == 0), f"pad: mode '{mode}' needs {least} rows")
    structure, new_offsets = _with_length(batch, dim, size + at_most(size, 1) * (left + right))
    result = Batch(ops.extend_items(batch.rows, offsets, new_offsets, left, mode, structure.total), structure)
    return result.narrowed(size.constant + left + right) if was_dense else result


def _as_size(amount: Any) -> Any:
    """torch takes a tensor without dims for a number."""
    if not isinstance(amount, Tensor) or amount.dim() > 0 or amount.is_floating_point():
        return amount
    return Length(amount._structure.items, Batch.of(amount).rows.long().clone()) if is_ragged(amount) else amount.item()  # type: ignore[attr-defined]


@rule("pad", builtin_pad, takes_lengths=True)
def pad(func: Function, input: Any, pad: Sequence[Size], mode: str = "constant", value: Any = None) -> Tensor:
    pad = list(map(_as_size, pad))
    if mode == "constant":
        return constant_pad_nd(func, input, pad, 0 if value is None else value)
    batch = Batch.of(per_item_view(input, pad))
    if value or not 1 <= batch.dim() - len(pad) // 2 <= 2:
        raise RuntimeError(f"pad: mode '{mode}' takes no value, and pads all but the first one or two dims.")
    pairs = _pads_by_dim(func, batch, pad)
    if mode != "circular" and (mode, len(pad)) != ("reflect", 6):  # autocast leaves those two alone
        batch = batch.with_rows(widened_on_cpu(batch.rows))
    for dim, (left, right) in pairs.items():
        batch = extended(batch, dim, left, right, mode)
    return (batch if pairs else batch.with_rows(batch.rows.clone())).result()
