"""Joining and padding. cat, pad_sequence and constant_pad_nd have C++ kernels that serve as fake ones too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._common import Number, Side, fake, new_size, ragged


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Like ``torch.cat``. A tensor of shape ``(0,)`` is skipped on any dim."""
    return ragged().cat(tensors, dim)


def constant_pad_nd(input: Tensor, pad: Sequence[int], value: Number = 0) -> Tensor:
    """Like ``F.pad`` with a constant. Negative pads crop, down to a size of 0."""
    return ragged().constant_pad_nd(input, pad, value)


def nested_tensor(
    tensors: Sequence[Tensor], *, device: torch.device | str | None = None, pin_memory: bool = False
) -> tuple[Tensor, Tensor]:
    """Joins items that differ in their first dim into ``(values, offsets)``."""
    return ragged().nested_tensor(tensors, device=device, pin_memory=pin_memory)


def pad_sequence(
    tensors: Sequence[Tensor], batch_first: bool = False, padding_value: Number = 0, padding_side: Side = "right"
) -> Tensor:
    """Pads items that differ in their first dim to the longest, in one pass."""
    return ragged().pad_sequence(tensors, batch_first, padding_value, padding_side)


def to_padded(
    values: Tensor,
    offsets: Tensor,
    padding_value: Number = 0,
    max_length: int | None = None,
    *,
    side: Side = "right",
    truncate: bool = False,
) -> Tensor:
    """The padded form, ``(B, max_length, *rest)``. With ``truncate``, a longer item keeps its first rows."""
    return ragged().to_padded(values, offsets, padding_value, max_length, side=side, truncate=truncate)


def from_padded(
    padded: Tensor, offsets: Tensor, total_length: int | None = None, *, side: Side = "right", truncated: bool = False
) -> Tensor:
    """The values of a padded batch. With ``truncated``, rows that did not fit come back as zeros."""
    return ragged().from_padded(padded, offsets, total_length, side=side, truncated=truncated)


@fake("to_padded")
def _(values: Tensor, offsets: Tensor, padding_value: Number = 0, max_length: int | None = None, **_: Any) -> Tensor:
    return values.new_empty(offsets.shape[0] - 1, new_size(max_length), *values.shape[1:])


@fake("from_padded")
def _(padded: Tensor, offsets: Tensor, total_length: int | None = None, **_: Any) -> Tensor:
    return padded.new_empty(new_size(total_length), *padded.shape[2:])


@fake("nested_tensor")
def _(tensors: list[Tensor], *, device: torch.device | None = None, pin_memory: bool = False) -> tuple[Tensor, Tensor]:
    values = cat(tensors) if tensors else torch.empty(0)
    values = values.new_empty(values.shape, device=device)
    return values, values.new_empty(len(tensors) + 1, dtype=torch.int64)
