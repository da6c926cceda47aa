"""Autograd's own steps and the compiler, on a RaggedTensor. The reference is all rows as one dense tensor."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import check_gradients, leaf, offsets_of
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ragged as nested


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mode):
        if mode == "in place":
            ctx.mark_dirty(x)
            return x.mul_(3)
        return x * 3 if mode == "new" else x

    @staticmethod
    def backward(ctx, grad):
        return grad * 5, None  # not the true derivative, so that skipping it shows


def change_a_view(x):
    y = x * 2
    y[..., :2].mul_(3)
    return y


def change_the_base(x):
    y = x * 2
    view = y[..., :2]
    y.exp_()
    return view


def gain_a_history(x):
    y = torch.zeros_like(x)
    y[..., 1:].add_(x[..., :-1])
    return y


def hooked(x):
    y = x * 2
    y.register_hook(lambda grad: grad * 7)
    return y


def with_own_gradient(x):
    y = x * 2
    (slope,) = torch.autograd.grad(y.sin().sum(), y, create_graph=True)
    return slope * x


COMPILABLE = {
    "view changed": change_a_view,
    "base changed": change_the_base,
    "history gained": gain_a_history,
    "function": lambda x: Triple.apply(x * 2, "new"),
    "function after a change": lambda x: Triple.apply(change_a_view(x), "new"),
    "checkpoint": lambda x: checkpoint(torch.sin, x * 2, use_reentrant=False),
    "numel": lambda x: x * (x.numel() + torch.numel(x * 2)),
}
STEPS = COMPILABLE | {
    "function on a stale view": lambda x: Triple.apply(change_the_base(x), "new"),
    "function that returns its input": lambda x: Triple.apply(x * 2, "same"),
    "function in place": lambda x: Triple.apply(x * 2, "in place"),
    "reentrant checkpoint": lambda x: checkpoint(lambda y: (y.sin(), y.cos()), x * 2, use_reentrant=True)[1],
    "hook": hooked,
    "double backward": with_own_gradient,
}


def flat(x):
    return x.values() if nested.is_nested(x) else x


def check_step(function, reference, device):
    values, offsets = leaf(7, 3, device=device), offsets_of([2, 0, 5], device)
    outcomes = []
    for run, x in [
        (reference, values * 1),
        (function, nested.nested_tensor_from_jagged(values, offsets)),
        (function, batch := nested.nested_tensor_from_jagged(values.detach(), offsets).requires_grad_()),
    ]:
        result = flat(run(x).sin())
        result.sum().backward()
        outcomes.append((result, batch.grad.values() if x is batch else values.grad))
        values.grad = None
    assert_close(outcomes[1:], outcomes[:1] * 2)


@pytest.mark.parametrize("name", STEPS)
def test_eager(real_device, name):
    check_step(STEPS[name], STEPS[name], real_device)


@pytest.mark.compiles
@pytest.mark.parametrize("name", COMPILABLE)
def test_compiled(real_device, fresh_compiler, name):
    check_step(torch.compile(STEPS[name], fullgraph=True, backend="aot_eager"), STEPS[name], real_device)


def batch_of(device, **options):
    return nested.nested_tensor([torch.randn(n, 3, device=device) for n in (2, 4)], **options)


def test_a_leaf_accumulates_and_an_optimizer_steps_it(real_device):
    x = batch_of(real_device, requires_grad=True)
    before, optimizer = x.values().detach().clone(), torch.optim.SGD([x], lr=0.25, momentum=0.9)
    for _ in range(2):
        x.square().sum().backward()
    optimizer.step()
    assert_close((x.grad.values(), x.values()), (4 * before, 0 * before))
    with pytest.raises(RuntimeError, match="leaf"):
        x.add_(1)


def test_the_gradient_of_an_intermediate(real_device):
    y = batch_of(real_device, requires_grad=True) * 2
    y.retain_grad()
    y.square().backward(torch.ones_like(y))
    assert_close(y.grad.values(), 2 * y.values())


def test_a_backward_pass_from_a_ragged_tensor_runs_custom_functions(real_device):
    x, unused = batch_of(real_device, requires_grad=True), batch_of(real_device, requires_grad=True)
    Triple.apply(x, "new").backward(torch.ones_like(x))
    grads = torch.autograd.grad(Triple.apply(x, "new").sum(), [x, unused], materialize_grads=True)
    assert [grad.values().unique().tolist() for grad in (x.grad, *grads)] == [[5], [5], [0]]


def test_a_changed_saved_tensor_raises(real_device):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    for square in (torch.square, Square.apply):
        y = batch_of(real_device, requires_grad=True) * 2
        loss = square(y).sum()
        y.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_change_through_a_dense_view_reaches_a_custom_function(real_device):
    x = batch_of(real_device, requires_grad=True)
    y = x * 2
    y.values().mul_(3)
    assert torch.autograd.grad(y.sum(), x, retain_graph=True)[0].values().unique().tolist() == [6]
    assert torch.autograd.grad(Triple.apply(y, "new").sum(), x)[0].values().unique().tolist() == [30]


def test_nothing_is_kept_alive(real_device):
    gc.disable()
    try:
        x = batch_of(real_device, requires_grad=True)
        y = Triple.apply(change_a_view(x), "new")
        y.sum().backward()
        references = [weakref.ref(tensor) for tensor in (x, y, x.grad)]
        del x, y
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def pooled(values, offsets):
    x = nested.nested_tensor_from_jagged(values, offsets)
    return ((x * x.mean(1, keepdim=True)).softmax(1) * x)[:, -2:].sum(1)


def test_gradcheck_and_torch_func(real_device):
    values, offsets = leaf(6, 2, device=real_device), offsets_of([2, 4], real_device)
    check_gradients(lambda v: pooled(v, offsets), values)
    assert_close(
        torch.func.grad(lambda v: pooled(v, offsets).sum())(values),
        torch.autograd.grad(pooled(values, offsets).sum(), values)[0],
    )


def test_autocast_and_inference_mode(real_device):
    x, layer = batch_of(real_device), torch.nn.Linear(3, 3, device=real_device)
    with torch.autocast(real_device, torch.bfloat16):
        y = layer(x) @ layer.weight.expand(2, 3, 3)
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    with torch.inference_mode():
        assert_close(layer(x[..., :3]).relu_().values(), layer(x.values()).relu())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = (
            torch.nn.Embedding(20, 8),
            torch.nn.Embedding(64, 8),
            torch.nn.Linear(8, 20),
        )

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.padded_shape[1], device=ids.device))
        x = F.layer_norm(x + (x.sum(-1, keepdim=True).softmax(1) * x).sum(1, keepdim=True), (8,))
        logits = self.head(F.gelu(x))
        return logits, F.cross_entropy(logits[:, :-1].reshape(-1, 20), ids[:, 1:].reshape(-1))


@pytest.mark.compiles
@pytest.mark.parametrize("built_inside", [False, True])
def test_an_epoch_under_inductor_needs_at_most_three_compiles(real_device, fresh_compiler, built_inside):
    model, counter = Model().to(real_device), CompileCounterWithBackend("inductor")
    step = (lambda *parts: model(nested.nested_tensor_from_jagged(*parts))) if built_inside else model
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for items in (8, 8, 8, 8, 8, 3):
        ids = nested.nested_tensor(
            [torch.randint(20, (n,)) for n in torch.randint(2, 40, (items,))], device=real_device
        )
        outcomes = []
        for run in (compiled, step):
            logits, loss = run(*((ids.values(), ids.offsets()) if built_inside else (ids,)))
            outcomes.append(
                (
                    logits.padded_shape,
                    logits.values(),
                    torch.autograd.grad(loss + logits.mean(), list(model.parameters())),
                )
            )
        assert_close(*outcomes)
    assert 0 < counter.frame_count <= 3


@pytest.mark.compiles
def test_compiled_code_builds_from_items_and_counts_real_elements(real_device, fresh_compiler):
    def function(a, b):
        x = nested.as_nested_tensor([a, b])
        fixed = nested.nested_tensor_from_jagged(x.values(), x.offsets(), max_seqlen=9)
        return (
            x.to_padded_tensor(0) * x.numel(),
            fixed.padding_mask() * fixed.numel() * torch.numel(fixed),
            x[1],
            x[1:].values(),
            x[1, 0],
            x[1:, 1:].values(),
            x[1:, -1],
        )

    items = leaf(2, 3, device=real_device), leaf(4, 3, device=real_device)
    assert_close(torch.compile(function, fullgraph=True)(*items), function(*items))


@pytest.mark.compiles
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_with_static_shapes_and_a_graph_break(real_device, fresh_compiler, backend, dynamic):
    def function(x):
        y = (x * torch.numel(x)).sin()[:, 1:]
        torch._dynamo.graph_break()
        return y.softmax(1).cumsum(1).values() * (x + 1).numel()

    x = batch_of(real_device, requires_grad=True)
    results = [run(x) for run in (torch.compile(function, backend=backend, dynamic=dynamic), function)]
    assert_close(*((y, torch.autograd.grad(y.square().sum(), x)[0].values()) for y in results))


@pytest.mark.compiles
def test_compiled_code_keeps_the_checks(fresh_compiler):
    a, b = (nested.nested_tensor([torch.ones(n) for n in lengths]) for lengths in ([2, 3], [3, 2]))
    with pytest.raises(RuntimeError, match="equal lengths"):
        torch.compile(lambda a, b: (a + b).sum(), fullgraph=True)(a, b)
    with pytest.raises(RuntimeError, match="must not decrease"):
        torch.compile(lambda *parts: nested.nested_tensor_from_jagged(*parts).sum(), fullgraph=True)(
            torch.ones(5), torch.tensor([0, 6, 5])
        )


@pytest.mark.compiles
@pytest.mark.parametrize("strict", [False, True])
def test_exports_with_values_and_offsets_at_the_boundary(real_device, fresh_compiler, strict):
    class Pool(torch.nn.Module):
        def forward(self, values, offsets):
            return pooled(values, offsets)

    first, second = (
        (torch.randn(sum(n), 3, device=real_device), offsets_of(n, real_device)) for n in ([2, 4, 1], [5, 3, 1, 2])
    )
    program = torch.export.export(Pool(), first, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2, strict=strict)
    assert_close(program.module()(*second), pooled(*second))
