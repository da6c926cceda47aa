"""A layer of a cache without padding. To its owner, such as ``generate``, it is the padded model's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .. import ops
from ..tensor import nested_tensor_from_jagged
from ..tensor.aliasing import ReadOnly, dense_view
from ..tensor.length import Length
from ..tensor.number import Items, sent_to
from .layout import Layout, Windows

_OWN_POSITIONS = (
    "This cache holds each item's tokens at positions of their own, so only calls that unpad serves can use it. To use "
    "it elsewhere, fill it from padded input with explicit position_ids."
)


class _Unreadable(ReadOnly):
    """A cache that was rebuilt from such keys would look like the padded model's, and have other positions."""

    def refresh(self) -> None:
        raise NotImplementedError(_OWN_POSITIONS)


def stock_layer(window: int | None, contents: Sequence[Tensor] = (), seen: Any = 0) -> Any:
    layer = DynamicLayer() if window is None else DynamicSlidingWindowLayer(window)
    if contents:
        layer.lazy_initialization(*contents)
        layer.keys, layer.values = contents
    if window is not None:
        layer.cumulative_length = seen
    return layer


class RaggedLayer(DynamicLayer):
    """``rows`` has the keys and the values, each as ``(rows, heads, width)``."""

    is_initialized = True

    def __init__(self, rows: list[Tensor], layout: Layout, window: int | None, record_past: bool = False) -> None:
        self.rows, self.layout, self.record_past = rows, layout, record_past
        self.sliding_window, self.is_sliding = window, window is not None
        self.dtype, self.device = rows[0].dtype, rows[0].device

    @property
    def is_writable(self) -> bool:
        return not any(
            x.requires_grad or (x.is_inference() and not torch.is_inference_mode_enabled()) for x in self.rows
        )

    def make_room(self, lengths: Tensor) -> None:
        old = self.layout
        if self.is_writable and old.has_room(lengths):
            return
        window = None if self.record_past else self.sliding_window
        new = old.once(("grown", window, lengths.tolist()), lambda: old.grown(lengths, window))
        starts, offsets = (sent_to(x, self.device) for x in (old.starts[:-1] + old.held - new.held, new.starts))
        self.rows, self.layout = [ops.take_windows(x, starts, offsets, int(new.starts[-1])) for x in self.rows], new

    def get_seq_length(self) -> int:
        return self.layout.columns

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        self._become_padded()
        return self.get_mask_sizes(query_length)

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Only a call on padded tensors comes here."""
        self._become_padded()
        return self.update(*args, **kwargs)

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def reset(self) -> None:
        self._become(stock_layer(self.sliding_window))

    def crop(self, count: int) -> None:
        """A negative count is of the columns to remove, and a positive one of those to keep."""
        old, columns = self.layout, self.get_seq_length()
        new = old.once(("cropped", count), lambda: old.cropped(count if count > 0 else max(columns + count, 0)))
        if (new.held < new.seen.clamp_max((self.sliding_window or 1) - 1)).any():
            raise RuntimeError(f"crop({count}) needs tokens that have left the sliding window of the cache.")
        self.layout = new

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Copies only the tokens in which the beams differ."""
        old = self.layout
        index = torch.arange(len(old.held))[beam_idx.cpu()]
        new, moves = old.once(("picked", index.tolist()), lambda: self._plan(index))
        if moves is None or not self.is_writable:
            new, offsets = old.picked(index), sent_to(old.starts, self.device)
            self.rows = [ops.pick_items(x, offsets, index.to(self.device))[0] for x in self.rows]
        else:
            for x in self.rows:
                x.index_copy_(0, moves[1].to(x.device), x.index_select(0, moves[0].to(x.device)))
        self.layout = new

    def _plan(self, index: Tensor) -> tuple[Layout, Any]:
        old = self.layout
        return Layout(old.starts, old.held, old.writers[index], old.is_ragged, old.positions), old.moves(index)

    def batch_select_indices(self, indices: Any) -> None:
        self.reorder_cache(torch.as_tensor(indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.layout.held)).repeat_interleave(repeats))

    def _copies(self) -> list[Tensor]:
        """The keys and the values, in the form of the caller's input."""
        layout = self.layout
        length = Length.of_sizes(Items(len(layout.held)), layout.held)
        rows = [Windows(layout.starts[:-1], length, len(x)).taken(x) for x in self.rows]
        if layout.is_ragged:
            return [nested_tensor_from_jagged(x, length.offsets(x.device)).transpose(1, 2) for x in rows]
        kept = layout.kept
        held = (kept & (kept.cumsum(1) > (layout.seen - layout.held)[:, None])).to(self.device)
        first = 0 if self.sliding_window is None else max(kept.shape[1] - self.sliding_window + 1, 0)
        padded = [x.new_zeros(*held.shape, *x.shape[1:]).index_put_((held,), x) for x in rows]
        return [x[:, first:].transpose(1, 2) for x in padded]

    def _become_padded(self) -> None:
        if not self.layout.is_as_padded:
            raise NotImplementedError(_OWN_POSITIONS)
        self._become(stock_layer(self.sliding_window, self._copies(), self.get_seq_length()))

    def _become(self, layer: Any) -> None:
        """In place, since a layer cannot reach the list that holds it."""
        self.__dict__, self.__class__ = vars(layer), type(layer)

    def __getattr__(self, name: str) -> Tensor:
        """Whoever reads ``keys`` or ``values`` may write to them, so they become real where they can."""
        if name not in ("keys", "values"):
            raise AttributeError(name)
        layout = self.layout
        if not layout.is_ragged and (layout.positions != "own" or layout.kept.all()):
            self._become_padded()
            return getattr(self, name)
        copy: Any = self._copies()[name == "values"]
        source = (ReadOnly if layout.is_ragged or layout.is_as_padded else _Unreadable)("it is a copy out of a cache")
        if not layout.is_ragged:
            return dense_view(copy, source)
        copy._source = source
        return copy

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("keys", "values"):
            self._become_padded()
        object.__setattr__(self, name, value)
