"""The batches that operators are timed on."""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .harness import Call


def log_normal(count: int, median: int, longest: int) -> Tensor:
    return (torch.randn(count) * 0.8 + math.log(median)).exp().round().clamp(1, longest).long()


@dataclass
class Workload:
    lengths: Callable[[], Tensor]
    row: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    view: str = ""  # "transposed" or "sliced"


WORKLOADS = {
    "tokens": Workload(lambda: log_normal(64, 60, 512), (), torch.int64),
    "histories": Workload(lambda: log_normal(4096, 12, 200), (64,)),
    "text": Workload(lambda: log_normal(64, 100, 512), (768,)),
    "proteins": Workload(lambda: torch.randint(512, 1024, (100,)), (1280,)),
}
# Shapes that are hard to vectorise or to share among threads.
SHAPES = {
    "a million items of 1 to 3 numbers": Workload(lambda: torch.randint(1, 4, (1_000_000,)), ()),
    "a million items of 1 to 3 rows of 3": Workload(lambda: torch.randint(1, 4, (1_000_000,)), (3,)),
    "one of ten million numbers among 999": Workload(lambda: torch.tensor([5] * 500 + [10**7] + [5] * 499), ()),
    "one of 200,000 rows of 64 among 999": Workload(lambda: torch.tensor([5] * 500 + [200_000] + [5] * 499), (64,)),
}


class Batch:
    def __init__(self, workload: Workload, device: str, trains: bool, in_order: bool = False) -> None:
        lengths = workload.lengths()
        self.lengths = lengths.sort(descending=True).values if in_order else lengths
        self.longest, self.total = int(lengths.max()), int(lengths.sum())
        self.offsets = torch.nn.functional.pad(self.lengths.cumsum(0), (1, 0)).to(device)
        values = torch.randn(self.total, *workload.row, device=device)
        scaled = values > 2 if workload.dtype == torch.bool else values * 1000
        self.view = workload.view
        self.values = self.laid_out(values if workload.dtype.is_floating_point else scaled, workload.dtype)
        self.values.requires_grad_(trains)

    def laid_out(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        values = values.to(dtype)
        if self.view == "sliced":
            return torch.cat([values, values], -1).chunk(2, -1)[1]
        return values.mT.contiguous().mT if self.view else values

    def items(self) -> list[Tensor]:
        parts = self.values.detach().split(self.lengths.tolist())
        return [self.laid_out(part.clone()).requires_grad_(self.values.requires_grad) for part in parts]

    def padded(self, batch_first: bool) -> Tensor:
        padded = torch.nn.utils.rnn.pad_sequence(self.items(), batch_first)
        return self.laid_out(padded.detach()).requires_grad_(self.values.requires_grad)

    def jagged(self) -> Tensor:
        return torch.nested.nested_tensor_from_jagged(self.values, self.offsets, min_seqlen=1, max_seqlen=self.longest)


def with_fbgemm(call: Call) -> dict[str, Call]:
    """FBGEMM as a peer, where it is installed."""
    if importlib.util.find_spec("fbgemm_gpu") is None:
        return {}
    importlib.import_module("fbgemm_gpu")
    return {"fbgemm": call}
