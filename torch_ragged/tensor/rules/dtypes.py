"""Other dtypes and devices, and complex numbers."""

from typing import Any

import torch
from torch import Tensor

from ..aliasing import as_view, view_of
from ..arguments import mapped
from ..batch import Batch, is_ragged, unwrap, wrap
from ..checks import known_contiguous
from ..errors import unsupported
from ..length import Length
from ..registry import Function, getters, rule
from ..strides import has_format, of_format, with_levels
from ..type import RaggedTensor


@rule("to type type_as cpu cuda bfloat16 bool byte cdouble cfloat chalf char double float half int long short")
def convert(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = mapped(lambda x: x._rows if is_ragged(x) else x, (args, kwargs))
    if not is_ragged(input):
        return func(input, *args, **kwargs)
    memory_format = kwargs.pop("memory_format", None)
    rows = unwrap(input)
    result = func(rows, *args, **kwargs)
    if not isinstance(result, Tensor):
        return result
    if result is rows and memory_format in (torch.channels_last, torch.channels_last_3d):
        # Unlike contiguous(), it looks at the order of all dims, and allows gaps.
        result = rows if of_format(None, input) == of_format(memory_format, input) else rows.clone()
    return input if result is rows else with_levels(wrap(result, input._structure), of_format(memory_format, input))


@rule("as_tensor")
def as_tensor(func: Function, data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    if not is_ragged(data):
        raise unsupported(func, "of a list")
    return convert(Tensor.to, data, device=device, dtype=dtype)


@rule("contiguous")
def contiguous(func: Function, input: RaggedTensor, memory_format: Any = None) -> RaggedTensor:
    levels = of_format(memory_format or torch.contiguous_format, input)
    is_view = has_format(input, memory_format)
    if is_view and (levels is not None or is_contiguous(func, input)):
        return input
    if levels is not None:
        return with_levels(wrap(unwrap(input).clone(), input._structure), levels)

    def packed(batch: Batch) -> Batch:
        return Batch.of_values(batch.values().clone(memory_format=torch.contiguous_format), batch.structure)

    # Only our rows are out of order, where dense code would return the tensor itself.
    return view_of(input, packed) if is_view else packed(Batch.of(input)).result()


@rule("is_contiguous")
def is_contiguous(func: Function, input: RaggedTensor, memory_format: Any = torch.contiguous_format) -> bool:
    return memory_format == torch.contiguous_format and known_contiguous(Batch(input._rows, input._structure).values())


@rule("pin_memory")
def pin_memory(func: Function, input: RaggedTensor) -> RaggedTensor:
    structure = input._structure
    pinned = {
        dim: Length.of_offsets(length.items, length.offsets(input.device).pin_memory(), length.padded, length.total)
        for dim, length in zip(structure.dims, structure.lengths, strict=True)
    }
    return wrap(unwrap(input).pin_memory(), structure.with_levels(structure.dims, pinned))


@rule("share_memory_ record_stream")
def on_all_parts(func: Function, input: RaggedTensor, *args: Any) -> RaggedTensor | None:
    for length in input._structure.lengths:
        func(length.offsets(input.device), *args)
    return None if func(input._rows, *args) is None else input


@rule("real imag conj resolve_conj resolve_neg view_as_real view_as_complex", *getters("real imag"))
def complex_view(func: Function, input: RaggedTensor) -> RaggedTensor:
    if func is torch.view_as_complex and input._structure.leading == input.dim():
        raise unsupported(func, "on the ragged dim")
    rows = unwrap(input)
    if (result := func(rows)) is rows:
        return input
    if func.__name__.startswith("resolve"):
        return wrap(result, input._structure)
    return as_view(input, Batch(result, input._structure))


def view_as_dtype(func: Function, input: RaggedTensor, dtype: torch.dtype) -> RaggedTensor:
    if dtype.itemsize != input.dtype.itemsize and input._structure.leading == input.dim():
        raise unsupported(func, "of the ragged dim as a dtype of another width")
    return view_of(input, lambda batch: batch.with_rows(batch.rows.view(dtype)))
