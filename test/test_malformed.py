"""Valid calls of every operator, private ones too, and saved batches, each with an argument or two spoilt.

A call must raise a clear error, or give what the CUDA kernels give, which share no arithmetic with those of the CPU.
"""

import functools
import random

import pytest
import torch
from samples import SAMPLES, Inputs
from support import emulated
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_ragged as nested
from torch_ragged import ops

CLEAR = (RuntimeError, ValueError, IndexError, TypeError)
UNCLEAR = ("INTERNAL ASSERT", "bad_alloc", "bad optional", "std::", "vector::", "ArrayRef")
# Nothing between, where an output would just fit in memory.
NUMBERS = [0, 1, -1, 2, 3, 7, -5, 100, 2**45, -(2**45), 2**62, 2**63 - 1, -(2**63)]
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64, torch.cfloat]


@functools.cache
def valid_calls():
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "ragged":
                calls.append((func, [*args], kwargs or {}))
            return func(*args, **(kwargs or {}))

    torch.manual_seed(0)
    for name, sample in SAMPLES.items():
        arguments = sample(Inputs(3, "cpu"))
        calls.append((getattr(torch.ops.ragged, name).default, [*arguments], {}))
        with Record():
            for output in tree_leaves(getattr(ops, name)(*arguments)):
                if output.requires_grad:
                    output.sum().real.backward()
    return [(func, *tree_map_only(torch.Tensor, torch.detach, rest)) for func, *rest in calls]


def with_a_bad_element(tensor, choose):
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.numel() and tensor.dtype in (torch.int32, torch.int64):
        place = choose(range(tensor.numel()))
        bad = torch.tensor(choose(NUMBERS)).to(tensor.dtype)
        tensor.view(-1)[place] = choose([bad, tensor.view(-1)[place] + 1, tensor.view(-1)[place] - 1])
    return tensor


def spoilt(value, choose):
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_meta:
            return value
        dim = choose(range(value.dim())) if value.dim() else None
        changes = [
            *[lambda: with_a_bad_element(value, choose)] * (0 if value.is_floating_point() else 6),
            lambda: (value if value.is_complex() or not value.is_floating_point() else value.abs()).to(choose(DTYPES)),
            lambda: value.unsqueeze(choose([0, -1])),
            lambda: value.flatten(),
            lambda: value.new_zeros(()),
            lambda: value.to("meta"),
            lambda: value.to_sparse(),
            lambda: torch.stack([value, value], -1)[..., 0],
        ]
        if dim is not None:
            changes += [
                lambda: value.narrow(dim, 0, choose([0, min(1, value.size(dim)), max(value.size(dim) - 1, 0)])),
                lambda: torch.cat([value, value], dim),
                lambda: value.flip(dim),
                lambda: value.transpose(dim, 0),
            ]
        return choose(changes)()
    if isinstance(value, list | tuple):
        place = choose(range(len(value))) if value else None
        changed = [spoilt(x, choose) if i == place else x for i, x in enumerate(value)]
        return type(value)(choose([changed, changed, changed, value[:-1], value * 2, []]))
    if isinstance(value, bool):
        return not value
    return choose({float: [-1.0, 0.5, 2.0, float("inf")], str: ["", "left", "sum"]}.get(type(value), [*NUMBERS, None]))


def outcome(call):
    torch.default_generator.manual_seed(0)
    try:
        return tree_leaves(call())
    except CLEAR as error:
        assert str(error) and not any(word in str(error) for word in UNCLEAR), error
        return None


def malformed_call(seed):
    choose = random.Random(seed).choice
    func, arguments, keywords = choose(valid_calls())
    arguments = list(arguments)
    for _ in range(choose([1, 1, 2])):
        place = choose(range(len(arguments)))
        arguments[place] = spoilt(arguments[place], choose)
    return functools.partial(func, *arguments, **keywords)


def check(call):
    on_cpu = outcome(call)
    with emulated():
        on_grid = outcome(call)
    if on_cpu is not None and not any(x.is_meta for x in on_cpu):
        assert on_grid is not None, "only the CUDA kernels reject it"
        operator = getattr(call, "func", None)
        if operator is torch.ops.ragged._attention.default:
            on_cpu, on_grid = on_cpu[0], on_grid[0]  # the rest is what each device keeps for its own backward pass
        if operator is torch.ops.ragged._attention_backward.default:
            # A spoilt argument no longer fits the saved statistics, which the CPU reads and a GPU works out again.
            on_cpu, on_grid = ([x.shape for x in each] for each in (on_cpu, on_grid))
        torch.testing.assert_close(on_cpu, on_grid, atol=2e-2, rtol=2e-2, equal_nan=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("half", [0, 1])
def test_operators(pytestconfig, half):
    for seed in range(half, pytestconfig.getoption("malformed"), 2):
        try:
            check(call := malformed_call(seed))
        except AssertionError as error:
            raise AssertionError(f"case {seed}: {call}") from error


@pytest.mark.filterwarnings("ignore")
def test_saved_batches(pytestconfig):
    """What loads must be whole: its items, its padded form and its values agree."""
    batches = [nested.nested_tensor([torch.ones(2, n, n if several else 3) for n in (3, 0, 2)]) for several in (0, 1)]
    for seed in range(pytestconfig.getoption("malformed") // 10):
        choose = random.Random(seed).choice
        load, (state,) = choose(batches).__reduce_ex__(2)
        name = choose(list(state))
        loaded = outcome(functools.partial(load, state | {name: spoilt(state[name], choose)}))
        if loaded is None or loaded[0].is_meta or max(loaded[0].padded_shape) > 1000:
            continue
        x = loaded[0]
        assert sum(item.numel() for item in x.unbind()) == x.numel(), seed
        assert x.to_padded_tensor(0).count_nonzero() == x.values().count_nonzero(), seed
