"""Indexing and reshaping. On the batch and the outer level, a call runs on the numbers of the items below."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..._private import is_compiling, shares_memory
from ..aliasing import view_of
from ..arguments import leaves, mapped
from ..batch import Batch, is_ragged, plain
from ..checks import known, wrapped_dim
from ..items import items_between, joined, picked
from ..length import Length
from ..levels import Levels, has_levels, not_for_levels, numbers_of
from ..registry import RULES, Function, functions_named, getters
from ..reshaping import is_free
from ..rules import joining
from ..sizes import LowerLength, given_sizes, of_level_below
from ..structure import Structure
from ..type import RaggedTensor
from .across import DIM_ARGUMENTS, DimArgument, dims_of, merged, within_level_below
from .table import call, model_of, nested_rule, on_level_below

_COPY = set(functions_named("index_select flip roll"))
DIM_ARGUMENTS |= {func: DimArgument(1, 0) for func, rule in RULES.items() if rule is joining.cat}


def _chosen(func: Function, x: Any, choose: Callable[[Any], Any], is_view: bool = True) -> Any:
    """The parts of ``x`` whose numbers ``choose`` leaves, in the shape that it gives them."""
    levels: Levels = x._structure
    every = numbers_of(levels.outer, x.device)

    def parts(numbers: Any) -> Any:
        taken = Batch.of(numbers).rows if is_ragged(numbers) else plain(numbers)
        is_run = is_view and shares_memory(taken, every._rows) and (is_compiling() or taken.is_contiguous())
        is_all = is_run and is_ragged(numbers) and numbers._structure.count is levels.outer.count

        def take(batch: Batch) -> Batch:
            lower = Batch(batch.rows, levels.below)
            if is_run and not is_all and not is_compiling():
                first = int(taken.storage_offset())
                lower = items_between(lower, first, first + taken.numel())
            elif not is_all:
                lower = picked(lower, taken.reshape(-1))
            return _placed(func, lower, numbers)

        return view_of(x, take) if is_view else take(Batch.of(x)).result()

    result = choose(every)
    if is_ragged(result) or not isinstance(result, Tensor) or result.dim() > 0:
        return mapped(parts, result)
    return call(Tensor.__getitem__, parts(plain(result)[None]), 0)


def _has_one_each(numbers: Any) -> bool:
    """Whether it has no dense dims, other than of size 1."""
    return known(numbers._rows.shape[1:].numel() == 1)


def _placed(func: Function, lower: Batch, numbers: Any) -> Batch:
    """The items of ``lower``, each in the place of its number."""
    if not is_ragged(numbers):
        if numbers.dim() == 1:
            return lower
    elif (outer := numbers._structure).dims == (numbers.dim() - 1,) and _has_one_each(numbers) and numbers.dim() <= 2:
        return Batch(lower.rows, Levels(outer, lower.structure))
    elif not outer.dims and type(lower.structure) is Structure and _has_one_each(numbers):
        # Inside per_item, each item has chosen one part.
        own = lower.structure.without_batch()
        lengths = tuple([length.for_items(outer.items) for length in own.lengths])
        item = Batch(lower.rows, Structure(outer.items, lengths, own.dims, None))
        return item.with_rank(item.dim() + numbers.dim())
    raise not_for_levels(func, "that leaves other dims before the outer level")


@nested_rule("squeeze unsqueeze select narrow unbind split split_with_sizes chunk tensor_split", *_COPY)
def select(func: Function, *args: Any, **kwargs: Any) -> Any:
    if not args or not has_levels(args[0]):
        raise not_for_levels(func, "unless they are those of its first argument")
    if (result := within_level_below(func, args, kwargs)) is not NotImplemented:
        return result
    (dims, with_dims), x = dims_of(func, args, kwargs), args[0]
    if dims is None or max(dims) > x._structure.dim:
        raise not_for_levels(func, "without a dim, or on both levels at once,")

    def choose(numbers: Any) -> Any:
        new_args, new_kwargs = with_dims(numbers, lambda d: d)
        return call(func, *new_args, **new_kwargs)

    return _chosen(func, x, choose, func not in _COPY)


@nested_rule("", like=(joining.cat,))
def cat(func: Function, tensors: Any, dim: int = 0) -> Any:
    if (result := within_level_below(func, (tensors, dim), {})) is not NotImplemented:
        return result
    model = model_of(tuple(tensors), {})
    forms = {(x.dim(), x._structure.hidden, x._structure.dim) if has_levels(x) else None for x in tensors}
    if len(forms) > 1:
        raise not_for_levels(func, "with tensors that have other dims")
    if (dim := wrapped_dim(dim, model.dim())) == model._structure.batch_dim:
        return joined(list(map(Batch.of, tensors))).result()
    numbers, first = [], 0
    for x in tensors:
        numbers.append(call(torch.add, numbers_of(x._structure.outer, x.device), first))
        first = first + x._structure.outer.total
    order = call(torch.cat, numbers, dim)
    lower = joined([Batch(Batch.of(x).rows, x._structure.below) for x in tensors])
    return _placed(func, picked(lower, Batch.of(order).rows.reshape(-1)), order).result()


def _is_basic(entry: Any) -> bool:
    if isinstance(entry, Tensor):
        return entry.dim() == 0 and entry.dtype != torch.bool
    return entry is None or entry is ... or (isinstance(entry, int | Integral | slice) and not isinstance(entry, bool))


def _dims_taken(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype == torch.bool:
        return entry.dim()
    return int(entry is not None and entry is not ...)


def _two_parts(func: Function, x: Any, index: Any) -> tuple[list[Any], list[Any]]:
    """The entries for the dims up to the outer level, and those for the level below."""
    entries, count = list(index) if isinstance(index, tuple) else [index], x._structure.dim + 1
    if (dots := next((i for i, entry in enumerate(entries) if entry is ...), None)) is not None:
        entries[dots : dots + 1] = [slice(None)] * (x.dim() - sum(map(_dims_taken, entries)))
    head: list[Any] = []
    while entries and sum(map(_dims_taken, head)) < count:
        head.append(entries.pop(0))
    is_mixed = not all(map(_is_basic, entries)) and not all(isinstance(entry, slice) for entry in head)
    if is_mixed or any(map(has_levels, leaves(index))) or sum(map(_dims_taken, head)) > count:
        raise not_for_levels(func, "by a mask or a tensor that spans both levels")
    return head, entries


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, slice) and entry.start is entry.stop is entry.step is None


@nested_rule("__getitem__")
def getitem(func: Function, input: Any, index: Any) -> Any:
    if not has_levels(input):
        return _look_up(func, input, index)
    head, rest = _two_parts(func, input, index)
    dims_below = input.dim() - input._structure.dim - 1
    if not all(map(_is_whole, head)):
        input = _chosen(func, input, lambda numbers: call(func, numbers, tuple(head)), all(map(_is_basic, head)))
        if not rest:
            return input
    if has_levels(input) and input.dim() - input._structure.dim - 1 == dims_below:
        return on_level_below(func, (input, (slice(None), *rest)), {})
    rest = mapped(lambda x: x.one() if type(x) is LowerLength else x, rest)
    whole = (*[slice(None)] * (input.dim() - dims_below), *rest)
    return (
        call(func, input, whole) if isinstance(input, RaggedTensor) else RULES["dense view"](func, (input, whole), {})
    )


def _look_up(func: Function, table: Any, ids: Any) -> Any:
    if not has_levels(ids) or ids.dtype == torch.bool:
        raise not_for_levels(func, "of another tensor, except as table[ids],")
    return on_level_below(func, (table, ids), {})


@nested_rule("__setitem__")
def setitem(func: Function, input: Any, index: Any, value: Any) -> None:
    is_mask = has_levels(index) and index.dtype == torch.bool and index.dim() == input.dim()
    if has_levels(input) and is_mask and (not isinstance(value, Tensor) or value.dim() == 0):
        call(Tensor.masked_fill_, input, index, value)
    elif has_levels(input) and all(map(_is_basic, index if isinstance(index, tuple) else [index])):
        target = getitem(Tensor.__getitem__, input, index)
        change = Tensor.copy_ if isinstance(value, Tensor) else Tensor.fill_
        call(change, target, value) if isinstance(target, RaggedTensor) else RULES["dense view"](
            change, (target, value), {}
        )
    else:
        raise not_for_levels(func, "by other than slices, numbers or a whole mask")


@nested_rule("transpose swapaxes swapdims")
def transpose(func: Function, input: Any, dim0: int, dim1: int) -> Any:
    order = list(range(input.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(func, input, order)


@nested_rule("", *getters("mT"))
def matrix_transpose(func: Function, input: Any) -> Any:
    return transpose(func, input, -2, -1)


@nested_rule("permute")
def permute(func: Function, input: Any, *dims: Any, **kwargs: Any) -> Any:
    order, outer = [wrapped_dim(d, input.dim()) for d in given_sizes(dims, kwargs)], input._structure.dim
    if order[: outer + 1] != list(range(outer + 1)):
        raise not_for_levels(func, "of the batch or the outer level")
    return on_level_below(torch.permute, (input, [d - outer for d in order[outer:]]), {})


@nested_rule("flatten ravel")
def flatten(func: Function, input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end = (wrapped_dim(d, input.dim()) for d in (start_dim, end_dim))
    outer = input._structure.dim
    if start > end:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}.")
    if start == end:
        return input
    if start > outer:
        return on_level_below(torch.flatten, (input, start - outer, end - outer), {})
    if start == outer:
        input = call(Tensor.contiguous, input)
        return call(torch.flatten, merged(func, input), start, end - 1)
    return call(torch.flatten, call(Tensor.values, input), 0, end - 1)


@nested_rule("view reshape")
def reshape(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    """The sizes must start as the shape does, or with -1 for the batch and the outer level together."""
    if not has_levels(input):
        raise not_for_levels(func, "to a shape with nested levels")
    sizes, levels = given_sizes(args, kwargs), input._structure
    if isinstance(sizes[0], torch.dtype):
        return on_level_below(func, (input, *sizes), {})
    if func.__name__ == "reshape" and input._source is not None:  # a dense slice has gaps, and would be copied
        input = call(Tensor.contiguous, input)
    is_outer = [type(size) is Length and size.is_same(levels.outer.count) for size in sizes[:2]]
    first_size = 1 if levels.hidden else levels.items.count
    if is_outer[1:] == [True] and type(sizes[0]) is not Length and (is_free(sizes[0]) or known(sizes[0] == first_size)):
        input, rest = input if levels.dim == 1 else call(torch.unsqueeze, input, 0), sizes[2:]
    elif (is_outer[0] and levels.hidden) or (is_free(sizes[0]) and any(type(n) is LowerLength for n in sizes[1:2])):
        if not is_outer[0] and levels.dim + 1 not in levels.dims:
            raise not_for_levels(func, "with -1 for other dims than the batch and the outer level")
        input, rest = call(Tensor.values, input), sizes[1:]
    else:
        raise not_for_levels(func, f"to {tuple(sizes)}, which does not start as its shape does,")
    if input._structure is levels.below:
        return call(func, input, [levels.outer.total, *map(of_level_below, rest)])
    return on_level_below(func, (input, [levels.outer.total, *rest]), {})
