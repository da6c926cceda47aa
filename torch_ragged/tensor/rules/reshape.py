"""Reshaping, expanding and repeating. A ragged dim is given as ``x.size(dim)`` or as -1."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._private import shares_memory, with_rules
from ..aliasing import as_view, dense_view, shared_by_items, view_of
from ..arguments import has_numbers, leaves
from ..batch import Batch, is_ragged, unwrap, wrap
from ..blocks import repeated_rows
from ..checks import expected, known, wrapped_dim
from ..errors import WAYS_OUT, unsupported
from ..length import Length, Size, product
from ..number import Number
from ..operands import Frame
from ..registry import Function, rule
from ..reshaping import filled, is_free, reshaped
from ..sizes import given_sizes
from ..strides import REPEATED, after_reshape, is_single, item_sizes, levels_of, with_levels, without_singles
from ..structure import Folded, Structure
from ..type import RaggedTensor
from .dtypes import view_as_dtype


def per_item_view(input: Any, *others: Any) -> RaggedTensor:
    """Inside per_item, a tensor that the items share may meet a length."""
    if is_ragged(input):
        return input
    found = next(leaf for leaf in leaves(others) if isinstance(leaf, Number) or is_ragged(leaf))
    items = found.items if isinstance(found, Number) else found._structure.items
    if not items.hidden:
        raise RuntimeError(f"A dense tensor cannot take a size that differs by item. {WAYS_OUT}")
    return shared_by_items(input, items)


def _reshape_items(input: RaggedTensor, sizes: list[Size], batch_dim: int | None, must_view: bool = False) -> Any:
    """``sizes`` are those of one item."""

    def take(batch: Batch) -> Batch:
        return reshaped(batch.item(), sizes).with_batch(batch_dim)

    return _as_in_dense_code(input, view_of(input, take), must_view)


def _as_in_dense_code(input: RaggedTensor, view: Any, must_view: bool) -> Any:
    """``view``, a reshape of ``input``, or a copy of it if that is what dense code would give."""
    if input._levels is None or not is_ragged(view):
        return view
    levels = after_reshape(input, item_sizes(view))
    if levels is not None or must_view:
        return with_levels(view, levels)
    batch = Batch.of(view)
    return batch.results(batch.rows.clone() if shares_memory(batch.rows, input._rows) else batch.rows)


def _without_batch(input: RaggedTensor, row: list[Size], must_view: bool) -> Tensor:
    """The rows of all items as one dense tensor, which remembers them."""
    if any(type(size) is Length or is_free(size) for size in row):
        raise unsupported("reshape", f"to rows of shape {tuple(row)}")
    flat = _reshape_items(input, [-1, *row], 0, must_view)
    return dense_view(Batch.of(flat).rows, flat._source, Folded(flat._structure.count))


def _free_row_size(input: RaggedTensor, first: Size, row: list[Size]) -> list[Size]:
    """Works out the -1 of ``view(B * T, -1)``."""
    sizes = input._structure.sizes(input._rows)
    if not any(map(is_free, row)):
        return row
    whole = product(sizes) if type(first) is Length else input._rows.numel()
    given = [size for size in row if not is_free(size)]
    if type(first) is Length:
        free = filled([whole], [first, *given, -1])[-1]
    else:
        free = whole // max(first * math.prod(given), 1)
    return [free if is_free(size) else size for size in row]


def _row_shape(input: RaggedTensor, sizes: list[Size]) -> list[Any] | None:
    """For the commonest reshape, which changes only the dims after the ragged ones: the new shape of the rows."""
    structure, rows = input._structure, input._rows
    leading = structure.leading
    if type(rows) is not Tensor or len(sizes) < leading or len(structure.dims) != 1 or rows.numel() == 0:
        return None
    old, tail = structure.sizes(rows), sizes[leading:]
    if any(type(size) is not int for size in tail):
        return None
    for own, size in zip(old[:leading], sizes, strict=False):
        keeps = size is own or (type(size) is int and (size == own if type(own) is int else size == -1))
        if not keeps or (size is not own and type(own) is Length and math.prod(tail) != math.prod(old[leading:])):
            return None
    return [*rows.shape[: 1 + leading - len(structure.special_dims)], *tail]


@rule("view reshape", takes_lengths=True)
def reshape(func: Function, input: Any, *args: Any, **kwargs: Any) -> Tensor:
    sizes = given_sizes(args, kwargs)
    if len(sizes) == 1 and isinstance(sizes[0], torch.dtype):
        return view_as_dtype(func, input, sizes[0])
    input, must_view = per_item_view(input, sizes), func is Tensor.view
    structure = input._structure
    if (row := _row_shape(input, sizes)) is not None:
        rows = unwrap(input)
        if shares_memory(result := rows.reshape(row), rows):
            return _as_in_dense_code(input, as_view(input, Batch(result, structure)), must_view)
    if structure.batch_dim is None:
        return _reshape_items(input, sizes, None, must_view)
    count, place = structure.items.count, structure.batch_dim
    if place > 0:
        keeps_order = structure.special_dims == [0, 1] and len(sizes) > 1 and type(sizes[1]) is not Length
        if not keeps_order or not known(sizes[1] == count) or not (is_free(sizes[0]) or sizes[0] is structure.count):
            raise unsupported(func, "that mixes the batch with the dims before it")
        return _reshape_items(input, [structure.count, *sizes[2:]], 1, must_view)
    if not sizes:
        raise unsupported(func, "to no dims")
    first, *rest = sizes
    is_batch = type(first) is not Length and known(first == count)
    if (is_batch or is_free(first)) and has_numbers(rest):
        return _reshape_items(input, rest, 0, must_view)
    if is_batch and rest and (any(map(is_free, rest)) or not _are_all_rows(input, sizes)):
        return _reshape_items(input, rest, 0, must_view)
    if is_free(first):
        return _without_batch(input, rest, must_view)
    rest = _free_row_size(input, first, rest)
    if type(first) is Length:
        product([first, *rest]).require_same(product(structure.sizes(input._rows)))
    elif not _are_all_rows(input, [first, *rest]):
        raise unsupported(func, f"from {tuple(input.shape)} to {tuple(sizes)}, which mixes items or counts padding,")
    return _without_batch(input, rest, must_view)


def _are_all_rows(input: RaggedTensor, sizes: list[Any]) -> bool:
    """Whether ``sizes`` holds all real elements, and is no shape that each item has."""
    count = input._structure.count
    return known(math.prod(sizes) == input._rows.numel()) and (
        sizes[0] != count.items.count or count.common_value() is None
    )


def viewed_back(rows: Tensor, count: Length, sizes: list[Size]) -> Batch:
    """``rows`` has ``count`` rows for each item. ``sizes`` are those of one item."""
    if not expected(rows.shape[0] == count.total):
        raise RuntimeError(
            f"A dense tensor of {rows.shape[0]} rows cannot be viewed as a batch of {count.total}. {WAYS_OUT}"
        )
    return reshaped(Batch(rows, Structure(count.items, (count,), (0,), None)), sizes).with_batch(0)


@rule("view_as reshape_as")
def reshape_as(func: Function, input: Tensor, other: Any) -> Tensor:
    sizes = other._structure.sizes(other._rows) if is_ragged(other) else other.shape
    if is_ragged(input) or other._structure.hidden:
        return reshape(Tensor.view if func is Tensor.view_as else Tensor.reshape, input, sizes)
    if other._structure.dims != (1,) or other._structure.batch_dim != 0:
        raise unsupported(func, "of a dense tensor, unless the batch is (B, T, ...),")
    return wrap(input.reshape(other._rows.shape), other._structure)


@rule("flatten ravel")
def flatten(func: Any, input: RaggedTensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, end = wrapped_dim(start_dim, input.dim()), wrapped_dim(end_dim, input.dim())
    structure, sizes = input._structure, input._structure.sizes(input._rows)
    if start > end:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    if start == end and sizes:
        return input
    place = structure.batch_dim
    if place is not None and start <= place <= end:
        if place > 0 or structure.leading > end + 1:
            raise unsupported(func, "of the batch, unless it comes first and takes all ragged dims with it,")
        return _without_batch(input, sizes[end + 1 :], must_view=False)
    sizes[start : end + 1] = [product(sizes[start : end + 1])]
    if place is not None:
        del sizes[place := place - (end - start) * (place > end)]
    return _reshape_items(input, sizes, place)


@rule("unflatten", takes_lengths=True)
def unflatten(func: Any, input: Any, dim: int, sizes: Any) -> RaggedTensor:
    input, parts = per_item_view(input, sizes), list(sizes)
    structure, dim = input._structure, wrapped_dim(dim, input.dim())
    if dim == structure.batch_dim:
        raise unsupported(func, "of the batch")
    if dim not in structure.dims and not has_numbers(parts):
        rows = torch.unflatten(unwrap(input), structure.rows_dim(dim), parts)
        return _as_in_dense_code(input, as_view(input, Batch(rows, structure.inserted(dim, len(parts) - 1))), True)
    shape, place = structure.sizes(input._rows), structure.batch_dim
    shape[dim : dim + 1] = filled([shape[dim]], parts)
    if place is not None:
        del shape[place := place + (len(parts) - 1) * (place > dim)]
    return _reshape_items(input, shape, place, must_view=True)


def _with_rank(func: Function, batch: Batch, rank: int) -> Batch:
    if rank < batch.dim() or (rank > batch.dim() and batch.structure.batch_dim is not None):
        raise unsupported(func, f"from {batch.dim()} dims to {rank}")
    return batch.with_rank(rank)


def _made_ragged(batch: Batch, lengths: dict[int, Length]) -> Batch:
    """Repeats dense dims of size 1 to these lengths."""
    structure = batch.structure
    target = structure.with_levels(sorted([*structure.dims, *lengths]), lengths)
    return Batch(
        repeated_rows(batch.with_rows(batch.rows.squeeze([structure.rows_dim(d) for d in lengths])), target), target
    )


@rule("expand broadcast_to", takes_lengths=True)
def expand(func: Any, input: Any, *args: Any, implicit: bool = False, **kwargs: Any) -> RaggedTensor:
    sizes = given_sizes(args, kwargs)
    input = per_item_view(input, sizes)
    levels = (None,) * (len(sizes) - input.dim()) + levels_of(input)
    if len(sizes) != input.dim():
        input = view_of(input, lambda batch: _with_rank(func, batch, len(sizes)))
    before = item_sizes(input)
    structure, old, lengths = input._structure, input._structure.sizes(input._rows), {}
    singles = [
        d for d in structure.dims if not is_free(sizes[d]) and sizes[d] is not old[d] and known(old[d].padded == 1)
    ]
    for dim in singles:
        old[dim].require(old[dim].each == 1, "expand: only a dim of size 1 can grow")
        old[dim] = 1
    for dim, (have, want) in enumerate(zip(old, sizes, strict=True)):
        if is_free(want):
            continue
        if type(have) is Length and type(want) is Length:
            have.require_same(want)
        elif type(want) is Length and dim != structure.batch_dim and known(have == 1):
            lengths[dim] = want.as_size("expand")
        elif (
            type(want) is Length or type(have) is Length or (dim == structure.batch_dim and not expected(have == want))
        ):
            raise unsupported(func, f"from {tuple(old)} to {tuple(sizes)}, which changes the batch or a ragged dim,")

    def with_new_lengths(batch: Batch) -> Batch:
        for dim in singles:
            batch = batch.squeezed([dim]).unsqueezed(dim)
        return _made_ragged(batch, lengths) if lengths else batch

    if lengths or singles:
        input = view_of(input, with_new_lengths)
    if not is_ragged(input):
        with with_rules():
            return input.expand(sizes)
    dense = [size for d, size in enumerate(sizes) if d not in input._structure.special_dims]
    view = view_of(input, lambda batch: batch.with_rows(batch.rows.expand(-1, *dense)))
    grown = [is_single(a) and not is_single(b) for a, b in zip(before, item_sizes(view), strict=True)]
    levels = without_singles(levels, before)
    return with_levels(view, tuple([REPEATED if grew else n for grew, n in zip(grown, levels, strict=True)]))


@rule("expand_as")
def expand_as(func: Function, input: Tensor, other: Any) -> RaggedTensor:
    if is_ragged(input) or other._structure.hidden:
        return expand(func, input, other._structure.sizes(other._rows) if is_ragged(other) else other.shape)
    result = wrap(Frame.of(other).all_rows_of(input).expand_as(other._rows), other._structure)
    result._source = shared_by_items(input, other._structure.items)._source
    return result


@rule("broadcast_tensors")
def broadcast_tensors(func: Any, *tensors: Tensor) -> tuple[RaggedTensor, ...]:
    frame = Frame.common(tensors)
    model = wrap(torch.broadcast_tensors(*[_stand_in(frame, x) for x in tensors])[0], frame.structure)
    return tuple(expand_as(func, x, model) for x in tensors)


def _stand_in(frame: Frame, x: Tensor) -> Tensor:
    """Has the shape of the rows of ``x`` in ``frame``, and no contents."""
    shape = [1] * (frame.rank - x.dim()) + list(x.shape)
    dense = [size for d, size in enumerate(shape) if d not in frame.structure.special_dims]
    return torch.empty((), device=x.device).expand(frame.structure.total, *dense)


@rule("repeat tile", takes_lengths=True)
def repeat(func: Function, input: Any, *args: Any, **kwargs: Any) -> RaggedTensor:
    counts = given_sizes(args, kwargs)
    batch = Batch.of(per_item_view(input, counts))
    if func is not Tensor.repeat:
        counts = [1] * (batch.dim() - len(counts)) + counts
    batch = _with_rank(func, batch, len(counts))
    if (place := batch.structure.batch_dim) is not None and counts[place] != 1:
        raise unsupported(func, "of the batch")
    for dim, count in enumerate(counts):
        if type(count) is Length or (dim in batch.structure.dims and not known(count == 1)):
            batch, counts[dim] = repeated_along(batch, dim, count, 0), 1
    return batch.with_rows(batch.rows.repeat(1, *[n for d, n in enumerate(counts) if batch.is_dense(d)])).result()


def repeated_along(batch: Batch, dim: int, count: Size, inner: int) -> Batch:
    """Repeats all of ``dim``, or with ``inner`` 1 each of its places."""
    batch_dim, sizes = batch.structure.batch_dim, batch.sizes()
    sizes[dim] = product([sizes[dim], count])
    wide = batch.unsqueezed(dim + inner)
    if type(count) is Length:
        wide = _made_ragged(wide, {dim + inner: count.as_size("repeat")})
    else:
        shape: list[Size] = [-1] * wide.rows.dim()
        shape[wide.structure.rows_dim(dim + inner)] = count
        wide = wide.with_rows(wide.rows.expand(shape))
    result = reshaped(wide.item(), [size for d, size in enumerate(sizes) if d != batch_dim]).with_batch(batch_dim)
    return result.with_rows(result.rows.clone()) if shares_memory(result.rows, batch.rows) else result
