"""Attention within each item."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._common import fake, ragged


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    max_query_length: int | None = None,
    max_key_length: int | None = None,
    mask_in_blocks: bool = False,
) -> Tensor:
    """``F.scaled_dot_product_attention`` on each item, for inputs of shape ``(rows, heads, width)``.

    ``mask`` broadcasts to ``(B, heads, T, S)`` and is cut to each item. With ``window=(left, right)``, query ``i`` sees
    the keys from ``i - left`` to ``i + right``; -1 leaves a side open. The maximum lengths spare a GPU a sync.
    With ``mask_in_blocks``, the mask is ``(heads or 1, pairs)`` and holds each item's matrix in turn, without padding.
    """
    return ragged().attention(
        query,
        key,
        value,
        query_offsets,
        key_offsets,
        mask,
        dropout_p,
        is_causal,
        scale,
        window,
        max_query_length,
        max_key_length,
        mask_in_blocks,
    )


@fake("_attention")
def _(query: Tensor, key: Tensor, value: Tensor, *rest: object) -> tuple[Tensor, ...]:
    wide = torch.promote_types(query.dtype, torch.float32)
    out, statistics = (
        query.new_empty(*query.shape[:2], value.shape[2]),
        query.new_empty(*query.shape[:2], 2, dtype=wide),
    )
    return out, statistics, query.new_empty(2, dtype=torch.int64)


@fake("_attention_backward")
def _(grad: Tensor, out: Tensor, statistics: Tensor, random_state: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    query, key, value, _, _, mask, *_, for_mask = rest
    return *(x.new_empty(x.shape) for x in (query, key, value)), (
        mask.new_empty(mask.shape) if for_mask and mask is not None else query.new_empty(0)
    )
