"""Items that differ in several dims. Each item's block is flattened, and ``sizes`` has a row for each item."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._common import Number, fake, new_size, ragged


def join_blocks(tensors: Sequence[Tensor], dims: Sequence[int]) -> Tensor:
    """Flattens ``dims`` of each tensor into one, in the place of the first, and joins the tensors along it."""
    return ragged().join_blocks(tensors, dims)


def block_offsets(sizes: Tensor) -> Tensor:
    """Where each item starts on the flattened dim."""
    return ragged().block_offsets(sizes)


def pad_blocks(
    values: Tensor, sizes: Tensor, dim: int, padded_sizes: Sequence[int], padding_value: Number = 0
) -> Tensor:
    """The padded batch: ``values`` with a batch dim in front, and ``padded_sizes`` in place of ``dim``."""
    return ragged().pad_blocks(values, sizes, dim, padded_sizes, padding_value)


def unpad_blocks(padded: Tensor, sizes: Tensor, dim: int, total_length: int | None = None) -> Tensor:
    """The way back from ``pad_blocks``. ``dim`` is that of the result."""
    return ragged().unpad_blocks(padded, sizes, dim, total_length)


def take_blocks(
    values: Tensor, starts: Tensor, sizes: Tensor, strides: Tensor, total_length: int | None = None
) -> Tensor:
    """``as_strided`` on the rows for each item, as a copy: it transposes, slices, flips or broadcasts the blocks."""
    return ragged().take_blocks(values, starts, sizes, strides, total_length)


def matmul_blocks(
    a: Tensor,
    b: Tensor,
    sizes: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    total_length: int | None = None,
) -> Tensor:
    """For each head and item, an ``(m, k)`` matrix times a ``(k, n)`` one, where a row of ``sizes`` is ``m, k, n``.

    The operands and the result are ``(heads, elements)``. An operand may hold its matrices transposed.
    """
    return ragged().matmul_blocks(a, b, sizes, transpose_a, transpose_b, total_length)


@fake("block_offsets")
def _(sizes: Tensor) -> Tensor:
    return sizes.new_empty(sizes.shape[0] + 1, dtype=torch.int64)


@fake("pad_blocks")
def _(values: Tensor, sizes: Tensor, dim: int, padded_sizes: Sequence[int], padding_value: Number = 0) -> Tensor:
    return values.new_empty(sizes.shape[0], *values.shape[:dim], *padded_sizes, *values.shape[dim + 1 :])


@fake("unpad_blocks")
def _(padded: Tensor, sizes: Tensor, dim: int, total_length: int | None = None) -> Tensor:
    after = padded.shape[1 + dim + int(sizes.shape[1]) :]
    return padded.new_empty(*padded.shape[1 : 1 + dim], new_size(total_length), *after)


@fake("take_blocks")
def _(values: Tensor, starts: Tensor, sizes: Tensor, strides: Tensor, total_length: int | None = None) -> Tensor:
    return values.new_empty(new_size(total_length), *values.shape[1:])


@fake("matmul_blocks")
def _(
    a: Tensor,
    b: Tensor,
    sizes: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    total_length: int | None = None,
) -> Tensor:
    return a.new_empty(a.shape[0], new_size(total_length))
