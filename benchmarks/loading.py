"""Cases for the way from samples to a batch."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import torch_ragged
from torch_ragged.data import collate

from .harness import Case, Contest
from .workloads import WORKLOADS, Batch, Workload


def images(device: str, trains: bool) -> Contest:
    sizes = list(zip(torch.randint(400, 801, (64,)).tolist(), torch.randint(400, 1301, (64,)).tolist(), strict=True))
    items = [torch.randn(3, *size, device=device) for size in sizes]

    def loop() -> Tensor:
        padded = items[0].new_zeros(64, 3, *map(max, zip(*sizes, strict=True)))
        for target, item in zip(padded, items, strict=True):
            target[:, : item.shape[1], : item.shape[2]].copy_(item)
        return padded

    return Contest(
        {"python": lambda: torch_ragged.nested_tensor(items).to_padded_tensor(0)},
        {"loop": loop, "nested strided": lambda: torch.nested.nested_tensor(items).to_padded_tensor(0)},
    )


def collation(workload: Workload, device: str, trains: bool) -> Contest:
    samples = [{"x": item} for item in Batch(workload, device, False).items()]
    return Contest(
        {"python": lambda: collate(samples)["x"]},
        {"pad_sequence": lambda: pad_sequence([sample["x"] for sample in samples], batch_first=True)},
        plain=lambda result: result.to_padded_tensor(0) if torch_ragged.is_nested(result) else result,
    )


def cases() -> Iterator[Case]:
    yield Case("build and pad images", "64 of 3 x (400 to 800) x (400 to 1,300)", images, False, False)
    for label, workload in WORKLOADS.items():
        yield Case("collate", label, partial(collation, workload), False, False)
