"""pickle, deepcopy and torch.save."""

import copy
from typing import Any

import torch
from torch import Tensor

from .constructors import nested_tensor_from_jagged
from .layout import max_length
from .registry import Function, rule
from .type import RaggedTensor

FORMAT_VERSION = 1


def load_ragged_tensor(state: dict[str, Any]) -> RaggedTensor:
    """Rebuilds a saved RaggedTensor, and checks it. Saved files call this by name."""
    version = state.get("version") if isinstance(state, dict) else None
    if version != FORMAT_VERSION:
        raise RuntimeError(
            f"The saved RaggedTensor has format version {version!r}, "
            f"but this release of torch_ragged reads version {FORMAT_VERSION}."
        )
    kinds = {"values": Tensor, "offsets": Tensor, "ragged_dim": int, "max_length": int, "requires_grad": bool}
    for name, kind in kinds.items():
        if not isinstance(state.get(name), kind):
            raise RuntimeError(f"The saved RaggedTensor is damaged: its {name} is not a {kind.__name__}.")
    x = nested_tensor_from_jagged(
        state["values"].detach(), state["offsets"], None, state["ragged_dim"], None, state["max_length"]
    )
    return x.requires_grad_(state["requires_grad"])  # type: ignore[return-value]


load_ragged_tensor.__module__ = "torch_ragged"  # the name in saved files, wherever this code moves
torch.serialization.add_safe_globals([load_ragged_tensor])


def _state(x: RaggedTensor) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "values": x._data.detach(),
        "offsets": x._offsets,
        "ragged_dim": x._dim,
        "max_length": max_length(x),
        "requires_grad": x.requires_grad,
    }


@rule("__reduce_ex__")
def reduce(func: Function, x: RaggedTensor, protocol: int) -> tuple[Function, tuple[dict[str, Any]]]:
    return load_ragged_tensor, (_state(x),)


@rule("__deepcopy__")
def deepcopy(func: Function, x: RaggedTensor, memo: dict[int, Any]) -> RaggedTensor:
    if not x.is_leaf:
        raise RuntimeError("Only a RaggedTensor without a history supports deepcopy. Use clone(), or detach() first.")
    result = load_ragged_tensor(copy.deepcopy(_state(x), memo))
    result.grad = copy.deepcopy(x.grad, memo)
    return result
