"""Items that differ in several dims."""

import copy
import io
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import WIDTHS, assert_same, assert_same_training, check_gradients, leaf, make, padded_size
from torch._dynamo.testing import CompileCounterWithBackend

import torch_ragged as nested
from torch_ragged import ops

SIZES = [(2, 3), (4, 1), (0, 2), (3, 5)]


def images(device="cpu", sizes=SIZES):
    return [leaf(3, *size, device=device) for size in sizes]


def padded_each(parts, shape, fill):
    padded = torch.full(shape, fill, dtype=parts[0].dtype, device=parts[0].device)
    for i, part in enumerate(parts):
        padded[(i, *map(slice, part.shape))] = part
    return padded


@st.composite
def shapes(draw):
    """Those of some items, and the dims of the batch on which they may differ."""
    ragged = draw(st.lists(st.booleans(), min_size=2, max_size=4).filter(lambda flags: sum(flags) > 1))
    dense, size = draw(st.lists(st.integers(1, 3), min_size=4, max_size=4)), st.sampled_from([0, 1, 2, 3, 9])
    each = st.tuples(*[size if flag else st.just(dense[d]) for d, flag in enumerate(ragged)])
    return draw(st.lists(each, min_size=1, max_size=5)), tuple(d + 1 for d, flag in enumerate(ragged) if flag)


@given(
    shapes(), st.sampled_from(WIDTHS), st.sampled_from(["contiguous", "reversed", "gaps"]), st.integers(0, 2), st.data()
)
def test_to_padded_and_back(device, form, dtype, layout, extra, data):
    parts = [make(shape, dtype, device, layout) for shape in form[0]]
    order = data.draw(st.permutations(range(parts[0].dim())))
    x = nested.nested_tensor(parts, jagged_dim=form[1]).permute(0, *[d + 1 for d in order])
    parts = [part.permute(order) for part in parts]
    assert x.shape == (len(parts), *map(max, zip(*[part.shape for part in parts], strict=True)))
    assert_same(list(x.unbind()), parts)
    size = [n + extra for n in x.padded_shape]
    assert_same(x.to_padded_tensor(7, size), padded_each(parts, size, 7))
    mask = x.padding_mask().view([n if d in (0, *x.ragged_dim) else 1 for d, n in enumerate(x.padded_shape)])
    assert_same(mask.expand(x.padded_shape), x.to_padded_tensor(0) == 0)
    back = nested.nested_tensor_from_padded(x.to_padded_tensor(7), x.lengths(), x.ragged_dim)
    assert back.shape == x.shape and torch.equal(back, x)


def test_gradients_of_the_operators(device):
    sizes = torch.tensor([[2, 3, 1], [0, 2, 2], [1, 0, 3], [3, 2, 2]], device=device)
    check_gradients(lambda x: ops.pad_blocks(x, sizes[:, :2], 1, [4, 3]), leaf(2, 12, 2, device=device))
    check_gradients(lambda x: ops.unpad_blocks(x, sizes, 0), leaf(4, 3, 3, 3, device=device))
    for flags in [(False, False), (False, True), (True, False), (True, True)]:
        operands = leaf(2, 12, device=device), leaf(2, 11, device=device)
        check_gradients(lambda a, b, flags=flags: ops.matmul_blocks(a, b, sizes, *flags), *operands)


@given(
    st.lists(st.tuples(*[st.sampled_from([0, 1, 5, 16, 40, 110])] * 3), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_matmul_blocks_matches_each_item(device, sizes, transpose_a, transpose_b):
    a, b = ([torch.randn(2, *size[i : i + 2], device=device) for size in sizes] for i in (0, 1))
    flat = [
        torch.cat([(x.mT if flag else x).flatten(1) for x in xs], 1)
        for xs, flag in ((a, transpose_a), (b, transpose_b))
    ]
    actual = ops.matmul_blocks(*flat, torch.tensor(sizes, device=device), transpose_a, transpose_b)
    torch.testing.assert_close(
        actual, torch.cat([(x @ y).flatten(1) for x, y in zip(a, b, strict=True)], 1), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([[2, -3], [0, 0]], "must not be negative"),
        ([[2, 2], [1, 1]], "must end at"),
        ([[6, 1], [0, 0]], "has size 6"),
        ([[2**62, 4], [1, 1]], "overflows"),
    ],
)
def test_bad_sizes(device, rejects_contents, sizes, message):
    with rejects_contents(message):
        ops.pad_blocks(torch.zeros(6, device=device), torch.tensor(sizes, device=device), 0, [3, 3])


def test_data_as_users_hold_it():
    parts = [x.detach().float() for x in images(sizes=[(2, 3), (4, 1)])]
    for form in (parts, [x.numpy() for x in parts], [x.tolist() for x in parts], torch.nested.nested_tensor(parts)):
        x = nested.as_nested_tensor(form)
        assert x.ragged_dim == (2, 3) and x.lengths().tolist() == [[2, 3], [4, 1]]
        assert_same(list(x.unbind()), parts)
    assert x.tolist() == [part.tolist() for part in parts] and x.numel() == 30 and nested.is_nested(x)
    assert_same(x.to_torch_nested().unbind(), tuple(parts))
    dense = torch.randn(2, 3, 4, 5)
    assert_same(nested.as_nested_tensor(dense, jagged_dim=(1, 3)).to_padded_tensor(0), dense)
    assert nested.nested_tensor([np.ones((2, 2))] * 2, jagged_dim=(1, 2)).ragged_dim == (1, 2)
    assert nested.nested_tensor_from_padded(torch.arange(6).view(2, 3), [1, 2]).tolist() == [[0], [3, 4]]


CHANNELS, TABLE, EACH = torch.randn(3, 1, 1).double(), torch.randn(4, 5).double(), torch.randn(5).double()
ALIKE = {
    "arithmetic": lambda x: (x * 2 - x.exp()) / (x.abs() + 1),
    "per channel": lambda x: (x - CHANNELS.to(x.device)) / 2,
    "table": lambda x: x + TABLE.to(x.device)[: padded_size(x, 2), : padded_size(x, 3)],
    "one dim of it": lambda x: x * EACH.to(x.device)[: padded_size(x, 3)],
    "mask": lambda x: x.masked_fill(TABLE.to(x.device)[: padded_size(x, 2), : padded_size(x, 3)] > 0, 2),
    "where": lambda x: torch.where(x > 0, x, 0.5),
    "in place": lambda x: x.clone().mul_(x).add_(1),
    "to": lambda x: x.float().double(),
    "transposes": lambda x: x.transpose(2, 3) + x.mT.contiguous(),
    "channels last": lambda x: x.permute(0, 2, 3, 1) * CHANNELS.to(x.device).flatten(),
    "other order": lambda x: x.mT.softmax(-1).mT * x,
    "flatten": lambda x: x.flatten(2).transpose(1, 2).cumsum(1),
    "flatten transposed": lambda x: x.mT.flatten(2),
    "flatten all": lambda x: x.movedim(1, -1).flatten(1),
    "flatten with channels": lambda x: x.flatten(1, 2),
    "in place through flatten": lambda x: (lambda y: (y.flatten(2).mul_(2), y)[1])(x.softmax(2) * 1),
    "sum": lambda x: x.sum((2, 3)),
    "sum of all": lambda x: x.sum((1, 2, 3), keepdim=True),
    "sum of rows": lambda x: x.sum(-1),
    "sum of columns": lambda x: x.sum((1, 2)),
    "mean of channels": lambda x: x.mean(1, keepdim=True),
    "centred": lambda x: x - x.sum((2, 3), keepdim=True) - x.mean(-1, keepdim=True) + x.sum(2, keepdim=True),
    "softmax": lambda x: x.softmax(-1) + x.log_softmax(2) + F.softmax(x, 1),
    "dense dims": lambda x: x[:, 1] + x[:, :2].unsqueeze(1)[:, 0, 0],
    "cumsum": lambda x: x.cumsum(2) + x.cumsum(3) + x.flip(2, 3) + x.roll(1, 2),
    "crop": lambda x: x[:, :, 1:, ::2],
    "column": lambda x: x[..., -1],
    "cat": lambda x: (torch.cat([x, x.sin()], 1), torch.cat([x, x.sin()], 2), torch.cat([x, x[..., 1:]], 3)),
    "pad": lambda x: F.pad(x, (1, 2, 0, 1), value=0.5),
    "linear on channels": lambda x: F.linear(x.permute(0, 2, 3, 1), TABLE.to(x.device)[:, :3]),
    "layer_norm on channels": lambda x: F.layer_norm(x.permute(0, 2, 3, 1), (3,)),
    "mse": lambda x: F.mse_loss(x, x.mT.sin().mT, reduction="none"),
    "triangle": lambda x: x.tril(1) + x.triu(-1),
    "there and back": lambda x: x.flatten(2).mT.reshape(len(x), x.size(2), x.size(3), 3),
    "gram": lambda x: x @ x.mT,
    "products": lambda x: x.mT @ (x @ x.mT),
    "dense operands": lambda x: (
        x @ TABLE.to(x.device).T[: padded_size(x, 3), :2],
        TABLE.to(x.device)[:2, : padded_size(x, 2)] @ x,
    ),
}


@pytest.mark.parametrize("name", ALIKE)
def test_each_item_as_if_alone(real_device, name):
    parts = images(real_device)
    actual, each = ALIKE[name](nested.as_nested_tensor(parts)), [ALIKE[name](part[None]) for part in parts]
    if not isinstance(actual, tuple):
        actual, each = (actual,), [(y,) for y in each]
    assert_same_training([y.unbind() for y in actual], [[y[k][0] for y in each] for k in range(len(actual))], parts)


@pytest.mark.parametrize("sizes", [[(4, 6), (5, 2)], [(4, 6), (4, 2)], [(4, 6), (2, 6)]])
def test_flatten_has_the_length_of_the_longest_item(sizes):
    parts = images(sizes=sizes)
    flat = nested.as_nested_tensor(parts).flatten(2)
    assert flat.shape == (2, 3, 24) and flat.ragged_dim == 2
    assert_same_training(flat, [part.flatten(1) for part in parts], parts)


def test_reductions_over_the_batch_count_real_elements():
    parts = images()
    x, flat = nested.as_nested_tensor(parts), torch.cat([part.flatten(1) for part in parts], 1)
    assert_same_training(
        [x.mean(), x.sum((0, 2, 3)), x.mean((2, 3))[1]], [flat.mean(), flat.sum(1), parts[1].mean((1, 2))], parts
    )


@pytest.mark.parametrize("shape", [(4, 5), (4, 1, 1, 5), (3, 4, 1), (4, 3, 4, 5), (4, 1, 1, 1)])
def test_a_dense_operand_gets_its_gradient(real_device, shape):
    parts, dense = images(real_device), leaf(*shape, device=real_device)
    whole = dense.expand(4, 3, 4, 5)
    expected = [part * whole[i, :, : part.shape[1], : part.shape[2]] for i, part in enumerate(parts)]
    assert_same_training(nested.as_nested_tensor(parts) * dense, expected, [dense, *parts])


def test_indexing_and_joining_on_the_batch(real_device):
    parts = images(real_device)
    x = nested.as_nested_tensor(parts)
    actual = x[-1], x[0, 1], x[1:3], x[[3, 0]], x[torch.tensor([True, False, False, True])], x[::2], x[:0], x[:]
    expected = parts[-1], parts[0][1], parts[1:3], [parts[3], parts[0]], [parts[0], parts[3]], parts[::2], [], parts
    assert_same_training(actual, expected, parts)
    assert x[1:3].shape == (2, 3, 4, 2)
    one_dim, dense = images(real_device, [(2, 7), (3, 7)]), leaf(2, 3, 1, 2, device=real_device)
    joined = torch.cat([x, nested.as_nested_tensor(one_dim), dense, x.mT])
    assert joined.shape == (12, 3, 5, 7)
    assert_same_training(joined, [*parts, *one_dim, *dense, *[part.mT for part in parts]], [*parts, *one_dim, dense])
    assert_same(torch.cat([nested.nested_tensor([part]) for part in parts[:2]]).unbind(), tuple(parts[:2]))


def by_hand(q, k, v, dropout=0.0):
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
    future = torch.ones(padded_size(q, -2), padded_size(k, -2), dtype=torch.bool, device=q.device).triu(1)
    return F.dropout(scores.masked_fill(future, -math.inf).softmax(-1), dropout) @ v


@pytest.mark.parametrize("heads", [(), (2,)])
def test_attention_by_hand(real_device, heads):
    parts = [
        [leaf(*heads, n, 4, device=real_device) for n in lengths]
        for lengths in ([3, 0, 5, 2], [4, 2, 1, 0], [4, 2, 1, 0])
    ]
    batches = [nested.as_nested_tensor(each) for each in parts]
    assert_same_training(by_hand(*batches), list(map(by_hand, *parts)), [x for each in parts for x in each])
    assert not torch.equal(by_hand(*batches, 0.5), by_hand(*batches))
    if not heads:
        assert torch.equal(torch.bmm(batches[0], batches[1].mT), batches[0] @ batches[1].mT)


def test_a_leaf_and_hooks():
    x, seen = nested.nested_tensor(images(), requires_grad=True), []
    y = x * 3
    y.register_hook(seen.append)
    (y.mT.flatten(2) ** 2).sum().backward()
    assert torch.allclose(x.grad, 18 * x) and torch.allclose(seen[0], 6 * x)


def test_saving():
    x, file = nested.nested_tensor(images()).mT, io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for other in (torch.load(file), pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert other.shape == x.shape and torch.equal(other, x)
    assert torch.load(Path(__file__).with_name("saved_v2.pt")).tolist() == [[[0, 3], [1, 4], [2, 5]], [[7]]]


@pytest.mark.parametrize(
    "change",
    [
        {"ragged_dim": (2, 2)},
        {"ragged_dim": (2, 9)},
        {"max_length": (1, 1)},
        {"max_length": (9,)},
        {"values": torch.zeros(3, 2)},
        {"sizes": None},
    ],
)
def test_a_damaged_file_raises(change):
    load, (state,) = nested.nested_tensor(images()).__reduce_ex__(2)
    with pytest.raises(RuntimeError, match="damaged"):
        load(state | change)


def test_printing():
    pytest.importorskip("expecttest").assert_expected_inline(
        repr(nested.nested_tensor([[[1, 2]], [[3], [4]]])),
        """\
RaggedTensor([
  [[1, 2]],
  [[3],
   [4]],
], lengths=[1 x 2, 2 x 1], shape=(2, 2, 2), ragged_dim=(1, 2), dtype=torch.int64)""",
    )


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: x.det(), "det"),
        (lambda x: x.flatten(0, 2), "flatten"),
        (lambda x: x.sum((0, 2)), "sum"),
        (lambda x: x.positions(), "positions"),
    ],
)
def test_the_rest_raises_by_name(call, name):
    with pytest.raises(NotImplementedError, match=f"^{name}"):
        call(nested.nested_tensor(images()))


def test_unequal_sizes_do_not_combine():
    with pytest.raises(RuntimeError, match=r"item 0 has . rows in one and ."):
        nested.nested_tensor(images()) + nested.nested_tensor(images()).mT


def normalised_and_padded(x):
    y = (x - CHANNELS.to(x.device)) * x
    padded = y.to_padded_tensor(1.5, (x.shape[0], 3, 12, 16))
    return y, padded, y.padding_mask(), nested.nested_tensor_from_padded(padded, x.lengths()).flatten(2).sum(2)


def attention_block(x):
    q = x.flatten(2).mT.unsqueeze(1)
    return q + by_hand(q, q, q)


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("function", "joined_inside", "backend"),
    [
        (normalised_and_padded, False, "inductor"),
        (normalised_and_padded, True, "aot_eager"),
        (attention_block, False, "inductor"),
    ],
)
def test_compiles_whole(real_device, function, joined_inside, backend):
    def run(x):
        return function(nested.as_nested_tensor(x, jagged_dim=(2, 3)) if joined_inside else x)

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(run, fullgraph=True, backend=counter)
    for sizes in ([(2, 4), (5, 6)], [(7, 2), (4, 9)], [(6, 5), (2, 8)]):
        parts = images(real_device, sizes)
        x = parts if joined_inside else nested.as_nested_tensor(parts)
        assert_same_training(compiled(x), run(x), parts)
    assert counter.frame_count <= 2
