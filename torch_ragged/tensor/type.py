"""The tensor classes. They hold rows and a structure, and send each call to the table of rules."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._private import JaggedTensor, as_plain_tensors, run_eagerly, without_modes
from ..ops._common import Number, Side
from .arguments import Args, Kwargs
from .dispatch import asking_module, dispatch, is_machinery
from .errors import unsupported
from .jagged import JaggedAccessors, asks_for_gaps
from .registry import RULES, SIZE_QUERIES, Function, step


def as_one_call(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Calls one of our functions. The compiler's front end puts it in the graph whole, without looking inside."""
    if is_dynamo_compiling():
        from . import tracing

        return tracing.call(function, args, kwargs)
    return _eagerly(function, args, kwargs)


@run_eagerly
def _eagerly(function: Function, args: Args, kwargs: Kwargs) -> Any:
    return function(*args, **kwargs)


class Wrapper(Tensor):
    """Stands for the tensor ``_rows``, whose history is the only one (see csrc/python/wrapper.h)."""

    _has_rules = True  # see dynamo_patch.py
    _rows: Tensor
    _structure: Any
    _source: Any = None  # an aliasing.Source, if the rows are a copy that stands for a view
    _is_graph_input = False
    _levels: Any = None  # see strides.py

    # The compiler would try to rebuild a wrapper from its base.
    _base = None  # type: ignore[assignment]

    # Autograd resets this whenever it renews a view's node. The hooks are on the rows, and must stay.
    _backward_hooks = None

    def _is_view(self) -> bool:
        return False

    def as_subclass(self, cls: Any) -> Any:
        """The compiler calls this on the outputs of a graph."""
        if not issubclass(cls, Wrapper):
            raise unsupported("as_subclass")
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with as_plain_tensors():
            return RULES["below autograd"](func, args, kwargs or {})

    @staticmethod
    def _rows_of_gradient(gradient: Tensor, structure: Any) -> Tensor:
        with as_plain_tensors():
            return RULES["rows of gradient"](gradient, structure)

    @staticmethod
    def _gradient_of_rows(gradient: Tensor, structure: Any) -> Tensor:
        with as_plain_tensors():
            return RULES["gradient of rows"](gradient, structure)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        with as_plain_tensors():
            return RULES["flatten"](self)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], layout: Any, size: Any, stride: Any) -> "Wrapper":
        with as_plain_tensors():
            return RULES["unflatten"](inner, layout, size, stride)

    def __coerce_tangent_metadata__(self) -> Tensor:
        with as_plain_tensors():
            return RULES["tangent"](self)

    def __coerce_same_metadata_as_tangent__(self, layout: Any, expected_type: Any = None) -> Any:
        with as_plain_tensors():
            return RULES["expected tangent"](self, layout, expected_type)

    def __getattr__(self, name: str) -> Any:
        if name.rstrip("0123456789") not in ("_data", "_sizes", "_extents"):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        self.__tensor_flatten__()
        return vars(self)[name]


class RaggedTensor(JaggedAccessors, Wrapper):  # type: ignore[misc, override]
    """A batch whose items differ in size along one dim or several.

    A function gives what it would give on each item alone. Build one with ``nested_tensor``, ``as_nested_tensor`` or
    ``nested_tensor_from_jagged``.
    """

    @classmethod
    @run_eagerly
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            from . import tracing

            return tracing.call(func, args, kwargs or {})
        if len(types) > 1:
            if DenseView in types:
                return NotImplemented
            if JaggedTensor in types:
                return RULES["with torch's jagged"](func, args, kwargs or {})
        if func in SIZE_QUERIES and is_machinery(asking_module()):
            with as_plain_tensors():
                return func(*args, **(kwargs or {}))
        return dispatch(func, args, kwargs)

    def _own(self, method: Function, *args: Any, **kwargs: Any) -> Any:
        """Serves one of the methods below as one of torch's."""
        return self.__torch_function__(method, (), (self, *args), kwargs)

    def _is_batch(self) -> bool:
        """Inside per_item, it stands for one dense item."""
        return self.layout == torch.jagged

    @property
    def ragged_dim(self) -> Any:
        """The dim along which the items differ, or a tuple of them."""
        return self._own(ragged_dim)

    @property
    def padded_shape(self) -> torch.Size:
        """The shape of the padded form, in plain numbers. ``shape`` has each item's own size on a ragged dim."""
        with without_modes():
            return self.size()

    def offsets(self) -> Tensor:
        """Where each item starts in ``values()``, and where the last ends."""
        return self._own(RaggedTensor.offsets)

    def lengths(self) -> Tensor:
        """The length of each item. With several ragged dims, a row for each item with its size on each."""
        return None if asks_for_gaps() else self._own(RaggedTensor.lengths)  # type: ignore[return-value]

    def with_values(self, values: Tensor) -> "RaggedTensor":
        """A batch with these lengths and other values. If those are a batch, the result has nested levels."""
        return self._own(RaggedTensor.with_values, values)

    def positions(self) -> "RaggedTensor":
        """Each row's position within its item, of shape ``(B, T)``."""
        return self._own(RaggedTensor.positions)

    def padding_mask(self, side: Side = "right") -> Tensor:
        """A dense mask with the batch and the ragged dims. It is True at the padding, as ``key_padding_mask`` is."""
        return self._own(RaggedTensor.padding_mask, side)

    def to_torch_nested(self) -> Tensor:
        """torch's jagged tensor on the same memory. With several ragged dims, a copy in its strided layout."""
        return self._own(RaggedTensor.to_torch_nested)

    def to_padded_tensor(  # type: ignore[override]
        self, padding: Number = 0, output_size: Any = None, *, side: Side = "right", truncate: bool = False
    ) -> Tensor:
        """The dense form. ``output_size`` may be larger than the shape, or with ``truncate`` smaller."""
        return self._own(RaggedTensor.to_padded_tensor, padding, output_size, side=side, truncate=truncate)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return dispatch(Tensor.__repr__, (self,))  # a method, since the compiler prints tensors with the rules off


class NestedRaggedTensor(RaggedTensor):
    """A batch whose items are batches, such as documents of sentences. ``values()`` is the level below."""

    _strides_below: Any = None  # how the level below would lie in memory (see strides.py)

    @classmethod
    @run_eagerly
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            from . import tracing

            return tracing.call(func, args, kwargs or {})
        if JaggedTensor in types:
            return RULES["with torch's jagged"](func, args, kwargs or {})
        with as_plain_tensors():
            if func in SIZE_QUERIES and is_machinery(asking_module()):
                return func(*args, **(kwargs or {}))
            return RULES["nested"](func, args, kwargs or {})


@step("ragged dim")
def ragged_dim(x: RaggedTensor) -> Any:
    dims = sorted(x._structure.dims)
    return dims[0] if len(dims) == 1 else tuple(dims)


class DenseView(Wrapper):
    """A dense tensor that remembers the batch that it came from, and is a plain tensor in all else.

    ``x.view(-1, D)`` is one, so that it can be viewed back. ``x[:, 0]`` is one, so that a write to it reaches ``x``.
    """

    @classmethod
    @run_eagerly
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            from . import tracing

            return tracing.call(func, args, kwargs or {})
        return RULES["dense view"](func, args, kwargs or {})

    def untyped_storage(self) -> torch.UntypedStorage:
        """Before torch 2.14, the compiler cannot make a fake of a wrapper that shares the storage of its rows."""
        if sys._getframe(1).f_globals.get("__name__") == "torch._subclasses.meta_utils":
            return vars(self).setdefault("_no_storage", torch.UntypedStorage(0, device="meta"))
        return super().untyped_storage()
