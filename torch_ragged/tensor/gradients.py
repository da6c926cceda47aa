"""What autograd does to a wrapper by itself, below the rules: passing, adding and copying gradients."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._extension import _C
from .._private import is_fake
from .arguments import Args, Kwargs, leaves, mapped, written_by
from .batch import Batch, is_any_ragged, is_ragged, wrap
from .blocks import with_last
from .dispatch import asking_module
from .errors import running, unsupported
from .levels import Levels, for_level_below
from .number import Items
from .operands import Frame
from .parts import attach_parts, new_wrapper, with_strides
from .registry import step
from .structure import Folded
from .type import DenseView, Wrapper

aten = torch.ops.aten
_SERVED = {aten.add, aten.add_, aten.alias, aten.clone, aten.copy_, aten.detach, aten._to_copy, aten.isnan}
_SERVED |= {aten.empty_like, aten.ones_like, aten.zeros_like}
_JAGGED_CAME_FIRST = (
    "One of torch's nested tensors comes before a RaggedTensor among the operands, so torch serves the call, and "
    "cannot. Convert it with torch_ragged.as_nested_tensor, which does not copy."
)


@contextlib.contextmanager
def running_for(items: Items) -> Iterator[None]:
    outer, running.items = running.items, items if items.hidden else running.items
    try:
        yield
    finally:
        running.items = outer


@step("rows of gradient")
def rows_of_gradient(gradient: Any, structure: Any) -> Tensor:
    if type(structure) is Folded:
        return _C.unwrap(gradient) if type(gradient) is DenseView else gradient
    if type(structure) is Levels:
        with running_for(structure.items):
            lower = for_level_below(gradient, structure, gradient.dim())
        return rows_of_gradient(lower, structure.below)
    if is_ragged(gradient) and sorted(gradient._structure.dims) != sorted(structure.dims) and not structure.hidden:
        raise RuntimeError(
            f"The gradient of a RaggedTensor must be ragged on dims {structure.dims}, "
            f"but is on {gradient._structure.dims}."
        )
    with running_for(structure.items):
        if not is_ragged(gradient):
            return Frame(structure, gradient.dim()).all_rows_of(gradient)
        batch = Batch(_C.unwrap(gradient), gradient._structure)
        # Inside per_item, a dim on which the items happen to be equal may be dense in one and ragged in the other.
        for dim in set(batch.structure.dims) - set(structure.dims):
            batch = with_last(batch, [dim]).narrowed(batch.structure.length(dim).padded)
        for dim in structure.dims:
            batch = batch.widened(dim)
        return Frame(structure, batch.dim()).rows_of(batch)


@step("gradient of rows")
def gradient_of_rows(gradient: Tensor, structure: Any) -> Tensor:
    if type(structure) is not Folded:
        return wrap(gradient, structure)
    is_wrapped = structure.from_graph or is_fake(gradient)
    return new_wrapper(DenseView, gradient, structure, follows=False) if is_wrapped else gradient


@step("tangent")
def as_tangent(x: Wrapper) -> Wrapper:
    """What the compiler must expect as the gradient of ``x``, which is never a slice."""
    tangent = _C.wrap(type(x), x._rows, x._structure, False)
    attach_parts(tangent, is_gradient=True)
    return tangent


@step("below autograd")
def below_autograd(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if any(type(x) is DenseView and x._source is not None for x in written_by(func, args, kwargs)):
        raise unsupported(func, "in place, on a slice of a ragged dim and past __torch_function__,")
    if asking_module(2).startswith("torch.nested"):
        raise RuntimeError(_JAGGED_CAME_FIRST)
    first: Any = args[0] if args else None
    for view in leaves((args, kwargs)):
        if type(view) is DenseView and view._source is not None and not is_fake(view._rows):
            view._source.refresh()  # torch.tensor(view) comes here directly
    args, kwargs = mapped(lambda x: x._rows.detach() if type(x) is DenseView else x, (args, kwargs))
    if not any(map(is_any_ragged, args)):
        if any(map(is_any_ragged, leaves((args, kwargs)))):
            raise unsupported(func)
        result = func(*args, **kwargs)
        is_gradient = type(first) is DenseView and func.overloadpacket in _SERVED
        result = gradient_of_rows(result, first._structure) if is_gradient else result
        if type(result) is DenseView and func.overloadpacket in (aten.alias, aten.detach):
            result._source = first._source
            result = with_strides(result, first.stride())
        return result
    x = args[0]
    if func is aten.is_same_size.default:
        return x.shape == args[1].shape
    if func is aten._nested_tensor_size.default:  # for the message about a saved tensor that has changed
        return torch.tensor(x.shape)
    if func is aten._is_any_true.default:  # anomaly mode
        return func(x._rows)
    if func is aten.view.default and list(x.shape) == list(args[1]):  # a Function that returns its input
        func, args = aten.alias.default, args[:1]
    if func.overloadpacket not in _SERVED or any(isinstance(a, Tensor) != is_any_ragged(a) for a in args):
        raise unsupported(func)
    frame = Frame.of(Batch(x._rows, x._structure.all[0]))
    with running_for(x._structure.items):
        rows = [frame.rows_of(Batch(a._rows, a._structure.all[0])) if is_any_ragged(a) else a for a in args]
    result = func(*rows, **{name: value for name, value in kwargs.items() if name != "layout"})
    if func.overloadpacket in (aten.add_, aten.copy_):
        return x
    wrapper = new_wrapper(type(x), result, x._structure, follows=False)
    if func.overloadpacket in (aten.alias, aten.detach):
        wrapper._source = x._source
    return wrapper
