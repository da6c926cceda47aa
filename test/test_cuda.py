"""What can be shown of the CUDA path without a GPU. The other files run every operator on its emulation too."""

import pytest
import torch
from programs import PROGRAMS, training_step
from support import WIDTHS, assert_same, emulated, make, offsets_of, run_python
from torch._subclasses import FakeTensorMode

from torch_ragged import cat, constant_pad_nd, nested_tensor, nested_tensor_from_jagged, ops, rnn
from torch_ragged._extension import _C


def every_plan(values, padded, lengths):
    offsets, items = offsets_of(lengths, values.device), values.split(lengths)
    unsorted = rnn.pack_padded_sequence(padded, lengths, True, False)
    return [
        constant_pad_nd(padded, (1, -1, 2, 3), 7),
        constant_pad_nd(padded, (0, 0, 2, 3), 7),
        cat(items[:3]),
        cat([padded] * 40, -1),
        ops.to_padded(values, offsets, 7, side="left"),
        ops.from_padded(padded, offsets),
        ops.slice(values, offsets, None, 0, -2),
        ops.pad_items(values, offsets, 3, -1, 7),
        ops.flip(values, offsets),
        ops.roll(values, offsets, 5),
        ops.spread(values[:5], offsets),
        ops.gather(values, offsets, ops.positions(offsets) // 2, offsets),
        ops.cat_items([values, values], [offsets, offsets]),
        unsorted.data,
        ops.to_packed(values, offsets),
        ops.from_packed(unsorted.data, unsorted.batch_sizes, unsorted.unsorted_indices),
        *(ops.pad_sequence(items, batch_first, 7) for batch_first in (False, True)),
        *(rnn.pad_packed_sequence(unsorted, batch_first, 7) for batch_first in (False, True)),
    ]


@pytest.mark.parametrize("blocks", [1, 3, 1 << 20])
@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
@pytest.mark.parametrize("width", [1, 5, 48])
def test_thread_bodies_match_the_cpu_driver_at_every_alignment(blocks, dtype, width):
    lengths = [300, 1, 17, 700, 64]
    for shift in range(16 // dtype.itemsize):
        values = make((shift + sum(lengths) * width,), dtype)[shift:].view(-1, width)
        padded = make((shift + 5 * 700 * width,), dtype)[shift:].view(5, 700, width)
        expected = every_plan(values, padded, lengths)
        with emulated(blocks, backwards=shift % 2 == 0):
            assert_same(every_plan(values, padded, lengths), expected)


def test_build_report():
    done = run_python("import runpy; runpy.run_module('torch_ragged', run_name='__main__')")
    assert f"CPU instruction set: {torch.backends.cpu.get_cpu_capability()}" in done.stdout
    assert ("not built" in done.stdout) == (_C.cuda_build is None)


def test_fake_cuda_tensors_keep_their_devices():
    with FakeTensorMode():
        x = torch.empty(2, 3, device="cuda")
        assert {y.device.type for y in (cat([x, x]), constant_pad_nd(x, (1, 1)), *ops.nested_tensor([x, x]))} == {
            "cuda"
        }
        assert {y.device.type for y in ops.nested_tensor([torch.empty(2)], device="cuda")} == {"cuda"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_training_step_reads_nothing_from_the_device(name):
    """Reading a meta tensor raises. Unlike under a FakeTensorMode, the lengths on the host stay real."""
    assert training_step(name, "meta")().is_meta


def test_an_encoder_reads_nothing_from_a_fake_gpu():
    """This is the compiler's path, which has no lengths on the host. Autograd's engine would need a real GPU."""
    with FakeTensorMode(), torch.device("cuda"):
        ids = nested_tensor([torch.randint(9, (n,), device="cpu") for n in (5, 60, 3)], device="cuda")
        assert PROGRAMS["Encoder"]()(ids).is_cuda


def test_a_host_copy_goes_along_and_lapses_on_a_change():
    sizes = torch.tensor([0, 2, 5])
    sent = sizes.clone()
    _C.set_host_copy(sent, sizes)
    assert _C.host_copy(sent) is sizes and _C.host_copy(sent.detach()) is sizes
    assert _C.host_copy(sent[1:]) is None and _C.host_copy(sent.clone()) is None
    with torch.inference_mode():
        sent[1] = 3
    assert _C.host_copy(sent) is None and _C.host_copy(sent.data) is None


def test_a_moved_batch_does_not_follow_its_first_offsets():
    offsets = torch.tensor([0, 2, 6], dtype=torch.int32)
    moved = nested_tensor_from_jagged(torch.ones(6), offsets).to("meta")
    offsets[1] = 5
    assert_same(_C.host_copy(moved.offsets()), torch.tensor([0, 2, 6], dtype=torch.int32))


@pytest.mark.parametrize(
    "name",
    "to_padded from_padded spread positions take_windows take_steps shift_items take_blocks unpad_blocks pack_padded "
    "to_packed pad_packed from_packed bmm bmm_transposed matmul_blocks _attention _attention_backward "
    "_sparse_intersect".split(),
)
def test_an_operator_that_may_wait_stays_out_of_the_compilers_graphs(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.ragged, name).default.tags
