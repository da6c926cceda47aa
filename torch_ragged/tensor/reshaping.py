"""``reshape`` for one item, whose old and new sizes may both differ by item."""

import math
from typing import Any

from .._private import is_compiling
from .batch import Batch
from .blocks import reordered, with_last
from .checks import expected, known
from .errors import unsupported
from .length import Length, Size, at_least, factors_of, product
from .structure import Structure


def is_free(size: Any) -> bool:
    return type(size) is not Length and known(size == -1)


def filled(old: list[Size], new: list[Size]) -> list[Size]:
    """``new`` with its -1 worked out."""
    given = [size.as_size("reshape") if type(size) is Length else size for size in new if not is_free(size)]
    if len(given) == len(new):
        return new
    whole, part = factors_of(old), factors_of(given)
    if len(given) < len(new) - 1 or not expected(part.constant > 0):
        raise RuntimeError(f"reshape: the shape {tuple(new)} is invalid for items of shape {tuple(old)}.")
    return [_quotient(old, given, whole, part) if is_free(size) else size for size in new]


def _quotient(old: list[Size], given: list[Size], whole: Any, part: Any) -> Size:
    left = [size for size in old if type(size) is Length]
    wanted = [size for size in given if type(size) is Length]
    if known(whole.constant % part.constant == 0):
        ratio = whole.constant // part.constant
        if whole.serials == part.serials:
            return ratio
        for length in wanted:  # the compiler cannot compare lengths, so it trusts their order, and checks later
            match = next((i for i, other in enumerate(left) if other.is_same(length)), None)
            if match is None and is_compiling() and len(left) == len(wanted):
                return ratio
            if match is None:
                break
            del left[match]
        else:
            dense_old, dense_given = (math.prod([s for s in sizes if type(s) is not Length]) for sizes in (old, given))
            if known(dense_old % dense_given == 0):
                return product([*left, dense_old // dense_given])
    quotient = product(old) // at_least(product(given), 1)
    is_fixed = wanted and type(quotient) is Length and quotient.common_value() is not None
    return quotient.one() if is_fixed else quotient


def _runs(sizes: list[Size]) -> list[int]:
    """The products of the dense sizes before, between and after the ragged ones."""
    runs = [1]
    for size in sizes:
        if type(size) is Length:
            runs.append(1)
        else:
            runs[-1] = runs[-1] * size
    return runs


def reshaped(item: Batch, sizes: list[Size]) -> Batch:
    """``item`` has no batch dim. Its rows are copied only if their order must change."""
    structure, old = item.structure, item.sizes()
    sizes = filled(old, sizes)
    dims = [d for d, size in enumerate(sizes) if type(size) is Length]
    dense = [size for size in sizes if type(size) is not Length]
    old_runs, new_runs = _runs(old), _runs(sizes)
    lengths = {d: sizes[d] for d in dims}
    if len(old_runs) == len(new_runs) and all(known(a == b) for a, b in zip(old_runs, new_runs, strict=True)):
        places = dict(zip(sorted(structure.dims), dims, strict=True))
        if (is_compiling() and len(dims) < 2) or all(old[d].is_same(sizes[new]) for d, new in places.items()):
            for d, new in places.items():
                old[d].require_same(sizes[new])
            return Batch(item.rows.reshape(item.rows.shape[0], *dense), structure.renumbered(places.__getitem__))
    target = Structure(structure.items, tuple(lengths.values()), tuple(dims), None)  # type: ignore[arg-type]
    _require_same_count(structure, old, sizes)
    if any(known(run == 0) for run in (*old_runs, *new_runs)):
        if not any(known(run == 0) for run in new_runs):
            raise unsupported("reshape", "of items without elements")
        return Batch(item.rows.reshape(target.total, *dense), target)
    # What both shapes have before and after their ragged dims stays dense. All between is laid out in one line.
    lead = math.gcd(old_runs[0], new_runs[0]) if structure.dims and dims else 1
    trail = math.gcd(old_runs[-1], new_runs[-1])
    return _from_line(_as_line(item, old_runs, lead, trail), target, new_runs, dense)


def _require_same_count(structure: Structure, old: list[Size], new: list[Size]) -> None:
    have, want = product(old), product(new)
    fault = f"reshape: the shape {tuple(new)} is invalid for items of shape {tuple(old)}"
    if type(have) is not Length and type(want) is not Length:
        if not expected(have == want):
            raise RuntimeError(f"{fault}.")
        return
    have, want = (s if type(s) is Length else Length.repeated(structure.items, s) for s in (have, want))
    if not have.is_same(want):
        hint = "" if any(type(s) is Length for s in new) else ". Give a ragged dim as x.size(dim) or as -1"
        have.require(have.on_host() == want.on_host(), f"{fault}{hint}. Counting elements")


def _spread_out(structure: Structure, runs: list[int], lead: int, trail: int) -> tuple[Structure, list[int]]:
    """A structure in which the dense runs between ``lead`` and ``trail`` are ragged dims too, and the sizes of those.

    Run r is dim 2r, and the ragged dim after it is dim 2r + 1. The runs vary fastest.
    """
    inner = list(runs)
    inner[0] //= lead
    inner[-1] //= trail
    ranks = {dim: 2 * rank + 1 for rank, dim in enumerate(sorted(structure.dims))}
    added = {2 * r: Length.repeated(structure.items, run) for r, run in enumerate(inner) if not known(run == 1)}
    spread = structure.renumbered(ranks.__getitem__)
    return spread.with_levels([*spread.dims, *added], added), inner


def _as_line(item: Batch, runs: list[int], lead: int, trail: int) -> Any:
    """The rows as ``(all places in order, lead, trail)``."""
    structure, inner = _spread_out(item.structure, runs, lead, trail)
    rows = item.rows.reshape(item.rows.shape[0], lead, math.prod(inner), trail).transpose(1, 2).flatten(0, 1)
    return reordered(Batch(rows, structure), sorted(structure.dims)).rows


def _from_line(rows: Any, target: Structure, runs: list[int], dense: list[Any]) -> Batch:
    _, lead, trail = rows.shape
    structure, inner = _spread_out(target, runs, lead, trail)
    between = math.prod(inner)
    if between == 1:
        target.count.note_total(rows.shape[0])
    expected(rows.shape[0] == target.total * between)
    line = Batch(rows, structure.with_levels(sorted(structure.dims)))
    rows = with_last(line, [d for d in structure.dims if d % 2 == 0]).rows
    return Batch(rows.unflatten(0, (target.total, between)).transpose(1, 2).reshape(target.total, *dense), target)
