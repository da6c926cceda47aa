import contextlib
import zlib

import hypothesis
import pytest
import torch
from support import emulated

# Importing torch's test helpers loads their hypothesis profile, so that must come before ours.
with contextlib.suppress(ImportError):
    import torch.testing._internal.common_utils

hypothesis.settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile("long", hypothesis.settings.get_profile("quick"), max_examples=3000)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--malformed", type=int, default=4000, help="how many malformed calls to try")


@pytest.fixture(params=["cpu", "emulated", *(["cuda"] if torch.cuda.is_available() else [])])
def target(request):
    """Whose kernels run. "emulated" is the CUDA code, run thread by thread on CPU tensors."""
    # Half of the tests run the last thread first.
    backwards = zlib.crc32(request.node.nodeid.encode()) % 2 == 1
    with emulated(backwards=backwards) if request.param == "emulated" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def device(target):
    return "cuda" if target == "cuda" else "cpu"


@pytest.fixture
def rejects_contents(target):
    """Like pytest.raises, for faults in an index tensor. A GPU finds those by an assert, which ends the process."""
    if target == "cuda":
        pytest.skip("test_cuda.py tries device-side asserts in processes of their own")
    return lambda match: pytest.raises(
        (RuntimeError, IndexError), match=match if target == "cpu" else f"{match}|device-side assert"
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def real_device(request):
    """For what happens above the kernels, where emulation would add nothing."""
    return request.param


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # The caches know nothing of our C++, and would replay a stale backward graph.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield
