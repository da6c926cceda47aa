"""Inputs in the forms, threads and processes in which users hold them."""

import datetime
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from support import assert_same, assert_same_training, leaf, make
from test_distributed import LOOPBACK

import torch_ragged as nested
from torch_ragged import _extension
from torch_ragged.data import from_arrow
from torch_ragged.distributed import all_to_all


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_from_arrow_keeps_the_shape_of_fixed_shape_tensors(order):
    numbers = np.arange(30.0).reshape(5, 2, 3).transpose(order)
    tensors, expected = pa.FixedShapeTensorArray.from_numpy_ndarray(numbers), torch.from_numpy(numbers)
    assert_same(from_arrow(tensors).unbind(), expected.unbind())
    lists, items = pa.ListArray.from_arrays([0, 2, 2, 5], tensors), expected.split([2, 0, 3])
    assert_same(from_arrow(lists).unbind(), items)
    assert_same(from_arrow(lists[1:]).unbind(), items[1:])
    assert_same(from_arrow(pa.chunked_array([lists, lists])).unbind(), items * 2)


def test_lists_of_scalar_tensors_keep_their_history():
    a, b, c = scalars = [leaf() for _ in range(3)]
    x = nested.as_nested_tensor([[a, 2 * b], [], [c, a, a]])
    assert_same_training(x, [torch.stack([a, 2 * b]), a.new_empty(0), torch.stack([c, a, a])], scalars)
    assert not nested.nested_tensor([[a, b], [c]]).requires_grad
    rows = nested.as_nested_tensor([[[a, b]], [[c, a], [b, b]]])
    assert_same_training(rows, [torch.stack([a, b])[None], torch.stack([c, a, b, b]).view(2, 2)], scalars)


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
def test_an_empty_list_among_channels_first_items(place, convert):
    items = [make((2, 3)), make((2, 5))]
    given = list(map(convert, items))
    given.insert(place, []), items.insert(place, torch.empty(2, 0))
    x = nested.nested_tensor(given)
    assert x.ragged_dim == 2
    assert_same(x.unbind(), items)


@pytest.mark.parametrize("build", [nested.nested_tensor, nested.as_nested_tensor])
@pytest.mark.parametrize(("lengths", "dims"), [([3, 3], 2), ([4], 2), ([3, 5], 2), ([3, 3], (1, 2)), ([3, 5], (1, 2))])
def test_a_rebuilt_batch_keeps_its_ragged_dims(build, lengths, dims):
    items = [make((2, n)) for n in lengths]
    again = build(nested.nested_tensor(items, jagged_dim=dims))
    assert again.ragged_dim == dims
    assert_same(again.unbind(), items)


@pytest.mark.parametrize("row", [[1, 2], np.ones(2), torch.ones(2, 3)], ids=["list", "array", "tensor"])
@pytest.mark.parametrize("place", [0, 2])
def test_a_none_row_is_named(row, place):
    with pytest.raises(TypeError, match=f"item {place} is None"):
        nested.nested_tensor([None if i == place else row for i in range(3)])


def test_threads_take_views_of_one_batch():
    items = [make((n, 4)) for n in (3, 1, 5)]
    x, start = nested.nested_tensor(items), threading.Barrier(4)
    views = [lambda x: x[..., 1:], lambda x: x.transpose(1, 2), lambda x: x[:, 1:], lambda x: x.unsqueeze(-1)]

    def take(view):
        start.wait(60)
        kept = [(view(x), x[i % 3], x.values()) for i in range(300)]
        return kept[-1][0]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(take, views))
    finally:
        sys.setswitchinterval(interval)
    for view, result in zip(views, results, strict=True):
        assert_same(result.unbind(), [view(item[None])[0] for item in items])


@pytest.fixture
def load_under(monkeypatch):
    """Loads the extension that is in use again, as if torch had another version."""

    def load(version):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
            return _extension._load()

    return load


@pytest.mark.parametrize("version", ["2.11.0a0", "2.11.0a0+git1234567", "2.11.0.dev20260101+cpu", "2.11.0rc1", "3.0.0"])
def test_a_pre_release_of_torch_counts_as_its_release(load_under, version):
    assert load_under(version).__file__ == _extension._C.__file__


@pytest.mark.parametrize("version", ["2.10.1", "2.9.0a0", "1.13.1+cu117"])
def test_an_older_torch_is_refused(load_under, version):
    with pytest.raises(ImportError, match=r"needs torch 2\.11 or later"):
        load_under(version)


def send_everything_to_rank_0(rank, store):
    os.environ.update(LOOPBACK)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), 2, rank)
    for row in [(), (1,), (3,)]:
        items = [leaf(n, *row) for n in [[3, 0, 2], [1, 4]][rank]]
        received, counts = all_to_all(nested.as_nested_tensor(items), [len(items), 0])
        assert counts == [[3, 2], [0, 0]][rank]
        received.values().sum().backward()
        assert_same([x.grad for x in items], [torch.ones_like(x) for x in items])
    dist.barrier()
    dist.destroy_process_group()


def test_all_to_all_runs_backward_on_a_rank_that_received_nothing(tmp_path):
    torch.multiprocessing.spawn(send_everything_to_rank_0, (tmp_path / "store",), 2)
