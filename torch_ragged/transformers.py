"""Runs Hugging Face models on real tokens only. Needs ``transformers`` 5.

A head runs on RaggedTensors, which keeps its pooling and its loss within each item. The base model under it runs on one
flat row, with an attention function that knows where the items are.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from . import ops
from ._private import REPLICATE
from .tensor import RaggedTensor, as_nested_tensor, nested_tensor_from_jagged
from .tensor.dispatch import with_padded_sizes

__all__ = ["unpad"]

Model = TypeVar("Model", bound=PreTrainedModel)
Arguments = dict[str, Any]

FAMILIES = ("bert", "camembert", "distilbert", "gpt2", "llama", "mistral", "qwen2", "qwen3", "roberta", "xlm-roberta")
HEADS = ("ForCausalLM", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "LMHeadModel")
_INPUTS = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
_LABELS, _IGNORED = ("labels", "shift_labels"), -100
_SETTINGS = (
    "attention_mask",
    "return_dict",
    "output_hidden_states",
    "num_items_in_batch",
    "is_causal",
    "ragged_rows",
    "use_cache",
)
# Generation passes one of these, and gets the ordinary path.
_OF_GENERATION = ("cache", "past_key_values", "use_cache", "logits_to_keep")


class _Rows(NamedTuple):
    """Where the items are in the flat row."""

    offsets: Tensor
    longest: int
    key_offsets: Tensor
    keys: Tensor | None  # the rows that are attended to, if not all


def unpad(model: Model) -> Model:
    """Changes ``model`` in place to skip padding, and returns it. Its weights and ``state_dict`` stay as they are.

    It then takes a tokenizer's padded output, or RaggedTensors, and returns its outputs in the same form.
    """
    name, family = type(model).__name__, getattr(getattr(model, "config", None), "model_type", None)
    if family not in FAMILIES or not type(model).__module__.startswith("transformers.models."):
        raise NotImplementedError(
            f"unpad serves transformers' own models of the types {', '.join(FAMILIES)}, but got a {name} of type "
            f"{family!r}. In a model of your own, call it on the base model."
        )
    base = model.base_model
    if model is not base and not name.endswith(HEADS):
        raise NotImplementedError(f"unpad serves base models and the heads {', '.join(HEADS)}, but got a {name}.")
    if size := getattr(model.config, "chunk_size_feed_forward", 0):
        raise NotImplementedError(f"unpad needs a model whose chunk_size_feed_forward is 0, but it is {size}.")
    model.set_attn_implementation("torch_ragged")
    for module in {model, base}:
        if getattr(module.forward, "func", None) is not _forward:
            _replace_forward(module)
    return model


def _replace_forward(module: Any) -> Any:
    """With partials, which deepcopy and pickle bind to the copy."""
    signature = inspect.signature(module.forward)
    forward = vars(module).get("forward") or functools.partial(type(module).forward, module)
    module.forward = functools.partial(_forward, module, forward, signature)
    module.forward.__signature__ = signature
    setattr(module, REPLICATE, functools.partial(_replica, module))
    return module


def _replica(module: Any) -> Any:
    replica = getattr(type(module), REPLICATE)(module)
    del replica.forward
    return _replace_forward(replica)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, ragged_rows: _Rows | None = None, **options: Any
) -> tuple[Tensor, Any]:
    if ragged_rows is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    for name in ("position_bias", "softcap", "s_aux"):
        if options.get(name) is not None:
            raise NotImplementedError(f"unpad does not serve attention with {name}.")
    offsets, longest, key_offsets, keys = ragged_rows
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    key, value = (x.to(query.dtype) if keys is None else x[keys].to(query.dtype) for x in (key, value))
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    width = options.get("sliding_window")
    if width is not None and not causal:
        raise NotImplementedError("unpad does not serve a sliding window that is not causal.")
    window, dropout = None if width is None else (width - 1, 0), float(options.get("dropout", 0))
    out = ops.attention(
        query, key, value, offsets, key_offsets, None, dropout, causal, options.get("scaling"), window, longest, longest
    )
    return out[None], None


def _is_given(value: Any) -> bool:
    return isinstance(value, Tensor) or not (value is None or value is False or (type(value) is int and value == 0))


def _forward(model: Any, forward: Callable[..., Any], signature: Any, *args: Any, **kwargs: Any) -> Any:
    given = signature.bind(*args, **kwargs).arguments
    given = given.pop("kwargs", {}) | given
    given = {name: as_nested_tensor(x) if isinstance(x, Tensor) and x.is_nested else x for name, x in given.items()}
    tokens = given["input_ids"] if given.get("input_ids") is not None else given.get("inputs_embeds")
    asked = [name for name in _OF_GENERATION if _is_given(given.get(name))]
    asked += ["another attention implementation"] * (model.config._attn_implementation != "torch_ragged")
    if asked and isinstance(tokens, RaggedTensor):
        raise NotImplementedError(f"A call with {asked[0]} takes the ordinary path, which needs padded input.")
    if asked or tokens is None or "ragged_rows" in given:
        return forward(*args, **kwargs | {"ragged_rows": None})

    for name, value in {"output_attentions": model.config.output_attentions, **given}.items():
        if name not in _INPUTS + _LABELS + _SETTINGS and _is_given(value):
            raise NotImplementedError(f"A model from unpad does not serve the argument {name}.")
    given = {
        name: value for name, value in given.items() if name in _INPUTS + _LABELS + _SETTINGS and value is not None
    }
    as_tuple = not given.get("return_dict", model.config.return_dict)
    given["return_dict"] = True
    on_ragged = (
        functools.partial(_base_on_ragged, model, forward) if model is model.base_model else lambda x: forward(**x)
    )
    if isinstance(tokens, RaggedTensor):
        given, kept = _all_ragged(model, given, tokens), None
    else:
        given, kept = _without_padding(model, given, tokens)
    with with_padded_sizes():  # a classifier finds the last token by arange(T)
        output = on_ragged(given)
    if kept is not None:
        output = _mapped(model, output, lambda x: _padded(x, kept) if isinstance(x, RaggedTensor) else x)
    return output.to_tuple() if as_tuple else output


def _mapped(model: Any, output: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """``convert`` gets tensors whose dim 1 is the tokens."""
    for name, value in list(output.items()):
        if isinstance(value, DynamicCache):
            output[name] = _mapped_cache(model, value, convert)
        elif isinstance(value, tuple):
            output[name] = tuple(x if x is None else convert(x) for x in value)
        else:
            output[name] = convert(value)
    return output


def _mapped_cache(model: Any, cache: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    layers = [
        [convert(x.transpose(1, 2)).transpose(1, 2) for x in (layer.keys, layer.values)] for layer in cache.layers
    ]
    if isinstance(layers[0][0], RaggedTensor):
        for layer, (keys, values) in zip(cache.layers, layers, strict=True):
            layer.keys, layer.values = keys, values
        return cache
    padded = DynamicCache(config=model.config)  # which keeps only the last rows for a sliding window
    for number, (keys, values) in enumerate(layers):
        padded.update(keys, values, number)
    return padded


def _is_causal(model: Any, given: Arguments) -> bool:
    chosen = given.get("is_causal", getattr(model.config, "is_causal", None))
    return any(getattr(module, "is_causal", False) for module in model.modules()) if chosen is None else chosen


def _per_token(model: Any, given: Arguments) -> list[str]:
    classifies = type(model).__name__.endswith("ForSequenceClassification")
    return [name for name in _INPUTS + (() if classifies else _LABELS) if name in given]


def _default_positions(model: Any, given: Arguments, columns: Tensor) -> Tensor:
    """RoBERTa counts the tokens other than its padding token, from an offset."""
    embeddings = getattr(model.base_model, "embeddings", None)
    if not hasattr(embeddings, "create_position_ids_from_input_ids"):
        return columns
    padding = embeddings.padding_idx  # type: ignore[union-attr]
    if "input_ids" not in given:
        return columns + padding + 1
    counted = given["input_ids"] != padding
    return counted.cumsum(1) * counted + padding


def _all_ragged(model: Any, given: Arguments, tokens: RaggedTensor) -> Arguments:
    if tokens.ragged_dim != 1:
        raise ValueError(f"The tokens must be ragged on dim 1, but are on {tokens.ragged_dim}.")
    for name in [*_per_token(model, given), *{"attention_mask"} & set(given)]:
        if not isinstance(given[name], RaggedTensor) or not torch.equal(given[name].offsets(), tokens.offsets()):
            raise ValueError(f"With ragged tokens, {name} must be a RaggedTensor with their lengths.")
    if "position_ids" not in given:
        given["position_ids"] = _default_positions(model, given, tokens.positions())
    return given


def _check_exact(model: Any, given: Arguments, real: Tensor) -> None:
    """Raises where the padded model's result depends on its padding."""
    config = model.config
    if "attention_mask" not in given and "position_ids" in given and (given["position_ids"].diff() != 1).any():
        raise NotImplementedError("unpad does not serve position_ids that pack sequences. Pass a RaggedTensor.")
    if getattr(config, "sliding_window", None) and (real.diff(prepend=real.new_zeros(len(real), 1)).sum(1) > 2).any():
        raise NotImplementedError("unpad does not serve a sliding window with padding between real tokens.")
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if rope in ("dynamic", "longrope") and not real[:, -1].any():
        raise NotImplementedError(f"With rope_type '{rope}', the batch must be padded to its longest item and no more.")
    if hasattr(model, "score") and type(model).__name__.endswith(
        "ForSequenceClassification"
    ):  # it classifies by the last token that is not the padding token
        known = "input_ids" in given and config.pad_token_id is not None
        counted = given["input_ids"] != config.pad_token_id if known else torch.ones_like(real)
        last = (counted * torch.arange(real.shape[1], device=real.device)).argmax(1, keepdim=True)
        if not real.gather(1, last).all():
            raise NotImplementedError(
                "The padded model would classify an item by its padding. Pad input_ids with config.pad_token_id, "
                "or pad on the left."
            )


def _without_padding(model: Any, given: Arguments, tokens: Tensor) -> tuple[Arguments, Tensor]:
    """The arguments as RaggedTensors, and the mask of the tokens that they hold."""
    shape = tokens.shape[:2]
    real = given.get("attention_mask", tokens.new_ones(shape)).to(tokens.device) != 0
    if real.shape != shape or tokens.dim() != 3 - ("input_ids" in given):
        raise NotImplementedError(
            f"unpad needs (B, T) tokens and attention_mask, but got {tuple(tokens.shape)} and {tuple(real.shape)}."
        )
    _check_exact(model, given, real)
    kept = real
    if not real[:, 0].all() and not _is_causal(model, given):
        # An encoder's head reads column 0 even if it is padding. That token attends, but is not attended to.
        kept = real.clone()
        kept[:, 0] = True
    rows = kept.flatten().nonzero()[:, 0]
    batch = nested_tensor_from_jagged(rows, lengths=kept.sum(1))
    if "position_ids" not in given:
        given["position_ids"] = _default_positions(model, given, torch.arange(shape[1], device=tokens.device)[None])
    if "labels" in given and type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        # Only a real token predicts, and it predicts the next column.
        given["labels"] = given["labels"].masked_fill(~real.roll(1, 1), _IGNORED)
    for name in _per_token(model, given):
        dense = given[name].masked_fill(~real, _IGNORED) if name in _LABELS else given[name]
        given[name] = batch.with_values(dense.expand(*shape, *dense.shape[2:]).flatten(0, 1)[rows])
    given["attention_mask"] = None if kept is real else batch.with_values(real.flatten()[rows])
    return given, kept


def _padded(x: RaggedTensor, kept: Tensor) -> Tensor:
    """With zeros at the padding."""
    lengths, columns = x.lengths()[:, None], torch.arange(kept.shape[1], device=kept.device)
    for side, mask in (("right", columns < lengths), ("left", columns.flip(0) < lengths)):
        if torch.equal(kept, mask):
            return ops.to_padded(x.values(), x.offsets(), 0, kept.shape[1], side=side)  # type: ignore[arg-type]
    return x.values().new_zeros(*kept.shape, *x.shape[2:]).index_put_((kept,), x.values())


def _base_on_ragged(model: Any, forward: Callable[..., Any], given: Arguments) -> Any:
    batch, real = given["position_ids"], given.get("attention_mask")
    rows = _Rows(batch.offsets(), batch.padded_shape[1], batch.offsets(), None)
    if batch.numel() == 0:
        raise ValueError("The batch has no real tokens.")
    if real is not None and not real.all():
        if _is_causal(model, given):
            raise NotImplementedError("A causal model's RaggedTensor must hold real tokens only, but its mask has a 0.")
        keys, key_offsets = ops.keep_rows(
            torch.arange(batch.numel(), device=batch.device), rows.offsets, real.values() != 0
        )
        rows = rows._replace(key_offsets=key_offsets, keys=keys)
    flat = {name: given[name].values()[None] for name in _INPUTS if name in given}
    # transformers passes a mask of four dims on as it is, where it would otherwise build one for the whole row.
    flat["attention_mask"] = rows.offsets.new_empty(1, 1, 0, 0)
    caches = given.get("use_cache", getattr(model.config, "use_cache", False)) and _is_causal(model, given)
    caches = caches and not (model.training and model.is_gradient_checkpointing)
    cache = {"use_cache": True, "past_key_values": DynamicCache()} if caches else {"use_cache": False}
    output = forward(**given | flat | cache, ragged_rows=rows)
    output = _mapped(model, output, lambda x: batch.with_values(x[0]) if x.dim() > 2 else x)
    if "pooler_output" in output:
        output["pooler_output"] = model.pooler(output["last_hidden_state"])
    return output


AttentionInterface.register("torch_ragged", _attention)
AttentionMaskInterface.register("torch_ragged", AttentionMaskInterface()["sdpa"])
