"""Sparse products. The compiler refuses sparse tensors, so each has a form on indices and values too."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._extension import _C
from ._common import Number, fake, new_size, ragged

_mul_number = _C.direct_call("ragged::sparse_mul", "Scalar", torch.ops.ragged.sparse_mul.Scalar)


def sparse_mul(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """The elementwise product, in the layout of the first sparse operand."""
    if not isinstance(input, Tensor):
        input, other = other, input
    if isinstance(other, Tensor):
        return ragged().sparse_mul(input, other)
    return _mul_number(input, other.item() if isinstance(other, np.generic) else other)


def sparse_zero_(input: Tensor) -> Tensor:
    """Removes all entries, and keeps the layout, the block size and the sparse and dense dims."""
    return ragged().sparse_zero_(input)


def coo_mul_dense(indices: Tensor, values: Tensor, size: Sequence[int], dense: Tensor) -> Tensor:
    """The values of a COO tensor of ``size`` times ``dense``, which broadcasts to ``size``."""
    return ragged().coo_mul_dense(indices, values, size, dense)


def csr_mul_dense(
    crow_indices: Tensor, col_indices: Tensor, values: Tensor, size: Sequence[int], dense: Tensor
) -> Tensor:
    """The values of a CSR matrix of ``size`` times ``dense``, which broadcasts to ``size``."""
    return ragged().csr_mul_dense(crow_indices, col_indices, values, size, dense)


def coo_mul_coo(
    indices: Tensor, values: Tensor, other_indices: Tensor, other_values: Tensor, size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The values and indices of the product of two coalesced COO tensors of ``size``."""
    return ragged().coo_mul_coo(indices, values, other_indices, other_values, size)


def csr_mul_csr(
    crow_indices: Tensor,
    col_indices: Tensor,
    values: Tensor,
    other_crow_indices: Tensor,
    other_col_indices: Tensor,
    other_values: Tensor,
    size: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The values, crow indices and column indices of the product of two CSR matrices of ``size``."""
    other = other_crow_indices, other_col_indices, other_values
    return ragged().csr_mul_csr(crow_indices, col_indices, values, *other, size)


@fake("_sparse_keys")
def _(compressed: Tensor | None, indices: Tensor, size: list[int], shape: list[int]) -> Tensor:
    return indices.new_empty(indices.shape[-1], dtype=torch.int64)


@fake("_sparse_gather")
def _(dense: Tensor, compressed: Tensor | None, indices: Tensor, size: list[int], values: Tensor | None) -> Tensor:
    return dense.new_empty(indices.shape[-1], *dense.shape[len(size) :])


@fake("_sparse_intersect")
def _(compressed: Tensor | None, indices: Tensor, *other: object) -> tuple[Tensor, Tensor, Tensor]:
    positions = indices.new_empty(1, shared := new_size(), dtype=torch.int64)
    return positions, positions.new_empty(1, shared), indices.new_empty(*indices.shape[:-1], shared)
