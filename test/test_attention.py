import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, emulated, leaf, offsets_of
from torch.testing import assert_close

from torch_ragged import ops


def band(queries, keys, window, causal, shift=0):
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - shift
    left, right = (math.inf if side < 0 else side for side in window or (-1, -1))
    return (distance >= -left) & (distance <= (0 if causal else right))


def each_item(q, k, v, q_lengths, k_lengths, mask=None, causal=False, scale=None, window=None):
    """torch's own function on each item, in float64."""
    outputs = [q.new_zeros(0, q.shape[1], v.shape[2]).double() + 0 * (q.sum() + k.sum() + v.sum())]
    for i, parts in enumerate(zip(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths), strict=True)):
        n, m = q_lengths[i], k_lengths[i]
        bias = torch.zeros(n, m, dtype=torch.float64, device=q.device)
        if mask is not None:
            own = mask[i if len(mask) > 1 else 0, :, :n, :m]
            bias = bias.masked_fill(~own, -math.inf) if mask.dtype == torch.bool else bias + own
        bias = bias.masked_fill(~band(n, m, window, causal).to(q.device), -math.inf)
        parts = [x.double().transpose(0, 1) for x in parts]
        outputs.append(F.scaled_dot_product_attention(*parts, bias, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


def assert_same_with_gradients(actual, expected, inputs, tolerance):
    weights = torch.randn_like(expected)
    grads = [torch.autograd.grad(y, inputs, weights, materialize_grads=True) for y in (actual, expected)]
    assert_close((actual, grads[0]), (expected, grads[1]), atol=tolerance, rtol=tolerance)


TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
sizes = st.sampled_from([0, 1, 2, 7, 8, 17, 49, 100])


@settings(max_examples=100)
@given(
    lengths=st.lists(st.tuples(sizes, sizes), min_size=1, max_size=4),
    heads=st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)]),
    widths=st.sampled_from([(1, 1), (4, 7), (16, 16), (24, 40), (67, 33)]),
    dtype=st.sampled_from([torch.float32, *TOLERANCES]),
    causal=st.booleans(),
    window=st.sampled_from([None, None, (0, 0), (3, -1), (-1, 2), (60, 5)]),
    scale=st.sampled_from([None, 0.3, -0.2]),
    mask_dims=st.none() | st.tuples(*[st.booleans()] * 4),
    boolean=st.booleans(),
    strided=st.booleans(),
)
def test_matches_each_item(device, lengths, heads, widths, dtype, causal, window, scale, mask_dims, boolean, strided):
    q_lengths, k_lengths = map(list, zip(*lengths, strict=True))
    shapes = (sum(q_lengths), heads[0], widths[0]), *((sum(k_lengths), heads[1], width) for width in widths)
    inputs = [leaf(*(shape[::-1] if strided else shape), device=device, dtype=dtype) for shape in shapes]
    q, k, v = (x.permute(2, 1, 0) if strided else x for x in inputs)
    mask = None
    if mask_dims:
        shape = [size if full else 1 for size, full in zip((len(lengths), heads[0], 101, 100), mask_dims, strict=True)]
        mask = torch.rand(shape, device=device) < 0.7 if boolean else leaf(*shape, device=device, dtype=dtype)
        inputs += [] if boolean else [mask]
    offsets = offsets_of(q_lengths, device, torch.int32), offsets_of(k_lengths, device)
    actual = ops.attention(q, k, v, *offsets, mask, 0.0, causal, scale, window)
    expected = each_item(q, k, v, q_lengths, k_lengths, mask, causal, scale, window)
    shared_rounding = 10 if mask_dims and not boolean and dtype.itemsize == 2 else 1
    assert_same_with_gradients(actual, expected, inputs, TOLERANCES[dtype] * shared_rounding)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (130, 20)}])
@pytest.mark.parametrize("masked", [False, True])
def test_one_long_head_is_shared_among_threads(real_device, options, masked):
    lengths, threads = [3, 700, 20], torch.get_num_threads()
    inputs = [leaf(sum(lengths), 1, 16, device=real_device) for _ in range(3)]
    mask = leaf(1, 1, 1, 700, device=real_device) if masked else None
    offsets = offsets_of(lengths, real_device)
    torch.set_num_threads(4)
    try:
        actual = ops.attention(*inputs, offsets, offsets, mask, 0.0, "causal" in options, None, options.get("window"))
        expected = each_item(*inputs, lengths, lengths, mask, **options)
        assert_same_with_gradients(actual, expected, inputs + [mask] * masked, 1e-10)
    finally:
        torch.set_num_threads(threads)


def test_gradcheck_with_dropout(device):
    offsets = offsets_of([3, 0, 2], device), offsets_of([2, 1, 4], device)

    def attend(q, k, v, mask):
        torch.manual_seed(1)
        return ops.attention(q, k, v, *offsets, mask, 0.4)

    inputs = [leaf(*shape, device=device) for shape in [(5, 2, 3), (7, 1, 3), (7, 1, 2), (3, 4)]]
    assert torch.autograd.gradcheck(attend, inputs)


def kept_weights(attend, lengths, like):
    """Which weights dropout keeps, as (items, heads, T, S). With one-hot values, the output is a run of the weights."""
    offsets, width = offsets_of(lengths, like.device), like.shape[2]
    places = ops.positions(offsets)[:, None, None] - torch.arange(width, device=like.device)
    runs = [attend((places == first).to(like.dtype).expand_as(like)) for first in range(0, max(lengths), width)]
    return ops.to_padded(torch.cat(runs, 2) != 0, offsets).transpose(1, 2)


def check_dropout(device, dtype, lengths, width, options):
    """Both passes must use one mask."""
    q, k, v = inputs = [leaf(sum(lengths), heads, width, device=device, dtype=dtype) for heads in (4, 2, 2)]
    offsets, causal, window = offsets_of(lengths, device), options.get("causal", False), options.get("window")

    def attend(values):
        torch.manual_seed(1)
        return ops.attention(q, k, values, offsets, offsets, None, 0.25, causal, width**-0.5 / 2, window)

    kept, outputs, counts = kept_weights(attend, lengths, v), [], torch.zeros(2, device=device)
    for i, item in enumerate(zip(*[x.double().split(lengths) for x in inputs], strict=True)):
        query, key, value = (x.repeat_interleave(4 // x.shape[1], 1).transpose(0, 1) for x in item)
        n, seen = lengths[i], band(lengths[i], lengths[i], window, causal).to(device)
        weights = (query @ key.mT * width**-0.5 / 2).masked_fill(~seen, -math.inf).softmax(2)
        outputs.append((weights * kept[i, :, :n, :n] / 0.75 @ value).transpose(0, 1))
        counts += torch.stack([kept[i].sum(), 4 * seen.sum()])
    assert abs(counts[0] / counts[1] - 0.75) < 0.02
    assert_near(attend(v), torch.cat(outputs), inputs)


def assert_near(actual, exact, inputs):
    """In norm, and so tight enough to find a fault in one item among several."""
    weights = torch.randn_like(actual)
    pairs = [(y, *torch.autograd.grad(y, inputs, weights.to(y.dtype))) for y in (actual, exact)]
    allowed = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}[actual.dtype]
    for ours, expected in zip(*pairs, strict=True):
        assert (ours.double() - expected.double()).norm() <= allowed * expected.double().norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (40, 9)}], ids=str)
def test_dropout_matches_each_item_with_the_same_mask(device, dtype, options):
    check_dropout(device, dtype, [150, 0, 1, 33, 70], 40, options)


@pytest.mark.parametrize("shape", [(1, 1, 1, 400), (3, 2, 400, 400), (1, 2, 400, 1), "blocks"], ids=str)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (30, 5)}], ids=str)
def test_a_bias_on_items_that_are_cut_into_pieces(device, shape, options):
    q_lengths, k_lengths = [397, 3, 290], [350, 5, 399]
    q, k, v = leaf(690, 2, 4, device=device), leaf(754, 1, 4, device=device), leaf(754, 1, 3, device=device)
    given = bias = leaf(*((3, 1, 400, 400) if shape == "blocks" else shape), device=device)
    if shape == "blocks":
        given = torch.cat([x[:, :n, :m].flatten(1) for x, n, m in zip(bias, q_lengths, k_lengths, strict=True)], 1)
    offsets = offsets_of(q_lengths, device), offsets_of(k_lengths, device)
    settings = "causal" in options, None, options.get("window"), None, None, shape == "blocks"
    actual = ops.attention(q, k, v, *offsets, given, 0.0, *settings)
    expected = each_item(q, k, v, q_lengths, k_lengths, bias, **options)
    assert_same_with_gradients(actual, expected, [q, k, v, bias], 1e-10)


def test_dropout_drops_each_weight_independently(device):
    n, offsets = 120, offsets_of([120, 120], device)
    q, v = torch.zeros(2 * n, 2, n, device=device), torch.eye(n, device=device).repeat(2, 1)[:, None].expand(-1, 2, -1)
    first, second = (ops.attention(q, q, v, offsets, offsets, None, 0.25) * n for _ in range(2))
    kept = (first != 0).float()
    assert_close(first, kept / 0.75)
    assert abs(kept.mean() - 0.75) < 0.01
    for other in (kept.roll(1, 0), kept.roll(n, 0), kept.roll(1, 1), kept.roll(1, 2), (second != 0).float()):
        assert abs((kept * other).mean() - 0.75**2) < 0.012
    assert not ops.attention(q, q, v, offsets, offsets, None, 1.0).any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_nan_or_inf_stays_in_its_item(device, value):
    q, k, v = (torch.rand(12, 1, 8, device=device) for _ in range(3))
    k[5, 0, 0] = value
    out = ops.attention(q, k, v, offsets := offsets_of([4, 5, 3], device), offsets)
    assert (
        out.isnan().flatten(1).all(1).tolist() == out.isnan().flatten(1).any(1).tolist() == [0] * 4 + [1] * 5 + [0] * 3
    )


def test_a_huge_bias_on_a_whole_row_has_the_right_gradient(device):
    inputs, offsets = [leaf(4, 1, 8, device=device) for _ in range(3)], offsets_of([4], device)
    mask = torch.full((1, 1, 4, 4), -1e300, dtype=torch.float64, device=device)
    (grad,) = torch.autograd.grad(ops.attention(*inputs, offsets, offsets, mask).sum(), inputs[2])
    assert_close(grad, torch.ones_like(grad))


def test_results_repeat_bit_for_bit(device):
    offsets = offsets_of([30] * 40, device)
    inputs = [leaf(*shape, device=device, dtype=torch.float32) for shape in [(1200, 2, 16)] * 3 + [(30, 30)]]
    runs = [
        torch.autograd.grad(ops.attention(*inputs[:3], offsets, offsets, inputs[3]).sum(), inputs) for _ in range(3)
    ]
    assert_same(runs[0], runs[1])
    assert_same(runs[0], runs[2])


def test_an_empty_batch(device):
    q, offsets = leaf(0, 2, 4, device=device), offsets_of([], device)
    out = ops.attention(q, q, q, offsets, offsets)
    assert out.shape == torch.autograd.grad(out.sum(), q)[0].shape == (0, 2, 4)


def test_a_second_derivative_raises(real_device):
    q, offsets = leaf(3, 1, 2, device=real_device), offsets_of([3], real_device)
    (grad,) = torch.autograd.grad(ops.attention(q, q, q, offsets, offsets).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (grad.sum() + q.sum()).backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.zeros(5, 3, 4), "value": torch.zeros(5, 3, 4)}, "heads that divide"),
        ({"value": torch.zeros(5, 2, 4).double()}, "value is Double"),
        ({"query": torch.zeros(5, 8)}, r"query must be \(rows, heads, width\)"),
        ({"key_offsets": torch.tensor([0, 5])}, "2 items of queries, but 1 of keys"),
        ({"key_offsets": torch.tensor([0, 2, 6])}, "key_offsets must end at"),
        ({"mask": torch.zeros(2, 3)}, r"item 1 has 3 rows, but mask.size\(-2\) is 2"),
        ({"mask": torch.zeros(3, 1, 3, 3)}, "mask must broadcast"),
        ({"mask": torch.zeros(3, 3).long()}, "bool or floating-point"),
        ({"dropout_p": 1.5}, "from 0 to 1, but is 1.5"),
        ({"window": (-2, 0)}, "window must be"),
        ({"max_key_length": 2}, "max_key_length is 2"),
    ],
)
def test_bad_arguments(change, message):
    rows, offsets = torch.zeros(5, 2, 4), torch.tensor([0, 2, 5])
    arguments = {"query": rows, "key": rows, "value": rows, "query_offsets": offsets, "key_offsets": offsets}
    with pytest.raises((RuntimeError, ValueError), match=message):
        ops.attention(**arguments | change)


def in_the_manner_of_torchs_kernels(q, k, v, q_offsets, k_offsets, longest, causal, scale, window=None, backward=None):
    """(out, logsumexp), or the gradients for backward=(grad, out, logsumexp). A window aligns at the end."""
    assert q_offsets.dtype == k_offsets.dtype == torch.int32 and all(x.stride(2) == 1 for x in (q, k, v))
    assert q_offsets.diff().max() <= longest[0] <= len(q) and k_offsets.diff().max() <= longest[1] <= len(k)
    lengths = zip(q_offsets.diff().tolist(), k_offsets.diff().tolist(), strict=True)
    seen = torch.block_diag(*[band(n, m, window, causal, (m - n) * bool(window)) for n, m in lengths])
    dtype, groups = q.dtype, (k.shape[1], -1)
    q, k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    scores = (q @ k.mT * scale).masked_fill(~seen, -math.inf)
    if backward is None:
        return (scores.softmax(2).nan_to_num() @ v).transpose(0, 1).to(dtype), scores.logsumexp(2)
    grad, out = (x.float().transpose(0, 1) for x in backward[:2])
    weights = (scores - backward[2][..., None]).exp().masked_fill(~seen, 0)
    slopes = weights * (grad @ v.mT - (grad * out).sum(2, keepdim=True)) * scale
    grads = slopes @ k, *(x.unflatten(0, groups).sum(1) for x in (slopes.mT @ q, weights.mT @ grad))
    return [x.transpose(0, 1).to(dtype) for x in grads]


@pytest.fixture
def fused_calls():
    """Stands in for torch's CUDA kernels, with their conventions, on an emulated GPU. Yields the calls they get."""
    calls, state = [], torch.tensor([5, 7], dtype=torch.uint64)

    def flash(q, k, v, q_offsets, k_offsets, max_q, max_k, p, causal, debug, *, scale, **window):
        calls.append("flash")
        arguments = q, k, v, q_offsets, k_offsets, (max_q, max_k), causal, scale, tuple(window.values())
        return *in_the_manner_of_torchs_kernels(*arguments), state.clone(), q.new_empty(0), q.new_empty(0)

    def flash_backward(grad, q, k, v, out, logsumexp, q_offsets, k_offsets, max_q, max_k, p, causal, given, _, **rest):
        calls.append("flash")
        assert torch.equal(given, state) and logsumexp.is_contiguous()
        arguments = q, k, v, q_offsets, k_offsets, (max_q, max_k), causal, rest.pop("scale"), tuple(rest.values())
        return tuple(in_the_manner_of_torchs_kernels(*arguments, (grad, out, logsumexp)))

    def unwritten(rows, own, other):
        return rows.masked_fill((other.diff() == 0).repeat_interleave(own.diff())[:, None, None], math.nan)[None]

    def efficient(q, k, v, bias, q_offsets, k_offsets, max_q, max_k, p, causal, with_logsumexp=False, *, scale):
        calls.append("efficient" if with_logsumexp else "efficient, without logsumexp")
        assert q.shape[2] == k.shape[2] and p == 0
        out, logsumexp = in_the_manner_of_torchs_kernels(
            q[0], k[0], v[0], q_offsets, k_offsets, (max_q, max_k), causal, scale
        )
        padded = ops.to_padded(logsumexp.T, q_offsets, math.inf, 32).mT
        return unwritten(out, q_offsets, k_offsets), padded, q.new_empty(0), q.new_empty(0), max_q, max_k

    def efficient_backward(
        grad, q, k, v, bias, out, q_offsets, k_offsets, max_q, max_k, padded, p, *rest, scale, num_splits_key
    ):
        calls.append("efficient")
        assert padded.shape[2] == 32 and num_splits_key == 1
        backward = grad[0], out[0], ops.from_padded(padded.mT, q_offsets).T
        grads = in_the_manner_of_torchs_kernels(
            q[0], k[0], v[0], q_offsets, k_offsets, (max_q, max_k), rest[2], scale, None, backward
        )
        sides = (q_offsets, k_offsets), (k_offsets, q_offsets), (k_offsets, q_offsets)
        return *(unwritten(x, *side) for x, side in zip(grads, sides, strict=True)), q.new_empty(0)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", flash, "CPU")
    library.impl("_flash_attention_backward", flash_backward, "CPU")
    library.impl("_efficient_attention_forward", efficient, "CPU")
    library.impl("_efficient_attention_backward", efficient_backward, "CPU")
    try:
        with emulated(capability=90):
            yield calls
    finally:
        library._destroy()


@pytest.mark.parametrize(
    ("dtype", "cross", "width", "options", "kernels"),
    [
        (torch.bfloat16, False, 8, {"causal": True, "window": (2, -1)}, ["flash"]),
        (torch.float16, True, 8, {}, ["flash"]),
        (torch.float16, True, 8, {"causal": True}, ["efficient"]),
        (torch.float32, False, 8, {"causal": True}, ["efficient"]),
        (torch.float32, True, 8, {}, ["efficient"]),
        (torch.float16, False, 8, {"scale": -0.2}, ["efficient"]),
        (torch.float16, True, 8, {"window": (1, 1)}, []),
        (torch.float32, False, 6, {}, []),
        (torch.float64, False, 8, {}, []),
    ],
)
def test_a_gpu_gets_the_kernel_that_serves_the_call(fused_calls, dtype, cross, width, options, kernels):
    q_lengths = [4, 0, 2, 5]
    k_lengths = [6, 3, 0, 2] if cross else q_lengths
    inputs = [leaf(11, heads, width, dtype=dtype) for heads in (4, 2, 2)]
    offsets = offsets_of(q_lengths)
    others = offsets_of(k_lengths) if cross else offsets
    settings = "causal" in options, options.get("scale"), options.get("window"), *[512 if cross else None] * 2
    actual = ops.attention(*inputs, offsets, others, None, 0.0, *settings)
    assert_same_with_gradients(actual, each_item(*inputs, q_lengths, k_lengths, **options), inputs, TOLERANCES[dtype])
    assert fused_calls == kernels * 2


def test_the_padded_logsumexp_is_asked_for_only_to_train(fused_calls):
    q, offsets = leaf(11, 2, 8, dtype=torch.float32), offsets_of([4, 7])
    with torch.no_grad():
        assert_close(ops.attention(q, q, q, offsets, offsets), each_item(q, q, q, [4, 7], [4, 7]))
    assert fused_calls == ["efficient, without logsumexp"]


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.bfloat16], ids=str)
def test_one_query_each_and_an_expanded_mask_pad_nothing(target, mask_dtype):
    if target == "cuda":
        pytest.skip("it counts the memory of the CPU")
    q, k, mask = torch.randn(127, 1, 128), torch.randn(190, 1, 128), torch.ones(1, dtype=mask_dtype)
    offsets = offsets_of([1] * 127), offsets_of([64] + [1] * 126)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        ops.attention(q, k, k, *offsets, mask.expand(127, 1, 64, 64))
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4 * k.nbytes
