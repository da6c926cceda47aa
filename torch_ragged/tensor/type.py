"""The RaggedTensor class and its two subclasses."""

import sys
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import ops
from .._extension import _C
from .._private import DYNAMIC_DIMS, as_plain_tensors, excuse_hidden_sizes, is_compiling
from ..ops._common import Number, Side
from .registry import MULTI_RULES, RULES, TIME_FIRST_RULES, Unsupported, unsupported

aten = torch.ops.aten
# What autograd, the compiler and DataLoader do to a tensor by themselves. All else is a rule.
_INTERNAL = {aten.add, aten.add_, aten.alias, aten.clone, aten.copy_, aten.detach, aten._to_copy}
_INTERNAL |= {aten.empty_like, aten.ones_like, aten.zeros_like}
_ALIASES = {"axis": "dim", "axis0": "dim0", "axis1": "dim1", "keepdims": "keepdim"}


class RaggedTensor(Tensor):
    """A batch whose items differ in length along one dim. Its shape is that of the padded form.

    A function gives what it would give on each item alone. Build one with ``nested_tensor``, ``as_nested_tensor`` or
    ``nested_tensor_from_jagged``.
    """

    _data: Tensor  # the items, joined along the ragged dim; its dim d - 1 is our dim d
    _offsets: Tensor
    _dim: Any  # the ragged dim
    _rules = RULES
    _tracked: Tensor | None = None  # _data with its history
    _node: Any = None  # the grad_fn for which _tracked holds; a custom in-place Function replaces it
    _origin: list[Any] | None = None  # see history._backward_of_wrap
    _views: Any = None  # the live wrappers that share this one's memory

    @staticmethod
    def __new__(cls, data: Tensor, offsets: Tensor, max_length: Any, dim: Any) -> "RaggedTensor":  # noqa: ANN001
        return new_batch(data, offsets, max_length, dim)

    @property
    def is_nested(self) -> bool:  # type: ignore[override]
        """False, since torch's own code rejects any other tensor that claims it. Use ``torch_ragged.is_nested``."""
        return False

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return torch.jagged

    @property
    def ragged_dim(self) -> Any:
        """The dim along which the items differ, or a tuple of them."""
        return self._dim

    def offsets(self) -> Tensor:
        """Where each item starts in ``values()``, and where the last ends."""
        return self._offsets

    def lengths(self) -> Tensor:
        """The length of each item."""
        return self._offsets.diff()

    def with_values(self, values: Tensor) -> "RaggedTensor":
        """A batch with these lengths and other values."""
        return RULES[RaggedTensor.with_values](None, self, values)

    def positions(self) -> "RaggedTensor":
        """Each row's position within its item, of shape ``(B, T)``."""
        return RULES[RaggedTensor.positions](None, self)

    def padding_mask(self, side: Side = "right") -> Tensor:
        """A dense ``(B, T)`` mask that is True at the padding, as torch's ``key_padding_mask`` is."""
        real = self._offsets.new_zeros(1, dtype=torch.bool).expand(self._data.shape[rows_dim(self)])
        return ops.to_padded(real, self._offsets, True, self.shape[self._dim], side=side)

    def to_torch_nested(self) -> Tensor:
        """torch's jagged tensor on the same memory."""
        return torch.nested.nested_tensor_from_jagged(
            self.values(), self._offsets, jagged_dim=self._dim, max_seqlen=self.shape[self._dim]
        )

    def to_padded_tensor(  # type: ignore[override]
        self, padding: Number = 0, output_size: Any = None, *, side: Side = "right", truncate: bool = False
    ) -> Tensor:
        """The dense form. ``output_size`` may be larger than the shape, or with ``truncate`` smaller."""
        with as_plain_tensors():
            return RULES[Tensor.to_padded_tensor](None, self, padding, output_size, side=side, truncate=truncate)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        with as_plain_tensors():  # a method, since the compiler prints tensors with the rules turned off
            return RULES[Tensor.__repr__](None, self)

    @cached_property
    def _length_as_size(self) -> Tensor:
        """The compiler finds a size that depends on data only in the shape of an inner tensor."""
        with as_plain_tensors():
            holder = _holder(self._offsets, max_length(self))
        setattr(holder, DYNAMIC_DIMS, set(range(holder.dim() - 1)))
        return holder

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if "torch._dynamo" in sys.modules:
            from . import _in_graph  # noqa: F401
        return ["_data", "_offsets", "_length_as_size"], self._dim

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dim: Any, size: torch.Size, stride: Any) -> "RaggedTensor":
        x = _bare(inner["_data"], inner["_offsets"], _on_dims(size, dim), dim)
        x._length_as_size = inner["_length_as_size"]
        return x

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            rule = cls._rules.get(func)
            if rule is not None:
                result = (
                    rule(func, *args, **{_ALIASES.get(k, k): v for k, v in kwargs.items()})
                    if kwargs
                    else rule(func, *args)
                )
                if is_compiling() and not is_dynamo_compiling():
                    excuse_hidden_sizes()
                return result
            try:
                return func(*args, **(kwargs or {}))
            except Unsupported:
                raise unsupported(func) from None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with as_plain_tensors():
            x = args[0]
            if func is aten.is_same_size.default:
                return x.shape == args[1].shape
            if func is aten._nested_tensor_size.default:  # for the message about a saved tensor that has changed
                return torch.tensor(x.shape)
            if func is aten.view.default and list(x.shape) == list(args[1]):  # a Function that returns its input
                func, args = aten.alias.default, args[:1]
            if func.overloadpacket not in _INTERNAL or any(isinstance(a, Tensor) != isinstance(a, cls) for a in args):
                raise unsupported(func)
            kwargs = {name: value for name, value in (kwargs or {}).items() if name != "layout"}
            data = func(*(a._data if isinstance(a, cls) else a for a in args), **kwargs)
            return (
                x
                if func.overloadpacket in (aten.add_, aten.copy_)
                else cls(data, x._offsets.to(data.device), max_length(x), x._dim)
            )


setattr(RaggedTensor, DYNAMIC_DIMS, {0, 1})  # so that the second batch needs no second compile


class TimeFirstTensor(RaggedTensor):
    """A batch after ``transpose(0, 1)``, as attention and recurrent layers take it. Its values stay as they were."""

    _rules = TIME_FIRST_RULES

    def to_torch_nested(self) -> Tensor:
        raise unsupported("to_torch_nested", "with the batch as dim 1")


class MultiRaggedTensor(RaggedTensor):
    """A batch whose items differ along several dims. ``values()`` has the dense dims, and then all ragged ones as one.

    Its ``_offsets``, ``_dim`` and padded lengths are the sizes, dims and extents of ``blocks.Blocks``.
    """

    _rules = MULTI_RULES

    @property
    def ragged_dim(self) -> tuple[int, ...]:
        return tuple(sorted(self._dim))

    def offsets(self) -> Tensor:
        return ops.block_offsets(self._offsets)

    def lengths(self) -> Tensor:
        """A row for each item, with its size on each ragged dim."""
        return torch.stack([self._offsets[:, self._dim.index(d)] for d in sorted(self._dim)], 1)

    def positions(self) -> RaggedTensor:
        raise unsupported("positions", "with several ragged dims")

    def padding_mask(self, side: Side = "right") -> Tensor:
        """A dense mask that is True at the padding. It has the batch and the ragged dims."""
        if side != "right":
            raise unsupported("padding_mask", f"with several ragged dims and side='{side}'")
        real = self._offsets.new_zeros(1, dtype=torch.bool).expand(self._data.shape[-1])
        return ops.pad_blocks(real, self.lengths(), 0, _on_dims(self.shape, tuple(sorted(self._dim))), True)

    def to_torch_nested(self) -> Tensor:
        """A copy in torch's strided layout."""
        return torch.nested.as_nested_tensor(list(self.unbind()))


def _on_dims(shape: Any, dim: Any) -> Any:
    return tuple([shape[d] for d in dim]) if isinstance(dim, tuple) else shape[dim]


def max_length(x: RaggedTensor) -> Any:
    """The size of the ragged dim, or of each."""
    return _on_dims(x.shape, x._dim)


def rows_dim(x: RaggedTensor) -> int:
    """The dim of the values along which the items are joined."""
    return x._data.dim() - 1 if isinstance(x._dim, tuple) else max(x._dim - 1, 0)


def _holder(offsets: Tensor, max_length: Any) -> Tensor:
    return offsets.new_empty(*(max_length if isinstance(max_length, tuple) else (max_length,)), 0)


def _bare(data: Tensor, offsets: Tensor, max_length: Any, dim: Any) -> RaggedTensor:
    if isinstance(dim, tuple):
        shape = [offsets.shape[0], *data.shape[:-1]]
        for level in sorted(range(len(dim)), key=dim.__getitem__):
            shape.insert(dim[level], max_length[level])
        x = _C.new_shaped_wrapper(MultiRaggedTensor, data, shape)
    elif dim == 0:
        x = _C.new_shaped_wrapper(TimeFirstTensor, data, [max_length, offsets.shape[0] - 1, *data.shape[1:]])
    else:
        return _C.new_wrapper(RaggedTensor, data, offsets, max_length, dim)
    x._data, x._offsets, x._dim = data, offsets, dim
    return x


def new_batch(data: Tensor, offsets: Tensor, max_length: Any, dim: Any) -> RaggedTensor:
    if dim == 1:
        x = _C.new_wrapper(RaggedTensor, data, offsets, max_length, dim)
    else:
        x = _bare(data, offsets, max_length, dim)
        setattr(x, DYNAMIC_DIMS, {0, *dim} if isinstance(dim, tuple) else {0, dim or 1})
    if type(data) is not Tensor:
        x._length_as_size = _holder(offsets, max_length)  # now, while the graph is being traced
    return x
