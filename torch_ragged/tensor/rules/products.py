"""matmul, einsum and distances between the rows of an item."""

import string
from typing import Any

import torch
from torch import Tensor

from ..batch import Batch, autocasts_on_cpu, first_structure, for_autocast, is_ragged, unwrap, wrap_new
from ..checks import expected, known
from ..contraction import Term, contracted, summed_to
from ..errors import unsupported
from ..length import Length
from ..operands import Frame
from ..registry import Function, rule
from ..structure import Structure
from .pointwise import pointwise
from .shape import permuted

_LETTERS = string.ascii_letters[:-1]


def _as_term(x: Any, labels: str, batch_label: str, lengths: dict[str, Length], like: Structure) -> Term:
    """Without the batch dim. A dense tensor is cut to each item where it has a padded size."""
    if is_ragged(x):
        if x._structure.batch_dim is not None and labels[x._structure.batch_dim] != batch_label:
            raise unsupported("a product", "of batches whose batch dims do not meet")
        if not expected(x._structure.items.count == like.items.count):
            x._structure.count.require_same(like.count)
        return Term(Batch.of(x).item(), labels.replace(batch_label, "") if batch_label else labels)
    special = [d for d, label in enumerate(labels) if label == batch_label or label in lengths]
    term = Term(x, labels).without("".join([labels[d] for d in special if known(x.shape[d] == 1)]))
    if like.hidden or not any(label == batch_label or label in lengths for label in term.labels):
        return term
    labels = batch_label + term.labels.replace(batch_label, "")
    ragged = {d: lengths[label] for d, label in enumerate(labels) if label in lengths}
    structure = Structure(like.items, tuple(ragged.values()), tuple(ragged), 0)
    rows = Frame(structure, len(labels)).all_rows_of(term.arranged(labels))
    return Term(Batch(rows, structure).item(), labels[1:])


def contract(operands: list[tuple[Any, str]], out: str) -> Tensor:
    """einsum, with a letter for each dim."""
    like = first_structure(*[x for x, _ in operands])
    batch_label = ""
    lengths: dict[str, Length] = {}
    for x, labels in operands:
        if len(set(labels)) != len(labels) or len(set(out)) != len(out):
            raise unsupported("a product", "that repeats a label in one operand")
        if is_ragged(x):
            lengths |= {labels[d]: x._structure.length(d) for d in x._structure.dims}
            batch_label = batch_label or ("" if x._structure.batch_dim is None else labels[x._structure.batch_dim])
    if batch_label and batch_label not in out and any(label in out for label in lengths):
        raise unsupported("a product", "that sums over the batch and keeps a ragged dim")
    result, *others = [_as_term(x, labels, batch_label, lengths, like) for x, labels in operands]
    for done, term in enumerate(others, 1):
        needed = out + "".join([other.labels for other in others[done:]])
        result = contracted(result, term, "".join(dict.fromkeys(needed)))
    own = out.replace(batch_label, "") if batch_label else out
    batch = summed_to(result, own).arranged(own)
    if batch_label and batch_label not in out:
        return batch.rows.sum(0, dtype=batch.rows.dtype)
    return batch.with_batch(out.index(batch_label) if batch_label else None).result()


@rule("einsum")
def einsum(func: Function, equation: str, *tensors: Any) -> Tensor:
    tensors = tuple(tensors[0]) if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors
    spare = [label for label in _LETTERS if label not in equation]
    inputs, arrow, out = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(tensors):
        raise RuntimeError(
            f"einsum: the equation '{equation}' has {len(terms)} operands, but {len(tensors)} were given."
        )
    counts = [x.dim() - len(term) + 3 if "..." in term else 0 for x, term in zip(tensors, terms, strict=True)]
    dots = "".join(spare[: max(counts)])
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, counts, strict=True)]
    if any(len(term) != x.dim() for x, term in zip(tensors, terms, strict=True)):
        raise RuntimeError(
            f"einsum: the equation '{equation}' does not fit the shapes {[tuple(x.shape) for x in tensors]}."
        )
    if any(label not in inputs for label in out.replace("...", "")):
        raise RuntimeError(f"einsum: the output of '{equation}' has a label that no operand has.")
    once = "".join(sorted([label for label in inputs if label.isalpha() and inputs.count(label) == 1]))
    out = out.replace("...", dots) if arrow else dots + once
    if len(tensors) == 1 and sorted(out) == sorted(terms[0]) and len(set(out)) == len(out):  # a view
        return permuted(tensors[0], [terms[0].index(label) for label in out])
    sums_products = any(sum(label in term for term in terms) > 1 for label in "".join(terms) if label not in out)
    if not sums_products and autocasts_on_cpu(tensors[0]):  # torch then calls no matrix product
        with torch.autocast("cpu", enabled=False):
            return einsum(func, equation, *tensors)
    renamed = str.maketrans("Z", spare[-1])  # the contraction needs one letter for itself
    return contract(
        [(x, term.translate(renamed)) for x, term in zip(tensors, terms, strict=True)], out.translate(renamed)
    )


def lowered(x: Any) -> Tensor:
    """``for_autocast`` of a dense or a ragged tensor."""
    if not is_ragged(x):
        return for_autocast(x)
    rows = unwrap(x)
    return x if (low := for_autocast(rows)) is rows else wrap_new(low, x._structure)


def _size(x: Any, dim: int) -> Any:
    return x._structure.sizes(x._rows)[dim] if is_ragged(x) else x.shape[dim]


@rule("matmul bmm mm mv dot __matmul__", torch.linalg.matmul)
def matmul(func: Function, input: Any, other: Any = None, *, mat2: Any = None) -> Tensor:
    other = mat2 if other is None else other
    ranks = {"bmm": (3, 3), "mm": (2, 2), "mv": (2, 1), "dot": (1, 1)}.get(func.__name__)
    if 0 in (input.dim(), other.dim()) or ranks not in (None, (input.dim(), other.dim())):
        raise RuntimeError(f"{func.__name__} does not take tensors of {input.dim()} and {other.dim()} dims.")
    if func.__name__ in ("mv", "dot") and autocasts_on_cpu(input):  # it leaves these alone
        with torch.autocast("cpu", enabled=False):
            return matmul(func, input, other)
    if not is_ragged(other) and other.dim() <= 2 and input._structure.leading < input.dim():
        return wrap_new(unwrap(input) @ other, input._structure)
    shared = string.ascii_uppercase[: max(input.dim(), other.dim(), 2) - 2]
    left = shared[len(shared) - input.dim() + 2 :] + "ik" if input.dim() > 1 else "k"
    right = shared[len(shared) - other.dim() + 2 :] + "kj" if other.dim() > 1 else "k"
    inner = _size(input, -1), _size(other, right.index("k"))
    if type(inner[0]) is not Length or type(inner[1]) is not Length:
        sizes = [size.padded if type(size) is Length else size for size in inner]
        is_cut = not first_structure(input, other).hidden or Length not in map(type, inner)
        if not is_cut or not expected(sizes[0] == sizes[1]):
            raise RuntimeError(f"matmul: shapes {tuple(input.shape)} and {tuple(other.shape)} cannot be multiplied.")
    input, other = lowered(input), lowered(other)
    return contract([(input, left), (other, right)], shared + "i" * (input.dim() > 1) + "j" * (other.dim() > 1))


@rule("__rmatmul__")
def reversed_matmul(func: Function, input: Tensor, other: Tensor) -> Tensor:
    return matmul(torch.matmul, other, input)


@rule("outer ger")
def outer(func: Function, input: Tensor, vec2: Tensor) -> Tensor:
    if input.dim() != 1 or vec2.dim() != 1:
        raise RuntimeError(f"outer takes two vectors, but got tensors of {input.dim()} and {vec2.dim()} dims.")
    return pointwise(torch.mul, Batch.of(input).unsqueezed(1).result() if is_ragged(input) else input[:, None], vec2)


@rule("addmm baddbmm")
def add_product(
    func: Function, input: Tensor, *matrices: Tensor, beta: float = 1, alpha: float = 1, **named: Tensor
) -> Tensor:
    first, second = *matrices, *[named.pop(name) for name in ("mat1", "batch1", "mat2", "batch2") if name in named]
    if named:
        raise unsupported(func, f"with {next(iter(named))}")
    times = torch.mm if func.__name__ == "addmm" else torch.bmm
    result = matmul(times, first, second) if is_ragged(first) or is_ragged(second) else times(first, second)
    scaled = pointwise if is_ragged(result) else lambda operation, *operands: operation(*operands)
    result = result if alpha == 1 else scaled(torch.mul, result, alpha)
    if beta == 0 and is_ragged(result):  # it then ignores even a nan
        return result
    return pointwise(lambda x, y: (x + beta * y if beta else x + torch.zeros_like(y)).to(x.dtype), result, input)
