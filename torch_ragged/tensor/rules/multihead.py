"""The function behind nn.MultiheadAttention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ..._private import is_compiling, mask_is_left_aligned
from ..batch import Batch, first_structure, is_ragged
from ..blocks import with_last
from ..checks import known
from ..contraction import Term, contracted
from ..errors import unsupported
from ..length import Length
from ..operands import Frame
from ..registry import Function, rule
from ..structure import Structure
from .along import counting, softmax_along
from .attention import as_sequences, attend
from .pointwise import calculate
from .reductions import reduce_to_batch


def _batch_first(x: Any, like: Structure) -> Batch:
    """From (T, B, E). Inside per_item, B is a dense dim."""
    if x.dim() != 3 or (
        is_ragged(x) and (x._structure.dims not in ((), (0,)) or x._structure.batch_dim not in (None, 1))
    ):
        raise unsupported("MultiheadAttention", "without batch_first=True or a transpose to (T, B, E)")
    return as_sequences(
        "MultiheadAttention", Batch.of(x).permuted([1, 0, 2]) if is_ragged(x) else x.transpose(0, 1), like, 3
    )


def _as_heads(batch: Batch, rows: Tensor, heads: int) -> Batch:
    """As (B, heads, T, width)."""
    return Batch(rows.unflatten(-1, (heads, rows.shape[-1] // heads)), batch.structure.inserted(1))


def _additive(mask: Any, dtype: torch.dtype) -> Any:
    """In nn.MultiheadAttention, True hides a key."""
    if isinstance(mask, Batch):
        return mask.with_rows(_additive(mask.rows, dtype))
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf) if mask.dtype == torch.bool else mask


def _masks(attn_mask: Any, key_padding_mask: Any, heads: int) -> list[Any]:
    """Those that are given, as operands for the scores (B, heads, T, S)."""
    masks = []
    if attn_mask is not None:
        mask = Batch.of(attn_mask) if is_ragged(attn_mask) else attn_mask
        if isinstance(mask, Batch) and (
            mask.dim() not in (2, 3) or not mask.structure.hidden or 0 in mask.structure.dims[: mask.dim() - 2]
        ):
            raise unsupported("MultiheadAttention", "with a ragged attn_mask")
        if mask.dim() == 3 and isinstance(mask, Batch):
            mask = Batch(mask.rows.unflatten(1, (-1, heads)), mask.structure.inserted(0))
        elif isinstance(mask, Tensor) and mask.dim() == 3:
            mask = mask.unflatten(0, (-1, heads))
        masks.append(mask)
    if key_padding_mask is not None:
        mask = key_padding_mask
        masks.append(Batch.of(mask).unsqueezed(1).unsqueezed(1) if is_ragged(mask) else mask[:, None, None])
    return masks


def _pairs(q: Batch, k: Batch) -> Frame:
    """That of the scores."""
    return Frame(Structure(q.structure.items, (q.structure.count, k.structure.count), (2, 3), q.structure.batch_dim), 4)


def _for_pairs(frame: Frame, mask: Any) -> Batch:
    """Cuts a mask to the items before it meets another, since the sum of two padded ones has all pairs of all items."""
    structure = frame.structure
    fixed = [d for d in (2, 3) if structure.length(d).constant is not None]
    if structure.hidden and not isinstance(mask, Batch):
        mask = Batch.of_dense(mask, structure)
    if isinstance(mask, Batch):
        mask = mask.with_rank(4) if structure.hidden else mask
        for dim in fixed if mask.dim() == 4 else ():
            mask = mask.widened(dim) if mask.is_dense(dim) and not known(mask.size(dim) == 1) else mask
    return Batch(frame.all_rows_of(mask), structure)


def _hides_nothing(mask: Any, k: Batch) -> bool:
    """Whether a dense key_padding_mask marks the padding alone, as it usually does."""
    if is_ragged(mask) or mask.requires_grad or not mask.is_cpu or is_compiling() or k.structure.hidden:
        return False
    return not Frame(k.structure.removed([1]), 2).rows_of(mask).any()


def _with_weights(q: Batch, k: Batch, v: Batch, mask: Any, dropout_p: float, is_causal: bool) -> tuple[Batch, Batch]:
    lead, batch_dim = "bh" if q.structure.hidden else "h", q.structure.batch_dim
    query, key = (
        Term(q.with_rows(q.rows / math.sqrt(q.rows.shape[-1])).item(), lead + "td"),
        Term(k.item(), lead + "sd"),
    )
    scores = contracted(query, key, lead + "ts").arranged(lead + "ts").with_batch(batch_dim)
    if is_causal:
        future = calculate(torch.gt, counting(scores, 3), counting(scores, 2))
        scores = calculate(torch.masked_fill, scores, future, -math.inf)
    if mask is not None:
        scores = calculate(lambda x, bias: x + bias.to(x.dtype), scores, mask)
    weights = softmax_along("softmax", scores, 3)
    weights = weights.with_rows(torch.dropout(weights.rows, dropout_p, True))
    out = contracted(Term(weights.item(), lead + "ts"), Term(v.item(), lead + "sd"), lead + "td")
    return out.arranged(lead + "td").with_batch(batch_dim), weights


def _appended(batch: Batch, row: Tensor, length: Length) -> Batch:
    """With one more row at the end of each item."""
    count = batch.structure.items.count
    extra = row.to(batch.rows.dtype).view(batch.rows.shape[-2:]).expand(count, *batch.rows.shape[1:])
    rows, _ = ops.cat_items([batch.rows, extra], [batch.offsets(), torch.arange(count + 1, device=extra.device)])
    return Batch(rows, batch.structure.with_length(2, length))


def _dense_where_fixed(batch: Batch, sizes: dict[int, Any]) -> Batch:
    """Makes those ragged dims dense again that were so in the input."""
    for dim, size in sizes.items():
        if size is not None:
            batch = with_last(batch, [dim]).narrowed(size)
    return batch


@rule("", F.multi_head_attention_forward)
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
    parameters = in_proj_weight, in_proj_bias, bias_k, out_proj_weight, out_proj_bias, q_proj_weight, k_proj_weight
    if static_k is not None or static_v is not None or any(map(is_ragged, (*parameters, bias_v, v_proj_weight))):
        raise unsupported(func, "with static_k, static_v or ragged parameters")
    like = first_structure(query, key, value, key_padding_mask, attn_mask)
    q, k, v = (_batch_first(x, like) for x in (query, key, value))
    fixed = {2: q.structure.count.constant, 3: k.structure.count.constant}
    if query is key and key is value and not use_separate_proj_weight:
        rows = list(F.linear(q.rows, in_proj_weight, in_proj_bias).chunk(3, -1))
    else:
        weights = (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else in_proj_weight.chunk(3)
        biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        inputs = (
            q.rows,
            k.rows,
            Frame.of(k).all_rows_of(
                v if is_ragged(value) or not is_ragged(key) or like.hidden else value.transpose(0, 1)
            ),
        )
        rows = [F.linear(*each) for each in zip(inputs, weights, biases, strict=True)]
    q, k, v = (_as_heads(x, part, num_heads) for x, part in zip((q, k, k), rows, strict=True))

    if is_causal and attn_mask is not None:  # a hint that the mask is causal, which torch takes in just this case
        attn_mask, is_causal = (None, True) if key_padding_mask is None and not need_weights else (attn_mask, False)
    if key_padding_mask is not None and _hides_nothing(key_padding_mask, k):
        key_padding_mask = None
    masks = [_additive(mask, q.rows.dtype) for mask in _masks(attn_mask, key_padding_mask, num_heads)]
    extras = [] if bias_k is None else [(bias_k, bias_v)]
    if add_zero_attn:
        extras.append((out_proj_weight.new_zeros(embed_dim),) * 2)
    if extras and (masks or is_causal):
        raise unsupported("MultiheadAttention", "with a mask together with add_bias_kv or add_zero_attn")
    for extra_key, extra_value in extras:
        length = k.structure.count + 1
        k, v, fixed[3] = _appended(k, extra_key, length), _appended(v, extra_value, length), fixed[3] and fixed[3] + 1

    if len(masks) > 1 or (masks and need_weights):
        masks = [_for_pairs(_pairs(q, k), mask) for mask in masks]
    mask = calculate(torch.add, *masks) if len(masks) > 1 else masks[0] if masks else None
    dropout_p, shown = float(dropout_p) if training else 0.0, None
    if need_weights:
        out, weights = _with_weights(q, k, v, mask, dropout_p, is_causal)
        weights = _dense_where_fixed(weights, fixed)
        shown = (reduce_to_batch("mean", weights, [1]) if average_attn_weights else weights).result()
    else:
        out = attend(q, k, v, mask, dropout_p, is_causal, None)
    out = Batch(F.linear(out.rows.flatten(-2), out_proj_weight, out_proj_bias), out.structure.removed([1]))
    return _dense_where_fixed(out, {1: fixed[2]}).permuted([1, 0, 2]).result(), shown


@rule("", mask_is_left_aligned)
def keep_off_the_fast_path(func: Function, *args: Any) -> bool:
    """nn.TransformerEncoder asks before it converts its input to one of torch's nested tensors."""
    return False
