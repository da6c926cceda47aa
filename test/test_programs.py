"""Random chains of supported functions on random batches, against the same chain on each item alone."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_training, leaf, padded_size

import torch_ragged as nested

WIDTH = 4
generator = torch.Generator().manual_seed(0)
MATRIX, TABLE, FILTERS = (
    torch.randn(shape, dtype=torch.float64, generator=generator) / 2
    for shape in [(WIDTH, WIDTH), (4000, WIDTH), (WIDTH, WIDTH, 3)]
)


def in_place(x):
    return (x + 1).mul_(2).sub_(x)


def in_place_through_a_view(x):
    y = x * 1
    y[..., :2].mul_(3)
    y.transpose(1, 2).add_(1)
    return y


def assign(x):
    y = x.clone()
    y[:, 1:] = x[:, :-1] * 2
    return y


def attend(x):
    heads = x.unflatten(2, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)


def convolve(x):
    x = F.pad(x, (0, 0, 0, 1))  # the dense function takes no empty item
    return F.conv1d(x.transpose(1, 2), FILTERS.to(x.device), padding=1).transpose(1, 2)


# Each keeps the shape (B, T, WIDTH), though not T.
STEPS = {
    "tanh": torch.tanh,
    "arithmetic": lambda x: x * x.sigmoid() - 0.5,
    "where": lambda x: torch.where(x > 0.1, x, x.cos()),
    "linear": lambda x: F.linear(x, MATRIX.to(x.device)),
    "layer_norm": lambda x: F.layer_norm(x, (WIDTH,), eps=0.1),
    "table": lambda x: x + TABLE.to(x.device)[: padded_size(x, 1)],
    "centre": lambda x: x - x.sum(1, keepdim=True) / 7,
    "softmax": lambda x: x.softmax(1),
    "log_softmax transposed": lambda x: x.transpose(1, 2).log_softmax(-1).transpose(1, 2),
    "cumsum": lambda x: x.cumsum(1) / 3,
    "flip": lambda x: x.flip(1, 2),
    "roll": lambda x: x.roll(2, 1),
    "drop first": lambda x: x[:, 1:],
    "every other": lambda x: x[:, ::2],
    "pad": lambda x: F.pad(x, (0, 0, 1, 2), value=0.5),
    "join": lambda x: torch.cat([x, x.sin()], 1),
    "swap halves": lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    "expand": lambda x: x[..., :1].expand(-1, -1, WIDTH),
    "gram": lambda x: (x @ (x.mT @ x)).tanh(),
    "scores": lambda x: (x @ x.mT).softmax(-1) @ x,
    "in place": in_place,
    "in place through a view": in_place_through_a_view,
    "assign": assign,
    "attend": attend,
    "convolve": convolve,
}
ENDINGS = {
    "items": lambda x: x,
    "sum": lambda x: x.sum(1),
    "last": lambda x: F.pad(x, (0, 0, 1, 0))[:, -1],
    "logsumexp": lambda x: F.pad(x, (0, 0, 1, 0)).logsumexp((1, 2)),
}
batches = st.one_of(
    st.lists(st.sampled_from([0, 1, 2, 3, 9]), max_size=5),
    st.lists(st.sampled_from([0, 1]), max_size=4),
    st.builds(lambda length, count: [length] * count, st.integers(1, 5), st.integers(1, 4)),
)


def chains(longest):
    return st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=longest)


def check(device, lengths, names, ending, strided, prepare):
    def program(x):
        for name in names:
            x = STEPS[name](x)
        return ENDINGS[ending](x)

    source = leaf(WIDTH, sum(lengths), device=device) if strided else leaf(sum(lengths), WIDTH, device=device)
    values = source.T if strided else source
    counts = torch.tensor(lengths, dtype=torch.int32 if strided else torch.int64, device=device)
    actual = prepare(program)(nested.nested_tensor_from_jagged(values, lengths=counts))
    expected = [program(item[None])[0] for item in (values.split(lengths) if lengths else [])]
    assert actual.shape[0] == len(lengths)
    assert_same_training(actual.unbind(), expected, [source], 1e-6)


@settings(max_examples=settings().max_examples * 5)
@given(batches, chains(6), st.sampled_from(list(ENDINGS)), st.booleans())
def test_eager(device, lengths, names, ending, strided):
    check(device, lengths, names, ending, strided, lambda program: program)


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
@settings(max_examples=settings().max_examples // 4, report_multiple_bugs=False)
@given(batches, chains(3), st.sampled_from(list(ENDINGS)), st.booleans())
def test_compiled(real_device, lengths, names, ending, strided):
    torch.compiler.reset()
    check(real_device, lengths, names, ending, strided, torch.compile(fullgraph=True, backend="aot_eager"))
