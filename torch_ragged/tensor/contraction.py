"""The product of two tensors with labelled dims, within each item. matmul and einsum both come down to it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops._common import ragged
from .batch import Batch, for_autocast
from .blocks import reordered, with_last
from .checks import expected, known
from .length import Length, Size, product
from .operands import Frame
from .reshaping import reshaped
from .structure import Structure, table_of

_ROW = "Z"  # stands for the rows in a dense einsum. Callers leave it free.


class Term(NamedTuple):
    """A Batch without a batch dim, or a tensor that all items share, and a letter for each of its dims."""

    value: Any
    labels: str

    def sizes(self) -> dict[str, Size]:
        shape = self.value.sizes() if isinstance(self.value, Batch) else self.value.shape
        return dict(zip(self.labels, shape, strict=True))

    def ragged_labels(self) -> str:
        """From the one that varies slowest."""
        return "".join([self.labels[d] for d in self.value.structure.dims]) if isinstance(self.value, Batch) else ""

    def dense_labels(self) -> str:
        return _only(self.labels, lambda label: label not in self.ragged_labels())

    def arranged(self, wanted: str) -> Any:
        """With its dims in the order ``wanted``, and size 1 for the labels that it lacks."""
        order = [self.labels.index(label) for label in wanted if label in self.labels]
        if isinstance(self.value, Tensor):
            return self.value.permute(order)[tuple([slice(None) if label in self.labels else None for label in wanted])]
        batch = self.value.permuted(order)
        for dim, label in enumerate(wanted):
            batch = batch if label in self.labels else batch.unsqueezed(dim)
        return batch

    def without(self, labels: str) -> "Term":
        """Those dims have size 1."""
        dims = [self.labels.index(label) for label in labels]
        value = self.value.squeeze(dims) if isinstance(self.value, Tensor) else self.value.squeezed(dims)
        return Term(value, _only(self.labels, lambda label: label not in labels)) if dims else self


def _only(labels: Any, keep: Any) -> str:
    return "".join([label for label in labels if keep(label)])


def summed_to(term: Term, kept: str) -> Term:
    """Sums over the labels that are not in ``kept``."""
    dims = [d for d, label in enumerate(term.labels) if label not in kept]
    if not dims:
        return term
    labels = _only(term.labels, lambda label: label in kept)
    if isinstance(term.value, Tensor):
        return Term(term.value.sum(dims, dtype=term.value.dtype), labels)
    batch = with_last(term.value, [d for d in term.value.structure.dims if d in dims])
    structure, rows = batch.structure, batch.rows
    if dense := [structure.rows_dim(d) for d in dims if batch.is_dense(d)]:
        rows = rows.sum(dense, dtype=rows.dtype)
    if len(dense) < len(dims):
        rows = ops.sum(rows, structure.line_offsets(len(dims) - len(dense), rows.device)).to(rows.dtype)
    return Term(Batch(rows, structure.removed(dims)), labels)


def _broadcast_away(a: Term, b: Term) -> Term:
    """``a`` without the dims of size 1 that meet another size in ``b``. Any other two sizes must be equal."""
    own, other, single = a.sizes(), b.sizes(), ""
    for label in _only(a.labels, lambda label: label in b.labels):
        size, facing = own[label], other[label]
        if type(size) is Length and type(facing) is Length:
            size.require_same(facing)
        elif type(size) is not Length and known(size == 1):
            single += label if type(facing) is Length or not known(facing == 1) else ""
        elif type(size) is not Length and (
            type(facing) is Length or not (known(facing == 1) or expected(size == facing))
        ):
            raise RuntimeError(f"a product: sizes {size} and {facing} on dim {a.labels.index(label)} do not match.")
    return a.without(single)


def contracted(a: Term, b: Term, out: str) -> Term:
    """Has the labels of ``a`` and ``b`` that are in ``out``, in any order."""
    a, b = _broadcast_away(a, b), _broadcast_away(b, a)
    a, b = summed_to(a, out + b.labels), summed_to(b, out + a.labels)
    out = _only(out, lambda label: label in a.labels + b.labels)
    if isinstance(a.value, Tensor) or (isinstance(b.value, Batch) and not a.ragged_labels()):
        a, b = b, a
    if isinstance(a.value, Tensor):
        return Term(torch.einsum(f"{a.labels},{b.labels}->{out}", a.value, b.value), out)
    own, other = a.ragged_labels(), b.ragged_labels()
    all_kept = all(label in out for label in own)
    if all_kept and (isinstance(b.value, Tensor) or set(own) == set(other)):
        return _row_by_row(a, b, out)
    groups = _Groups.of(a, b, out)
    if not groups.summed or any(label in own for label in groups.heads):
        order = out + groups.summed
        x, y = a.arranged(order), b.arranged(order)
        frame = Frame.common([x, y])
        rows = for_autocast(frame.rows_of(x)) * for_autocast(frame.rows_of(y))
        return summed_to(Term(Batch(rows, frame.structure), order), out)
    if (all_kept and not other) or (set(own) == set(other) and not any(label in out for label in own)):
        return _with_one_ragged_side(a, b, groups)
    return _in_blocks(a, b, groups)


def _row_by_row(a: Term, b: Term, out: str) -> Term:
    own = a.ragged_labels()
    dense = _only(out, lambda label: label not in own)
    if isinstance(b.value, Tensor):
        other, labels = b.value, b.labels
    else:
        other, labels = reordered(b.value, [b.labels.index(label) for label in own]).rows, _ROW + b.dense_labels()
        expected(other.shape[0] == a.value.rows.shape[0])
    rows = torch.einsum(f"{_ROW}{a.dense_labels()},{labels}->{_ROW}{dense}", a.value.rows, other)
    return Term(Batch(rows, _leading(a, own)), own + dense)


def _leading(term: Term, labels: str) -> Structure:
    """A structure that starts with these ragged dims of ``term``."""
    sizes: Any = term.sizes()
    return Structure(term.value.structure.items, tuple([sizes[x] for x in labels]), tuple(range(len(labels))), None)


class _Groups(NamedTuple):
    """For each of the ``heads``, a ``left`` by ``summed`` matrix times a ``summed`` by ``right`` one."""

    heads: str
    left: str
    summed: str
    right: str
    sizes: dict[str, Any]

    @staticmethod
    def of(a: Term, b: Term, out: str) -> "_Groups":
        """In each group, the ragged labels come first and in their order, so that few rows move."""
        first, second = a.ragged_labels() + a.dense_labels(), b.ragged_labels() + b.dense_labels()
        return _Groups(
            _only(first, lambda label: label in second and label in out),
            _only(first, lambda label: label not in second),
            _only(first, lambda label: label not in out),
            _only(second, lambda label: label not in first),
            b.sizes() | a.sizes(),
        )

    def size(self, labels: str) -> Any:
        return product([self.sizes[label] for label in labels])

    def shape(self, labels: str) -> list[Any]:
        return [self.sizes[label] for label in labels]


def _with_one_ragged_side(a: Term, b: Term, groups: _Groups) -> Term:
    """Only the rows of the first matrix differ by item, or only the summed dim does. Each head becomes an item."""
    heads, left, summed, right, _ = groups
    items, count = a.value.structure.items, groups.size(heads)

    def stacked(term: Term, outer: str, inner: str) -> Tensor:
        """As (heads, the ``outer`` places of all items, inner)."""
        sizes = [groups.size(outer), count, groups.size(inner)]
        rows = for_autocast(reshaped(term.arranged(outer + heads + inner), sizes).rows)
        rows = rows if type(sizes[0]) is Length else rows.flatten(0, 1)
        return rows.transpose(0, 1).flatten(0, 1)

    is_summed = any(label in summed for label in a.ragged_labels())
    length, device = groups.size(summed if is_summed else left), a.value.rows.device
    offsets = length.offsets(device) if known(count == 1) else ragged()._offsets(length.on(device).repeat(count))
    if is_summed:
        rows = ops.bmm_transposed(stacked(a, summed, left), offsets, stacked(b, summed, right))
        rows = (
            rows.unflatten(0, (count, items.count))
            .transpose(0, 1)
            .reshape(items.count, *groups.shape(heads + left + right))
        )
        return Term(Batch(rows, Structure(items, batch_dim=None)), heads + left + right)
    matrices = stacked(b, summed, right).view(count * items.count, groups.size(summed), groups.size(right))
    rows = ops.bmm(stacked(a, left, summed), offsets, matrices).unflatten(0, (count, length.total)).transpose(0, 1)
    line = Batch(rows, Structure(items, (length,), (0,), None))
    return Term(reshaped(line, groups.shape(left + heads + right)), left + heads + right)


def _in_blocks(a: Term, b: Term, groups: _Groups) -> Term:
    """Any of the three sizes may differ by item."""
    heads, left, summed, right, _ = groups
    if type(groups.size(left)) is not Length:  # so that the result's ragged dim varies slowest
        a, b, left, right = b, a, right, left
    items, count = a.value.structure.items, groups.size(heads)

    def flat(term: Term, rows: str, columns: str) -> tuple[Tensor, bool]:
        """Each head's matrices in one line, and whether they are transposed."""
        slowest = term.ragged_labels()[:1]
        transposed = bool(slowest) and slowest in columns
        order = columns + rows if transposed else rows + columns
        arranged = term.arranged(heads + order)
        ragged = arranged.structure.dims
        if heads and ragged and ragged == tuple(range(len(heads), len(heads) + len(ragged))):
            # One copy at most, where a reshape would first put the heads last.
            rows_by_head = for_autocast(arranged.rows).movedim(0, len(heads))
            return rows_by_head.flatten(len(heads)).flatten(0, len(heads) - 1), transposed
        line = reshaped(arranged, [count, groups.size(order)])
        line = line if line.structure.dims else line.widened(1)
        return for_autocast(line.rows).T, transposed

    (first, transpose_first), (second, transpose_second) = flat(a, left, summed), flat(b, summed, right)
    sizes = table_of(items, [groups.size(left), groups.size(summed), groups.size(right)], first.device)
    length = groups.size(left + right)
    length = length if type(length) is Length else Length.repeated(items, length)
    rows = ops.matmul_blocks(first, second, sizes, transpose_first, transpose_second, length.total)
    line = Batch(rows.T, Structure(items, (length,), (1,), None))
    return Term(reshaped(line, groups.shape(heads + left + right)), heads + left + right)
