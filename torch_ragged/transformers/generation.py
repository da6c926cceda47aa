"""``generate`` is transformers' own loop, which needs dense prompts that are padded on the left."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..tensor import RaggedTensor, masked_select
from . import cache as caches
from .columns import left_padded_mask, span_of
from .forward import CACHES
from .inputs import TOKENS, Arguments, has_ragged, is_per_token
from .trainer import padded_batch


def _mask_of_padding_token(model: Any, arguments: Arguments, config: Any) -> Tensor | None:
    """Without a mask, transformers takes that token for padding, unless it also ends a text."""

    def setting(name: str) -> Any:
        own = getattr(config, name, None)
        return arguments.get(name, getattr(model.generation_config, name) if own is None else own)

    padding, end = setting("pad_token_id"), setting("eos_token_id")
    if "input_ids" not in arguments or padding is None or (end is not None and (torch.as_tensor(end) == padding).any()):
        return None
    return (arguments["input_ids"] != padding).long()


def _columns_for(prompts: RaggedTensor, cache: Any) -> Tensor:
    """The tokens that a cache holds keep their columns. The others are padded on the left."""
    lengths, held = prompts.lengths().cpu(), []
    if cache is not None and cache.get_seq_length() > 0:
        past = caches.past_of(cache)
        if past is None and not (caches.is_known(cache) and caches.holds_one_prefix(cache)):
            raise NotImplementedError("generate needs padded prompts and their mask for a cache that may hold padding.")
        held = [torch.ones(len(lengths), cache.get_seq_length(), dtype=torch.bool) if past is None else past.kept]
        lengths = lengths - held[0].sum(1)
    if (lengths < 1).any():
        raise ValueError(f"generate: each prompt needs a token that is in no cache, but they have {lengths.tolist()}.")
    return torch.cat([*held, left_padded_mask(lengths)], 1).to(prompts.device)


def _from_ragged(model: Any, arguments: Arguments, cache: Any) -> tuple[Arguments, Tensor]:
    real = _columns_for(next(arguments[name] for name in TOKENS if name in arguments), cache)
    dense = {"attention_mask": real.long()}
    for name, x in arguments.items():
        if isinstance(x, RaggedTensor):
            filler = getattr(model.config, "pad_token_id", None) if name == "input_ids" else 0
            dense[name] = x.values().new_full((*real.shape, *x.shape[2:]), filler or 0).index_put_((real,), x.values())
    return arguments | dense, real


def _padded_on_the_left(arguments: Arguments, mask: Tensor) -> Arguments:
    order = span_of(mask != 0).byte().argsort(dim=1, stable=True)
    rows = torch.arange(len(order), device=order.device)[:, None]
    return {
        name: x.expand(*mask.shape, *x.shape[2:])[rows, order]
        if is_per_token(name) and x.shape[1] == mask.shape[1]
        else x
        for name, x in (arguments | {"attention_mask": mask}).items()
    }


def unpadded_generate(model: Any, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    arguments = {name: x for name, x in kwargs.items() if x is not None or not is_per_token(name)}
    first = args[0] if args else arguments.pop("inputs", None)
    if isinstance(first, Tensor):
        arguments[model.main_input_name] = first
    elif first is not None:
        return generate(*args, **kwargs)
    others = (None, *args[1:]) if args[1:] else ()
    is_ragged = has_ragged(arguments)
    if model.config.is_encoder_decoder:
        mask = arguments.get("decoder_attention_mask")
        if isinstance(arguments.get("decoder_input_ids"), RaggedTensor) or not (mask is None or mask[:, -1].all()):
            raise ValueError("generate: decoder_input_ids must be dense, and padded on the left.")
        return generate(*others, **padded_batch(model, arguments)) if is_ragged else generate(*args, **kwargs)

    cache = next((arguments[name] for name in CACHES if arguments.get(name) is not None), None)
    if is_ragged:
        arguments, real = _from_ragged(model, arguments, cache)
    ids, mask = arguments.get("input_ids"), arguments.get("attention_mask")
    if not is_ragged:
        config = args[1] if args[1:] else arguments.get("generation_config")
        mask = _mask_of_padding_token(model, arguments, config) if mask is None else mask
        if mask is None or mask.dim() != 2 or mask[:, -1].all():
            return generate(*args, **kwargs)
        if cache is not None and cache.get_seq_length() > 0:
            raise ValueError("generate: with a cache that holds tokens, the new ones must be padded on the left.")
        arguments = _padded_on_the_left(arguments, mask)
    output = generate(*others, **arguments)
    if ids is None:
        return output

    sequences = output if isinstance(output, Tensor) else output["sequences"]
    repeats, new = len(sequences) // len(ids), sequences[:, ids.shape[1] :]
    sequences = torch.cat([ids.repeat_interleave(repeats, 0).to(new), new], 1)
    if is_ragged:
        sequences = masked_select(
            sequences, torch.cat([real.repeat_interleave(repeats, 0), real.new_ones(new.shape)], 1)
        )
    if isinstance(output, Tensor):
        return sequences
    output["sequences"] = sequences
    return output
