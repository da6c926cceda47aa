"""Functions of a dim. Those within the level below run on it; those on the outer level first rearrange the two."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import ops
from ..aliasing import as_view, dense_view
from ..arguments import Args, Kwargs, mapped
from ..batch import Batch, wrap
from ..checks import listed, wrapped_dims
from ..length import Length
from ..levels import Levels, covered, has_levels, not_for_levels
from ..number import Items
from ..registry import RULES, Function, functions_named
from ..rules import reductions
from ..structure import Structure
from .table import call, model_of, nested_rule, on_level_below


class DimArgument(NamedTuple):
    place: int
    default: int | None = None
    name: str = "dim"
    adds_a_dim: bool = False


_REDUCING_RULES = (reductions.reduce, reductions.extreme, reductions.variance)
_REDUCTIONS = {func: DimArgument(1) for func, rule in RULES.items() if rule in _REDUCING_RULES}
_REDUCTIONS |= dict.fromkeys([*functions_named("norm"), torch.linalg.vector_norm], DimArgument(2))
_SCANS = dict.fromkeys(functions_named("softmax log_softmax softmin cumsum cumprod logcumsumexp"), DimArgument(1))
_SCANS |= dict.fromkeys(functions_named("normalize"), DimArgument(2, 1))
DIM_ARGUMENTS = _REDUCTIONS | _SCANS
for _names, _argument in {
    "sort argsort glu median nanmedian mode cummax cummin": DimArgument(1, -1),
    "squeeze unflatten select narrow index_select gather": DimArgument(1),
    "unbind cat concat concatenate": DimArgument(1, 0),
    "unsqueeze stack": DimArgument(1, 0, adds_a_dim=True),
    "topk kthvalue diff": DimArgument(2, -1),
    "split split_with_sizes chunk tensor_split": DimArgument(2, 0),
    "cosine_similarity": DimArgument(2, 1),
    "flip": DimArgument(1, name="dims"),
    "roll": DimArgument(2, name="dims"),
}.items():
    DIM_ARGUMENTS |= dict.fromkeys(functions_named(_names), _argument)
_DIM_SECOND = {func for func, argument in (_REDUCTIONS | _SCANS).items() if argument.place == 1}
_OF_ALL_WITHOUT_A_DIM = set(functions_named("median nanmedian"))
_NEEDS_ONE_RAGGED_DIM = "on the outer level, unless the next dim is the only ragged one below it,"

WithDims = Callable[[Any, Callable[[int], Any]], tuple[Args, Kwargs]]


def dims_of(func: Function, args: Args, kwargs: Kwargs) -> tuple[list[int] | None, WithDims]:
    """The dims that a call names, and what makes its arguments for another input, with each dim moved."""
    place, default, name, adds_a_dim = DIM_ARGUMENTS[func]
    if func is Tensor.flip or func is Tensor.squeeze:  # they also take their dims one by one
        args = (args[0], args[1:]) if len(args) > 2 else args
    is_positional = len(args) > place and not isinstance(args[place], bool)  # var(x, unbiased)
    given = args[place] if is_positional else kwargs.get(name, None if func in _OF_ALL_WITHOUT_A_DIM else default)
    rank = model_of(args, kwargs).dim() + adds_a_dim
    dims = None if given is None or given in ((), []) else wrapped_dims(func.__name__, given, rank)

    def with_dims(input: Any, move: Callable[[int], Any]) -> tuple[Args, Kwargs]:
        if dims is None:
            return (input, *args[1:]), kwargs
        moved = list(dict.fromkeys(map(move, dims))) if isinstance(given, list | tuple) else move(dims[0])
        if is_positional:
            return (input, *args[1:place], moved, *args[place + 1 :]), kwargs
        return (input, *args[1:]), kwargs | {name: moved}

    return dims, with_dims


def within_level_below(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """NotImplemented unless each dim of the call is one of the level below."""
    (dims, with_dims), outer_dim = dims_of(func, args, kwargs), model_of(args, kwargs)._structure.dim
    if dims is None or min(dims) <= outer_dim:
        return NotImplemented
    has_operands = func.__name__ in ("cosine_similarity", "cat", "concat", "concatenate", "stack", "gather")
    return on_level_below(func, *with_dims(args[0], lambda d: d - outer_dim), broadcasts=has_operands)


def merged(func: Function, x: Any) -> Any:
    """With the outer level and the dim after it as one ragged dim."""
    levels: Levels = x._structure
    rows, lower, rest = Batch.of(x).rows, levels.below, None
    if isinstance(lower, Levels):
        lower, rest = lower.outer, lower.below
    if lower.dims != (1,):
        raise not_for_levels(func, _NEEDS_ONE_RAGGED_DIM)
    count = lower.count
    where = count.on_host().device
    each = count.offsets(where)[levels.outer.offsets(where)].diff().long()
    outer = levels.outer.with_length(levels.dim, Length.of_sizes(levels.items, each, total=lower.total))
    view = rows.view_as(rows)
    return covered(dense_view(view, x._source) if rest is None else as_view(x, Batch(view, rest)), outer)


def _longest(sizes: Tensor, outer: Structure) -> Tensor:
    """For each item, the largest size among its parts, or 0."""
    owners = ops.item_ids(outer.offsets(sizes.device), outer.total)
    return sizes.new_zeros(outer.items.count).scatter_reduce_(0, owners, sizes, "amax")


class Swapped:
    """``tensor`` has the two levels the other way round: the first row of each part, then the second, and so on."""

    def __init__(self, func: Function, x: Any) -> None:
        self.levels: Levels = x._structure
        outer, lower, device = self.levels.outer, self.levels.below, x.device
        if lower.dims != (1,):
            raise not_for_levels(func, _NEEDS_ONE_RAGGED_DIM)
        sizes = lower.count.on_host()
        widths = _longest(sizes, outer)
        width = Length.of_sizes(outer.items, widths, None if outer.hidden else lower.count.padded)
        starts = ops.spread(width.offsets(device)[:-1], outer.offsets(device), outer.total)
        columns = ops.spread(starts, lower.offsets(device), lower.total) + lower.count.positions(device)
        self.order = columns.argsort(stable=True)
        heights = columns.new_zeros(width.total).index_add_(0, columns, torch.ones_like(columns))
        items = Items(width.total, device)
        self.height = Length.of_sizes(items, heights, outer.count.padded, lower.total)
        swapped = Levels(outer.with_length(self.levels.dim, width), Structure(items, (self.height,), (1,)))
        self.tensor = wrap(Batch.of(x).rows.index_select(0, self.order), swapped)

    def back(self, result: Any) -> Any:
        return wrap(Batch.of(result).rows.index_select(0, ops.invert_permutation(self.order)), self.levels)

    def outer_indices(self, indices: Any) -> Any:
        """From indices among the parts that reach a column, to those among all of an item's parts."""
        lower, batch = self.levels.below, Batch.of(indices)
        device = batch.rows.device
        parts = ops.spread(self.levels.outer.count.positions(device), lower.offsets(device), lower.total)[self.order]
        starts = self.height.offsets(device)[:-1].view(-1, *[1] * (batch.rows.dim() - 1))
        return batch.with_rows(parts[starts + batch.rows]).result()


@nested_rule("", *DIM_ARGUMENTS)
def along_dims(func: Function, *args: Any, **kwargs: Any) -> Any:
    if RULES[func] is reductions.extreme and ("other" in kwargs or any(isinstance(x, Tensor) for x in args[1:2])):
        return on_level_below(func, args, kwargs, broadcasts=True)
    if not args:
        raise not_for_levels(func, "with its input as a keyword")
    if len(args) == 2 and type(dim := args[1]) is int and func in _DIM_SECOND and has_levels(args[0]):
        dim -= args[0]._structure.dim  # the commonest calls, on which the general way would be most of the time
        if 0 < dim < args[0].dim() - args[0]._structure.dim:
            return on_level_below(func, (args[0], dim), kwargs)
    if (result := within_level_below(func, args, kwargs)) is not NotImplemented:
        return result
    (dims, with_dims), x = dims_of(func, args, kwargs), args[0]
    if func not in _REDUCTIONS and func not in _SCANS:
        raise not_for_levels(func, "on the batch or the outer level")
    outer = x._structure.dim
    if dims is None or (outer in dims and outer + 1 in dims):
        return _on_both_levels(func, x, dims, with_dims)
    if outer not in dims or min(dims) < outer:
        raise not_for_levels(func, "across the batch")
    swapped = Swapped(func, x)
    new_args, new_kwargs = with_dims(swapped.tensor, lambda d: d + (d == outer))
    result = within_level_below(func, new_args, new_kwargs)
    if func in _SCANS:
        return swapped.back(result)
    if func.__name__ in ("max", "min"):
        result = type(result)([result[0], swapped.outer_indices(result[1])])
    elif func.__name__ in ("argmax", "argmin"):
        result = swapped.outer_indices(result)
    return mapped(lambda y: call(torch.transpose, y, outer, outer + 1) if y.dim() == x.dim() else y, result)


def _on_both_levels(func: Function, x: Any, dims: list[int] | None, with_dims: WithDims) -> Any:
    outer, one_level = x._structure.dim, merged(func, x)
    if func in _SCANS and (dims is None or func.__name__ != "normalize"):
        raise not_for_levels(func, "without a dim")
    args, kwargs = with_dims(one_level, lambda d: d - (d > outer))
    result = call(func, *args, **kwargs)
    if func in _SCANS:
        return wrap(Batch.of(result).rows.view_as(x._rows), x._structure)
    keeps_dims = listed(result)[0].dim() == one_level.dim()
    return mapped(lambda y: call(torch.unsqueeze, y, outer), result) if keeps_dims else result
