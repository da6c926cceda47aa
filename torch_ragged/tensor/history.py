"""How gradients pass between a RaggedTensor and its values.

A rule computes ``wrap(dense_function(unwrap(x)))``, so autograd follows the values and no rule needs a derivative. The
wrapper has a node of its own only for what takes it whole: a custom Function, a compiled function, or a leaf's grad.
"""

from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .._extension import _C
from .._private import as_plain_tensors, in_func_transform, view_base
from .type import RaggedTensor, max_length, new_batch


def _backward_of_wrap(origin: list[Any], dim: Any, grad: Any) -> Tensor:
    """``origin`` holds the values' base and its grad_fn when they were wrapped, until ``renew`` empties it."""
    if origin and origin[0].grad_fn is not origin[1]:
        raise RuntimeError(
            "The values of a RaggedTensor were changed in place through a dense view, such as x.values() or x[0], and "
            "the tensor was also passed whole to a compiled function or a custom Function. Make the change on the "
            "RaggedTensor itself, or pass x.with_values(x.values())."
        )
    if grad._dim != dim:
        raise RuntimeError(f"The gradient of a RaggedTensor must be ragged on dim {dim}, but is on {grad._dim}.")
    with as_plain_tensors():
        return _unwrap(grad)


def _backward_of_unwrap(offsets: Tensor, max_length: Any, dim: Any, grad: Tensor) -> Tensor:
    with as_plain_tensors():
        return _wrap(grad, offsets, max_length, dim)


def _link(x: RaggedTensor, values: Tensor) -> None:
    base = view_base(values)
    x._origin = [base, base.grad_fn]
    x._node = _C.link_history(values, x, partial(_backward_of_wrap, x._origin, x._dim))


def _wrap(values: Tensor, offsets: Tensor, max_length: Any, dim: Any, viewed: Any = None) -> RaggedTensor:
    if not values.requires_grad or in_func_transform():
        x = new_batch(values, offsets, max_length, dim)
    else:
        x = new_batch(values.detach(), offsets, max_length, dim)
        if is_grad_enabled():
            x._tracked = values
            _link(x, values)
    if viewed is not None and is_grad_enabled() and view_base(values) is not values:
        if viewed._views is None:
            viewed._views = WeakValueDictionary({id(viewed): viewed})
        x._views = viewed._views
        x._views[id(x)] = x
    return x


def _unwrap(x: Any) -> Tensor:
    if not (x.requires_grad and is_grad_enabled()):
        return x._data
    node = x.grad_fn
    if node is not None and node is x._node:
        return x._tracked
    values = x._data.detach()
    _C.link_history(x, values, partial(_backward_of_unwrap, x._offsets, max_length(x), x._dim))
    if node is not None:  # a leaf would be kept alive by its own values
        x._tracked, x._node = values, node
    return values


def _renew(x: Any) -> RaggedTensor:
    if not is_grad_enabled() or in_func_transform():
        return x
    for each in list(x._views.values()) if x._views else [x]:
        values = each._data if each._node is None else each._tracked
        if values.requires_grad and each.grad_fn is each._node:
            if each._origin:
                each._origin.clear()
            each._data, each._tracked = values.detach(), values
            _link(each, values)
    return x


def wrap(values: Tensor, offsets: Tensor, max_length: Any, dim: Any, viewed: Any = None) -> RaggedTensor:
    """A batch of checked parts. If ``values`` may be a view of a RaggedTensor's values, ``viewed`` is that tensor."""
    if is_dynamo_compiling():
        from . import _in_graph  # noqa: F401
    return _wrap(values, offsets, max_length, dim, viewed)


def unwrap(x: RaggedTensor) -> Tensor:
    """The values, with their history."""
    if is_dynamo_compiling():
        from . import _in_graph  # noqa: F401
    return _unwrap(x)


def renew(x: RaggedTensor) -> RaggedTensor:
    """After an in-place change to ``unwrap(x)``, brings the history of ``x`` and its views up to date."""
    return _renew(x)


def own_alias(values: Tensor) -> Tensor:
    """Keeps hooks and ``requires_grad_`` on one side of the wrapper from reaching the other."""
    return values.view_as(values)
