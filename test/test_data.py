import collections
import dataclasses
import functools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same
from torch.utils.data import DataLoader

import torch_ragged as nested
from torch_ragged.data import TokenBatchSampler, collate, from_arrow, to_arrow

Pair = collections.namedtuple("Pair", "ids weight")


@dataclasses.dataclass(frozen=True)
class Target:
    boxes: torch.Tensor
    name: str


def sample(n):
    return {
        "ids": list(range(n)),
        "audio": np.ones((n, 2), np.float32),
        "pair": Pair(torch.arange(n), 0.5),
        "rest": (n, Target(torch.zeros(n, 4), f"item {n}"), torch.tensor(n), ["word"] * (n + 1), None),
    }


@pytest.mark.parametrize("lengths", [[2, 0, 3], [2, 2], [1], [0, 0]])
def test_types_decide_what_is_ragged(lengths):
    batch = collate([sample(n) for n in lengths])
    number, target, scalar, words, nothing = batch["rest"]
    for x in (batch["ids"], batch["audio"], batch["pair"].ids, target.boxes):
        assert x.ragged_dim == 1 and x.lengths().tolist() == lengths
    assert batch["ids"].tolist() == [list(range(n)) for n in lengths] and batch["ids"].dtype == torch.int64
    assert number.tolist() == scalar.tolist() == lengths and not nested.is_nested(number)
    assert batch["pair"].weight.tolist() == [0.5] * len(lengths) and nothing == [None] * len(lengths)
    assert target.name == [f"item {n}" for n in lengths] and words == [["word"] * (n + 1) for n in lengths]


def test_named_dims():
    samples = [(torch.ones(3, 2, 2), {"features": [1.0, 2.0], "frames": [torch.ones(2)] * n}) for n in (1, 3)]
    image, rest = collate(samples, {"0": (2, 3), "1.features": None})
    assert image.ragged_dim == (2, 3) and rest["frames"].shape == (2, 3, 2)
    assert_same(rest["features"], torch.tensor([[1.0, 2.0]] * 2))


@pytest.mark.parametrize(
    ("samples", "dims", "message"),
    [
        ([], None, "is empty"),
        ([{"a": 1}, {"b": 1}], None, "differ in their fields"),
        ([{"a": 1}], {"b": 1}, r"names \['b'\]"),
        ([{"a": torch.ones(2, 3)}, {"a": torch.ones(2, 4)}], None, "the field 'a'.*jagged_dims"),
        ([{"a": 1}, {"a": None}], None, "the field 'a'"),
        ([{"a": None}, {"a": [1]}], None, "the field 'a'"),
    ],
)
def test_collate_names_the_fault(samples, dims, message):
    with pytest.raises(ValueError, match=message):
        collate(samples, dims)


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_workers(start):
    samples = [{"ids": torch.arange(n), "image": torch.ones(n, n + 1)} for n in range(6)]
    join = functools.partial(collate, jagged_dims={"image": (1, 2)})
    batches = list(
        DataLoader(samples, 3, collate_fn=join, num_workers=1, multiprocessing_context=start, pin_memory=True)
    )
    for name in samples[0]:
        assert [item for batch in batches for item in batch[name].tolist()] == [x[name].tolist() for x in samples]
        assert batches[0][name].is_pinned() if torch.cuda.is_available() else batches[0][name].is_shared()


@given(st.lists(st.integers(0, 20), max_size=80), st.integers(20, 60), st.integers(1, 4), st.booleans())
def test_the_sampler_yields_each_sample_once(lengths, budget, ranks, shuffle):
    try:
        plans = [
            list(TokenBatchSampler(lengths, budget, shuffle=shuffle, rank=r, num_replicas=ranks)) for r in range(ranks)
        ]
    except ValueError:
        alone = len(TokenBatchSampler(lengths, budget, shuffle=shuffle))
        assert -(-alone // ranks) * ranks > len(lengths)
        return
    batches = [batch for step in zip(*plans, strict=True) for batch in step]
    order = [i for batch in batches for i in batch]
    assert (sorted(order) if shuffle else order) == list(range(len(lengths)))
    assert all(batch and sum(lengths[i] for i in batch) <= budget for batch in batches)


def test_the_sampler_balances_shuffles_and_resumes():
    lengths = torch.randint(1, 100, (3000,))
    samplers = [TokenBatchSampler(lengths, 1000, seed=3, rank=rank, num_replicas=4) for rank in range(4)]
    loads = torch.tensor([[lengths[batch].sum() for batch in sampler] for sampler in samplers]).float()
    assert (loads.amin(0) / loads.amax(0)).min() > 0.8 and loads.mean() > 900
    sampler, first = samplers[0], list(samplers[0])
    assert first == list(sampler) != list(TokenBatchSampler(lengths, 1000, seed=4, rank=0, num_replicas=4))
    sampler.set_epoch(1)
    second = list(sampler)
    sampler.set_epoch(1, start=5)
    assert second != first and list(sampler) == second[5:] and len(sampler) == len(second) - 5


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [([3, 11], {}, r"lengths\[1\] = 11"), ([-1], {}, "= -1"), ([1.5], {}, "integers"), ([1], {"rank": 1}, "rank must")],
)
def test_the_sampler_names_the_fault(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        TokenBatchSampler(lengths, 10, **options)


LISTS, ROWS = [[1, 2], [], [3], [4, 5, 6]], [[[1, 2]], [], [[3, 4], [5, 6]], [[7, 8]]]


@pytest.mark.parametrize(
    "array",
    [
        pa.array(LISTS, pa.list_(pa.int32())),
        pa.array(LISTS, pa.large_list(pa.float32())),
        pa.array(LISTS, pa.list_view(pa.uint8())),
        pa.array([[1, 2]] * 4, pa.list_(pa.int16(), 2)),
        pa.array(ROWS, pa.list_(pa.list_(pa.int64(), 2))),
        pa.array(ROWS),
        pa.array([[True], [], [False, True], [True]]),
        pa.array([[]] * 4),
    ],
    ids=lambda array: str(array.type),
)
def test_arrow_round_trip(array):
    chunked = pa.chunked_array([array[1:2], array[:0], array[2:], array[:1]])
    for form in (array, array[2:], array[1:2], array[:0], chunked, chunked[1:], pa.chunked_array([], array.type)):
        batch = from_arrow(form)
        assert batch.tolist() == form.to_pylist()
        if 0 not in batch.shape[2:]:
            assert to_arrow(batch).to_pylist() == form.to_pylist()


def test_arrow_memory_is_shared_unless_it_is_read_only(tmp_path):
    array = pa.array(ROWS, pa.list_(pa.list_(pa.int64(), 2)))
    address = array.values.values.buffers()[1].address
    batch = from_arrow(pa.chunked_array([array[2:]]))
    assert batch.data_ptr() == address + 16 == to_arrow(batch).values.values.buffers()[1].address
    assert from_arrow(array, copy=True).data_ptr() != address
    with pa.ipc.new_file(tmp_path / "file", pa.schema([("rows", array.type)])) as writer:
        writer.write(pa.table({"rows": array}))
    mapped = pa.ipc.open_file(pa.memory_map(str(tmp_path / "file"))).read_all()["rows"]
    assert from_arrow(mapped).zero_().sum() == 0 and mapped.to_pylist() == ROWS
    assert from_arrow(mapped, copy=False).data_ptr() == mapped.chunk(0).values.values.buffers()[1].address
    pq.write_table(pa.table({"rows": array}), tmp_path / "rows.parquet", row_group_size=2)
    assert from_arrow(pq.read_table(tmp_path / "rows.parquet")["rows"]).tolist() == ROWS


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (pa.array([[1], None, [2]]), "row 1 holds a null"),
        (pa.array([[9], [1], [], [2, None]])[1:], "row 2 holds a null"),
        (pa.chunked_array([[[[1, 2]]], [[[1, 2]], [[3, 4], [None, 1]]]]), "row 2 holds a null"),
        (pa.array([[[1, 2]], [[1, 2], None]]), "row 1 holds a null"),
        (pa.array([["a"]]), "hold string"),
        (pa.array([1]), "array of lists"),
    ],
)
def test_arrow_names_the_fault(array, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_arrow(array)
