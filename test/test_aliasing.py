"""Views, writes, hooks and gradients. The reference is the same program on each item as a dense tensor."""

import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import leaf, run_python
from torch import nn
from torch.testing import assert_close

import torch_ragged as nested


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


# Each takes a tensor of three dims, whose dim 1 has at least one place, to a view of that kind.
VIEWS = {
    "alias": lambda x: x.view_as(x),
    "columns": lambda x: x[..., -2:],
    "every other row": lambda x: x[:, ::2],
    "last rows": lambda x: x[:, -2:],
    "first half": lambda x: x[:, : (x.size(1) + 1) // 2],
    "first row": lambda x: x[:, 0].unsqueeze(1),
    "there and back": lambda x: x.transpose(1, 2)[:, :2].transpose(1, 2),
    "time first": lambda x: x.transpose(0, 1)[-1:].transpose(0, 1),
}
FRESH = {"product": lambda x: x * 1.5, "function": Square.apply, "sum": lambda x: x.sum(1, keepdim=True)}
WRITES = {
    "scale": lambda x, w: x.mul_(0.5),
    "add a weight": lambda x, w: x.add_(w),
    "zero": lambda x, w: x.zero_(),
    "assign a column": lambda x, w: x.__setitem__((..., 0), w),
    "assign a row": lambda x, w: x.__setitem__((slice(None), -1), 2.0),
    "operator": lambda x, w: x.__isub__(w * 3),
}
STEPS = [*VIEWS, *FRESH, *WRITES, "hook"]


def programs(names, longest):
    """Each step applies to one of the tensors so far."""
    return st.lists(st.tuples(st.sampled_from(names), st.integers(0, 7)), min_size=2, max_size=longest)


def run(program, x, weight, may_hook=True):
    tensors, is_view = [x * 1], [False]
    for name, choice in program:
        place = choice % len(tensors)
        if name in WRITES:
            if may_hook:
                tensors[place].grad_fn  # noqa: B018  (or torch takes a view for a leaf after its base gains a history)
            WRITES[name](tensors[place], weight)
        elif name != "hook":
            tensors.append((VIEWS | FRESH)[name](tensors[place]))
            is_view.append(name in VIEWS)
        elif (
            may_hook and not is_view[place] and tensors[place].requires_grad
        ):  # torch drops a view's hooks after a write
            tensors[place].register_hook(lambda grad: grad * 3)
    return [y.sin() for y in tensors]


def check(program, lengths, tracked, prepare, may_hook=True):
    items, weight = [leaf(n, 3).requires_grad_(tracked) for n in lengths], leaf()
    outcomes = []
    for is_batch in (True, False):
        if is_batch:
            results = prepare(lambda x: run(program, x, weight, may_hook))(nested.as_nested_tensor(items))
            outputs = [item for y in results for item in y.unbind()]
        else:
            each = [run(program, item[None], weight, may_hook) for item in items]
            outputs = [y[0] for column in zip(*each, strict=True) for y in column]
        loss = sum(y.sum() * (k + 1) for k, y in enumerate(outputs)) + 0 * weight
        outcomes.append((outputs, torch.autograd.grad(loss, [weight, *items[: len(items) * tracked]])))
    assert_close(*outcomes)


batches = st.lists(st.sampled_from([1, 2, 3, 6]), min_size=1, max_size=3)


@pytest.mark.parametrize("way", ["direct", "per_item"])
@settings(max_examples=settings().max_examples * 8, report_multiple_bugs=False)
@given(programs(STEPS, 8), batches, st.booleans())
def test_eager(way, program, lengths, tracked):
    check(program, lengths, tracked, (lambda f: f) if way == "direct" else lambda f: nested.per_item(f, loop=False))


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("way", ["direct", "per_item"])
@settings(max_examples=settings().max_examples // 3, report_multiple_bugs=False)
@given(programs(STEPS[:-1], 5), batches, st.booleans())
def test_compiled(way, program, lengths, tracked):
    torch.compiler.reset()
    compile_whole = torch.compile(fullgraph=True, backend="aot_eager")
    check(program, lengths, tracked, lambda f: compile_whole(f if way == "direct" else nested.per_item(f)), False)


def ones():
    return nested.nested_tensor([torch.ones(3, 2), torch.ones(2, 2)])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("write", "left"),
    [
        ("x[:, 0].zero_()", 6),
        ("x[:, 1:][..., 0] = 0", 7),
        ("x[:, 0][:, 1] = 0", 8),
        ("x[::2].zero_()", 4),
        ("x[:, 1:][0].zero_()", 6),
        ("x[:, 1:].values().zero_()", 4),
        ("x[:, 1:].unbind()[1].zero_()", 8),
        ("x[:, 1:].view(-1, 2).zero_()", 4),
        ("x.mT.flatten(1).mul_(1)", 10),
        ("x.unsqueeze(1).flatten(1).zero_()", 0),
        ("x.data[:, -1].zero_()", 6),
        ("nn.init.zeros_(x[:, :1])", 6),
        ("nn.init.constant_(x[:, 0], 0)", 6),
        ("torch.mul(x[:, :1], 0, out=x[:, :1])", 6),
        ("torch.zeros(2, 2, out=x[:, 0])", 6),
        ("F.threshold(x[:, 1:], 5, 0, inplace=True)", 4),
        ("x[:, 1:].clone().zero_(); x[:, [0]].zero_(); x.mT.contiguous().zero_()", 10),
    ],
)
def test_a_write_through_a_view_lands(mode, write, left):
    with mode():
        x = ones()
        exec(write, {"x": x, "nn": nn, "F": F, "torch": torch})
        assert x.sum() == left


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_view_shows_a_later_write(mode):
    with mode():
        x = ones()
        rows, row = x[:, 1:], x[:, 0]
        x[0].mul_(5)
        assert (rows.sum(), row.sum()) == (22, 12)


@pytest.mark.parametrize("view", [lambda x: x[0], lambda x: x[:, 0], lambda x: x[:, 1:], lambda x: x.values()])
def test_a_leaf_cannot_be_changed_through_a_view(view):
    x = ones().requires_grad_()
    part = view(x)
    with pytest.raises(RuntimeError, match="leaf"):
        part.zero_()
    assert x.sum() == 10 and bool((part == 1).all())


def test_an_expanded_row_cannot_be_written():
    x = ones()
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:, :1].expand(2, x.size(1), 2).add_(1)


def test_hooks_fire_where_dense_ones_do():
    y, seen = nn.Conv1d(2, 2, 3, padding=1)(ones().mT), []
    y.register_hook(seen.append)
    torch.autograd.graph.register_multi_grad_hook([y], seen.append)
    y.grad_fn.register_prehook(lambda grads: seen.append(None))
    with torch.autograd.set_detect_anomaly(True):
        Square.apply(nn.ReLU(inplace=True)(y)).sum().backward()
    assert len(seen) == 3


def test_the_output_of_a_function_gets_all_of_its_gradient():
    x, seen = ones().requires_grad_(), []
    y = Square.apply(x)
    z = Square.apply(y)  # before anything has read y
    y.register_hook(seen.append)
    y.retain_grad()
    loss = (z + y).sum()
    (grad,) = torch.autograd.grad(loss, y, retain_graph=True)
    loss.backward()
    assert [each.values().unique().tolist() for each in (grad, seen[-1], y.grad, x.grad)] == [[3], [3], [3], [6]]


def test_a_hook_after_a_change_does_not_crash():
    done = run_python(
        "import torch, torch_ragged as r\n"
        "x = r.nested_tensor_from_jagged(torch.ones(5, 4, requires_grad=True) * 1, lengths=[3, 2])\n"
        "for y in (x.sum(1, keepdim=True), x, x.mT):\n"
        "    y[0] = 0\n"
        "    y.register_hook(print)"
    )
    assert done.returncode == 0, done.stderr


def test_jit_trace_raises():
    with pytest.raises(RuntimeError, match=r"jit\.trace cannot see"):
        torch.jit.trace(lambda x: (x * 2).sum(1), (ones(),))


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_inputs_and_outputs_that_alias():
    compiled = torch.compile(fullgraph=True, backend="aot_eager")
    x = ones()
    with pytest.raises(RuntimeError, match="shares its memory"):
        compiled(lambda a, b: (a.mul_(2), b * 1))(x, x.mT)
    with pytest.raises(RuntimeError, match="slice of a ragged dim"):
        compiled(lambda a: a.zero_())(x[:, 1:])
    assert x.sum() == 10
    values = leaf(5, 2)
    first, second, rows = compiled(lambda x: (y := x * 2, y.mT, y.view(-1, 2)))(x.with_values(values))
    with pytest.raises(RuntimeError, match="shares its memory"):
        first.mul_(3)
    assert torch.autograd.grad(second.sum() + rows.sum(), values)[0].unique().tolist() == [4]


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_function_changes_its_input_in_training():
    values = leaf(5, 2)
    x = ones().with_values(values * 1)
    total = torch.compile(lambda x: x.relu_().sum(), fullgraph=True, backend="aot_eager")(x)
    assert_close(torch.autograd.grad(total + x.sum(), values)[0], (values > 0) * 2.0, check_dtype=False)


def test_threads_take_views_of_one_batch_while_others_write():
    x, interval = ones(), sys.getswitchinterval()

    def work(column):
        for _ in range(1000):
            x.mT[:, column].add_(1)

    threads = [threading.Thread(target=work, args=(i,)) for i in range(2)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert x.values().unique().tolist() == [1001]


def scaled_by_hook(x):
    y = Square.apply(x)
    y.register_hook(lambda grad: grad * 5)
    return torch.autograd.grad(y.sum(), y)[0]


def retained_after_its_hook(x):
    y = Square.apply(x)
    y.retain_grad()
    y.register_hook(lambda grad: grad * 5)
    y.sum().backward()
    return y.grad


def retained_then_changed(x):
    y = Square.apply(x)
    y.retain_grad()
    y.mul_(3).sum().backward()
    return y.grad


def as_the_input_of_backward(x):
    y = Square.apply(x)
    (Square.apply(y).sum() + y.sum()).backward(inputs=[y])
    return y.grad


def written_through_flat_data(x):
    x = x.detach().clone()
    tail = x[:, 1:]
    x.view(-1, 4).data.mul_(2)
    return tail


def written_through_a_reshape_that_copies(x):
    x = x.detach().clone()
    x[..., :2].reshape(-1).zero_()
    x.transpose(1, 2).flatten().zero_()
    return x


def copied_by_torch_tensor(x):
    x = x.detach().clone()
    first = x[:, 0]
    x.mul_(3)
    return x + torch.as_tensor(first, dtype=torch.float64).float()[:, None]


@pytest.mark.parametrize(
    "program",
    [
        scaled_by_hook,
        retained_after_its_hook,
        retained_then_changed,
        as_the_input_of_backward,
        written_through_flat_data,
        written_through_a_reshape_that_copies,
        copied_by_torch_tensor,
    ],
)
def test_side_doors_give_what_dense_items_get(program):
    items = [torch.randn(n, 4) for n in (4, 2, 3)]
    found = program(nested.nested_tensor(items, requires_grad=True))
    assert_close(list(found.unbind()), [program(item[None].requires_grad_())[0] for item in items])


@pytest.mark.parametrize(
    "move",
    [
        lambda rows: torch.einsum("nd,de->ne", rows, torch.ones(4, 4)),
        lambda rows: rows.t().t(),
        lambda rows: rows.repeat_interleave(2, 0),
        lambda rows: torch.stack([rows, rows]).sum(0),
        lambda rows: torch.cat([piece * 2 for piece in rows.split(4)]),
        lambda rows: torch.cat([rows[:2].sin(), rows[2:]]),
        lambda rows: rows.flatten().flip(0).view(-1, 6),
    ],
)
def test_rows_that_may_have_moved_do_not_view_back(move):
    x = nested.nested_tensor([torch.ones(n, 4) for n in (4, 2, 3)])
    with pytest.raises(RuntimeError, match="may have moved"):
        move(x.view(-1, 4)).reshape(3, -1, 4)


def test_writes_that_cannot_land_raise():
    class AddTo(torch.autograd.Function):
        @staticmethod
        def forward(ctx, addend, target):
            ctx.mark_dirty(target.add_(addend))
            return target

    x = nested.nested_tensor([torch.ones(n, 3) for n in (4, 2, 3)], requires_grad=True)
    with pytest.raises(RuntimeError, match="first tensor"):
        AddTo.apply(x, x * 1)
    with pytest.raises(RuntimeError, match="t_ cannot change the shape"):
        x.detach()[:, 0].t_()
    with pytest.raises(ValueError, match="read-only"):
        x.detach()[:, 0].numpy()[:] = 0
