"""A drop-in for ``torch.nn.utils.rnn``. ``PackedSequence`` is torch's own class."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import ops
from .ops._common import Number, Side

__all__ = [
    "PackedSequence",
    "invert_permutation",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


def _sequence(packed: tuple[Tensor, Tensor, Tensor, Tensor], enforce_sorted: bool) -> PackedSequence:
    return PackedSequence(packed[0], packed[1]) if enforce_sorted else PackedSequence(*packed)


def _as_lengths(lengths: Tensor | Sequence[int]) -> Tensor:
    if isinstance(lengths, Tensor):
        return lengths
    return torch.tensor(lengths, device="cpu", dtype=None if len(lengths) else torch.int64)


def _items(values: Tensor, offsets: Tensor) -> list[Tensor]:
    # Nothing else holds `values`, so the items need not be views of it and may be changed in place.
    return list(values.unsafe_split_with_sizes(offsets.diff().tolist()))


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Packs a padded batch. Items of equal length keep their order."""
    return _sequence(ops.pack_padded(input, _as_lengths(lengths), batch_first, enforce_sorted), enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: Number = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The padded batch and its lengths."""
    data, batch_sizes, _, unsorted_indices = sequence
    return ops.pad_packed(data, batch_sizes, unsorted_indices, batch_first, padding_value, total_length)


def pad_sequence(
    sequences: Iterable[Tensor], batch_first: bool = False, padding_value: Number = 0.0, padding_side: Side = "right"
) -> Tensor:
    """Pads items to the longest."""
    return ops.pad_sequence(list(sequences), batch_first, padding_value, padding_side)


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False
) -> list[Tensor]:
    """The items of a padded batch, which is left as it is."""
    lengths = _as_lengths(lengths)
    if lengths.is_floating_point() or lengths.dim() != 1:
        raise ValueError(f"unpad_sequence: lengths must be 1-D integers, but is {lengths.dtype} of {lengths.shape}.")
    offsets = ops.constant_pad_nd(lengths.cumsum(0), (1, 0))
    padded = padded_sequences if batch_first else padded_sequences.transpose(0, 1)
    return _items(ops.from_padded(padded, offsets.to(padded.device)), offsets)


def pack_sequence(sequences: Iterable[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Packs items, with no padded form between."""
    return _sequence(ops.to_packed(*ops.nested_tensor(list(sequences)), enforce_sorted), enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The items of a packed batch, with no padded form between."""
    data, batch_sizes, _, unsorted_indices = packed_sequences
    return _items(*ops.from_packed(data, batch_sizes, unsorted_indices))


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    """The indices that undo ``permutation``."""
    return None if permutation is None else ops.invert_permutation(permutation)
