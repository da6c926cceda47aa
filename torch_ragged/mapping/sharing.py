"""The tensors that a per_item function makes without its arguments. The items share them until one needs its own."""

from typing import Any

import torch
from torch import Tensor

from .._private import has_memory, is_compiling, memory_id
from ..tensor.arguments import leaves, mapped
from ..tensor.batch import wrap
from ..tensor.errors import user_line
from ..tensor.number import Items
from ..tensor.registry import Function, functions_named
from ..tensor.structure import Structure
from ..tensor.type import DenseView
from .state import CallState

# A graph cannot start again, so there these give each item a tensor of its own at once.
BUFFERS = set(functions_named("zeros empty full new_zeros new_empty new_full"))
# Their result may lie in the memory of an array, which is from outside.
_MAY_BORROW = set(functions_named("as_tensor asarray frombuffer"))


class SharedTensors:
    def __init__(self, call: CallState, items: Items | None) -> None:
        self.call, self.items = call, items
        self._lines: dict[int, str] = {}  # by their memory

    def line_of(self, tensor: Tensor) -> str | None:
        """Where the function made it, or None if it is from outside."""
        return self._lines.get(memory_id(tensor)) if has_memory(tensor) else None

    def was_made(self, tensor: Tensor) -> bool:
        return self.line_of(tensor) is not None

    def noted(self, func: Function, given: list[Any], result: Any) -> Any:
        """What a call on the shared tensors ``given`` returns to the function."""
        if (
            not isinstance(result, Tensor | tuple | list)
            or type(result) is torch.Size
            or func.__name__ in ("__get__", "tolist")
        ):
            return result
        if is_compiling():
            return self._own_copy(result) if func in BUFFERS and isinstance(result, Tensor) else result
        known = [memory_id(x) for x in given if type(x) in (Tensor, torch.nn.Parameter, DenseView) and has_memory(x)]
        new = [x for x in leaves(result) if type(x) is Tensor and has_memory(x) and memory_id(x) not in known]
        if not new or (func in _MAY_BORROW and not new[0].untyped_storage().resizable()):
            return result
        line = user_line()
        if line in self.call.lines_of_buffers and self.items is not None:
            return mapped(lambda x: self._own_copy(x) if any(x is y for y in new) else x, result)
        self._lines.update(dict.fromkeys(map(memory_id, new), line))
        return result

    def _own_copy(self, tensor: Tensor) -> Tensor:
        assert self.items is not None
        rows = tensor.expand(self.items.count, *tensor.shape).clone(memory_format=torch.contiguous_format)
        if tensor.requires_grad and tensor.is_leaf:
            rows = rows.detach().requires_grad_()
        return wrap(rows, Structure(self.items, batch_dim=None))
