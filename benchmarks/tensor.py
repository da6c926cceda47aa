"""Cases for RaggedTensor: what a call costs on a tiny batch, and what the type adds on a large one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ragged

from .harness import Case, Contest
from .workloads import WORKLOADS, Batch, Workload

CALLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda x, weight: torch.relu(x),
    "x + x": lambda x, weight: x + x,
    "x * vector": lambda x, weight: x * weight[0],
    "linear": lambda x, weight: F.linear(x, weight),
    "layer_norm": lambda x, weight: F.layer_norm(x, weight.shape[1:]),
    "unflatten": lambda x, weight: x.unflatten(-1, (2, -1)),
    "sum(1)": lambda x, weight: x.sum(1),
}
TINY = Workload(lambda: torch.tensor([3, 5, 2, 4]), (8,))


def values_of(result: Tensor) -> Tensor:
    return result.values() if torch_ragged.is_nested(result) else result


def call(name: str, workload: Workload, with_grad: bool, device: str, trains: bool) -> Contest:
    batch, function = Batch(workload, device, with_grad), CALLS[name]
    values, weight = batch.values, torch.randn(64, *workload.row, device=device)
    ours, theirs = torch_ragged.nested_tensor_from_jagged(values, batch.offsets), batch.jagged()
    underlying = (
        partial(torch_ragged.ops.sum, values, batch.offsets) if name == "sum(1)" else partial(function, values, weight)
    )
    peers = (
        {"torch.nested": lambda: function(theirs, weight)}
        if workload is TINY
        else {"the call on the values": underlying}
    )
    return Contest(
        {"python": lambda: function(ours, weight)},
        peers,
        plain=values_of,
        moved_bytes=values.nbytes,
        limit=underlying,
        tolerance=1e-4,
    )


def from_lists(workload: Workload, device: str, trains: bool) -> Contest:
    lists: Any = [item.tolist() for item in Batch(Workload(workload.lengths, (), torch.int64), "cpu", False).items()]
    return Contest(
        {"python": lambda: torch_ragged.nested_tensor(lists, device=None if device == "cpu" else device)},
        {
            "nested jagged": lambda: torch.nested.nested_tensor(lists, layout=torch.jagged, device=device),
            "nested strided": lambda: torch.nested.nested_tensor(lists, device=device),
        },
        plain=values_of,
    )


def cases() -> Iterator[Case]:
    options = {"trains": False, "compiles": False}
    for name in CALLS:
        yield Case("tensor, tiny batch", name, partial(call, name, TINY, False), **options)
        yield Case("tensor, tiny batch", f"{name}, with gradients", partial(call, name, TINY, True), **options)
    for name in ("relu", "linear", "layer_norm", "sum(1)"):
        yield Case("tensor, large batch", name, partial(call, name, WORKLOADS["text"], True), **options)
    for name, workload in WORKLOADS.items():
        yield Case("tensor, from lists", f"lengths of {name}", partial(from_lists, workload), **options)
