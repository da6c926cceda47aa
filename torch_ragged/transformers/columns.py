"""Where the items lie in a padded batch: takes them out, and puts results back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from .._private import is_compiling
from ..ops._common import ragged
from ..tensor.batch import Batch, wrap
from ..tensor.blocks import shifted
from ..tensor.checks import known, require_all, size_from
from ..tensor.constructors import constructor
from ..tensor.length import Length, Size
from ..tensor.number import Items, sent_to
from ..tensor.structure import Structure
from ..tensor.type import RaggedTensor


class Side(NamedTuple):
    """One sequence of a call, such as the encoder's or the decoder's. An item runs from its first real token to its
    last. A zero of the mask between them is a *hole*: it keeps its place, and stays masked."""

    items: RaggedTensor  # (B, T), of which only the lengths matter
    shape: Any = None  # (B, T) of the padded form, or None if the caller passed RaggedTensors
    firsts: Any = None  # each item's first column, or None if the rows are packed
    kept: Any = None  # on the host: the columns that the items hold
    has_holes: bool = False
    is_empty: Any = None  # for each row, whether its one column only stands in for a token

    @property
    def is_packed(self) -> bool:
        return self.shape is not None and self.firsts is None


def span_of(real: Tensor) -> Tensor:
    """The mask without its holes. An empty row keeps its last column, since few models take no token."""
    kept = (real.cumsum(1) > 0) & (real.flip(1).cumsum(1) > 0).flip(1)
    return torch.cat([kept[:, :-1], kept[:, -1:] | ~real.any(1, keepdim=True)], 1)


def left_padded_mask(lengths: Tensor) -> Tensor:
    """The mask of items with these lengths."""
    return torch.arange(int(lengths.max()), 0, -1, device=lengths.device) <= lengths[:, None]


@constructor
def with_lengths(lengths: Tensor, device: torch.device) -> RaggedTensor:
    """Lengths on the host cost no wait for the GPU."""
    items, offsets = Items(lengths.shape[0], device), ragged()._offsets(lengths)
    length = Length.of_offsets(items, offsets, None, size_from(offsets[-1], 1), lengths)
    return wrap(torch.ones(length.total, dtype=torch.bool, device=device), Structure(items, (length,), (1,)))


def padded_side(real: Tensor, device: torch.device) -> Side:
    kept = span_of(real)
    if is_compiling():
        _require_no_holes(kept, real)
    has_holes = not is_compiling() and not torch.equal(kept, real)
    return Side(with_lengths(kept.sum(1), device), real.shape, kept.byte().argmax(1), kept, has_holes, ~real.any(1))


@constructor
def _require_no_holes(kept: Tensor, real: Tensor) -> Tensor:
    require_all(kept == real, "unpad cannot compile a mask with an empty row, or with a 0 between real tokens", str)
    return kept


def packed_side(begins: Tensor, device: torch.device) -> Side:
    """``begins`` is True at each item's first token."""
    starts = begins.flatten().nonzero()[:, 0]
    return Side(with_lengths(starts.diff(append=torch.tensor([begins.numel()])), device), begins.shape)


@constructor
def taken(dense: Tensor, items: RaggedTensor, firsts: Tensor | None) -> RaggedTensor:
    """The items of a ``(B, T, ...)`` tensor."""
    structure, rows = items._structure, dense.flatten(0, 1)
    if firsts is not None:
        starts = firsts + torch.arange(dense.shape[0], device=firsts.device) * dense.shape[1]
        rows = ops.take_windows(rows, sent_to(starts, rows.device), structure.offsets(rows.device), structure.total)
    return wrap(rows, structure)


@constructor
def put_back(x: RaggedTensor, places: list[Any], is_score: bool) -> Tensor:
    """The padded form. ``places`` has ``(items, firsts, width)`` for each ragged dim, or None to pad it on the right.

    So is a dim that does not have the lengths of ``items``. A score gets the lowest value, so that padding never wins.
    """
    batch = Batch.of(x)
    first: Size
    filler = torch.finfo(x.dtype).min if is_score else 0
    for dim, place in zip(sorted(batch.structure.dims), places, strict=True):
        length, items = batch.structure.length(dim), batch.structure.items
        if place is not None and is_compiling():
            length.require_same(place[0]._structure.count)
        if place is None or not (is_compiling() or length.is_same(place[0]._structure.count)):
            first, width = 0, length.longest
        else:
            first, width = Length(items, place[1]), place[2]
        is_full = not is_compiling() and place is None and known(length.total == width * items.count)
        if not is_full or len(batch.structure.dims) > 1:
            batch = shifted(batch, dim, first, Length.repeated(items, width), filler)
        batch = batch.narrowed(width)
    return batch.result()
