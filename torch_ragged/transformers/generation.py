"""``generate`` is transformers' own loop, which needs dense prompts that are padded on the left."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..tensor import RaggedTensor, masked_select
from .columns import span_of
from .forward import CACHES
from .inputs import TOKENS
from .trainer import padded_batch


def unpadded_generate(model: Any, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Tensor):
        kwargs[model.main_input_name], args = args[0], args[1:]
    elif isinstance(kwargs.get("inputs"), Tensor):
        kwargs[model.main_input_name] = kwargs.pop("inputs")
    continues = not model.config.is_encoder_decoder
    is_ragged = any(isinstance(x, RaggedTensor) for x in kwargs.values())
    if is_ragged:
        kwargs = padded_batch(model, kwargs, "left" if continues else "right")
    mask, ids = kwargs.get("attention_mask"), kwargs.get("input_ids")
    has_cache = any(kwargs.get(name) is not None for name in CACHES)
    if not continues or mask is None or mask.dim() != 2 or has_cache or (not is_ragged and mask[:, -1].all()):
        return generate(*args, **kwargs)

    kept = span_of(mask != 0)
    order = kept.byte().argsort(dim=1, stable=True)
    rows = torch.arange(len(order), device=order.device)[:, None]
    for name in (*TOKENS, "attention_mask", "position_ids", "token_type_ids"):
        if kwargs.get(name) is not None:
            kwargs[name] = kwargs[name].expand(*mask.shape, *kwargs[name].shape[2:])[rows, order]
    output = generate(*args, **kwargs)
    if ids is None:
        return output
    sequences = output if isinstance(output, Tensor) else output["sequences"]
    repeats, new = len(sequences) // len(ids), sequences[:, ids.shape[1] :]
    sequences = torch.cat([ids.repeat_interleave(repeats, 0).to(new), new], 1)
    if is_ragged:
        real = torch.cat([kept.repeat_interleave(repeats, 0), torch.ones_like(new, dtype=torch.bool)], 1)
        sequences = masked_select(sequences, real)
    if isinstance(output, Tensor):
        return sequences
    output["sequences"] = sequences
    return output
