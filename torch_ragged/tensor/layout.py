"""What the rules share: dims, the rows that operators take, and operands that combine with a batch."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import ops
from ..ops._common import ragged
from .checks import check_same_lengths, expected, known, larger, longest
from .type import RaggedTensor, renew, unwrap, wrap


def max_length(x: RaggedTensor) -> int:
    return x.shape[x._dim]


def total_rows(x: RaggedTensor) -> int:
    return x._data.shape[x._dim - 1]


def like(x: RaggedTensor, values: Tensor) -> RaggedTensor:
    """New values for the rows of ``x``."""
    return wrap(values, x._offsets, x.shape[x._dim], x._dim)


def view_of(x: RaggedTensor, values: Tensor, dim: int | None = None) -> RaggedTensor:
    """The same, for values that may share memory with ``x``, or have their ragged dim elsewhere."""
    return wrap(values, x._offsets, x.shape[x._dim], x._dim if dim is None else dim, x)


def each(result: Any, convert: Any) -> Any:
    """Converts a tensor, or each tensor of a tuple such as torch.return_types.max."""
    if isinstance(result, Tensor):
        return convert(result)
    return type(result)([convert(part) for part in result])


def rows_of(x: RaggedTensor) -> Tensor:
    """The values with the ragged dim first, as the operators take them."""
    return unwrap(x) if x._dim == 1 else unwrap(x).movedim(x._dim - 1, 0)


def from_rows(x: RaggedTensor, rows: Tensor, offsets: Tensor | None = None, length: int | None = None) -> RaggedTensor:
    """The way back from ``rows_of(x)``. With new ``offsets``, the longest length is found unless it is given."""
    values = rows if x._dim == 1 else rows.movedim(0, x._dim - 1)
    if offsets is None:
        return like(x, values)
    return wrap(values, offsets, longest(offsets.diff()) if length is None else length, x._dim)


def offsets_from(lengths: Tensor) -> Tensor:
    return ragged()._offsets(lengths)


def as_ragged(dense: Tensor, dim: int) -> RaggedTensor:
    """A dense batch as one whose items happen to be equal."""
    items, length = dense.shape[0], dense.shape[dim]
    values = dense.movedim(dim, 1).flatten(0, 1).movedim(0, dim - 1)
    return wrap(values, torch.arange(items + 1, device=dense.device) * length, length, dim)


def listed(value: Any) -> list[Any]:
    """For an argument that is one value or a sequence of them."""
    return list(value) if isinstance(value, list | tuple) else [value]


def wrapped_dim(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim % rank


def check_writable(x: RaggedTensor) -> None:
    if x.requires_grad and x.is_leaf and torch.is_grad_enabled():
        raise RuntimeError("a leaf RaggedTensor that requires grad is being used in an in-place operation.")
    if not is_dynamo_compiling() and x._views and torch.is_grad_enabled():
        for other in x._views.values():
            if other.requires_grad and other.is_leaf:
                raise RuntimeError("a view of a leaf that requires grad is being used in an in-place operation.")


def finish(x: RaggedTensor, values: Tensor, result: Any) -> Any:
    """Wraps what a function returned for ``values``, which are those of ``x``. It may have worked in place."""
    if result is values:
        return renew(x)
    if isinstance(result, Tensor):
        return wrap(result, x._offsets, x.shape[x._dim], x._dim)
    return each(result, lambda part: like(x, part))


def dense_operand(x: RaggedTensor, dense: Tensor) -> Tensor:
    """``dense``, which broadcasts against the padded form, in a form that broadcasts against the values."""
    rank, dim = x.dim(), x._dim
    if dense.dim() < rank - dim:
        return dense
    if dense.is_nested:
        raise TypeError("an operand is one of torch's nested tensors. Convert it with torch_ragged.as_nested_tensor.")
    if dense.dim() > rank:
        raise RuntimeError(
            f"a dense operand of shape {tuple(dense.shape)} has more dims than the ragged one, {tuple(x.shape)}."
        )
    dense = dense[(None,) * (rank - dense.dim())]
    per_item, per_row = not known(dense.shape[0] == 1), not known(dense.shape[dim] == 1)
    if (per_item and not expected(dense.shape[0] == x.shape[0])) or (
        per_row and not expected(dense.shape[dim] == x.shape[dim])
    ):
        raise RuntimeError(
            f"a dense operand of shape {tuple(dense.shape)} does not broadcast to the ragged shape {tuple(x.shape)}."
        )
    if not per_item and not per_row:
        return dense[0]
    dense = dense.movedim(dim, 1)
    if per_row:
        rows = (
            ops.from_padded(dense.expand(x.shape[0], *dense.shape[1:]), x._offsets, total_rows(x))
            if per_item
            else dense[0].index_select(0, ops.positions(x._offsets, total_rows(x)))
        )
    else:
        rows = ops.spread(dense[:, 0], x._offsets, total_rows(x))
    return rows.movedim(0, dim - 1)


def operand(x: RaggedTensor, other: Any) -> Any:
    """An argument of a function on ``x``, as one for the same function on its values."""
    if isinstance(other, RaggedTensor):
        if other is not x:
            if other._dim != x._dim or other._data.dim() != x._data.dim():
                raise RuntimeError(
                    f"ragged tensors of shapes {tuple(x.shape)} and {tuple(other.shape)}, "
                    f"ragged on dims {x._dim} and {other._dim}, do not combine."
                )
            check_same_lengths(x._offsets, other._offsets)
        return unwrap(other)
    return dense_operand(x, other) if isinstance(other, Tensor) else other


def leading(arguments: Any) -> RaggedTensor:
    """The ragged argument whose lengths the result takes: the first, but with the largest padded length."""
    first = None
    for argument in arguments:
        if not isinstance(argument, RaggedTensor):
            continue
        if first is None:
            first = argument
        elif not known(argument.shape[argument._dim] == first.shape[first._dim]):
            first = wrap(unwrap(first), first._offsets, larger(max_length(first), max_length(argument)), first._dim)
    assert first is not None
    return first
