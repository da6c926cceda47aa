import pytest
import torch
from samples import SAMPLES, Inputs
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from torch_ragged import ops, rnn

pytestmark = [pytest.mark.compiles, pytest.mark.usefixtures("fresh_compiler")]
each_operator = pytest.mark.parametrize("name", SAMPLES)


def with_gradients(function, arguments):
    outputs = tree_leaves(function(*arguments))
    leaves = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad]
    losses = [y.sin().sum().real for y in outputs if torch.is_tensor(y) and y.requires_grad]
    return outputs, torch.autograd.grad(losses, leaves) if losses else ()


def test_every_operator_has_a_sample():
    assert set(ops.__all__) - set(SAMPLES) == {"sparse_mul", "sparse_zero_"}


@each_operator
def test_opcheck(real_device, name):
    torch.library.opcheck(getattr(torch.ops.ragged, name).default, SAMPLES[name](Inputs(5, real_device)))


@each_operator
def test_trains_under_inductor_with_one_graph_for_all_sizes(real_device, name):
    function, counter = getattr(ops, name), CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    compiles = []
    for n in (5, 8, 13):
        arguments = SAMPLES[name](Inputs(n, real_device))
        assert_close(with_gradients(compiled, arguments), with_gradients(function, arguments))
        compiles.append(counter.frame_count)
    assert compiles[0] > 0 and len(set(compiles)) == 1


@each_operator
def test_exports(real_device, name):
    class Call(torch.nn.Module):
        def forward(self, arguments):
            return getattr(ops, name)(*arguments)

    def free(argument):
        if isinstance(argument, list | tuple):
            return type(argument)(map(free, argument))
        if torch.is_tensor(argument):
            return [torch.export.Dim.AUTO if size else None for size in argument.shape]
        return torch.export.Dim.AUTO if type(argument) is int and argument > 20 else None

    first, second = (SAMPLES[name](Inputs(n, real_device)) for n in (5, 8))
    program = torch.export.export(Call(), (first,), dynamic_shapes=(free(first),)).run_decompositions()
    assert_close(program.module()(second), Call()(second))


def test_rnn_functions_compile(real_device):
    def round_trip(padded, lengths):
        sequence = rnn.pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False)
        return sequence.data.sum() * rnn.pad_packed_sequence(sequence, total_length=padded.size(1))[0]

    arguments = torch.randn(3, 5, 2, device=real_device, requires_grad=True), torch.tensor([2, 4, 3])
    assert_close(
        with_gradients(torch.compile(round_trip, fullgraph=True), arguments), with_gradients(round_trip, arguments)
    )


def test_torch_function_modes_see_the_wrappers_calls():
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Spy():
        ops.cat([x, x])
    assert seen == [torch.ops.ragged.cat.default]
