"""A batch as its values, its items or its padded form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops._common import Number, Side
from ..aliasing import view_of_rows
from ..batch import Batch, wrap
from ..checks import expected, known
from ..constructors import as_nested_tensor, with_level_below
from ..errors import unsupported
from ..items import unbound
from ..length import Length
from ..registry import Function, rule
from ..structure import Structure
from ..type import RaggedTensor


def _visible(func: Function, input: RaggedTensor) -> Structure:
    if input._structure.hidden:
        raise unsupported(func, "inside per_item, where a tensor is one dense item,")
    return input._structure


@rule("values")
def values(func: Function, input: RaggedTensor) -> Tensor:
    _visible(func, input)
    values = Batch.of(input).values()
    return view_of_rows(input, values.view_as(values))  # hooks on the one must not see the other


@rule("", RaggedTensor.with_values)
def with_values(func: Function, input: RaggedTensor, values: Tensor) -> RaggedTensor:
    structure = _visible(func, input)
    if isinstance(values, RaggedTensor) or values.is_nested:
        return with_level_below("with_values", structure, as_nested_tensor(values))
    place, total = structure.values_dim, input._rows.shape[0]
    rank = input._rows.dim() if place < 0 else max(values.dim(), place + 1)
    if values.dim() != rank or not expected(values.shape[place] == total):
        raise ValueError(
            f"with_values: expected a dense tensor of size {total} on dim {place % rank}, "
            f"but got shape {tuple(values.shape)}."
        )
    return wrap(Batch.of_values(values.view_as(values), structure).rows, structure)


@rule("", RaggedTensor.offsets)
def offsets(func: Function, input: RaggedTensor) -> Tensor:
    return _visible(func, input).offsets(input.device)


@rule("", RaggedTensor.lengths)
def lengths(func: Function, input: RaggedTensor) -> Tensor:
    structure = _visible(func, input)
    if len(structure.dims) == 1:
        return structure.offsets(input.device).diff()
    return structure.table(input.device, sorted(structure.dims))


@rule("", RaggedTensor.positions)
def positions(func: Function, input: RaggedTensor) -> RaggedTensor:
    structure = _visible(func, input)
    if len(structure.dims) > 1:
        raise unsupported(func, "with several ragged dims")
    rows = ops.positions(structure.offsets(input.device), structure.total)
    return wrap(rows, Structure(structure.items, structure.lengths, (1,)))


@rule("", RaggedTensor.padding_mask)
def padding_mask(func: Function, input: RaggedTensor, side: Side = "right") -> Tensor:
    structure = _visible(func, input)
    lengths = tuple([structure.length(d) for d in sorted(structure.dims)])
    real = input._rows.new_zeros(1, dtype=torch.bool).expand(structure.total)
    return padded(Batch(real, Structure(structure.items, lengths, tuple(range(1, len(lengths) + 1)))), True, side=side)


def padded(batch: Batch, padding: Number, sizes: Any = None, side: Side = "right", truncate: bool = False) -> Tensor:
    """Padded on the ragged dims, to ``sizes`` or else to the padded sizes. A hidden batch becomes dim 0."""
    batch = batch.with_batch(0) if batch.structure.batch_dim is None else batch
    structure = batch.structure
    sizes, dims = sizes or structure.form, structure.dims
    if len(dims) == 1:
        result = ops.to_padded(batch.rows, batch.offsets(), padding, sizes[dims[0]], side=side, truncate=truncate)
        return (
            result if structure.special_dims == [0, 1] == [structure.batch_dim, *dims] else _in_place(result, structure)
        )
    if side != "right" or truncate:
        raise unsupported("to_padded_tensor", "with several ragged dims and side or truncate")
    # With the dense dims that come first in the result ahead of the rows, it often needs no second copy.
    ahead = len([d for d in range(min(dims)) if batch.is_dense(d)])
    values, table = batch.rows.movedim(0, ahead), structure.table(batch.rows.device)
    result = ops.pad_blocks(values, table, ahead, [sizes[d] for d in dims], padding)
    return _in_place(
        result.movedim(list(range(1 + ahead, 1 + ahead + len(dims))), list(range(1, 1 + len(dims)))), structure
    )


def _in_place(dense: Tensor, structure: Structure) -> Tensor:
    """From the order (batch, ragged dims, dense dims) to that of the shape."""
    special: Any = [structure.batch_dim, *structure.dims]
    return dense.movedim(list(range(len(special))), special).contiguous()


@rule("to_padded_tensor", RaggedTensor.to_padded_tensor, torch.nested.to_padded_tensor, takes_lengths=True)
def to_padded_tensor(
    func: Any,
    input: RaggedTensor,
    padding: Number,
    output_size: Sequence[int] | None = None,
    *,
    side: Side = "right",
    truncate: bool = False,
) -> Tensor:
    structure, shape = _visible(func, input), input.shape
    if output_size is None:
        return padded(Batch.of(input), padding, None, side, truncate)
    sizes = [size.padded if type(size) is Length else size for size in output_size]
    if len(sizes) != len(shape) or not all(
        structure.dims == (d,) or expected(sizes[d] >= (0 if truncate else shape[d])) for d in range(len(shape))
    ):
        raise RuntimeError(f"to_padded_tensor: output_size {tuple(sizes)} does not hold the shape {tuple(shape)}.")
    result = padded(Batch.of(input), padding, sizes, side, truncate)
    extra = [amount for d in reversed(range(len(shape))) for amount in (0, sizes[d] - result.shape[d])]
    return result if all(known(amount == 0) for amount in extra) else ops.constant_pad_nd(result, extra, padding)


@rule("", RaggedTensor.to_torch_nested)
def to_torch_nested(func: Function, input: RaggedTensor) -> Tensor:
    structure, batch = _visible(func, input), Batch.of(input)
    if structure.batch_dim != 0:
        raise unsupported(func, "unless the batch is dim 0")
    if len(structure.dims) > 1:
        return torch.nested.as_nested_tensor(list(unbound(batch)))
    (dim,) = structure.dims
    return torch.nested.nested_tensor_from_jagged(
        batch.values(), batch.offsets(), jagged_dim=dim, max_seqlen=structure.count.padded
    )


@rule("tolist")
def tolist(func: Function, input: RaggedTensor) -> list[Any]:
    if input._structure.batch_dim != 0:
        raise unsupported(func, "unless the batch is dim 0")
    batch = Batch.of(input)
    return list(map(Tensor.tolist, unbound(batch.with_rows(batch.rows.detach().cpu()))))
