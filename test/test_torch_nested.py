"""Code that is written for torch.nested takes our batches, and ours takes torch's."""

import _thread
import operator
import queue

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import torch_ragged as nested
from torch_ragged.data import to_arrow


def items_of(*row, lengths=(3, 1, 5)):
    return [torch.randn(n, *row) for n in lengths]


def both(items):
    return nested.nested_tensor(items), torch.nested.nested_tensor(items, layout=torch.jagged)


def test_is_nested_is_true_outside_per_item():
    x = nested.nested_tensor(items_of(4))
    assert x.is_nested and x.transpose(0, 1).is_nested and eval("x.is_nested")
    assert not (x.sum(1).is_nested or x[:, 0].is_nested or x.view(-1, 4).is_nested)
    assert nested.per_item(lambda item: item.is_nested, loop=False)(x) is False


def test_a_thread_without_python_frames_may_ask():
    """As autograd's threads do, on a GPU."""
    answers, x = queue.SimpleQueue(), nested.nested_tensor(items_of(4))
    _thread.start_new_thread(list, (map(answers.put, map(operator.attrgetter("is_nested"), [x])),))
    assert answers.get(timeout=20)


def by_kind(x):
    return x.values().sum() if x.is_nested else x.mean()


@pytest.mark.compiles
def test_is_nested_under_the_compiler(fresh_compiler):
    items = items_of(4)
    x, layer = nested.nested_tensor(items), nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True).eval()

    def function(x):
        return by_kind(layer(x)), nested.per_item(by_kind)(x), nested.is_nested(x)

    with torch.no_grad():
        wanted = sum(layer(item[None]).sum() for item in items), torch.stack([item.mean() for item in items]), True
        assert_close(torch.compile(function, backend="aot_eager", fullgraph=True)(x), wanted)


def accessors(x):
    sizes = x._ragged_idx, x._get_max_seqlen(), x._get_min_seqlen(), x._max_seqlen, x._min_seqlen
    return x._values * 1, x._offsets * 1, x._lengths is None, *sizes


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_the_private_accessors_agree_with_torchs(compiled, fresh_compiler):
    ask = torch.compile(accessors, backend="aot_eager", fullgraph=True) if compiled else accessors
    ours, theirs = both(items_of(4))
    assert_close(ask(ours), accessors(theirs))
    assert_close(ask(ours.transpose(1, 2)), accessors(theirs.transpose(1, 2)))


def test_the_accessors_refuse_what_torch_cannot_hold():
    images = nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 1)])
    for name in ("_ragged_idx", "_values", "_max_seqlen"):
        with pytest.raises(TypeError, match=r"one ragged dim, but this batch has the dims \(1, 2\)"):
            getattr(images, name)
    x = nested.nested_tensor(items_of(4))
    x._ragged_idx = 1
    with pytest.raises(ValueError, match="cannot be set to 2"):
        x._ragged_idx = 2
    with pytest.raises(TypeError, match="the batch as dim 0"):
        x.transpose(0, 1)._values  # noqa: B018


def heads(x):
    return x.unflatten(-1, (2, 2)).transpose(1, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * b,
        lambda a, b: torch.where(a > 0, a, b),
        lambda a, b: torch.cat([a, b], 1),
        lambda a, b: a.clone().add_(b),
        lambda a, b: F.mse_loss(a, b),
        lambda a, b: F.scaled_dot_product_attention(heads(a), heads(b), value=heads(b)),
        lambda a, b: nested.cat([b, a, b]),
        lambda a, b: nested.per_item(torch.mul)(b, a),
        lambda a, b: nested.to_padded_tensor(b, 1.0) + nested.to_padded_tensor(a),
    ],
)
def test_torchs_jagged_tensors_serve_as_operands(function):
    items = [item.requires_grad_() for item in items_of(4)]
    a, theirs = nested.nested_tensor(items_of(4)), torch.nested.as_nested_tensor(items, layout=torch.jagged)
    results = [function(a, b) for b in (theirs, nested.as_nested_tensor(items))]
    assert type(results[0]) is type(results[1])
    assert_close(*[x.tolist() for x in results])
    assert_close(*[torch.autograd.grad(x.square().sum(), items) for x in results])


def test_they_are_not_copied():
    _, theirs = both(items_of(4))
    assert nested.as_nested_tensor(theirs).data_ptr() == theirs.values().data_ptr()
    assert nested.per_item(lambda x: x)(theirs).data_ptr() == theirs.values().data_ptr()
    assert to_arrow(theirs).to_pylist() == [item.tolist() for item in theirs.unbind()]


@pytest.mark.parametrize("function", [torch.add, lambda a, b: a.clone().mul_(b), lambda a, b: torch.cat([a, b], 2)])
def test_a_call_that_torch_serves_names_the_way_out(function):
    ours, theirs = both(items_of(4))
    with pytest.raises(RuntimeError, match="as_nested_tensor"):
        function(theirs, ours)


def test_a_change_to_rows_with_gaps_raises():
    theirs = torch.nested.nested_tensor_from_jagged(torch.arange(8.0), torch.tensor([1, 6, 8]), torch.tensor([3, 1]))
    assert nested.per_item(lambda x: x.sum(1))(theirs).tolist() == [6, 6]
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        nested.per_item(lambda x: x.zero_())(theirs)


def test_the_functions_of_torch_nested_take_ours():
    items = items_of(4)
    x = nested.nested_tensor(items)
    assert_close(torch.nested.to_padded_tensor(x, 1.0), nn.utils.rnn.pad_sequence(items, True, 1.0))
    assert_close(torch.nested.as_nested_tensor(x, layout=torch.jagged).unbind(), items)
    assert_close(torch.nested.nested_tensor(x, layout=torch.jagged).unbind(), items)
    rebuilt = torch.nested.nested_tensor_from_jagged(x.values(), x.offsets(), max_seqlen=x._max_seqlen)
    assert_close(rebuilt.unbind(), items)


@pytest.mark.parametrize("wrap", [lambda function: function, lambda function: torch.compile(function, backend="eager")])
def test_flex_attention_refuses_in_one_line(wrap, fresh_compiler):
    x = heads(nested.nested_tensor(items_of(4)))
    with pytest.raises(NotImplementedError, match="flex_attention does not support"):
        wrap(flex_attention)(x, x, x)
