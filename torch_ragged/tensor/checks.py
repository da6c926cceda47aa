"""Checks that work on plain and on symbolic sizes, eager and compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._private import assert_async, assume, is_compiling


def known(condition: bool | torch.SymBool) -> bool:
    """``condition``, or False if it depends on data that the compiler cannot see."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def expected(condition: bool | torch.SymBool) -> bool:
    """``condition``. If it depends on data that the compiler cannot see, it is checked when the graph runs."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        return False
    assume(condition)
    return True


def depends_on_data(size: int) -> bool:
    """Whether the compiler cannot see ``size``."""
    return not (known(size < 2**40) or known(size >= 2**40))


def known_contiguous(tensor: Tensor) -> bool:
    """``is_contiguous()``, or False if that depends on data that the compiler cannot see."""
    if type(tensor) is Tensor:
        return tensor.is_contiguous()
    step = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not known(size == 1) and not known(stride == step) and not known(stride == larger(step, 1)):
            return False
        step = step * size
    return True


def larger(a: Any, b: Any) -> Any:
    return max(a, b) if type(a) is type(b) is int else torch.sym_max(a, b)


def smaller(a: Any, b: Any) -> Any:
    return min(a, b) if type(a) is type(b) is int else torch.sym_min(a, b)


def size_from(number: Tensor, least: int = 0) -> int:
    """The value of a tensor with one element. It costs a GPU a sync."""
    size: Any = number.item()
    if type(size) is not int:
        assume(size >= least)
    return size


def require_all(
    good: Tensor, fault: str, describe: Callable[[int], str], error: type[Exception] = RuntimeError
) -> None:
    """Raises unless ``good`` holds for each item. Eager code on the CPU describes the first item that fails."""
    if is_compiling() or not good.is_cpu:
        assert_async(good.all(), fault)
    elif not good.all():
        raise error(f"{fault}: {describe(int(good.byte().argmin()))}.")


def wrapped_dim(dim: int, rank: int) -> int:
    """``dim`` counted from the front. As in torch, a tensor without dims takes 0 and -1."""
    if not -rank <= dim < rank and (rank or dim not in (0, -1)):
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim + rank if dim < 0 and rank else max(dim, 0)


def wrapped_dims(name: str, dims: Any, rank: int) -> list[int]:
    result = [wrapped_dim(d, rank) for d in listed(dims)]
    if len(set(result)) != len(result):
        raise RuntimeError(f"{name}: a dim appears more than once in {tuple(result)}.")
    return result


def listed(value: Any) -> list[Any]:
    """For an argument that is one value or a sequence of them."""
    return list(value) if isinstance(value, list | tuple) else [value]
