"""New tensors, in the shape of a batch or from a length."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import has_numbers, leaves, mapped, with_plain_numbers
from ..batch import Batch, is_ragged, wrap
from ..blocks import coordinates, per_row
from ..checks import known
from ..errors import unsupported
from ..length import Length, Size, at_least
from ..number import Items, Number
from ..registry import Function, rule
from ..sizes import LowerLength, given_sizes
from ..strides import of_format, with_levels
from ..structure import Structure
from ..type import RaggedTensor


def structure_for(name: str, items: Items, sizes: list[Size]) -> tuple[Structure, list[int]]:
    """That of one item with these sizes, and the shape of its rows."""
    sizes = [size.one() if type(size) is LowerLength else size for size in sizes]
    lengths = {d: size.as_size(name) for d, size in enumerate(sizes) if type(size) is Length}
    structure = Structure(items, tuple(lengths.values()), tuple(lengths), None)
    return structure, [structure.total, *[size for size in sizes if not isinstance(size, Length)]]


def _leaf(rows: Tensor, structure: Structure, requires_grad: bool) -> RaggedTensor:
    return wrap(rows.requires_grad_() if requires_grad else rows, structure)


@rule("empty_like zeros_like ones_like full_like rand_like randn_like randint_like")
def new_like(
    func: Function, input: RaggedTensor, *args: Any, requires_grad: bool = False, layout: Any = None, **kwargs: Any
) -> Tensor:
    if layout not in (None, torch.jagged, torch.strided) or any(map(is_ragged, args)):
        raise unsupported(func, f"with layout {layout} or a ragged value")
    levels = of_format(kwargs.pop("memory_format", None), input)
    return with_levels(_leaf(func(input._rows, *args, **kwargs), input._structure, requires_grad), levels)


def _sizes_and_rest(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    """Also gives a function that makes the same call with other sizes."""
    if "size" in kwargs:
        return list(kwargs.pop("size")), lambda *first, size: func(*first, *args, size=size, **kwargs)
    place = next((i for i, arg in enumerate(args) if isinstance(arg, list | tuple)), None)
    if place is None:
        return given_sizes(args, {}), lambda *first, size: func(*first, size, **kwargs)
    return list(args[place]), lambda *first, size: func(*first, *args[:place], size, *args[place + 1 :], **kwargs)


def _refuse_others(func: Function, sizes: list[Any], arguments: Any) -> None:
    """Only the sizes may differ by item."""
    differing = [leaf for leaf in leaves(arguments) if isinstance(leaf, Number) or is_ragged(leaf)]
    if len(differing) > len([size for size in sizes if type(size) is Length]):
        raise unsupported(func, "with a value that differs by item")


def noise_for_batch(func: Function, sizes: list[Any], options: dict[str, Any]) -> Tensor:
    """torch.distributions draws in the shape of its parameters, with the batch first."""
    items = next(size for size in sizes if type(size) is Length).items
    if type(sizes[0]) is Length or not known(sizes[0] == items.count):
        raise unsupported("sampling", "with a sample_shape")
    structure, shape = structure_for(func.__name__, items, sizes[1:])
    return wrap(func(shape, **options), structure.with_batch(0))


def new_for_items(func: Function, items: Items, args: tuple[Any, ...], kwargs: dict[str, Any], *first: Any) -> Tensor:
    """A tensor of its own for each of the hidden ``items``."""
    if func in (torch.full, Tensor.new_full) and len(args) == 2 and type(args[1]) is Length:
        zeros = Batch.of(new_for_items(func, items, (args[0], 0), kwargs | {"requires_grad": False}, *first))
        each: Any = per_row(args[1], zeros.structure, zeros.rows)
        rows = zeros.rows.copy_(each.view(-1, *[1] * (zeros.rows.dim() - 1)))
        return _leaf(rows, zeros.structure, kwargs.get("requires_grad", False))
    given, kwargs = (args, kwargs), dict(kwargs)
    requires_grad = kwargs.pop("requires_grad", False)
    sizes, make = _sizes_and_rest(func, args, kwargs)
    _refuse_others(func, sizes, given)
    structure, shape = structure_for(func.__name__, items, sizes)
    return _leaf(make(*first, size=shape), structure, requires_grad)


def _items_of(arguments: Any) -> Items:
    found = next(leaf for leaf in leaves(arguments) if isinstance(leaf, Number) or is_ragged(leaf))
    return found.items if isinstance(found, Number) else found._structure.items


@rule("empty zeros ones full rand randn randint", takes_lengths=True)
def new(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    items = _items_of((args, kwargs))
    if not items.hidden:
        raise unsupported(func)
    return new_for_items(func, items, args, kwargs)


@rule("new_empty new_zeros new_ones new_full", takes_lengths=True)
def new_from(func: Function, input: Any, *args: Any, **kwargs: Any) -> Tensor:
    items, like = _items_of((input, args, kwargs)), input._rows if is_ragged(input) else input
    if items.hidden:
        return new_for_items(func, items, args, kwargs, like)
    sizes, make = _sizes_and_rest(func, args, dict(kwargs))
    if has_numbers(sizes) and type(sizes[0]) is not Length and known(sizes[0] == items.count):
        structure, shape = structure_for(func.__name__, items, sizes[1:])
        return wrap(make(like, size=shape), structure.with_batch(0))
    args, kwargs = with_plain_numbers(func, (args, kwargs))
    return func(like, *args, **kwargs)


@rule("tensor scalar_tensor new_tensor", takes_lengths=True)
def from_data(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    if func is Tensor.new_tensor:
        like, *args = args  # type: ignore[assignment]
        if not has_numbers(args) and not any(map(is_ragged, leaves(args))):
            return func(like._rows, *args, **kwargs)
        kwargs = {"dtype": like.dtype, "device": like.device} | kwargs
    items, parts = _items_of(args), list(leaves(args[0]))
    if not items.hidden or any(isinstance(part, Tensor) for part in parts) or kwargs.get("requires_grad"):
        raise unsupported(func, "of tensors")
    stand_in = mapped(lambda x: (0.0 if isinstance(x, float) else 0) if isinstance(x, Number) else x, args[0])
    one = (torch.tensor if func is Tensor.new_tensor else func)(stand_in, **kwargs)
    columns = [
        x.on(one.device).to(one.dtype) if isinstance(x, Number) else one.flatten()[i].expand(items.count)
        for i, x in enumerate(parts)
    ]
    return Batch(torch.stack(columns, 1).view(items.count, *one.shape), Structure(items, batch_dim=None)).result()


@rule("arange", takes_lengths=True)
def arange(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    named = {name: kwargs.pop(name) for name in ("start", "end", "step") if name in kwargs}
    names = ("end",) if len(args) == 1 and "end" not in named else ("start", "end", "step")
    bounds = {"start": 0, "step": 1} | dict(zip(names, args, strict=False)) | named
    start, end, step = bounds["start"], bounds["end"], bounds["step"]
    is_real = any(isinstance(x, float) for x in (start, end, step))
    start, step = (int(x) if type(x) is float and x.is_integer() else x for x in (start, step))
    if not all(isinstance(x, int | torch.SymInt) for x in (start, end, step)) or type(step) is Length or step == 0:
        raise unsupported(func, "with other bounds than whole numbers")
    items, span = _items_of((start, end)), end - start if step > 0 else start - end
    if type(span) is not Length or not items.hidden or kwargs.get("requires_grad"):
        raise unsupported(func)
    length = (span.as_size("arange") + (abs(step) - 1)) // abs(step)
    structure, one = Structure(items, (at_least(length, 0),), (0,), None), func(0.0 if is_real else 0, **kwargs)
    rows = coordinates(structure, 0, one) * step + per_row(start, structure, one)
    result = Batch(rows.to(one.dtype), structure)
    count = length.common_value() if type(start) is Length else None  # as in arange(T, T + 3), whose size is plain
    result = result if count is None else result.narrowed(count)
    return wrap(result.rows, result.structure)


@rule("eye", takes_lengths=True)
def eye(func: Function, n: Size, m: Size | None = None, **kwargs: Any) -> Tensor:
    sizes = [n, n if m is None else m]
    if not all(type(size) is Length and size.items.hidden for size in sizes) or kwargs.get("requires_grad"):
        raise unsupported(func)
    (structure, _), one = structure_for("eye", _items_of(sizes), sizes), func(0, **kwargs)
    return wrap((coordinates(structure, 0, one) == coordinates(structure, 1, one)).to(one.dtype), structure)
