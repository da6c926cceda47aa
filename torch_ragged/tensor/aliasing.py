"""Views. Where dense code gives a view and our rows must be copied, the copy is kept equal to what it stands for."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._extension import _C
from .._private import (
    backward_pass_id,
    has_memory,
    in_custom_forward,
    is_compiling,
    keeping_version,
    memory_id,
    shares_memory,
    tensors_of_custom_forward,
    version_of,
)
from .batch import Batch, unwrap, wrap
from .checks import require_all
from .errors import Interruption, running
from .number import Items
from .parts import new_wrapper
from .structure import Folded, Structure
from .type import DenseView, RaggedTensor, Wrapper

Take = Callable[[Batch], Batch]
_WRITING = object()
_MOST_SOURCES = 16  # that a write refreshes at once. Any other waits until it is read.


class Source:
    """Says that ``copy`` is ``take(origin)``. A read of it or of its views refreshes it, and a write goes back."""

    def __init__(self, origin: RaggedTensor, take: Take, copy: Tensor) -> None:
        self.origin, self.take, self.copy = origin, take, copy
        self.tracks = torch.is_grad_enabled()
        self.made_in = backward_pass_id()
        self.seen = self._version(origin._rows)
        items = origin._structure.items
        items.sources = [*[each for each in items.sources[-_MOST_SOURCES:] if each() is not None], weakref.ref(self)]

    def _version(self, rows: Tensor) -> Any:
        """An inference tensor has none. per_item sees and counts all writes; elsewhere, any moment may bring one."""
        items = self.origin._structure.items
        if (version := version_of(rows)) is not None:
            return version, items.writes_to_data
        return items.writes if items.hidden else object()

    def is_fresh(self) -> bool:
        source = self.origin._source
        return self.seen == self._version(self.origin._rows) and (source is None or source.is_fresh())

    def refresh(self) -> None:
        origin = Batch.of(self.origin)
        if self.seen is _WRITING or (version := self._version(origin.rows)) == self.seen:
            return
        too_late = backward_pass_id() != self.made_in or (
            in_custom_forward() and self.tracks and origin.rows.requires_grad
        )
        if too_late and not origin.rows.is_inference():
            raise RuntimeError(
                "A slice of a ragged dim went to a custom Function or a checkpoint, but the tensor that it was cut "
                "from has been modified by an inplace operation. Slice it after the change, or clone the slice."
            )
        tracks = self.tracks and not (self.copy.is_leaf and self.copy.requires_grad)
        with torch.inference_mode(self.copy.is_inference()), torch.set_grad_enabled(tracks):
            self.copy.copy_(self.take(origin).rows)
        self.seen = version

    def write_back(self) -> None:
        origin, self.seen = Batch.of(self.origin), _WRITING
        try:
            put(origin.rows, places_of(origin, self.take).rows, self.copy, unique=True)
            note_write(self.origin)
        finally:
            self.seen = None  # if it has failed, the next read undoes the change to the copy
        self.seen = self._version(origin.rows)

    def pass_through_origin(self, written: Wrapper) -> None:
        """After a write, the gradient of a view goes by way of its base, where a hook would see it."""
        with keeping_version(self.copy):
            self.copy.copy_(self.take(Batch.of(self.origin)).rows)
        if (rows := written._rows) is not self.copy:
            written._rows = self.copy.as_strided(rows.shape, rows.stride(), rows.storage_offset())
        _C.follow_rows(written)

    def leads_to_graph_input(self) -> bool:
        source = self.origin._source
        return self.origin._is_graph_input or (source is not None and source.leads_to_graph_input())


class OfData:
    """The source of ``origin.data``, whose writes leave the version of ``origin`` as it is."""

    def __init__(self, origin: Wrapper, items: Items) -> None:
        self.origin, self.items = origin, items

    def is_fresh(self) -> bool:
        return self.origin._source is None or self.origin._source.is_fresh()

    def refresh(self) -> None:
        unwrap(self.origin)

    def write_back(self) -> None:
        self.items.writes_to_data += 1
        note_write(self.origin)

    def leads_to_graph_input(self) -> bool:
        return self.origin._source is not None and self.origin._source.leads_to_graph_input()


def first_origin(x: Any) -> Any:
    """The tensor in whose memory a write to ``x`` ends."""
    while type(x._source) in (Source, OfData):
        x = x._source.origin
    return x


class ReadOnly:
    """In place of a Source, where a write could not reach all the tensors that should show it."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def is_fresh(self) -> bool:
        return True

    def refresh(self) -> None:
        pass

    def write_back(self) -> None:
        raise RuntimeError(f"This tensor cannot be changed in place, since {self.reason}. Clone it first.")

    def leads_to_graph_input(self) -> bool:
        return True


class WriteToShared(Interruption):
    """Inside per_item, each item writes something of its own to ``tensor``, which they share."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__("a write to a tensor that the items share")
        self.tensor = tensor


class Shared(ReadOnly):
    """The source of a view of a dense tensor that all items share."""

    def __init__(self, tensor: Tensor, hidden: bool) -> None:
        super().__init__("it is a view of a dense tensor that all items share")
        self.tensor, self.hidden = tensor, hidden

    def write_back(self) -> None:
        if self.hidden and not is_compiling():
            raise WriteToShared(self.tensor)
        super().write_back()


def shared_by_items(tensor: Tensor, items: Items) -> RaggedTensor:
    """``tensor`` for each of the items."""
    result = wrap(tensor.expand(items.count, *tensor.shape), Structure(items, batch_dim=None))
    result._source = Shared(tensor, items.hidden)
    return result


def places_of(batch: Batch, take: Take) -> Batch:
    """For each element of ``take(batch)``, its number among the elements of the rows."""
    rows = batch.rows
    return take(batch.with_rows(torch.arange(rows.numel(), device=rows.device).view(rows.shape)))


def put(rows: Tensor, places: Tensor, values: Tensor, accumulate: bool = False, unique: bool = False) -> None:
    if unique and not is_compiling():
        hits = torch.zeros(rows.numel(), dtype=torch.bool, device=rows.device).index_fill_(0, places.flatten(), True)
        fault = "more than one element of the written-to tensor refers to a single memory location"
        require_all((hits.sum() == places.numel())[None], fault, lambda _: "clone it first")
    values = values.expand(places.shape).clone(memory_format=torch.contiguous_format)  # it may be a view of `rows`
    if is_compiling():  # the derivative of put_ asks whether the rows are empty, which may depend on the data
        flat = rows.clone(memory_format=torch.contiguous_format).view(-1)
        scatter = flat.scatter_add if accumulate else flat.scatter
        rows.copy_(scatter(0, places.flatten(), values.view(-1)).view(rows.shape))
    else:
        rows.put_(places, values, accumulate)


def rows_to_write(x: Wrapper) -> Tensor:
    """``note_write`` must follow the change."""
    if (source := x._source) is not None:
        if (last := first_origin(x)._source) is not None:
            last.write_back()  # raises
        if type(source) is Source and source.tracks and source.origin._rows.requires_grad and in_custom_forward():
            raise RuntimeError(
                "A custom Function cannot change a slice of a ragged dim in place. Clone the slice first."
            )
    if in_custom_forward() and not is_compiling():
        _require_first_argument(x)
    rows = unwrap(x)
    rows.grad_fn  # noqa: B018  (a view whose base has since gained a history would pass for a leaf)
    return rows


def _require_first_argument(x: Wrapper) -> None:
    """When a Function changes a view, such as a wrapper, autograd takes it for the first of the tensors."""
    tensors = tensors_of_custom_forward()
    is_later = any(x is other for other in tensors[1:]) and x is not tensors[0]
    if is_later and (x.is_floating_point() or x.is_complex()) and any(other.requires_grad for other in tensors):
        raise RuntimeError(
            "A custom Function can change a RaggedTensor in place only if it is the first tensor among the arguments. "
            "Reorder them, or pass x.values()."
        )


def note_write(x: Wrapper) -> Any:
    if x._structure.hidden:
        x._structure.items.writes += 1
    if is_compiling() and has_memory(x._rows) and memory_id(x._rows) in running.graph_inputs:
        running.writes_to_inputs += 1
    if x._source is not None:
        with torch.set_grad_enabled(torch.is_grad_enabled() and x._rows.requires_grad):
            x._source.write_back()
            if (
                type(x._source) is Source
                and torch.is_grad_enabled()
                and not is_compiling()
                and x.dtype == x._source.copy.dtype
            ):
                x._source.pass_through_origin(x)
    elif type(x) is not DenseView and x._structure.items.sources and (x._rows.requires_grad or is_compiling()):
        # A custom Function takes a copy's history before it reads it, and a graph may return one unread.
        for source in filter(None, [each() for each in x._structure.items.sources]):
            if not in_custom_forward() and source.made_in == backward_pass_id():
                source.refresh()
    return x


def dense_view(rows: Tensor, source: Any, folded: Folded | None = None) -> Tensor:
    """``rows`` itself, unless there is something to remember."""
    if source is None and folded is None:
        return rows
    result = new_wrapper(DenseView, rows, folded or Folded())
    result._source = source
    return result


def view_of_rows(x: RaggedTensor, view: Tensor) -> Tensor:
    """A dense view of the rows of ``x``, such as an item."""
    # The compiler refuses a plain output that shares its memory with another, if a wrapper is among them.
    is_traced = is_compiling() and not torch.compiler.is_exporting()
    return dense_view(view, x._source, Folded() if is_traced else None)


def as_view(x: Wrapper, result: Batch, source: Any = None) -> Any:
    """Wraps rows that are a view of those of ``x``, or of the copy in ``source``."""
    source = source or x._source
    view = wrap(result.rows, result.structure)
    if not isinstance(view, RaggedTensor):
        return dense_view(view, source)
    if source is not None:
        view._source = source
    if x._levels is not None and len(x._levels) == result.dim():  # a rule that moves or cuts dims then sets its own
        view._levels = x._levels
    return view


def view_of(x: RaggedTensor, take: Take) -> Any:
    """``take(x)``, for a function that gives a view in dense code. ``take`` may copy."""
    batch = Batch.of(x)
    result = take(batch)
    if result.rows is batch.rows:  # hooks on the one must not see the other
        return as_view(x, result.with_rows(batch.rows.view_as(batch.rows)))
    if shares_memory(result.rows, batch.rows):
        return as_view(x, result)
    copy = _C.own_history(result.rows)
    return as_view(x, result.with_rows(copy), Source(x, take, copy))
