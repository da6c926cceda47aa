"""Which caches can be unpadded, and what a call leaves in them."""

import copy
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..ops._common import ragged
from ..tensor import RaggedTensor
from ..tensor.batch import Batch, is_ragged
from ..tensor.blocks import with_ragged
from ..tensor.number import Items
from ..tensor.structure import Structure
from .appending import AppendingLayer, Group
from .columns import Side, left_padded_mask
from .inputs import Unserved
from .layer import RaggedLayer, stock_layer
from .layout import Layout, Positions, writers_of


class NotKept:
    """Stands for a cache that was not asked for and that cannot be unpadded. None would silently lose the context."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(NOT_KEPT)


NOT_KEPT = "unpad has not kept this cache. Pass use_cache=True to the call that makes it."


def is_cache(x: Any) -> bool:
    """Some models have a class of their own, which is no subclass of transformers' Cache."""
    return isinstance(x, Cache) or type(x).__name__.endswith("Cache")


def parts_of(cache: Any) -> list[Any]:
    """That of self-attention, and then any of cross-attention."""
    is_pair = type(cache) is EncoderDecoderCache
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def is_known(cache: Any) -> bool:
    """Whether it holds keys and values, and nothing else."""
    kinds = DynamicLayer, DynamicSlidingWindowLayer, RaggedLayer, AppendingLayer
    return all(
        type(part) is DynamicCache and not part.offloading and all(type(layer) in kinds for layer in part.layers)
        for part in parts_of(cache)
    )


def _is_padded(layer: Any) -> bool:
    return type(layer) is not RaggedLayer and layer.get_seq_length() > 0


def past_of(cache: Any) -> Layout | None:
    """The layout of the tokens in a cache of ours."""
    layers = [] if cache is None else parts_of(cache)[0].layers
    return next((layer.layout for layer in layers if type(layer) is RaggedLayer), None)


def holds_padded_layers(cache: Any) -> bool:
    return any(_is_padded(layer) for part in parts_of(cache) for layer in part.layers)


def holds_one_prefix(cache: Any) -> bool:
    """Whether the padded model's cache has the same tokens for all items."""
    values = next(filter(_is_padded, cache.layers)).values
    return bool((values == values[:1]).all())


def dense_layout(cache: Any) -> Layout:
    """For a cache that the padded model has filled, if it has met no padding."""
    first = next(filter(_is_padded, cache.layers))
    kept = torch.ones(len(first.keys), first.get_seq_length(), dtype=torch.bool, device="cpu")
    return Layout(ragged()._offsets(kept.sum(1)), kept.sum(1), writers_of(kept), False, "own")


def adopt(cache: Any, layout: Layout) -> None:
    """Makes such a cache ours."""
    for number, layer in enumerate(cache.layers):
        if _is_padded(layer):
            cache.layers[number] = _layer(_filled(layer), layout.writers, False, "own", {})


class Filled(NamedTuple):
    """A layer as the model has left it."""

    window: int | None
    record_past: bool
    keys: Any  # None if it is empty, or has been appended to in place
    values: Any


def _filled(layer: Any) -> Filled:
    has_own = layer.joined if type(layer) is AppendingLayer else layer.is_initialized and layer.keys.dim() == 4
    keys, values = (layer.keys, layer.values) if has_own else (None, None)
    return Filled(getattr(layer, "sliding_window", None), getattr(layer, "record_past", False), keys, values)


def contents_of(cache: Any) -> list[list[Filled]]:
    """Inside per_item, what must leave with the results."""
    return [list(map(_filled, part.layers)) for part in parts_of(cache)]


def _layer(
    filled: Filled,
    writers: Tensor,
    is_ragged_input: bool,
    positions: Positions,
    known: dict[Any, Layout],
    spare: Any = 0,
) -> RaggedLayer:
    """``spare`` counts the last rows of each item that are no tokens."""

    def as_batch(x: Tensor) -> Batch:
        return with_ragged(Batch.of(x) if is_ragged(x) else Batch(x, Structure(Items(len(x)))), [2])

    keys, values = as_batch(filled.keys), as_batch(filled.values)
    length = keys.structure.count
    key = filled.window, *length.tolist()
    if key not in known:
        rows = length.on_host()
        known[key] = layout = Layout(ragged()._offsets(rows), rows - spare, writers, is_ragged_input, positions)
        needed = layout.seen if filled.window is None else layout.seen.clamp_max(filled.window - 1)
        if ((layout.held < needed) | (layout.held > layout.seen)).any():
            raise Unserved("a cache that does not hold one key for each token")
    return RaggedLayer([keys.rows, values.rows], known[key], filled.window, filled.record_past)


def _columns(side: Side) -> Tensor:
    """On the host, the columns of a side that hold tokens. RaggedTensors count as padded on the left."""
    return left_padded_mask(side.items._structure.count.on_host()) if side.kept is None else side.kept


class CacheInCall:
    """Nothing that the caller can see changes before ``finished``, so the model may run more than once."""

    def __init__(self, cache: Any, side: Side, source: Side | None, positions: Positions) -> None:
        self.cache, self.source, self.kept = cache, source, _columns(side)
        self.lengths, self.is_ragged = self.kept.sum(1), side.kept is None
        self.past = past_of(cache)
        self.positions = positions
        self.real = self.kept if side.is_empty is None else self.kept & ~side.is_empty[:, None]
        self.appends = not torch.is_grad_enabled()  # autograd must keep what it has seen
        self.appended: set[RaggedLayer] = set()
        self.after = functools.cache(lambda layout, kept=self.kept: layout.after(kept, positions))
        for layer in parts_of(cache)[0].layers if cache is not None and self.appends else ():
            if type(layer) is RaggedLayer:
                layer.make_room(self.lengths)

    def seen_by(self, items: Items | None, numbers: Tensor) -> Any:
        """The cache for a run on some of the items. Without ``items``, it is for one, as plain tensors."""
        group, parts = Group(self, items, numbers), [copy.copy(part) for part in parts_of(self.cache)]
        for part in parts:
            part.layers = [group.layer(layer) for layer in part.layers]
        if len(parts) == 1:
            return parts[0]
        pair = copy.copy(self.cache)
        pair.self_attention_cache, pair.cross_attention_cache = parts
        pair.is_updated = dict(pair.is_updated)
        return pair

    def finished(self, contents: list[list[Filled]]) -> Any:
        """The caller's cache with the new tokens, or a new one."""
        after = functools.cache(lambda layout: layout.after(self.real, self.positions))
        own = writers_of(self.real) if self.past is None else after(self.past).writers
        positions = self.positions if self.past is None else after(self.past).positions
        spare = self.lengths - self.real.sum(1)
        known: list[dict[Any, Layout]] = [{}, {}]

        def ragged_layer(filled: Filled, is_cross: bool) -> RaggedLayer | None:
            if filled.keys is None:
                return None
            writers, unused = (self._writers(filled), 0) if is_cross else (own, spare)
            return _layer(filled, writers, self.is_ragged, "given" if is_cross else positions, known[is_cross], unused)

        layers = [[ragged_layer(filled, number == 1) for filled in part] for number, part in enumerate(contents)]
        cache = self.cache
        if cache is None:
            cache = DynamicCache() if len(contents) == 1 else EncoderDecoderCache(DynamicCache(), DynamicCache())
        for part, described, new in zip(parts_of(cache), contents, layers, strict=True):
            part.layers += [stock_layer(filled.window) for filled in described[len(part.layers) :]]
            part.layers[:] = [old if layer is None else layer for old, layer in zip(part.layers, new, strict=True)]
        for layer in self.appended:
            layer.layout = after(layer.layout)
        if len(contents) == 2:
            cache.is_updated.update({number: True for number, layer in enumerate(layers[1]) if layer is not None})
        return cache

    def _writers(self, filled: Filled) -> Tensor:
        """Of a layer of cross-attention."""
        if isinstance(filled.keys, RaggedTensor) and self.source is not None:
            return writers_of(_columns(self.source))
        return writers_of(torch.ones(filled.keys.shape[0], filled.keys.shape[2], dtype=torch.bool, device="cpu"))
