"""Checks that work on plain and on symbolic sizes, eager and compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._private import assert_async, assume, is_compiling


def known(condition: Any) -> bool:
    """``condition``, or False if it depends on data that the compiler cannot see."""
    if is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_or_false

        return guard_or_false(condition)
    return condition


def expected(condition: Any) -> bool:
    """``condition``. If it depends on data that the compiler cannot see, it is checked when the graph runs."""
    if is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_or_true

        if not guard_or_true(condition):
            return False
        assume(condition)
        return True
    return condition


def depends_on_data(size: Any) -> bool:
    """Whether the compiler cannot see ``size``."""
    return not (known(size < 2**40) or known(size >= 2**40))


def larger(a: Any, b: Any) -> Any:
    return torch.sym_max(a, b) if is_compiling() and not is_dynamo_compiling() else max(a, b)


def require_all(good: Tensor, fault: str, describe: Callable[[int], str]) -> None:
    """Raises unless ``good`` holds for each item. Eager code on the CPU describes the first item that fails."""
    if is_compiling() or not good.is_cpu:
        assert_async(good.all(), fault)
    elif not good.all():
        raise RuntimeError(f"{fault}: {describe(int(good.byte().argmin()))}.")


def longest(lengths: Tensor) -> Any:
    """Costs a GPU a sync."""
    if not is_compiling():
        return int(lengths.max()) if lengths.shape[0] else 0
    length = torch.nn.functional.pad(lengths, (0, 1)).max().item()
    assume(length >= 0)
    return length


def total_of(lengths: Tensor, least: int = 0) -> Any:
    """Costs a GPU a sync."""
    total = lengths.sum().item()
    if is_compiling():
        assume(total >= least)
    return total


def check_same_sizes(a: Tensor, b: Tensor) -> None:
    """Of two tables with a row for each item."""
    if a is b:
        return
    fault = "ragged tensors must have equal lengths to combine"
    if not expected(a.shape[0] == b.shape[0]):
        raise RuntimeError(f"{fault}, but they have {a.shape[0]} and {b.shape[0]} items.")

    def size(table: Tensor, i: int) -> str:
        return " x ".join(map(str, table[i].tolist()))

    require_all(
        (a == b).all(1), fault, lambda i: f"item {i} has {size(a, i)} rows in one and {size(b, i)} in the other"
    )


def check_same_lengths(a: Tensor, b: Tensor) -> None:
    """Of two offsets tensors."""
    if a is b or (not is_compiling() and torch.equal(a, b)):
        return
    first, second = a.diff()[:, None], b.diff()[:, None]
    check_same_sizes(*((first, second) if is_compiling() else (first.cpu(), second.cpu())))
