"""Compiled code that needs a workaround on torch 2.11. CI runs this file there too."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_training, each_alone, leaf

import torch_ragged as nested


@pytest.mark.compiles
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.arange(x.size(1))[:, None],
        lambda x: x + torch.zeros(1, 4),
        lambda x: F.pad(x * 2, (0, 0, 1, 0)),
        lambda x: x.view(*x.shape[:2], 2, 2).sum(-1),
    ],
)
def test_per_item_compiles(function, fresh_compiler):
    items = [leaf(n, 4) for n in (3, 2, 5)]
    compiled = torch.compile(nested.per_item(function), backend="aot_eager", fullgraph=True)
    assert_same_training(compiled(nested.as_nested_tensor(items)), each_alone(function, items), items)


@pytest.mark.compiles
def test_a_dense_view_enters_a_graph(fresh_compiler):
    items = [leaf(n, 4) for n in (3, 2, 5)]
    rows = nested.as_nested_tensor(items).view(-1, 4)
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager", fullgraph=True)
    assert_same_training(compiled(rows), torch.cat(items).sin(), items)
