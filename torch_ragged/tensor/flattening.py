"""A wrapper as plain tensors, for the inputs and outputs of a compiled graph."""

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from .._extension import _C
from .._private import DYNAMIC_DIMS, is_compiling
from .aliasing import ReadOnly
from .length import Length
from .number import Items, running
from .registry import step
from .structure import Folded, Structure
from .type import DenseView, RaggedTensor, Wrapper

_A_COPY = ReadOnly("it is a slice of a ragged dim that has passed into or out of a compiled function")
_SHARED = ReadOnly("it shares its memory with another input or output of a compiled function")
# The wrappers that were last rebuilt on each storage.
_rebuilt: Any = weakref.WeakValueDictionary()


class Layout(NamedTuple):
    dims: tuple[int, ...] | None  # None for a DenseView
    batch_dim: int | None
    is_copy: bool


def _dynamic(tensor: Tensor, dims: Any) -> Tensor:
    """So that the second batch needs no second compile."""
    setattr(tensor, DYNAMIC_DIMS, set(dims))
    return tensor


@step("flatten")
def flatten(x: Any) -> tuple[list[str], Layout]:
    """``_data`` is the rows, and ``_sizes`` the offsets or a table. ``_extents`` is empty, and has the padded sizes
    as its shape, since the compiler finds a size that depends on data only in the shape of an inner tensor."""
    structure, source = x._structure, x._source
    is_dense = type(structure) is Folded
    if source is not None:
        source.refresh()
    # A slice of a tensor that does not leave the graph is as good as a copy.
    is_copy = (
        source is not None and source is not _SHARED and (type(x._rows) is Tensor or source.leads_to_graph_input())
    )
    layout = Layout(None, 0, is_copy) if is_dense else Layout(structure.dims, structure.batch_dim, is_copy)
    names = ["_data"] if is_dense and structure.count is None else ["_data", "_sizes", "_extents"]
    if "_data" not in vars(x):
        x._data = _dynamic(x._rows.detach(), [0])
        if len(names) > 1:
            lengths, device = (structure.count,) if is_dense else structure.lengths, x._rows.device
            sizes = lengths[0].offsets(device) if len(lengths) == 1 else structure.table(device)
            x._sizes = _dynamic(sizes, [0])
            x._extents = _dynamic(sizes.new_empty(*[length.padded for length in lengths], 0), range(len(lengths)))
        _dynamic(x, [0] if is_dense else structure.special_dims)
    return names, layout


@step("unflatten")
def unflatten(inner: dict[str, Tensor], layout: Layout, shape: Any) -> Wrapper:
    rows, (dims, batch_dim, is_copy) = inner["_data"], layout
    if dims is None:
        count = _lengths(inner, False, inner["_extents"].shape[:-1])[1][0] if "_sizes" in inner else None
        x = _C.wrap(DenseView, rows, Folded(count), False)
    else:
        items, lengths = _lengths(inner, batch_dim is None, [shape[d] for d in dims])
        structure = Structure(items, lengths, dims, batch_dim)
        if len(dims) > 1:
            structure.count.note_total(rows.shape[0])
        x = _C.wrap(RaggedTensor, rows, structure, False)
    vars(x).update(inner)
    if is_copy:
        x._source = _A_COPY
    return x


def _lengths(inner: dict[str, Tensor], hidden: bool, padded: Any) -> tuple[Items, tuple[Length, ...]]:
    sizes = inner["_sizes"]
    items = Items(sizes.shape[0] - (sizes.dim() == 1), sizes.device, hidden)
    if hidden and running.items is not None and not is_compiling():  # a compiled function inside per_item returns it
        items = running.items
    if sizes.dim() == 1:
        return items, (Length.of_offsets(items, sizes, padded[0], inner["_data"].shape[0]),)
    return items, tuple([Length.of_sizes(items, sizes[:, d], size) for d, size in enumerate(padded)])
