"""Building, converting, printing and saving a RaggedTensor."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same, leaf, make, offsets_of, padded_reference, run_python
from torch.utils.data import DataLoader

import torch_ragged as nested

ROWS = [[1, 2, 3], [], [4, 5]]


@pytest.mark.parametrize("layout", [None, torch.jagged, torch.strided])
@pytest.mark.parametrize(
    "items",
    [
        ROWS,
        tuple(map(tuple, ROWS)),
        [torch.tensor(row, dtype=torch.int64) for row in ROWS],
        [np.array(row[::-1], dtype=np.int64)[::-1] for row in ROWS],
        [torch.tensor(row) for row in ROWS],  # the empty one is float32
        [np.array(row) for row in ROWS],
        [torch.tensor([1, 2, 3]), [], np.array([4, 5])],
        [[np.int64(n) for n in row] for row in ROWS],
    ],
)
def test_items_as_users_hold_them(real_device, layout, items):
    x = nested.nested_tensor(iter(items), layout=layout, device=real_device)
    assert (x.tolist(), x.dtype, x.shape, x.device.type, x.layout) == (
        ROWS,
        torch.int64,
        (3, 3),
        real_device,
        torch.jagged,
    )
    assert (x.numel(), len(x), x.lengths().tolist(), x.offsets().tolist()) == (5, 3, [3, 0, 2], [0, 3, 3, 5])


def test_lists_take_the_dtype_that_torch_gives_them():
    assert nested.nested_tensor([[1], [2.5]]).dtype == torch.float32
    assert nested.nested_tensor([[True], []]).dtype == torch.bool
    assert nested.nested_tensor([[0.1]], dtype=torch.float64).tolist() == [[0.1]]
    assert nested.nested_tensor([[2**62 + 1]]).tolist() == [[2**62 + 1]]
    assert nested.nested_tensor([[[1, 2]], [], [[3, 4], [5, 6]]]).shape == (3, 2, 2)
    with pytest.raises(ValueError, match="number 1 of item 0 overflows"):
        nested.nested_tensor([[1, 2**63]])
    with pytest.raises(RuntimeError, match="overflow"):
        nested.nested_tensor([[300]], dtype=torch.uint8)


def test_an_empty_batch():
    x = nested.nested_tensor([])
    assert (x.shape, x.tolist(), x.unbind(), (x + 1).to_padded_tensor(0).shape) == ((0, 0), [], (), (0, 0))


@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy])
def test_items_that_differ_in_a_later_dim(convert):
    items = [make((3, n)) for n in (2, 4)]
    x = nested.nested_tensor(map(convert, items))
    assert (x.shape, x.ragged_dim) == ((2, 3, 4), 2)
    assert_same(x.unbind(), items)
    assert nested.nested_tensor(map(convert, items[:1] * 2), jagged_dim=2).lengths().tolist() == [2, 2]


def test_nested_tensor_copies_and_as_nested_tensor_tracks(device):
    items = [leaf(2, device=device), leaf(1, device=device)]
    assert not nested.nested_tensor(items).requires_grad
    assert nested.nested_tensor(items, requires_grad=True).is_leaf
    assert nested.as_nested_tensor(items).grad_fn is not None


def test_rows_with_gaps_are_compacted(device):
    values = make((9, 2), device=device)
    x = nested.nested_tensor_from_jagged(values, offsets_of([5, 4], device), torch.tensor([3, 2], device=device))
    assert_same(x.values(), values[[0, 1, 2, 5, 6]])
    dense = values.view(3, 3, 2)
    x = nested.narrow(dense, 1, torch.tensor([0, 1, 3]), torch.tensor([2, 2, 0]), layout=torch.jagged)
    assert_same(x.unbind(), [dense[0, :2], dense[1, 1:], dense[2, 3:]])
    assert_same(nested.masked_select(values, values > 50).unbind(), [row[row > 50] for row in values])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"offsets": [0, 5, 2, 6]}, "must not decrease"),
        ({"offsets": [0, 3, 8]}, "must end at"),
        ({"offsets": [0.0, 6.0]}, "int64 or int32"),
        ({"lengths": [7, -1]}, r"lengths\[1\] = -1"),
        ({"lengths": [2, 2]}, "must end at"),
        ({"offsets": [0, 3, 6], "lengths": [1, 4]}, "item 1 starts at row 3 and has length 4"),
        ({"offsets": [0, 2, 6], "max_seqlen": 3}, "it is 3, but item 1 has 4 rows"),
        ({"offsets": [0, 6], "jagged_dim": 0}, "jagged_dim must be"),
        ({}, "offsets or lengths"),
    ],
)
def test_bad_parts_are_refused(arguments, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        nested.nested_tensor_from_jagged(torch.ones(6), **arguments)


def test_padded_form_mask_and_positions(device):
    items = [make((n, 2), device=device) for n in (3, 0, 2)]
    x = nested.nested_tensor(items)
    for pad in (nested.to_padded_tensor, torch.nested.to_padded_tensor, nested.RaggedTensor.to_padded_tensor):
        assert_same(pad(x, -1.0), padded_reference(items, items[0], -1))
    assert_same(
        x.to_padded_tensor(0, (3, 2, 2), side="left", truncate=True), padded_reference(items, items[0], 0, 2, "left")
    )
    assert x.to_padded_tensor(0, (4, 5, 3)).shape == (4, 5, 3)
    assert_same(x.padding_mask(), x.to_padded_tensor(0)[..., 0] == 0)
    assert x.positions().tolist() == [[0, 1, 2], [], [0, 1]]
    assert x.with_values(torch.arange(5, device=device)).tolist() == [[0, 1, 2], [], [3, 4]]
    with pytest.raises(ValueError, match="size 5 on dim 0"):
        x.with_values(torch.arange(4))


def test_torchs_nested_tensors_convert_without_a_copy():
    theirs = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged).transpose(1, 2)
    ours = nested.as_nested_tensor(theirs)
    back = ours.to_torch_nested()
    assert ours.values().data_ptr() == theirs.values().data_ptr() == back.values().data_ptr()
    assert_same(back.unbind(), theirs.unbind())
    assert nested.is_nested(ours) and nested.is_nested(theirs) and not nested.is_nested(ours.values())
    assert nested.cat([ours, theirs, ours]).shape == (6, 3, 2)
    assert nested.constant_pad_nd(theirs, (1, 0)).shape == (2, 3, 3)
    assert nested.to_padded_tensor(torch.nested.nested_tensor(list(theirs.unbind())), 0).shape == (2, 3, 2)


def test_the_printed_form():
    expecttest = pytest.importorskip("expecttest")
    expecttest.assert_expected_inline(
        repr(nested.nested_tensor(ROWS)),
        """\
RaggedTensor([
  [1, 2, 3],
  [],
  [4, 5],
], lengths=[3, 0, 2], shape=(3, 3), ragged_dim=1, dtype=torch.int64)""",
    )
    large = nested.as_nested_tensor(torch.randn(1000, 200, 64, dtype=torch.bfloat16))
    assert len(f"{large}") < 2000


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    return file.getvalue()


@pytest.mark.parametrize(
    "again", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: torch.load(io.BytesIO(saved(x)))]
)
def test_round_trips(device, again):
    x = nested.nested_tensor([make((2, n), device=device) for n in (3, 0, 1)], requires_grad=True)
    y = again(x)
    assert torch.equal(x, y) and y.requires_grad and y.is_leaf and y.data_ptr() != x.data_ptr()


def test_loads_in_a_new_process(tmp_path):
    torch.save({"batch": nested.nested_tensor(ROWS)}, tmp_path / "x.pt")
    done = run_python(f"import torch, torch_ragged; print(torch.load({str(tmp_path / 'x.pt')!r})['batch'].tolist())")
    assert done.stdout.strip() == str(ROWS), done.stderr


def test_format_version_1_stays_readable():
    x = torch.load(Path(__file__).with_name("saved_v1.pt"))
    assert (x.tolist(), x.shape, x.ragged_dim) == ([[[0.0], [3.0]], [[], []], [[1.0, 2.0], [4.0, 5.0]]], (3, 2, 4), 2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 4}, "format version 4"),
        ({"offsets": torch.tensor([0, 9])}, "must end at"),
        ({"max_length": 1}, "too small"),
        ({"values": None}, "damaged"),
    ],
)
def test_a_damaged_file_is_refused(damage, message):
    load, (state,) = nested.nested_tensor(ROWS).__reduce_ex__(2)

    class Damaged:
        def __reduce__(self):
            return load, (state | damage,)

    with pytest.raises(RuntimeError, match=message):
        torch.load(io.BytesIO(saved(Damaged())))


def test_batches_come_from_data_loader_workers():
    loader = DataLoader(
        ROWS, batch_size=2, num_workers=1, collate_fn=nested.as_nested_tensor, pin_memory=torch.cuda.is_available()
    )
    assert [batch.tolist() for batch in loader] == [ROWS[:2], ROWS[2:]]


def test_importing_does_not_import_the_compiler():
    done = run_python(
        "import sys, torch_ragged as r; (r.nested_tensor([[1.0]]) * 2).sum(1)\n"
        "print({'torch._dynamo', 'sympy'} & set(sys.modules))"
    )
    assert done.stdout.strip() == "set()", done.stderr


def test_a_move_to_another_kind_of_device_raises():
    """torch's lazy device stands for MPS and XPU, since each build of torch has it."""
    code = (
        "import torch._lazy.ts_backend as lazy, torch_ragged; lazy.init(); torch_ragged.nested_tensor([[1]]).to('lazy')"
    )
    assert "cannot move to lazy" in run_python(code).stderr
