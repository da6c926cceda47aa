"""Sizes past 2^31 elements."""

import re
import sys
from pathlib import Path

import pytest
import torch
from support import offsets_of, run_python
from torch.utils.data import DataLoader

from torch_ragged import cat, constant_pad_nd, ops, rnn

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("large")]
LONG = 2**31 + 77


def pattern(count, device):
    """Bytes with a period that is no power of two, so that a wrapped index reads a wrong one."""
    return torch.arange(251, dtype=torch.uint8, device=device).repeat(count // 251 + 1)[:count]


def equal(a, b):
    """torch.equal, eight bytes at a time where that is possible."""
    wide = a.dim() > 1
    return torch.equal(a.view(torch.int64), b.view(torch.int64)) if wide else not (a ^ b).max()


def proteins(device):
    pool = pattern(4000 * 1280, device).view(-1, 1280)
    return [pool[i : i + n] for i, n in enumerate(torch.randint(512, 1024, (3000,)).tolist())]


def collate(items):
    return ops.to_padded(*ops.nested_tensor(items), 255)


def check_padded(padded, items):
    assert padded.numel() > 2**31
    for line, item in zip(padded, items, strict=True):
        assert equal(line[: len(item)], item)
        assert line[len(item) :].view(torch.int64).eq(-1).all()


def test_many_items_through_every_form(device):
    items = proteins(device)
    values, offsets = ops.nested_tensor(items)
    assert values.numel() > 2**31
    padded = ops.to_padded(values, offsets, 255)
    check_padded(padded, items)
    assert equal(ops.from_padded(padded, offsets), values)
    sequence = rnn.pack_padded_sequence(padded, offsets.diff(), batch_first=True, enforce_sorted=False)
    del padded
    assert equal(ops.to_packed(values, offsets)[0], sequence.data)
    assert equal(ops.from_packed(sequence.data, sequence.batch_sizes, sequence.unsorted_indices)[0], values)
    del values
    for batch_first in (False, True):
        for pad in (lambda f: rnn.pad_packed_sequence(sequence, f, 255)[0], lambda f: rnn.pad_sequence(items, f, 255)):
            check_padded(pad(batch_first).transpose(0, int(not batch_first)), items)


@pytest.mark.parametrize("workers", [0, 1])
def test_many_items_through_a_data_loader(workers):
    items = proteins("cpu")
    (padded,) = DataLoader(items, batch_size=len(items), collate_fn=collate, num_workers=workers)
    check_padded(padded, items)


def test_one_dim_longer_than_2_31(device):
    long = pattern(LONG + 1, device)[1:]  # misaligned
    short = torch.tensor([252, 253, 254], dtype=torch.uint8, device=device)
    joined = cat([long, short])
    assert equal(joined[:LONG], long) and equal(joined[LONG:], short)
    shifted = constant_pad_nd(joined, (-5, 2), 255)
    assert equal(shifted[:-2], joined[5:]) and shifted[-2:].tolist() == [255, 255]
    del shifted
    offsets = offsets_of([LONG, 3], device)
    padded = ops.to_padded(joined, offsets, 255, side="left")
    assert equal(padded[0], long) and padded[1, -4:].tolist() == [255, 252, 253, 254]
    assert equal(ops.from_padded(padded, offsets, side="left"), joined)


def test_blocks_past_2_31(device):
    side = 46344  # its square is past 2^31
    values, sizes = pattern(side * side + 16, device), torch.tensor([[2, 8], [side, side]], device=device)
    padded = ops.pad_blocks(values, sizes, 0, [side, side], 255)
    assert equal(padded[1], values[16:].view(side, side)) and equal(padded[0, :2, :8], values[:16].view(2, 8))
    assert padded[0, 2:].view(torch.int64).eq(-1).all()
    assert equal(ops.unpad_blocks(padded, sizes, 0).view(-1, 8), values.view(-1, 8))


def test_attention_on_rows_past_2_31(device):
    pool = torch.empty(2**31 + 64, device=device)  # only the rows in use are touched
    rows = pool.as_strided((3, 2, 8), (2**30, 8, 1)).copy_(torch.randn(3, 2, 8))
    offsets, compact = offsets_of([3], device), rows.contiguous()
    assert torch.equal(*(ops.attention(x, x, x, offsets, offsets) for x in (rows, compact)))


def test_sparse_keys_past_2_31(device):
    table = pattern(LONG, device)
    indices = torch.tensor([[5, LONG - 1]], device=device)
    values = torch.ones(2, dtype=torch.uint8, device=device)
    assert ops.coo_mul_dense(indices, values, [LONG], table).tolist() == [5, (LONG - 1) % 251]


def peak_bytes():
    # Not getrusage, which counts the parent's peak too.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_beyond_the_outputs_is_small():
    done = run_python(
        "from test_large import *\n"
        "items = proteins('cpu'); before = peak_bytes()\n"
        "values, offsets = ops.nested_tensor(items); padded = ops.to_padded(values, offsets)\n"
        "print(peak_bytes() - before - values.nbytes - padded.nbytes)"
    )
    assert done.returncode == 0, done.stderr
    assert abs(int(done.stdout)) < 32 << 20
