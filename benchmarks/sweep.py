"""The operators again, on inputs that they were not tuned to."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from . import copying, items
from .harness import Case, Contest
from .workloads import Workload, log_normal

usual = partial(log_normal, 1000, 20, 300)
INPUTS = {
    "one item": Workload(lambda: torch.tensor([5000]), (48,)),
    "a million of 0 to 3 rows": Workload(lambda: torch.randint(0, 4, (1_000_000,)), (2,)),
    "one huge among small": Workload(lambda: torch.tensor([4] * 150 + [100_000] + [4] * 150), (8,)),
    "rows of 1": Workload(usual, (1,)),
    "rows of 3": Workload(usual, (3,)),
    "rows of 4,096": Workload(partial(log_normal, 24, 20, 100), (4096,)),
    "bfloat16": Workload(usual, (48,), torch.bfloat16),
    "int64": Workload(usual, (48,), torch.int64),
    "bool": Workload(usual, (48,), torch.bool),
    "transposed": Workload(usual, (48,), view="transposed"),
    "sliced": Workload(usual, (48,), view="sliced"),
    "one thread": Workload(usual, (48,)),
}
BUILDERS = {
    "nested_tensor": copying.nested_tensor,
    "to_padded": copying.to_padded,
    "from_padded": copying.from_padded,
    "pack_padded": partial(copying.pack, False),
    "pad_packed": partial(copying.pad_packed, False, True),
    **{name: partial(items.along, name) for name in items.REDUCTIONS | items.SCANS},
    **{name: partial(items.selection, name) for name in items.SELECTIONS},
    **{name: partial(items.product, name) for name in ("bmm", "bmm_transposed")},
}
NEED_FLOATS = {"mean", "logsumexp", "var", "softmax", "log_softmax", "bmm", "bmm_transposed"}
NEED_ROWS = {"max", "amax", "topk", "select", "pack_padded", "pad_packed"}
PAD = {"to_padded", "from_padded", "pack_padded", "pad_packed"}
# Their cases start from a list of tensors, which for a million items takes minutes to set up.
FROM_LISTS = {"nested_tensor", *PAD}


def on_one_thread(build: Callable[..., Contest], *arguments: object) -> Contest:
    torch.set_num_threads(1)
    return build(*arguments)


def cases() -> Iterator[Case]:
    for label, given in INPUTS.items():
        floats = given.dtype.is_floating_point
        for name, builder in BUILDERS.items():
            workload = given
            if (name in NEED_FLOATS and not floats) or (name == "any" and floats):
                continue
            if "million" in label and name in FROM_LISTS:
                workload = replace(workload, lengths=lambda: torch.randint(0, 4, (30_000,)))
            if "huge" in label and name in PAD:
                workload = replace(workload, lengths=lambda: torch.tensor([4] * 150 + [3000] + [4] * 150))
            if name in NEED_ROWS:
                workload = replace(workload, lengths=lambda lengths=workload.lengths: lengths().clamp_min(1))
            build = partial(builder, workload)
            build = partial(on_one_thread, build) if label == "one thread" else build
            yield Case(f"sweep, {label}", name, build, floats and name != "pad_packed", rounds=5)
