"""Makes a wrapper, and the plain tensors that stand for it at the edge of a compiled graph."""

from typing import Any

import torch
from torch import Tensor

from .._extension import _C
from .._private import DYNAMIC_DIMS, backward_pass_id, is_fake
from .checks import known
from .length import Length
from .structure import Folded

# Added to a shortest size, since the compiler makes a graph of its own for a size of 0 or 1.
SHIFT = 3


def new_wrapper(kind: type, rows: Tensor, structure: Any, follows: bool = True) -> Any:
    x = _C.wrap(kind, rows, structure, follows)
    if type(rows) is not Tensor and is_fake(rows):  # now, since the compiler asks for them when it has stopped tracing
        attach_parts(x)
    return x


def with_strides(x: Any, strides: Any) -> Any:
    """A fake dense wrapper is contiguous, but that of a graph's input must be laid out as the real one is."""
    rows = x._rows
    if not is_fake(rows) or all(known(own == given) for own, given in zip(x.stride(), strides, strict=True)):
        return x
    result = Tensor._make_wrapper_subclass(
        type(x), rows.shape, strides, rows.storage_offset(), dtype=rows.dtype, device=rows.device
    )
    vars(result).update(vars(x))
    return result


def _dynamic(tensor: Tensor, dims: Any) -> Tensor:
    """So that the second batch needs no second compile."""
    setattr(tensor, DYNAMIC_DIMS, set(dims))
    return tensor


def attach_parts(x: Any, is_gradient: bool = False) -> None:
    """``_data`` is the rows. For each level, ``_sizes`` is the offsets or a table of sizes.

    ``_extents`` is empty, and has the padded sizes and then the shortest ones as its shape: the compiler finds a size
    that depends on data only in the shape of an inner tensor.
    """
    structure, device = x._structure, x._rows.device
    is_dense = type(structure) is Folded
    x._data = _dynamic(x._rows.detach(), [0])
    _dynamic(x, [0] if is_dense else structure.special_dims)
    if is_dense and structure.count is None:
        return
    is_gradient = is_gradient or backward_pass_id() != -1  # it must have the shapes that the compiler has guessed
    for level, own in enumerate([structure] if is_dense else structure.all):
        parts = _sizes_and_extents(own, device, True) if is_gradient else own.parts.get(device)
        if parts is None:
            parts = own.parts[device] = _sizes_and_extents(own, device, False)
        vars(x).update(zip(part_names(level), parts, strict=True))


def part_names(level: int) -> tuple[str, str]:
    """Levels are counted from the innermost."""
    return f"_sizes{level}", f"_extents{level}"


def _sizes_and_extents(structure: Any, device: torch.device, is_gradient: bool) -> tuple[Tensor, Tensor]:
    lengths: Any = (structure.count,) if type(structure) is Folded else structure.lengths
    sizes = lengths[0].offsets(device) if len(lengths) == 1 else structure.table(device)
    for length in lengths:
        # The backward pass asks this. If the answer fixed a symbol only then, the graph's outputs would be miscounted.
        known(length.padded == 1)
    shortest = [SHIFT + (-1 if is_gradient else _shortest(length)) for length in lengths]
    extents = sizes.new_empty(*[length.padded for length in lengths], *shortest, 0)
    return _dynamic(sizes, [0]), _dynamic(extents, range(2 * len(lengths)))


def _shortest(length: Length) -> int:
    """It is -1 if it is not at hand."""
    if not length.is_on_host or length.items.count == 0:
        return -1
    return length.cached("shortest", lambda: int(length.each.min()))
