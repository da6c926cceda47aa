"""Drives torch's own samples of each operator through per_item, against the loop over the items."""

import collections
import itertools
import warnings

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import torch_ragged as nested

pytest.importorskip("expecttest", reason="torch's test helpers import it")

from torch.testing._internal.common_methods_invocations import op_db

SAMPLES_EACH = 8
OPERATORS = [
    op for op in op_db if op.supported_dtypes("cpu") & {torch.float64, torch.float32, torch.int64, torch.cdouble}
]
# Their values are random or unspecified, so only their shapes are compared.
UNSPECIFIED = ("empty", "rand", "dropout", "normal", "uniform", "bernoulli", "multinomial", "cauchy", "exponential")
UNSPECIFIED += ("geometric", "rrelu", "fractional_max", "lowrank", "resize_")
# These cuts leave labels or offsets out of range. torch does not check them, and its own result changes between runs.
OUT_OF_RANGE = {("nn.functional.ctc_loss", -1), *(("_segment_reduce.offsets", dim) for dim in (0, 1, -1))}


def is_tensor(x):
    return isinstance(x, torch.Tensor) and x.layout == torch.strided


def variants(sample, dim):
    """Three items: the sample, the same with each size equal to that of `dim` cut by one, and one with other values."""
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
    first = next(filter(is_tensor, leaves), None)
    size = None if first is None or dim is None or first.dim() == 0 else first.shape[dim % first.dim()]

    def cut(x):
        return x[tuple(slice(n - 1) if n == size and n > 1 else slice(None) for n in x.shape)]

    places = [i for i, x in enumerate(leaves) if is_tensor(x)]
    items = [
        [change(leaves[i]).detach().clone().contiguous() for i in places] for change in (lambda x: x, cut, lambda x: x)
    ]
    if first is not None and first.is_floating_point():
        items[2][0] = items[2][0] * 0.75

    def call(op, *tensors):
        given = list(leaves)
        for place, x in zip(places, tensors, strict=True):
            given[place] = x[0].clone()
        value, args, kwargs = tree_unflatten(given, tree)
        return [y[None] if torch.is_tensor(y) else y for y in tree_leaves(op(value, *args, **kwargs))]

    return call, items


def gradients(outputs, inputs):
    outputs = [y for y in outputs if torch.is_tensor(y) and y.requires_grad]
    terms = [(y.flatten() * torch.arange(y.numel()).cos()).sum().real for y in outputs]
    return torch.autograd.grad(terms, inputs, materialize_grads=True) if terms and inputs else ()


def as_batch(column):
    if len({x.shape for x in column}) == 1:
        return torch.stack(column)
    return nested.as_nested_tensor(list(column))


def outcome(op, sample, dim):
    if op.name == "nn.functional.batch_norm" and sample.kwargs.get("training"):
        return None  # its statistics are those of the whole batch
    if (op.full_name, dim) in OUT_OF_RANGE:
        return None
    call, items = variants(sample, dim)
    trained = [x.requires_grad_() for item in items for x in item[:1] if op.supports_autograd and x.is_floating_point()]
    try:
        each = [call(op, *[x[None] for x in item]) for item in items]
        if not items[0] or len({tuple(getattr(y, "ndim", None) for y in ys) for ys in each}) > 1:
            return None
        if any(torch.is_tensor(y) and not is_tensor(y) for y in each[0]):
            return None
        expected = [y[0] if torch.is_tensor(y) else y for column in zip(*each, strict=True) for y in column]
        expected += gradients(expected, trained)
    except Exception:
        return None  # torch refuses these items
    try:
        results = nested.per_item(lambda *xs: call(op, *xs))(*map(as_batch, zip(*items, strict=True)))
        actual = []
        for result, first in zip(results, each[0], strict=True):
            if torch.is_tensor(first):
                actual += result.unbind()
            else:
                actual += (
                    result.tolist() if torch.is_tensor(result) else result if type(result) is list else [result] * 3
                )
        actual += gradients(actual, trained)
    except Exception as error:
        return f"raises {error!r:.300}"
    try:
        if any(word in op.name for word in UNSPECIFIED) or sample.kwargs.get("dropout_p"):
            assert [getattr(y, "shape", None) for y in actual] == [getattr(y, "shape", None) for y in expected]
        else:
            torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
    except AssertionError as error:
        return f"WRONG {error!s:.300}"
    return "right"


def outcomes(op):
    dtype = next(
        d for d in (torch.float64, torch.float32, torch.int64, torch.cdouble) if d in op.supported_dtypes("cpu")
    )
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype), 200))
    for sample in samples[:: max(len(samples) // SAMPLES_EACH, 1)]:
        for dim in (None, 0, 1, -1):
            if (result := outcome(op, sample, dim)) is not None:
                yield result, f"{sample.summary():.200}, cut on {dim}"


@pytest.mark.large
def test_nearly_all_operators_are_right_and_none_is_wrong():
    faults, tried = collections.defaultdict(list), 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in OPERATORS:
            found = list(outcomes(op))
            tried += bool(found)
            for result, sample in found:
                if result != "right":
                    faults[op.full_name].append(f"{result} for {sample}")
    report = "\n".join(f"{name}: {min(each)}" for name, each in faults.items())
    print(f"{tried - len(faults)} of {tried} operators are right\n{report}")
    assert "WRONG" not in report
    assert tried > 600 and len(faults) <= tried // 100
