"""Unmodified torch.nn modules on a batch, against the same module on each item."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from support import assert_same, assert_same_training, each_alone, leaf, padded_size
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import torch_ragged as nested

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor is True", "ignore:Using padding='same'")
sdpa = F.scaled_dot_product_attention


def items(lengths, *row, device="cpu"):
    return [leaf(n, *row, device=device) for n in lengths]


def batch(parts):
    return nested.as_nested_tensor(parts, jagged_dim=1)


@pytest.mark.parametrize("row", [(4,), (2, 4), (3, 2, 4)])
@pytest.mark.parametrize("kind", ["plain", "causal", "mask", "bias", "dense query", "dense keys"])
def test_scaled_dot_product_attention(real_device, row, kind):
    q = items([2] * 3 if kind == "dense query" else [3, 0, 5], *row, device=real_device)
    k, v = (items([4] * 3 if kind == "dense keys" else [4, 2, 0], *row, device=real_device) for _ in range(2))
    mask = {"mask": torch.rand(5, 4, device=real_device) < 0.6, "bias": leaf(5, 4, device=real_device)}.get(kind)

    def attend(q, k, v):
        cut = None if mask is None else mask[: padded_size(q, 1), : padded_size(k, 1)]
        return sdpa(*[x.movedim(1, -2) for x in (q, k, v)], cut, is_causal=kind == "causal").movedim(-2, 1)

    join_q, join_k = (torch.stack if kind == name else batch for name in ("dense query", "dense keys"))
    actual = attend(join_q(q), join_k(k), join_k(v))
    assert nested.is_nested(actual) == (kind != "dense query")
    assert_same_training(actual.unbind(), each_alone(attend, q, k, v), q + k + v + [mask] * (kind == "bias"))


@pytest.mark.parametrize(("key_heads", "grouped"), [(2, True), (1, False)])
def test_attention_shares_key_heads(real_device, key_heads, grouped):
    q, k = items([3, 5], 4, 8, device=real_device), items([3, 5], key_heads, 8, device=real_device)

    def attend(q, k):
        return sdpa(q.transpose(1, 2), k.transpose(1, 2), k.transpose(1, 2), enable_gqa=grouped)

    assert_same_training(attend(batch(q), batch(k)), each_alone(attend, q, k), q + k)


def test_masks_that_are_not_plain_tensors():
    x, shorter = batch(items([5, 2, 7], 8)), batch(items([4, 2, 7], 8))
    for bias in (causal_upper_left(7, 7), causal_lower_right(7, 7)):
        assert torch.equal(sdpa(x, x, x, bias), sdpa(x, x, x, is_causal=True))
    assert torch.equal(sdpa(x, x, x, (x @ x.mT) * 0), sdpa(x, x, x))
    with pytest.raises(RuntimeError, match="item 0 has 5 rows in one and 4"):
        sdpa(x, x, x, shorter.mT[:, :1])
    each = each_alone(
        lambda q, k: sdpa(q, k, k, causal_lower_right(q.shape[1], k.shape[1])), shorter.unbind(), x.unbind()
    )
    assert_close(list(sdpa(shorter, x, x, causal_lower_right(7, 7)).unbind()), each)


def test_attention_follows_autocast():
    x = batch(items([3, 5], 8)).float()
    with torch.autocast("cpu"):
        assert sdpa(x, x, x).dtype == torch.bfloat16
        assert nn.MultiheadAttention(8, 2, batch_first=True)(x, x, x)[0].dtype == torch.bfloat16


@pytest.mark.parametrize(
    "options", [{}, {"kdim": 6, "vdim": 6, "bias": False}, {"add_bias_kv": True, "add_zero_attn": True}]
)
@pytest.mark.parametrize("weights", ["none", "mean", "each head"])
@pytest.mark.parametrize("training", [True, False])
def test_multihead_attention(real_device, options, weights, training):
    module = nn.MultiheadAttention(8, 2, batch_first=True, **options).to(real_device, torch.float64).train(training)
    q = items([3, 1, 5], 8, device=real_device)
    k = items([2, 4, 1], 6, device=real_device) if "kdim" in options else q
    settings = {"need_weights": weights != "none", "average_attn_weights": weights == "mean"}
    x = batch(q)
    y = x if k is q else batch(k)
    actual = module(x, y, y, **settings)
    each = [module(a[None], b[None], b[None], **settings) for a, b in zip(q, k, strict=True)]
    shown = None
    if weights != "none":
        shown = [w[0] for _, w in each]
        assert actual[1].shape[-2:] == (5, max(w.shape[-1] for w in shown))
    assert_same_training(actual, ([out[0] for out, _ in each], shown), [*q, *k, *module.parameters()])


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_with_masks_and_a_dense_query(real_device, need_weights):
    module = nn.MultiheadAttention(8, 2, batch_first=True).to(real_device, torch.float64)
    query, keys = leaf(3, 2, 8, device=real_device), items([2, 4, 3], 8, device=real_device)
    x, bias = batch(keys), leaf(6, 2, 4, device=real_device)
    hidden = x.padding_mask() | (torch.arange(4, device=real_device) == 1)
    hidden = torch.zeros(3, 4, device=real_device).double().masked_fill(hidden, -math.inf)
    results = [module(query, y, y, hidden, need_weights, bias) for y in (x, x.to_padded_tensor(0))]
    if need_weights:
        results[0] = results[0][0], results[0][1].to_padded_tensor(0)
    assert_same_training(*results, [query, bias, *keys, *module.parameters()])


def test_attention_weights_are_the_ones_that_dropout_left():
    module, x = nn.MultiheadAttention(4, 1, 0.5, bias=False, batch_first=True), batch(items([3, 9], 4)).float()
    out, weights = module(x, x, x)
    weights = weights.to_padded_tensor(0)
    values = F.linear(x.to_padded_tensor(0), module.in_proj_weight[8:])
    assert_close(out.to_padded_tensor(0), module.out_proj(weights @ values))
    assert (weights[1] == 0).any()


def transformer(**options):
    return nn.Transformer(8, 2, 2, 2, 16, dropout=0.0, **options)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{"batch_first": True}, {"batch_first": True, "norm_first": True}, {}])
@pytest.mark.parametrize("masks", ["is_causal", "all"])
def test_transformer(real_device, training, options, masks):
    module = transformer(**options).to(real_device, torch.float64).train(training)
    sources, targets = items([3, 6, 1], 8, device=real_device), items([4, 2, 5], 8, device=real_device)

    def run(source, target, **settings):
        if not nested.is_nested(target) or masks == "all":
            settings["tgt_mask"] = module.generate_square_subsequent_mask(
                padded_size(target, 1), real_device, torch.float64
            )
        if options:
            return module(source, target, **settings)
        return module(source.transpose(0, 1), target.transpose(0, 1), **settings).transpose(0, 1)

    source, target = batch(sources), batch(targets)
    padding = {f"{name}_key_padding_mask": source.padding_mask() for name in ("src", "memory")}
    with torch.set_grad_enabled(training):
        actual = run(source, target, **padding if masks == "all" else {"tgt_is_causal": True})
        assert_same_training(actual, each_alone(run, sources, targets), [*sources, *targets, *module.parameters()])


def test_a_module_that_is_not_batch_first_says_so():
    x = batch(items([3, 3, 3], 8)).float()
    with pytest.raises(NotImplementedError, match="batch_first=True"):
        nn.MultiheadAttention(8, 2)(x, x, x)
    with pytest.raises(NotImplementedError, match="batch_first=True"):
        nn.GRU(8, 2)(x)


def test_a_time_first_batch():
    parts = items([3, 0, 2], 4)
    x, table = batch(parts), leaf(3, 1, 4)
    y = x.transpose(0, 1)
    assert y.shape == (3, 3, 4) and y.ragged_dim == 0
    assert_same(y.to_padded_tensor(0), x.to_padded_tensor(0).transpose(0, 1))
    assert_same_training(
        (y * table + y).permute(1, 2, 0), [(p * table[: len(p), 0] + p).T for p in parts], [*parts, table]
    )
    assert_same_training(
        [y.sum(0), y[1:].softmax(0).transpose(0, 1), y[:, 2], torch.cat([y, y]).cumsum(0).transpose(0, 1)],
        [x.sum(1), x[:, 1:].softmax(1), parts[2], torch.cat([x, x], 1).cumsum(1)],
        parts,
    )
    for call in (lambda: y + x, lambda: x + y, lambda: y.tolist(), lambda: y.view(-1)):
        with pytest.raises((NotImplementedError, RuntimeError), match=r"the batch|do not combine"):
            call()


@pytest.mark.parametrize("lengths", [[3, 0, 5, 3], [0, 0], [1]])
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {"bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_recurrent_modules(real_device, lengths, batch_first, kind, options):
    module = kind(4, 3, batch_first=batch_first, **options).to(real_device, torch.float64)
    parts, directions = items(lengths, 4, device=real_device), 1 + module.bidirectional
    widths = (2, 3) if kind is nn.LSTM else (3,)
    states = [leaf(module.num_layers * directions, len(lengths), width, device=real_device) for width in widths]

    def run(x, states):
        out, last = module(x, tuple(states) if kind is nn.LSTM else states[0])
        return out, list(last) if kind is nn.LSTM else [last]

    out, last = run(batch(parts) if batch_first else batch(parts).transpose(0, 1), states)
    each = [
        run(x, [s[:, i].contiguous() for s in states])
        if len(x)
        else (x.new_zeros(0, widths[0] * directions), [s[:, i] for s in states])
        for i, x in enumerate(parts)
    ]
    expected = [y for y, _ in each], [torch.stack(s, 1) for s in zip(*[s for _, s in each], strict=True)]
    actual = out if batch_first else out.transpose(0, 1), last
    assert_same_training(actual, expected, [*parts, *states, *module.parameters()])


def test_torchs_pack_sequence_takes_a_batch():
    parts = items([2, 5, 3], 4)
    assert_same(*(nn.utils.rnn.pack_sequence(x, enforce_sorted=False) for x in (batch(parts), parts)))


def check_on_channels(function, lengths, device, parameters=()):
    """An empty item stays empty, and a batch with an item that the dense function rejects raises."""
    parts = [leaf(4, n, device=device) for n in lengths]
    x = nested.as_nested_tensor(parts, jagged_dim=2)
    try:
        each = [function(part[None]) for part in parts if part.shape[1]]
    except RuntimeError:
        assume(device == "cpu")
        with pytest.raises(RuntimeError, match="item"):
            function(x)
        return
    actual = function(x)
    for k, result in enumerate(actual if isinstance(actual, tuple) else [actual]):
        rows = [y for y, n in zip(result.unbind(), lengths, strict=True) if n or y.shape[1]]
        expected = [(y[k] if isinstance(actual, tuple) else y)[0] for y in each]
        assert_same_training(rows, expected, [*parts, *parameters])
        assert padded_size(result, 2) == max(y.shape[1] for y in expected)


window_lengths = st.lists(st.sampled_from([0, 2, 7, 8, 9, 10, 21]), min_size=1, max_size=4).filter(any)
small = st.integers(1, 3)


@given(
    window_lengths,
    st.integers(1, 4),
    small,
    st.sampled_from([0, 1, 4, "same", "valid"]),
    small,
    st.sampled_from([1, 2, 4]),
)
def test_conv1d(real_device, lengths, size, stride, padding, dilation, groups):
    module = (
        nn.Conv1d(4, 8, size, 1 if padding == "same" else stride, padding, dilation, groups).to(real_device).double()
    )
    check_on_channels(module, lengths, real_device, list(module.parameters()))


@given(window_lengths, st.integers(1, 5), small, st.integers(0, 2), small, st.booleans(), st.booleans(), st.booleans())
def test_pooling(real_device, lengths, size, stride, padding, dilation, ceil, option, average):
    padding = min(padding, size // 2)
    assume(average or dilation == 1 or 2 not in lengths)  # a window could then hold padding alone
    module = (
        nn.AvgPool1d(size, stride, padding, ceil, option)
        if average
        else nn.MaxPool1d(size, stride, padding, dilation, option, ceil)
    )
    check_on_channels(module, lengths, real_device)


@pytest.mark.parametrize(
    "module",
    [
        *(nn.Conv1d(4, 2, 3, padding=2, padding_mode=mode) for mode in ("reflect", "replicate", "circular")),
        *(nn.AdaptiveAvgPool1d(size) for size in (1, 4)),
        *(nn.AdaptiveMaxPool1d(size, indices) for size, indices in [(1, False), (4, True)]),
        nn.LPPool1d(2, 3, 2),
        nn.ConstantPad1d((2, -1), 1.5),
    ],
    ids=str,
)
def test_other_modules_on_channels(real_device, module):
    check_on_channels(module.to(real_device).double(), [3, 10, 7], real_device, list(module.parameters()))


@pytest.mark.parametrize(
    "module",
    [nn.AvgPool1d(2), nn.MaxPool1d(3, 2, 1), nn.AdaptiveAvgPool1d(4), nn.AdaptiveMaxPool1d(2), nn.LPPool1d(2, 3)],
)
def test_pooling_along_a_dense_dim(real_device, module):
    items = [leaf(n, 6, device=real_device) for n in (3, 1, 4)]
    assert_same_training(module(nested.as_nested_tensor(items)), [module(item) for item in items], items)
    no_rows = nested.nested_tensor([torch.zeros(0, 6)] * 2, device=real_device)
    assert module(no_rows).shape == (2, 0, module(items[0]).shape[1])


def test_pooling_along_a_dense_dim_gives_indices():
    x = nested.nested_tensor([[[1.0, 5.0, 7.0, 2.0]], [[4.0, 3.0, 0.0, 6.0]] * 2])
    assert nn.MaxPool1d(2, return_indices=True)(x)[1].tolist() == [[[1, 2]], [[0, 3]] * 2]


def test_pooling_at_the_edges_of_arithmetic():
    large = nested.nested_tensor([torch.full((1, 100), 1000.0).half()], jagged_dim=2)
    assert F.avg_pool1d(large, 100, ceil_mode=True).tolist() == [[[1000]]]
    part = torch.tensor([[0.0, 0, 1, 2]], requires_grad=True)
    assert_same_training(
        F.lp_pool1d(nested.as_nested_tensor([part], jagged_dim=2), 2, 2), [F.lp_pool1d(part, 2, 2)], [part], 1e-6
    )
    with_empty = nested.nested_tensor([torch.ones(1, 3), torch.ones(1, 0)])
    assert nn.Conv1d(1, 1, 3, padding=1, padding_mode="reflect")(with_empty).lengths().tolist() == [3, 0]


def test_nothing_leaks_between_items():
    x = nested.nested_tensor([torch.ones(1, 4), torch.full((1, 3), math.nan), torch.ones(1, 5)])
    for module in (nn.Conv1d(1, 1, 3, 2, 2), nn.MaxPool1d(3, 2, 1, ceil_mode=True), nn.AvgPool1d(2, 3, ceil_mode=True)):
        assert module(x).isnan().any(2).flatten().tolist() == [False, True, False]


def test_a_convolution_of_an_empty_batch():
    x = nested.nested_tensor([torch.ones(4, 3)], jagged_dim=2)[:0]
    assert nn.Conv1d(4, 2, 3, 2)(x).shape == (0, 2, 0)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_counts_real_rows(real_device, training):
    ours, dense = (nn.BatchNorm1d(4).to(real_device).double().train(training) for _ in range(2))
    parts = items([3, 0, 6], 4, device=real_device)
    assert_same_training(
        ours(batch(parts).transpose(1, 2)).transpose(1, 2), dense(torch.cat(parts)).split([3, 0, 6]), parts
    )
    assert_close(ours.state_dict(), dense.state_dict())


class GPT(nn.Module):
    def __init__(self, rotary):
        super().__init__()
        self.rotary, self.tokens, self.places, self.norm = (
            rotary,
            nn.Embedding(11, 8),
            nn.Embedding(40, 8),
            nn.LayerNorm(8),
        )
        self.qkv, self.head = nn.Linear(8, 24), nn.Linear(8, 11)

    def forward(self, ids):
        places = torch.arange(ids.padded_shape[1], device=ids.device)
        x = self.tokens(ids) if self.rotary else self.tokens(ids) + self.places(places)
        batch, length, width = x.shape
        q, k, v = (y.view(batch, length, 2, 4).transpose(1, 2) for y in self.qkv(self.norm(x)).chunk(3, -1))
        if self.rotary:
            angles = places[:, None] * torch.tensor([1, 0.1, 1, 0.1], device=ids.device)
            q, k = (y * angles.cos() + torch.cat([-y[..., 2:], y[..., :2]], -1) * angles.sin() for y in (q, k))
        return self.head(x + sdpa(q, k, v, is_causal=True).transpose(1, 2).reshape(batch, length, width))


class Channels(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class SelfAttending(nn.Module):
    def __init__(self, module, count, **options):
        super().__init__()
        self.module, self.count, self.options = module, count, options

    def forward(self, x):
        return self.module(*[x] * self.count, **self.options)


COMPILED = {
    "learned": lambda: GPT(False),
    "rotary": lambda: GPT(True),
    "transformer": lambda: SelfAttending(transformer(batch_first=True), 2, tgt_is_causal=True),
    "weights": lambda: SelfAttending(nn.MultiheadAttention(8, 2, batch_first=True), 3),
    "convolution": lambda: Channels(
        nn.Conv1d(8, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(), nn.ConstantPad1d(1, 0)
    ),
    "strides": lambda: Channels(
        nn.Conv1d(8, 4, 3, 2, 1),
        nn.MaxPool1d(2),
        nn.Conv1d(4, 4, 3, padding=2, dilation=2),
        nn.Conv1d(4, 6, 2, 1, 1, groups=2),
        nn.AvgPool1d(2, 1, 1),
        nn.AdaptiveMaxPool1d(1),
    ),
}


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("name", "training", "backend"),
    [
        *((name, True, "inductor" if name == "rotary" else "aot_eager") for name in COMPILED),
        ("strides", True, "inductor"),
        ("transformer", False, "aot_eager"),
        ("weights", False, "aot_eager"),
    ],
)
def test_compiles_whole(real_device, name, training, backend):
    model = COMPILED[name]()
    model = (
        (model if isinstance(model, GPT) else nn.Sequential(nn.Embedding(11, 8), model)).to(real_device).train(training)
    )
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for lengths in ([5, 12, 7], [13, 9], [4, 4, 6, 17])[: 1 if backend == "inductor" else 3]:  # it takes long
        ids = nested.nested_tensor([torch.randint(11, (n,), device=real_device) for n in lengths])
        with torch.set_grad_enabled(training):
            assert_same_training(compiled(ids), model(ids), model.parameters(), 2e-4)
    assert counter.frame_count <= 2
