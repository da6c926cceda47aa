"""Chooses how a call runs: per item, by a shortcut that is right or raises, or on the padded tensors."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from .._private import is_compiling
from ..mapping.state import CALL_ERRORS
from ..tensor import RaggedTensor, is_nested
from ..tensor.errors import Refused
from ..tensor.functions import as_ours
from . import cache as caches
from .attention import NAME
from .inputs import (
    DECODER,
    MAIN,
    SIGNALS,
    TOKENS,
    Arguments,
    Unpadded,
    Unserved,
    has_ragged,
    has_stock_forward,
    without_padding,
)
from .outputs import has_unnamed_scores, may_be_about_pairs, padded_outputs
from .running import Call, as_step, on_each_item, within
from .state import call as state

CACHES = ("cache", "past_key_values", "cache_params")


def is_unpadded(model: Any) -> bool:
    """Other libraries may have wrapped our forward."""
    forward = vars(model).get("forward")
    return forward is not None and getattr(inspect.unwrap(forward), "func", None) is unpadded_forward


def unpadded_forward(model: Any, forward: Callable[..., Any], signature: Any, /, *args: Any, **kwargs: Any) -> Any:
    names = [name for name, x in signature.parameters.items() if x.kind == inspect.Parameter.POSITIONAL_OR_KEYWORD]
    is_one_item = any([isinstance(x, RaggedTensor) and not is_nested(x) for x in (*args, *kwargs.values())])
    is_unclear = len(args) > len(names) or any([name in kwargs for name in names[: len(args)]])
    if state.is_running or is_one_item or is_unclear:
        return forward(*args, **kwargs)
    given = {name: as_ours(x) for name, x in [*zip(names, args, strict=False), *kwargs.items()] if x is not None}
    try:
        try:
            return _served(model, forward, signature, given)
        except Unserved as reason:
            if has_ragged(given):
                raise NotImplementedError(f"unpad needs padded input for a call with {reason.args[0]}.") from None
        return forward(*args, **kwargs)  # an inner model may still serve its part
    except Exception:
        if not is_compiling():
            vars(model).pop("_failed_shortcuts", None)  # the call was at fault, and not the model's code
        raise


def _has_inner_model(model: Any) -> bool:
    return any([isinstance(x, PreTrainedModel) for x in list(model.modules())[1:]])


def _served(model: Any, forward: Callable[..., Any], signature: Any, given: Arguments) -> Any:
    arguments = dict(given)
    cache_name = ([name for name in CACHES if name in given] or [""])[0]
    cache, last, chosen = arguments.pop(cache_name, None), arguments.pop("logits_to_keep", 0), None
    is_padded = not has_ragged(given)
    past, is_foreign = _past_in(cache, given)
    if _is_multimodal(given) and is_padded:
        raise Unserved("several kinds of input")
    if is_padded and past is not None and past.positions == "columns" and "position_ids" not in given:
        tokens = next(given[name] for name in TOKENS if name in given)
        arguments["position_ids"] = torch.arange(tokens.shape[1], device=tokens.device)[None] + past.columns
    unpadded = without_padding(model, arguments, past, is_foreign)
    if not unpadded.has_padding:
        return within(False, forward, given)
    if is_foreign:
        caches.adopt(cache, past)

    is_packed = MAIN in unpadded.sides and unpadded.sides[MAIN].is_packed
    if isinstance(last, Tensor) or (last and is_padded and (is_compiling() or is_packed)):  # these name columns
        last, chosen = 0, last if isinstance(last, Tensor) else slice(-last, None)
    if last:
        unpadded.arguments["logits_to_keep"] = last
    takes_any = any([x.kind == inspect.Parameter.VAR_KEYWORD for x in signature.parameters.values()])
    wants_names = has_stock_forward(model) and (takes_any or "return_dict" in signature.parameters)
    if wants_names:
        unpadded.arguments["return_dict"] = True
    call = Call(model, forward, unpadded, cache_name, cache, given.get("use_cache", False))
    output = _output_of(call, arguments, is_padded)
    if is_padded:
        output = padded_outputs(output, unpadded.sides, last)
    if chosen is not None:
        output["logits"] = output["logits"][:, chosen]
    as_tuple = wants_names and not given.get("return_dict", model.config.return_dict)
    return output.to_tuple() if as_tuple and isinstance(output, ModelOutput) else output


def _is_multimodal(given: Arguments) -> bool:
    return any([name in given for name in TOKENS]) and any([name in given for name in SIGNALS])


def _past_in(cache: Any, given: Arguments) -> tuple[Any, bool]:
    """The layout of the tokens in the cache, if it has any, and whether the padded model has put them there."""
    if isinstance(cache, caches.NotKept):
        raise ValueError(caches.NOT_KEPT)
    if is_compiling() and (cache is not None or given.get("use_cache")):
        raise Unserved("a cache under the compiler")
    if cache is None:
        return None, False
    if not caches.is_known(cache):
        raise Unserved(f"a {type(cache).__name__} that is not made of plain dynamic layers")
    if not caches.holds_padded_layers(cache):
        return caches.past_of(cache), False
    if caches.past_of(cache) is not None or len(caches.parts_of(cache)) > 1:
        raise Unserved("a cache that the padded model has filled")
    if has_ragged(given) and not caches.holds_one_prefix(cache):
        raise Unserved("a cache that may hold padding")  # which only a mask could tell
    return caches.dense_layout(cache), True


def _output_of(call: Call, dense: Arguments, is_padded: bool) -> Any:
    """With RaggedTensors. Code that may compare the items, as a contrastive loss does, must see the whole batch."""
    model, arguments = call.model, call.unpadded.arguments
    may_compare = call.cache is None and not has_stock_forward(model)
    output = None
    if _is_multimodal(dense) or (may_compare and _has_inner_model(model)):
        if is_padded and is_compiling():
            raise Unserved("a head of your own")
        output = _by_shortcut(model, ("whole batch", model.training, *dense), lambda: call.forward(**arguments))
        if (output is None and _is_multimodal(dense)) or (is_padded and (output is None or has_unnamed_scores(output))):
            raise Unserved("a head that cannot take RaggedTensors")
    elif caches.past_of(call.cache) is not None and _is_step(model, call.unpadded):
        output = _by_shortcut(model, ("step", *dense), functools.partial(as_step, call, dense))
    if output is not None:
        return output
    output = _unless_items_fail(call) if is_padded and not is_compiling() else on_each_item(call)
    if may_compare and is_padded and has_unnamed_scores(output):
        raise Unserved("scores of your own")
    if may_compare and not _has_inner_model(model) and may_be_about_pairs(output):
        raise Unserved("a forward of your own that may compare the items")
    return output


def _unless_items_fail(call: Call) -> Any:
    """An item that fails alone has no result of its own. The padded model either serves it, or raises its own error."""
    try:
        return on_each_item(call)
    except (Refused, torch.OutOfMemoryError):
        raise
    except CALL_ERRORS as error:
        raise Unserved("an item that fails alone") from error


def _is_step(model: Any, unpadded: Unpadded) -> bool:
    """Whether each item has one new token, so that only attention over the cache is ragged."""
    side = unpadded.sides.get(DECODER, unpadded.sides.get(MAIN))
    is_plain = model.config._attn_implementation == NAME and not torch.is_grad_enabled() and not unpadded.has_holes
    return is_plain and side is not None and side.kept is not None and side.shape[1] == 1


def _by_shortcut(model: Any, name: Any, run: Callable[[], Any]) -> Any:
    """None if the model's code needs per_item. Any error of the call's own is raised again there."""
    if is_compiling():
        return run()
    failed = vars(model).setdefault("_failed_shortcuts", set())
    if name not in failed:
        try:
            return run()
        except torch.OutOfMemoryError:
            raise
        except CALL_ERRORS:
            failed.add(name)
    return None
