"""Other dtypes, devices and forms, and questions about the values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ..._private import is_compiling
from ...ops._common import Number, Side
from ..checks import expected, known
from ..history import own_alias, unwrap, wrap
from ..layout import batch_first, like, listed, max_length, rows_dim, rows_of, total_rows
from ..registry import RULES, Function, rule, unsupported
from ..type import RaggedTensor

PRINTED_ITEMS, PRINTED_ELEMENTS = 6, 60


@rule(
    "to type type_as cpu cuda pin_memory contiguous "
    "bfloat16 bool byte cdouble cfloat chalf char double float half int long short"
)
def convert(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    args = [a._data if isinstance(a, RaggedTensor) else a for a in args]  # type: ignore[assignment]
    kwargs = {name: a._data if isinstance(a, RaggedTensor) else a for name, a in kwargs.items()}
    if not isinstance(input, RaggedTensor):
        return func(input, *args, **kwargs)
    values = unwrap(input)
    result = func(values, *args, **kwargs)
    if not isinstance(result, Tensor):
        return result
    if result is values:
        return input
    offsets = input._offsets
    if func is Tensor.pin_memory:
        offsets = offsets.pin_memory()
    elif offsets.device != result.device:
        offsets = offsets.to(result.device, non_blocking=result.is_cuda)
    return wrap(result, offsets, max_length(input), input._dim)


@rule(
    "numel nelement is_contiguous is_pinned is_shared is_conj is_neg data_ptr storage_offset item is_nonzero __bool__"
)
@rule("new_empty new_full new_ones new_tensor new_zeros")
def ask_values(func: Function, input: RaggedTensor, *args: Any, **kwargs: Any) -> Any:
    return func(input._data, *args, **kwargs)


@rule("", Tensor.nbytes.__get__)  # type: ignore[attr-defined]
def nbytes(func: Function, input: RaggedTensor) -> int:
    return input._data.nbytes


@rule("share_memory_ record_stream")
def on_both_parts(func: Function, input: RaggedTensor, *args: Any) -> RaggedTensor | None:
    func(input._data, *args)
    return None if func(input._offsets, *args) is None else input


@rule("values")
def values(func: Function, input: RaggedTensor) -> Tensor:
    return own_alias(unwrap(input))


@rule("to_padded_tensor", torch.nested.to_padded_tensor)
def to_padded_tensor(
    func: Any,
    input: RaggedTensor,
    padding: Number,
    output_size: Sequence[int] | None = None,
    *,
    side: Side = "right",
    truncate: bool = False,
) -> Tensor:
    shape, dim = input.shape, input._dim
    size = shape if output_size is None else output_size
    if dim == 0 and len(size) > 1:
        size = [size[1], size[0], *size[2:]]
        return to_padded_tensor(func, batch_first(input), padding, size, side=side, truncate=truncate).transpose(0, 1)
    if len(size) != len(shape) or not all(
        d == dim or expected(size[d] >= (0 if truncate else shape[d])) for d in range(len(shape))
    ):
        raise RuntimeError(f"to_padded_tensor: output_size {tuple(size)} does not hold the shape {tuple(shape)}.")
    if isinstance(dim, tuple):
        if side != "right" or truncate:
            raise unsupported("to_padded_tensor", "with several ragged dims and side or truncate")
        first = min(dim)
        padded = ops.pad_blocks(
            unwrap(input).movedim(-1, first - 1), input._offsets, first - 1, [size[d] for d in dim], padding
        )
        padded = padded.movedim(list(range(first, first + len(dim))), dim).contiguous()
    else:
        padded = ops.to_padded(rows_of(input), input._offsets, padding, size[dim], side=side, truncate=truncate)
        padded = padded if dim == 1 else padded.movedim(1, dim).contiguous()
    if output_size is None:
        return padded
    extra = [amount for d in reversed(range(len(shape))) for amount in (0, size[d] - padded.shape[d])]
    return padded if all(known(amount == 0) for amount in extra) else ops.constant_pad_nd(padded, extra, padding)


@rule("tolist")
def tolist(func: Function, input: RaggedTensor) -> list[Any]:
    items = input._data.detach().cpu().split(input._offsets.diff().tolist(), input._dim - 1) if input.shape[0] else ()
    return list(map(Tensor.tolist, items))


@rule("__array__ __dlpack__")
def refuse(func: Function, *args: Any, **kwargs: Any) -> None:
    raise unsupported(func)


RULES.update(dict.fromkeys((Tensor.numpy, Tensor.apply_, Tensor.map_, Tensor.map2_), refuse))  # not for the docs' table


@rule("__repr__ __format__")
def describe(func: Function, input: RaggedTensor, *_: Any, **__: Any) -> str:
    data, count, dim = input._data, input.shape[0], input._dim
    header = f"shape={tuple(input.shape)}, ragged_dim={input.ragged_dim}, dtype={input.dtype}"
    header += f", device='{input.device}'" * (not data.is_cpu) + ", requires_grad=True" * input.requires_grad
    if dim == 0 or data.is_meta or type(data) is not Tensor or is_compiling():
        return f"RaggedTensor(..., {header})"
    half = PRINTED_ITEMS // 2
    shown = range(count) if count <= PRINTED_ITEMS else [*range(half), None, *range(count - half, count)]
    items, lengths = [], []
    for i in shown:
        item = None if i is None else input._rules[Tensor.__getitem__](func, like(input, data.detach()), i)
        items.append("..." if item is None else _printed(item))
        lengths.append("..." if item is None else " x ".join(str(item.shape[d - 1]) for d in sorted(listed(dim))))
    body = "".join(f"  {item},\n" for item in items)
    return f"RaggedTensor([\n{body}], lengths=[{', '.join(lengths)}], {header})"


def _printed(item: Tensor) -> str:
    numbers = item.cpu().resolve_conj().resolve_neg()
    numbers = numbers.to(torch.cdouble if item.is_complex() else torch.double if item.is_floating_point() else None)
    return np.array2string(
        numbers.numpy(), precision=4, separator=", ", threshold=PRINTED_ELEMENTS, edgeitems=2, prefix="  "
    )


@rule("", RaggedTensor.with_values)
def with_values(func: Function, input: RaggedTensor, values: Tensor) -> RaggedTensor:
    along = rows_dim(input)
    total = input._data.shape[along]
    if (
        isinstance(values, RaggedTensor)
        or (values.dim() != along + 1 if isinstance(input._dim, tuple) else values.dim() <= along)
        or not expected(values.shape[along] == total)
    ):
        raise ValueError(
            f"with_values: expected a dense tensor of size {total} on dim {along}, but got shape {tuple(values.shape)}."
        )
    return wrap(own_alias(values), input._offsets.to(values.device), max_length(input), input._dim)


@rule("", RaggedTensor.positions)
def positions(func: Function, input: RaggedTensor) -> RaggedTensor:
    return wrap(ops.positions(input._offsets, total_rows(input)), input._offsets, max_length(input), 1)
