"""pickle, deepcopy and torch.save."""

import copy
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .batch import Batch, wrap
from .constructors import from_blocks, nested_tensor_from_jagged
from .dispatch import dispatch
from .errors import unsupported
from .levels import has_levels
from .registry import Function, rule
from .type import RaggedTensor

# Version 1 holds one ragged dim, version 2 several, and version 3 an outer level, whose values are a RaggedTensor.
_FIELDS: dict[int, dict[str, type]] = {
    1: {"values": Tensor, "offsets": Tensor, "ragged_dim": int, "max_length": int, "requires_grad": bool},
    2: {"values": Tensor, "sizes": Tensor, "ragged_dim": tuple, "max_length": tuple, "requires_grad": bool},
    3: {"values": RaggedTensor, "offsets": Tensor, "ragged_dim": int, "max_length": int, "requires_grad": bool},
}


def _damaged(fault: str) -> RuntimeError:
    return RuntimeError(f"The saved RaggedTensor is damaged: {fault}.")


def _load_blocks(values: Tensor, sizes: Tensor, dims: tuple[int, ...], extents: tuple[int, ...]) -> RaggedTensor:
    total = int(ops.block_offsets(sizes)[-1])
    if (
        not all(type(n) is int and n >= 0 for n in dims + extents)
        or not 2 <= len(dims) == len(extents) == sizes.shape[1]
    ):
        raise _damaged(f"its ragged_dim {dims} and max_length {extents} do not fit sizes of shape {tuple(sizes.shape)}")
    if values.layout != torch.strided or values.shape[-1:] != (total,) or values.device != sizes.device:
        raise _damaged(f"its values have shape {tuple(values.shape)}, but its sizes add up to {total}")
    if len(set(dims)) != len(dims) or min(dims) < 1 or max(dims) >= values.dim() + len(dims):
        raise _damaged(f"its ragged_dim {dims} does not fit values of shape {tuple(values.shape)}")
    if (sizes > sizes.new_tensor(extents, dtype=torch.int64)).any():
        raise _damaged(f"an item is larger than its max_length {extents}")
    return from_blocks(values.movedim(-1, 0), sizes.long(), dims, extents)


def load_ragged_tensor(state: dict[str, Any]) -> RaggedTensor:
    """Rebuilds a saved RaggedTensor, and checks it. Saved files call this by name."""
    version = state.get("version") if isinstance(state, dict) else None
    if type(version) is not int or version not in _FIELDS:
        raise RuntimeError(
            f"The saved RaggedTensor has format version {version!r}, "
            f"but this release of torch_ragged reads versions up to {max(_FIELDS)}."
        )
    for name, kind in _FIELDS[version].items():
        if not isinstance(state.get(name), kind):
            raise _damaged(f"its {name} is not a {kind.__name__}")
    values, dim, length = state["values"].detach(), state["ragged_dim"], state["max_length"]
    if version != 3 and isinstance(values, RaggedTensor):
        raise _damaged("its values are not dense")
    if version != 2:
        x = nested_tensor_from_jagged(values, state["offsets"], None, dim, None, length)
    else:
        x = _load_blocks(values, state["sizes"], dim, length)
    return dispatch(Tensor.requires_grad_, (x, state["requires_grad"]))


load_ragged_tensor.__module__ = "torch_ragged"  # the name in saved files, wherever this code moves
torch.serialization.add_safe_globals([load_ragged_tensor])


def _state(x: RaggedTensor) -> dict[str, Any]:
    batch, version = Batch.of(x), 3 if has_levels(x) else 1
    if batch.structure.batch_dim != 0:
        raise unsupported("saving", "unless the batch is dim 0")
    structure = x._structure.all[-1]
    values = wrap(batch.rows.detach(), x._structure.below) if has_levels(x) else batch.values().detach()
    dims, extents = structure.dims, tuple([length.padded for length in structure.lengths])
    if len(dims) == 1:
        state = {
            "version": version,
            "values": values,
            "offsets": structure.offsets(x.device),
            "ragged_dim": dims[0],
            "max_length": extents[0],
        }
    else:
        state = {
            "version": 2,
            "values": values,
            "sizes": structure.table(x.device),
            "ragged_dim": dims,
            "max_length": extents,
        }
    return state | {"requires_grad": x.requires_grad}


@rule("__reduce_ex__")
def reduce(func: Function, x: RaggedTensor, protocol: int) -> tuple[Function, tuple[dict[str, Any]]]:
    return load_ragged_tensor, (_state(x),)


@rule("__deepcopy__")
def deepcopy(func: Function, x: RaggedTensor, memo: dict[int, Any]) -> RaggedTensor:
    if x._structure.items.are_stale:  # a module's cache, which no batch will use
        return x
    rows = Batch.of(x).rows
    if not rows.is_leaf:
        raise RuntimeError("Only a RaggedTensor without a history supports deepcopy. Use clone(), or detach() first.")
    return wrap(copy.deepcopy(rows, memo), x._structure)
