"""Functions that work on dense dims only, for which the rows are one more batch dim."""

from typing import Any

from torch import Tensor

from ..batch import Batch, is_ragged
from ..errors import unsupported
from ..length import Length
from ..registry import Function, rule
from ..type import RaggedTensor
from .along import item_dim
from .reshape import repeated_along


def rows_dim(func: Function, batch: Batch, dim: int | None) -> int:
    dim = item_dim(func, batch, dim)
    if not batch.is_dense(dim):
        raise unsupported(func, "along a ragged dim")
    return batch.structure.rows_dim(dim)


@rule("cumprod cummax cummin logcumsumexp")
def scan(func: Function, input: RaggedTensor, dim: int, **options: Any) -> Any:
    batch = Batch.of(input)
    return batch.results(func(batch.rows, rows_dim(func, batch, dim), **options))


@rule("glu")
def glu(func: Function, input: RaggedTensor, dim: int = -1) -> RaggedTensor:
    batch = Batch.of(input)
    return batch.results(func(batch.rows, rows_dim(func, batch, dim)))


@rule("repeat_interleave", takes_lengths=True)
def repeat_interleave(
    func: Function, input: RaggedTensor, repeats: Any = None, dim: int | None = None, **options: Any
) -> RaggedTensor:
    if not is_ragged(input) or is_ragged(repeats) or repeats is None:
        raise unsupported(func, "with ragged repeats")
    batch = Batch.of(input)
    if type(repeats) is Length or (not isinstance(repeats, Tensor) and not batch.is_dense(item_dim(func, batch, dim))):
        return repeated_along(batch, item_dim(func, batch, dim), repeats, 1).result()
    return batch.results(func(batch.rows, repeats, rows_dim(func, batch, dim), **options))
