"""Functions of speech, of pairs within an item, along an item and of dense dims, against each item alone."""

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from support import assert_same_training, each_alone, leaf
from torch import nn
from torch.testing import assert_close

import torch_ragged as nested

LENGTHS = [9, 30, 6, 12]


def weights(x, *shape):
    return torch.arange(torch.Size(shape).numel()).view(shape).cos().to(x.device, x.dtype)


def spectrogram(x, **options):
    window = torch.hann_window(6).to(x.device, x.dtype)
    return torch.view_as_real(torch.stft(x[..., 0], 6, 2, window=window, return_complex=True, **options))


def durations(x):
    return (x[..., 0].detach().abs() * 2).long()


def scores(x):
    return x @ x[:, 1:].mT


# Of (B, T, 4).
FUNCTIONS = {
    "stft": spectrogram,
    "stft with zeros": lambda x: spectrogram(x, pad_mode="constant", normalized=True),
    "stft without a centre": lambda x: spectrogram(x, center=False, onesided=False),
    "frames": lambda x: x.unfold(1, 3, 2),
    "durations": lambda x: x.repeat_interleave(
        durations(x) if nested.is_nested(x) and x.size(0) != 1 else durations(x)[0], 1
    ),
    "differences of pairs": lambda x: x[:, :, None] - x[:, None],
    "cdist": lambda x: torch.cdist(x, x[:, 1:] + 1),
    "cdist of sums": lambda x: torch.cdist(x, x[:, 1:] + 1, 1),
    "cdist to a codebook": lambda x: torch.cdist(x, weights(x, 1, 40, 4)),
    "neighbours": lambda x: torch.cdist(x, x[:, 1:] + 1).topk(3, largest=False).values,
    "MaxSim": lambda x: scores(x).max(2).values.sum(1),
    "baddbmm": lambda x: torch.baddbmm(scores(x), x, x[:, 1:].mT, alpha=2),
    "triangles": lambda x: scores(x).tril(1) + scores(x).triu(2),
    "diagonal": lambda x: scores(x).diagonal(-1, 1, 2),
    "diag_embed": lambda x: torch.diag_embed(x[..., 0]),
    "gather of pairs": lambda x: scores(x).gather(2, scores(x).argsort(2)[..., :2]),
    "cat of pairs": lambda x: torch.cat([scores(x), scores(x) * 2], 1),
    "median": lambda x: x.median(1).values + x.nanmedian(1).indices,
    "quantile": lambda x: x.quantile(0.3, 1) + x.nanquantile(0.8, 1, interpolation="nearest"),
    "kthvalue": lambda x: x.kthvalue(3, 1, True).values,
    "diff": lambda x: x.diff(2, 1),
    "cumprod": lambda x: x.cumprod(1),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "cummax": lambda x: x.cummax(1).values + x.round().cummin(1).indices,
    "searchsorted": lambda x: torch.searchsorted(x[..., 0].round().sort(1).values, x[:, 1:, 1].round(), right=True),
    "scatter_add": lambda x: x.scatter_add(1, x.argsort(1) // 2, x * 2),
    "index_add": lambda x: x.index_add(1, torch.tensor([0, 3, 3], device=x.device), x[:, :3] * 0 + 1),
    "index_fill": lambda x: x.index_fill(2, torch.tensor([0, -1], device=x.device), 2.0),
    "from the first row": lambda x: x - x[:, :1],
    "cross-entropy": lambda x: F.cross_entropy(x[..., 0], x[..., 1].argmax(1), reduction="none", label_smoothing=0.1),
    "soft cross-entropy": lambda x: F.cross_entropy(x[..., 0], x[..., 1].softmax(1), reduction="none"),
    "trapezoid": lambda x: torch.trapezoid(x, x.cumsum(1), dim=1),
    "slice_scatter": lambda x: x.slice_scatter(x[:, 1:] * 2, 1, None, -1),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2j),
    "fft of each item": lambda x: torch.fft.fftn(x, dim=(1, 2)).real + torch.fft.ifft(x * 2j, dim=1).imag,
    "rfft of each item": lambda x: torch.fft.rfft(x, dim=1, norm="ortho").real,
    "linalg": lambda x: torch.linalg.solve(x.unflatten(2, (2, 2)), x.unflatten(2, (2, 2)).mT).det(),
    "cross": lambda x: torch.linalg.cross(x[..., :3], x[..., 1:]),
    "bilinear": lambda x: F.bilinear(x, x, weights(x, 3, 4, 4)),
    "tensordot": lambda x: torch.tensordot(x, weights(x, 4, 3), 1),
    "Normal": lambda x: D.Normal(x, x.exp(), validate_args=False).log_prob(x * 2),
    "KL": lambda x: D.kl_divergence(D.Normal(x, x.exp(), False), D.Normal(x * 2, x.square(), False)),
    "Bernoulli": lambda x: D.Bernoulli(logits=x, validate_args=False).entropy(),
    "Categorical": lambda x: D.Categorical(logits=x, validate_args=False).log_prob(x.argmax(2)),
    "Categorical of rows": lambda x: D.Categorical(logits=x[..., 0], validate_args=False).entropy(),
}
# Directly, these would need a length as a number, or would mean the whole batch.
OF_ONE_ITEM = {
    "unique_consecutive": lambda x: torch.cat(durations(x)[0].unique_consecutive(return_counts=True))[None],
    "unique": lambda x: torch.cat(durations(x)[0].unique(return_inverse=True))[None],
    "nonzero": lambda x: (x[0] > 0).nonzero()[None],
    "histc": lambda x: x.detach().histc(5, -1, 1)[None],
    "linspace": lambda x: x * torch.linspace(0, 2, x.size(1), device=x.device, dtype=x.dtype)[:, None],
    "meshgrid": lambda x: torch.stack(torch.meshgrid(x[0, :, 0], x[0, 1:, 1], indexing="xy"))[None],
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x.flip(1)),
    "index_add by durations": lambda x: torch.zeros_like(x).index_add(1, durations(x)[0] % 3, x),
    "index_select of pairs": lambda x: scores(x).index_select(2, durations(x)[0] % 3),
    "pad by a tensor": lambda x: F.pad(x.mT, (1, durations(x)[0, 0] % 3), "reflect"),
    "full of the length": lambda x: torch.full((1, 2), x.size(1), device=x.device) + x.new_full((1, 1), x.size(1) - 1),
    "pad pairs by lengths": lambda x: F.pad(scores(x), (x.size(1) % 4, 1, 1 - x.size(1) % 3, 2), value=-3.0),
    "steps after the length": lambda x: torch.arange(x.size(1), x.size(1) + 3, device=x.device).view(-1, 3),
    "checked Normal": lambda x: D.Normal(x, x.exp()).log_prob(x * 2),
}


def check(call, function, device="cpu", lengths=LENGTHS):
    items = [leaf(n, 4, device=device) for n in lengths]
    assert_same_training(call(nested.as_nested_tensor(items)).unbind(), each_alone(function, items), items, 1e-7)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_directly(device, name):
    check(FUNCTIONS[name], FUNCTIONS[name], device)


@pytest.mark.parametrize("name", FUNCTIONS | OF_ONE_ITEM)
def test_under_per_item_without_a_loop(real_device, name):
    function = (FUNCTIONS | OF_ONE_ITEM)[name]
    check(nested.per_item(function, loop=False), function, real_device)


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "KL"])  # nor does that of dense tensors
def test_compiled(name):
    compiled = torch.compile(nested.per_item(FUNCTIONS[name]), fullgraph=True, backend="aot_eager")
    for lengths in (LENGTHS, [7, 40, 11]):
        check(compiled, FUNCTIONS[name], lengths=lengths)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("form", ["time first", "batch first", "padded targets", "joined targets"])
def test_ctc_loss_equals_that_of_the_padded_batch(device, form, reduction):
    frames, counts = [9, 70, 2, 12, 0], [3, 20, 3, 0, 0]
    items, labels = (
        [leaf(n, 5, device=device) for n in frames],
        [torch.randint(1, 5, (n,), device=device) for n in counts],
    )
    scores, targets = nested.as_nested_tensor(items).log_softmax(2), nested.nested_tensor(labels)
    options = torch.tensor(frames), torch.tensor(counts), 0, reduction, True
    expected = F.ctc_loss(scores.to_padded_tensor(0).transpose(0, 1), targets.to_padded_tensor(1), *options)
    given = {"padded targets": targets.to_padded_tensor(1), "joined targets": torch.cat(labels)}.get(form, targets)
    actual = F.ctc_loss(scores if form == "batch first" else scores.transpose(0, 1), given, *options)
    assert_same_training(actual, expected, items)


def test_ctc_loss_names_a_length_that_is_too_long():
    scores, targets = nested.nested_tensor([torch.zeros(n, 3) for n in (4, 2)]), torch.ones(2, 1).long()
    with pytest.raises(RuntimeError, match=r"input_lengths must be.*item 1 has 2"):
        F.ctc_loss(scores, targets, [4, 3], [1, 1])


def test_wav2vec2_trains_on_its_own_ctc_loss():
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    sizes = {
        "vocab_size": 9,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    front = {"conv_dim": (4, 4), "conv_stride": (3, 2), "conv_kernel": (5, 3), "num_conv_pos_embedding_groups": 2}
    model = Wav2Vec2ForCTC(Wav2Vec2Config(**sizes, **front, num_conv_pos_embeddings=4, mask_time_prob=0)).eval()
    waves, labels = [torch.randn(n) for n in (90, 150, 64)], [torch.randint(1, 9, (n,)) for n in (3, 7, 2)]

    def loss(wave, text):
        return model(wave, labels=text).loss[None]

    actual = nested.per_item(loss, loop=False)(nested.nested_tensor(waves), nested.nested_tensor(labels))
    assert_same_training(actual.unbind(), each_alone(loss, waves, labels), list(model.lm_head.parameters()), 1e-4)


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_draws_from_each_items_own_weights(real_device, replacement):
    weights = [torch.tensor([1.0, 0, 3, 4], device=real_device), torch.tensor([1.0, 1], device=real_device)]
    drawn = nested.nested_tensor(weights * 4000).multinomial(2, replacement)
    assert_close(drawn[::2, 0].bincount() / 4000, weights[0] / 8, atol=0.03, rtol=0)
    assert drawn[1::2].max() == 1 and (drawn[:, 0] == drawn[:, 1]).any() == replacement


def test_draws_keep_each_items_length(real_device):
    logits = nested.nested_tensor([torch.randn(n, 4, device=real_device) for n in LENGTHS])
    for dim in (1, 2):
        hard = F.gumbel_softmax(logits, hard=True, dim=dim)
        assert_close(hard.sum(dim).sum(), torch.tensor(16.0 if dim == 1 else sum(LENGTHS)).to(hard.device, hard.dtype))
    for sample in (
        D.Normal(logits, 1.0).rsample(),
        D.Bernoulli(logits=logits).sample(),
        D.Gamma(logits.exp(), 1.0).sample(),
    ):
        assert sample.lengths().tolist() == LENGTHS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16], ids=str)
def test_a_quantized_layer_scales_each_item_by_itself(dtype):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(16, 8)), dtype=dtype)
    items = [torch.randn(5, 16) * 100, torch.rand(3, 16), torch.zeros(2, 16), -torch.rand(4, 16) / 1e4]
    for call in (model, nested.per_item(model, loop=False)):
        assert_close(list(call(nested.nested_tensor(items)).unbind()), each_alone(model, items), atol=1e-3, rtol=1e-4)
