"""Normalisation. Batch norm counts all real rows of the batch, and the others each item's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ..batch import Batch, first_structure, is_ragged, unwrap, widened_by_autocast, wrap
from ..checks import expected
from ..errors import Refused, unsupported
from ..length import Length
from ..operands import Frame
from ..registry import Function, rule
from ..type import RaggedTensor
from .nn import channels_second, check_shared, from_channels_second
from .pointwise import calculate
from .reductions import reduce_to_batch


def _standardised(batch: Batch, dims: list[int], eps: float, centre: bool = True) -> Batch:
    """Each item on its own, over ``dims``."""
    dtype = widened_by_autocast(batch.rows).dtype
    wide = batch.with_rows(batch.rows.to(torch.promote_types(dtype, torch.float32)))

    def mean(x: Batch) -> Batch:
        dense = [d for d in dims if x.is_dense(d)]
        ragged = [d for d in dims if d not in dense]
        if ragged:
            x = _without_nan_of_empty(reduce_to_batch("mean", x, ragged, True), batch, ragged)
        return reduce_to_batch("mean", x, dense, True) if dense else x

    if centre:
        wide = calculate(torch.sub, wide, mean(wide))
    square = mean(wide.with_rows(wide.rows.square()))
    result = calculate(torch.mul, wide, square.with_rows((square.rows + eps).rsqrt()))
    return result.with_rows(result.rows.to(dtype))


def _without_nan_of_empty(means: Batch, batch: Batch, dims: list[int]) -> Batch:
    """An empty item's nan would reach no row, but would reach the gradients."""
    count = batch.structure.with_levels(dims).count.on(means.rows.device)
    is_empty = Frame.of(means).rows_of_number(count == 0)
    return means.with_rows(means.rows.masked_fill(is_empty, 1))


def _affine(batch: Batch, weight: Tensor | None, bias: Tensor | None, shape: Any = None) -> RaggedTensor:
    dtype = batch.rows.dtype
    for operation, parameter in ((torch.mul, weight), (torch.add, bias)):
        if parameter is not None:
            batch = calculate(operation, batch, parameter if shape is None else parameter.view(shape))
    return batch.results(batch.rows.to(dtype))


def _normalised_dims(func: Function, batch: Batch, shape: Any) -> list[int]:
    dims = list(range(batch.dim() - len(shape), batch.dim()))
    fault = RuntimeError(
        f"{func.__name__}: normalized_shape {tuple(shape)} does not fit the shape {tuple(batch.sizes())}."
    )
    if len(shape) > batch.dim() or batch.structure.batch_dim in dims:
        raise fault
    for own, size in zip(batch.sizes()[dims[0] :], shape, strict=True):
        if type(own) is Length and type(size) is Length:
            own.require_same(size)
        elif type(own) is Length or type(size) is Length:
            if not (own.is_all(size) if type(own) is Length else size.is_all(own)):
                raise fault
        elif not expected(own == size):
            raise fault
    return dims


def _is_within_rows(input: Any, shape: Any, *parameters: Any) -> bool:
    shared = type(input) is RaggedTensor and RaggedTensor not in map(type, parameters)
    return shared and len(shape) <= input.dim() - input._structure.leading and Length not in map(type, shape)


@rule("layer_norm", takes_lengths=True)
def layer_norm(
    func: Function,
    input: RaggedTensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> RaggedTensor:
    if _is_within_rows(input, normalized_shape, weight, bias):
        return wrap(torch.layer_norm(unwrap(input), normalized_shape, weight, bias, eps), input._structure)
    check_shared(func, input)
    batch = Batch.of(input)
    return _affine(_standardised(batch, _normalised_dims(func, batch, normalized_shape), float(eps)), weight, bias)


@rule("rms_norm", takes_lengths=True)
def rms_norm(
    func: Function, input: RaggedTensor, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> RaggedTensor:
    if _is_within_rows(input, normalized_shape, weight):
        return wrap(torch.rms_norm(unwrap(input), normalized_shape, weight, eps), input._structure)
    check_shared(func, input)
    batch = Batch.of(input)
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else float(eps)
    return _affine(
        _standardised(batch, _normalised_dims(func, batch, normalized_shape), eps, centre=False), weight, None
    )


def _group_norm_of_rows(batch: Batch, groups: int, weight: Any, bias: Any, eps: float) -> RaggedTensor:
    """Where a row is just the channels: two reductions, and one pass that scales and shifts."""
    dtype, offsets = widened_by_autocast(batch.rows).dtype, batch.offsets()
    rows = batch.rows.flatten(1).to(torch.promote_types(dtype, torch.float32))
    is_empty = (offsets.diff() == 0)[:, None]  # its nan would reach no row, but would reach the gradients
    means, variances = (
        x.masked_fill(is_empty, 1).unflatten(1, (groups, -1))
        for x in (ops.mean(rows, offsets), ops.var(rows, offsets, 0))
    )
    mean = means.mean(2, keepdim=True)
    factor = ((variances + (means - mean).square()).mean(2, keepdim=True) + eps).rsqrt().expand_as(means).flatten(1)
    factor = factor if weight is None else factor * weight.to(rows.dtype).view(factor.shape[1:])
    summand = -mean.expand_as(means).flatten(1) * factor
    summand = summand if bias is None else summand + bias.to(rows.dtype).view(factor.shape[1:])
    return batch.results(ops.scale_items(rows, offsets, factor, summand).to(dtype).view(batch.rows.shape))


@rule("", F.group_norm)
def group_norm(
    func: Function, input: RaggedTensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> RaggedTensor:
    check_shared(func, input, weight, bias)
    batch = Batch.of(input)
    channels_second(func, batch)
    structure, channels = batch.structure, batch.structure.rows_dim(1)
    if structure.batch_dim:
        raise unsupported(func, "unless the batch is dim 0")
    if structure.dims and batch.rows.shape[1:].numel() == input.shape[1] > 0:
        return _group_norm_of_rows(batch, num_groups, weight, bias, eps)
    groups = Batch(batch.rows.unflatten(channels, (num_groups, -1)), structure.inserted(1))
    rows = _standardised(groups, list(range(2, groups.dim())), eps).rows.flatten(channels, channels + 1)
    return _affine(batch.with_rows(rows), weight, bias, [-1] + [1] * (input.dim() - 2))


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
) -> Tensor:
    if not use_input_stats:
        return batch_norm(F.batch_norm, input, running_mean, running_var, weight, bias, False, momentum, eps)
    check_shared(func, input, running_mean, running_var)
    result = group_norm(func, input, input.shape[1], weight, bias, eps)
    if running_mean is not None:  # as in a dense batch, they follow the mean of the items' statistics
        batch, dims = Batch.of(input), list(range(2, input.dim()))
        with torch.no_grad():
            for running, name in ((running_mean, "mean"), (running_var, "var")):
                options: dict[str, Any] = {"correction": 1} if name == "var" else {}
                each = reduce_to_batch(name, batch, dims, **options)
                running.lerp_(
                    channels_second(func, each).transpose(0, 1).flatten(1).mean(1).to(running.dtype), momentum
                )
    return result


def spans_the_batch(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call of a batch or instance norm takes or updates statistics of all items together."""
    if func is F.instance_norm:
        running_mean = args[1] if len(args) > 1 else kwargs.get("running_mean")
        return kwargs.get("use_input_stats", True) and running_mean is not None and not is_ragged(running_mean)
    return bool(args[5] if len(args) > 5 else kwargs.get("training"))


BATCH_NORMS = F.batch_norm, torch.batch_norm, F.instance_norm


@rule("batch_norm")
def batch_norm(func: Function, input: RaggedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """Each row is a sample."""
    batch = Batch.of(input) if is_ragged(input) else None
    if batch is None or any(map(is_ragged, (*args, *kwargs.values()))) or (batch.dim() > 1 and not batch.is_dense(1)):
        if first_structure(input, *args, *kwargs.values()).hidden and spans_the_batch(func, (input, *args), kwargs):
            raise Refused("In training, batch norm needs parameters and a number of channels that all items share.")
        raise unsupported(func, "with ragged parameters or channels (transpose to (B, C, ...) first)")
    samples = channels_second(func, batch)
    if samples.dim() == 3 and samples.shape[2] == 1:  # as (rows, channels), torch takes its kernel for channels last
        return from_channels_second(batch, func(samples.squeeze(2), *args, **kwargs).unsqueeze(2))
    return from_channels_second(batch, func(samples, *args, **kwargs))
