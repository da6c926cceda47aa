"""Calls on a DenseView: torch's own function, and then what must be remembered."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import l1_loss

from ..._extension import _C
from ..._private import as_plain_tensors, is_fake, shares_memory, with_dropped_weight
from ..aliasing import OfData, as_view, dense_view, note_write, rows_to_write
from ..arguments import Args, Kwargs, has_numbers, leaves, mapped, with_plain_numbers, written_by
from ..batch import is_ragged, unwrap, wrap
from ..checks import known, listed
from ..dispatch import asking_module, dispatch
from ..errors import Refused, name_of
from ..length import Length
from ..levels import has_levels
from ..number import Number
from ..registry import Function, functions_named, getters, step
from ..reshaping import is_free
from ..sizes import given_sizes
from ..strides import after_reshape, has_format
from ..structure import Folded
from ..type import DenseView, NestedRaggedTensor
from .creation import noise_for_batch
from .reshape import viewed_back

_RESHAPES = set(functions_named("view reshape unflatten"))
_MAY_COPY = set(functions_named("contiguous reshape flatten ravel"))
_CUTS = set(functions_named("split split_with_sizes chunk tensor_split narrow"))
# With their result's first dim as long as the rows, these may still have moved the rows.
_MOVE_ROWS = {
    *functions_named("t transpose swapaxes swapdims permute movedim moveaxis adjoint rot90 flipud einsum tensordot"),
    *functions_named("index_select take unique nonzero argwhere bincount diag diagonal repeat tile"),
    *functions_named("new_empty new_zeros new_ones new_full new_tensor"),
    *getters("T H mT mH"),
}
_MOVE_ROWS_ON_DIM_0 = set(functions_named("flip roll sort argsort topk gather"))
# The wrapper's own sizes could not follow these.
_RESHAPE_IN_PLACE = {
    *functions_named("t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ resize_ resize_as_ as_strided_"),
    Tensor.data.__set__,  # type: ignore[attr-defined]
}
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


def _as_batch_again(func: Function, view: DenseView, args: Args, kwargs: Kwargs) -> Tensor | None:
    """None if this reshape is not meant to give a batch."""
    rows, folded = view._rows, view._structure
    if folded.count is not None and (sizes := _item_sizes(func, rows, folded.count, args, kwargs)) is not None:
        batch = viewed_back(rows.view_as(rows), folded.count, sizes)
        return as_view(view, batch) if shares_memory(batch.rows, rows) else batch.result()
    may_hold_all = folded.moved is not None and not folded.is_piece and rows.dim() > 0
    if may_hold_all and _item_sizes(func, rows, folded.moved, args, kwargs) is not None:
        raise Refused(
            f"{func.__name__}: this tensor holds the flattened rows of a batch, but an earlier call may have moved "
            "them, so they cannot be told apart by item. If they are still in order, use x.with_values(rows)."
        )
    return None


def _would_be_a_copy(func: Function, view: DenseView, result: Tensor) -> bool:
    """For a selection such as ``x[:, :, -1]``, whose rows are packed where those of a dense item would have gaps."""
    if view._levels is None or not shares_memory(result, view._rows):
        return False
    if func is Tensor.contiguous:
        return not has_format(view, None)
    keeps_batch = result.dim() > 0 and known(result.shape[0] == view._rows.shape[0])
    return after_reshape(view, result.shape[1:] if keeps_batch else [view._rows.shape[1:].numel()]) is None


def _after_moving(func: Function, views: list[DenseView], args: Args, result: Tensor) -> Folded | None:
    """If ``result`` may hold the rows of a batch in an unknown order, or is a piece that may be joined again."""
    for view in views:
        folded, rows = view._structure, view._rows
        count = folded.moved if folded.count is None else folded.count
        if count is None or not known(count.total > 1) or result.dim() == 0:
            continue
        is_reshaped = func in _MAY_COPY or func is Tensor.view
        if any(known(n % count.total == 0) for n in result.shape) or (is_reshaped and not folded.is_piece):
            return Folded(moved=count)
        is_cut = func in _CUTS or (func is Tensor.__getitem__ and isinstance(listed(args[1])[0], slice))
        if is_cut or (folded.is_piece and (func is torch.cat or known(result.shape[0] == rows.shape[0]))):
            return Folded(moved=count, is_piece=True)
    return None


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
    kwargs = with_dropped_weight(kwargs) if func is l1_loss else kwargs
    if func in _OF_THE_WRAPPER:
        with as_plain_tensors():
            return func(*args, **kwargs)
    if func == Tensor.grad_fn.__get__ and not _C.is_following(args[0]):  # type: ignore[union-attr]
        with as_plain_tensors():
            return func(*args)
    if func in _RESHAPE_IN_PLACE and type(args[0]) is DenseView:
        raise Refused(
            f"{name_of(func)} cannot change the shape or memory of a tensor that is tied to a RaggedTensor, as "
            "x[:, 0] and x.view(-1, D) are. Use the form that returns a new tensor."
        )
    views = [x for x in leaves((args, kwargs)) if type(x) is DenseView]
    written = [x for x in written_by(func, args, kwargs) if type(x) is DenseView]
    with as_plain_tensors():
        for view in written:
            rows_to_write(view)
        plain_args, plain_kwargs = mapped(lambda x: unwrap(x) if type(x) is DenseView else x, (args, kwargs))
        is_reshape = func in _RESHAPES and args[0] is views[0]
        if is_reshape and (batch := _as_batch_again(func, views[0], args[1:], kwargs)) is not None:
            return batch
    result = func(*plain_args, **plain_kwargs)
    if func in _MAY_COPY and args[0] is views[0] and _would_be_a_copy(func, views[0], result):
        result = result.clone()
    with as_plain_tensors():
        for view in written:
            note_write(view)
        if name_of(func) in ("requires_grad_", "requires_grad", "detach_"):
            _C.follow_rows(views[0])
        if func in (Tensor.numpy, Tensor.__array__) and views[0]._source is not None and not result.flags.owndata:
            result.flags.writeable = False  # a write could not reach the batch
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
    if name_of(func) == "data" and not is_fake(result) and (count := views[0]._structure.count) is not None:
        source = OfData(views[0], count.items) if source is None else source
    counts = (_count_after(func, view, args, kwargs, result) for view in views)
    count = next((count for count in counts if count is not None), None)
    # The compiler detaches its own copy of an output, and refuses a plain one that shares its memory.
    stays = is_fake(result) and (is_detached or func is Tensor.contiguous or shares_memory(result, views[0]._rows))
    folded = _after_moving(func, views, args, result) if count is None else Folded(count)
    return dense_view(result, source, Folded() if stays and folded is None else folded)


def with_lengths(func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    """A call outside per_item in which torch has found a length."""
    kwargs = kwargs or {}
    if any(map(has_levels, leaves((args, kwargs)))):
        return NestedRaggedTensor.__torch_function__(func, types, args, kwargs)
    if any(type(x) is DenseView for x in leaves((args, kwargs))):
        return on_dense_views(func, args, kwargs)
    if any(map(is_ragged, leaves((args, kwargs)))):
        return dispatch(func, args, kwargs)
    if func in _RESHAPES:
        rows, count = args[0], next(x for x in leaves((args, kwargs)) if isinstance(x, Number))
        if (
            type(count) is Length
            and count.is_size
            and rows.dim() > 0
            and known(rows.shape[0] == count.total)
            and (sizes := _item_sizes(func, rows, count, args[1:], kwargs)) is not None
        ):
            return wrap((batch := viewed_back(rows.view_as(rows), count, sizes)).rows, batch.structure)
    if func in (torch.empty, torch.rand) and asking_module().startswith("torch.distributions"):
        return noise_for_batch(func, given_sizes(args, {}), kwargs)
    args, kwargs = with_plain_numbers(func, (args, kwargs))
    return func(*args, **kwargs)


Number.torch_function = staticmethod(with_lengths)  # type: ignore[assignment]
