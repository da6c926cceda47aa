"""Runs a model on unpadded arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from .._private import is_compiling, without_modes
from ..mapping.shares import LossShares
from ..mapping.state import Settings
from ..mapping.wrappers import call_with
from ..tensor import RaggedTensor
from ..tensor.batch import Batch
from ..tensor.number import Items
from . import cache as caches
from .attention import NAME
from .containers import found_in, mapped
from .inputs import DECODER, ENCODER, MAIN, Arguments, Unpadded, Unserved, has_stock_forward, side_of
from .outputs import ragged_again, with_balance_of_batch
from .products import for_few_rows
from .state import call as state


class Call(NamedTuple):
    model: Any
    forward: Callable[..., Any]
    unpadded: Unpadded
    cache_name: Any
    cache: Any
    asks_for_cache: bool


def within(has_holes: bool, forward: Callable[..., Any], arguments: Arguments) -> Any:
    state.is_running, state.has_holes = True, has_holes
    try:
        return forward(**arguments)
    finally:
        state.is_running, state.has_holes = False, True


def _cache_in(call: Call) -> caches.CacheInCall:
    sides = call.unpadded.sides
    own = DECODER if DECODER in sides else MAIN
    if own not in sides:
        raise Unserved("a cache without tokens")
    source = sides.get(ENCODER if own == MAIN else MAIN)
    return caches.CacheInCall(call.cache, sides[own], source, call.unpadded.positions)


def as_step(call: Call, given: Arguments) -> Any:
    """On dense tensors of one token an item, which costs less than per_item. The cache shows RaggedTensors."""
    own, cache = DECODER if DECODER in call.unpadded.sides else MAIN, _cache_in(call)
    arguments = {
        name: given[name] if name in given and name != "return_dict" and side_of(call.model, name) == own else value
        for name, value in call.unpadded.arguments.items()
        if not name.endswith("attention_mask")
    }
    count = len(cache.lengths)
    seen = cache.seen_by(Items(count), torch.arange(count, device="cpu"))
    with for_few_rows(call.model, count):
        output = within(False, call.forward, {**arguments, call.cache_name: seen})
    kept = cache.finished(caches.contents_of(seen))
    return mapped(output, lambda *_: kept, kinds=Cache)


def _with_masks(call: Call) -> Arguments:
    """Without a mask, transformers would search the positions for packed sequences, and wait for the GPU."""
    arguments, side = call.unpadded.arguments, call.unpadded.sides.get(MAIN)
    is_packed = side is not None and side.is_packed
    wanted = "input_ids" in arguments and "attention_mask" not in arguments and call.cache is None
    if wanted and call.model.config._attn_implementation == NAME and (is_packed or "position_ids" not in arguments):
        return {**arguments, "attention_mask": torch.ones_like(arguments["input_ids"])}
    return arguments


class _OneItem:
    """The function for per_item. The outputs leave it as a list, and ``form`` is what they are put back into."""

    def __init__(self, call: Call, shared: Arguments, cache: Any, shares: LossShares | None) -> None:
        self.call, self.shared, self.cache, self.shares = call, shared, cache, shares
        self.form: Any = None
        self.runs = 0

    def __call__(self, own: Arguments, numbers: Any) -> Any:
        self.runs += 1
        counts = [] if self.shares is None else self.shares.start_run()
        made = [] if self.cache is None else [self._cache_for(numbers)]
        own = {**own, self.call.cache_name: made[0]} if made else own
        self.form = within(self.call.unpadded.has_holes, self.call.forward, {**self.shared, **own})
        found = found_in(self.form, object)
        made += [x for x in found if caches.is_cache(x)]
        is_kept = not is_compiling() and made and caches.is_known(made[0])
        return [x for x in found if not caches.is_cache(x)], caches.contents_of(made[0]) if is_kept else None, counts

    def _cache_for(self, numbers: Any) -> Any:
        with without_modes():
            if not isinstance(numbers, RaggedTensor):
                return self.cache.seen_by(None, numbers)
            return self.cache.seen_by(numbers._structure.items, Batch.of(numbers).rows.flatten())


def _starts_ragged(x: Tensor) -> bool:
    return isinstance(x, RaggedTensor) and 0 in x._structure.dims


def on_each_item(call: Call) -> Any:
    """The outputs with RaggedTensors, and with the loss of the batch."""
    arguments, is_eager = _with_masks(call), not is_compiling()
    split = {name: x for name, x in arguments.items() if isinstance(x, Tensor) or name == "encoder_outputs"}
    shared = {name: x for name, x in arguments.items() if name not in split}
    cache = None if call.cache is None else _cache_in(call)
    numbers = None if cache is None else torch.arange(len(cache.lengths), device="cpu")
    shares = LossShares() if is_eager else None  # a graph makes its own
    function, settings = _OneItem(call, shared, cache, shares), Settings(True, shares or True)
    if is_eager:
        settings.said = vars(call.model).setdefault("_said_by_unpad", set())  # so that each warning comes once
    values, contents, counts = call_with(function, settings, (split, numbers), {})
    if shares is not None and shares.needs_totals(counts):
        values, contents, _ = call_with(function, settings, (split, numbers), {})
    try:
        kept = None if contents is None else (cache or _cache_in(call)).finished(contents)
    except Unserved:
        if cache is not None or call.asks_for_cache:
            raise
        kept = None  # a cache that nobody has asked for must not send the call to the padded model

    def joined(name: str, of_one: Any) -> Any:
        if caches.is_cache(of_one) and kept is None and call.asks_for_cache:
            raise Unserved(f"a {type(of_one).__name__} that is not made of plain dynamic layers")
        if caches.is_cache(of_one):
            return caches.NotKept() if kept is None else kept
        x = values.pop(0)
        if not isinstance(of_one, Tensor):
            return x
        if is_eager and not has_stock_forward(call.model) and name != "router_logits" and _starts_ragged(of_one):
            raise Unserved("a forward of your own that joins the tokens of all items")
        if of_one.dim() == 0:  # a loss, or a count
            return x.mean() if x.is_floating_point() else x.sum()
        return ragged_again(name, x, call.unpadded.sides) if is_eager and function.runs > 1 else x

    return with_balance_of_batch(call.model, mapped(function.form, joined, kinds=object))
