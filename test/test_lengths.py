"""Outside per_item, ``x.size(1)`` is each item's own length, and flattened rows remember their batch."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_training, each_alone, leaf
from torch.testing import assert_close

import torch_ragged as nested

WEIGHT = torch.randn(4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SERVED = {
    "all but the last": lambda x: x[:, : x.size(1) - 1],
    "half": lambda x: x[:, : x.shape[1] // 2],
    "last": lambda x: x[:, x.size(1) - 1],
    "narrow": lambda x: x.narrow(1, 1, x.size(1) - 1),
    "trimmed": lambda x: F.conv1d(x.mT, WEIGHT[..., None].expand(4, 4, 3), padding=2)[..., : x.size(1)],
    "padded to a multiple": lambda x: F.pad(x, (0, 0, 0, -x.size(1) % 4)),
    "scaled": lambda x: x * x.size(1) ** -0.5 + x.size(1) / (x.abs() + 1),
    "heads": lambda x: x.view(*x.shape[:2], 2, -1).transpose(1, 2),
    "reinterpreted": lambda x: x.reshape(x.size(0), 4, x.size(1)) + x.reshape(x.size(0), 4, -1),
    "rows and back": lambda x: x.view(-1, 4).view(x.size(0), -1, 4),
    "rows through a layer": lambda x: (x.view(-1, 4) @ WEIGHT).relu().softmax(-1).view_as(x),
    "rows by their number": lambda x: x.view(x.size(0) * x.size(1), -1).view(x.size(0), x.size(1), 4),
    "loss of each sample": lambda x: (
        F.cross_entropy(x.reshape(-1, 4), x.argmin(-1).view(-1), reduction="none").view(x.size(0), -1).sum(1)
    ),
    "shorter rows": lambda x: x.flatten(0, 1).view(-1, 2).cos().unflatten(0, (x.size(0), -1)),
    "squeezed": lambda x: x[:, -1:].squeeze(1),
    "one row for all": lambda x: x - x[:, :1],
    "new": lambda x: x.new_ones(x.shape) + x,
}
REFUSED = {
    "arange": lambda x: torch.arange(x.size(1)),
    "table": lambda x: WEIGHT.repeat(9, 1)[: x.size(1)],
    "zeros": lambda x: torch.zeros(x.shape),
    "square": lambda x: torch.ones((x.size(1), x.size(1))),
    "dense divided": lambda x: x.sum(1) / x.size(1),
    "dense expanded": lambda x: x.sum(1, keepdim=True).expand(-1, x.size(1), -1),
    "range": lambda x: range(x.size(1)),
    "branch": lambda x: x if x.size(1) > 5 else None,
    "as k": lambda x: x.topk(x.size(1) // 2, 1),
}


def sequences(lengths):
    return [leaf(n, 4) for n in lengths]


@pytest.mark.parametrize("lengths", [(7, 4, 10), (4, 3, 4), (3, 3, 3), (1, 1), (4, 1, 2, 1)])
@pytest.mark.parametrize("name", SERVED)
def test_a_call_on_a_batch_reads_a_length_for_each_item(name, lengths):
    items = sequences(lengths)
    actual = SERVED[name](nested.as_nested_tensor(items))
    assert_same_training(actual.unbind(), each_alone(SERVED[name], items), items)


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", SERVED)
def test_the_same_compiled(name):
    compiled = torch.compile(SERVED[name], fullgraph=True, backend="aot_eager")
    for lengths in ((7, 4, 10), (4, 3)):
        items = sequences(lengths)
        assert_same_training(compiled(nested.as_nested_tensor(items)).unbind(), each_alone(SERVED[name], items), items)


@pytest.mark.parametrize("name", REFUSED)
def test_one_plain_number_raises_and_names_the_ways_out(name):
    with pytest.raises(RuntimeError, match=r"per_item.*positions\(\).*lengths\(\).*padded_shape"):
        REFUSED[name](nested.nested_tensor(sequences((7, 4, 10))))


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("name", REFUSED)
def test_it_raises_compiled_too(name, fullgraph):
    # The compiler may not show us a length within a slice, a tuple or a range, and refuses that in its own words.
    words = "padded_shape|slice|Slice|uple|`range`" if name in ("table", "square", "range") else "padded_shape"
    with pytest.raises((RuntimeError, TypeError), match=words):
        torch.compile(REFUSED[name], fullgraph=fullgraph, backend="eager")(nested.nested_tensor(sequences((7, 4, 10))))


def test_equal_items_have_one_length():
    x = nested.nested_tensor(sequences((3, 3)))
    assert torch.arange(x.size(1)).tolist() == list(range(x.size(1))) == [0, 1, 2]
    assert_close(
        (WEIGHT[: x.size(1)], x.sum(1) / x.size(1), torch.zeros(x.shape).shape), (WEIGHT[:3], x.mean(1), x.padded_shape)
    )


def test_a_whole_shape_compares_as_the_padded_one():
    x = nested.nested_tensor(sequences((7, 4, 10)))
    assert x.shape == (3, 10, 4) == x.padded_shape == x.shape and x.shape != (3, 7, 4)
    assert x.to_padded_tensor(0).shape[:2] == x.size()[:2] and x.size(1) <= 10
    assert repr(x.shape) == "torch.Size([3, 4..10, 4])"


def test_a_ragged_dim_is_never_found_by_a_number():
    x = nested.nested_tensor(sequences((7, 4, 10)))
    for size in ((3, 10, 2, 2), (30, 4)):
        with pytest.raises(RuntimeError, match=r"x.size\(dim\)|counts padding"):
            x.view(size)
    with pytest.raises(RuntimeError, match="may mean the 2 rows or the items"):
        nested.nested_tensor([[1.0, 2.0], []]).view(-1, 1).view(2, -1)


def test_flattened_rows_serve_as_a_dense_tensor():
    x = nested.as_nested_tensor(items := sequences((3, 1)))
    rows, dense = x.view(-1, 4), torch.cat(items)
    assert not nested.is_nested(rows) and rows.layout == torch.strided and rows.data_ptr() == x.data_ptr()
    assert_same_training(
        [rows.T @ rows, rows.flip(0)[1], torch.linalg.svdvals(rows)],
        [dense.T @ dense, dense[2], torch.linalg.svdvals(dense)],
        items,
    )
    assert rows.detach().numpy().tolist() == rows.tolist() == dense.tolist()
