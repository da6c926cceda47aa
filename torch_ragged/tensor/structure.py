"""Which rows belong to which item, and where the ragged dims and the batch stand in the shape."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._private import is_compiling
from ..ops._common import ragged
from .checks import size_from
from .length import Length, Size, product
from .number import HOST, Items, sent_to
from .sizes import shape_of


class Structure:
    """Describes a tensor of ``rows``, of shape ``(total, *dense sizes)``. It is never changed, and tensors share it.

    An item has a row for each place on its ragged dims, and one row if it has none. ``dims`` are the ragged dims, from
    the one that varies slowest among the rows, and ``lengths`` are the items' sizes on them. ``batch_dim`` is where
    the batch shows, or None if it is hidden. All other dims are dense, and are the rows' own dims, in order.
    """

    def __init__(
        self, items: Items, lengths: tuple[Length, ...] = (), dims: tuple[int, ...] = (), batch_dim: int | None = 0
    ) -> None:
        self.items = items
        self.lengths = lengths
        self.dims = dims
        self.batch_dim = batch_dim
        self.hidden = items.hidden
        self.special_dims = sorted(dims if batch_dim is None else (batch_dim, *dims))
        self.leading = self.special_dims[-1] + 1 if self.special_dims else 0  # all dims from here on are dense
        self.parts: dict[torch.device, tuple[Tensor, Tensor]] = {}  # see parts.py
        self._derived: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        """``form`` has the padded size for each leading dim, or None if it is dense. It may take a look at the data."""
        if name != "form":
            raise AttributeError(name)
        form: list[Any] = [None] * self.leading
        if self.batch_dim is not None:
            form[self.batch_dim] = self.items.count
        for dim, length in zip(self.dims, self.lengths, strict=True):
            form[dim] = length.padded
        self.form = tuple(form)
        return self.form

    @property
    def all(self) -> list["Structure"]:
        """That of each level (see levels.py)."""
        return [self]

    def length(self, dim: int) -> Length:
        return self.lengths[self.dims.index(dim)]

    def rows_dim(self, dim: int) -> int:
        """The dim of the rows for a dense ``dim``."""
        if dim >= self.leading:
            return dim + 1 - len(self.special_dims)
        return dim + 1 - len([special for special in self.special_dims if special < dim])

    @property
    def values_dim(self) -> int:
        """Where ``values()`` has the rows: in the place of the ragged dim, or last if there are several."""
        return self.without_batch().dims[0] if len(self.dims) == 1 else -1 if self.dims else 0

    def sizes(self, rows: Tensor) -> list[Any]:
        """The shape, with a Length for each ragged dim."""
        sizes: list[Size] = list(rows.shape[1:])
        for dim in self.special_dims:
            sizes.insert(dim, self.items.count if dim == self.batch_dim else self.length(dim))
        return sizes

    @property
    def count(self) -> Length:
        """How many rows each item has."""
        if len(self.lengths) == 1:
            return self.lengths[0]
        return (
            product(self.lengths) if self.lengths else self._remembered("ones", lambda: Length.repeated(self.items, 1))
        )

    @property
    def total(self) -> int:
        return self.count.total if self.lengths else self.items.count

    def offsets(self, device: torch.device) -> Tensor:
        """Where each item starts among the rows."""
        return (self.lengths[0] if len(self.lengths) == 1 else self.count).offsets(device)

    def line_offsets(self, levels: int, device: torch.device, repeats: int = 1) -> Tensor:
        """Where each line starts: a run of rows along the last ``levels`` ragged dims.

        If other ragged dims are left, this can be for ``repeats`` such batches end to end.
        """
        if levels == len(self.lengths):
            return self.offsets(device)
        outer, inner = product(self.lengths[:-levels]), product(self.lengths[-levels:])

        def make() -> Tensor:
            lines = outer.offsets(device) if repeats == 1 else ragged()._offsets(outer.on(device).repeat(repeats))
            # The compiler cannot save offsets for the backward pass unless their size is a symbol by itself.
            count = size_from(lines[-1] + 1, 1) - 1 if is_compiling() else outer.total * repeats
            return ragged()._offsets(ops.spread(inner.on(device).repeat(repeats), lines, count))

        return outer.cached(("lines", inner.serial, repeats, device), make)

    def table(self, device: torch.device, dims: Sequence[int] | None = None) -> Tensor:
        """A row for each item, with its sizes on the ragged ``dims``."""
        return table_of(self.items, self.lengths if dims is None else [self.length(d) for d in dims], device)

    def strides(self) -> dict[int, Size]:
        """How many rows apart two neighbours on each ragged dim are."""
        return {dim: product(self.lengths[level + 1 :]) for level, dim in enumerate(self.dims)}

    def shape(self, rows: Tensor) -> tuple[Any, ...]:
        """What ``x.shape`` gives."""
        if type(rows) is not Tensor:
            return shape_of(self.sizes(rows))
        return self._remembered(("shape", rows.shape), lambda: shape_of(self.sizes(rows)))

    def _remembered(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def renumbered(self, place: Callable[[int], int]) -> "Structure":
        batch_dim = None if self.batch_dim is None else place(self.batch_dim)
        return Structure(self.items, self.lengths, tuple(map(place, self.dims)), batch_dim)

    def permuted(self, order: tuple[int, ...]) -> tuple["Structure", list[int]]:
        """Also gives the order for the dims of the rows."""
        return self._remembered(
            order,
            lambda: (
                self.renumbered(order.index),
                [0, *[self.rows_dim(d) for d in order if d not in self.special_dims]],
            ),
        )

    def inserted(self, dim: int, count: int = 1) -> "Structure":
        """With ``count`` new dense dims at ``dim``."""
        if dim >= self.leading or count == 0:
            return self
        return self._remembered(("inserted", dim, count), lambda: self.renumbered(lambda d: d + count * (d >= dim)))

    def removed(self, dims: Collection[int]) -> "Structure":
        """Without these dims, ragged or dense."""
        if (known := self._derived.get(("removed", *dims))) is not None:
            return known
        if all(dim >= self.leading for dim in dims):
            return self

        def make() -> Structure:
            kept = self.with_levels([d for d in self.dims if d not in dims])
            return kept.renumbered(lambda d: d - len([gone for gone in dims if gone < d]))

        return self._remembered(("removed", *dims), make)

    def with_levels(self, dims: Sequence[int], changed: dict[int, Length] | None = None) -> "Structure":
        """Ragged on ``dims``, in that order. ``changed`` has the lengths that are new. No dim changes its place."""
        lengths = [changed[d] if changed and d in changed else self.length(d) for d in dims]
        return Structure(self.items, tuple(lengths), tuple(dims), self.batch_dim)

    def with_length(self, dim: int, length: Length) -> "Structure":
        return self.with_levels(self.dims, {dim: length})

    def without_batch(self) -> "Structure":
        """That of one item. Rules that know nothing of the batch work on this."""
        batch_dim = self.batch_dim
        if batch_dim is None:
            return self
        return self._remembered(
            "item", lambda: Structure(self.items, self.lengths, tuple([d - (d > batch_dim) for d in self.dims]), None)
        )

    def with_batch(self, batch_dim: int | None) -> "Structure":
        """The way back from ``without_batch``."""
        if batch_dim is None:
            return self
        return Structure(self.items, self.lengths, tuple([d + (d >= batch_dim) for d in self.dims]), batch_dim)


class Folded:
    """The structure of a tensor that is dense, and whose first dim may hold the rows of a batch: ``count`` an item."""

    form = None
    hidden = False

    def __init__(
        self, count: Length | None = None, from_graph: bool = False, moved: Length | None = None, is_piece: bool = False
    ) -> None:
        self.count = count
        self.moved = moved  # in place of count, after a call that may have changed the order of the rows
        self.is_piece = is_piece  # whether it has only some of the moved rows
        self.parts: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self.from_graph = from_graph  # then its gradient must be a wrapper too, and is otherwise plain


def table_of(items: Items, sizes: Sequence[Size], device: torch.device) -> Tensor:
    """A ``(B, len(sizes))`` tensor."""
    if device != HOST and not is_compiling() and all(s.each.is_cpu for s in sizes if type(s) is Length):
        return sent_to(table_of(items, sizes, HOST), device)
    columns = [s.on(device) if type(s) is Length else torch.full((items.count,), s, device=device) for s in sizes]
    return torch.stack(columns, 1) if columns else torch.empty(items.count, 0, dtype=torch.int64, device=device)
