"""per_item with autograd's own steps, on several processes, and under the compiler."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import assert_same_training, each_alone, leaf
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ragged as nested
from torch_ragged import per_item


class Scale(torch.autograd.Function):
    """Its backward is not the true one, so that skipping it shows. It uses a length, and serves a shared weight."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.length = x.size(1)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        ramp = torch.arange(ctx.length, device=grad.device)[:, None]
        x, weight = ctx.saved_tensors
        return grad * weight * ramp, (grad * x).sum((0, 1)) / ctx.length


class Model(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.layer, self.table = step, nn.Linear(4, 4), nn.Parameter(torch.randn(20, 4))

    def block(self, x, length):
        positions = self.table[:length] * torch.ones(length, length, device=x.device).softmax(1)[:, :1]
        return self.layer(x + positions).tanh()

    def forward(self, x):
        return self.step(self, x * 1)


def hooked(model, x):
    y = model.layer(x) * 2
    y.register_hook(lambda grad: grad * torch.arange(grad.size(1), device=grad.device)[:, None])
    return y.relu_()


def with_module_hooks(model, x):
    handles = [
        model.layer.register_forward_hook(lambda module, args, y: y / y.size(1)),
        model.layer.register_full_backward_hook(lambda module, grads, _: (grads[0] * grads[0].size(1),)),
    ]
    y = model.layer(x)
    for handle in handles:
        handle.remove()
    return y


def forces(model, x):
    return torch.autograd.grad(model.block(x, x.size(1)).square().mean(), x, create_graph=True)[0]


STEPS = {
    "function": lambda model, x: Scale.apply(Scale.apply(x, model.table[0]), model.table[1]).sin(),
    "function as the result": lambda model, x: Scale.apply(x, model.table[0]),
    "checkpoint": lambda model, x: checkpoint(model.block, x, x.size(1), use_reentrant=False),
    "reentrant checkpoint": lambda model, x: checkpoint(model.block, x, x.size(1), use_reentrant=True),
    "function in a checkpoint": lambda model, x: checkpoint(Scale.apply, x, model.table[0], use_reentrant=False),
    "hook": hooked,
    "module hooks": with_module_hooks,
    "gradient inside": forces,
}


def gradients(outputs, inputs):
    for x in inputs:
        x.grad = None
    sum(y.sin().sum() for y in outputs).backward()
    return outputs, [x.grad for x in inputs]


@pytest.mark.parametrize("name", STEPS)
def test_autograds_own_steps(real_device, name):
    model, items = Model(STEPS[name]).to(real_device).double(), [leaf(n, 4, device=real_device) for n in (3, 7, 2)]
    inputs = [*items, *model.parameters()]
    actual = gradients(list(per_item(model, loop=False)(nested.as_nested_tensor(items)).unbind()), inputs)
    assert_close(actual, gradients(each_alone(model, items), inputs))


@pytest.mark.filterwarnings("ignore:per_item")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_function_that_splits(reentrant):
    def function(x):
        return (x.sin() if x.size(1) > 3 else x.cos()).softmax(1)

    items = [leaf(n, 4) for n in (3, 7, 2)]
    actual = checkpoint(per_item(function), nested.as_nested_tensor(items), use_reentrant=reentrant)
    assert_close(gradients(list(actual.unbind()), items), gradients(each_alone(function, items), items))


def test_a_checkpoint_draws_the_same_again():
    x = nested.nested_tensor([torch.ones(n, 4) for n in (3, 7)], requires_grad=True)
    y = per_item(lambda x: checkpoint(lambda y: torch.rand(1, 4) * F.dropout(y), x, use_reentrant=False))(x)
    y.sum().backward()
    assert_close(x.grad.values(), y.values())


@pytest.mark.filterwarnings("ignore:per_item")
def test_a_gradient_inside_for_a_shared_tensor_is_each_items_own():
    weight, items = leaf(4), [leaf(n, 4) for n in (3, 7)]
    actual = per_item(lambda x: torch.autograd.grad((x * weight).sum(), weight)[0])(nested.nested_tensor(items))
    assert_close(actual, torch.stack([item.sum(0) for item in items]))


class GPT(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.tokens, self.places, self.table = (
            nn.Embedding(11, 8),
            nn.Embedding(40, 8),
            nn.Parameter(torch.randn(40, 8)),
        )
        self.qkv, self.head, self.recomputes = nn.Linear(8, 24), nn.Linear(8, 11), recomputes
        self.register_buffer("seen", torch.ones(40, 40).tril())

    def block(self, x):
        batch, length, width = x.shape
        q, k, v = (y.view(batch, length, 2, 4).transpose(1, 2) for y in self.qkv(x + self.table[:length]).split(8, 2))
        by_hand = (q @ k.mT).masked_fill(self.seen[:length, :length] == 0, -torch.inf).softmax(-1) @ v
        y = by_hand + F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + y.transpose(1, 2).contiguous().view(batch, length, width)

    def forward(self, ids):
        assert ids.size(1) <= 40
        x = self.tokens(ids) + self.places(torch.arange(ids.size(1), device=ids.device))
        logits = self.head(checkpoint(self.block, x, use_reentrant=False) if self.recomputes else self.block(x))
        return logits, F.cross_entropy(logits.view(-1, 11), ids.view(-1))


def tokens(lengths, device="cpu"):
    return [torch.randint(3, 11, (n,), device=device) for n in lengths]


def test_autocast_and_inference_mode(real_device):
    model, items = GPT().to(real_device), tokens((5, 9, 2), real_device)
    for context in (torch.autocast(real_device, torch.bfloat16), torch.inference_mode()):
        with context:
            actual = per_item(model, loop=False)(nested.nested_tensor(items))[0]
            assert_close(list(actual.unbind()), each_alone(lambda ids: model(ids)[0], items), atol=0.06, rtol=0.06)


@pytest.mark.parametrize("find_unused", [False, True])
def test_distributed_data_parallel(tmp_path, find_unused):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = GPT()
        parallel = nn.parallel.DistributedDataParallel(per_item(model), find_unused_parameters=find_unused)
        for lengths in ((5, 9, 2), (3, 4)):
            items, parameters = tokens(lengths), list(model.parameters())
            logits, losses = parallel(nested.nested_tensor(items))
            actual = gradients([*logits.unbind(), *losses], parameters)[1]
            each = [model(item[None]) for item in items]
            expected = torch.autograd.grad(sum(y.sin().sum() for pair in each for y in pair), parameters)
            assert_close(actual, list(expected), atol=1e-4, rtol=1e-4)
    finally:
        dist.destroy_process_group()


def hugging_face(name):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 11,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    kind = transformers.BertModel if name == "bert" else transformers.LlamaForCausalLM
    return kind(kind.config_class(**sizes)).eval()


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("name", "backend"),
    [("gpt", "inductor"), ("recomputing", "aot_eager"), ("bert", "aot_eager"), ("llama", "aot_eager")],
)
def test_compiles_with_at_most_three_graphs(real_device, name, backend):
    model = (hugging_face(name) if name in ("bert", "llama") else GPT(name == "recomputing")).to(real_device)
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(per_item(model), fullgraph=True, backend=counter)
    # For an item of one token, transformers takes another branch.
    for lengths in ((3, 5), (9, 2, 4), (6, 6), (11, 1, 3, 2), (4, 13), (1, 8, 1)):
        items = tokens(lengths, real_device)
        actual = compiled(nested.nested_tensor(items))[0]
        assert_same_training(actual, each_alone(lambda ids: model(ids)[0], items), model.parameters(), 2e-4)
    assert counter.frame_count <= 3


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.filterwarnings("ignore:per_item")
@pytest.mark.parametrize("way", ["closure", "function", "compiled inside", "graph break"])
def test_other_ways_to_compile(way):
    model, items = (
        Model(STEPS["function" if way == "function" else "checkpoint"]).double(),
        [leaf(n, 4) for n in (3, 7, 2)],
    )
    options = {"backend": "aot_eager", "fullgraph": way != "graph break"}

    def function(x):
        return model(x) * (x.detach().sum().item() if way == "graph break" else 1)

    run = (
        per_item(torch.compile(function, **options))
        if way == "compiled inside"
        else torch.compile(per_item(function), **options)
    )
    assert_same_training(
        run(nested.as_nested_tensor(items)), each_alone(function, items), [*items, *model.parameters()]
    )


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
def test_a_graph_never_takes_the_wrong_branch():
    compiled = torch.compile(per_item(lambda x: x * 2 if x.size(1) % 2 else x), fullgraph=True, backend="aot_eager")
    assert compiled(nested.nested_tensor([[1.0] * 2, [1.0] * 3])).tolist() == [[1] * 2, [2] * 3]
    with pytest.raises(RuntimeError, match=r"disagree on a comparison of a length at .*test_per_item_training"):
        compiled(nested.nested_tensor([[1.0] * n for n in (3, 4, 5)]))


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_view_after_meeting_a_batch_built_in_the_graph(real_device):
    def function(x):
        batch, length, width = x.shape
        other = nested.nested_tensor_from_jagged(x.values().sin(), x.offsets())
        return (other + x).view(batch, length, 2, -1).view(batch, length, width)[:, : length - 1] / length

    items = [leaf(n, 4, device=real_device) for n in (3, 7, 2)]
    actual = torch.compile(function, fullgraph=True, backend="aot_eager")(nested.as_nested_tensor(items))
    assert_same_training(actual, [(x.sin() + x)[:-1] / len(x) for x in items], items)


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiler_that_our_change_does_not_reach_raises(monkeypatch):
    from torch_ragged.tensor import dynamo_patch

    monkeypatch.setattr(dynamo_patch.builder, "construct_tensor_variable", dynamo_patch._construct)
    with pytest.raises(Exception, match="torch_ragged cannot compile"):
        torch.compile(lambda x: x / x.size(1), backend="aot_eager")(nested.nested_tensor([[1.0], [2.0, 3.0]]))


@pytest.mark.filterwarnings("ignore:per_item")
def test_a_hook_on_a_view_of_a_parameter_sees_each_items_gradient():
    weight = torch.ones(1, 1, requires_grad=True)

    def clipping(x):
        view = weight.t()
        view.register_hook(lambda gradient: gradient.clamp(max=1))
        return (x * view).sum(1)

    per_item(clipping)(nested.nested_tensor([[1.0, 2.0], [1.0, 2.0, 4.0]])).sum().backward()
    assert weight.grad.item() == 2


def test_a_custom_function_belongs_to_the_innermost_call():
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda context, x, weight: (context.save_for_backward(x), x * weight)[1])
        backward = staticmethod(lambda context, grad: (None, (grad * context.saved_tensors[0]).sum()))

    weight, other = torch.tensor(2.0, requires_grad=True), nested.nested_tensor([[1.0, 2.0], [4.0]])
    total = nested.per_item(lambda x: Scaled.apply(x, weight).sum(1))
    nested.per_item(lambda x: x * total(other).sum(0))(
        nested.nested_tensor([[1.0], [1.0, 1.0], [2.0]])
    ).sum().backward()
    assert weight.grad == 7 * 5
