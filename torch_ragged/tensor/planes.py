"""A batch as convolution, pooling and resizing see it: channels, and one to three dims of places."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .batch import Batch
from .blocks import with_last, with_ragged
from .checks import listed
from .errors import unsupported
from .length import Length
from .registry import Function
from .sliding import Window
from .type import RaggedTensor


def spatial_rank(func: Function) -> int:
    return next((int(letter) for letter in func.__name__ if letter.isdigit()), 2)


def per_dim(func: Function, name: str, value: Any, least: int) -> list[int]:
    numbers, rank = listed(value), spatial_rank(func)
    if len(numbers) not in (1, rank) or min(numbers) < least:
        raise RuntimeError(f"{func.__name__}: {name} must be 1 or {rank} numbers of at least {least}, but is {value}.")
    return numbers * (rank // len(numbers))


class Planes:
    """A batch of shape (N, C, *spatial), with all spatial dims ragged and rows of shape (N, C)."""

    def __init__(self, func: Function, input: RaggedTensor, rank: int | None = None) -> None:
        batch, self.dims = Batch.of(input), list(range(input.dim() - (rank or spatial_rank(func)), input.dim()))
        structure = batch.structure
        if not 1 <= self.dims[0] <= 2 or structure.batch_dim or (structure.batch_dim == 0 and self.dims[0] == 1):
            raise unsupported(func, f"of shape {tuple(input.shape)}")
        if not set(structure.dims) <= set(self.dims):
            raise unsupported(func, "with ragged channels (transpose to (B, C, ...) first)")
        self.sizes = batch.sizes()[self.dims[0] :]
        batch = with_ragged(batch, self.dims)
        self.lacks_n = batch.rows.dim() == 2
        self.batch = batch.with_rows(batch.rows[:, None]) if self.lacks_n else batch

    def item_of(self, batch: Batch) -> Batch:
        """With the dims that the input had."""
        return batch.with_rows(batch.rows.squeeze(1)) if self.lacks_n else batch

    def result(self, batch: Batch, sizes: Sequence[Any]) -> Tensor:
        """A dim becomes dense if its new size is no Length."""
        batch = self.item_of(batch)
        for dim, size in reversed(list(zip(self.dims, sizes, strict=True))):
            if type(size) is not Length:
                batch = with_last(batch, [dim]).narrowed(size)
        return batch.result()

    def after(self, batch: Batch, windows: Sequence[Window]) -> Tensor:
        return self.result(batch, [window.count(size) for size, window in zip(self.sizes, windows, strict=True)])
