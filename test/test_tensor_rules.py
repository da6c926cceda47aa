"""The rule: a function gives what it would give on each item alone, as a dense batch of one."""

import pytest
import torch
import torch.nn.functional as F
from support import leaf, padded_size
from torch.testing import assert_close

import torch_ragged as nested

LENGTHS = [5, 2, 7, 3]
WEIGHT = torch.linspace(-1, 1, 30, dtype=torch.float64).view(5, 6)


def w(x):
    return WEIGHT.to(x.device)


def heads(x):
    return x.unflatten(-1, (2, 3))


def channels(x):
    return x.transpose(1, 2)


def assigned(index, value):
    def function(x, y, u):
        x = x.clone()
        x[index] = value(y, u)
        return x

    return function


ALL = slice(None)
# Functions of two batches (B, T, 6) with equal lengths, built apart, and a dense (B, 1, 6).
CASES = {
    "arithmetic": lambda x, y, u: (2 - x) * y / (1 + y**2) + (-x).abs() % 0.7,
    "dense per item": lambda x, y, u: u * x + u[..., :1],
    "dense per position": lambda x, y, u: x * torch.arange(padded_size(x, 1), device=x.device)[:, None],
    "dense padded": lambda x, y, u: x + u * torch.arange(padded_size(x, 1), device=x.device)[:, None],
    "where": lambda x, y, u: torch.where((x > 0) & ~(y > 1), x, u).masked_fill(y < -1, 3.0),
    "keywords": lambda x, y, u: torch.clamp(input=x, min=y).add(other=u, alpha=2),
    "activations": lambda x, y, u: F.gelu(x) + F.silu(y) + F.relu(x * 1, inplace=True) + F.leaky_relu(y, 0.3),
    "in place": lambda x, y, u: (x * 1).mul_(y.detach()).add_(u).tanh_(),
    "maximum": lambda x, y, u: torch.max(x, y),
    "complex": lambda x, y, u: torch.view_as_real(torch.complex(x, y).conj() * 1j).sum(-1) + torch.complex(x, y).imag,
    "dtypes": lambda x, y, u: x.float().type_as(y) + torch.ones_like(x, dtype=torch.int32),
    "transpose": lambda x, y, u: channels(x) * u.mT,
    "permute": lambda x, y, u: heads(x).permute(0, 3, 2, 1).movedim(1, -1),
    "squeeze": lambda x, y, u: x.unsqueeze(1).unsqueeze(-1).squeeze(1),
    "view heads": lambda x, y, u: x.view(x.size(0), x.size(1), -1, 3).transpose(1, 2),
    "view back": lambda x, y, u: heads(x).transpose(1, 2).transpose(1, 2).contiguous().view(x.size(0), -1, 6),
    "view one row": lambda x, y, u: x.reshape(x.size(0), -1),
    "flatten": lambda x, y, u: heads(x).flatten(1, 2),
    "expand": lambda x, y, u: torch.cat([x[..., :1].expand(-1, -1, 4), u.expand_as(x)], -1),
    "repeat": lambda x, y, u: x.repeat(1, 1, 2) + x.repeat_interleave(2, dim=2),
    "last row": lambda x, y, u: x[:, -1],
    "row and column": lambda x, y, u: x[:, 1, 2:],
    "slices": lambda x, y, u: x[:, -3:, ::2],
    "shift": lambda x, y, u: x[:, 1:] * y[:, :-1],
    "transposed slice": lambda x, y, u: channels(x)[:, 1, 1:],
    "new dims": lambda x, y, u: x[:, None, ..., None],
    "index list": lambda x, y, u: x[..., [4, 0, 4]],
    "rows by list": lambda x, y, u: x[:, [1, 0, -1]],
    "masked_select": lambda x, y, u: x.masked_select(y > 0).reshape(x.size(0), -1),
    "assign column": assigned((..., 0), lambda y, u: y[..., 1]),
    "assign row": assigned((ALL, -1), lambda y, u: u[:, 0]),
    "assign slice": assigned((ALL, slice(1, None)), lambda y, u: y[:, :-1]),
    "assign number": assigned((ALL, slice(0, 1), slice(2)), lambda y, u: 4),
    "split": lambda x, y, u: x.split([1, 5], -1)[1] * x.chunk(6, 2)[3] + x.unbind(2)[0][..., None],
    "cat rows": lambda x, y, u: torch.cat([u, x, y[:, 1:]], 1),
    "cat columns": lambda x, y, u: nested.cat([x, y], 2),
    "cat transposed": lambda x, y, u: torch.cat([channels(x), u.mT], -1),
    "stack": lambda x, y, u: torch.stack([x, y], 1),
    "pad": lambda x, y, u: F.pad(x, (1, -2, -1, 2), value=3.0),
    "reflect": lambda x, y, u: F.pad(x, (1, 2), "reflect"),
    **{
        f"{name} over {dim}": lambda x, y, u, name=name, dim=dim: getattr(torch, name)(x, dim=dim, keepdim=dim == 1)
        for name in ("sum", "mean", "amax", "logsumexp", "var", "std", "nansum", "nanmean", "norm")
        for dim in (1, -1, (1, 2))
    },
    "transposed sum": lambda x, y, u: heads(x).transpose(1, 2).sum((1, 2)),
    "prod": lambda x, y, u: channels(x).prod(-1),
    "max": lambda x, y, u: x.max(1).values * x.min(1).indices + x.argmax(1),
    "any": lambda x, y, u: (x > 1).any(1) * u[:, 0] + (x > 0).count_nonzero(1),
    "centre": lambda x, y, u: x - x.mean(1, keepdim=True),
    "norms": lambda x, y, u: x.norm(1, 1) + torch.linalg.vector_norm(x, torch.inf, 1) + F.normalize(x, dim=1).sum(1),
    "softmax": lambda x, y, u: (
        x.softmax(1) + F.log_softmax(channels(y), -1).mT + F.softmax(x, dim=-1) + F.softmin(x, 1)
    ),
    "cumsum": lambda x, y, u: x.cumsum(1) + x.cumsum(2) + x.cumprod(2),
    "sort": lambda x, y, u: x.sort(1, descending=True).values + y.gather(1, x.argsort(1)) + x.sort().values,
    "topk": lambda x, y, u: channels(x).topk(2).values,
    "gather dense": lambda x, y, u: x.gather(1, x.argmax(1, keepdim=True)),
    "gather columns": lambda x, y, u: x.gather(2, y.argmax(2, keepdim=True)),
    "take_along_dim": lambda x, y, u: x.take_along_dim(y[..., :1].argsort(1), 1),
    "scatter": lambda x, y, u: x.scatter(2, y.argmax(2, keepdim=True), src=y[..., :1]),
    "numpy names": lambda x, y, u: x.softmax(axis=1).swapaxes(axis0=1, axis1=2).var(axis=2, keepdims=True),
    "view merged": lambda x, y, u: x.reshape(x.size(0), x.size(1) * 2, 3),
    "gaussian": lambda x, y, u: F.gaussian_nll_loss(x, u, y[..., 0].exp(), reduction="none"),
    "distance": lambda x, y, u: F.pairwise_distance(x, x2=u) + F.pairwise_distance(y, w(x)[:1]),
    "flip and roll": lambda x, y, u: x.flip(1, 2) + y.roll((-1, 2), (1, 2)),
    "linear": lambda x, y, u: F.linear(x, w(x), w(x)[:, 0]) + x @ w(x).T,
    "embedding": lambda x, y, u: F.embedding((x[..., 0] > 0).long(), w(x)) * y,
    "embedding_bag": lambda x, y, u: F.embedding_bag(
        (x[..., 0] > 0).long(), w(x), mode="sum", per_sample_weights=y[..., 0]
    ),
    "layer_norm": lambda x, y, u: F.layer_norm(x, (6,), w(x)[0], w(x)[1]) + F.rms_norm(y, (6,), w(x)[2]),
    "norm over rows": lambda x, y, u: F.layer_norm(x, x.shape[1:]),
    "group_norm": lambda x, y, u: F.group_norm(channels(x), 2, w(x)[0], w(x)[1]) + F.instance_norm(channels(y)),
    "prelu and glu": lambda x, y, u: F.glu(F.prelu(channels(x), w(x)[0]), 1),
    "cosine": lambda x, y, u: F.cosine_similarity(x, u, dim=-1),
    "matrix per item": lambda x, y, u: x @ (u.mT * w(x).T),
    "matrix on the left": lambda x, y, u: u @ channels(x),
    "over the rows": lambda x, y, u: torch.bmm(channels(x), y),
    "heads": lambda x, y, u: (q := heads(x).transpose(1, 2)) @ (q.mT @ heads(y).transpose(1, 2)),
    "per row": lambda x, y, u: heads(x) @ heads(y).mT,
    "einsum": lambda x, y, u: torch.einsum("btd,ed->bet", x, w(x)),
    "einsum pooling": lambda x, y, u: torch.einsum("bt,btd->bd", torch.einsum("btd,bd->bt", x, u[:, 0]), y),
    "einsum of three": lambda x, y, u: torch.einsum("...td,...td,ed->...e", x, y, w(x)),
    "mse": lambda x, y, u: (
        F.mse_loss(x, y, reduction="none") + F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none")
    ),
    "cross_entropy": lambda x, y, u: F.cross_entropy(channels(x), y.argmax(-1), reduction="none", label_smoothing=0.1),
    "soft labels": lambda x, y, u: F.cross_entropy(channels(x), channels(y.softmax(-1)), reduction="none"),
}


# The reference for the first is another function, and torch cannot compile the second on dense tensors either.
EAGER_ONLY = ("masked_select", "gaussian")


def inputs(device, lengths=LENGTHS):
    xs, ys = ([leaf(n, 6, device=device) for n in lengths] for _ in range(2))
    return xs, ys, leaf(len(lengths), 1, 6, device=device)


def check_against_each_item(function, reference, xs, ys, u):
    result = list(function(nested.as_nested_tensor(xs), nested.as_nested_tensor(ys), u).unbind())
    expected = [reference(x[None], y[None], row[None])[0] for x, y, row in zip(xs, ys, u, strict=True)]
    assert_close(result, expected)
    seeds = [torch.randn_like(item) for item in expected]
    options = {"allow_unused": True, "materialize_grads": True}
    assert_close(*(torch.autograd.grad(items, [*xs, *ys, u], seeds, **options) for items in (result, expected)))


@pytest.mark.parametrize("name", CASES)
def test_equals_each_item(device, name):
    function = CASES[name]
    if name == "masked_select":
        function = lambda x, y, u: x.masked_select(y > 0)  # noqa: E731
    check_against_each_item(function, CASES[name], *inputs(device))


@pytest.mark.compiles
@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in EAGER_ONLY and (" over " not in name or "sum" in name)]
)
def test_compiled_equals_each_item(real_device, fresh_compiler, name):
    check_against_each_item(
        torch.compile(CASES[name], fullgraph=True, backend="aot_eager"), CASES[name], *inputs(real_device)
    )


@pytest.mark.parametrize("lengths", [[0, 3, 0], [0, 0], [1, 1], [4]])
@pytest.mark.parametrize(
    "name",
    [
        *("arithmetic", "dense per item", "dense per position", "dense padded", "transpose", "slices", "shift"),
        *("cat rows", "sum over 1", "softmax", "linear", "layer_norm", "matrix per item", "over the rows", "stack"),
    ],
)
def test_empty_and_equal_items(device, name, lengths):
    check_against_each_item(CASES[name], CASES[name], *inputs(device, lengths))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.sum() + x.mean() + x.max() + x.var() + x.norm(),
        lambda x, y: x.sum((0, 1)) if x.dim() == 3 else x.sum(0),
        lambda x, y: F.mse_loss(x, y) + F.l1_loss(x, y, reduction="sum") + F.kl_div(x, y.exp(), reduction="sum"),
        lambda x, y: F.cross_entropy(x.view(-1, 6), y.argmax(-1).view(-1), ignore_index=2),
        lambda x, y: F.cross_entropy(x.transpose(1, -1), y.argmax(-1), w(x)[0].abs()),
        lambda x, y: F.nll_loss(x.flatten(0, -2), y.argmax(-1).flatten()),
        lambda x, y: F.cosine_embedding_loss(x, y, y[..., 0].sign().detach()),
        lambda x, y: F.batch_norm(x.transpose(1, -1), None, None, training=True).square().mul(y.transpose(1, -1)).sum(),
        lambda x, y: x[y > 0],
        lambda x, y: x[y[..., 0] > 0],
    ],
)
def test_the_whole_batch_counts_real_rows_only(device, function):
    xs, ys, _ = inputs(device)
    result, expected = function(*map(nested.as_nested_tensor, (xs, ys))), function(torch.cat(xs), torch.cat(ys))
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y.sum(), xs) for y in (result, expected)))


@pytest.mark.parametrize(
    "index", [slice(1, 3), slice(-1, None), slice(3, 1), slice(None, None, 2), [2, 0, -2], [True, False, True, True]]
)
def test_indexing_and_assigning_items(device, index):
    xs, _, _ = inputs(device)
    x, chosen = nested.as_nested_tensor(xs), torch.arange(4)[index].tolist()
    assert_close(x[index].unbind(), [xs[i] for i in chosen])
    x = x.detach().clone()
    x[index] = 7
    assert [bool((item == 7).all()) for item in x] == [i in chosen for i in range(4)]


def test_single_items_and_rows(device):
    xs, _, _ = inputs(device)
    x = nested.nested_tensor(xs)
    assert_close([x[-1], x[2, 3], x[1, :, 0]], [xs[-1], xs[2][3], xs[1][:, 0]])
    assert_close(x[torch.arange(4), x.lengths() - 1], x[:, -1])
    assert_close(torch.cat([x, x[:1]]).unbind(), [*xs, xs[0]])
    assert_close([part.unbind() for part in x.chunk(2)], [xs[:2], xs[2:]])
    x[1] = 0
    x[2][0] = 1
    x[x < -1] = 2
    assert x[1].count_nonzero() == 0 and x[2, 0].eq(1).all() and x.min() >= -1
    with pytest.raises(IndexError, match="index 4 is out of range"):
        x[4]


def test_unequal_lengths_name_the_first_item(device):
    a, b = (nested.nested_tensor([torch.ones(n, device=device) for n in lengths]) for lengths in ([2, 3, 1], [2, 1, 3]))
    for function in (torch.add, torch.Tensor.add_, F.mse_loss, lambda a, b: torch.stack([a, b], 2)):
        with pytest.raises(RuntimeError, match="item 1 has 3 rows in one and 1 in the other"):
            function(a, b)
    assert not torch.equal(a, b)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum((1, 1)),
        lambda x: x.flip(1, 1),
        lambda x: x.repeat(2),
        lambda x: torch.einsum("btd->btq", x),
        lambda x: x.scatter(2, torch.zeros(1, 1, 1, dtype=torch.int64), 0.0),
        lambda x: torch.add(x.detach(), 1, out=x.detach()[..., :1]),
        lambda x: x.mT.mul_(2),
        lambda x: setattr(x, "grad", x.detach().flip(0)),
        lambda x: x.detach().apply_(abs),
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())).sum(),
    ],
)
def test_bad_calls_raise(function):
    with pytest.raises((RuntimeError, BufferError)):
        function(nested.nested_tensor(inputs("cpu")[0], requires_grad=True))


def test_the_larger_padded_length_wins(device):
    values, offsets = torch.ones(3, device=device), torch.tensor([0, 1, 3], device=device)
    a, b = (nested.nested_tensor_from_jagged(values, offsets, max_seqlen=n) for n in (2, 5))
    assert (a + b).shape == (b + a).shape == (2, 5)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("fft_irfft", lambda x: torch.fft.irfft(x, dim=1)),
        ("det", lambda x: x.det()),
        ("sum", lambda x: x.sum(0)),
        ("softmax", lambda x: x.softmax(0)),
        ("linear", lambda x: F.linear(x.mT, torch.ones(2, 7))),
        ("view", lambda x: x.view(2, -1, 6)),
        ("numpy", lambda x: x.numpy()),
    ],
)
def test_what_has_no_meaning_names_the_way_out(name, function):
    with pytest.raises(NotImplementedError, match=f"{name}.*to_padded_tensor"):
        function(nested.nested_tensor(inputs("cpu")[0]))
