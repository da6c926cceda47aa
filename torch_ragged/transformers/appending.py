"""The layers of a cache as the model sees them during one run."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .. import ops
from .._private import without_modes
from ..ops._common import ragged
from ..tensor.batch import Batch, is_ragged, wrap
from ..tensor.blocks import with_ragged
from ..tensor.length import Length
from ..tensor.number import Items, sent_to
from ..tensor.structure import Structure
from .inputs import Unserved
from .layer import RaggedLayer
from .layout import InPlace, Layout, Windows


class Group:
    """The items of one run, within ``call``, a CacheInCall. The layers share what it works out."""

    def __init__(self, call: Any, items: Items | None, numbers: Tensor) -> None:
        self.call, self.items, self.numbers = call, items, numbers
        self._known: dict[Any, Any] = {}

    def _once(self, key: Any, make: Any) -> Any:
        if key not in self._known:
            with without_modes():
                self._known[key] = make()
        return self._known[key]

    def size(self, sizes: Tensor) -> Any:
        """As the model reads a size: a number, or one for each item."""
        length = Length.of_sizes(self.items or Items(1), sizes[self.numbers])
        is_plain = self.items is None or (not self.items.hidden and length.common_value() is not None)
        return length.common_value() if is_plain else length

    def sizes(self, layout: Layout, window: int | None) -> tuple[Any, Any]:
        """How many tokens have been seen, and how many of them the next one attends to."""
        return self._once(
            ("sizes", layout, window), lambda: (self.size(layout.seen), self.size(layout.visible(window)))
        )

    def tensors(self, layer: RaggedLayer, is_updated: bool) -> list[Tensor]:
        """The keys and values to attend to, as ``(B, heads, tokens, width)``."""
        layout, window = layer.layout, layer.sliding_window

        def make() -> tuple[Windows, Structure]:
            visible, items = layout.visible(window), self.items or Items(1)
            length = Length.of_sizes(items, (visible + self.call.lengths * is_updated)[self.numbers])
            starts = (layout.starts[:-1] + layout.held - visible)[self.numbers]
            structure = Structure(items, (length,), (2,), None if items.hidden else 0)
            return Windows(starts, length, int(layout.starts[-1])), structure

        windows, structure = self._once(("windows", layout, window, is_updated), make)
        with without_modes():
            if self.items is None:
                first = int(windows.starts)
                return [x[None, first : first + windows.length.total].transpose(1, 2) for x in layer.rows]
            lead = (1,) * self.items.hidden
            if not self.call.appends or windows.length.total == windows.total:
                return [wrap(windows.taken(x).view(-1, *lead, *x.shape[1:]), structure) for x in layer.rows]
            sources = [InPlace(x, windows, (*lead, *x.shape[1:])) for x in layer.rows]
            results = [wrap(source.copy, structure) for source in sources]
        for result, source in zip(results, sources, strict=True):
            result._source = source
        return results

    def append(self, layer: RaggedLayer, new: list[Tensor]) -> None:
        layout, lengths = layer.layout, self.call.lengths

        def make() -> Tensor:
            offsets = ragged()._offsets(lengths[self.numbers])
            ends = (layout.starts[:-1] + layout.held)[self.numbers]
            return sent_to(ops.spread(ends, offsets) + ops.positions(offsets), layer.device)

        places = self._once(("places", layout, layer.device), make)
        with without_modes():
            for rows, x in zip(layer.rows, new, strict=True):
                if self.items is not None and self.items.hidden:
                    batch = Batch.of(x) if is_ragged(x) else Batch.of_dense(x, Structure(self.items, batch_dim=None))
                    given = with_ragged(batch, [2]).rows.flatten(1, 2)
                else:
                    given = x.transpose(1, 2).flatten(0, 1)
                if given.shape != (len(places), *rows.shape[1:]):
                    raise Unserved("a cache that does not hold one key for each token")
                rows.index_copy_(0, places, given.to(rows.dtype))
        self.call.appended.add(layer)

    def layer(self, layer: Any) -> Any:
        """What the model gets in place of ``layer``."""
        return AppendingLayer(layer, self) if type(layer) is RaggedLayer else copy.copy(layer)


class AppendingLayer(DynamicLayer):
    """A layer as the model sees it, which writes new tokens into the room after each item."""

    is_initialized = True
    joined: list[Tensor] | None = None  # with gradients, the old and the new tokens in new tensors

    def __init__(self, layer: RaggedLayer, group: Group) -> None:
        self._layer, self._group, self._is_updated = layer, group, False
        self.sliding_window, self.is_sliding = layer.sliding_window, layer.is_sliding

    def _sizes(self) -> tuple[Any, Any]:
        layout = self._group.call.after(self._layer.layout) if self._is_updated else self._layer.layout
        return self._group.sizes(layout, self.sliding_window)

    def get_seq_length(self) -> Any:
        return self._sizes()[0]

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, Any]:
        seen, visible = self._sizes()
        count = (
            query_length.shape[0] if isinstance(query_length, Tensor) else query_length
        )  # older releases pass positions
        return visible + count, seen - visible if self.is_sliding else 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if self._is_updated:
            raise Unserved("a layer of the cache that is updated twice in one call")
        new = [key_states, value_states]
        if self._group.call.appends:
            self._group.append(self._layer, new)
        else:
            self.joined = [torch.cat(both, 2) for both in zip(self._tensors(), new, strict=True)]
        self._is_updated = True
        return tuple(self._tensors())

    def _tensors(self) -> list[Tensor]:
        return self.joined or self._group.tensors(self._layer, self._is_updated)

    @property
    def keys(self) -> Tensor:
        return self._tensors()[0]

    @property
    def values(self) -> Tensor:
        return self._tensors()[1]
