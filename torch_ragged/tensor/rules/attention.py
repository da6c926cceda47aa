"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..._private import is_compiling
from ..batch import Batch, first_structure, for_autocast, is_ragged
from ..blocks import coordinates, per_row
from ..checks import expected, known
from ..errors import unsupported
from ..number import Number
from ..operands import Frame, common_structure, unexpanded
from ..registry import Function, rule
from ..strides import with_levels
from ..structure import Structure
from .forms import padded


def as_sequences(func: Any, x: Any, like: Structure, rank: int) -> Batch:
    """``x`` as a batch of ``rank`` dims that is ragged on dim -2 alone."""
    if isinstance(x, Batch):
        batch = x
    elif is_ragged(x):
        batch = Batch.of(x)
    else:
        batch = Batch.of_dense(x[(None,) * (rank - x.dim())], like)
    batch = batch.with_rank(rank) if like.hidden else batch
    if batch.dim() != rank or batch.structure.batch_dim or batch.structure.dims not in ((), (rank - 2,)):
        raise unsupported(func, "unless the inputs are dense or ragged on dim -2, as in (B, heads, T, width),")
    return batch.widened(rank - 2)


def _dense_mask(mask: Tensor, shape: Sequence[int], heads: Sequence[int]) -> Tensor:
    """As (B or 1, heads or 1, T, S). ``shape`` is that of the padded scores, with a batch dim."""
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > len(shape) or not all(known(size == 1) or expected(size == full) for size, full in sizes):
        raise RuntimeError(f"a mask of shape {tuple(mask.shape)} does not broadcast to the scores, {tuple(shape)}.")
    mask = unexpanded(mask, list(range(mask.dim())))[(None,) * (len(shape) - mask.dim())]
    if all(known(size == 1) for size in mask.shape[1:-2]):
        return mask.flatten(0, -3)[:, None]
    return mask.expand(-1, *heads, -1, -1).flatten(1, -3)


def _kernel_mask(mask: Any, q: Batch, k: Batch, heads: Sequence[int]) -> tuple[Tensor, bool]:
    """The mask for the operator, and whether it is in blocks."""
    queries, keys, rank = q.structure.count, k.structure.count, q.dim()
    shape = (q.structure.items.count, *heads, queries.padded, keys.padded)
    if isinstance(mask, Tensor) and not is_ragged(mask):
        for length, size in zip((keys, queries), reversed(mask.shape), strict=False):
            if q.structure.hidden and not known(size == 1) and not length.is_all(size):
                raise unsupported("attention", "with a mask of a fixed size")
        return _dense_mask(mask[None] if q.structure.hidden and mask.dim() == rank else mask, shape, heads), False
    mask = mask if isinstance(mask, Batch) else Batch.of(mask)
    mask = mask.with_rank(rank) if mask.structure.hidden else mask
    sides = {rank - 2: queries, rank - 1: keys}
    if mask.dim() != rank or mask.structure.batch_dim or not set(mask.structure.dims) <= set(sides):
        raise unsupported("attention", "with a mask that is ragged on other dims than the last two")
    for dim in mask.structure.dims:
        sides[dim].require_same(mask.structure.length(dim))
    if len(mask.structure.dims) == 1 and not is_compiling():  # such as one for the keys alone
        (dim,) = mask.structure.dims
        if mask.size(2 * rank - 3 - dim) == 1 and shape[0] * sides[dim].padded <= (queries * keys).total:
            return _dense_mask(padded(mask, 0, {dim + mask.structure.hidden: sides[dim].padded}), shape, heads), False
    return in_blocks(mask, q, k, heads), True


def in_blocks(mask: Any, q: Batch, k: Batch, heads: Sequence[int]) -> Tensor:
    """As ``(heads or 1, pairs)``, with each item's matrix in turn."""
    rank = q.dim()
    mask = mask if isinstance(mask, Batch) else Batch.of(mask) if is_ragged(mask) else Batch.of_dense(mask, q.structure)
    sides = {rank - 2: q.structure.count, rank - 1: k.structure.count}
    for dim in sides:
        if mask.is_dense(dim) and not known(mask.size(dim) == 1):
            mask = mask.widened(dim) if mask.structure.hidden or sides[dim].constant is not None else mask
    pairs = Structure(q.structure.items, tuple(sides.values()), tuple(sides), q.structure.batch_dim)
    rows = Frame(pairs, rank).rows_of(mask)
    if any(not known(size == 1) for size in rows.shape[1:]):
        rows = rows.expand(-1, *heads)
    return rows.reshape(rows.shape[0], math.prod(rows.shape[1:])).T


def attend(
    q: Batch,
    k: Batch,
    v: Batch,
    mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
    enable_gqa: bool = False,
    window: Any = None,
) -> Batch:
    """On what ``as_sequences`` gives."""
    keys = common_structure([k.structure, v.structure])
    k, v = (Batch(Frame(keys, x.dim()).rows_of(x), keys) for x in (k, v))
    rows, heads = [for_autocast(x.rows) for x in (q, k, v)], q.rows.shape[1:-1]
    if isinstance(scale, Number):
        rows[0], scale = rows[0] * Frame.of(q).rows_of_number(scale.on(q.rows.device)).to(rows[0].dtype), 1.0
    # The operator has one dim of heads, and shares a head of keys among neighbouring heads of queries.
    fits = k.rows.shape[1:-1] == v.rows.shape[1:-1] and k.rows.shape[1:-2] == heads[:-1]
    if not (fits and (not heads or enable_gqa or k.rows.shape[-2] == heads[-1] or math.prod(k.rows.shape[1:-1]) == 1)):
        if enable_gqa and heads:
            rows[1:] = [x.repeat_interleave(heads[-1] // x.shape[-2], -2) for x in rows[1:]]
        heads = torch.broadcast_shapes(*[x.shape[1:-1] for x in rows])
        rows = [x.expand(-1, *heads, -1) for x in rows]
    query, key, value = [
        x if x.dim() == 3 else x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]) for x in rows
    ]
    has_blocks = False
    if mask is not None:
        mask, has_blocks = _kernel_mask(mask, q, k, heads)
    longest = q.structure.count.padded, k.structure.count.padded
    scale = None if scale is None else float(scale)
    out = ops.attention(
        query,
        key,
        value,
        q.offsets(),
        k.offsets(),
        mask,
        float(dropout_p),
        is_causal,
        scale,
        window,
        *longest,
        has_blocks,
    )
    return q.with_rows(out if len(heads) == 1 else out.view(out.shape[0], *heads, out.shape[-1]))


def as_given(out: Batch, query: Any) -> Batch:
    """Dense again on dim -2, if the query was."""
    dim = query.dim() - 2
    return out if is_ragged(query) and query._structure.dims else out.narrowed(query.shape[dim])


def aligned_at_the_end(q: Batch, k: Batch, left: int = -1) -> Batch:
    """The causal mask in which each item's last query sees its last key. With ``left``, only so many before that."""
    queries, keys, rank = q.structure.count, k.structure.count, q.dim()
    pairs = Structure(q.structure.items, (queries, keys), (rank - 2, rank - 1), q.structure.batch_dim)
    query, key = (coordinates(pairs, dim, q.rows) for dim in pairs.dims)
    behind = query + per_row(keys - queries, pairs, q.rows) - key
    seen = behind >= 0 if left < 0 else (behind >= 0) & (behind <= left)
    return Batch(seen.view(seen.shape[0], *[1] * (rank - len(pairs.special_dims))), pairs)


@rule("scaled_dot_product_attention", takes_lengths=True)
def scaled_dot_product_attention(
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    like, rank = first_structure(query, key, value, attn_mask), max(query.dim(), key.dim(), value.dim())
    if not like.hidden and not any(map(is_ragged, (query, key, value))):
        raise unsupported(func, "with only a ragged mask")
    q, k, v = (as_sequences(func, x, like, rank) for x in (query, key, value))
    if not like.hidden and is_ragged(key) != is_ragged(value):  # the dense one has the padded size
        model = k if is_ragged(key) else v
        k, v = (model.with_rows(Frame.of(model).all_rows_of(x)) for x in (key, value))
    if (variant := getattr(attn_mask, "variant", None)) is not None:  # torch's CausalBias, whose contents mean nothing
        is_causal = variant.name == "UPPER_LEFT" or q.structure.count.is_same(k.structure.count)
        attn_mask = None if is_causal else aligned_at_the_end(q, k)
    result = as_given(attend(q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa), query).result()
    return with_levels(result, (3, 1, 2, 0) if rank == 4 else None)  # torch's kernels put the heads inside too
