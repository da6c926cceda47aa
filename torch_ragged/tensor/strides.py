"""How a dense item that was made in the same way would lie in memory.

That decides whether ``reshape`` and ``contiguous`` give a view or a copy, whatever our rows allow. Each dim has a level
in place of a stride: 0 for the fastest, and one more for each dim around it. A level that no dim has is a gap.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .checks import known
from .length import Length, Size, factors_of, product

# A dim that has never had more than one place has None. A wrapper's ``_levels`` is None if it is contiguous.
Levels = tuple[int | None, ...]
REPEATED = -2  # the level of a dim that ``expand`` has grown
_OF_FORMATS = {torch.channels_last: (3, 0, 2, 1), torch.channels_last_3d: (4, 0, 3, 2, 1)}


def levels_of(x: Any) -> Levels:
    return x._levels or tuple(range(x.dim() - 1, -1, -1))


def with_levels(result: Any, levels: Levels | None) -> Any:
    if hasattr(result, "_levels"):  # a plain tensor has real strides
        result._levels = levels
    return result


def item_sizes(x: Any) -> list[Any]:
    """The batch counts as 1."""
    structure = x._structure
    if not hasattr(structure, "batch_dim"):
        return [1, *x._rows.shape[1:]][: x._rows.dim()]
    sizes = structure.sizes(x._rows)
    if structure.batch_dim is not None:
        sizes[structure.batch_dim] = 1
    return sizes


def is_single(size: Size) -> bool:
    return type(size) is not Length and known(size == 1)


def are_equal(a: Size, b: Size) -> bool:
    if type(a) is Length and type(b) is Length:
        return a.is_same(b)
    return type(a) is not Length and type(b) is not Length and known(a == b)


def without_singles(levels: Levels, sizes: Sequence[Size]) -> Levels:
    """Dims of size 1 lose their levels, and leave no gaps."""
    gone = [level for level, size in zip(levels, sizes, strict=True) if level is not None and is_single(size)]
    return tuple(
        [
            None if level is None or is_single(size) else level - sum([0 <= other < level for other in gone])
            for level, size in zip(levels, sizes, strict=True)
        ]
    )


def after_cut(levels: Levels, dim: int, has_steps: bool = False, ends_early: bool = True) -> Levels:
    """For a slice of ``dim``. Steps leave a gap inside it, and one that ``ends_early`` leaves a gap around it."""
    own = levels[dim]
    if own is None or own < 0:
        return levels
    return tuple([n if n is None or n < own else n + has_steps + (n > own and ends_early) for n in levels])


@functools.lru_cache
def _packed(levels: Levels) -> Levels:
    """Of a new tensor with the dims in the same order. One without a place in it lies around all that follow it."""
    places: list[float] = []
    for level in reversed(levels):
        has_place = level is not None and level != REPEATED
        places.insert(0, level or 0 if has_place else max(places, default=-1) + 1 / (len(levels) + 1))
    return tuple(map(sorted(places).index, places))


def of_format(memory_format: Any, x: Any) -> Levels | None:
    """Of a copy of ``x``."""
    if memory_format is None or memory_format == torch.preserve_format:
        return x._levels and _packed(x._levels)
    levels = _OF_FORMATS.get(memory_format)
    if levels is not None and len(levels) != x.dim():
        raise RuntimeError(f"{memory_format} needs {len(levels)} dims, but the tensor has {x.dim()}.")
    return levels


def has_format(x: Any, memory_format: Any) -> bool:
    wanted = of_format(memory_format or torch.contiguous_format, x)
    if x._levels == wanted:
        return True
    sizes = item_sizes(x)
    wanted = wanted or tuple(range(len(sizes) - 1, -1, -1))
    return without_singles(levels_of(x), sizes) == without_singles(wanted, sizes)


def _hold_as_many(a: Sequence[Size], b: Sequence[Size]) -> bool:
    first, second = factors_of(a), factors_of(b)
    if first.serials == second.serials:
        return known(first.constant == second.constant)
    return are_equal(product(a), product(b))


def after_reshape(x: Any, new_sizes: Sequence[Size]) -> Levels | None:
    """None if dense code would copy. Sizes are those of one item."""
    sizes = item_sizes(x)
    runs: list[tuple[list[Size], list[int]]] = []  # of dims that lie in memory as one
    for size, level in zip(sizes, without_singles(levels_of(x), sizes), strict=True):
        if level is None:
            continue
        if not runs or runs[-1][1][-1] != level + (level != REPEATED):
            runs.append(([], []))
        runs[-1][0].append(size)
        runs[-1][1].append(level)
    left = [dim for dim, size in enumerate(new_sizes) if not is_single(size)]
    parts = []  # the new dims that each run becomes
    for own, _ in runs[:-1]:
        fits = (n for n in range(1, len(left)) if _hold_as_many(own, [new_sizes[dim] for dim in left[:n]]))
        if (count := next(fits, None)) is None:
            return None
        parts.append(left[:count])
        left = left[count:]
    levels: list[int | None] = [None] * len(new_sizes)
    growth = 0
    for (_, old), dims in sorted(zip(runs, [*parts, left], strict=False), key=lambda pair: pair[0][1][-1]):
        for above, dim in enumerate(reversed(dims)):
            levels[dim] = REPEATED if old[-1] == REPEATED else old[-1] + growth + above
        growth += 0 if old[-1] == REPEATED else len(dims) - len(old)
    return tuple(levels)
