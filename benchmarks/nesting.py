"""Cases for batches with two levels."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ragged

from .harness import Case, Contest
from .workloads import log_normal, with_fbgemm

# The number of items, and the median sizes of the outer and of the inner level.
SHAPES = {"16 documents": (16, 8, 15), "256 documents": (256, 10, 20), "4,096 users' baskets": (4096, 6, 4)}
WORDS, WIDTH = 10_000, 64


def lists_of(count: int, parts: int, rows: int) -> list[list[list[int]]]:
    sizes = [log_normal(n, rows, 8 * rows).tolist() for n in log_normal(count, parts, 8 * parts).tolist()]
    return [[torch.randint(WORDS, (n,)).tolist() for n in each] for each in sizes]


def from_lists(shape: tuple[int, int, int], device: str, trains: bool) -> Contest:
    lists = lists_of(*shape)

    def with_offsets(values: Tensor) -> tuple[Tensor, ...]:
        sizes = [len(item) for item in lists], [len(part) for item in lists for part in item]
        return values, *[torch.tensor([0, *itertools.accumulate(each)]) for each in sizes]

    return Contest(
        {"python": lambda: torch_ragged.nested_tensor(lists)},
        {
            "loop": lambda: with_offsets(torch.cat([torch.tensor(part) for item in lists for part in item])),
            "one flat list": lambda: with_offsets(torch.tensor([n for item in lists for part in item for n in part])),
        },
        plain=lambda result: result.values().values() if result.is_nested else result,
    )


def pooling(shape: tuple[int, int, int], looks_up: bool, device: str, trains: bool) -> Contest:
    """The sum of each part's rows, and then the mean of an item's parts."""
    ids = torch_ragged.nested_tensor(lists_of(*shape), device=device)
    outer, inner, flat_ids = ids.offsets(), ids.values().offsets(), ids.values().values()
    table = torch.randn(WORDS if looks_up else len(flat_ids), WIDTH, device=device, requires_grad=trains)
    rows, parts = (
        flat_ids if looks_up else torch.arange(len(table), device=device),
        torch.arange(len(inner) - 1).to(device),
    )
    bag: Callable[..., Tensor] = partial(F.embedding_bag, include_last_offset=True)
    peers = {"embedding_bag": lambda: bag(parts, bag(rows, table, inner, mode="sum"), outer, mode="mean")}
    if looks_up:
        return Contest(
            {"python": lambda: F.embedding_bag(ids, table, mode="sum").mean(1)}, peers, [table], tolerance=1e-4
        )
    x, counts = ids.with_values(ids.values().with_values(table)), ids.lengths()[:, None]
    pad = lambda: torch.ops.fbgemm.jagged_to_padded_dense(table, [outer, inner], ids.padded_shape[1:])  # noqa: E731
    peers |= with_fbgemm(lambda: pad().sum((1, 2)) / counts)
    return Contest({"python": lambda: x.sum(2).mean(1)}, peers, [table], moved_bytes=table.nbytes, tolerance=1e-4)


def cases() -> Iterator[Case]:
    for name, shape in SHAPES.items():
        yield Case("two levels, from lists", name, partial(from_lists, shape), False, False, devices=("cpu",))
        yield Case("two levels, pooling", name, partial(pooling, shape, False))
        yield Case("two levels, pooling", f"{name}, from ids", partial(pooling, shape, True))
