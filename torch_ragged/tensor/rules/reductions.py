"""Reductions. Over a ragged dim they work within each item, and over the whole batch they count real rows only."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..batch import Batch, each_tensor, unwrap, widened_by_autocast, wrap_new
from ..blocks import with_last
from ..checks import wrapped_dims
from ..errors import unsupported
from ..registry import Function, rule
from ..reshaping import reshaped
from ..type import RaggedTensor
from .pointwise import pointwise

_ONE_OPERATOR: dict[str, Function] = {"sum": ops.sum, "mean": ops.mean, "amax": ops.amax, "amin": ops.amin}
_WIDENED_BY_AUTOCAST = ("sum", "prod", "logsumexp", "vector_norm")


def _norm(rows: Tensor, offsets: Tensor, order: float) -> Tensor:
    size = rows.abs()
    if not size.is_floating_point():
        raise RuntimeError(f"a norm needs a floating-point or complex tensor, but got {rows.dtype}.")
    if order in (math.inf, -math.inf):
        return ops.amax(size, offsets, 0) if order > 0 else ops.amin(size, offsets)
    if order == 0:
        return ops.sum(torch.linalg.vector_norm(size[..., None], 0, -1), offsets)
    wide = size.to(torch.promote_types(size.dtype, torch.float32))
    is_zero = wide == 0  # with torch's gradient there, which is 0
    powers = (
        wide**order
        if order >= 1
        else (wide.masked_fill(is_zero, 1) ** order).masked_fill(is_zero, 0 if order > 0 else math.inf)
    )
    return _root(ops.sum(powers, offsets), order).to(size.dtype)


def _root(x: Tensor, order: float) -> Tensor:
    """With torch's gradient at 0, which is 0."""
    return x ** (1 / order) if order < 0 else (x.masked_fill(x == 0, 1) ** (1 / order)).masked_fill(x == 0, 0)


def _deviation(rows: Tensor, offsets: Tensor, correction: float) -> Tensor:
    """The variance needs twice the range of exponents."""
    wide = torch.float32 if rows.dtype == torch.float16 else torch.promote_types(rows.dtype, torch.float64)
    return _root(ops.var(rows.to(wide), offsets, correction), 2).to(rows.dtype.to_real())


def _of_lines(name: str, rows: Tensor, offsets: Tensor, options: dict[str, Any]) -> Any:
    if (dtype := options.get("dtype")) is not None:
        result = _of_lines(name, rows.to(dtype), offsets, options | {"dtype": None})
        return result if name == "vector_norm" else result.to(dtype)
    if name in ("var", "std", "var_mean", "std_mean"):
        if not (rows.is_floating_point() or rows.is_complex()):
            raise RuntimeError(f"{name} needs a floating-point or complex tensor, but got {rows.dtype}.")
        spread = (ops.var if name.startswith("var") else _deviation)(rows, offsets, options["correction"])
        return (spread, ops.mean(rows, offsets)) if name.endswith("_mean") else spread
    if name in ("max", "min"):
        return getattr(torch.return_types, name)(getattr(ops, name)(rows, offsets))
    if name in ("argmax", "argmin"):
        return getattr(ops, name[3:])(rows.detach(), offsets)[1]
    if name in ("nansum", "nanmean"):
        total = ops.sum(rows[..., None].nansum(-1), offsets)
        return total if name == "nansum" else total / ops.sum(~rows.isnan(), offsets)
    if name == "aminmax":
        return torch.return_types.aminmax((ops.amin(rows, offsets), ops.amax(rows, offsets)))
    if name == "count_nonzero":
        return ops.sum(rows != 0, offsets)
    if name == "vector_norm":
        return _norm(rows, offsets, options["ord"])
    return getattr(ops, name)(rows, offsets)


def _dense(name: str) -> Function:
    return torch.linalg.vector_norm if name == "vector_norm" else getattr(torch, name)


def reduced(name: str, batch: Batch, dims: list[int], keepdim: bool = False, **options: Any) -> tuple[Any, Batch]:
    """Over ``dims``, which do not include the batch. Gives the new rows, and a batch with their structure.

    ``name`` is that of a function in torch or torch.linalg, and ``options`` are its keyword arguments.
    """
    structure = batch.structure
    ragged = [d for d in structure.dims if d in dims]
    if not ragged:
        rows_dims = [structure.rows_dim(d) for d in dims]
        options |= {"keepdim": True} if keepdim else {}
        rows = _dense(name)(batch.rows, dim=rows_dims[0] if len(dims) == 1 else rows_dims, **options)
        return rows, Batch(batch.rows, structure if keepdim else structure.removed(dims))
    batch = with_last(batch, ragged)
    for dim in dims:  # dense dims that are reduced too become more rows
        batch = batch.widened(dim)
    rows = (
        widened_by_autocast(batch.rows, name == "prod")
        if name in _WIDENED_BY_AUTOCAST and not options.get("dtype")
        else batch.rows
    )
    rows = _of_lines(name, rows, batch.structure.line_offsets(len(dims), rows.device), options)
    if not keepdim:
        return rows, Batch(batch.rows, batch.structure.removed(dims))
    kept = batch.structure.with_levels([d for d in batch.structure.dims if d not in dims])
    for dim in sorted(dims):
        rows = each_tensor(rows, lambda part, dim=dim: part.unsqueeze(kept.rows_dim(dim)))
    return rows, Batch(batch.rows, kept)


def reduce_to_batch(name: str, batch: Batch, dims: list[int], keepdim: bool = False, **options: Any) -> Batch:
    """For the reductions with one result."""
    rows, model = reduced(name, batch, dims, keepdim, **options)
    return model.with_rows(rows)


def _over_the_batch(name: str, batch: Batch, dims: list[int], keepdim: bool, options: dict[str, Any]) -> Any:
    structure = batch.structure
    if not set(structure.dims) <= set(dims):
        raise unsupported(name, "over the batch without all ragged dims")
    rows_dims = [0, *[structure.rows_dim(d) for d in dims if batch.is_dense(d)]]
    result = _dense(name)(batch.rows, dim=rows_dims, **options)
    shape = [1 if d in dims else size for d, size in enumerate(batch.sizes())]
    return each_tensor(result, lambda part: part.reshape(shape).clone()) if keepdim else result


def _over_everything(name: str, batch: Batch, keepdim: bool, options: dict[str, Any]) -> Any:
    structure, rank = batch.structure, batch.dim()
    if name in ("argmax", "argmin"):  # they count in the order of the shape
        if structure.batch_dim:
            raise unsupported(name, "without a dim, unless the batch is dim 0,")
        batch = reshaped(batch.item(), [-1]).with_batch(structure.batch_dim)
    if structure.batch_dim is not None:
        result = _dense(name)(batch.rows, *[list(range(batch.rows.dim()))] * (name == "logsumexp"), **options)
        return each_tensor(result, lambda part: part.reshape([1] * rank).clone()) if keepdim else result
    if name in ("prod", "aminmax") or rank == 0:  # these take one dim only
        batch = reshaped(batch, [-1])
    rows, model = reduced({"max": "amax", "min": "amin"}.get(name, name), batch, list(range(batch.dim())), **options)
    return model.results(each_tensor(rows, lambda part: part.view(-1, *[1] * rank)) if keepdim else rows)


def reduce_tensor(name: str, input: RaggedTensor, dim: Any, keepdim: bool, options: dict[str, Any]) -> Any:
    batch, no_dims = Batch.of(input), isinstance(dim, list | tuple) and len(dim) == 0
    if name in ("any", "all") and no_dims:  # these reduce nothing, where the others reduce all
        return batch.results(_dense(name)(batch.rows, ()))
    if dim is None or no_dims:
        return _over_everything(name, batch, keepdim, options)
    dims = wrapped_dims(name, dim, batch.dim())
    if batch.structure.batch_dim in dims:
        return _over_the_batch(name, batch, dims, keepdim, options)
    if batch.dim() == 0:
        batch, keepdim = batch.unsqueezed(0), False
    rows, model = reduced(name, batch, dims, keepdim, **options)
    return model.results(rows)


@rule("sum mean prod nansum nanmean amax amin aminmax argmax argmin any all logsumexp count_nonzero")
def reduce(func: Function, input: RaggedTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    name, structure = func.__name__.removeprefix("special_"), input._structure
    if name in _ONE_OPERATOR and type(dim) is int and structure.dims == (dim,) and not keepdim and dtype is None:
        rows = unwrap(input)  # the commonest calls, on which the general way would be most of the time
        if rows.is_cpu:
            return wrap_new(_ONE_OPERATOR[name](rows, structure.offsets(rows.device)), structure.removed((dim,)))
    return reduce_tensor(name, input, dim, keepdim, {} if dtype is None else {"dtype": dtype})


@rule("max min")
def extreme(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    if "other" in kwargs or (args and isinstance(args[0], Tensor)):
        return pointwise(func, input, *args, **kwargs)
    return reduce(func, input, *args, **kwargs)


@rule("var std var_mean std_mean")
def variance(
    func: Function,
    input: RaggedTensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = (0 if unbiased is False else 1) if correction is None else correction
    return reduce_tensor(func.__name__, input, dim, keepdim, {"correction": correction})


@rule("norm")
def norm(
    func: Function,
    input: RaggedTensor,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: Any = None,
) -> Tensor:
    if p == "nuc" or out is not None:
        raise unsupported(func, "with p='nuc' or out=")
    return vector_norm(func, input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@rule("", torch.linalg.vector_norm)
def vector_norm(
    func: Any, x: RaggedTensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    return reduce_tensor(
        "vector_norm", x, dim, keepdim, {"ord": ord} if dtype is None else {"ord": ord, "dtype": dtype}
    )


@rule("", torch.linalg.norm)
def linalg_norm(
    func: Function, input: RaggedTensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if ord not in (None, "fro") and not isinstance(dim, int) and len(dim or range(input.dim())) != 1:
        raise unsupported(func, "as a matrix norm")
    return norm(func, input, ord, dim, keepdim, None, dtype)
