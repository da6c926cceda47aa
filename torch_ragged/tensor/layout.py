"""What the rules share: dims, the rows that operators take, and operands that combine with a batch."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import ops
from ..ops._common import ragged
from .blocks import cut_to_blocks, ragged_operand
from .checks import check_same_lengths, expected, known, larger, longest
from .history import own_alias, renew, unwrap, wrap
from .type import RaggedTensor, max_length, rows_dim


def total_rows(x: RaggedTensor) -> int:
    return x._data.shape[rows_dim(x)]


def like(x: RaggedTensor, values: Tensor) -> RaggedTensor:
    """New values for the rows of ``x``."""
    return wrap(values, x._offsets, max_length(x), x._dim)


def view_of(x: RaggedTensor, values: Tensor, dim: Any = None) -> RaggedTensor:
    """The same, for values that may share memory with ``x``, or have their ragged dim elsewhere."""
    return wrap(values, x._offsets, max_length(x), x._dim if dim is None else dim, x)


def time_first(x: RaggedTensor) -> RaggedTensor:
    """The view (T, B, ...) of a batch that is ragged on dim 1."""
    return view_of(x, own_alias(unwrap(x)), 0)


def batch_first(x: RaggedTensor) -> RaggedTensor:
    """The way back from ``time_first``."""
    return view_of(x, own_alias(unwrap(x)), 1)


def for_autocast(x: Tensor) -> Tensor:
    """An operand of a matrix product, in the dtype that autocast would give it."""
    kind = x.device.type
    lowers = torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(kind)) if lowers else x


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
        return like(x, result)
    return each(result, lambda part: like(x, part))


def dense_operand(x: RaggedTensor, dense: Tensor) -> Tensor:
    """``dense``, which broadcasts against the padded form, in a form that broadcasts against the values."""
    rank, dim = x.dim(), x._dim
    several = isinstance(dim, tuple)
    if dense.dim() < (1 if several else rank - (dim or 1)):
        return dense
    if dense.is_nested:
        raise TypeError("an operand is one of torch's nested tensors. Convert it with torch_ragged.as_nested_tensor.")
    if dense.dim() > rank:
        raise RuntimeError(
            f"a dense operand of shape {tuple(dense.shape)} has more dims than the ragged one, {tuple(x.shape)}."
        )
    dense = dense[(None,) * (rank - dense.dim())]
    spanned = [d for d in ((0, *dim) if several else (0, dim or 1)) if not known(dense.shape[d] == 1)]
    if not all(expected(dense.shape[d] == x.shape[d]) for d in spanned):
        raise RuntimeError(
            f"a dense operand of shape {tuple(dense.shape)} does not broadcast to the ragged shape {tuple(x.shape)}."
        )
    if several:
        return cut_to_blocks(x, dense)
    if dim == 0:
        return dense_operand(batch_first(x), dense.transpose(0, 1))
    per_item, per_row = 0 in spanned, dim in spanned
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
        if other is x:
            return unwrap(other)
        if isinstance(x._dim, tuple):
            if other._dim != 0 and other.dim() == x.dim() and (values := ragged_operand(x, other)) is not None:
                return values
        elif other._dim == x._dim and other._data.dim() == x._data.dim():
            check_same_lengths(x._offsets, other._offsets)
            return unwrap(other)
        raise RuntimeError(
            f"ragged tensors of shapes {tuple(x.shape)} and {tuple(other.shape)}, "
            f"ragged on dims {x._dim} and {other._dim}, do not combine."
        )
    return dense_operand(x, other) if isinstance(other, Tensor) else other


def on_all_rows(x: RaggedTensor, values: Tensor) -> Tensor:
    """Expands what ``operand`` gave, for a function that does not broadcast."""
    return values.expand([total_rows(x) if d == x._dim else -1 for d in range(x.dim() - values.dim(), x.dim())])


def leading(arguments: Any) -> RaggedTensor:
    """The ragged argument whose lengths the result takes: the first, but with the largest padded length."""
    first = None
    for argument in arguments:
        if not isinstance(argument, RaggedTensor):
            continue
        if first is None or len(listed(argument._dim)) > len(listed(first._dim)):
            first = argument
        elif argument._dim == first._dim:
            pairs = list(zip(listed(max_length(first)), listed(max_length(argument)), strict=True))
            if not all(known(a == b) for a, b in pairs):
                sizes = tuple([larger(a, b) for a, b in pairs])
                first = wrap(unwrap(first), first._offsets, sizes if len(sizes) > 1 else sizes[0], first._dim)
    assert first is not None
    return first
