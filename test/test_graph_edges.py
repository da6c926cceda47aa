"""Slices and flattened rows that pass into, out of or between compiled graphs."""

import pytest
import torch
from torch.testing import assert_close

import torch_ragged as nested

pytestmark = [pytest.mark.compiles, pytest.mark.usefixtures("fresh_compiler")]
SLICES = {"rows": lambda x: x[:, 1:], "first row": lambda x: x[:, 0]}
each_slice = pytest.mark.parametrize("cut", SLICES.values(), ids=SLICES)
tracked_or_not = pytest.mark.parametrize("tracked", [False, True])


def batch(tracked=False, lengths=(4, 2, 3)):
    return nested.nested_tensor([torch.ones(n, 4) for n in lengths], requires_grad=tracked) * 1


def compiled(function, fullgraph=True):
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


@each_slice
@tracked_or_not
def test_a_slice_and_its_origin_both_leave(cut, tracked):
    def both(x):
        y = x * 3
        return y, cut(y)

    y, part = compiled(both)(batch(tracked))
    assert part.mean() == 3
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        part.mul_(2)
    y.mul_(2)
    with pytest.raises(RuntimeError, match="has since been changed"):
        part.sum()


@each_slice
@tracked_or_not
def test_a_slice_of_an_input_leaves(cut, tracked):
    x = batch(tracked)
    part = compiled(cut)(x)
    assert part.mean() == 1
    x.mul_(2)
    with pytest.raises(RuntimeError, match="has since been changed"):
        part.sum()


@each_slice
@tracked_or_not
def test_a_slice_that_leaves_alone_is_free(cut, tracked):
    x = batch(tracked)
    part = compiled(lambda x: cut(x * 3))(x)
    x.mul_(5)
    assert part.mul_(2).mean() == 6


@each_slice
@tracked_or_not
def test_the_origin_changes_after_a_graph_break(cut, tracked):
    def function(x):
        y = x * 1
        part = cut(y)
        torch._dynamo.graph_break()
        y.mul_(2)
        return part * 1

    with pytest.raises(RuntimeError, match="has since been changed"):
        compiled(function, fullgraph=False)(batch(tracked))


@each_slice
def test_a_graph_changes_the_origin_of_its_input(cut):
    x = batch()
    with pytest.raises(RuntimeError, match="has since been changed"):
        compiled(lambda x, part: (x.mul_(2), part * 1)[1])(x, cut(x))


def test_flattened_rows_train_through_two_graphs():
    first, second = compiled(lambda x: x.view(-1, 4).sin()), compiled(lambda rows: rows.square().sum())
    for lengths in ((4, 2, 3), (2, 5, 5), (3, 3, 8)):
        x = batch(True, lengths)
        (gradient,) = torch.autograd.grad(second(first(x)), x)
        assert_close(gradient.values(), torch.full((sum(lengths), 4), 2.0).sin())


@tracked_or_not
@pytest.mark.parametrize("view", [lambda x: x[0], lambda x: x.values(), lambda x: x.view(-1, 4).t()])
def test_a_dense_view_of_the_rows_leaves(view, tracked):
    assert_close(compiled(lambda x: view(x * 2))(batch(tracked)), view(batch() * 2))


def test_one_item_trains_under_inductor():
    x = batch(True)
    (gradient,) = torch.autograd.grad(torch.compile(lambda x: (x * 2)[1], fullgraph=True)(x).sum(), x)
    assert gradient.sum((1, 2)).tolist() == [0, 16, 0]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_slice_by_a_length_needs_no_fullgraph(backend):
    function = torch.compile(lambda x: x[:, : x.size(1) - 1][:, x.size(1) // 2 :] * 2, backend=backend)
    for lengths, left in (((4, 2, 5), [1, 0, 2]), ((7, 3), [3, 1])):
        x = batch(True, lengths)
        y = function(x)
        assert y.lengths().tolist() == left
        assert torch.autograd.grad(y.sum(), x)[0].sum() == 8 * sum(left)


@tracked_or_not
@pytest.mark.parametrize(
    "view", [lambda x: x[:, 0], lambda x: x[:, 0][1:, ::2], lambda x: x.view(-1, 4)[:, 1:], lambda x: x[:, 0][1:]]
)
def test_a_dense_view_enters(view, tracked):
    x = batch(tracked).cumsum(1).cumsum(2)
    assert_close(compiled(lambda part: part * 2)(view(x)), view(x) * 2)
