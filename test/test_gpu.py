"""What only a real GPU can show. `make gpu-check` runs these first."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from programs import PROGRAMS, training_step
from samples import SAMPLES, Inputs
from support import assert_same, assert_same_training, leaf, make, offsets_of, run_python
from test_attention import assert_near, check_dropout, each_item
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import torch_ragged as nested
from torch_ragged import cat, constant_pad_nd, ops
from torch_ragged.data import collate
from torch_ragged.distributed import all_gather, all_to_all

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LENGTHS = [300, 1, 0, 129, 64, 17]


def attention_kernels(function):
    """Which of torch's variable-length kernels a call uses."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    names = {event.name for event in profile.events()}
    return [
        f"{kind} {way}"
        for kind in ("flash", "efficient")
        for way in ("forward", "backward")
        if f"aten::_{kind}_attention_{way}" in names
    ]


@pytest.mark.parametrize("key_heads", [4, 2, 1])
@pytest.mark.parametrize("width", [16, 64, 128])
@pytest.mark.parametrize(
    ("dtype", "cross", "options", "kernel"),
    [
        *[
            (dtype, cross, options, "flash")
            for dtype in (torch.bfloat16, torch.float16)
            for cross, options in [(False, {}), (True, {}), (False, {"causal": True}), (False, {"window": (70, 9)})]
        ],
        (torch.bfloat16, False, {"causal": True, "window": (20, -1)}, "flash"),
        (torch.bfloat16, False, {"window": (-1, 3)}, "flash"),
        (torch.bfloat16, False, {"window": (3, -1)}, "flash"),
        (torch.bfloat16, True, {"causal": True}, "efficient"),
        (torch.float32, False, {}, "efficient"),
        (torch.float32, False, {"causal": True}, "efficient"),
        (torch.float32, True, {}, "efficient"),
        (torch.float32, True, {"causal": True}, "efficient"),
        (torch.float32, False, {"window": (70, 9)}, None),
        (torch.bfloat16, True, {"window": (70, 9)}, None),
    ],
    ids=str,
)
def test_attention_matches_float64(dtype, cross, options, kernel, width, key_heads):
    q_lengths, k_lengths = LENGTHS * 8, ([40, 200, 3, 0, 64, 257] if cross else LENGTHS) * 8
    shapes = (sum(q_lengths), 4), (sum(k_lengths), key_heads), (sum(k_lengths), key_heads)
    inputs = [leaf(*shape, width, device="cuda", dtype=dtype) for shape in shapes]
    offsets = offsets_of(q_lengths, "cuda")
    others = offsets_of(k_lengths, "cuda") if cross else offsets

    def check():
        actual = ops.attention(*inputs, offsets, others, None, 0.0, "causal" in options, None, options.get("window"))
        assert_near(actual, each_item(*[x.double() for x in inputs], q_lengths, k_lengths, **options), inputs)

    assert attention_kernels(check) == ([f"{kernel} forward", f"{kernel} backward"] if kernel else [])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (70, 9)}], ids=str)
def test_flash_dropout_matches_float64(dtype, options):
    kernels = attention_kernels(lambda: check_dropout("cuda", dtype, LENGTHS, 64, options))
    assert kernels == ["flash forward", "flash backward"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("trains", [False, True])
def test_one_long_item_among_many_takes_memory_for_its_rows(dtype, trains):
    offsets = offsets_of([4] * 20_000 + [16_384], "cuda")
    q = leaf(96_384, 16, 16, device="cuda", dtype=dtype).requires_grad_(trains)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ops.attention(q, q, q, offsets, offsets)
    grads = torch.autograd.grad(out, q, out) if trains else ()
    assert torch.cuda.max_memory_allocated() - before < 2e9
    for rows in (slice(79_996, 80_000), slice(80_000, None)):
        item = q[rows, :1].detach().double().requires_grad_()
        expected = each_item(item, item, item, [len(item)], [len(item)])
        for ours, exact in zip((out, *grads), (expected, *torch.autograd.grad(expected, item, expected)), strict=False):
            assert (ours[rows, :1] - exact).norm() < (1e-4 if dtype == torch.float32 else 2e-2) * exact.norm()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_training_step_never_waits(name, autocast):
    step = training_step(name, "cuda", autocast)
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("family", ["bert", "llama", "mistral"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_unpad_and_per_item_match_each_item(family, dtype):
    from hugging_face import items_of, padded, tiny

    from torch_ragged.transformers import unpad

    model = tiny(family, head_dim=8, hidden_size=32).to("cuda", dtype)
    ids, mask = (x.cuda() for x in padded(items_of()).values())
    real = mask.bool()
    batch = nested.masked_select(ids, real)
    expected = torch.cat([model(item[None]).last_hidden_state[0] for item in batch.unbind()])
    tolerance = {torch.float64: 1e-5, torch.float32: 1e-3, torch.bfloat16: 0.2}[dtype]
    for actual in (
        unpad(copy.deepcopy(model))(ids, attention_mask=real.long()).last_hidden_state[real],
        nested.per_item(model)(batch, use_cache=False).last_hidden_state.values(),
    ):
        assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("family", "kind"), [("llama", "CausalLM"), ("mistral", "CausalLM"), ("t5", "Seq2SeqLM")])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_generation_matches_the_padded_model(family, kind, dtype):
    from hugging_face import items_of, padded, pair

    sizes = {"d_kv": 8} if family == "t5" else {"head_dim": 8, "hidden_size": 32}
    inputs = {name: x.cuda() for name, x in padded(items_of(), "right" if family == "t5" else "left").items()}
    # One token is allowed, so that rounding cannot send the two models different ways.
    options = {"max_new_tokens": 40, "prefix_allowed_tokens_fn": lambda *_: [5], "output_logits": True}
    logits = [
        torch.stack(model.cuda().generate(**inputs, **options, return_dict_in_generate=True).logits)
        for model in pair(family, f"AutoModelFor{kind}", dtype, **sizes)
    ]
    assert (logits[0] - logits[1]).norm() < (0.05 if dtype == torch.bfloat16 else 1e-4) * logits[0].norm()


def test_pinned_loading():
    items = [torch.randn(n, 3) for n in LENGTHS]
    (batch,) = DataLoader(items, len(items), collate_fn=collate, num_workers=1, pin_memory=True)
    assert batch.is_pinned()
    assert_same([x.cpu() for x in batch.to("cuda", non_blocking=True).unbind()], items)


def test_collectives_on_one_rank_of_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", datetime.timedelta(seconds=60), 1, 0)
    try:
        items = [leaf(n, 3, device="cuda") for n in LENGTHS]
        assert_same_training(all_gather(nested.as_nested_tensor(items)), items, items)
        received, counts = all_to_all(nested.as_nested_tensor(items), [len(items)])
        assert counts == [len(items)]
        assert_same_training(received, items, items)
        assert all_gather(nested.nested_tensor([])).size(0) == 0
        layer = torch.nn.Linear(3, 2).to("cuda", torch.float64)
        expected = torch.autograd.grad(layer(torch.cat(items)).sin().sum(), layer.weight)[0]
        torch.nn.parallel.DistributedDataParallel(layer)(nested.as_nested_tensor(items)).sin().sum().backward()
        assert_close(layer.weight.grad, expected)
    finally:
        dist.destroy_process_group()


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
def test_reduce_overhead_keeps_waiting_operators_out_of_its_graphs():
    def model(values, offsets, matrices):
        return ops.sum(ops.bmm(ops.softmax(values.sin(), offsets), offsets, matrices).cos(), offsets)

    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for shift in range(4):
        arguments = torch.randn(511, 8), offsets_of(LENGTHS[shift:] + LENGTHS[:shift]), torch.randn(6, 8, 8)
        arguments = [x.cuda() for x in arguments]
        assert_close(compiled(*arguments), model(*arguments), atol=1e-4, rtol=1e-4)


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


@pytest.mark.parametrize("count", [3, 3000])
def test_sized_calls_do_not_sync_and_replay_in_a_graph(count):
    lengths = torch.randint(1, 9, (count,))
    values, offsets = make((int(lengths.sum()), 5), device="cuda"), offsets_of(lengths.tolist(), "cuda")
    items, heads = values.split(lengths.tolist()), torch.randn(len(values), 2, 8, device="cuda")

    def attend(x):
        return ops.attention(x, x, x, offsets, offsets, None, 0.0, True, None, None, 8, 8)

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
            ops.sort(values, offsets),
            *(attend(x) for x in (heads, heads.half())),
        ]

    torch.cuda.set_sync_debug_mode("error")
    try:
        calls()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed, on_buckets = calls(), attend(heads[..., :5])
    values.add_(1)
    offsets.copy_(offsets_of(lengths.flip(0).tolist()))
    expected = calls()
    graph.replay()
    assert_same(replayed, expected)
    assert_close(on_buckets, attend(heads[..., :5]))


def test_cpu_items_go_to_the_gpu_and_gradients_come_back():
    items = [torch.randn(n, 3, requires_grad=True) for n in (2, 0, 5)]
    values, offsets = ops.nested_tensor(items, device="cuda")
    assert_same((values, offsets), (torch.cat(items).cuda(), offsets_of([2, 0, 5], "cuda")))
    assert_same(torch.autograd.grad(values.sum(), items), [torch.ones_like(item) for item in items])
    assert all(tensor.is_pinned() for tensor in ops.nested_tensor(items, pin_memory=True))


def test_mixed_devices_are_named():
    values = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="values is on cuda:0 and offsets is on cpu"):
        ops.to_padded(values, offsets_of([3]))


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
