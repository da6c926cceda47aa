"""Functions that are a line or two of others, and so serve whatever those serve."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._private import as_plain_tensors, with_rules
from ..batch import autocasts_on_cpu, for_autocast, is_ragged, widened_on_cpu
from ..checks import listed, wrapped_dim, wrapped_dims
from ..errors import unsupported
from ..registry import Function, functions_named, rule
from .creation import arange


def composed(names: str, *others: Any) -> Function:
    """Registers a function that calls torch on RaggedTensors as a user would."""

    def register(body: Function) -> Function:
        @functools.wraps(body)
        def call(func: Function, *args: Any, **kwargs: Any) -> Any:
            if kwargs.pop("out", None) is not None:
                raise unsupported(func, "with out=")
            with with_rules():
                return body(func, *args, **kwargs)

        rule(names, *others, takes_lengths=True)(call)
        return body

    return register


_VIEWS = "diagonal expand narrow permute select split split_with_sizes squeeze t transpose unbind unfold unsqueeze"


@composed(" ".join(f"{name}_copy" for name in _VIEWS.split()) + " alias_copy detach_copy view_copy")
def copy_of_view(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    name = func.__name__.removesuffix("_copy")
    result = input if name == "alias" else getattr(input, "reshape" if name == "view" else name)(*args, **kwargs)
    return result.clone() if isinstance(result, Tensor) else tuple(part.clone() for part in result)


def _at_least(x: Tensor, rank: int) -> Tensor:
    x = x[(None,) * (min(rank, 2) - x.dim())] if x.dim() < min(rank, 2) else x
    return x[..., None] if x.dim() < rank else x


@composed("atleast_1d atleast_2d atleast_3d")
def at_least(func: Function, *given: Any) -> Any:
    tensors = listed(given[0]) if len(given) == 1 else given
    results = tuple(_at_least(x, int(func.__name__[-2])) for x in tensors)
    return results[0] if isinstance(given[0], Tensor) and len(given) == 1 else results


@composed("hstack vstack row_stack dstack column_stack")
def stack_on_own_dim(func: Function, tensors: Sequence[Tensor]) -> Tensor:
    if func.__name__ == "column_stack":
        return torch.cat([x if x.dim() > 1 else x.reshape(-1, 1) for x in tensors], 1)
    rank = {"hstack": 1, "dstack": 3}.get(func.__name__, 2)
    tensors = [_at_least(x, rank) for x in tensors]
    return torch.cat(tensors, {1: int(tensors[0].dim() > 1), 2: 0, 3: 2}[rank])


@composed("hsplit vsplit dsplit")
def split_on_own_dim(func: Function, input: Tensor, how: Any) -> Any:
    dim, rank = {"hsplit": (int(input.dim() > 1), 1), "vsplit": (0, 2), "dsplit": (2, 3)}[func.__name__]
    if input.dim() < rank or (not isinstance(how, list | tuple) and input.shape[dim] % how != 0):
        raise RuntimeError(f"{func.__name__}: a tensor of shape {tuple(input.shape)} cannot be split into {how}.")
    return input.tensor_split(how, dim)


@composed("unsafe_chunk unsafe_split")
def split_unchecked(func: Function, input: Tensor, how: int, dim: int = 0) -> Any:
    return getattr(input, func.__name__.removeprefix("unsafe_"))(how, dim)


@composed("fliplr flipud")
def flip_own_dim(func: Function, input: Tensor) -> Tensor:
    if input.dim() <= (dim := int(func.__name__ == "fliplr")):
        raise RuntimeError(f"{func.__name__}: the input has only {input.dim()} dims.")
    return input.flip(dim)


@composed("rot90")
def rot90(func: Function, input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    first, second = wrapped_dims("rot90", dims, input.dim())
    flipped = input.flip([[], [second], [first, second], [first]][k % 4])
    return flipped.transpose(first, second) if k % 2 else flipped


def _with_part(input: Tensor, src: Tensor, part_of: Function) -> Tensor:
    if not is_ragged(input):
        raise unsupported("scattering", "into a dense tensor")
    result = input.clone()
    part = part_of(result)
    if part.dim() != src.dim() or any(a != b for a, b in zip(part.shape, src.shape, strict=True)):
        raise RuntimeError(f"src must have the shape {tuple(part.shape)}, but has {tuple(src.shape)}.")
    part.copy_(src)
    return result


@composed("select_scatter")
def select_scatter(func: Function, input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return _with_part(input, src, lambda x: x.select(dim, index))


@composed("slice_scatter")
def slice_scatter(
    func: Function, input: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    key = (slice(None),) * wrapped_dim(dim, input.dim()) + (slice(start, end, step),)
    return _with_part(input, src, lambda x: x[key])


@composed("diagonal_scatter")
def diagonal_scatter(
    func: Function, input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    return _with_part(input, src, lambda x: x.diagonal(offset, dim1, dim2))


@composed("dist")
def dist(func: Function, input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(input - other, p)


@composed("trace")
def trace(func: Function, input: Tensor) -> Tensor:
    if input.dim() != 2:
        raise RuntimeError(f"trace: expected a matrix, but got {input.dim()} dims.")
    return widened_on_cpu(input).diagonal().sum()


@composed("trapezoid trapz cumulative_trapezoid")
def trapezoid(func: Function, y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    dim = wrapped_dim(dim, y.dim())
    if y.dtype == torch.bool or (x is not None and (x.dtype == torch.bool or x.dim() not in (1, y.dim()))):
        raise unsupported(func, "of bools, or with an x of another rank,")
    before, is_cumulative = (slice(None),) * dim, func.__name__.startswith("cumulative")
    if x is None and not is_cumulative:  # torch's formula, in which only the ends can overflow
        return (y.sum(dim) - (y[(*before, slice(1))] + y[(*before, slice(-1, None))]).sum(dim) * 0.5) * dx
    if x is not None:
        x = x[(None,) * dim + (slice(None),) + (None,) * (y.dim() - 1 - dim)] if x.dim() < y.dim() else x
    heights = y[(*before, slice(1, None))] + y[(*before, slice(None, -1))]
    areas = heights * (dx / 2) if x is None else heights * x.diff(dim=dim) / 2
    return areas.cumsum(dim) if is_cumulative else areas.sum(dim)


@composed("", torch.linalg.vecdot)
def vecdot(func: Function, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    x, y = for_autocast(x), for_autocast(y)
    if x.dtype != y.dtype or not (x.is_floating_point() or x.is_complex()):
        raise RuntimeError(f"vecdot: expected one floating-point dtype, but got {x.dtype} and {y.dtype}.")
    return (x.conj() * y).sum(dim, dtype=x.dtype)


@composed("vdot")
def vdot(func: Function, input: Tensor, other: Tensor) -> Tensor:
    return torch.dot(input.conj(), other)


@composed("tensordot")
def tensordot(func: Function, a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    if isinstance(dims, Tensor) or (isinstance(dims, int) and not 0 <= dims <= min(a.dim(), b.dim())):
        raise unsupported(func, f"with dims={dims}")
    pairs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    own, other = (wrapped_dims("tensordot", list(each), x.dim()) for each, x in zip(pairs, (a, b), strict=True))
    first, second = list(range(a.dim())), list(range(a.dim(), a.dim() + b.dim()))
    for i, j in zip(own, other, strict=True):
        second[j] = i
    kept = [label for label in first + second if label not in own]
    if not kept and autocasts_on_cpu(a):  # torch then calls dot, which autocast leaves alone
        with torch.autocast("cpu", enabled=False):
            return torch.einsum(a, first, b, second, kept)
    return torch.einsum(a, first, b, second, kept)


@composed("inner")
def inner(func: Function, input: Tensor, other: Tensor) -> Tensor:
    if input.dim() == 0 or other.dim() == 0:
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise RuntimeError(f"inner: the last dims of {tuple(input.shape)} and {tuple(other.shape)} differ.")
    return tensordot(func, input, other, ([-1], [-1]))


@composed("meshgrid")
def meshgrid(func: Function, *given: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    tensors = listed(given[0]) if len(given) == 1 else list(given)
    if any(x.dim() != 1 or x.dtype != tensors[0].dtype for x in tensors) or indexing not in (None, "ij", "xy"):
        raise unsupported(func, "other than of vectors with one dtype")
    dims = list(range(len(tensors)))
    dims[:2] = dims[:2][::-1] if indexing == "xy" else dims[:2]
    sizes = [tensors[d].shape[0] for d in dims]
    lines = [
        x[(None,) * d + (slice(None),) + (None,) * (len(dims) - 1 - d)] for x, d in zip(tensors, dims, strict=True)
    ]
    return tuple(line.expand(sizes) for line in lines)


@composed("linspace")
def linspace(func: Function, start: Any, end: Any, steps: Any, *, dtype: Any = None, **options: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if (
        not dtype.is_floating_point
        or any(isinstance(x, Tensor | complex) for x in (start, end))
        or options.get("requires_grad")
    ):
        raise unsupported(func, "other than between real numbers")
    with as_plain_tensors():
        places = arange(torch.arange, steps, dtype=torch.float64, **options)
    # As torch rounds: one step in the result's dtype, taken from the nearer end.
    first, last, gaps = (torch.zeros_like(places).add(x).to(dtype) for x in (start, end, torch.sym_max(steps - 1, 1)))
    step, is_early = ((last - first) / gaps).double(), places < torch.sym_max(steps // 2, 1)
    return torch.where(is_early, first.addcmul(step, places), last.addcmul(step, places - (steps - 1))).to(dtype)


@composed("", F.gumbel_softmax)
def gumbel_softmax(
    func: Function, logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    soft = ((logits - torch.empty_like(logits).exponential_().log()) / tau).softmax(dim)
    if not hard:
        return soft
    return torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) - soft.detach() + soft


@composed("masked_scatter")
def masked_scatter(func: Function, input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if not is_ragged(input) or not input._structure.hidden or mask.dtype != torch.bool or source.dtype != input.dtype:  # type: ignore[attr-defined]
        raise unsupported(func, "outside per_item, or with these dtypes,")
    input, mask = torch.broadcast_tensors(input, mask)
    ranks = (mask.flatten().cumsum(0) * mask.flatten()).view_as(mask)
    return torch.where(mask, F.pad(source.flatten(), (1, 0))[ranks], input)


@composed("take")
def take(func: Function, input: Tensor, index: Tensor) -> Tensor:
    if (is_ragged(input) and not input._structure.hidden) or index.dtype != torch.int64:  # type: ignore[attr-defined]
        raise unsupported(func, "across the batch")
    return input.flatten()[index]


@composed("_is_all_true _is_any_true")
def is_true(func: Function, input: Tensor) -> Tensor:
    """torch.distributions checks its arguments by these."""
    return input.all() if "all" in func.__name__ else input.any()


@composed("msort")
def msort(func: Function, input: Tensor) -> Tensor:
    return input.sort(dim=0).values


@composed("", *functions_named("native_layer_norm"))
def native_layer_norm(
    func: Function, input: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    if input.dtype not in (torch.float32, torch.float64):
        raise unsupported(func, f"of {input.dtype}")
    result = F.layer_norm(input, shape, weight, bias, eps)
    variance, mean = torch.var_mean(input.detach(), list(range(-len(shape), 0)), correction=0, keepdim=True)
    return result, mean, (variance + eps).rsqrt()
