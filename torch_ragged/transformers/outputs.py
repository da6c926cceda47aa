"""Gives the results of the items the form that the padded model's have."""

import sys
from typing import Any

import torch
from torch import Tensor

from ..tensor import RaggedTensor
from ..tensor.batch import Batch
from ..tensor.number import Items
from ..tensor.structure import Structure
from .columns import Side, put_back
from .containers import found_in, mapped
from .inputs import DECODER, ENCODER, MAIN


def _side_of(name: str, is_last_dim: bool, sides: dict[str, Side]) -> Side | None:
    """The side whose tokens a dim of an output runs over."""
    is_source = name.startswith(ENCODER) or (name == "cross_attentions" and is_last_dim)
    return sides.get(ENCODER if is_source else DECODER, sides.get(MAIN))


def ragged_again(name: str, x: Tensor, sides: dict[str, Side]) -> Tensor:
    """After a split, a dim on which all items have one length comes back dense."""
    if x.dim() < 2 or (x.dim() == 2 and name not in ("start_logits", "end_logits")):
        return x
    batch = Batch.of(x) if isinstance(x, RaggedTensor) else Batch(x, Structure(Items(len(x))))
    for dim in (x.dim() - 2, x.dim() - 1) if name.endswith("attentions") else (1,):
        side = _side_of(name, dim == x.dim() - 1, sides)
        if side is not None and batch.is_dense(dim) and side.items._structure.count.is_all(batch.size(dim)):
            batch = batch.widened(dim)
    return batch.result()


def padded_outputs(output: Any, sides: dict[str, Side], last: int) -> Any:
    """With ``last``, the logits are those of each item's last tokens, and fill that many columns."""
    own = _side_of("", False, sides)

    def padded(name: str, x: Tensor) -> Tensor:
        if not isinstance(x, RaggedTensor):
            return x
        dims = x.ragged_dim if isinstance(x.ragged_dim, tuple) else (x.ragged_dim,)
        if own is not None and own.is_packed:
            return x.values().unflatten(0, own.shape) if dims == (1,) else x
        places = [_place(_side_of(name, dim == x.dim() - 1, sides)) for dim in dims]
        if last and name == "logits" and own is not None:
            width = min(last, own.shape[1])
            ends = own.firsts + own.items._structure.count.on_host() - (own.shape[1] - width)
            places = [(x, ends - x._structure.count.on_host(), width)]
        result = put_back(x, places, x.dim() == 2 and x.is_floating_point() and name.endswith("logits"))
        return result.flatten(0, 1) if name == "router_logits" else result

    return mapped(output, padded)


def _place(side: Side | None) -> Any:
    return None if side is None or side.firsts is None else (side.items, side.firsts, side.shape[1])


def has_unnamed_scores(output: Any) -> bool:
    """Whether there is a ``(B, T)`` output of which it is unknown whether its padding must be lowest, or 0."""

    def is_unnamed(name: str, x: Tensor) -> bool:
        return isinstance(x, RaggedTensor) and x.dim() == 2 and x.is_floating_point() and not name.endswith("logits")

    return any(found_in(mapped(output, is_unnamed), bool))


def may_be_about_pairs(output: Any) -> bool:
    """In a batch of one, all that comparing the items can give is a loss, or one number."""
    dense = [x for x in found_in(output, Tensor) if not isinstance(x, RaggedTensor)]
    return any([x.shape[1:].numel() == 1 for x in dense])


def with_balance_of_batch(model: Any, output: Any) -> Any:
    """The auxiliary loss of a mixture of experts is about the whole batch, so no mean of the items' own gives it."""
    if not isinstance(output, dict) or not isinstance(output.get("aux_loss"), Tensor):
        return output
    balance = getattr(sys.modules[type(model).forward.__module__], "load_balancing_loss_func", None)
    logits = output.get("router_logits")
    weight = getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", None))
    if balance is None or weight is None or not isinstance(logits, tuple):
        return output
    rows = tuple([x.values() if isinstance(x, RaggedTensor) else torch.flatten(x, 0, -2) for x in logits])
    of_batch = balance(rows, rows[0].shape[-1], model.num_experts_per_tok)
    if "loss" in output:
        output["loss"] = output["loss"] + weight * (of_batch - output["aux_loss"])
    output["aux_loss"] = of_batch
    return output
