"""Indexing, assignment and splitting. The ragged dim and index tensors give copies, and the rest views."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..._private import assume, is_compiling
from ..checks import expected, longest, require_all
from ..history import renew, unwrap, wrap
from ..layout import check_writable, from_rows, like, offsets_from, operand, rows_of, total_rows, view_of, wrapped_dim
from ..registry import Function, rule, unsupported
from ..type import RaggedTensor
from .shape import unsqueeze

# Older losses refuse to compile unless they know that two data-dependent sizes are equal.
_NEEDS_EQUAL_SIZES = torch.__version__ < "2.13"


def is_everything(key: Any) -> bool:
    return isinstance(key, slice) and key.start is None and key.stop is None and key.step is None


def _rows_between(x: RaggedTensor, first: int, last: int) -> tuple[Tensor, int]:
    """The values of the items [first, last), and the row at which they start."""
    start: Any = x._offsets[first].item()
    count: Any = (x._offsets[last] - x._offsets[first]).item()
    if is_compiling():
        assume(start >= 0)
        assume(count >= 0)
        assume(start + count <= total_rows(x))
    return unwrap(x).narrow(x._dim - 1, start, count), start


def _take_items(x: RaggedTensor, key: Any) -> Tensor:
    count = x.shape[0]
    if isinstance(key, slice):
        if key.step in (None, 1):
            first, last = (
                default if b is None else max(b + count, 0) if b < 0 else min(b, count)
                for b, default in ((key.start, 0), (key.stop, count))
            )
            values, start = _rows_between(x, first, last := max(first, last))
            offsets = x._offsets[first : last + 1] - start
            return wrap(values, offsets, longest(offsets.diff()), x._dim, x)
        key = torch.arange(count, device=x.device)[key]
    if isinstance(key, Tensor):
        return from_rows(x, *ops.pick_items(rows_of(x), x._offsets, key.to(x.device)))
    if not -count <= key < count:
        raise IndexError(f"index {key} is out of range for a batch of {count} items.")
    key = key + count if key < 0 else key
    return _rows_between(x, key, key + 1)[0]


def _take_rows(x: RaggedTensor, key: Any) -> Tensor:
    if isinstance(key, slice):
        rows, offsets = ops.slice(rows_of(x), x._offsets, key.start, key.stop, 1 if key.step is None else key.step)
        if _NEEDS_EQUAL_SIZES and key.step is None and is_compiling():
            from .. import _in_graph

            rows = _in_graph.equate_trimmed(rows, x._offsets, key.start, key.stop)
        return from_rows(x, rows, offsets)
    if not isinstance(key, Tensor):
        return ops.select(rows_of(x), x._offsets, key)
    key = key.to(x.device)
    if key.dtype == torch.bool:
        mask = operand(x.positions(), key).expand(total_rows(x))
        return from_rows(x, *ops.keep_rows(rows_of(x), x._offsets, mask))
    rows = _row_numbers(x, torch.arange(x.shape[0], device=x.device)[:, None], key)
    return rows_of(x)[rows].movedim(1, x._dim)


def take(x: RaggedTensor, dim: int, key: Any) -> Tensor:
    """``x`` indexed on one dim, by a number, a slice or a 1-D tensor."""
    if isinstance(key, Tensor) and key.dim() != 1:
        raise unsupported("indexing", f"by a tensor of {key.dim()} dims")
    if dim == 0:
        return _take_items(x, key)
    if dim == x._dim:
        return _take_rows(x, key)
    values = unwrap(x)[(slice(None),) * (dim - 1) + (key,)]
    return view_of(x, values, x._dim - (dim < x._dim and values.dim() < x._data.dim()))


def _row_numbers(x: RaggedTensor, items: Tensor, positions: Tensor) -> Tensor:
    """Where in the values the rows ``x[items, positions]`` are."""
    items, positions = torch.broadcast_tensors(items.to(x.device), positions.to(x.device))
    lengths = x._offsets.diff()[items]
    inside = ((positions >= -lengths) & (positions < lengths)).flatten()
    require_all(
        inside,
        "an index is out of range",
        lambda i: (
            f"item {items.flatten()[i]} has {lengths.flatten()[i]} rows, but the index is {positions.flatten()[i]}"
        ),
    )
    return x._offsets[:-1][items] + torch.where(positions < 0, positions + lengths, positions)


def _key(key: Any, device: torch.device) -> Any:
    if key is None or key is Ellipsis or isinstance(key, slice | int | torch.SymInt):
        if isinstance(key, bool):
            raise unsupported("indexing", "by True or False")
        return key
    if not isinstance(key, Tensor):
        key = torch.as_tensor(key, dtype=torch.int64 if isinstance(key, list) and not key else None, device=device)
    return key.item() if key.dim() == 0 and key.dtype != torch.bool else key


def keys_of(x: RaggedTensor, index: Any) -> list[Any]:
    """An entry for each dim that is indexed or passed over, and None for each new dim."""
    keys = [_key(key, x.device) for key in (index if isinstance(index, tuple) else (index,))]
    used = sum([key.dim() if _is_mask(key) else 1 for key in keys if key is not None and key is not Ellipsis])
    if used > x.dim():
        raise IndexError(f"too many indices for a tensor of {x.dim()} dims")
    dots = [i for i, key in enumerate(keys) if key is Ellipsis]
    if len(dots) > 1:
        raise IndexError("an index can only have a single ellipsis")
    return [*keys[: dots[0]], *[slice(None)] * (x.dim() - used), *keys[dots[0] + 1 :]] if dots else keys


def _is_mask(key: Any) -> bool:
    return isinstance(key, Tensor) and key.dtype == torch.bool


def _on_values(x: RaggedTensor, keys: list[Any]) -> tuple[Any, ...] | None:
    """The same index for the values, if it picks single rows from all over the batch and so gives a dense result."""
    first: Any = keys[0] if keys else None
    if _is_mask(first) and first.dim() > 1:
        if x._dim != 1:
            raise unsupported("indexing", "by a mask, with dims between the batch and the ragged dim,")
        mask = operand(_stand_in(x, first.dim()), first)
        return mask.expand(total_rows(x), *mask.shape[1:]), *keys[1:]
    if len(keys) > x._dim and all(isinstance(key, Tensor) and not _is_mask(key) for key in keys[: x._dim + 1]):
        return *keys[1 : x._dim], _row_numbers(x, first, keys[x._dim]), *keys[x._dim + 1 :]
    return None


def _stand_in(x: RaggedTensor, rank: int) -> RaggedTensor:
    """Has the first ``rank`` dims of ``x``, and no contents."""
    return like(x, x._offsets.new_empty(()).expand(x._data.shape[: rank - 1]))


@rule("__getitem__")
def getitem(func: Function, input: Any, index: Any) -> Tensor:
    if not isinstance(input, RaggedTensor):
        if not isinstance(index, RaggedTensor) or _is_mask(index):
            raise unsupported("indexing a dense tensor", "by anything but one ragged tensor of integers")
        return like(index, input[unwrap(index)])
    keys = keys_of(input, index)
    if (on_values := _on_values(input, keys)) is not None:
        return unwrap(input)[on_values]
    if keys and keys[0] is not None and not isinstance(keys[0], slice | Tensor):
        return _take_items(input, keys[0])[tuple(keys[1:])]
    if len([key for key in keys if isinstance(key, Tensor)]) > 1 or any(isinstance(key, RaggedTensor) for key in keys):
        raise unsupported("indexing", "by several tensors, or by a ragged one that is no mask,")
    result: Any = input
    dim = 0
    for key in keys:
        if key is None:
            result = (
                unsqueeze("indexing by None", result, dim)
                if isinstance(result, RaggedTensor)
                else result.unsqueeze(dim)
            )
        elif not is_everything(key):
            result = (
                take(result, dim, key) if isinstance(result, RaggedTensor) else result[(slice(None),) * dim + (key,)]
            )
        dim += key is None or isinstance(key, slice | Tensor)
    return result


@rule("__setitem__")
def setitem(func: Function, input: Any, index: Any, value: Any) -> None:
    if not isinstance(input, RaggedTensor):
        raise unsupported("assignment", "into a dense tensor")
    check_writable(input)
    keys, values, dim = keys_of(input, index), unwrap(input), input._dim
    if any(key is None for key in keys):
        raise unsupported("assignment", "with None in the index")
    if (on_values := _on_values(input, keys)) is not None:
        values[on_values] = value
    elif keys and not isinstance(keys[0], slice | Tensor):
        _take_items(input, keys[0])[tuple(keys[1:])] = value
    else:
        keys += [slice(None)] * (input.dim() - len(keys))
        if len([key for key in keys if isinstance(key, Tensor)]) > 1:
            raise unsupported("assignment", "by several index tensors")
        _assign(input, keys, value.to(values.dtype) if isinstance(value, Tensor) else value, values, dim)
    renew(input)


def _assign(x: RaggedTensor, keys: list[Any], value: Any, values: Tensor, dim: int) -> None:
    if is_everything(keys[0]) and is_everything(keys[dim]):
        values[tuple(keys[1:])] = operand(getitem(None, like(x, x._data), tuple(keys)), value)  # type: ignore[arg-type]
        return
    # The same index on each element's place in the values says where to write.
    places: Any = getitem(None, like(x, torch.arange(values.numel(), device=x.device).view(values.shape)), tuple(keys))  # type: ignore[arg-type]
    if isinstance(places, RaggedTensor):
        places, value = places._data, operand(places, value)
    value = value if isinstance(value, Tensor) else values.new_full((), value)
    values.put_(places, value.expand(places.shape).clone())  # a clone, since `value` may be a view of `values`


@rule("index_put index_put_")
def index_put(func: Function, input: Any, indices: Any, values: Tensor, accumulate: bool = False) -> RaggedTensor:
    if not isinstance(input, RaggedTensor):
        raise unsupported(func, "into a dense tensor")
    if func in (torch.index_put, Tensor.index_put):
        input = like(input, unwrap(input).clone())
    if (on_values := _on_values(input, list(indices))) is None:
        if accumulate:
            raise unsupported(func, "that accumulates without an index for each dim up to the ragged one")
        setitem(func, input, tuple(indices), values)
        return input
    check_writable(input)
    unwrap(input).index_put_(on_values, values, accumulate)
    return renew(input)


@rule("select")
def select(func: Function, input: RaggedTensor, dim: int, index: int) -> Tensor:
    return take(input, wrapped_dim(dim, input.dim()), index)


@rule("index_select")
def index_select(func: Function, input: Any, dim: int, index: Tensor) -> Tensor:
    if isinstance(index, RaggedTensor):
        raise unsupported(func, "with a ragged index")
    return take(input, wrapped_dim(dim, input.dim()), index.reshape(-1))


@rule("narrow")
def narrow(func: Function, input: RaggedTensor, dim: int, start: int, length: int) -> Tensor:
    dim = wrapped_dim(dim, input.dim())
    size = input.shape[dim]
    if not (
        expected(length >= 0) and expected(start >= -size) and expected(start + length <= (0 if start < 0 else size))
    ):
        raise RuntimeError(f"narrow: start {start} and length {length} exceed the size {size} of dim {dim}.")
    return take(input, dim, slice(start, None if start < 0 and start + length == 0 else start + length))


@rule("split split_with_sizes chunk tensor_split")
def split(func: Function, input: RaggedTensor, *args: Any, dim: int = 0, **kwargs: Any) -> tuple[Tensor, ...]:
    (how,) = args[:1] or kwargs.values()
    dim = wrapped_dim(args[1] if len(args) > 1 else dim, input.dim())
    if dim not in (0, input._dim):
        return tuple(view_of(input, part) for part in func(unwrap(input), how, dim - 1))
    if dim != 0:
        raise unsupported(func, "of the ragged dim, whose items would split into different numbers of parts,")
    parts, start = [], 0
    for part in func(input._offsets[:-1], how, 0):
        parts.append(_take_items(input, slice(start, start + part.shape[0])))
        start += part.shape[0]
    return tuple(parts)


@rule("unbind")
def unbind(func: Function, input: RaggedTensor, dim: int = 0) -> tuple[Tensor, ...]:
    dim = wrapped_dim(dim, input.dim())
    if dim == input._dim:
        raise unsupported(func, "of the ragged dim")
    if dim != 0:
        return tuple(view_of(input, part, input._dim - (dim < input._dim)) for part in unwrap(input).unbind(dim - 1))
    return unwrap(input).split_with_sizes(input._offsets.diff().tolist(), input._dim - 1)


@rule("masked_select")
def masked_select(func: Function, input: Any, mask: Tensor) -> RaggedTensor:
    x = input if isinstance(input, RaggedTensor) else mask
    assert isinstance(x, RaggedTensor)
    if x._dim != 1:
        raise unsupported(func, "with dims between the batch and the ragged dim")
    values, keep = torch.broadcast_tensors(operand(x, input), operand(x, mask))
    lengths = ops.sum(keep if keep.dim() == 1 else keep.flatten(1).sum(1), x._offsets)
    return wrap(values.masked_select(keep), offsets_from(lengths), longest(lengths), 1)
