"""Broadcasting: the structure of a result, and each operand as a tensor that broadcasts against its rows."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._private import has_hooks, is_compiling, view_base
from .batch import Batch
from .blocks import repeated_rows
from .checks import expected, known, larger
from .errors import unsupported
from .length import Length
from .number import Number
from .sizes import LowerLength
from .structure import Structure
from .type import RaggedTensor


class Frame:
    """The structure and the rank that some operands broadcast to."""

    __slots__ = ("rank", "structure")

    def __init__(self, structure: Structure, rank: int) -> None:
        self.structure = structure
        self.rank = rank

    @staticmethod
    def of(x: Any) -> "Frame":
        """Of a RaggedTensor or a Batch that the other operands must fit."""
        return Frame(x.structure if type(x) is Batch else x._structure, x.dim())

    @staticmethod
    def common(operands: Iterable[Any]) -> "Frame":
        operands = list(operands)
        ragged = [Frame.of(x) for x in operands if type(x) in (RaggedTensor, Batch)]
        rank = max([x.dim() for x in operands if isinstance(x, Tensor | Batch)], default=0)
        if not ragged:
            number = next(x for x in operands if isinstance(x, Number))
            return Frame(Structure(number.items, batch_dim=None), rank)
        if ragged[0].structure.batch_dim is not None:
            rank = max(frame.rank for frame in ragged)
        structures = [frame.structure.inserted(0, rank - frame.rank) for frame in ragged]
        structure = common_structure(structures)
        # A ragged dim whose lengths are all 1 also broadcasts against a dense dim.
        grown = [d for d in structure.dims if _is_single(structure.length(d)) and _is_wide(operands, d - rank)]
        return Frame(structure.with_levels([d for d in structure.dims if d not in grown]) if grown else structure, rank)

    def rows_of(self, operand: Any) -> Any:
        """Anything but a tensor or a length stays as it is."""
        if type(operand) is RaggedTensor:
            operand = Batch.of(operand)
        if type(operand) is Batch:
            return self._of_batch(operand.with_rank(max(self.rank, operand.dim())))
        if isinstance(operand, Tensor):
            return self._of_dense(operand)
        return operand

    def all_rows_of(self, operand: Any) -> Any:
        """The same with a row for each row and all dims, for a function that does not broadcast."""
        rows = self.rows_of(operand)
        if not isinstance(rows, Tensor):
            return rows
        rows = rows[(None,) * (self.rank + 1 - len(self.structure.special_dims) - rows.dim())]
        return rows if type(operand) in (RaggedTensor, Batch) else rows.expand(self.structure.total, *rows.shape[1:])

    def rows_of_number(self, each: Tensor) -> Tensor:
        """For a ``(B,)`` tensor with a number for each item."""
        return self._with_all_dims(repeated_rows(Batch(each, Structure(self.structure.items)), self.structure))

    def rows_of_length(self, number: Number, device: torch.device | None) -> Tensor:
        lengths = self.structure.lengths
        if type(number) is LowerLength and len(lengths) == 1 and lengths[0].is_same(number.outer):
            return self._with_all_dims(number.length.on(device))  # each row stands for an item of the level below
        return self.rows_of_number(number.on(device or number.each.device))

    def _with_all_dims(self, rows: Tensor) -> Tensor:
        return rows.view(rows.shape[0], *[1] * (self.rank - len(self.structure.special_dims)))

    def _of_batch(self, operand: Batch) -> Tensor:
        own, target = operand.structure, self.structure
        if own is target and operand.dim() == self.rank:
            return operand.rows
        if own.batch_dim != target.batch_dim or own.hidden != target.hidden or operand.dim() != self.rank:
            raise self._misfit(operand)
        if own.items is not target.items and not expected(own.items.count == target.items.count):
            own.count.require_same(target.count)
        for dim in own.dims[::-1]:
            length = own.length(dim)
            if dim in target.dims and (not _is_single(length) or _is_single(target.length(dim))):
                target.length(dim).require_same(length)
            elif _is_single(length):
                length.require(length.each == 1, "only a ragged dim whose lengths are all 1 broadcasts")
                operand = operand.squeezed([dim]).unsqueezed(dim)
            else:
                raise self._misfit(operand)
        own, rows = operand.structure, operand.rows
        if lacking := [own.rows_dim(d) for d in target.dims if d not in own.dims]:
            if not all(known(rows.shape[d] == 1) for d in lacking):
                raise self._misfit(operand)
            rows = rows.squeeze(lacking)
        rows = repeated_rows(Batch(rows, own), target)
        if is_compiling():
            expected(rows.shape[0] == target.total)
        return rows

    def _misfit(self, operand: Batch) -> Exception:
        own, target = operand.structure, self.structure
        return RuntimeError(
            f"a ragged tensor of shape {tuple(operand.sizes())}, ragged on dims {tuple(sorted(own.dims))}, and one of "
            f"{self.rank} dims, ragged on {tuple(sorted(target.dims))}, do not combine."
        )

    def _of_dense(self, dense: Tensor) -> Tensor:
        structure, rank = self.structure, self.rank
        first = rank - dense.dim()
        if first >= structure.leading:
            return dense
        if dense.is_nested:
            raise TypeError(
                "an operand is one of torch's nested tensors. Convert it with torch_ragged.as_nested_tensor."
            )
        if first < 0:
            raise RuntimeError(
                f"a dense operand of shape {tuple(dense.shape)} has more dims than the ragged one, {rank}."
            )
        spanned = [d for d in structure.special_dims if d >= first and not known(dense.shape[d - first] == 1)]
        if not spanned:
            return dense.squeeze([d - first for d in structure.special_dims if d >= first])
        if structure.hidden:
            raise unsupported("broadcasting", "a fixed size against a ragged dim")
        if not all(expected(dense.shape[d - first] == structure.form[d]) for d in spanned):
            padded = [f"{structure.form[d]} on dim {d}" for d in structure.special_dims]
            raise RuntimeError(
                f"a dense operand of shape {tuple(dense.shape)} does not broadcast to the ragged shape, which has "
                f"{rank} dims and {' and '.join(padded)}."
            )
        dims = [d - first for d in spanned]
        return _cut(unexpanded(dense, dims)[(None,) * first], structure)


def _is_single(length: Length) -> bool:
    return known(length.padded == 1)


def _is_wide(operands: list[Any], dim: int) -> bool:
    """Whether one of them has a padded size other than 1 on ``dim``, counted from the end."""
    shapes = [x.sizes() if isinstance(x, Batch) else x.shape for x in operands if isinstance(x, Tensor | Batch)]
    return any(len(shape) >= -dim and type(shape[dim]) is not Length and known(shape[dim] != 1) for shape in shapes)


def common_structure(structures: list[Structure]) -> Structure:
    """That with the most ragged dims, which gains those of the others and the largest padded sizes."""
    result = max(structures, key=lambda structure: len(structure.dims))
    for other in structures:
        for dim, length in zip(other.dims, other.lengths, strict=True) if other is not result else ():
            if dim == result.batch_dim:
                continue  # they do not combine, as rows_of will say
            if dim not in result.dims:
                result = result.with_levels(sorted([*result.dims, dim]), {dim: length})
            elif (own := result.length(dim)) is not length and not known(own.padded == length.padded):
                if _is_single(own):
                    result = result.with_length(dim, length)
                elif not _is_single(length) and not known(own.padded >= length.padded) and not own.items.hidden:
                    result = result.with_length(dim, own.for_items(own.items, larger(own.padded, length.padded)))
    return result


def unexpanded(dense: Tensor, dims: list[int]) -> Tensor:
    """With size 1 on those of ``dims`` where ``expand`` has repeated it, so that its gradient is never padded."""
    if is_compiling() or dense.grad_fn is None or dense.grad_fn.name() != "ExpandBackward0" or has_hooks(dense):
        return dense
    base = view_base(dense)
    if base is dense or base.dtype != dense.dtype or not base.requires_grad or not base.is_contiguous():
        return dense
    sizes = [min(size, 1) if d in dims and dense.stride(d) == 0 else size for d, size in enumerate(dense.shape)]
    return base.as_strided(sizes, dense.stride(), dense.storage_offset())


def _cut(dense: Tensor, structure: Structure) -> Tensor:
    """The rows of a dense tensor that has the padded size, or size 1, on the batch and on each ragged dim."""
    device, count, total = dense.device, structure.items.count, structure.total
    special = [structure.batch_dim, *structure.dims]
    dense = dense.movedim(special, list(range(len(special))))  # type: ignore[arg-type]
    spans, row = dense.shape[: len(special)], dense.shape[len(special) :]
    per_item, *per_place = [not known(size == 1) for size in spans]
    if not any(per_place):
        rows = dense.flatten(0, len(per_place))
        return repeated_rows(Batch(rows, Structure(structure.items)), structure) if per_item else rows
    if len(per_place) == 1:
        if per_item:
            return ops.from_padded(dense, structure.offsets(device), total)
        return dense[0].index_select(0, structure.count.positions(device))
    sizes, padded = structure.table(device), [structure.form[d] for d in structure.dims]
    if not dense.requires_grad or (per_item and all(per_place)):
        # With the rows last in memory, as the products of two ragged dims have them.
        whole = dense.reshape(*spans, math.prod(row)).movedim(-1, 1).expand(count, -1, *padded)
        return ops.unpad_blocks(whole, sizes, 1, total).T.view(total, *row)
    # The gradient of an expanded operand would be a padded batch.
    strides = [math.prod(spans[d + 1 :]) * (not known(spans[d] == 1)) for d in range(len(spans))]
    starts = torch.arange(count, device=device) * strides[0]
    steps = torch.stack([torch.full_like(starts, stride) for stride in strides[1:]], 1)
    return ops.take_blocks(dense.flatten(0, len(per_place)), starts, sizes, steps, total)
