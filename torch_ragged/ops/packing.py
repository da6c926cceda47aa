"""The packed form that RNNs take."""

import torch
from torch import Tensor

from ._common import Number, fake, new_size, ragged

Packed = tuple[Tensor, Tensor, Tensor, Tensor]


def pack_padded(input: Tensor, lengths: Tensor, batch_first: bool = False, enforce_sorted: bool = True) -> Packed:
    """Packs a padded batch into ``(data, batch_sizes, sorted_indices, unsorted_indices)``."""
    return ragged().pack_padded(input, lengths, batch_first, enforce_sorted)


def pad_packed(
    data: Tensor,
    batch_sizes: Tensor,
    unsorted_indices: Tensor | None,
    batch_first: bool = False,
    padding_value: Number = 0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Unpacks into ``(padded, lengths)``."""
    return ragged().pad_packed(data, batch_sizes, unsorted_indices, batch_first, padding_value, total_length)


def to_packed(values: Tensor, offsets: Tensor, enforce_sorted: bool = False) -> Packed:
    """Packs a ragged batch, with no padded form between."""
    return ragged().to_packed(values, offsets, enforce_sorted)


def from_packed(data: Tensor, batch_sizes: Tensor, unsorted_indices: Tensor | None) -> tuple[Tensor, Tensor]:
    """Unpacks into ``(values, offsets)``, with no padded form between."""
    return ragged().from_packed(data, batch_sizes, unsorted_indices)


def invert_permutation(permutation: Tensor) -> Tensor:
    """The indices that undo ``permutation``."""
    return ragged().invert_permutation(permutation)


def _fake_packed(data: Tensor, items: int) -> Packed:
    order = data.new_empty(items, dtype=torch.int64)
    return data, data.new_empty(new_size(), dtype=torch.int64, device="cpu"), order, torch.empty_like(order)


def _fake_padded(data: Tensor, batch_first: bool, items: int, length: int) -> Tensor:
    return data.new_empty(*((items, length) if batch_first else (length, items)), *data.shape[1:])


def _fake_items(unsorted_indices: Tensor | None) -> int:
    return new_size() if unsorted_indices is None else unsorted_indices.shape[0]


@fake("pack_padded")
def _(input: Tensor, lengths: Tensor, batch_first: bool = False, enforce_sorted: bool = True) -> Packed:
    return _fake_packed(input.new_empty(new_size(), *input.shape[2:]), input.shape[0 if batch_first else 1])


@fake("to_packed")
def _(values: Tensor, offsets: Tensor, enforce_sorted: bool = False) -> Packed:
    return _fake_packed(values.new_empty(values.shape), offsets.shape[0] - 1)


@fake("pad_packed")
def _(
    data: Tensor,
    batch_sizes: Tensor,
    unsorted_indices: Tensor | None,
    batch_first: bool = False,
    padding_value: Number = 0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    items, length = _fake_items(unsorted_indices), batch_sizes.shape[0] if total_length is None else total_length
    return _fake_padded(data, batch_first, items, length), batch_sizes.new_empty(items, dtype=torch.int64)


@fake("from_packed")
def _(data: Tensor, batch_sizes: Tensor, unsorted_indices: Tensor | None) -> tuple[Tensor, Tensor]:
    return data.new_empty(data.shape), data.new_empty(_fake_items(unsorted_indices) + 1, dtype=torch.int64)


@fake("_pack_like")
def _(source: Tensor, batch_sizes: Tensor, unsorted_indices: Tensor | None, form: int, rows: int) -> Tensor:
    is_ragged = form == 2
    return source.new_empty(rows, *source.shape[1 if is_ragged else 2 :])


@fake("_pad_like")
def _(data: Tensor, batch_sizes: Tensor, unsorted: Tensor | None, batch_first: bool, items: int, length: int) -> Tensor:
    return _fake_padded(data, batch_first, items, length)


@fake("invert_permutation")
def _(permutation: Tensor) -> Tensor:
    return permutation.new_empty(permutation.shape)
