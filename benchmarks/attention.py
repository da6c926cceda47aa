"""Cases for attention, fused and written by hand."""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ragged
from torch_ragged import ops

from .harness import Case, Contest
from .workloads import Batch, Workload, log_normal

SHORT = {
    "1,024 of median 12, 4 heads of 16": Workload(lambda: log_normal(1024, 12, 200), (4, 16)),
    "256 of median 20, 8 heads of 32": Workload(lambda: log_normal(256, 20, 200), (8, 32)),
    "512 of median 10, 2 heads of 64": Workload(lambda: log_normal(512, 10, 200), (2, 64)),
}
LONG = {
    "64 of median 100, 12 heads of 64": Workload(lambda: log_normal(64, 100, 512), (12, 64)),
    "8 of 512 to 1,023, 10 heads of 64": Workload(lambda: torch.randint(512, 1024, (8,)), (10, 64)),
    "one of 3,000, 2 heads of 128": Workload(lambda: torch.tensor([3000]), (2, 128)),
}
sdpa = F.scaled_dot_product_attention


def inputs(workload: Workload, device: str, trains: bool) -> tuple[Batch, list[Tensor]]:
    batch = Batch(workload, device, trains)
    return batch, [torch.randn_like(batch.values, requires_grad=trains) for _ in range(3)]


def fused(workload: Workload, causal: bool, device: str, trains: bool, biased: bool = False) -> Contest:
    batch, rows = inputs(workload, device, trains)
    offsets, lengths = batch.offsets, batch.lengths.tolist()
    real = (torch.arange(batch.longest) < batch.lengths[:, None]).to(device)
    bias = torch.randn(workload.row[0], batch.longest, batch.longest).to(rows[0]) if biased else None
    padded_mask = None if causal else real[:, None, None]
    if bias is not None:
        padded_mask = torch.where(real[:, None, None], bias, -math.inf)
    arguments = (*rows, offsets, offsets, bias, 0.0, causal, None, None, batch.longest, batch.longest)

    def loop() -> Tensor:
        items = zip(*[x.transpose(0, 1)[None].split(lengths, 2) for x in rows], strict=True)
        return torch.cat([sdpa(*each, is_causal=causal).transpose(1, 2) for each in items], 1)[0]

    def padded() -> Tensor:
        dense = [ops.to_padded(x, offsets, 0, batch.longest).transpose(1, 2) for x in rows]
        out = sdpa(*dense, padded_mask, is_causal=causal)
        return ops.from_padded(out.transpose(1, 2), offsets, batch.total)

    def nested() -> Tensor:
        jagged = [torch.nested.nested_tensor_from_jagged(x, offsets, None, 1, 1, batch.longest) for x in rows]
        return sdpa(*[x.transpose(1, 2) for x in jagged], is_causal=causal).transpose(1, 2).values()

    peers = {"padded": padded}
    if not biased:
        peers |= {"torch.nested": nested} if device == "cuda" else {"loop": loop}
    pairs = sum(n * (n + 1) // 2 if causal else n * n for n in lengths)
    return Contest(
        {"python": lambda: ops.attention(*arguments), "torch.ops": lambda: torch.ops.ragged.attention(*arguments)},
        peers,
        trains=rows,
        products=2 * pairs * math.prod(workload.row),
        tolerance=0.05 if workload.dtype == torch.bfloat16 else 1e-3,
    )


def by_hand(workload: Workload, device: str, trains: bool) -> Contest:
    batch, rows = inputs(workload, device, trains)
    ours = [torch_ragged.nested_tensor_from_jagged(x, batch.offsets).transpose(1, 2) for x in rows]
    theirs = [torch.nested.as_nested_tensor(list(x.unbind())) for x in ours]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.softmax(q @ k.transpose(-2, -1) / 8, -1) @ v

    return Contest(
        {"python": lambda: attend(*ours)},
        {"nested strided": lambda: attend(*theirs)},
        trains=rows,
        plain=lambda result: torch.cat(result.unbind(), 1),
        products=2 * int(batch.lengths.square().sum()) * math.prod(workload.row),
        tolerance=1e-3,
    )


def cases() -> Iterator[Case]:
    for kind, workloads in {"short": SHORT, "long": LONG}.items():
        for label, workload in workloads.items():
            for causal in (False, True):
                yield Case(f"attention, {kind}", label + ", causal" * causal, partial(fused, workload, causal))
    for label, workload in (SHORT | LONG).items():
        halves, on_gpu = Workload(workload.lengths, workload.row, torch.bfloat16), {"devices": ("cuda",)}
        yield Case("attention, bfloat16", label, partial(fused, halves, False), **on_gpu)
        yield Case("attention with a bias, bfloat16", label, partial(fused, halves, False, biased=True), **on_gpu)
    for kind, workloads in {"short": SHORT, "long": LONG}.items():
        for label, workload in workloads.items():
            yield Case(f"attention by hand, {kind}", label, partial(by_hand, workload))
