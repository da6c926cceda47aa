"""matmul and einsum. Both come down to a contraction of labelled dims."""

import math
import string
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..checks import check_same_lengths, expected, known
from ..history import unwrap, wrap
from ..layout import dense_operand, for_autocast, leading, like, max_length, offsets_from, rows_of, total_rows
from ..registry import Function, rule, unsupported
from ..type import RaggedTensor
from .block_products import block_matmul, involves_blocks

Labelled = tuple[Tensor, str]


def _on_rows(x: RaggedTensor, batch: str, row: str, tensor: Tensor, labels: str) -> Labelled:
    """An operand with the rows of ``x`` in place of the batch and the ragged dim."""
    if isinstance(tensor, RaggedTensor):
        if labels[0] != batch or labels[tensor._dim] != row:
            raise unsupported("a product", "with two different ragged dims, other than by matmul,")
        check_same_lengths(x._offsets, tensor._offsets)
        return rows_of(tensor), row + labels[1:].replace(row, "")
    rest = labels.replace(batch, "").replace(row, "")
    if batch not in labels and row not in labels:
        return tensor, labels
    tensor = _arranged(tensor, labels, batch + row + rest)
    stand_in = wrap(x._offsets.new_empty(()).expand(total_rows(x), *[1] * len(rest)), x._offsets, max_length(x), 1)
    rows = dense_operand(stand_in, tensor)
    return rows.expand(total_rows(x), *rows.shape[1:]), row + rest


def _arranged(tensor: Tensor, labels: str, wanted: str) -> Tensor:
    """With its dims in the order ``wanted``, and size 1 for the labels that it lacks."""
    tensor = tensor.permute([labels.index(label) for label in wanted if label in labels])
    return tensor[tuple([slice(None) if label in labels else None for label in wanted])]


def _per_item(x: RaggedTensor, a: Labelled, b: Labelled, batch: str, row: str, out: str) -> Labelled:
    """A matrix product for each item. ``a`` has rows; ``b`` has rows too if ``out`` has none, and else the batch."""
    (a_tensor, a_labels), (b_tensor, b_labels) = a, b
    sizes = dict(zip(b_labels, b_tensor.shape, strict=True))
    for label, size in zip(a_labels, a_tensor.shape, strict=True):
        sizes[label] = sizes[label] if label in sizes and known(size == 1) else size
    sizes[batch] = x.shape[0]
    dense = [label for label in sizes if label not in (batch, row)]
    heads = "".join([label for label in dense if label in a_labels and label in b_labels and label in out])
    summed = "".join([label for label in dense if label not in out])
    left = "".join([label for label in dense if label in out and label not in b_labels])
    right = "".join([label for label in dense if label in out and label not in a_labels])

    def grouped(operand: Labelled, *groups: str) -> Tensor:
        order = "".join(groups)
        whole = _arranged(for_autocast(operand[0]), operand[1], order).expand([sizes[label] for label in order])
        return whole.reshape([math.prod([sizes[label] for label in group]) for group in groups])

    # Each head is an item of its own, and dims that go with the rows are more rows.
    offsets = x._offsets
    if extra := left if row in out else summed:
        offsets = offsets.long() * math.prod([sizes[label] for label in extra])
    if heads:
        offsets = offsets_from(offsets.diff().repeat(math.prod([sizes[label] for label in heads])))
    if row in out:
        result = ops.bmm(grouped(a, heads + row + left, summed), offsets, grouped(b, heads + batch, summed, right))
        labels = heads + row + left + right
    else:
        result = ops.bmm_transposed(
            grouped(a, heads + row + summed, left), offsets, grouped(b, heads + row + summed, right)
        )
        labels = heads + batch + left + right
    return result.view([sizes[label] for label in labels]), labels


def _contract(operands: list[Labelled], out: str) -> Tensor:
    x = leading([tensor for tensor, _ in operands])
    own = next(labels for tensor, labels in operands if isinstance(tensor, RaggedTensor))
    batch, row = own[0], own[x._dim]
    if (row in out and out[0] != batch) or any(len(set(labels)) != len(labels) for _, labels in operands):
        raise unsupported(
            "a product", "that repeats a label in one operand, or keeps the ragged dim without the batch first,"
        )
    # A dense operand with a matrix for each item must not be copied to each row.
    matrices = [
        pair
        for pair in operands
        if not isinstance(pair[0], RaggedTensor)
        and batch in pair[1]
        and row not in pair[1]
        and not known(pair[0].shape[pair[1].index(batch)] == 1)
    ]
    if len(operands) == 2 and matrices and row in out:
        other = operands[operands[0] is matrices[0]]
        if not expected(matrices[0][0].shape[matrices[0][1].index(batch)] == x.shape[0]):
            raise RuntimeError(
                f"a dense operand of shape {tuple(matrices[0][0].shape)} does not have the batch of {x.shape[0]} items."
            )
        result, labels = _per_item(x, _on_rows(x, batch, row, *other), matrices[0], batch, row, out)
    else:
        on_rows = [_on_rows(x, batch, row, *pair) for pair in operands]
        sums_items = batch in out and row not in out
        if sums_items and len(operands) == 2 and all(row in labels for _, labels in on_rows):
            result, labels = _per_item(x, on_rows[0], on_rows[1], batch, row, out)
        else:
            labels = row + out.replace(batch, "").replace(row, "") if batch in out else out
            result = torch.einsum(
                ",".join([pair[1] for pair in on_rows]) + "->" + labels, *[pair[0] for pair in on_rows]
            )
            if sums_items:
                result, labels = ops.sum(result, x._offsets), batch + labels[1:]
    if row not in out:
        return _arranged(result, labels, out)
    return wrap(_arranged(result, labels, out[1:]), x._offsets, max_length(x), out.index(row))


@rule("einsum")
def einsum(func: Function, equation: str, *tensors: Any) -> Tensor:
    tensors = tuple(tensors[0]) if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors
    inputs, arrow, out = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(tensors):
        raise RuntimeError(
            f"einsum: the equation '{equation}' has {len(terms)} operands, but {len(tensors)} were given."
        )
    spare = "".join([label for label in string.ascii_letters if label not in equation])
    counts = [x.dim() - len(term) + 3 if "..." in term else 0 for x, term in zip(tensors, terms, strict=True)]
    dots = spare[: max(counts)]
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, counts, strict=True)]
    if any(len(term) != x.dim() for x, term in zip(tensors, terms, strict=True)):
        raise RuntimeError(
            f"einsum: the equation '{equation}' does not fit the shapes {[tuple(x.shape) for x in tensors]}."
        )
    if any(label not in inputs for label in out.replace("...", "")):
        raise RuntimeError(f"einsum: the output of '{equation}' has a label that no operand has.")
    once = "".join(sorted([label for label in inputs if label.isalpha() and inputs.count(label) == 1]))
    return _contract(list(zip(tensors, terms, strict=True)), out.replace("...", dots) if arrow else dots + once)


@rule("matmul bmm __matmul__", torch.linalg.matmul)
def matmul(func: Function, input: Tensor, other: Any = None, *, mat2: Any = None) -> Tensor:
    other = mat2 if other is None else other
    if involves_blocks(input, other):
        return block_matmul(input, other)
    shared_matrix = not isinstance(other, RaggedTensor) and other.dim() in (1, 2)
    if shared_matrix and isinstance(input, RaggedTensor) and input._dim < input._data.dim():
        return like(input, unwrap(input) @ other)
    if input.dim() == 0 or other.dim() == 0:
        raise RuntimeError("matmul: both operands must have at least one dim.")
    shared = string.ascii_uppercase[: max(input.dim(), other.dim(), 2) - 2]
    left = shared[len(shared) - input.dim() + 2 :] + "ik" if input.dim() > 1 else "k"
    right = shared[len(shared) - other.dim() + 2 :] + "kj" if other.dim() > 1 else "k"
    inner = [x.shape[labels.index("k")] for x, labels in ((input, left), (other, right))]
    if not (
        isinstance(input, RaggedTensor) and isinstance(other, RaggedTensor) and left[input._dim] == "k"
    ) and not expected(inner[0] == inner[1]):
        raise RuntimeError(f"matmul: shapes {tuple(input.shape)} and {tuple(other.shape)} cannot be multiplied.")
    return _contract([(input, left), (other, right)], shared + "i" * (input.dim() > 1) + "j" * (other.dim() > 1))


@rule("__rmatmul__")
def reversed_matmul(func: Function, input: Tensor, other: Tensor) -> Tensor:
    return matmul(func, other, input)
