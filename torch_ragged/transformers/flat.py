"""A shortcut for small batches, where the cost of each call under per_item shows. A layer that is known to mix tokens
by attention alone runs on one dense row of all the tokens."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from .._private import has_forward_hooks, innermost_mode, is_compiling, without_innermost_mode
from ..mapping.mode import Run
from ..tensor import RaggedTensor
from ..tensor.batch import unwrap, wrap
from ..tensor.structure import Structure
from .attention import NAME
from .containers import found_in, mapped

_LAYERS = {
    *"BertLayer CamembertLayer RobertaLayer XLMRobertaLayer TransformerBlock GPT2Block".split(),
    *"LlamaDecoderLayer MistralDecoderLayer Qwen2DecoderLayer Qwen3DecoderLayer".split(),
}
_FAMILIES = "bert camembert roberta xlm_roberta distilbert gpt2 llama mistral qwen2 qwen3".split()
_SOURCES = {f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES}
# What else such a layer may hold. Anything that a user has put in might look at the other tokens.
_PARTS = {nn.Linear, nn.LayerNorm, nn.Dropout, nn.Identity, nn.ModuleDict, nn.ParameterDict, nn.SiLU, nn.ReLU}
_SOURCES_OF_PARTS = {*_SOURCES, "transformers.activations", "transformers.pytorch_utils", "peft.tuners.lora.layer"}


def _scales_with_the_batch(module: nn.Module) -> bool:
    """Such a rotary embedding sets its buffer by the batch's last position, so it must see all the tokens."""
    kinds = str(vars(module).get("rope_type"))
    return "dynamic" in kinds or "longrope" in kinds


def has_shortcut(module: nn.Module) -> bool:
    return _scales_with_the_batch(module) or (type(module).__name__ in _LAYERS and type(module).__module__ in _SOURCES)


def _is_as_shipped(layer: nn.Module) -> bool:
    parts = list(layer.modules())
    configs = {id(config): config for part in parts if (config := vars(part).get("config")) is not None}
    return (
        all(type(part) in _PARTS or type(part).__module__ in _SOURCES_OF_PARTS for part in parts)
        and not any(has_forward_hooks(part) or "forward" in vars(part) for part in parts[1:])
        and not vars(layer).get("chunk_size_feed_forward")
        and all(x._attn_implementation == NAME and not x.chunk_size_feed_forward for x in configs.values())
    )


def _fits(x: Any, structure: Structure) -> bool:
    """Whether it is ``(1, T, ...)`` with the lengths of ``structure``, or a cache of self-attention."""
    if not isinstance(x, RaggedTensor):
        return type(x) is DynamicCache
    own = x._structure
    return own.hidden and own.dims == (1,) and x._rows.shape[1] == 1 and own.count.is_same(structure.count)


class _CacheOfRow:
    def __init__(self, cache: Any, structure: Structure, run: Any) -> None:
        self.cache, self.structure, self.run = cache, structure.inserted(1), run

    def update(self, keys: Tensor, values: Tensor, number: int, *args: Any, **kwargs: Any) -> Any:
        new, layers = [wrap(x.movedim(2, 0), self.structure) for x in (keys, values)], self.cache.layers
        if number < len(layers) and type(layers[number]) is DynamicLayer and not layers[number].is_initialized:
            layers[number].lazy_initialization(keys, values)
            layers[number].keys, layers[number].values = new  # as update would, without a copy
            return new
        with self.run:
            return self.cache.update(*new, number, *args, **kwargs)


def flat_forward(layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or not args or not isinstance(args[0], RaggedTensor):
        return forward(*args, **kwargs)
    structure, run = args[0]._structure, innermost_mode()
    is_rotary = _scales_with_the_batch(layer)
    given = found_in((args, kwargs), (Tensor, Cache))
    with without_innermost_mode() if type(run) is Run else contextlib.nullcontext():
        tensors = [x for x in given if not (type(x) is Tensor and x.dim() == 0)]
        if all(_fits(x, structure) for x in tensors) and (is_rotary or _is_as_shipped(layer)):
            if type(run) is Run:
                run.has_items(tensors)

            def flattened(_: str, x: Any) -> Any:
                if isinstance(x, Cache):
                    return _CacheOfRow(x, structure, run)
                return unwrap(x).transpose(0, 1) if isinstance(x, RaggedTensor) else x

            row_args, row_kwargs = mapped((args, kwargs), flattened, kinds=(Tensor, Cache))
            output = forward(*row_args, **row_kwargs, **{} if is_rotary else {"ragged_row": structure})
            return mapped(output, lambda _, x: wrap(x.transpose(0, 1), structure))
    return forward(*args, **kwargs)
