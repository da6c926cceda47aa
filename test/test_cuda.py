"""What is particular to the CUDA path. The other files run every operator on it too."""

import pytest
import torch
from samples import SAMPLES, Inputs
from support import WIDTHS, assert_same, make, offsets_of, run_python
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from torch_ragged import cat, constant_pad_nd, ops, rnn
from torch_ragged._extension import _C

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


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
        _C.emulate_grid(blocks)
        try:
            assert_same(every_plan(values, padded, lengths), expected)
        finally:
            _C.emulate_grid(0)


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


@needs_gpu
@pytest.mark.parametrize("name", SAMPLES)
def test_runs_on_the_current_stream(name):
    arguments = SAMPLES[name](Inputs(40, "cuda"))
    expected = getattr(ops, name)(*arguments)
    floats = [x.detach() for x in tree_leaves(arguments) if torch.is_tensor(x) and x.is_floating_point()]
    originals = [x.clone() for x in floats]
    for x in floats:
        x.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)  # a kernel on another stream would run meanwhile, and read the zeros
        for x, original in zip(floats, originals, strict=True):
            x.copy_(original)
        assert_same(getattr(ops, name)(*arguments), expected)


@needs_gpu
@pytest.mark.parametrize("count", [3, 3000])
def test_sized_calls_do_not_sync_and_replay_in_a_graph(count):
    lengths = torch.randint(1, 9, (count,))
    values, offsets = make((int(lengths.sum()), 5), device="cuda"), offsets_of(lengths.tolist(), "cuda")
    items, heads = values.split(lengths.tolist()), torch.randn(len(values), 2, 8, device="cuda")

    def calls():
        padded = ops.to_padded(values, offsets, 1, 8)
        return [
            padded,
            ops.from_padded(padded, offsets, len(values)),
            ops.pack_padded(padded, lengths, True, False)[0],
            ops.nested_tensor(items),
            cat(items),
            constant_pad_nd(values, (1, 2)),
            ops.max(values, offsets),
            ops.softmax(values, offsets),
            ops.cumsum(values, offsets),
            *(
                ops.attention(x, x, x, offsets, offsets, None, 0.0, True, None, None, 8, 8)
                for x in (heads, heads.half(), heads[..., :5])
            ),
        ]

    torch.cuda.set_sync_debug_mode("error")
    try:
        calls()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = calls()
    values.add_(1)
    expected = calls()
    graph.replay()
    assert_same(replayed, expected)


@needs_gpu
def test_cpu_items_go_to_the_gpu_and_gradients_come_back():
    items = [torch.randn(n, 3, requires_grad=True) for n in (2, 0, 5)]
    values, offsets = ops.nested_tensor(items, device="cuda")
    assert_same((values, offsets), (torch.cat(items).cuda(), offsets_of([2, 0, 5], "cuda")))
    assert_same(torch.autograd.grad(values.sum(), items), [torch.ones_like(item) for item in items])
    assert all(tensor.is_pinned() for tensor in ops.nested_tensor(items, pin_memory=True))


@needs_gpu
def test_mixed_devices_are_named():
    values = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="values is on cuda:0 and offsets is on cpu"):
        ops.to_padded(values, offsets_of([3]))


@needs_gpu
@pytest.mark.parametrize(
    "call",
    [
        "ops.to_padded(ones(6), tensor([0, 2**40, 6]), 0, 6)",
        "ops.from_padded(ones(2, 2), tensor([0, 3, 4]), 4)",
        "ops.coo_mul_dense(tensor([[2**40]]), ones(1), [3], ones(3))",
    ],
)
def test_bad_indices_end_in_a_device_side_assert(call):
    setup = (
        "import torch; from torch import ones, tensor; from torch_ragged import ops; torch.set_default_device('cuda')"
    )
    assert "device-side assert" in run_python(f"{setup}; {call}; torch.cuda.synchronize()").stderr
