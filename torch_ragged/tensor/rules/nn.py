"""Layers. Those that work on the last dims run on the rows as they are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..aliasing import note_write, rows_to_write
from ..batch import Batch, is_ragged, unwrap, wrap, wrap_new
from ..errors import unsupported
from ..operands import Frame
from ..registry import Function, rule
from ..type import RaggedTensor
from .pointwise import pointwise
from .products import lowered, matmul
from .reductions import reduce_tensor, vector_norm
from .reshape import broadcast_tensors


def check_shared(func: Function, input: Any, *parameters: Any) -> None:
    if not is_ragged(input) or any(map(is_ragged, parameters)):
        raise unsupported(func, "with parameters that differ by item")


@rule("linear", takes_lengths=True)
def linear(func: Function, input: Any, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if type(weight) is RaggedTensor or type(bias) is RaggedTensor or input._structure.leading >= input.dim():
        if weight.dim() != 2 or not (is_ragged(weight) and weight._structure.hidden and is_ragged(input)):  # type: ignore[attr-defined]
            raise unsupported(func, "on a ragged dim, or with ragged parameters,")
        result = matmul(torch.matmul, input, Batch.of(weight).permuted([1, 0]).result())
        return result if bias is None else pointwise(torch.add, result, lowered(bias))
    rows = unwrap(input)
    return (wrap if rows.dim() == 2 else wrap_new)(func(rows, weight, bias), input._structure)


@rule("embedding")
def embedding(func: Function, input: Any, weight: Any, *args: Any, **kwargs: Any) -> RaggedTensor:
    ids, table = (weight, input) if func is torch.embedding else (input, weight)
    check_shared(func, ids, table)
    if ids._structure.hidden and (kwargs.get("scale_grad_by_freq") or (func is torch.embedding and any(args[1:2]))):
        raise unsupported(func, "with scale_grad_by_freq")
    operands = (table, unwrap(ids)) if func is torch.embedding else (unwrap(ids), table)
    return wrap_new(func(*operands, *args, **kwargs), ids._structure)


@rule("one_hot")
def one_hot(func: Function, tensor: RaggedTensor, num_classes: int = -1) -> RaggedTensor:
    if is_ragged(num_classes) or (tensor._structure.hidden and num_classes == -1):
        raise unsupported(func, "without num_classes")
    return wrap(func(unwrap(tensor), num_classes), tensor._structure)


@rule("", F.embedding_bag)
def embedding_bag(
    func: Function,
    input: RaggedTensor,
    weight: Tensor,
    offsets: None = None,
    *,
    per_sample_weights: Tensor | None = None,
    **options: Any,
) -> Tensor:
    check_shared(func, input, weight)
    batch = Batch.of(input)
    bags = batch.structure.removed([1]) if batch.structure.dims == (1,) else None
    if offsets is not None or input.dim() != 2 or bags is None or batch.rows.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"embedding_bag: a ragged input must be (B, T), without offsets, but has shape {tuple(input.shape)}."
        )
    if batch.structure.hidden and options.get("scale_grad_by_freq"):
        raise unsupported(func, "with scale_grad_by_freq")
    weights = None if per_sample_weights is None else Frame.of(batch).all_rows_of(per_sample_weights).flatten()
    options |= {"include_last_offset": True, "per_sample_weights": weights}
    result = func(batch.rows.flatten(), weight, batch.offsets().to(input.dtype), **options)
    return wrap_new(result[:, None] if bags.hidden else result, bags)


def channels_second(func: Function, batch: Batch) -> Tensor:
    """The rows as samples, with the channels as their dim 1."""
    if batch.dim() < 2 or not batch.is_dense(1):
        raise unsupported(func, "with a ragged dim or the batch as channels (transpose to (B, C, ...) first)")
    return batch.rows.movedim(batch.structure.rows_dim(1), 1)


def from_channels_second(batch: Batch, rows: Tensor) -> Tensor:
    return batch.results(rows.movedim(1, batch.structure.rows_dim(1)))


@rule("prelu")
def prelu(func: Function, input: RaggedTensor, weight: Tensor) -> Tensor:
    check_shared(func, input, weight)
    batch = Batch.of(input)
    if weight.numel() == 1:
        return batch.results(func(batch.rows, weight))
    return from_channels_second(batch, func(channels_second(func, batch), weight))


@rule("", F.dropout1d, F.dropout2d, F.dropout3d)
def drop_channels(
    func: Function, input: RaggedTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> RaggedTensor:
    if not training or p == 0:
        return input
    batch = Batch.of(input)
    channels_second(func, batch)
    if input.dim() != 2 + int(func.__name__[-2]) or 0 in batch.structure.dims:
        raise unsupported(func, f"of {input.dim()} dims")
    model = Batch(batch.rows, batch.structure.with_levels([]))
    shape = [size if d < 2 else 1 for d, size in enumerate(batch.sizes()) if d != batch.structure.batch_dim]
    keep = F.dropout(batch.rows.new_ones(batch.structure.items.count, *shape), p)
    keep = Frame.of(batch).rows_of(model.with_rows(keep))
    if not inplace:
        return batch.results(batch.rows * keep)
    rows_to_write(input).mul_(keep)
    return note_write(input)


@rule("normalize")
def normalize(
    func: Function, input: RaggedTensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> RaggedTensor:
    norm = vector_norm(func, input, p, dim, True)
    return pointwise(
        torch.div, input, pointwise(torch.clamp_min, norm, eps) if is_ragged(norm) else norm.clamp_min(eps), out=out
    )


@rule("cosine_similarity")
def cosine_similarity(func: Function, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (normalize(func, x, 2, dim, eps) for x in broadcast_tensors(func, x1, x2))
    return reduce_tensor("sum", pointwise(torch.mul, a, b), dim, False, {})
