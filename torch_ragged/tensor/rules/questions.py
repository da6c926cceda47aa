"""Questions about a tensor, which give Python values."""

from typing import Any

import torch
from torch import Tensor

from ..._private import DataDependentOutputException, is_compiling
from ..batch import Batch, is_ragged, unwrap
from ..blocks import reordered
from ..checks import wrapped_dim
from ..errors import Disagreement, running, unsupported
from ..length import product
from ..operands import Frame
from ..registry import RULES, Function, getters, rule
from ..type import RaggedTensor
from .pointwise import pointwise
from .reductions import reduce_tensor


@rule("size", *getters("shape"), takes_lengths=True)
def size(func: Function, input: RaggedTensor, dim: int | None = None) -> Any:
    shape = input._structure.shape(input._rows)
    if dim is not None and not shape:
        raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
    return shape if dim is None else shape[wrapped_dim(dim, len(shape))]


@rule("__len__")
def length(func: Function, input: RaggedTensor) -> int:
    if input.dim() == 0:
        raise TypeError("len() of a 0-d tensor")
    structure = input._structure
    if 0 in structure.dims and structure.items.are_stale:
        return 0  # so that a module sees that its cached table is too short
    return structure.items.count if structure.batch_dim == 0 else int(size(func, input, 0))


@rule("numel nelement")
def numel(func: Function, input: RaggedTensor) -> Any:
    """Of real elements."""
    return product(input._structure.sizes(input._rows)) if input._structure.hidden else input._rows.numel()


@rule("", *getters("layout"))
def layout(func: Function, input: RaggedTensor) -> torch.layout:
    return torch.strided if input._structure.hidden else torch.jagged


@rule("dim ndimension is_floating_point is_complex is_signed element_size get_device is_inference")
def ask_wrapper(func: Function, input: RaggedTensor) -> Any:
    return func(input)


@rule("is_pinned is_shared is_conj is_neg")
def ask_rows(func: Function, input: RaggedTensor, *args: Any) -> bool:
    return func(input._rows, *args)


@rule("data_ptr storage_offset", *getters("nbytes"))
def ask_about_memory(func: Function, input: RaggedTensor) -> int:
    if input._structure.items is running.items:
        raise unsupported(func)
    return func(input._rows)


@rule("item is_nonzero __bool__ __int__ __float__ __index__ __complex__")
def only_value(func: Function, input: RaggedTensor) -> Any:
    rows, structure = unwrap(input), input._structure
    if not structure.hidden:
        return func(rows)
    if structure.dims or structure.items.count == 0:
        raise unsupported(func)
    if is_compiling():
        raise DataDependentOutputException(torch.ops.aten._local_scalar_dense.default)  # a graph break
    first = func(rows[0].detach())  # raises as torch does
    values = rows.flatten().tolist()
    if isinstance(first, bool):
        values = list(map(bool, values))
    elif isinstance(first, int):
        values = list(map(int, values))
    if len(set(map(repr, values))) > 1:
        raise Disagreement(list(map(repr, values)), f"{func.__name__} of a tensor")
    return first


@rule("__contains__")
def contains(func: Function, input: RaggedTensor, element: Any) -> bool:
    found = reduce_tensor("any", pointwise(torch.eq, input, element), None, False, {})
    return only_value(Tensor.__bool__, found) if is_ragged(found) else bool(found)


@rule("equal allclose")
def compare(func: Function, input: Any, other: Any, *args: Any, **kwargs: Any) -> bool:
    if not is_ragged(input) or not is_ragged(other) or input._structure.hidden:
        raise unsupported(func, "with a dense tensor")
    if func not in (torch.equal, Tensor.equal):
        return func(unwrap(input), Frame.of(input).rows_of(other), *args, **kwargs)
    a, b = input._structure, other._structure
    if (a.batch_dim, sorted(a.dims)) != (b.batch_dim, sorted(b.dims)):
        return False
    same_sizes = all(a.length(d).is_same(b.length(d)) for d in a.dims)
    return same_sizes and torch.equal(unwrap(input), reordered(Batch.of(other), a.dims).rows)


def refuse(func: Function, *args: Any, **kwargs: Any) -> None:
    raise unsupported(func)


# They would read the wrapper's memory, and it has none.
_NEED_MEMORY = Tensor.__array__, Tensor.__dlpack__, Tensor.numpy, Tensor.apply_, Tensor.map_, Tensor.map2_
RULES.update(dict.fromkeys(_NEED_MEMORY, refuse))
