"""The attention that ``unpad`` gives a model. It is ``sdpa``, but needs no mask for causal or sliding attention, never
splits the batch, and reads a cache where it lies."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from .. import ops
from .._private import as_plain_tensors, assert_async, is_compiling, without_modes
from ..tensor.arithmetic import Arithmetic
from ..tensor.batch import Batch, first_structure, for_autocast, unwrap, wrap
from ..tensor.constructors import constructor
from ..tensor.length import Length
from ..tensor.rules.attention import aligned_at_the_end, as_given, as_sequences, attend, in_blocks
from ..tensor.type import RaggedTensor
from .layout import InPlace
from .state import call

NAME = "torch_ragged"
_sdpa, _sdpa_mask = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]


class Band(NamedTuple):
    """In place of a mask: a query sees so many keys before and after its own, or all for -1."""

    left: int
    right: int


@constructor
def _trusted(mask: RaggedTensor) -> Tensor:
    real = Batch.of(mask).rows.all()
    assert_async(real, "unpad: a mask has a 0 where a compiled model, or one that edits its mask, cannot serve it")
    return real


def _is_all_ones(mask: Any) -> bool:
    if not isinstance(mask, RaggedTensor):
        return mask is None
    if is_compiling() or not (mask.is_cpu or call.has_holes):  # a look would wait for the GPU
        _trusted(mask)
        return True
    with without_modes():
        return bool(Batch.of(mask).rows.all())


def _mask(**options: Any) -> Any:
    """transformers allows a skip where the mask is causal or full, with at most a window."""
    keys, size = options["kv_length"], options.get("local_size")
    if not isinstance(keys, Arithmetic) or not _is_all_ones(options.get("attention_mask")):
        return _sdpa_mask(**options)
    is_causal = options.get("allow_is_causal_skip", True)
    in_chunks = size is not None and size == getattr(options.get("config"), "attention_chunk_size", None)
    if in_chunks or not (is_causal or options.get("allow_is_bidirectional_skip")):
        return _sdpa_mask(**{**options, "attention_mask": None})
    if size is not None and (is_compiling() or options["kv_length"].longest > size):
        return Band(size - 1, 0) if is_causal else Band(size, size)
    return Band(-1, 0) if is_causal and not is_compiling() and _follows_a_cache(options) else None


def _follows_a_cache(options: dict[str, Any]) -> bool:
    """Whether several queries come after earlier keys. Older releases pass their positions, and not their number."""
    queries = options["q_length"] if "q_length" in options else options["cache_position"].shape[0]
    if type(queries) is not Length:
        return queries > 1
    return not queries.is_all(1) and not queries.is_same(options["kv_length"])


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    if (structure := options.pop("ragged_row", None)) is not None:  # see flat.py
        heads = structure.inserted(1)
        q, k, v = (x if isinstance(x, RaggedTensor) else wrap(x.movedim(2, 0), heads) for x in (query, key, value))
        return unwrap(_attention(module, q, k, v, attention_mask, **options)[0]).transpose(0, 1), None
    mask, bias = attention_mask, options.get("position_bias")
    if not isinstance(key, RaggedTensor) or options.get("softcap") is not None:
        return _sdpa(module, query, key, value, mask, **options)
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    band = (-1, 0 if is_causal and mask is None else -1)
    if isinstance(mask, Band):
        band, mask = (mask.left, mask.right), None
    if bias is not None and mask is not None:
        mask = torch.where(mask, bias, torch.finfo(bias.dtype).min) if mask.dtype == torch.bool else bias + mask
    mask = bias if mask is None else mask
    return _attend(query, key, value, mask, band, options.get("dropout", 0.0), options.get("scaling")), None


@constructor
def _attend(query: Any, key: Any, value: Any, mask: Any, band: Any, dropout: float, scale: Any) -> Tensor:
    """Each item's last query lines up with its last key. The result is ``(B, T, heads, width)``."""
    with without_modes(), as_plain_tensors():
        like = first_structure(query, key)
        q = as_sequences("attention", query, like, 4)
        in_place = InPlace.is_unread(key) and InPlace.is_unread(value) and not dropout
        k, v = (
            Batch(x._rows, x._structure) if in_place else as_sequences("attention", x, like, 4) for x in (key, value)
        )
        is_step = q.structure.count.is_all(1)
        if band == (-1, 0) and is_step:
            band = (-1, -1)
        if band != (-1, -1) and not is_compiling() and (in_place or not q.structure.count.is_same(k.structure.count)):
            mask, band = _with_band(mask, q, k, band[0]), (-1, -1)
        elif band != (-1, -1):
            q.structure.count.require_same(k.structure.count)
        if in_place:
            out = _on_cache(q, k, key._source, value._source, mask, scale, is_step)
        else:
            out = attend(q, k, v, mask, dropout, False, scale, True, None if band == (-1, -1) else band)
        return as_given(out, query).permuted([0, 2, 1, 3]).result()


def _with_band(bias: Any, q: Batch, k: Batch, left: int) -> Batch:
    seen = aligned_at_the_end(q, k, left)
    if bias is None:
        return seen
    rows = in_blocks(bias, q, k, q.rows.shape[1:-1]).T
    rows = rows.masked_fill(~seen.rows.view(-1, 1), -torch.inf)
    return seen.with_rows(rows[:, None] if seen.structure.hidden else rows)


def _on_cache(q: Batch, k: Batch, keys: InPlace, values: InPlace, mask: Any, scale: Any, is_step: bool) -> Batch:
    """To the operator, the room between two items is an item without queries."""
    query, key, value = (for_autocast(x) for x in (q.rows.flatten(1, -2), keys.rows, values.rows))
    count, heads, width = query.shape
    group = heads // key.shape[1] if is_step and mask is None else 1
    if group > 1:  # the heads that share their keys pass for the queries of one head, so that those are read once
        query = query.view(count, -1, group, width).transpose(1, 2).reshape(count * group, -1, width)
    mask = None if mask is None else in_blocks(mask, q, k, q.rows.shape[1:-1])
    query_offsets, key_offsets, most, widest = keys.windows.between_gaps(q.structure.count, group, query.device)
    scale = None if scale is None else float(scale)
    out = ops.attention(
        query, key, value, query_offsets, key_offsets, mask, 0.0, False, scale, None, most, widest, mask is not None
    )
    out = out.view(count, group, -1, out.shape[-1]).transpose(1, 2)
    return q.with_rows(out.reshape(*q.rows.shape[:-1], out.shape[-1]))


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
