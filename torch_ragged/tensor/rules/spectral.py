"""Fourier transforms: of dense dims, of each item at its own length, and of the frames of each clip."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..batch import Batch, is_ragged, widened_on_cpu
from ..checks import expected, listed
from ..errors import unsupported
from ..keys import indexed
from ..operands import Frame
from ..registry import Function, rule
from ..type import RaggedTensor
from .along import along, item_dim
from .convolution import frames
from .dense_dims import rows_dim
from .joining import extended, padded_along

_KINDS = "fft", "ifft", "rfft", "irfft", "hfft", "ihfft"


def _transformed(func: Function, rows: Tensor, *args: Any) -> Tensor:
    if expected(rows.shape[0] >= 1):
        return func(rows, *args)
    return func(torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])]), *args)[:0]  # MKL refuses an empty batch


def _along_items(func: Function, batch: Batch, dims: list[int], size: Any, norm: Any) -> Tensor:
    """Where some of ``dims`` are ragged."""
    kind = func.__name__.removeprefix("fft_").rstrip("2n")
    is_real = batch.rows.dtype in (torch.float32, torch.float64)
    if (
        kind not in ("fft", "ifft", "rfft")
        or size is not None
        or not (is_real or (batch.rows.is_complex() and kind != "rfft"))
    ):
        raise unsupported(func, f"of {batch.rows.dtype} along a ragged dim, or with a size,")
    if norm not in (None, "backward", "forward", "ortho") or len(set(dims)) < len(dims):
        raise RuntimeError(f"{func.__name__}: norm is {norm!r} and the dims are {dims}.")
    is_inverse = kind == "ifft"
    power = 0.5 if norm == "ortho" else float((norm == "forward") != is_inverse)
    batch = batch.with_rows(batch.rows.to(batch.rows.dtype.to_complex()))
    for dim in dims:
        if batch.is_dense(dim):
            transform = torch.fft.ifft if is_inverse else torch.fft.fft
            batch = batch.with_rows(_transformed(transform, batch.rows, None, batch.structure.rows_dim(dim), norm))
            continue
        length = batch.structure.length(dim)
        length.require(length.each > 0, f"{func.__name__}: an item is empty")
        batch = along(batch, dim, lambda rows, offsets: ops.fft(rows, offsets, is_inverse))
        if power:
            divisor = Frame.of(batch).rows_of_number(length.on(batch.rows.device).double() ** power)
            parts = torch.view_as_real(batch.rows)  # a complex division would turn inf into nan
            batch = batch.with_rows(torch.view_as_complex(parts / divisor.to(parts.dtype)[..., None]))
    return (indexed(batch, dims[-1], slice(batch.size(dims[-1]) // 2 + 1)) if kind == "rfft" else batch).result()


@rule("", *(getattr(torch.fft, kind) for kind in _KINDS))
def on_one_dim(func: Function, input: RaggedTensor, n: int | None = None, dim: int = -1, norm: Any = None) -> Tensor:
    batch = Batch.of(input)
    if not batch.is_dense(dim := item_dim(func, input, dim)):
        return _along_items(func, batch, [dim], n, norm)
    return batch.results(_transformed(func, batch.rows, n, rows_dim(func, batch, dim), norm))


@rule("", *(getattr(torch.fft, kind + rank) for kind in _KINDS for rank in "2n"))
def on_several_dims(func: Function, input: RaggedTensor, s: Any = None, dim: Any = None, norm: Any = None) -> Tensor:
    batch = Batch.of(input)
    count = 2 if func.__name__.endswith("2") else input.dim() if s is None else len(listed(s))
    dims = [item_dim(func, input, d) for d in (range(-count, 0) if dim is None else listed(dim))]
    if not all(map(batch.is_dense, dims)):
        return _along_items(func, batch, dims, s, norm)
    return batch.results(_transformed(func, batch.rows, s, [rows_dim(func, batch, d) for d in dims], norm))


@rule("", torch.fft.fftshift, torch.fft.ifftshift)
def shift(func: Function, input: RaggedTensor, dim: Any = None) -> Tensor:
    batch = Batch.of(input)
    dims = [rows_dim(func, batch, d) for d in (range(input.dim() or 1) if dim is None else listed(dim))]
    return batch.results(func(batch.rows, dims))


@rule("stft")
def stft(
    func: Function,
    input: RaggedTensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """Each frame is a signal of its own to torch's function, which has just one frame for it."""
    if not is_ragged(input) or is_ragged(window) or align_to_window is not None or not 1 <= input.dim() <= 2:
        raise unsupported(func, "of anything but (B, T), or with align_to_window or a ragged window,")
    batch, time = Batch.of(input), input.dim() - 1
    if batch.structure.batch_dim == time or set(batch.structure.dims) - {time}:
        raise unsupported(func, "unless time is the last dim")
    batch = batch.with_rows(widened_on_cpu(batch.rows))
    if center and pad_mode == "constant":
        batch = padded_along(batch, time, n_fft // 2, n_fft // 2, 0)
    elif center:
        batch = extended(batch, time, n_fft // 2, n_fft // 2, pad_mode)
    framed = frames(batch, time, n_fft, n_fft // 4 if hop_length is None else hop_length)
    options = n_fft, n_fft, win_length, window, False, pad_mode, normalized, onesided, return_complex
    spectra = _transformed(torch.stft, framed.rows.flatten(0, -2), *options).select(2, 0)
    result = framed.with_rows(spectra.unflatten(0, framed.rows.shape[:-1]))
    return result.moved(time + 1, time).result()
