"""The samples on which torch tests its own operators."""

import pytest
import torch
from support import assert_same

from torch_ragged import cat, constant_pad_nd, sparse_mul

pytest.importorskip("expecttest", reason="torch's test helpers import it")

from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.definitions.sparse import error_inputs_sparse_mul, sample_inputs_sparse_mul

OP_INFO = {info.name: info for info in op_db if not info.variant_test_name}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.complex128, torch.bfloat16], ids=str)
@pytest.mark.parametrize("ours", [cat, constant_pad_nd])
def test_dense_samples(device, ours, dtype):
    info = OP_INFO[ours.__name__]
    samples = list(info.reference_inputs(device, dtype))
    assert samples
    for sample in samples:
        for form in (sample, sample.noncontiguous()):
            assert_same(ours(form.input, *form.args, **form.kwargs), info.op(form.input, *form.args, **form.kwargs))


def test_cat_error_samples(device):
    errors = [e for e in OP_INFO["cat"].error_inputs(device) if "out" not in e.sample_input.kwargs]
    errors = [e for e in errors if all(map(torch.is_tensor, e.sample_input.input))]
    assert errors
    for error in errors:
        with pytest.raises((ValueError, RuntimeError), match=error.error_regex):
            cat(error.sample_input.input, **error.sample_input.kwargs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.bool, torch.complex64], ids=str)
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_samples_and_those_that_torch_fails(device, layout, dtype):
    info, layout = OP_INFO["mul"], getattr(torch, f"sparse_{layout}")
    samples = list(sample_inputs_sparse_mul(info, device, dtype, False, layout))
    samples += [error.sample_input for error in error_inputs_sparse_mul(info, device, layout)]
    assert samples
    for sample in samples:
        a, b = sample.input, sample.args[0]
        result = sparse_mul(a, b)
        assert (result.layout, result.dense_dim()) == (layout, a.dense_dim())
        torch.testing.assert_close(result.to_dense(), a.to_dense() * b.to_dense())
