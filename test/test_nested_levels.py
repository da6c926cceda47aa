"""Batches of batches, against loops over plain lists."""

import copy
import itertools
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_training
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import torch_ragged as nested
from torch_ragged.data import collate, from_arrow, to_arrow

LISTS = [[[1, 2], [3]], [], [[4, 5, 6], [], [7]]]
SIZES = [[2, 4], [3, 1, 5], [2]]
sizes = st.lists(st.lists(st.integers(0, 4), max_size=4), min_size=1, max_size=4).filter(lambda each: any(each))


def documents(lengths=SIZES, device="cpu"):
    options = {"dtype": torch.float64, "device": device, "requires_grad": True}
    return [[torch.randn(n, 4, **options) for n in document] for document in lengths]


def batch_of(documents):
    return nested.as_nested_tensor(documents, jagged_dim=(1, 2))


def parts(x):
    return [list(document.unbind()) for document in x.unbind()]


def flat(documents):
    return list(itertools.chain.from_iterable(documents))


@pytest.mark.parametrize(
    "build",
    [
        lambda: nested.nested_tensor(LISTS),
        lambda: nested.nested_tensor([[np.array(s, np.int64) for s in d] for d in LISTS]),
        lambda: nested.nested_tensor([[torch.tensor(s) if s else [] for s in d] for d in LISTS]),
        lambda: nested.nested_tensor([nested.nested_tensor(d) if d else [] for d in LISTS]),
        lambda: nested.nested_tensor(nested.nested_tensor(LISTS)),
        lambda: nested.nested_tensor(pa.array(LISTS).to_numpy(zero_copy_only=False)),
        lambda: nested.nested_tensor_from_jagged(nested.nested_tensor(flat(LISTS)), torch.tensor([0, 2, 2, 5]).int()),
        lambda: nested.nested_tensor_from_jagged(nested.nested_tensor([[9], *flat(LISTS)]), [1, 3, 3, 6], [2, 0, 3]),
        lambda: nested.nested_tensor([[0, 0], [], [0, 0, 0]]).with_values(nested.nested_tensor(flat(LISTS))),
        lambda: from_arrow(pa.array([[[9]], *LISTS])[1:]),
        lambda: from_arrow(pa.chunked_array([LISTS[:1], LISTS[1:]])),
        lambda: collate([{"words": d} for d in LISTS])["words"],
        lambda: next(iter(DataLoader(LISTS, 3, num_workers=1, collate_fn=collate))),
        lambda: pickle.loads(pickle.dumps(nested.nested_tensor(LISTS))),
        lambda: copy.deepcopy(nested.nested_tensor(LISTS)),
        lambda: torch.load(Path(__file__).with_name("saved_v3.pt"), weights_only=True),
    ],
)
def test_building(build):
    x = build()
    assert isinstance(x, nested.RaggedTensor) and x.is_nested and x.dtype == torch.int64
    assert x.tolist() == LISTS == to_arrow(x).to_pylist() and x.values().tolist() == flat(LISTS)
    assert (x.shape, x.ragged_dim, len(x), x.numel()) == ((3, 3, 3), (1, 2), 3, 7)
    assert x.offsets().tolist() == [0, 2, 2, 5] and x.lengths().tolist() == [2, 0, 3]


def test_inner_lists_of_one_size_are_rows_unless_named():
    even = [[[1, 2], [3, 4]], [[5, 6]]]
    for build in (
        lambda dims: nested.nested_tensor(even, jagged_dim=dims),
        lambda dims: from_arrow(pa.array(even), jagged_dim=dims),
        lambda dims: collate(even, dims and {"": dims}),
    ):
        assert not build(None).values().is_nested and build((1, 2)).values().is_nested
        assert build(None).tolist() == build((1, 2)).tolist() == even
    assert nested.nested_tensor([[[1, 2], [3, 4]], [[5]]]).lengths().tolist() == [[2, 2], [1, 1]]  # matrices


@pytest.mark.parametrize(("lists", "dims"), [([[[1, 2]], [[3]], []], (1, 2)), ([[[1, 2]], [[]]], None)])
def test_empty_lists_stay_as_they_are(lists, dims):
    x = nested.nested_tensor(lists, jagged_dim=dims)
    assert (x.tolist(), x.dtype) == (lists, torch.int64)


def test_tensors_that_differ_only_between_items_are_a_level():
    assert nested.nested_tensor([[torch.ones(2)], [torch.ones(3)]]).values().lengths().tolist() == [2, 3]


def test_three_levels():
    lists = [LISTS, [[[8], [9, 9]]]]
    for x in (nested.nested_tensor(lists), from_arrow(pa.array(lists)), collate(lists)):
        assert x.tolist() == pickle.loads(pickle.dumps(x)).tolist() == lists and x.padded_shape == (2, 3, 3, 3)
        assert x.sum(3).sum(2).tolist() == x.sum((2, 3)).tolist() == [[6, 0, 22], [26]]
        assert x[[1, 0]].tolist() == lists[::-1] and x[0].tolist() == LISTS and x.sum() == x.to_padded_tensor().sum()


def test_bad_parts_are_named():
    words = nested.nested_tensor(flat(LISTS))
    with pytest.raises(RuntimeError, match="offsets"):
        nested.nested_tensor_from_jagged(words, [0, 2, 4])
    with pytest.raises(ValueError, match="a batch of 3 items"):
        nested.nested_tensor([[1, 2], [3]]).with_values(words)
    with pytest.raises(ValueError, match="row 1 has one of 1"):
        from_arrow(pa.array([[[1, 2]], [[3]]]), jagged_dim=(1,))
    with pytest.raises(ValueError, match="row 2 holds a null"):
        from_arrow(pa.array([[[1, 2], [3]], [], [[4], [None]]]))
    with pytest.raises(RuntimeError, match="item 1 has 0 rows in one and 1 in the other"):
        nested.nested_tensor(LISTS) + nested.nested_tensor_from_jagged(words, [0, 2, 3, 5])
    state = nested.nested_tensor(LISTS).__reduce_ex__(2)[1][0]
    with pytest.raises(RuntimeError, match="its values is not a RaggedTensor"):
        nested.load_ragged_tensor(state | {"values": torch.zeros(5)})


def test_the_padded_and_printed_forms():
    x = nested.nested_tensor(LISTS)
    padded = [[[1, 2, 0], [3, 0, 0], [0, 0, 0]], [[0] * 3] * 3, [[4, 5, 6], [0, 0, 0], [7, 0, 0]]]
    assert x.to_padded_tensor().tolist() == padded and x.padding_mask().tolist() == torch.tensor(padded).eq(0).tolist()
    assert x.to_padded_tensor(0, (3, 4, 5)).tolist() == F.pad(torch.tensor(padded), (0, 2, 0, 1)).tolist()
    assert x.to_padded_tensor(-1, (3, 1, 1), truncate=True).flatten().tolist() == [1, -1, 4]
    assert x.to_padded_tensor(side="left")[0].tolist() == [[0, 0, 0], [0, 1, 2], [0, 0, 3]]
    assert repr(x[:2]) == (
        "RaggedTensor([\n  [[1, 2],\n   [3]],\n  [],\n], lengths=[2, 0], shape=(2, 2, 2), ragged_dim=(1, 2), "
        "dtype=torch.int64)"
    )


WEIGHT, NORM = torch.randn(4, 4, dtype=torch.float64), nn.LayerNorm(4, dtype=torch.float64)
# Each is written with negative dims, so that it serves one sentence as well.
ON_A_SENTENCE = [
    lambda x: (x * 2 + x).sin() * WEIGHT[0],
    lambda x: torch.where(x > 0, x, 0.0).float().double(),
    lambda x: NORM(F.linear(x, WEIGHT)) @ WEIGHT,
    lambda x: F.embedding(x.argmax(-1), WEIGHT) + WEIGHT[x.argmin(-1)],
    lambda x: x - x.sum(-2, keepdim=True) / (x.size(-2) + 1),
    lambda x: x.sum(-2),
    lambda x: x.logsumexp(-1).softmax(-1),
    lambda x: F.normalize(x.cumsum(-2).flip(-2), dim=-1),
    lambda x: x.sort(-2).values,
    lambda x: x[..., 1:, :2] * 1,
    lambda x: torch.cat([x, x], -2),
    lambda x: torch.stack(x.chunk(2, -1), -1).flatten(-2),
    lambda x: x.view(*x.shape[:-1], 2, 2).transpose(-1, -2),
    lambda x: (x @ x.mT).softmax(-1) @ x,
    lambda x: F.scaled_dot_product_attention(x, x, x),
    lambda x: x.clone().mul_(x.detach()).relu_() + torch.ones_like(x),
    lambda x: F.mse_loss(x, x.sin(), reduction="none"),
    lambda x: x.new_full(x.shape, 2) * x + x.new_ones(*x.shape[:-1], 1),
]


@pytest.mark.parametrize("function", ON_A_SENTENCE)
@pytest.mark.parametrize("inside", [False, True])
def test_functions_within_the_level_below(function, inside):
    given = documents([[2, 0, 4], [], [3], [1, 5]])
    result = (nested.per_item(function, loop=False) if inside else function)(batch_of(given))
    assert result.lengths().tolist() == [3, 0, 1, 2]
    assert_same_training(list(result.values().unbind()), [function(s) for s in flat(given)], flat(given))


def columns(document):
    """The rows at each position, of the sentences that reach it."""
    longest = max(map(len, document), default=0)
    return [torch.stack([s[t] for s in document if len(s) > t]) for t in range(longest)]


@given(lengths=sizes, name=st.sampled_from(["sum", "mean", "amax", "prod", "logsumexp"]), keepdim=st.booleans())
def test_reductions_over_the_outer_level(real_device, lengths, name, keepdim):
    given, reduce = documents(lengths, real_device), getattr(torch, name)
    result = reduce(batch_of(given), 1, keepdim)
    result = result.squeeze(1) if keepdim else result
    assert result.lengths().tolist() == [max(each, default=0) for each in lengths]
    wanted = [reduce(column, 0) for document in given for column in columns(document)]
    assert_same_training(list(result.values()), wanted, flat(given))


def test_softmax_and_indices_over_the_outer_level():
    given = documents()
    x = batch_of(given)
    hidden = x.to_padded_tensor(-torch.inf)
    real = ~x.padding_mask()
    assert_same_training(x.softmax(1).values().values(), hidden.clamp_min(-1e9).softmax(1)[real], flat(given))
    assert_close(x.cumsum(1).values().values(), x.to_padded_tensor().cumsum(1)[real])
    assert_close(x.max(1).indices.values(), hidden.argmax(1)[real.any(1)])
    assert_close(x.argmax(1).values(), hidden.argmax(1)[real.any(1)])


@pytest.mark.parametrize("inside", [False, True])
def test_reductions_over_both_levels(inside):
    given = documents()
    wrap = (lambda function: nested.per_item(function, loop=False)) if inside else lambda function: function
    x, rows = batch_of(given), [torch.cat(document) for document in given]
    assert_close(wrap(lambda x: x.mean((1, 2)))(x), torch.stack([each.mean(0) for each in rows]))
    assert wrap(lambda x: x.var((1, 2), keepdim=True))(x).shape == (3, 1, 1, 4)
    assert_close(list(wrap(lambda x: x.flatten(1, 2))(x).unbind()), rows)
    pooled = torch.stack([torch.stack([s.mean(0) for s in document]).amax(0) for document in given])
    assert_same_training(wrap(lambda x: x.mean(2).amax(1))(x), pooled, flat(given))
    losses = torch.stack([F.mse_loss(each, each.sin()) for each in (rows if inside else [torch.cat(rows)])])
    assert_close(wrap(lambda x: F.mse_loss(x, x.sin()))(x).flatten(), losses)


def test_operands_of_the_outer_level_and_the_batch():
    given = documents()
    x, per_item = batch_of(given), torch.randn(3, 1, 1, 4, dtype=torch.float64)
    per_sentence = x.mean(2).softmax(1)
    wanted = [
        [(s + own[0]) * weight for s, weight in zip(document, weights, strict=True)]
        for document, own, weights in zip(given, per_item, per_sentence.unbind(), strict=True)
    ]
    assert_same_training(parts((x + per_item) * per_sentence.unsqueeze(2)), wanted, flat(given))
    assert_close(parts(x / x.size(1)), [[s / len(document) for s in document] for document in given])
    assert_close(parts(x * x.to_padded_tensor()), [[s * s for s in document] for document in given])


def test_indexing():
    x = nested.nested_tensor([*LISTS, [[8]]])
    lists = x.tolist()
    assert x[2].tolist() == lists[2] and x[-1, 0].tolist() == [8] and x[2, 0, 1] == 5 and x[1].tolist() == []
    assert x[1:].tolist() == lists[1:] and x[::2].tolist() == lists[::2] and x[:0].tolist() == []
    assert (
        x[[3, 0, 0]].tolist() == [lists[3], lists[0], lists[0]] == x.index_select(0, torch.tensor([3, 0, 0])).tolist()
    )
    assert x[torch.tensor([True, False, False, True])].tolist() == lists[::3]
    assert x[:, 1:, :1].tolist() == [[s[:1] for s in d[1:]] for d in lists]
    assert x[::2, -1].tolist() == [[3], [7]]
    assert [each.tolist() for each in x] == lists and [each.tolist() for each in x.split(3)] == [lists[:3], lists[3:]]
    assert torch.cat([x[2:], x[:1]]).tolist() == [*lists[2:], lists[0]]
    assert torch.cat([x, x.flip(1)], 1).tolist() == [d + d[::-1] for d in lists]


def test_views_share_their_changes():
    x = nested.nested_tensor(LISTS)
    later, words = x[:, 1:], x.values()
    x[2].add_(10)
    x[:, :, :1] = 0
    later.mul_(2)
    x[x == 15] = -1
    assert x.tolist() == [[[0, 2], [0]], [], [[0, -1, 16], [], [0]]] and words.tolist() == flat(x.tolist())
    x.add_(1)
    assert later.tolist() == [[[1]], [], [[], [1]]]
    x[np.int64(0)][0] = 7
    x[2:][:, torch.tensor(0)].zero_()
    assert x.tolist() == [[[7, 7], [1]], [], [[0, 0, 0], [], [1]]]


@pytest.mark.parametrize(
    "copy_of",
    [
        lambda x: x[:, :, 1:].flatten(1, 2),
        lambda x: x[:, ::2].contiguous(),
        lambda x: x.mT.contiguous(),
        lambda x: x.mT.flatten(2),
    ],
)
def test_what_is_a_copy_in_dense_code_is_one(copy_of):
    x = batch_of(documents()).detach()
    before = x.tolist()
    copy_of(x).zero_()
    assert x.tolist() == before


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(0),
        lambda x: x.transpose(1, 2),
        lambda x: x.sort(1),
        lambda x: x.numpy(),
        lambda x: F.conv2d(x, torch.ones(1, 3, 1, 1)),
        lambda x: F.layer_norm(x, (3, 3)),
        lambda x: x.view(3, -1),
        lambda x: x.sum((1, 2)) / x.size(2),
        lambda x: x.flatten(1, 2) / x.size(2),
        lambda x: x.sum(2)[:, : x.size(2)],
        lambda x: x.sum(2).new_zeros(3, x.size(2)),
        lambda x: torch.arange(x.size(2)),
        lambda x: x.to_torch_nested(),
    ],
)
def test_what_has_no_meaning_or_no_rule_raises(function):
    x = nested.nested_tensor([[[1.0], [2.0, 3.0]], [], [[4.0, 5.0, 6.0]]])  # as many sentences as documents
    with pytest.raises(RuntimeError, match=r"not supported|differs|does not fit"):
        function(x)


def test_leaves_hooks_and_custom_functions():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, grad: grad * 2)

    x = nested.nested_tensor(LISTS, dtype=torch.float64, requires_grad=True)
    y = Doubled.apply(x)
    y.register_hook(lambda grad: grad + 1)
    y.square().backward(torch.ones_like(y))
    assert x.is_leaf and torch.equal(x.grad, x.detach() * 8 + 2)
