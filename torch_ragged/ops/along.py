"""Arithmetic along the rows of each item: softmax, running sums, sorting and matrix products."""

import torch
from torch import Tensor

from ._common import fake, is_integral, ragged


def softmax(values: Tensor, offsets: Tensor) -> Tensor:
    """The softmax over the rows of each item."""
    return ragged().softmax(values, offsets)


def log_softmax(values: Tensor, offsets: Tensor) -> Tensor:
    """The log of the softmax over the rows of each item."""
    return ragged().log_softmax(values, offsets)


def cumsum(values: Tensor, offsets: Tensor, reverse: bool = False) -> Tensor:
    """The running sum within each item, from its last row if ``reverse``."""
    return ragged().cumsum(values, offsets, reverse)


def cumprod(values: Tensor, offsets: Tensor) -> Tensor:
    """The running product within each item."""
    return ragged().cumprod(values, offsets)


def logcumsumexp(values: Tensor, offsets: Tensor, reverse: bool = False) -> Tensor:
    """The log of the running sum of ``exp`` within each item, from its last row if ``reverse``."""
    return ragged().logcumsumexp(values, offsets, reverse)


def fft(values: Tensor, offsets: Tensor, inverse: bool = False) -> Tensor:
    """The Fourier transform of each complex item at its own length. Neither direction is scaled."""
    return ragged().fft(values, offsets, inverse)


def scale_items(values: Tensor, offsets: Tensor, factor: Tensor, summand: Tensor) -> Tensor:
    """``item * factor[i] + summand[i]`` for each item. Both are ``(B, *rest)``."""
    return ragged().scale_items(values, offsets, factor, summand)


def ctc_loss(
    log_probs: Tensor,
    offsets: Tensor,
    targets: Tensor,
    target_offsets: Tensor,
    blank: int = 0,
    zero_infinity: bool = False,
) -> Tensor:
    """``F.ctc_loss`` of each item, without a reduction, for ``(frames, classes)`` and ``(labels,)``."""
    return ragged().ctc_loss(log_probs, offsets, targets, target_offsets, blank, zero_infinity)


def sort(values: Tensor, offsets: Tensor, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Sorts each column of each item, stably. The indices count within the item."""
    return ragged().sort(values, offsets, descending)


def argsort(values: Tensor, offsets: Tensor, descending: bool = False) -> Tensor:
    """The indices of ``sort``."""
    return ragged().argsort(values, offsets, descending)


def topk(values: Tensor, offsets: Tensor, k: int, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The first ``k`` rows of ``sort`` and their indices, both ``(B, k, *rest)``. A shorter item raises."""
    return ragged().topk(values, offsets, k, largest)


def bmm(values: Tensor, offsets: Tensor, other: Tensor) -> Tensor:
    """``item @ other[i]`` for each item: ``(n, D)`` and ``(B, D, E)`` give ``(n, E)``."""
    return ragged().bmm(values, offsets, other)


def bmm_transposed(values: Tensor, offsets: Tensor, other: Tensor) -> Tensor:
    """``item.T @ other_item`` for each item: ``(n, D)`` and ``(n, E)`` give ``(B, D, E)``."""
    return ragged().bmm_transposed(values, offsets, other)


@fake("softmax")
@fake("log_softmax")
@fake("_softmax_backward")
@fake("_cumprod_backward")
@fake("logcumsumexp")
@fake("fft")
@fake("scale_items")
def _(values: Tensor, *rest: object) -> Tensor:
    return values.new_empty(values.shape)


@fake("cumsum")
@fake("cumprod")
def _(values: Tensor, offsets: Tensor, reverse: bool = False) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.int64 if is_integral(values) else None)


@fake("_ctc_loss")
def _(log_probs: Tensor, offsets: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    slopes = log_probs.new_empty(log_probs.shape[0] if rest[-1] else 0, log_probs.shape[1])
    return log_probs.new_empty(offsets.shape[0] - 1), slopes


@fake("_sort")
def _(values: Tensor, offsets: Tensor, descending: bool, k: int | None, with_values: bool) -> tuple[Tensor, Tensor]:
    rows, row = values.shape[0] if k is None else (offsets.shape[0] - 1) * k, values.shape[1:]
    return values.new_empty(rows if with_values else 0, *row), values.new_empty(rows, *row, dtype=torch.int64)


@fake("bmm")
def _(values: Tensor, offsets: Tensor, other: Tensor) -> Tensor:
    return values.new_empty(values.shape[0], other.shape[-1])


@fake("bmm_transposed")
def _(values: Tensor, offsets: Tensor, other: Tensor) -> Tensor:
    return values.new_empty(offsets.shape[0] - 1, values.shape[-1], other.shape[-1])
