"""Scaled dot-product attention, and the function behind nn.MultiheadAttention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ..._private import mask_is_left_aligned
from ..blocks import blocks_of
from ..checks import check_same_lengths, check_same_sizes, expected, known
from ..history import unwrap, wrap
from ..layout import as_ragged, batch_first, for_autocast, leading, like, max_length, operand, rows_of, time_first
from ..registry import MULTI_RULES, TIME_FIRST_RULES, Function, rule, unsupported
from ..type import RaggedTensor
from . import multi
from .block_products import block_matmul
from .conversion import to_padded_tensor
from .pointwise import pointwise


def _as_batch(x: Tensor, items: int, rank: int) -> RaggedTensor:
    if isinstance(x, RaggedTensor):
        return x
    x = x[(None,) * (rank - x.dim())]
    return as_ragged(x.expand(items, *x.shape[1:]), rank - 2)


def _dense_mask(mask: Tensor, q: RaggedTensor, k: RaggedTensor) -> Tensor:
    if not isinstance(mask, RaggedTensor):
        return mask
    blocks, sides = blocks_of(mask), {mask.dim() - 2: q, mask.dim() - 1: k}
    if not all(d > 0 and d in sides for d in blocks.dims):
        raise unsupported("attention", "with a mask that is ragged on other dims than the last two")
    check_same_sizes(blocks.sizes, torch.stack([sides[d]._offsets.diff() for d in blocks.dims], 1))
    return to_padded_tensor(None, mask, 0)


def _checked_mask(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """With the rank of the scores, which have ``shape`` when padded."""
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > len(shape) or not all(known(size == 1) or expected(size == full) for size, full in sizes):
        raise RuntimeError(f"a mask of shape {tuple(mask.shape)} does not broadcast to the scores, {tuple(shape)}.")
    return mask[(None,) * (len(shape) - mask.dim())]


def _attend(
    q: RaggedTensor, k: RaggedTensor, rows: list[Tensor], mask: Tensor | None, p: float, causal: bool, scale: Any
) -> Tensor:
    query, key, value = [for_autocast(x) for x in rows]
    return ops.attention(
        query, key, value, q._offsets, k._offsets, mask, p, causal, scale, None, max_length(q), max_length(k)
    )


@rule("scaled_dot_product_attention")
@rule("scaled_dot_product_attention", table=MULTI_RULES)
def scaled_dot_product_attention(
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    batches = [x for x in (query, key, value) if isinstance(x, RaggedTensor)]
    rank = max(query.dim(), key.dim(), value.dim())
    if not batches or any(x._dim != rank - 2 or x.dim() != rank for x in batches):
        raise unsupported(func, "unless the inputs are dense or ragged on dim -2, as in (B, heads, T, width),")
    q = _as_batch(query, batches[0].shape[0], rank)
    k = leading([key, value]) if len(batches) > isinstance(query, RaggedTensor) else _as_batch(key, q.shape[0], rank)
    if isinstance(key, RaggedTensor) or isinstance(value, RaggedTensor):
        keys, values = [operand(k, x[(None,) * (rank - x.dim())] if x.dim() < rank else x) for x in (key, value)]
    else:
        keys, values = unwrap(k), unwrap(_as_batch(value, q.shape[0], rank))
    rows, heads = [x.movedim(-2, 0) for x in (unwrap(q), keys, values)], q.shape[1:-2]
    if rank != 4 or not (keys.shape[0] == values.shape[0] and (enable_gqa or keys.shape[0] in (1, heads[0]))):
        if enable_gqa and rank > 3:
            rows[1:] = [x.repeat_interleave(heads[-1] // x.shape[-2], -2) for x in rows[1:]]
        heads = torch.broadcast_shapes(*[x.shape[1:-1] for x in rows])
        rows = [x.expand(-1, *heads, -1).reshape(x.shape[0], math.prod(heads), x.shape[-1]) for x in rows]
    if (variant := getattr(attn_mask, "variant", None)) is not None:  # torch's CausalBias, whose contents mean nothing
        if variant.name != "UPPER_LEFT":
            check_same_lengths(q._offsets, k._offsets)  # then both corners are on the diagonal
        attn_mask, is_causal = None, True
    if attn_mask is not None:
        attn_mask = _checked_mask(_dense_mask(attn_mask, q, k), (q.shape[0], *heads, max_length(q), max_length(k)))
        if rank != 4:
            attn_mask = attn_mask.expand(-1, *heads, -1, -1)[:, None].flatten(1, -3)
    out = _attend(q, k, rows, attn_mask, float(dropout_p), is_causal, None if scale is None else float(scale))
    out = out if rank == 4 else out.view(out.shape[0], *heads, out.shape[-1])
    if isinstance(query, RaggedTensor):
        return like(q, out.movedim(0, -2))
    return out.unflatten(0, (q.shape[0], max_length(q))).movedim(1, -2)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """In nn.MultiheadAttention, True hides a key."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf) if mask.dtype == torch.bool else mask


def _merged_masks(attn_mask: Any, key_padding_mask: Any, q: RaggedTensor, k: RaggedTensor, heads: int) -> Tensor | None:
    mask, shape, dtype = None, (q.shape[0], heads, max_length(q), max_length(k)), q.dtype
    if attn_mask is not None:
        mask = attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, shape[:2])
        mask = _additive(_checked_mask(mask, shape), dtype)
    if key_padding_mask is not None:
        hidden = _additive(_checked_mask(_dense_mask(key_padding_mask, q, k)[:, None, None], shape), dtype)
        mask = hidden if mask is None else mask + hidden
    return mask


def _with_weights(
    q: RaggedTensor, k: RaggedTensor, rows: list[Tensor], mask: Any, dropout_p: float, is_causal: bool, average: bool
) -> tuple[Tensor, Tensor]:
    query, key, value = [x.transpose(0, 1) for x in rows]
    scores = block_matmul(
        wrap(query / math.sqrt(query.shape[-1]), q._offsets, max_length(q), 2),
        wrap(key.mT, k._offsets, max_length(k), 3),
    )
    if is_causal:
        future = torch.ones(scores.shape[2:], dtype=torch.bool, device=query.device).triu(1)
        scores = pointwise(torch.masked_fill, scores, future, -math.inf)
    scores = scores if mask is None else pointwise(torch.add, scores, mask.to(scores.dtype))
    weights: Any = pointwise(torch.dropout, multi.softmax(torch.softmax, scores, 3), dropout_p, True)
    total = query.shape[1]
    out = block_matmul(weights, wrap(value, k._offsets, max_length(k), 2), total)
    shown: Any = multi.reduce(torch.mean, weights, 1) if average else weights
    return unwrap(out).transpose(0, 1), to_padded_tensor(None, shown, 0)


def _appended(batch: RaggedTensor, rows: list[Tensor], extra: list[Tensor]) -> tuple[RaggedTensor, list[Tensor]]:
    """With one more key and value at the end of each item."""
    each = torch.arange(batch.shape[0] + 1, device=batch.device)
    joined = [
        ops.cat_items([x, row.to(x.dtype).reshape(1, -1).expand(batch.shape[0], -1)], [batch._offsets, each])
        for x, row in zip(rows, extra, strict=True)
    ]
    return wrap(*joined[0], max_length(batch) + 1, 1), [x for x, _ in joined]


@rule("", F.multi_head_attention_forward)
@rule("", F.multi_head_attention_forward, table=TIME_FIRST_RULES)
def multi_head_attention(
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Any,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if any(x.dim() != 3 or (isinstance(x, RaggedTensor) and x._dim != 0) for x in (query, key, value)):
        raise unsupported("MultiheadAttention", "without batch_first=True or a transpose to (T, B, E)")
    if static_k is not None or static_v is not None:
        raise unsupported(func, "with static_k or static_v")
    q, k, v = [
        batch_first(x) if isinstance(x, RaggedTensor) else as_ragged(x.transpose(0, 1), 1) for x in (query, key, value)
    ]
    if query is key and key is value and not use_separate_proj_weight:
        rows = list(F.linear(unwrap(q), in_proj_weight, in_proj_bias).chunk(3, -1))
    else:
        weights = (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else in_proj_weight.chunk(3)
        biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        rows = [F.linear(*each) for each in zip((rows_of(q), rows_of(k), operand(k, v)), weights, biases, strict=True)]

    if is_causal and attn_mask is not None:  # a hint that the mask is causal, which torch takes in just this case
        attn_mask, is_causal = (None, True) if key_padding_mask is None and not need_weights else (attn_mask, False)
    mask = _merged_masks(attn_mask, key_padding_mask, q, k, num_heads)
    for extra in [[bias_k, bias_v]] * (bias_k is not None) + [
        [out_proj_weight.new_zeros(embed_dim)] * 2
    ] * add_zero_attn:
        if mask is not None or is_causal:
            raise unsupported("MultiheadAttention", "with a mask together with add_bias_kv or add_zero_attn")
        k, rows[1:] = _appended(k, rows[1:], extra)

    rows, dropout_p = [x.unflatten(1, (num_heads, embed_dim // num_heads)) for x in rows], dropout_p if training else 0
    shown = None
    if need_weights:
        out, shown = _with_weights(q, k, rows, mask, float(dropout_p), is_causal, average_attn_weights)
    else:
        out = _attend(q, k, rows, mask, float(dropout_p), is_causal, None)
    out = F.linear(out.flatten(1), out_proj_weight, out_proj_bias)
    if isinstance(query, RaggedTensor):
        return time_first(like(q, out)), shown
    return out.unflatten(0, q.shape[:2]).transpose(0, 1), shown


@rule("", mask_is_left_aligned)
def keep_off_the_fast_path(func: Function, *args: Any) -> bool:
    """nn.TransformerEncoder asks before it converts its input to one of torch's nested tensors."""
    return False
