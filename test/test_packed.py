import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, WIDTHS, assert_same, assert_same_bytes, check_gradients, layouts, leaf, make, offsets_of
from torch.nn.utils import rnn as stock

from torch_ragged import ops, rnn

lengths_lists = st.lists(st.integers(1, 9), min_size=1, max_size=40)
rows = st.sampled_from([(), (1,), (3,), (2, 5)])


def test_has_every_name_of_torchs_module():
    assert sorted(rnn.__all__) == sorted(stock.__all__)


@given(
    lengths=lengths_lists,
    row=rows,
    dtype=st.sampled_from(WIDTHS),
    layout=layouts,
    flags=st.tuples(*[st.booleans()] * 2),
)
def test_pack_and_pad_match_torch(device, lengths, row, dtype, layout, flags):
    batch_first, in_order = flags
    lengths = sorted(lengths, reverse=True) if in_order else lengths
    padded = make((len(lengths), 10, *row) if batch_first else (10, len(lengths), *row), dtype, device, layout)
    ours = rnn.pack_padded_sequence(padded, lengths, batch_first, in_order)
    theirs = stock.pack_padded_sequence(padded, lengths, batch_first, in_order)
    if in_order:
        assert_same(tuple(ours), tuple(theirs))
    else:
        assert ours.sorted_indices.tolist() == sorted(range(len(lengths)), key=lambda i: -lengths[i])
    for options in [(False, 0, None), (True, 3, None), (False, 3, 12), (True, 0, 12)]:
        expected = stock.pad_packed_sequence(theirs, *options)
        assert_same(stock.pad_packed_sequence(ours, *options), expected)
        assert_same(rnn.pad_packed_sequence(theirs, *options), expected)


@given(lengths=lengths_lists, row=rows, layout=layouts, in_order=st.booleans())
def test_lists_pack_and_unpack(device, lengths, row, layout, in_order):
    lengths = sorted(lengths, reverse=True) if in_order else lengths
    items = [make((n, *row), device=device, layout=layout) for n in lengths]
    assert_same(stock.unpack_sequence(rnn.pack_sequence(items, in_order).cpu()), [item.cpu() for item in items])
    assert_same(rnn.unpack_sequence(stock.pack_sequence(items, in_order)), items)
    padded = stock.pad_sequence(items, batch_first=in_order)
    shape = padded.shape
    assert_same(rnn.unpad_sequence(padded, torch.tensor(lengths), batch_first=in_order), items)
    assert padded.shape == shape


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(device, dtype):
    padded = make((2, 2, 3), dtype, device)
    result, _ = rnn.pad_packed_sequence(rnn.pack_padded_sequence(padded, [1, 2], enforce_sorted=False))
    assert_same_bytes(result[0], padded[0])
    assert_same_bytes(result[1, 1], padded[1, 1])


def test_lengths_as_users_hold_them(device):
    padded = make((3, 2), device=device)
    expected = rnn.pack_padded_sequence(padded, [3, 1]).data
    strided = torch.tensor([3, 0, 1], device=device)[::2]
    for lengths in ((3, 1), np.array([3, 1]), strided, strided.int(), strided.byte(), list(strided)):
        assert_same(rnn.pack_padded_sequence(padded, lengths).data, expected)


def test_unpacked_items_can_change_in_place(device):
    items = [leaf(2, device=device), leaf(1, device=device)]
    first, second = rnn.unpack_sequence(rnn.pack_sequence(items))
    grads = torch.autograd.grad(first.mul_(3).sum() + second.sum(), items)
    assert [grad.tolist() for grad in grads] == [[3, 3], [1]]


def test_stock_lstm_trains_on_our_sequence(device):
    lstm, padded = torch.nn.LSTM(3, 4).to(device, torch.float64), leaf(5, 3, 3, device=device)
    results = []
    for module in (rnn, stock):
        output, (state, _) = lstm(module.pack_padded_sequence(padded, [2, 5, 3], enforce_sorted=False))
        output, _ = module.pad_packed_sequence(output)
        results.append((output, state, torch.autograd.grad(output.square().sum(), [padded, *lstm.parameters()])))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("lengths", [[3, 2, 2], [2, 3, 2]])
@pytest.mark.parametrize("batch_first", [False, True])
def test_gradients(device, lengths, batch_first):
    in_order = lengths[0] == 3
    padded = leaf(*((3, 4, 2) if batch_first else (4, 3, 2)), device=device)
    check_gradients(lambda x: rnn.pack_padded_sequence(x, lengths, batch_first, in_order).data, padded)
    _, sizes, _, ranks = rnn.pack_padded_sequence(padded, lengths, batch_first, in_order)
    data = leaf(7, 2, device=device)
    check_gradients(lambda x: ops.pad_packed(x, sizes, ranks, batch_first, 1.0, 4)[0], data)
    check_gradients(lambda x: ops.from_packed(x, sizes, ranks)[0], data)
    check_gradients(lambda x: ops.to_packed(x, offsets_of(lengths, device), in_order)[0], data)


@pytest.mark.parametrize(("shape", "lengths"), [((0, 4, 3), []), ((2, 0, 3), [0, 0]), ((2, 4, 0), [2, 1]), ((0,), [])])
def test_packing_an_empty_tensor_says_so(device, shape, lengths):
    with pytest.raises(RuntimeError, match="is empty"):
        rnn.pack_padded_sequence(torch.empty(shape, device=device), lengths, batch_first=True)


def test_packing_empty_items_says_so(device):
    for items in ([], [torch.empty(0, 2, device=device)], [torch.empty(2, 0, device=device)]):
        with pytest.raises(RuntimeError, match="is empty"):
            rnn.pack_sequence(items)
    with pytest.raises(RuntimeError, match="item 1 has length 0"):
        rnn.pack_sequence([torch.ones(2, device=device), torch.ones(0, device=device)])


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([3], "lengths has 1 entries, but the input has 2 items"),
        ([3, 2, 1], "lengths has 3 entries"),
        ([3.0, 2.0], "must hold integers, but is Float"),
        ([[3, 2]], "must be 1-D"),
        ([3, 0], "item 1 has length 0"),
        ([3, -1], "item 1 has length -1"),
        ([2**62, 1], "but the input has 4 steps"),
        ([2, 3], r"lengths\[0\] = 2 and lengths\[1\] = 3"),
    ],
)
def test_bad_lengths_raise(device, lengths, message):
    with pytest.raises(RuntimeError, match=message):
        rnn.pack_padded_sequence(make((4, 2), device=device), lengths)


@pytest.mark.parametrize("unpack", [ops.pad_packed, ops.from_packed])
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([40, 1, 39], "must not grow"),
        ([80, 0], "must be positive"),
        ([41, 40, -1], "must add up"),
        ([40, 39], "adds up to 79"),
        ([2**62] * 4, "must add up"),
        ([40.0, 40.0], "must hold integers"),
    ],
)
def test_bad_batch_sizes_raise(device, unpack, sizes, message):
    with pytest.raises(RuntimeError, match=message):
        unpack(make((80, 2), device=device), torch.tensor(sizes), None)


@pytest.mark.parametrize("indices", [[0, 0, 1], [0, 1, 3], [-1, 0, 1], [0, 2**40, 1]])
def test_indices_that_are_no_permutation_raise(device, rejects_contents, indices):
    data, sizes, indices = make((4,), device=device), torch.tensor([3, 1]), torch.tensor(indices, device=device)
    for call in (
        lambda: ops.pad_packed(data, sizes, indices),
        lambda: ops.from_packed(data, sizes, indices),
        lambda: rnn.invert_permutation(indices),
    ):
        with rejects_contents("must be a permutation"):
            call()


def test_other_bad_arguments_raise(device):
    data, sizes = make((4,), device=device), torch.tensor([3, 1])
    with pytest.raises(ValueError, match="total_length=1"):
        ops.pad_packed(data, sizes, None, total_length=1)
    with pytest.raises(RuntimeError, match="unsorted_indices has 2 entries"):
        ops.pad_packed(data, sizes, torch.tensor([1, 0], device=device))
    with pytest.raises(RuntimeError, match="batch_sizes is empty"):
        ops.pad_packed(data[:0], sizes[:0], None)


def test_invert_permutation(device):
    permutation = torch.randperm(1000, device=device)
    assert_same(rnn.invert_permutation(permutation), stock.invert_permutation(permutation))
    assert rnn.invert_permutation(None) is None
