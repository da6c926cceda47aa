"""On the samples that torch tests its jagged tensor with, we pass all that it passes."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_ragged as nested

pytest.importorskip("expecttest", reason="torch's test helpers import it")

from torch.testing._internal.opinfo.definitions.nested import njt_op_db

OPERATORS = {op.full_name: op for op in njt_op_db if op.supports_njt and torch.float32 in op.supported_dtypes("cpu")}


def plain(result):
    return tree_map_only(torch.Tensor, lambda x: list(x.unbind()) if nested.is_nested(x) else x, result)


def run(op, arguments, convert):
    """The result, and the gradients of the floating-point arguments if they can be had."""
    leaves = []

    def fresh(x):
        if not x.is_nested:
            leaves.append(x.detach().clone().requires_grad_(x.requires_grad))
            return leaves[-1]
        leaves.append(x.values().detach().clone().requires_grad_(x.requires_grad))
        return convert(leaves[-1], x.offsets(), x.lengths(), x._ragged_idx, None, x._maybe_max_seqlen)

    first, args, kwargs = tree_map_only(torch.Tensor, fresh, arguments)
    result = plain(op.op(first, *args, **kwargs))
    losses = [x.sum() for x in tree_leaves(result) if torch.is_tensor(x) and x.requires_grad and not x.is_complex()]
    trained = [x for x in leaves if x.requires_grad]
    return result, lambda: torch.autograd.grad(losses, trained, allow_unused=True, materialize_grads=True)


def outcome_if_torch_is_right(op, sample):
    arguments = sample.input, sample.args, sample.kwargs
    try:
        result, gradients = run(op, arguments, torch.nested.nested_tensor_from_jagged)
        assert_close(result, plain(op.ref(op, sample)), equal_nan=True)
    except Exception:
        return None
    return result, gradients


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPERATORS)
def test_sample(name):
    op = OPERATORS[name]
    compared = 0
    for sample in op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd):
        arguments = sample.input, sample.args, dict(sample.kwargs)  # the reference may change them
        if (outcome := outcome_if_torch_is_right(op, sample)) is None:
            continue
        result, gradients = run(op, arguments, nested.nested_tensor_from_jagged)
        if "holes" in sample.name and "reduction" in sample.name:  # torch and its reference count the rows in gaps
            outcome = run(op, arguments, lambda *parts: nested.nested_tensor_from_jagged(*parts).to_torch_nested())
        if name in ("argmax", "argmin") and "full reduction" in sample.name:  # torch counts in the order of its memory
            flat = torch.cat([item.flatten() for item in sample.input.unbind()])
            outcome = op.op(flat).view(outcome[0].shape), None
        assert_close(result, outcome[0], equal_nan=True, msg=lambda text, sample=sample: f"{sample.name}: {text}")
        compared += 1
        if name == "split_with_sizes":  # torch's own backward pass crashes on these
            continue
        try:
            expected = outcome[1]()
        except Exception:
            continue
        # torch's gradient counts the rows in gaps, so it is no reference there.
        if "holes" not in sample.name:
            assert_close(
                gradients(),
                expected,
                equal_nan=True,
                rtol=1e-4,
                atol=1e-4,
                msg=lambda text, sample=sample: f"{sample.name}: {text}",
            )
    if not compared:
        pytest.skip("torch passes none of its samples")
