"""Batches of batches under per_item and the compiler."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_training
from test_nested_levels import SIZES, batch_of, documents, flat, parts
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ragged as nested
from torch_ragged import per_item

TABLE = torch.randn(8, 4, dtype=torch.float64)


def encode(sentence):
    """It takes a length as a plain number, as only per_item allows."""
    return (sentence + TABLE[: sentence.size(1)].flip(0)).tanh().mean(1)


def pool(states):
    return (states * torch.arange(states.size(1))[:, None].add(1)).sum(1) / states.size(1)


def wanted_of(given):
    return torch.cat([pool(torch.cat([encode(s[None]) for s in document])[None]) for document in given])


EACH_SENTENCE = per_item(encode, loop=False)
WAYS = [
    lambda document: pool(EACH_SENTENCE(document)),
    lambda document: pool(EACH_SENTENCE(document[0])[None]),
    lambda document: pool(EACH_SENTENCE(document.squeeze(0)).unsqueeze(0)),
    lambda document: pool(EACH_SENTENCE(document.values()).view(1, -1, 4)),
    lambda document: pool(EACH_SENTENCE(document.flatten(0, 1)).view(1, document.size(1), 4)),
    lambda document: pool(EACH_SENTENCE(document.view(-1, *document.shape[2:]))[None]),
    lambda document: checkpoint(lambda x: pool(EACH_SENTENCE(x)), document, use_reentrant=False),
]


@pytest.mark.parametrize("function", WAYS)
def test_a_second_per_item_runs_on_each_sentence(function):
    given = documents()
    assert_same_training(per_item(function, loop=False)(batch_of(given)), wanted_of(given), flat(given))


def test_it_takes_values_of_the_document_and_of_each_sentence():
    def document(x, own):
        weights = x.sum((2, 3)).softmax(1)
        return per_item(lambda s, weight, query: s.cumsum(1) * weight[:, None, None] + query)(x, weights, own[:, None])

    given, queries = documents(), torch.randn(3, 4, dtype=torch.float64)
    weights = [torch.stack([s.sum() for s in each]).softmax(0) for each in given]
    wanted = [
        [s.cumsum(0) * weight + query for s, weight in zip(each, own, strict=True)]
        for each, own, query in zip(given, weights, queries, strict=True)
    ]
    assert_same_training(parts(per_item(document, loop=False)(batch_of(given), queries)), wanted, flat(given))
    with pytest.raises(RuntimeError, match="takes it as an argument"):
        per_item(lambda x, own: per_item(lambda s: s + own)(x))(batch_of(given), queries)


@pytest.mark.filterwarnings("ignore:per_item")
def test_both_levels_may_split():
    def sentence(x):
        return x.flip(1) if x.size(1) > 2 else x[:, :1]

    def document(x):
        x = per_item(sentence)(x)
        return x * 2 if x.size(1) > 1 else -x, sum(x[:, i].sum(1) * i for i in range(x.size(1)))

    given = documents([*SIZES, [1, 3]])
    changed = [[sentence(s[None])[0] for s in each] for each in given]
    result, total = per_item(document)(batch_of(given))
    wanted = [[s * 2 if len(each) > 1 else -s for s in each] for each in changed]
    totals = torch.stack([sum(s.sum(0) * i for i, s in enumerate(each)) for each in changed])
    assert_same_training([parts(result), total], [wanted, totals], flat(given))


def test_batch_norm_in_the_second_call_sees_all_rows_once():
    norm, given = nn.BatchNorm1d(4, dtype=torch.float64), documents()
    normalise = per_item(lambda x: norm(x.transpose(1, 2)).transpose(1, 2))
    rows = torch.cat(flat(given))
    assert_close(per_item(normalise)(batch_of(given)).values().values(), F.batch_norm(rows, None, None, training=True))
    assert_close(norm.running_mean, rows.mean(0).detach() * 0.1)
    with pytest.raises(RuntimeError, match="cannot split after"):
        per_item(lambda x: normalise(x) * int(x.size(1)))(batch_of(given))


def test_a_change_in_place_reaches_the_argument():
    x = nested.nested_tensor([[[1, 2], [3]], [[4]]])
    per_item(lambda document: per_item(lambda s: s.mul_(s.size(1)))(document.add_(1)))(x)
    assert x.tolist() == [[[4, 6], [4]], [[5]]]


@pytest.mark.parametrize(
    "function",
    [
        lambda d: per_item(lambda s: s.zero_())(d[:, 1:]),
        lambda d: per_item(lambda s, first: first.zero_())(d, d[:, :, 0]),
        lambda d: per_item(lambda s, total: total.add_(s.sum()))(d, d.sum((1, 2), keepdim=True)),
    ],
)
def test_a_change_that_could_not_reach_its_tensor_raises(function):
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        per_item(function)(nested.nested_tensor([[[1, 2], [3]], [[4], [5]]]))


def test_a_slice_of_a_document_may_be_read():
    x = nested.nested_tensor([[[1, 2], [3]], [[4], [5, 6]]])
    assert per_item(lambda d: per_item(lambda s: s.sum(1))(d[:, 1:]), loop=False)(x).tolist() == [[3], [11]]


@pytest.mark.parametrize("function", [lambda d: torch.cat([d, d]), lambda d: d[[0, 0]], lambda d: d[1:].sum()])
def test_a_document_keeps_its_batch_of_one(function):
    with pytest.raises(NotImplementedError, match="leaves other dims before the outer level"):
        per_item(function)(nested.nested_tensor([[[1, 2], [3]], [[4]]]))


def checkpointed(function):
    return lambda x: checkpoint(function, x, use_reentrant=False)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, grad):
        return grad * context.saved_tensors[0].cos()


@pytest.mark.parametrize("sine", [checkpointed(torch.sin), Sine.apply])
@pytest.mark.parametrize("levels", [1, 2])
def test_a_checkpoint_around_per_item_saves_an_items_tensors(levels, sine):
    given = documents()
    x = batch_of(given) if levels == 2 else batch_of(given).values()

    def function(x):
        return per_item(sine)(x * F.dropout(TABLE).sum(0)).sum()

    results = []
    for wrap in (checkpointed, lambda function: function):
        torch.manual_seed(0)
        results.append(wrap(function)(x))
    assert_same_training(*results, flat(given))


@pytest.mark.compiles
@pytest.mark.parametrize("levels", [1, 2])
def test_a_compiled_result_of_padded_size_one_trains(levels, fresh_compiler):
    x = nested.nested_tensor([[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0]]], jagged_dim=(1, 2)[:levels], requires_grad=True)
    torch.compile(lambda x: x[:, 1:].mean(2) * 2, backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert x.grad.tolist() == [[[0, 0], [1, 1]], [[0, 0]]]


def from_parts(x):
    words = nested.nested_tensor_from_jagged(x.values().values().sin(), x.values().offsets())
    return nested.nested_tensor_from_jagged(words, x.offsets())


@pytest.mark.compiles
@pytest.mark.parametrize(
    "function",
    [
        *[per_item(way) for way in (WAYS[0], WAYS[1])],
        per_item(per_item(lambda s: s.softmax(1) * s.size(1))),
        lambda x: F.layer_norm(x @ TABLE[:4], (4,)).softmax(2) * x.mean(2, keepdim=True),
        lambda x: (x.sum(2) / x.size(2)).amax(1),
        lambda x: x.view(*x.shape[:3], 2, 2).mean((1, 2)),
        lambda x: x.softmax(1),
        lambda x: x.sum(1),
        lambda x: x[:, 1:, :2] * 1,
        lambda x: x.to_padded_tensor(),
        from_parts,
    ],
)
def test_one_graph_trains_on_batches_of_any_sizes(function, fresh_compiler):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for lengths in (
        [[2, 6], [3, 2, 7], [2, 3], [2, 2], [6, 3]],
        [[3, 8, 2, 2, 2], [2, 3], [5, 2], [2, 2]] + [[3, 3]] * 3,
    ):
        given = documents(lengths)
        results = [f(batch_of(given)) for f in (compiled, function)]
        assert type(results[0]) is type(results[1])
        assert_same_training(*[parts(x) if x.is_nested else x for x in results], flat(given))
    assert counter.frame_count == 1
