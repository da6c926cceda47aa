"""Memory limits, threads, forks and long runs."""

import ctypes
import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from samples import SAMPLES, Inputs
from support import assert_same, offsets_of, run_python
from torch.utils.data import DataLoader

import torch_ragged as nested
from torch_ragged import ops

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses RLIMIT_AS, fork or /proc")
TOO_LARGE = """
import re, resource, pytest, torch
from torch_ragged import ops

def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

one, offsets, n = torch.ones(1), torch.tensor([0, 1]), 2**31
ops.to_padded(torch.ones(10**6), offsets * 10**6)  # starts the threads
resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + 2**30,) * 2)
before = status("VmHWM")
for call in [
    lambda: ops.to_padded(one, offsets, 0, n),
    lambda: ops.constant_pad_nd(one, [0, n]),
    lambda: ops.cat([one.expand(n), one]),
    lambda: ops.spread(one, offsets * n),
    lambda: ops.positions(offsets * n),
    lambda: ops.pad_items(one, offsets, n, 0),
    lambda: ops.pad_packed(one, offsets[1:], None, False, 0, n),
    lambda: ops.pad_blocks(one, torch.tensor([[1, 1]]), 0, [2**16, 2**16]),
    lambda: ops.matmul_blocks(*[torch.ones(1, 2**16)] * 2, torch.tensor([[2**16, 1, 2**16]])),
    lambda: ops.softmax(one.expand(n), offsets * n),
]:
    with pytest.raises(RuntimeError, match="allocate"):
        call()
assert status("VmHWM") - before < 2**25
assert ops.to_padded(one, offsets).tolist() == [[1]]
"""


@on_linux
def test_an_output_too_large_for_memory_raises_at_once():
    done = run_python(TOO_LARGE)
    assert done.returncode == 0, done.stderr


def every_operator(calls):
    with torch.no_grad():
        return [getattr(ops, name)(*arguments) for name, arguments in calls.items()]


@pytest.fixture
def calls():
    return {name: sample(Inputs(150, "cpu")) for name, sample in SAMPLES.items()}


def test_several_threads(calls):
    expected = every_operator(calls)
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(every_operator, [calls] * 8):
            assert_same(actual, expected)


@on_linux
def test_forked_workers_after_the_parent_has_run_threads(calls):
    expected = every_operator(calls)
    loader = DataLoader(
        [0], collate_fn=lambda _: every_operator(calls), num_workers=1, multiprocessing_context="fork", timeout=100
    )
    torch.testing.assert_close(
        torch.utils._pytree.tree_leaves(next(iter(loader))), torch.utils._pytree.tree_leaves(expected)
    )


def test_a_long_kernel_releases_the_gil():
    rows, offsets, done = torch.randn(4000, 2, 32), offsets_of([4000]), threading.Event()
    worker = threading.Thread(target=lambda: (ops.attention(rows, rows, rows, offsets, offsets), done.set()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so that only a release lets this thread run
    try:
        worker.start()
        time.sleep(0.001)
        ran_meanwhile = not done.is_set()
    finally:
        sys.setswitchinterval(interval)
    worker.join()
    assert ran_meanwhile


def allocated_bytes():
    """From glibc, since resident memory also grows by megabytes whenever the allocator touches pages that are free."""

    class Counts(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    report = ctypes.CDLL(None).mallinfo2
    report.restype = Counts
    counts = report().fields
    return counts[4] + counts[7]  # hblkhd and uordblks


@pytest.mark.large
@on_linux
def test_ten_thousand_training_steps_do_not_grow_memory():
    """Without the garbage collector, so that a reference cycle shows too."""
    table = torch.randn(20, 8, requires_grad=True)

    def train(steps):
        for step in range(steps):
            x = F.embedding(nested.nested_tensor([[1, 2, 3], [4] * (step % 7), [5]]), table)
            y = x + F.scaled_dot_product_attention(x, x, x)
            y[..., :4].mul_(2)
            (y.softmax(1) * x).sum(1).sum().backward()
        return allocated_bytes(), len(gc.get_objects()), sys.getallocatedblocks()

    gc.disable()
    try:
        before, after = train(500), train(10_000)
    finally:
        gc.enable()
    assert after[0] - before[0] < 256 << 10 and after[1] - before[1] < 100 and after[2] - before[2] < 5000
