"""Where each item's keys and values lie among the rows of a cache. It is all on the host."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from .. import ops
from .._private import without_modes
from ..ops._common import ragged
from ..tensor.aliasing import ReadOnly
from ..tensor.length import Length
from ..tensor.number import sent_to

_LEAST_ROOM = 32
PADDING = -1
# How the tokens got their positions: each item counted its own, or the caller passed the columns' numbers, or others.
Positions = Literal["own", "columns", "given"]


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """It is never changed, and layers share it. Each item has room after its rows, up to the next one's start."""

    starts: Tensor  # and the end of the last item's room
    held: Tensor  # fewer than an item has seen, once a sliding window has dropped some
    # For each column of the padded form, the item that computed it, or PADDING. Beams share their first writers.
    writers: Tensor
    is_ragged: bool  # whether the caller passes RaggedTensors
    positions: Positions
    _last: list[Any] = dataclasses.field(default_factory=list, init=False)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """Each layer asks for the same change in turn."""
        if not self._last or self._last[0] != key:
            self._last[:] = key, make()
        return self._last[1]

    @property
    def columns(self) -> int:
        return self.writers.shape[1]

    @property
    def kept(self) -> Tensor:
        return self.writers != PADDING

    @property
    def seen(self) -> Tensor:
        return self.kept.sum(1)

    @property
    def is_as_padded(self) -> bool:
        """Whether the padded model would have given each token the same position."""
        return not self.is_ragged and (self.positions != "own" or bool((self.kept[:, :-1] >= self.kept[:, 1:]).all()))

    def is_masked(self, mask: Tensor) -> bool:
        """Whether a mask of the earlier columns hides a token that is held."""
        if len(mask) == len(self.held) and torch.equal(mask.sum(1), self.seen):
            return False
        if mask.shape != self.writers.shape or (not mask.all() and (self.is_ragged or (mask & ~self.kept).any())):
            raise ValueError(
                f"unpad: the attention_mask has {mask.sum(1).tolist()} real tokens before the new ones, but the cache "
                f"has {self.seen.tolist()}. The mask must cover the cache, as it was filled, and the new tokens."
            )
        return bool((self.kept & ~mask).any())

    def visible(self, window: int | None) -> Tensor:
        """How many of its last rows an item's next token attends to."""
        return self.held if window is None else self.held.clamp_max(window - 1)

    def has_room(self, lengths: Tensor) -> bool:
        return bool((self.held + lengths <= self.starts.diff()).all())

    def grown(self, lengths: Tensor, window: int | None) -> "Layout":
        """The room grows with the cache, so that all its copies add up to a few times its size."""
        held = self.visible(window)
        room = max(_LEAST_ROOM, int(held.sum()) // len(held) // 2)
        return dataclasses.replace(self, starts=ragged()._offsets(held + lengths + room), held=held)

    def after(self, kept: Tensor, positions: Positions) -> "Layout":
        """With the new columns that ``kept`` has."""
        writers = torch.cat([self.writers, writers_of(kept)], 1)
        positions = self.positions if self.positions == "own" and not self.is_as_padded else positions
        return dataclasses.replace(self, held=self.held + kept.sum(1), writers=writers, positions=positions)

    def cropped(self, columns: int) -> "Layout":
        gone = self.kept[:, columns:].sum(1)
        return dataclasses.replace(self, held=self.held - gone, writers=self.writers[:, :columns])

    def picked(self, index: Tensor) -> "Layout":
        starts = ragged()._offsets(self.starts.diff()[index])
        return dataclasses.replace(self, starts=starts, held=self.held[index], writers=self.writers[index])

    def moves(self, index: Tensor) -> tuple[Tensor, Tensor] | None:
        """The rows to read and to write so that item ``i`` becomes item ``index[i]``, if their lengths allow it."""
        kept = self.kept
        if not torch.equal(kept[index], kept) or not torch.equal(self.held[index], self.held):
            return None
        places = kept.cumsum(1) - 1 - (self.seen - self.held)[:, None]
        items, columns = ((self.writers[index] != self.writers) & (places >= 0)).nonzero().unbind(1)
        return self.starts[index[items]] + places[items, columns], self.starts[items] + places[items, columns]


def writers_of(kept: Tensor) -> Tensor:
    return torch.where(kept, torch.arange(len(kept), device=kept.device)[:, None], PADDING)


class Windows:
    """The rows that some items attend to, in the order of their ``starts``, among ``total`` rows."""

    def __init__(self, starts: Tensor, length: Length, total: int) -> None:
        self.starts, self.length, self.total = starts, length, total

    def taken(self, rows: Tensor) -> Tensor:
        if self.length.total == self.total:
            return rows
        starts = self.length.cached(("starts", rows.device), lambda: sent_to(self.starts, rows.device))
        return ops.take_windows(rows, starts, self.length.offsets(rows.device), self.length.total)

    def between_gaps(self, queries: Length, repeats: int, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
        """Offsets of queries and keys, with an item for each gap, and then the longest of each."""

        def make() -> tuple[Tensor, Tensor, int, int]:
            edges = torch.stack([self.starts, self.starts + self.length.on_host()], 1).flatten()
            keys = torch.cat([edges.new_zeros(1), edges, edges.new_full((1,), self.total)])
            own = (queries.offsets(edges.device) * repeats).repeat_interleave(2)
            return sent_to(own, device), sent_to(keys, device), queries.longest * repeats, int(keys.diff().max())

        return self.length.cached(("gaps", queries.constant or queries.serial, repeats, device), make)


class InPlace(ReadOnly):
    """The source of keys or values that are still in the cache. They are copied out only if the model reads them."""

    def __init__(self, rows: Tensor, windows: Windows, shape: tuple[int, ...]) -> None:
        super().__init__("it stands for rows of a cache")
        self.rows, self.windows, self.is_read = rows, windows, False
        self.copy = rows.new_empty_strided((windows.length.total, *shape), [0] * (1 + len(shape)))

    @staticmethod
    def is_unread(x: Any) -> bool:
        return type(x._source) is InPlace and not x._source.is_read

    def refresh(self) -> None:
        if not self.is_read:
            with without_modes():
                self.copy.data = self.windows.taken(self.rows).view(self.copy.shape)
            self.is_read = True
