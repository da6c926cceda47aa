"""Finds the dims on which nested Python lists are ragged."""

import itertools
import operator
from typing import Any

import numpy as np

from .._private import is_compiling


def _first_leaf(lists: list[Any]) -> Any:
    return next(filter(len, lists), [0])[0]


def rows_alike(lists: list[Any]) -> bool:
    """Whether lists differ in their lengths alone, going by their first rows."""
    if not isinstance(_first_leaf(lists), list | tuple):
        return True
    return len(set(map(_shape_of_row, map(operator.itemgetter(0), filter(None, lists))))) == 1


def _shape_of_row(row: Any) -> tuple[int, ...]:
    """NumPy would try to convert the tensors in a list."""
    return (len(row), *_shape_of_row(row[0])) if isinstance(row, list | tuple) and row else tuple(np.shape(row))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object)


def ragged_dims_of_lists(items: list[Any]) -> tuple[tuple[int, ...], bool]:
    """The dims on which lists are ragged, and whether each item is a block of numbers, such as a matrix."""
    dims, dim, are_blocks, level = [1], 1, True, items
    owners, sizes = np.arange(len(items)), np.fromiter(map(len, items), np.int64, len(items))
    while _is_list(first := _first_leaf(level)) or getattr(first, "ndim", 0) > 0:
        level, owners = list(itertools.chain.from_iterable(level)), owners.repeat(sizes)
        if _is_list(first):
            table = np.fromiter(map(len, level), np.int64, len(level))[:, None]
        else:  # `[]` among arrays has no rows
            table = np.array([getattr(x, "shape", (len(x), *first.shape[1:])) for x in level])
        changes = table[1:] != table[:-1]
        if changes.any():
            differ_within = changes[owners[1:] == owners[:-1]].any()
            are_blocks &= _is_list(first) and not differ_within
        if varying := [dim + 1 + int(d) for d in np.flatnonzero(changes.any(0))]:
            dims = [*range(1, dim + 1), *varying]
        if not _is_list(first):
            break
        dim, sizes = dim + 1, table[:, 0]
    return tuple(dims), are_blocks


def dims_of_levels(items: list[Any], dims: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """None unless these lists are to have nested levels."""
    if dims is not None:
        return dims if dims[0] == 1 and len(dims) > 1 else None
    first = _first_leaf(items)
    if is_compiling() or not (_is_list(first) or getattr(first, "ndim", 0) > 0):
        return None
    dims, are_blocks = ragged_dims_of_lists(items)
    return None if are_blocks else dims
