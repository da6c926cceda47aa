"""Calls on a DenseView: torch's own function, and then what must be remembered."""

from typing import Any

import torch
from torch import Tensor

from ..._extension import _C
from ..._private import as_plain_tensors, is_fake, shares_memory
from ..aliasing import as_view, dense_view, note_write, rows_to_write
from ..arguments import Args, Kwargs, has_numbers, leaves, mapped, with_plain_numbers, written_by
from ..batch import is_ragged, unwrap, wrap
from ..checks import known, listed
from ..dispatch import dispatch
from ..errors import name_of
from ..length import Length
from ..number import Number
from ..registry import Function, functions_named, getters, step
from ..reshaping import is_free
from ..sizes import given_sizes
from ..structure import Folded
from ..type import DenseView
from .reshape import viewed_back

_RESHAPES = set(functions_named("view reshape unflatten"))
# With their result's first dim as long as the rows, these may still have moved the rows.
_MOVE_ROWS = {
    *functions_named("t transpose swapaxes swapdims permute movedim moveaxis adjoint rot90 flipud einsum tensordot"),
    *functions_named("index_select take unique nonzero argwhere bincount diag diagonal repeat tile"),
    *functions_named("new_empty new_zeros new_ones new_full new_tensor"),
    *getters("T H mT mH"),
}
_MOVE_ROWS_ON_DIM_0 = set(functions_named("flip roll sort argsort topk gather"))
_OF_THE_WRAPPER = {*getters("requires_grad shape dtype device"), Tensor.size, Tensor.dim, Tensor.stride}


def _item_sizes(func: Function, rows: Tensor, count: Length, args: Args, kwargs: Kwargs) -> list[Any] | None:
    """The sizes for one item, if this call views the rows as a batch again."""
    if func.__name__ == "unflatten":
        dim, parts = *args, *kwargs.values()
        sizes = [*parts, *rows.shape[1:]] if dim in (0, -rows.dim()) else []
    else:
        sizes = given_sizes(args, kwargs)
    if len(sizes) < 2 or type(sizes[0]) is Length:
        return None
    first, *rest = sizes
    if has_numbers(rest):
        return rest if is_free(first) or known(first == count.items.count) else None
    if not known(first == count.items.count):
        return None
    if known(first == rows.shape[0]) and not (len(sizes) > rows.dim() and is_free(rest[0])):
        # It has as many rows as items, so this may be meant for either. If each item has one, both are the same.
        count.require(count.each == 1, f"{func.__name__} to {tuple(sizes)} may mean the {first} rows or the items")
        return None
    return rest


def _count_after(func: Function, view: DenseView, args: Args, kwargs: Kwargs, result: Tensor) -> Length | None:
    """How many rows of ``result`` each item has, if the call has kept them in order."""
    count, rows = view._structure.count, view._rows
    if count is None or result.dim() == 0 or func in _MOVE_ROWS:
        return None
    if func in _MOVE_ROWS_ON_DIM_0 and any(type(x) is int and x in (0, -rows.dim()) for x in leaves((args, kwargs))):
        return None
    if func is Tensor.__getitem__ and (args[0] is not view or not isinstance(listed(args[1])[0], slice | type(...))):
        return None if args[0] is view else count if known(result.shape[0] == rows.shape[0]) else None
    if known(result.shape[0] == rows.shape[0]):
        return count
    row, new_row = rows.shape[1:].numel(), result.shape[1:].numel()
    splits = (
        func.__name__ in ("view", "reshape", "flatten", "ravel") and known(new_row > 0) and known(row % new_row == 0)
    )
    return count * (row // new_row) if splits else None


@step("dense view")
def on_dense_views(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if func in _OF_THE_WRAPPER:
        with as_plain_tensors():
            return func(*args, **kwargs)
    if func == Tensor.grad_fn.__get__ and not _C.is_following(args[0]):  # type: ignore[union-attr]
        with as_plain_tensors():
            return func(*args)
    views = [x for x in leaves((args, kwargs)) if type(x) is DenseView]
    written = [x for x in written_by(func, args, kwargs) if type(x) is DenseView]
    with as_plain_tensors():
        for view in written:
            rows_to_write(view)
        plain_args, plain_kwargs = mapped(lambda x: unwrap(x) if type(x) is DenseView else x, (args, kwargs))
        if func in _RESHAPES and args[0] is views[0] and (count := views[0]._structure.count) is not None:
            if (sizes := _item_sizes(func, plain_args[0], count, args[1:], kwargs)) is not None:
                batch = viewed_back(plain_args[0].view_as(plain_args[0]), count, sizes)
                return as_view(views[0], batch) if shares_memory(batch.rows, plain_args[0]) else batch.result()
    result = func(*plain_args, **plain_kwargs)
    with as_plain_tensors():
        for view in written:
            note_write(view)
        if name_of(func) in ("requires_grad_", "requires_grad", "detach_"):
            _C.follow_rows(views[0])
        if func in (Tensor.__reduce_ex__, Tensor.tolist, torch.autograd.grad) or name_of(func) == "grad":
            return result
        return (
            mapped(lambda part: _remembering(func, views, args, kwargs, part), result)
            if isinstance(result, Tensor | list | tuple) and not isinstance(result, torch.Size)
            else result
        )


def _remembering(func: Function, views: list[DenseView], args: Args, kwargs: Kwargs, result: Any) -> Any:
    if not isinstance(result, Tensor) or is_ragged(result) or result.layout != torch.strided:
        return result
    if (same := next((view for view in views if view._rows is result), None)) is not None:
        return same
    is_detached = name_of(func) in ("detach", "data")
    source = next(
        (v._source for v in views if v._source is not None and (is_detached or shares_memory(result, v._rows))), None
    )
    counts = (_count_after(func, view, args, kwargs, result) for view in views)
    count = next((count for count in counts if count is not None), None)
    # The compiler detaches its own copy of an output, and refuses a plain one that shares its memory.
    stays = is_fake(result) and (is_detached or func is Tensor.contiguous or shares_memory(result, views[0]._rows))
    return dense_view(result, source, Folded(count) if stays or count is not None else None)


def with_lengths(func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    """A call outside per_item in which torch has found a length."""
    kwargs = kwargs or {}
    if any(type(x) is DenseView for x in leaves((args, kwargs))):
        return on_dense_views(func, args, kwargs)
    if any(map(is_ragged, leaves((args, kwargs)))):
        return dispatch(func, args, kwargs)
    if func in _RESHAPES:
        rows, count = args[0], next(x for x in leaves((args, kwargs)) if isinstance(x, Number))
        if type(count) is Length and count.is_size and rows.dim() > 0 and known(rows.shape[0] == count.total):
            if (sizes := _item_sizes(func, rows, count, args[1:], kwargs)) is not None:
                return wrap((batch := viewed_back(rows.view_as(rows), count, sizes)).rows, batch.structure)
    args, kwargs = with_plain_numbers(func, (args, kwargs))
    return func(*args, **kwargs)


Number.torch_function = staticmethod(with_lengths)  # type: ignore[assignment]
