"""A wrapper as plain tensors, for the inputs and outputs of a compiled graph."""

import functools
import sys
import weakref
from typing import Any, NamedTuple

from torch import Tensor

from .._extension import _C
from .._private import backward_pass_id, has_memory, in_custom_forward, is_fake, memory_id
from .aliasing import OfData, ReadOnly
from .batch import Batch, unwrap
from .blocks import reordered
from .checks import known
from .crossing import FakeSlice, SliceOutput, note_fake_input, note_input, note_output
from .errors import running
from .length import Length
from .levels import Levels, covered
from .nested.table import call
from .number import Items
from .parts import SHIFT, attach_parts, part_names, with_strides
from .registry import step
from .structure import Folded, Structure
from .type import DenseView, NestedRaggedTensor, RaggedTensor, Wrapper

_SHARED = ReadOnly("it shares its memory with another input or output of a compiled function")
# The wrappers that were last rebuilt on each storage.
_rebuilt: Any = weakref.WeakValueDictionary()


class Layout(NamedTuple):
    dims: tuple[int, ...] | None  # None for a DenseView
    batch_dim: int | None
    outer_dims: tuple[int, ...]  # with nested levels, the dim of each outer one in its own batch, from the inside
    cut_from: str | None  # for a slice of a ragged dim: "outside" the graph or "inside" it


@step("flatten")
def flatten(x: Any) -> tuple[list[str], Layout]:
    structure, source = x._structure, x._source
    if "torch._dynamo" in sys.modules:
        from . import dynamo_patch

        if not is_fake(x._rows):
            dynamo_patch.check_applied()
    if type(x) is DenseView and not is_fake(x._rows) and not in_custom_forward():
        _C.unwrap(x)  # another graph's output expects a wrapper as its gradient, but this graph may give a plain one
    if source is not None and not is_fake(x._rows):
        source.refresh()
    elif source is not None and not source.is_fresh():
        raise RuntimeError(
            "A compiled function returns a slice of a ragged dim, after changing the tensor that it was cut from "
            "through a dense view. Slice it after the change."
        )
    if "_data" not in vars(x):
        attach_parts(x)
        if not is_fake(x._rows) and has_memory(x._rows):
            _rebuilt.setdefault(memory_id(x._rows), x)
    if not is_fake(x._rows) and backward_pass_id() == -1:
        note_input(x)
    if type(structure) is Folded:
        return ["_data", *filter(vars(x).__contains__, part_names(0))], Layout(None, 0, (), _cut_from(x))
    innermost, *outer = structure.all
    names = [name for level in range(len(outer) + 1) for name in part_names(level)]
    outer_dims = tuple([own.dims[0] for own in outer])
    return ["_data", *names], Layout(innermost.dims, structure.batch_dim, outer_dims, _cut_from(x))


def _cut_from(x: Wrapper) -> str | None:
    source = x._source
    if source in (None, _SHARED) or type(source) is OfData or (type(source) is SliceOutput and source.is_a_copy()):
        return None
    return "inside" if is_fake(x._rows) and not source.leads_to_graph_input() else "outside"


@step("unflatten")
def unflatten(inner: dict[str, Tensor], layout: Layout, shape: Any, strides: Any) -> Tensor:
    rows, (dims, _, outer_dims, cut_from) = inner["_data"], layout
    if is_fake(rows):
        from . import dynamo_patch

        dynamo_patch.note_fake_made()
    elif dims is None and len(inner) == 1 and backward_pass_id() != -1 and not in_custom_forward():
        return rows  # a gradient, with nothing to remember
    if dims is None:
        count = None if len(inner) == 1 else _lengths(inner, 0, False, None, rows.shape[0])[1][0]
        x = _C.wrap(DenseView, rows, Folded(count, from_graph=True), False)
        x = with_strides(x, strides)
    else:
        x = _C.wrap(NestedRaggedTensor if outer_dims else RaggedTensor, rows, _structure(inner, layout, shape), False)
    x._is_graph_input = True
    if is_fake(rows):  # a real tensor makes its own, with its shortest sizes
        vars(x).update(inner)
        for level, own in enumerate([x._structure] * (len(inner) > 1) if dims is None else x._structure.all):
            own.parts[rows.device] = tuple(map(inner.get, part_names(level)))
    if is_fake(rows):
        note_fake_input(x)
        x._source = None if cut_from is None else FakeSlice(cut_from == "outside")
    elif backward_pass_id() == -1:
        note_output(x)
        x._source = None if cut_from is None else SliceOutput(x, of_input=cut_from == "outside")
    if (in_custom_forward() or is_fake(rows)) and has_memory(rows):  # the output of a graph that trains, or an input
        _guard_shared_memory(x, rows)
    return x


@step("expected tangent")
def expected_tangent(gradient: Any, layout: Layout | None, kind: type | None) -> Any:
    """A gradient in the form that the graph was traced with, or None."""
    if layout is None:  # the compiler expects a plain one for an input that the graph changes
        return None if kind is not Tensor or gradient._structure.hidden else _dense(gradient)
    if layout.dims is None or not isinstance(gradient, RaggedTensor):
        return None
    innermost, *outer = gradient._structure.all
    if sorted(layout.dims) != sorted(innermost.dims) or len(outer) != len(layout.outer_dims):
        return None
    return functools.reduce(covered, outer, reordered(Batch(unwrap(gradient), innermost), layout.dims).result())


def _dense(x: Any) -> Tensor:
    return x._rows if type(x) is DenseView else call(RaggedTensor.to_padded_tensor, x, 0)


def _guard_shared_memory(x: Wrapper, rows: Tensor) -> None:
    """The compiler gives each input and output a history of its own, so a write to one would not reach the other's."""
    other = _rebuilt.get(memory_id(rows))
    if (
        other is not None
        and other._rows is not rows
        and vars(other).get("_data") is not rows
        and memory_id(other._rows) == memory_id(rows)
    ):
        x._source = _SHARED
        if other._is_graph_input:
            other._source = _SHARED
    _rebuilt[memory_id(rows)] = x


def _structure(inner: dict[str, Tensor], layout: Layout, shape: Any) -> Any:
    structure: Any = None
    total = inner["_data"].shape[0]
    for level, dims in enumerate([layout.dims or (), *[(d,) for d in layout.outer_dims]]):
        batch_dim = layout.batch_dim if level == len(layout.outer_dims) else 0
        first = sum(layout.outer_dims[level:])  # the dim of the shape at which this level starts
        items, lengths = _lengths(inner, level, batch_dim is None, [shape[first + d] for d in dims], total)
        own = Structure(items, lengths, dims, batch_dim)
        if len(dims) > 1:
            own.count.note_total(total)
        structure, total = own if structure is None else Levels(own, structure), items.count
    return structure


def _lengths(
    inner: dict[str, Tensor], level: int, hidden: bool, padded: Any, total: int
) -> tuple[Items, tuple[Length, ...]]:
    sizes, extents = (inner[name] for name in part_names(level))
    padded = extents.shape[:1] if padded is None else padded
    items = Items(sizes.shape[0] - int(sizes.dim() == 1), sizes.device, hidden)
    if hidden and running.items is not None and not is_fake(sizes):  # a compiled function inside per_item returns it
        items = running.items
    if sizes.dim() == 1:
        lengths = [Length.of_offsets(items, sizes, padded[0], total)]
    else:
        lengths = [Length.of_sizes(items, sizes[:, d], size) for d, size in enumerate(padded)]
    for length, shifted in zip(lengths, extents.shape[len(lengths) : -1], strict=True):
        if known(shifted >= SHIFT):
            length.samples = (*length.samples, shifted - SHIFT)[: 2 * len(length.samples)]
    return items, tuple(lengths)
