"""Counts the operators in torch's op_db that take a RaggedTensor directly, and give each item its own result."""

import itertools
import warnings

import pytest
import torch
from test_op_db import OPERATORS, UNSPECIFIED, is_tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import torch_ragged as nested

SAMPLES_EACH = 12


def as_rows(x):
    """The sample is one row."""
    return [x.expand(n, *x.shape).clone() for n in (3, 2)], 1


def cut_on(dim, has_batch):
    """The sample is one item, or a batch whose first item we take."""

    def items(x):
        item = x[0] if has_batch else x
        return [item.clone(), item.narrow(dim, 0, item.shape[dim] - 1).clone()], dim % item.dim() + 1

    return items


WAYS = [as_rows, *itertools.starmap(cut_on, itertools.product((0, -1), (False, True)))]


def is_served(op, sample, way, count):
    """The first `count` tensors of the sample become ragged."""
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, x in enumerate(leaves) if is_tensor(x)][:count]

    def call(tensors):
        given = [x.clone() if is_tensor(x) else x for x in leaves]
        for place, x in zip(places, tensors, strict=True):
            given[place] = x
        value, args, kwargs = tree_unflatten(given, tree)
        return tree_leaves(op(value, *args, **kwargs))

    try:
        columns = [way(leaves[place].detach()) for place in places]
        alone = [call([items[i][None].clone() for items, _ in columns]) for i in range(2)]
        if all(is_tensor(y) and y.dim() == 0 for y in alone[0]):  # over the whole batch, so take equal items
            expected = call([torch.stack([items[0]] * 2) for items, _ in columns])
            actual = call([nested.nested_tensor([items[0]] * 2, jagged_dim=dim) for items, dim in columns])
        else:
            expected = [y.squeeze(0) for ys in zip(*alone, strict=True) for y in ys]
            actual = call([nested.nested_tensor(items, jagged_dim=dim) for items, dim in columns])
            actual = [item for y in actual for item in y.unbind()]
        if any(word in op.name for word in UNSPECIFIED):
            return [y.shape for y in actual] == [y.shape for y in expected]
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
    except Exception:
        return False
    return bool(places) and any(y.numel() for y in expected)


def takes_a_batch(op):
    if op.name.startswith(("_", "torch.ops", "linalg.ldl_solve")) and not op.name.endswith(
        "__"
    ):  # torch's own crash on shapes that they do not expect
        return False
    dtype = next(
        d for d in (torch.float64, torch.float32, torch.int64, torch.cdouble) if d in op.supported_dtypes("cpu")
    )
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype), 200))
    samples = samples[:: max(len(samples) // SAMPLES_EACH, 1)]
    return any(is_served(op, *case) for case in itertools.product(samples, WAYS, (1, 2, None)))


@pytest.mark.large
def test_most_operators_take_a_batch_directly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        missing = [op.full_name for op in OPERATORS if not takes_a_batch(op)]
    print(f"{len(OPERATORS) - len(missing)} of {len(OPERATORS)} operators are served. Not these: {' '.join(missing)}")
    assert len(OPERATORS) - len(missing) >= 480
