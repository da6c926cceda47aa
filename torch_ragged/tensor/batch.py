"""What a rule computes with: rows and their structure. ``unwrap`` and ``wrap`` lead from a tensor and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._extension import _C
from .errors import Refused
from .length import Length, Size
from .number import STALE
from .parts import new_wrapper
from .structure import Structure
from .type import DenseView, NestedRaggedTensor, RaggedTensor, Wrapper


def unwrap(x: Wrapper) -> Tensor:
    """The rows, with their history."""
    if x._source is not None:
        x._source.refresh()
    structure = x._structure
    if structure.hidden and structure.items.are_stale:
        raise Refused(STALE)
    return _C.unwrap(x)


def plain(x: Any) -> Any:
    """A DenseView as the tensor that it stands for."""
    return unwrap(x) if type(x) is DenseView else x


def wrap(rows: Tensor, structure: Any) -> Any:
    """The tensor for users. A batch without a ragged dim is dense."""
    if structure.dims or structure.batch_dim is None:
        kind = RaggedTensor if type(structure) is Structure else NestedRaggedTensor
        return _C.wrap(kind, rows, structure, True) if type(rows) is Tensor else new_wrapper(kind, rows, structure)
    return rows.movedim(0, structure.batch_dim) if structure.batch_dim else rows


def wrap_new(rows: Tensor, structure: Structure) -> Any:
    """For a result that is no view in dense code. If it were one here, an in-place change would lose its hooks."""
    if structure.dims or not structure.batch_dim:
        return wrap(_C.own_history(rows), structure)
    return _C.own_history(wrap(rows, structure))


def each_tensor(result: Any, convert: Any) -> Any:
    """Converts a tensor, or each tensor of a tuple such as torch.return_types.max."""
    if isinstance(result, Tensor):
        return convert(result)
    return type(result)([convert(part) for part in result])


class Batch:
    """Unlike a RaggedTensor it is cheap to make, and may have no ragged dim."""

    __slots__ = ("rows", "structure")

    def __init__(self, rows: Tensor, structure: Any) -> None:
        self.rows = rows
        self.structure: Structure = structure  # or the Levels of levels.py, for the few functions that take those

    @staticmethod
    def of(x: Any) -> "Batch":
        return Batch(unwrap(x), x._structure)

    @staticmethod
    def of_dense(dense: Tensor, like: Structure, batch_dim: int | None = 0) -> "Batch":
        """For the items of ``like``. They share ``dense``, unless it has a batch dim of their number."""
        count = like.items.count
        if like.batch_dim is None or batch_dim is None:
            return Batch(dense.expand(count, *dense.shape), Structure(like.items, batch_dim=None))
        rows = dense.movedim(batch_dim, 0) if batch_dim else dense
        return Batch(rows.expand(count, *rows.shape[1:]), Structure(like.items, batch_dim=batch_dim))

    @staticmethod
    def of_values(values: Tensor, structure: Structure) -> "Batch":
        place = structure.values_dim
        return Batch(values.movedim(place, 0) if place else values, structure)

    def values(self) -> Tensor:
        """The rows as ``values()`` shows them to users."""
        place = self.structure.values_dim
        return self.rows.movedim(0, place) if place else self.rows

    def result(self) -> Any:
        return wrap_new(self.rows, self.structure)

    def results(self, rows: Any) -> Any:
        """Wraps what a function returned for the rows: a tensor, or a tuple of them."""
        return each_tensor(rows, lambda part: wrap_new(part, self.structure))

    def with_rows(self, rows: Tensor) -> "Batch":
        return Batch(rows, self.structure)

    def dim(self) -> int:
        return self.rows.dim() - 1 + len(self.structure.special_dims)

    def sizes(self) -> list[Any]:
        return self.structure.sizes(self.rows)

    def size(self, dim: int) -> Size:
        return self.sizes()[dim]

    def is_dense(self, dim: int) -> bool:
        return dim not in self.structure.special_dims

    def offsets(self) -> Tensor:
        return self.structure.offsets(self.rows.device)

    def item(self) -> "Batch":
        """Without the batch dim."""
        return Batch(self.rows, self.structure.without_batch())

    def with_batch(self, batch_dim: int | None) -> "Batch":
        return Batch(self.rows, self.structure.with_batch(batch_dim))

    def permuted(self, order: Sequence[int]) -> "Batch":
        structure, rows_order = self.structure.permuted(tuple(order))
        return Batch(self.rows.permute(rows_order), structure)

    def moved(self, source: int, destination: int) -> "Batch":
        if source == destination:
            return self
        order = [d for d in range(self.dim()) if d != source]
        order.insert(destination, source)
        return self.permuted(order)

    def unsqueezed(self, dim: int) -> "Batch":
        structure = self.structure.inserted(dim)
        return Batch(self.rows.unsqueeze(structure.rows_dim(dim)), structure)

    def squeezed(self, dims: Sequence[int]) -> "Batch":
        """Without these dims, each of which has size 1 for all items."""
        dense = [self.structure.rows_dim(d) for d in dims if self.is_dense(d)]
        rows = self.rows.squeeze(dense)
        structure = self.structure.removed(dims)
        if len(dense) < len(dims):  # the compiler does not know that the number of rows stays
            rows = rows.view(structure.total, *rows.shape[1:])
        return Batch(rows, structure)

    def with_rank(self, rank: int) -> "Batch":
        """With dims of size 1 in front."""
        extra = rank - self.dim()
        return Batch(self.rows[(slice(None), *[None] * extra)], self.structure.inserted(0, extra)) if extra else self

    def widened(self, dim: int) -> "Batch":
        """With the dense ``dim`` as the last ragged one."""
        if not self.is_dense(dim):
            return self
        structure, rows_dim = self.structure, self.structure.rows_dim(dim)
        length = Length.repeated(structure.items, self.rows.shape[rows_dim])
        rows = self.rows.movedim(rows_dim, 1).flatten(0, 1)
        return Batch(rows, structure.with_levels([*structure.dims, dim], {dim: length}))

    def narrowed(self, size: int) -> "Batch":
        """The way back from ``widened``: the last ragged dim, on which all items have ``size``, becomes dense."""
        *kept, dim = self.structure.dims
        structure = self.structure.with_levels(kept)
        rows = self.rows.unflatten(0, (structure.total, size))
        return Batch(rows.movedim(1, structure.rows_dim(dim)), structure)


def is_ragged(x: Any) -> bool:
    return type(x) is RaggedTensor


def is_any_ragged(x: Any) -> bool:
    """Also if it has nested levels, which only some rules may see."""
    return isinstance(x, RaggedTensor)


def first_structure(*arguments: Any) -> Structure:
    return next(x._structure for x in arguments if type(x) is RaggedTensor)


def for_autocast(x: Tensor) -> Tensor:
    """An operand of a matrix product, in the dtype that autocast would give it."""
    kind = x.device.type
    lowers = not x.is_meta and torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(kind)) if lowers else x


def autocasts_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and torch.is_autocast_enabled("cpu")


def widened_on_cpu(x: Tensor) -> Tensor:
    """For the functions that autocast runs in float32 on the CPU alone."""
    return widened_by_autocast(x, on_cpu_too=True) if x.is_cpu else x


def widened_by_autocast(x: Tensor, on_cpu_too: bool = False) -> Tensor:
    """On a GPU, autocast runs sums, products, norms and softmax in float32."""
    widens = (on_cpu_too or not x.is_cpu) and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return x.float() if widens and x.dtype in (torch.float16, torch.bfloat16) else x
