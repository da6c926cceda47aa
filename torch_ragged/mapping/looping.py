"""The last resort for a call without a rule: torch's own function on each group of equal-sized items."""

import collections
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from .._private import backward_pass_id, has_memory, memory_id, shares_memory
from ..tensor.aliasing import Source, as_view, first_origin, note_write, rows_to_write
from ..tensor.arguments import Args, Kwargs, leaves, mapped, written_by
from ..tensor.batch import Batch, is_ragged, wrap_new
from ..tensor.errors import Disagreement, Interruption, name_of, running, user_line
from ..tensor.gradients import rows_of_gradient
from ..tensor.items import unbound
from ..tensor.length import Length
from ..tensor.number import Items, Number
from ..tensor.reading import read_items
from ..tensor.registry import Function, functions_named
from ..tensor.structure import Structure
from .state import CALL_ERRORS

# These depend on where an item lies in memory, or on what autograd knows of it. So the item needs a tensor of its own.
_NEED_OWN_TENSOR = {
    *functions_named("stride storage_offset data_ptr storage untyped_storage as_strided as_strided_ as_strided_copy"),
    *functions_named(
        "as_strided_scatter set_ resize_ resize_as_ t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_"
    ),
    *functions_named("numpy __array__ __dlpack__ __reduce_ex__ is_set_to dim_order"),
    torch.autograd.grad,
}

# One call serves a group of equal-sized items for these. For some others, torch.vmap gives wrong values or gradients.
_SAFE_TO_MAP = {
    *[x for space in (torch.linalg, torch.fft, torch.special) for x in vars(space).values() if inspect.isbuiltin(x)],
    *functions_named(
        "adaptive_avg_pool2d affine_grid bilinear block_diag cartesian_prod cdist cholesky column_stack conv1d conv2d "
        "conv3d conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity cross det diag diag_embed "
        "diagflat diagonal dist dot dstack fliplr flipud fold gather grid_sample group_norm hstack index_select inner "
        "interpolate inverse kron kthvalue layer_norm linear logdet matmul matrix_exp matrix_power median meshgrid mm "
        "mode nanmedian normalize outer pad pairwise_distance pinverse pixel_shuffle pixel_unshuffle renorm rot90 "
        "scatter scatter_add searchsorted slogdet take take_along_dim tensordot trace unfold vander vdot vstack"
    ),
}


class ItemFailed(Interruption):
    """Torch's own function fails for one item. The user's code must not catch that for all of them."""

    def __init__(self, item: int, error: Exception) -> None:
        super().__init__(str(error))
        self.item, self.error, self.line = item, error, user_line()


def split_into_items(items: Items, what: str) -> NoReturn:
    raise Disagreement(range(items.count), what)


def _differs(x: Any) -> bool:
    return isinstance(x, Number) or (is_ragged(x) and x._structure.hidden)


def on_equal_items(func: Function, args: Args, kwargs: Kwargs, items: Items) -> Any:
    """One call for all items, if no argument has a ragged dim. Gives NotImplemented if torch.vmap cannot make it."""
    varying = [x for x in leaves((args, kwargs)) if _differs(x)]
    if written_by(func, args, kwargs):
        return NotImplemented
    if any(isinstance(x, Number) or x._structure.dims for x in varying):
        return NotImplemented
    stacks = [Batch.of(x).rows for x in varying]
    results = _mapped_over(func, args, kwargs, stacks)
    shared = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor) and not _differs(x)]
    if results is NotImplemented or any(shares_memory(y, x) for y in leaves(results) for x in shared):
        return NotImplemented

    def wrapped(rows: Tensor) -> Tensor:
        batch = Batch(rows, Structure(items, batch_dim=None))
        origin = next((x for x, stack in zip(varying, stacks, strict=True) if shares_memory(rows, stack)), None)
        return batch.result() if origin is None else as_view(origin, batch)

    return mapped(wrapped, results)


def _with(args: Args, kwargs: Kwargs, values: Any) -> tuple[Args, Kwargs]:
    """The arguments, with ``values`` in place of those that differ by item."""
    values = iter(values)
    return mapped(lambda x: next(values) if _differs(x) else x, (args, kwargs))


def _mapped_over(func: Function, args: Args, kwargs: Kwargs, stacks: list[Any]) -> Any:
    def call(*values: Any) -> Any:
        own_args, own_kwargs = _with(args, kwargs, values)
        return func(*own_args, **own_kwargs)

    tensors = [x for x in stacks if isinstance(x, Tensor)]
    if func not in _SAFE_TO_MAP or not tensors or any(x.dim() == 1 for x in tensors):
        return NotImplemented
    if not tensors[0].is_meta and torch.is_autocast_enabled(tensors[0].device.type):  # vmap would give other dtypes
        return NotImplemented
    try:
        return torch.vmap(call, tuple([0 if isinstance(x, Tensor) else None for x in stacks]), randomness="different")(
            *stacks
        )
    except (
        RuntimeError,
        ValueError,
        TypeError,
        IndexError,
        AssertionError,
    ):  # if it is torch's own error, it will come again
        return NotImplemented


class Loop:
    """One call, item by item."""

    def __init__(self, func: Function, args: Args, kwargs: Kwargs, items: Items) -> None:
        self.func, self.args, self.kwargs, self.items = func, args, kwargs, items
        self.varying = [x for x in leaves((args, kwargs)) if _differs(x)]
        self.lengths = [
            length for x in self.varying for length in ([x] if isinstance(x, Number) else x._structure.lengths)
        ]
        groups = collections.defaultdict(list)
        for item in range(items.count):
            groups[tuple([length.tolist()[item] for length in self.lengths])].append(item)
        self.groups = list(groups.values())

    def run(self, announce: Callable[[], None]) -> Any:
        """``announce`` is called if this takes more than one call of the function."""
        func, name = self.func, name_of(self.func)
        if func in _NEED_OWN_TENSOR:
            split_into_items(self.items, name)
        written: list[Any] = written_by(func, self.args, self.kwargs)
        memories = [memory_id(first_origin(x)._rows) for x in written if has_memory(x._rows)]
        if len(set(memories)) < len(memories):
            split_into_items(self.items, f"{name}, which writes to views of one tensor")
        for x in written:
            rows_to_write(x)
        columns = [x.tolist() if isinstance(x, Number) else unbound(Batch.of(x)) for x in self.varying]
        for place, x in enumerate(self.varying):
            if any(x is target for target in written):
                columns[place] = [item.clone() for item in columns[place]]
        results = self._results(columns, announce, may_map=not written)
        for x, column in zip(self.varying, columns, strict=True):
            if any(x is target for target in written):
                if any(a.shape != b.shape for a, b in zip(column, unbound(Batch.of(x)), strict=True)):
                    split_into_items(self.items, f"{name}, which changes the shape of its output")
                rows_to_write(x).copy_(rows_of_gradient(self._joined(list(column)).result(), x._structure))
                note_write(x)
        forms = [repr(mapped(_kind_of, result)) for result in results]
        if len(set(forms)) > 1:
            raise Disagreement(forms, f"the result of {name}")
        parts = iter(enumerate(zip(*map(leaves, results), strict=True)))
        whole = mapped(lambda _: self._part(columns, *next(parts)), results[0])
        return torch.Size(whole) if isinstance(results[0], torch.Size) else whole

    def _one(self, columns: list[Any], item: int) -> Any:
        args, kwargs = _with(self.args, self.kwargs, [column[item] for column in columns])
        try:
            return self.func(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except CALL_ERRORS as error:
            if running.items is not self.items or backward_pass_id() != -1:
                raise
            raise ItemFailed(item, error) from None

    def _results(self, columns: list[Any], announce: Callable[[], None], may_map: bool) -> list[Any]:
        if len(self.groups) > 1:
            announce()
        results: list[Any] = [None] * self.items.count
        for first, *others in self.groups:
            results[first] = self._one(columns, first)
            is_new = all(
                isinstance(y, Tensor) and self._origin(y, columns, first) is None for y in leaves(results[first])
            )
            stacked = NotImplemented
            if may_map and is_new and len(others) > 1:
                stacks = [
                    torch.stack([c[i] for i in others]) if isinstance(c[first], Tensor) else c[first] for c in columns
                ]
                stacked = _mapped_over(self.func, self.args, self.kwargs, stacks)
            if stacked is NotImplemented and len(others) > 1:
                announce()
            each: list[Any] = (
                [] if stacked is NotImplemented else list(zip(*map(Tensor.unbind, leaves(stacked)), strict=True))
            )
            for place, item in enumerate(others):
                own = iter(each[place] if each else ())
                results[item] = mapped(lambda _, own=own: next(own), stacked) if each else self._one(columns, item)  # type: ignore[misc]
        return results

    def _origin(self, result: Tensor, columns: list[Any], item: int) -> int | None:
        """Which of the varying arguments ``result`` is a view of."""
        if (
            type(result) not in (Tensor, torch.nn.Parameter)
            or result.layout != torch.strided
            or result.is_quantized
            or result.is_nested
        ):
            split_into_items(self.items, f"{name_of(self.func)}, whose result is no plain tensor")
        for place, column in enumerate(columns):
            if isinstance(column[item], Tensor) and memory_id(result) == memory_id(column[item]):
                return place
        shared = [
            x for x in leaves((self.args, self.kwargs)) if isinstance(x, Tensor) and not is_ragged(x) and has_memory(x)
        ]
        if any(memory_id(result) == memory_id(x) for x in shared):
            split_into_items(self.items, f"{name_of(self.func)}, which gives a view of a tensor that the items share")
        return None

    def _part(self, columns: list[Any], place: int, parts: tuple[Any, ...]) -> Any:
        """One of the call's results, from that of each item."""
        first = parts[0]
        if not isinstance(first, Tensor):
            if self.items.count > 1 and not isinstance(first, _VALUES):
                split_into_items(self.items, f"{name_of(self.func)}, which gives a {type(first).__name__}")
            return first
        origins = [self._origin(part, columns, item) for item, part in enumerate(parts)]
        if len(set(origins)) > 1:
            raise Disagreement(origins, f"whether {name_of(self.func)} gives a view")
        if (origin := origins[0]) is None:
            return self._joined(list(parts)).result()
        x = self.varying[origin]
        if all(part is item for part, item in zip(parts, columns[origin], strict=True)):
            return x

        def take(batch: Batch) -> Batch:
            again = [unbound(batch) if i == origin else column for i, column in enumerate(columns)]
            return self._joined([list(leaves(self._one(again, item)))[place] for item in range(self.items.count)])

        copy = self._joined(list(parts))
        copy = copy.with_rows(wrap_new(copy.rows, copy.structure)._rows)
        return as_view(x, copy, Source(x, take, copy.rows))

    def _joined(self, parts: list[Tensor]) -> Batch:
        """A dim is ragged if the items differ on it, or if they have the sizes of an argument that is ragged there."""
        sizes = list(map(list, zip(*[part.shape for part in parts], strict=True)))
        like = [x._structure for x in self.varying if is_ragged(x) and x.dim() == len(sizes)]
        dims = [
            d
            for d, each in enumerate(sizes)
            if len(set(each)) > 1
            or any(d in structure.dims and structure.length(d).tolist() == each for structure in like)
        ]
        if not dims:
            return Batch(torch.stack(parts), Structure(self.items, batch_dim=None))
        rows = read_items(parts, None, None, tuple([d + 1 for d in dims])).rows
        known = [length for length in self.lengths if type(length) is Length and length.is_size]
        lengths = [next((x for x in known if x.tolist() == sizes[d]), None) for d in dims]
        lengths = [
            Length.of_sizes(self.items, torch.tensor(sizes[d], device="cpu")) if x is None else x
            for d, x in zip(dims, lengths, strict=True)
        ]
        return Batch(rows, Structure(self.items, cast(tuple[Length, ...], tuple(lengths)), tuple(dims), None))


_VALUES = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout)


def _kind_of(result: Any) -> Any:
    """What the items must agree on, for their results to be joined."""
    if isinstance(result, Tensor):
        return result.dim(), result.dtype, result.device
    return result if isinstance(result, _VALUES) else type(result)
