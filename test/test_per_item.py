"""per_item: its arguments, results, modules, splits and errors. The reference is the loop over the items."""

import collections
import copy
import dataclasses
import functools
import gc
import math
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same_training, each_alone, leaf
from torch import nn
from torch.testing import assert_close

import torch_ragged as nested
from torch_ragged import per_item

pytestmark = pytest.mark.filterwarnings("ignore:per_item")
TABLE = torch.randn(40, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
# T may equal the width or the number of items, and the items may be equal.
LENGTHS = [(7, 4, 10), (4, 3, 4), (3, 3, 3), (5,), (1, 6, 1, 2)]


def sequences(lengths=(7, 4, 10), device="cpu"):
    return [leaf(n, 4, device=device) for n in lengths]


def table(x):
    return TABLE.to(x.device)


def steps(x):
    return torch.arange(x.size(1), device=x.device)


def filled_buffer(x):
    out = torch.zeros(1, 6, dtype=x.dtype, device=x.device)
    middle = out[:, 1:5]
    middle.copy_(x.sum(1))
    out[:, 5] = x.size(1)
    return out


def shifted(x):
    out = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    out[:, 1:] = x[:, :-1]
    out[:, 0].add_(1)
    return out


def folded_heads(x):
    batch, length, _ = x.shape
    heads = x.transpose(0, 1).reshape(length, batch * 2, 2).transpose(0, 1)
    mask = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
    weights = torch.bmm(heads, heads.mT).masked_fill(mask, -math.inf).softmax(-1)
    return torch.bmm(weights, heads).transpose(0, 1).reshape(length, batch, 4).transpose(0, 1)


# These have a rule for each call.
BATCHED = {
    "write through frames": lambda x: (y := x * 1, y[0].unfold(0, 1, 2).mul_(3))[0],
    "weighted l1 of constants": lambda x: x * F.l1_loss(table(x)[0], table(x)[1], weight=table(x)[2].abs()),
    "positions": lambda x: x + table(x)[steps(x)] + table(x)[: x.size(1)].flip(0) + table(x)[-x.size(1) :],
    "mean by hand": lambda x: x.sum(1) / x.size(1) * x.size(1) ** -0.5,
    "halves": lambda x: torch.cat([x[:, x.size(1) // 2 :], x[:, : x.size(1) // 2]], 1),
    "last row": lambda x: x[:, x.size(1) - 1] + x[torch.arange(len(x)), x.sum(-1).argmax(1)],
    "pad to a multiple": lambda x: F.pad(x, (0, 0, 0, -x.size(1) % 4)).view(1, -1, 16),
    "folded heads": folded_heads,
    "window mask": lambda x: F.scaled_dot_product_attention(x, x, x, (steps(x)[:, None] - steps(x)).abs() < 2),
    "bias": lambda x: F.scaled_dot_product_attention(x, x, x, table(x)[(steps(x)[:, None] - steps(x)).abs(), 0]),
    "pairs": lambda x: (x[:, :, None] - x[:, None]).square().sum(-1).tril(),
    "buffer": filled_buffer,
    "shifted": shifted,
    "reinterpreted": lambda x: x.reshape(1, 4, x.size(1)) * x.reshape(1, -1).mean(),
    "repeated": lambda x: x.mean(1, keepdim=True).repeat(1, x.size(1), 1) * x.repeat(1, 2, 1)[:, ::2],
    "loss": lambda x: F.cross_entropy(x.view(-1, 4), x.detach().argmin(-1).view(-1), ignore_index=9)[None],
    "sizes as data": lambda x: x * torch.tensor([x.size(1), x.numel(), 2, 3], device=x.device),
}
# These loop or split.
SLOW = {
    "no rule": lambda x: torch.fft.rfft(x, 5, dim=1).abs(),
    "branch on a length": lambda x: x * 2 if x.size(1) % 2 else x[:, 1:],
    "branch on data": lambda x: x.sin() if x.sum() > 0 else x.cos(),
    "range": lambda x: torch.stack([x[:, t] * t for t in range(x.size(1))], 1),
    "item": lambda x: x * x.detach().max().item(),
    "numpy": lambda x: x + torch.from_numpy(np.sort(x.detach().cpu().numpy(), 1)).to(x.device),
    "math": lambda x: x / math.sqrt(x.size(1)),
    "cached by length": lambda x: (
        x * functools.lru_cache(lambda n: torch.arange(n, device=x.device))(x.size(1))[:, None]
    ),
    "mask": lambda x: x[x > 0][None],
    "strides": lambda x: x.as_strided((1, x.size(1), 2), (0, x.stride(1), 2), x.storage_offset()),
    "write through a view": lambda x: (y := x * 1, y.narrow(1, torch.tensor(0), 1).mul_(3))[0],
    "caught exception": lambda x: swallowing(x),
    "weighted l1": lambda x: F.l1_loss(x, x * 0, weight=x.abs())[None],
    "division by zero": lambda x: dividing(x),
    "long ints": lambda x: x * ((1 << (x.size(1) * 32)) % 7) * ((x.size(1) * 2**62) % 5),
    "rounding to digits": lambda x: x * round(x.size(1) * 0.15, 1),
    "overlapping targets": lambda x: (y := x * 1, torch._foreach_add_([y[:, 1:], y], 1))[0],
    "seeded generator": lambda x: x * torch.randn(4, generator=torch.Generator().manual_seed(0)).to(x),
}


def dividing(x):
    try:
        return x * (1 / (x.size(1) - 4))
    except ZeroDivisionError:
        return x


def swallowing(x):
    try:
        return x * int(x.size(1))
    except Exception:
        return x * 0


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("name", [*BATCHED, *SLOW])
def test_each_item_gets_what_it_gets_alone(real_device, name, lengths):
    function, items = (BATCHED | SLOW)[name], sequences(lengths, real_device)
    actual = per_item(function, loop=name in SLOW)(nested.as_nested_tensor(items))
    assert_same_training(actual.unbind(), each_alone(function, items), items)


@pytest.mark.parametrize("name", ["positions", "halves", "folded heads", "window mask", "pairs", "shifted"])
@pytest.mark.parametrize("lengths", [(0, 3, 0), (0, 0), ()])
def test_empty_items_and_an_empty_batch(name, lengths):
    function = BATCHED[name] if name != "positions" else lambda x: x + table(x)[steps(x)]
    function = function if name != "shifted" else lambda x: F.pad(x, (0, 0, 1, 0))[:, :-1]
    values = leaf(sum(lengths), 4)
    batch = nested.nested_tensor_from_jagged(values, lengths=torch.tensor(lengths, dtype=torch.int64))
    actual = per_item(function, loop=False)(batch)
    assert_same_training(actual.unbind(), each_alone(function, values.split(lengths) if lengths else []), [values])


@pytest.mark.parametrize("name", SLOW)
def test_a_loop_or_split_is_said_once_and_can_be_forbidden(name):
    x = nested.nested_tensor([torch.full((n, 4), n - 5.0, dtype=torch.float64) for n in (7, 4, 10)])
    with pytest.raises((RuntimeError, TypeError), match=r"per_item.*test_per_item.py:\d+"):
        per_item(SLOW[name], loop=False)(x)
    function = per_item(SLOW[name])
    with pytest.warns(UserWarning, match="per_item") as said:
        function(x)
    assert said[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        function(x)


def test_inside_a_tensor_is_a_dense_batch_of_one():
    def function(x):
        assert (x.shape[0], len(x), x.dim(), x.layout) == (1, 1, 3, torch.strided)
        assert not x.is_nested and not nested.is_nested(x)
        assert isinstance(x.size(1), int) and x.size(1) is x.shape[1] and torch.Size(x.shape)[2] == 4
        calls.append(None)
        return x.size(1)

    calls = []
    assert per_item(function)(nested.nested_tensor(sequences())).tolist() == [7, 4, 10]
    assert len(calls) == 1


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    rows: torch.Tensor
    name: str


class Cache:
    def __init__(self, keys):
        self.layers = [keys]


@pytest.mark.parametrize("splits", [False, True])
def test_containers_keep_their_type(splits):
    def function(pair, scale, *, named, record):
        x = pair.first * pair.second[0][:, None] * scale + named["y"] + record.rows
        x = x + 0 * int(x.size(1)) if splits else x
        return {
            "pair": Pair(x, [x.sum(1), x.sum()]),
            "record": Record(x[0], record.name),
            "cache": Cache(x),
            "none": None,
        }

    items, dense = sequences(), leaf(3, 4)
    x = nested.as_nested_tensor(items)
    result = per_item(function)(Pair(x, [dense]), 2, named=collections.UserDict(y=x), record=Record(x, "a"))
    expected = [item * row * 2 + 2 * item for item, row in zip(items, dense, strict=True)]
    (rows, (pooled, total)), record = result["pair"], result["record"]
    assert (type(result["pair"]), type(record), record.name, result["none"]) == (Pair, Record, "a", None)
    assert (type(pooled), pooled.shape, total.shape) == (torch.Tensor, (3, 4), (3,))
    assert_same_training([rows, record.rows, result["cache"].layers[0]], expected * 3, [*items, dense])


def test_results_that_are_no_tensors_of_the_items():
    x = nested.nested_tensor(sequences())
    shared, same, differing = per_item(lambda x: (torch.ones(1, 2), "text", int(x.size(1)) > 5))(x)
    assert (shared.tolist(), same, differing.tolist()) == ([[1, 1]] * 3, "text", [True, False, True])
    with pytest.raises(ValueError, match="items 0 and 1 cannot be joined"):
        per_item(lambda x: x if x.size(1) > 5 else (x, x))(x)


def test_results_are_ragged_where_the_sizes_may_differ():
    x = nested.nested_tensor(sequences((3, 3)))
    rows, pairs, pooled = per_item(lambda x: (x * 2, x @ x.mT, x.mean(1)))(x)
    assert (rows.ragged_dim, pairs.ragged_dim, nested.is_nested(pooled)) == (1, (1, 2), False)
    assert rows.offsets() is x.offsets()


def test_bad_arguments():
    x = nested.nested_tensor(sequences())
    with pytest.raises(ValueError, match="tensor 0 among the arguments has 3 items, but tensor 1 has 4"):
        per_item(torch.add)(x, torch.ones(4))
    with pytest.raises(ValueError, match="must be dim 0"):
        per_item(torch.relu)(x.transpose(0, 1))
    with pytest.raises(TypeError, match="no argument is a tensor"):
        per_item(abs)(3)
    with pytest.raises(TypeError, match="but is a str"):
        per_item("model")


def test_an_error_names_the_line_and_the_item():
    def function(x):
        return x[:, 5]

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(IndexError, match=rf"item 1, at .*test_per_item.py:{line}: index 5 is out of bounds"):
        per_item(function)(nested.nested_tensor(sequences()))
    with pytest.raises((IndexError, RuntimeError), match=rf"test_per_item.py:{line}.*item 1"):
        per_item(function, loop=False)(nested.nested_tensor(sequences()))


def test_a_module_shares_its_parameters_mode_and_keys():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.LSTM(4, 2, batch_first=True))
    model.width = 4
    wrapped = per_item(model)
    assert list(wrapped.state_dict()) == list(model.state_dict()) and wrapped.width == 4
    assert all(a is b for a, b in zip(wrapped.parameters(), model.parameters(), strict=True))
    assert not wrapped.eval().training and not model.training and not model[1].training
    assert model.train() and wrapped.training
    parent = nn.ModuleDict({"inner": wrapped.double().eval()})
    parent.load_state_dict(nn.ModuleDict({"inner": model}).state_dict())
    items = sequences()
    for copied in (wrapped, copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        output, (hidden, _) = copied(nested.as_nested_tensor(items))
        assert_close(list(output.unbind()), each_alone(lambda x: model(x)[0], items))
        assert_close(hidden[:, 0], output[:, -1])


def test_batch_norm_spans_all_real_rows():
    def model(norm, x):
        return norm(x.mT).mT * filled_buffer(x)[:, 1:5]  # the buffer makes the function start again

    ours, dense = (nn.BatchNorm1d(4).double() for _ in range(2))
    items = sequences()
    actual = per_item(functools.partial(model, ours))(nested.as_nested_tensor(items))
    expected = [y * x.sum(0) for x, y in zip(items, dense(torch.cat(items)).split([7, 4, 10]), strict=True)]
    assert_same_training(actual, expected, items)
    assert_close(ours.state_dict(), dense.state_dict())


@pytest.mark.parametrize("split_first", [False, True])
@pytest.mark.parametrize("step", ["norm", "counter", "argument"])
def test_a_split_and_a_step_for_all_items_exclude_each_other(split_first, step):
    norm, counter = nn.BatchNorm1d(4).double(), torch.zeros(())
    steps = {"norm": lambda x: norm(x.mT), "counter": lambda x: counter.add_(1), "argument": lambda x: x.mul_(2)}
    calls = [lambda x: int(x.size(1)), steps[step]]
    with pytest.raises(RuntimeError, match="split"):
        per_item(lambda x: [call(x) for call in calls[:: 1 if split_first else -1]])(nested.nested_tensor(sequences()))


def test_a_write_to_an_argument_lands():
    x = nested.nested_tensor([[1.0, 2.0, 3.0], [4.0, 5.0]])
    per_item(lambda x: x[:, -1].zero_())(x[:, 1:])
    assert x.tolist() == [[1, 2, 0], [4, 0]]


def test_random_draws_differ_by_item_unless_they_have_no_dims():
    def function(x):
        draws = torch.rand(1, 8), torch.randn_like(x[:, 0]), F.dropout(torch.ones(1, 64)), torch.empty(1, 8).uniform_()
        return *draws, torch.randperm(20), torch.rand(())

    *own, shared = per_item(function, loop=False)(nested.nested_tensor(sequences()))
    assert [len(draw.unique(dim=0)) for draw in own] == [3] * 5 and len(shared.unique()) == 1


def test_a_branch_on_a_draw_keeps_its_odds():
    function = per_item(lambda x: x * 0 + 1 if torch.rand(1) < 0.2 else x * 0)
    taken = torch.cat([function(torch.zeros(3, 1)) for _ in range(400)]).mean()
    assert 0.16 < taken < 0.24


class Rotary(nn.Module):
    def __init__(self, is_stale):
        super().__init__()
        self.is_stale, self.length, self.angles = is_stale, 0, None

    def forward(self, x):
        if self.is_stale(x.size(1), self.length):
            self.length, self.angles = x.size(1), steps(x).flip(0).double().cos()
        return x * self.angles[-x.size(1) :, None]


@pytest.mark.parametrize("is_stale", [lambda new, old: new > old, lambda new, old: new != old])
def test_a_table_cached_from_a_length_serves_no_other_batch(is_stale):
    model = Rotary(is_stale)
    for lengths in [(7, 4, 10), (4, 10, 7), (3, 12), (3, 12)]:
        items = sequences(lengths)
        actual = per_item(model, loop=False)(nested.as_nested_tensor(items))
        assert_same_training(actual, each_alone(Rotary(is_stale), items), items)
    assert_close(model(items[0][None]), Rotary(is_stale)(items[0][None]))


def test_a_tensor_that_outlives_its_call_raises():
    kept, x = [], nested.nested_tensor(sequences())
    per_item(lambda x: kept.append(x * 2))(x)
    for use in (lambda: kept[0] + 1, lambda: per_item(lambda y: y + kept[0])(x), lambda: int(kept[0].size(1))):
        with pytest.raises(RuntimeError, match="call of per_item that has ended"):
            use()


def catching(x):
    try:
        return x.topk(5, 1).values.sum(1)
    except:  # noqa: E722
        return x.sum(1) * 0


def own_backward(x):
    bias = torch.zeros(4, dtype=x.dtype, requires_grad=True)
    (x.detach() * 0 + bias).sum().backward()
    return bias.grad[None]


def through_data(x):
    y = x.detach() * 1
    rows = y[:, 1:]
    y.data.mul_(2)
    return rows


def node_hook(x):
    y = x.sin()
    y.grad_fn.register_prehook(lambda grads: (grads[0] / grads[0].norm(),))
    return y * 2


def shared_hook(x):
    weight = table(x)[:4].clone().requires_grad_() * x.new_ones(())
    weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return x @ weight


TRAPS = {
    "an error that the function catches": catching,
    "torch.func": lambda x: torch.func.grad(lambda w: (x * w).sum())(torch.ones(4, dtype=x.dtype))[None],
    "a backward pass inside": own_backward,
    "powers": lambda x: x * 2 ** -x.size(1) + x * ((x.size(1) * 10) ** 12 / 1e20),
    "a copy of a slice": lambda x: (y := x * 1, y[:, ::2].contiguous().zero_(), y[..., :2].flatten(1).zero_())[0],
    "a write through data": through_data,
    "a hook on a node": node_hook,
    "a hook on a shared tensor": shared_hook,
    "half types": lambda x: (x.bfloat16() >= x.max()) + x.half().div_(x.size(1) * 30000) * 1e4,
    "a length as a key": lambda x: x * {"7": 1, "4": 2, "10": 3}[f"{x.size(1)}"],
}


@pytest.mark.parametrize("name", TRAPS)
def test_traps(name):
    items = sequences()
    actual = per_item(TRAPS[name])(nested.as_nested_tensor(items))
    assert_same_training(actual.unbind(), each_alone(TRAPS[name], items), items)


def test_changes_to_containers_among_the_arguments_reach_the_caller():
    def function(x, same, totals, notes):
        assert x is same
        totals["sum"] = totals["sum"] + x.sum(1)
        notes.append(x.size(1))

    x, totals, notes = nested.nested_tensor(sequences()), {"sum": torch.ones(3, 4)}, []
    per_item(function)(x, x, totals, notes=notes)
    assert_close((totals, notes), ({"sum": x.sum(1) + 1}, [x.lengths()]))


def test_it_nests():
    def windows(x):
        return per_item(lambda row: row * row.sum())(x[0, :3]).sum(0, keepdim=True)

    items = sequences()
    x = nested.as_nested_tensor(items)
    inner = per_item(BATCHED["positions"])
    assert_same_training(per_item(inner, loop=False)(x), each_alone(BATCHED["positions"], items), items)
    expected = [(item[:3] * item[:3].sum(1, keepdim=True)).sum(0) for item in items]
    assert_same_training(per_item(windows)(x).unbind(), expected, items)


def test_threads_do_not_see_each_other():
    barrier = threading.Barrier(3)

    def function(x):
        barrier.wait(10)
        result = BATCHED["positions"](x)
        barrier.wait(10)
        return result

    batches = [sequences((7, 4)), sequences((2, 9, 5))]
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(per_item(function), map(nested.nested_tensor, batches))
        barrier.wait(10)
        assert type(torch.rand(3)) is torch.Tensor
        barrier.wait(10)
        for result, items in zip(results, batches, strict=True):
            assert_close(list(result.unbind()), each_alone(BATCHED["positions"], items))


@pytest.mark.parametrize("name", ["folded heads", "buffer", "range", "no rule"])
def test_nothing_is_kept_alive(name):
    gc.disable()
    try:
        values = leaf(11, 4)
        result = per_item((BATCHED | SLOW)[name])(nested.nested_tensor_from_jagged(values, lengths=[7, 4]))
        references = weakref.ref(values), weakref.ref(result)
        del values, result
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:per_item")
def test_a_write_to_the_memory_of_an_array_is_not_lost():
    def through_numpy(x):
        array = np.zeros((1, 4))
        torch.as_tensor(array).copy_(x.sum(1))
        return torch.tensor(array)

    with pytest.raises(RuntimeError, match="a change to a tensor from outside"):
        per_item(through_numpy)(nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)]))
