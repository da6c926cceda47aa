"""Layers. Those that work on the last dims run on the values as they are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checks import expected
from ..history import unwrap
from ..layout import from_rows, like, operand, rows_of
from ..registry import Function, rule, unsupported
from ..type import RaggedTensor
from .pointwise import in_place, pointwise
from .reductions import reduced, vector_norm
from .shape import broadcast_tensors, unflatten


def _check_ragged(func: Function, input: Any, weight: Tensor) -> None:
    if not isinstance(input, RaggedTensor) or isinstance(weight, RaggedTensor):
        raise unsupported(func, "with ragged parameters")


@rule("linear")
def linear(func: Function, input: RaggedTensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _check_ragged(func, input, weight)
    if input._dim < input._data.dim():
        return like(input, func(unwrap(input), weight, bias))
    raise unsupported(func, "on the ragged dim")


@rule("embedding")
def embedding(func: Function, input: Any, weight: Any, *args: Any, **kwargs: Any) -> RaggedTensor:
    if isinstance(input, RaggedTensor):
        return like(input, func(unwrap(input), weight, *args, **kwargs))
    return like(weight, func(input, unwrap(weight), *args, **kwargs))  # torch.embedding takes the table first


@rule("one_hot")
def one_hot(func: Function, tensor: RaggedTensor, num_classes: int = -1) -> RaggedTensor:
    return like(tensor, func(unwrap(tensor), num_classes))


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
    _check_ragged(func, input, weight)
    if offsets is not None or input.dim() != 2:
        raise ValueError(
            f"embedding_bag: a ragged input must be (B, T), without offsets, but has shape {tuple(input.shape)}."
        )
    options |= {"include_last_offset": True, "per_sample_weights": operand(input, per_sample_weights)}
    return func(unwrap(input), weight, input._offsets.to(input.dtype), **options)


def _standardised(x: RaggedTensor, dims: list[int], eps: float, centre: bool = True) -> RaggedTensor:
    """Each item on its own, over ``dims``, which include the ragged one."""
    wide = like(x, unwrap(x).to(torch.promote_types(x.dtype, torch.float32)))
    if centre:
        wide = pointwise(torch.sub, wide, reduced("mean", wide, dims, True, {}))
    square = reduced("mean", pointwise(torch.square, wide), dims, True, {})
    # An empty item's nan would reach no row, but would reach the gradients.
    return like(x, unwrap(pointwise(torch.mul, wide, (square.masked_fill(_is_empty(x), 1) + eps).rsqrt())).to(x.dtype))


def _is_empty(x: RaggedTensor) -> Tensor:
    return (x._offsets.diff() == 0).view(-1, *[1] * (x.dim() - 1))


def _affine(x: RaggedTensor, weight: Tensor | None, bias: Tensor | None, shape: Any) -> RaggedTensor:
    x = x if weight is None else pointwise(torch.mul, x, weight.view(shape))
    return x if bias is None else pointwise(torch.add, x, bias.view(shape))


def _normalised_dims(func: Function, x: RaggedTensor, shape: Any) -> list[int]:
    dims = list(range(x.dim() - len(shape), x.dim()))
    if len(shape) >= x.dim() or not all(expected(x.shape[d] == size) for d, size in zip(dims, shape, strict=True)):
        raise RuntimeError(f"{func.__name__}: normalized_shape {tuple(shape)} does not fit the shape {tuple(x.shape)}.")
    return dims


@rule("layer_norm")
def layer_norm(
    func: Function,
    input: RaggedTensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> RaggedTensor:
    if len(normalized_shape) < input.dim() - input._dim:
        return like(input, F.layer_norm(unwrap(input), normalized_shape, weight, bias, eps))
    return _affine(
        _standardised(input, _normalised_dims(func, input, normalized_shape), eps), weight, bias, normalized_shape
    )


@rule("rms_norm")
def rms_norm(
    func: Function, input: RaggedTensor, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> RaggedTensor:
    if len(normalized_shape) < input.dim() - input._dim:
        return like(input, F.rms_norm(unwrap(input), normalized_shape, weight, eps))
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    return _affine(
        _standardised(input, _normalised_dims(func, input, normalized_shape), eps, centre=False),
        weight,
        None,
        normalized_shape,
    )


def _channel_shape(func: Function, x: RaggedTensor) -> list[int]:
    if x._dim == 1:
        raise unsupported(func, "with the ragged dim as channels (transpose to (B, C, T) first)")
    return [-1] + [1] * (x.dim() - 2)


@rule("", F.group_norm)
def group_norm(
    func: Function, input: RaggedTensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> RaggedTensor:
    shape = _channel_shape(func, input)
    groups = unflatten(func, input, 1, (num_groups, -1))
    return _affine(
        like(input, unwrap(_standardised(groups, list(range(2, groups.dim())), eps)).flatten(0, 1)), weight, bias, shape
    )


@rule("", F.instance_norm)
def instance_norm(
    func: Function,
    input: RaggedTensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> RaggedTensor:
    if not use_input_stats:
        return batch_norm(F.batch_norm, input, running_mean, running_var, weight, bias, False, momentum, eps)
    if running_mean is not None:
        raise unsupported(func, "that updates running statistics")
    return group_norm(func, input, input.shape[1], weight, bias, eps)


@rule("", F.batch_norm)
def batch_norm(func: Function, input: RaggedTensor, *args: Any, **kwargs: Any) -> RaggedTensor:
    """Each row is a sample, with the channels as its first dim."""
    _channel_shape(func, input)
    return from_rows(input, func(rows_of(input), *args, **kwargs))


@rule("prelu")
def prelu(func: Function, input: RaggedTensor, weight: Tensor) -> RaggedTensor:
    if weight.numel() == 1:
        return like(input, func(unwrap(input), weight))
    return batch_norm(func, input, weight)


@rule("", F.dropout1d)
def drop_channels(
    func: Function, input: RaggedTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> RaggedTensor:
    _channel_shape(func, input)
    keep = F.dropout(input._data.new_ones(input.shape[0], input.shape[1], *[1] * (input.dim() - 2)), p, training)
    return in_place(Tensor.mul_, input, keep) if inplace else pointwise(torch.mul, input, keep)


@rule("normalize")
def normalize(
    func: Function, input: RaggedTensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> RaggedTensor:
    return pointwise(torch.div, input, _at_least(vector_norm(func, input, p, dim, True), eps), out=out)


def _at_least(x: Tensor, low: float) -> Tensor:
    return pointwise(torch.clamp_min, x, low) if isinstance(x, RaggedTensor) else x.clamp_min(low)


@rule("cosine_similarity")
def cosine_similarity(func: Function, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (normalize(func, x, 2, dim, eps) for x in broadcast_tensors(func, x1, x2))
    return reduced("sum", pointwise(torch.mul, a, b), dim, False, {})
