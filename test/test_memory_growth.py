"""One long item among many short ones costs what its own rows and pairs do, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_training, each_alone, leaf
from torch import nn
from torch.profiler import ProfilerActivity, profile

import torch_ragged as nested

LENGTHS = [1000] + [2] * 199
ITEMS, LONGEST, WIDTH, HEADS = len(LENGTHS), max(LENGTHS), 8, 2
# In float64. The padded scores are 200 times as large, and the padded rows 140 times.
SCORE_BYTES = 8 * HEADS * sum(n * n for n in LENGTHS)
ROW_BYTES = 8 * WIDTH * sum(LENGTHS)


def measured(function):
    """The result, and the bytes of the largest allocation on the way to it and its gradients, even within operators."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = function()
        values = result.values() if nested.is_nested(result) else result
        values.backward(torch.ones_like(values), retain_graph=True)
    events = profiler.profiler.kineto_results.events()
    return result, max(event.nbytes() for event in events if event.name() == "[memory]")


def sequences():
    items = [leaf(n, WIDTH) for n in LENGTHS]
    return nested.as_nested_tensor(items), items


def future(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def test_the_measure_sees_padding():
    x, _ = sequences()
    assert measured(lambda: nested.to_padded_tensor(x, 0.0).sum())[1] >= 8 * ITEMS * LONGEST * WIDTH


@pytest.mark.parametrize("hides_a_key", [False, True])
def test_a_transformer_layer_with_a_causal_and_a_padding_mask(hides_a_key):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 16, 0.0, batch_first=True, dtype=torch.float64)
    (x, items), hidden = sequences(), (torch.arange(LONGEST) == 1) & hides_a_key
    actual, largest = measured(lambda: layer(x, future(LONGEST), x.padding_mask() | hidden))
    assert largest <= 4 * SCORE_BYTES
    expected = each_alone(lambda x: layer(x, future(x.shape[1]), hidden[None, : x.shape[1]]), items)
    assert_same_training(actual, expected, items)


def test_a_ragged_attention_bias():
    items, biases = [leaf(HEADS, n, WIDTH) for n in LENGTHS], [leaf(HEADS, n, n) for n in LENGTHS]
    x, bias = nested.as_nested_tensor(items), nested.as_nested_tensor(biases)

    def attend(x, bias):
        return F.scaled_dot_product_attention(x, x, x, bias)

    actual, largest = measured(lambda: attend(x, bias))
    assert largest <= 4 * SCORE_BYTES
    assert_same_training(actual, each_alone(attend, items, biases), items + biases)


def test_multihead_attention_gives_ragged_weights():
    module = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, dtype=torch.float64)
    x, items = sequences()
    weights, largest = measured(lambda: module(x, x, x)[1])
    assert nested.is_nested(weights) and largest <= 4 * SCORE_BYTES
    assert_same_training(weights, each_alone(lambda x: module(x, x, x)[1], items), items)


def test_the_gradient_of_an_expanded_position_table():
    (x, items), table = sequences(), leaf(1, LONGEST, WIDTH)
    actual, largest = measured(lambda: x + table.expand(ITEMS, -1, -1))
    assert largest <= 4 * ROW_BYTES
    assert_same_training(actual, [item + table[0, : len(item)] for item in items], [table, *items])


@pytest.mark.parametrize("lengths", [LENGTHS, [2] * 199 + [3]], ids=["one long item", "all tiny"])
def test_a_wide_dilation_on_tiny_items(lengths):
    module = nn.Conv1d(WIDTH, WIDTH, 3, padding=512, dilation=512, dtype=torch.float64)
    items = [leaf(WIDTH, n) for n in lengths]
    x = nested.as_nested_tensor(items)
    actual, largest = measured(lambda: module(x))
    # A copy of the rows for each tap and each output channel. The padding of all items is several times that.
    assert largest <= 3 * WIDTH * x.values().nbytes
    assert_same_training(actual, each_alone(module, items), [*module.parameters(), *items])
