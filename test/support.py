"""Inputs and comparisons that the tests share."""

import contextlib
import itertools
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import strategies as st

import torch_ragged
from torch_ragged._extension import _C

DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
        *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
        *("complex32", "complex64", "complex128"),
    )
]
# One of each element width.
WIDTHS = [torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]

lengths_lists = st.lists(st.sampled_from([0, 0, 1, 1, 2, 3, 5, 17, 40]), max_size=40)
row_shapes = st.sampled_from([(), (), (1,), (3,), (4,), (33,), (2, 3), (0,), (2, 1, 4)])
layouts = st.sampled_from(["contiguous", "contiguous", "reversed", "gaps", "shifted", "expanded"])


@contextlib.contextmanager
def emulated(blocks=2, capability=0, backwards=True):
    """CPU tensors take the CUDA code's path. A strided launch gets at most so many `blocks`."""
    if not hasattr(_C, "emulate_grid") and os.environ.get("TORCH_RAGGED_EMULATOR") != "1":
        pytest.skip("this build has no emulator; `make test` builds one")
    _C.emulate_grid(blocks, capability, backwards)
    try:
        yield
    finally:
        _C.emulate_grid(0)


def make(shape, dtype=torch.float32, device="cpu", layout="contiguous"):
    """Small random whole numbers, laid out in memory as `layout` says."""
    shape = tuple(shape)

    def fresh(*size):
        return torch.randint(0 if dtype == torch.bool else 1, 2 if dtype == torch.bool else 100, size).to(device, dtype)

    if layout == "reversed":
        return fresh(*shape[::-1]).permute(tuple(reversed(range(len(shape)))))
    if layout == "gaps":
        return fresh(*(2 * n for n in shape))[tuple(slice(None, None, 2) for _ in shape)]
    if layout == "shifted":
        return fresh(torch.Size(shape).numel() + 1)[1:].view(shape)
    if layout == "expanded":
        return fresh(*(1 if d % 2 == 0 else n for d, n in enumerate(shape))).expand(shape)
    return fresh(*shape)


def offsets_of(lengths, device="cpu", dtype=torch.int64):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=device, dtype=dtype)


@st.composite
def batches(draw, dtypes=WIDTHS, lengths=lengths_lists, rows=row_shapes):
    """A function from a device to (values, offsets, items)."""
    sizes, row, dtype, layout = draw(lengths), draw(rows), draw(st.sampled_from(dtypes)), draw(layouts)
    index_dtype = draw(st.sampled_from([torch.int64, torch.int32]))

    def build(device):
        values = make((sum(sizes), *row), dtype, device, layout)
        return values, offsets_of(sizes, device, index_dtype), list(values.split(sizes)) if sizes else []

    return build


def padded_reference(items, like, fill=0, width=None, side="right"):
    width = max(map(len, items), default=0) if width is None else width
    padded = torch.full((len(items), width, *like.shape[1:]), fill, dtype=like.dtype, device=like.device)
    for line, item in zip(padded, items, strict=True):
        kept = item[:width]
        line.narrow(0, 0 if side == "right" else width - len(kept), len(kept)).copy_(kept)
    return padded


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_bytes(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_same(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


def check_gradients(function, *inputs):
    assert torch.autograd.gradcheck(function, inputs, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, inputs, nondet_tol=1e-12)


def leaf(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def run_python(code, **environment):
    """Runs `code` in a new process, which can import the tests."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600, env=environment)


def padded_size(x, dim):
    """For a dense operand, which is cut to each item."""
    return getattr(x, "padded_shape", x.shape)[dim]


def unpacked(result):
    """Its tensors in a flat list, with a batch as its items."""
    if isinstance(result, list | tuple):
        return [tensor for part in result for tensor in unpacked(part)]
    return [] if result is None else list(result.unbind()) if torch_ragged.is_nested(result) else [result]


def assert_same_training(actual, expected, inputs, tolerance=1e-8):
    """Compares two results, and the gradients of one weighted sum of each."""
    results = unpacked(actual), unpacked(expected)
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance, equal_nan=True)
    inputs, weights = list(inputs), [torch.randn_like(y) if y.requires_grad else None for y in results[1]]
    if inputs and any(weight is not None for weight in weights):
        losses = [sum((y * w).sum() for y, w in zip(ys, weights, strict=True) if w is not None) for ys in results]
        wanted = torch.autograd.grad(losses[1], inputs, materialize_grads=True, retain_graph=True)
        torch.testing.assert_close(
            torch.autograd.grad(losses[0], inputs, materialize_grads=True), wanted, atol=tolerance, rtol=tolerance
        )


def each_alone(function, *columns):
    """The function on each item as a dense batch of one."""
    return [function(*[x[None] for x in items])[0] for items in zip(*columns, strict=True)]
