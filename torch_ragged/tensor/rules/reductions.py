"""Reductions. Over the ragged dim they give a dense tensor, and over the whole batch they count real rows only."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..history import unwrap, wrap
from ..layout import each, max_length, wrapped_dim
from ..registry import Function, rule, unsupported
from ..type import RaggedTensor
from .pointwise import pointwise


def _norm(rows: Tensor, offsets: Tensor, order: float) -> Tensor:
    size = rows.abs()
    if order in (math.inf, -math.inf):
        return ops.amax(size, offsets, 0) if order > 0 else ops.amin(size, offsets)
    if order == 0:
        return ops.sum(size != 0, offsets).to(size.dtype)
    total = ops.sum(size.to(torch.promote_types(size.dtype, torch.float32)) ** order, offsets)
    return _root(total, order).to(size.dtype)


def _root(x: Tensor, order: float) -> Tensor:
    """With torch's gradient at 0, which is 0."""
    return x ** (1 / order) if order < 0 else (x.masked_fill(x == 0, 1) ** (1 / order)).masked_fill(x == 0, 0)


def _per_item(name: str, rows: Tensor, offsets: Tensor, options: dict[str, Any]) -> Any:
    if options.get("dtype") is not None:
        return _per_item(name, rows.to(options["dtype"]), offsets, options | {"dtype": None}).to(options["dtype"])
    if name in ("var", "std", "var_mean", "std_mean"):
        variance = ops.var(rows, offsets, options["correction"])
        spread = variance if name.startswith("var") else _root(variance, 2)
        return (spread, ops.mean(rows, offsets)) if name.endswith("_mean") else spread
    if name in ("max", "min"):
        return getattr(torch.return_types, name)(getattr(ops, name)(rows, offsets))
    if name in ("argmax", "argmin"):
        return getattr(ops, name[3:])(rows.detach(), offsets)[1]
    if name in ("nansum", "nanmean"):
        total = ops.sum(rows.masked_fill(rows.isnan(), 0), offsets)
        return total if name == "nansum" else total / ops.sum(~rows.isnan(), offsets)
    if name == "aminmax":
        return torch.return_types.aminmax((ops.amin(rows, offsets), ops.amax(rows, offsets)))
    if name == "count_nonzero":
        return ops.sum(rows != 0, offsets)
    if name == "vector_norm":
        return _norm(rows, offsets, options["ord"])
    return getattr(ops, name)(rows, offsets)


def reduced(name: str, x: RaggedTensor, dim: Any, keepdim: bool, options: dict[str, Any]) -> Any:
    """``name`` is that of a function in torch or torch.linalg, and ``options`` are its keyword arguments."""
    dense = torch.linalg.vector_norm if name == "vector_norm" else getattr(torch, name)
    values, rank, ragged_dim, single = unwrap(x), x.dim(), x._dim, not isinstance(dim, list | tuple)
    if name in ("any", "all") and not single and len(dim) == 0:  # these reduce nothing, where the others reduce all
        return wrap(dense(values, ()), x._offsets, max_length(x), ragged_dim)
    if dim is None or (not single and len(dim) == 0):
        result = dense(values, list(range(rank - 1))) if name == "logsumexp" else dense(values, **options)
        return each(result, lambda part: part.reshape([1] * rank)) if keepdim else result
    dims = sorted([wrapped_dim(d, rank) for d in ([dim] if single else dim)])
    if len(set(dims)) != len(dims):
        raise RuntimeError(f"{name}: a dim appears more than once in {tuple(dim)}.")
    if 0 in dims and ragged_dim not in dims:
        raise unsupported(name, "over the batch without the ragged dim")
    if 0 in dims or ragged_dim not in dims:
        inner = dims[0] - 1 if single else [d - 1 for d in dims if d != 0]
        result = dense(values, dim=inner, **(options | {"keepdim": True} if keepdim else options))
        if 0 in dims:
            return each(result, lambda part: part[None]) if keepdim else result
        place = ragged_dim if keepdim else ragged_dim - len([d for d in dims if d < ragged_dim])
        return each(result, lambda part: wrap(part, x._offsets, max_length(x), place))

    # Dense dims that are reduced too become more rows.
    others, offsets = [d for d in dims if d != ragged_dim], x._offsets
    if others or ragged_dim != 1:
        values = values.movedim([d - 1 for d in (ragged_dim, *others)], list(range(len(dims)))).flatten(0, len(others))
        offsets = offsets.long() * math.prod([x.shape[d] for d in others]) if others else offsets
    result = _per_item(name, values, offsets, options)
    return (
        each(result, lambda part: part.reshape([1 if d in dims else x.shape[d] for d in range(rank)]))
        if keepdim
        else result
    )


@rule("sum mean prod nansum nanmean amax amin aminmax argmax argmin any all logsumexp count_nonzero")
def reduce(
    func: Function,
    input: RaggedTensor,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Any:
    name = func.__name__.removeprefix("special_")
    return reduced(name, input, dim, keepdim, {} if dtype is None else {"dtype": dtype})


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
    return reduced(func.__name__, input, dim, keepdim, {"correction": correction})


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
    return reduced("vector_norm", x, dim, keepdim, {"ord": ord} if dtype is None else {"ord": ord, "dtype": dtype})


@rule("", torch.linalg.norm)
def linalg_norm(
    func: Function, input: RaggedTensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if ord not in (None, "fro") and not isinstance(dim, int) and len(dim or ()) != 1:
        raise unsupported(func, "as a matrix norm")
    return norm(func, input, ord, dim, keepdim, None, dtype)
