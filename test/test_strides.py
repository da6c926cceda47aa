"""Whether a reshape or `contiguous` is a view or a copy must be what it is for a dense item."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_ragged as nested

STEPS = [
    "y.mT",
    "y.transpose(1, -1)",
    "y.movedim(1, -1)",
    "y.unsqueeze(1)",
    "y.unsqueeze(-1).expand(*y.shape, 2) * 1",
    "y[:, 1:]",
    "y[:, :99]",
    "y[:, ::2]",
    "y[:, :, 1:]",
    "y[..., :-1]",
    "y[..., 0]",
    "y[:, 0]",
    "y[:, None]",
    "y.flatten(1)",
    "y.flatten(-2)",
    "y.flatten(1, 2)",
    "y.contiguous()",
    "y * 2",
    "y.clone()",
    "y.double()",
    "torch.zeros_like(y)",
    "y.contiguous(memory_format=torch.channels_last)",
    "y.to(memory_format=torch.channels_last)",
]


def written(steps, x):
    """Each tensor of the chain, after a write to the last."""
    chain = [x * 1]
    for step in steps:
        chain.append(eval(step, {"torch": torch, "y": chain[-1]}))
    chain[-1].add_(1)
    return [y.sum(tuple(range(1, y.dim()))) for y in chain]


@pytest.mark.filterwarnings("ignore:per_item")
@pytest.mark.parametrize("shapes", [[(9, 12), (11, 12)], [(10, 9, 12), (10, 11, 13)]], ids=["sequences", "images"])
def test_random_chains_end_in_a_view_or_a_copy_as_for_dense_items(shapes):
    tried = 0
    for seed in range(1200):
        choose = random.Random(seed)
        steps = [*choose.choices(STEPS, k=choose.randint(1, 3)), choose.choice(STEPS[13:17] + STEPS[-2:])]
        items = [torch.ones(shape) for shape in shapes]
        try:
            alone = [written(steps, item[None]) for item in items]
        except (RuntimeError, IndexError):
            continue
        if any(y.shape != (1,) for y in alone[0]):
            continue
        actual = nested.per_item(lambda x, steps=steps: written(steps, x))(nested.nested_tensor(items))
        assert_close(actual, list(map(torch.cat, zip(*alone, strict=True))), msg=str(steps))
        tried += 1
    assert tried > 400


@pytest.mark.parametrize(
    ("write", "lands"),
    [
        ("x.permute(0, 2, 3, 1).reshape(2, -1, 2)", True),
        ("x[:, :, 1:].flatten(2)", True),
        ("x[..., 1:].flatten(2)", False),
        ("x.mT.mT.contiguous()", True),
        ("x[:, 0, 0, 0].contiguous()", True),
        ("x[:, :, 0, 0].contiguous()", False),
        ("x.contiguous(memory_format=torch.channels_last)", False),
    ],
)
def test_called_directly(write, lands):
    x = nested.nested_tensor([torch.zeros(2, 3, 2), torch.zeros(2, 4, 3)])
    eval(write, {"x": x, "torch": torch}).add_(1)
    assert bool(x.sum() > 0) == lands


def test_the_output_of_attention_is_merged_without_a_copy():
    heads = nested.nested_tensor([torch.randn(n, 2, 4) for n in (3, 5)]).transpose(1, 2)
    out = F.scaled_dot_product_attention(heads, heads, heads)
    assert out.transpose(1, 2).flatten(2).values().data_ptr() == out.values().data_ptr()


def test_one_column_of_an_image_needs_no_loop():
    items = [torch.rand(3, 9, 12), torch.rand(3, 11, 13)]
    columns = nested.per_item(lambda x: x[..., 0], loop=False)(nested.nested_tensor(items))
    assert_close(list(columns.unbind()), [item[..., 0] for item in items])
