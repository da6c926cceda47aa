"""Batches that fill a budget of tokens."""

import bisect
import heapq
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Sampler


class TokenBatchSampler(Sampler[list[int]]):
    """A ``batch_sampler`` whose batches hold at most ``max_tokens``, by the samples' ``lengths``.

    Over all ranks, an epoch yields each sample once. Each rank gets the same number of batches, and in a step the
    ranks' loads are alike. ``rank`` and ``num_replicas`` default to those of the process group, if there is one.
    """

    def __init__(
        self,
        lengths: Any,
        max_tokens: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        grouped = dist.is_available() and dist.is_initialized()
        self.rank = (dist.get_rank() if grouped else 0) if rank is None else rank
        self.num_replicas = (dist.get_world_size() if grouped else 1) if num_replicas is None else num_replicas
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"rank must be from 0 to num_replicas - 1 = {self.num_replicas - 1}, but is {self.rank}.")
        given = np.asarray(lengths.cpu() if isinstance(lengths, torch.Tensor) else lengths)
        if given.ndim != 1 or (given.size > 0 and given.dtype.kind not in "iu"):
            raise ValueError(f"lengths must be 1-D integers, but is {given.dtype} of shape {given.shape}.")
        if not (isinstance(max_tokens, int | np.integer) and 0 < max_tokens < 2**62) or seed < 0:
            raise ValueError(
                f"max_tokens must be a positive integer and seed not negative, but they are {max_tokens} and {seed}."
            )
        if (outside := np.flatnonzero((given < 0) | (given > max_tokens))).size:
            raise ValueError(
                f"lengths must be from 0 to max_tokens = {max_tokens}, but lengths[{outside[0]}] = {given[outside[0]]}."
            )
        self.lengths, self.max_tokens, self.shuffle, self.seed = given.astype(np.int64), int(max_tokens), shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Plans an epoch, the same on all ranks. ``start`` skips so many steps, to resume."""
        if epoch < 0 or start < 0:
            raise ValueError(f"epoch and start must not be negative, but are {epoch} and {start}.")
        random, count = np.random.default_rng([self.seed, epoch]), len(self.lengths)
        order = random.permutation(count) if self.shuffle else np.arange(count)
        before = np.concatenate([[0], self.lengths[order].cumsum()])
        edges = np.array(_even_edges(before, self.max_tokens, self.num_replicas))
        batches = np.argsort(np.diff(before[edges]), kind="stable") if self.shuffle else np.arange(len(edges) - 1)
        steps = batches.reshape(-1, self.num_replicas)
        steps = random.permuted(random.permutation(steps), axis=1) if self.shuffle else steps
        self._order, self._edges, self._batches = order, edges, steps[start:, self.rank]

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        order, edges = self._order, self._edges
        return (order[edges[batch] : edges[batch + 1]].tolist() for batch in self._batches)


def _filled(before: np.ndarray, first: int, budget: int) -> list[int]:
    """The edges of full batches from sample ``first`` on. ``before`` has the tokens ahead of each sample."""
    edges = [first]
    while edges[-1] < len(before) - 1:
        edges.append(int(before.searchsorted(before[edges[-1]] + budget, "right")) - 1)
    return edges


def _even_edges(before: np.ndarray, budget: int, ranks: int) -> list[int]:
    """Full batches, but with the last two steps spread out so that each rank has a batch in each."""
    edges, samples = _filled(before, 0, budget), len(before) - 1
    wanted = -(-(len(edges) - 1) // ranks) * ranks
    if wanted > samples:
        raise ValueError(
            f"{samples} samples cannot give each of {ranks} ranks the same number of batches of at most {budget} "
            "tokens. Raise max_tokens, or use fewer ranks."
        )
    if ranks == 1 or samples == 0:
        return edges
    kept = max(wanted - 2 * ranks, 0)
    while samples - edges[kept] < wanted - kept:
        kept -= 1
    first, count = edges[kept], wanted - kept
    budgets = range(int(np.diff(before[first:]).max()), budget + 1)
    least = budgets[bisect.bisect_left(budgets, True, key=lambda each: len(_filled(before, first, each)) <= count + 1)]
    tail = _filled(before, first, least)

    def entry(a: int, b: int) -> tuple[bool, int, int, int]:
        return b - a < 2, int(before[a] - before[b]), a, b

    heap = sorted(map(entry, tail, tail[1:]))
    while len(heap) < count:  # halve the heaviest
        *_, a, b = heapq.heappop(heap)
        middle = int(np.clip(before.searchsorted((before[a] + before[b]) // 2), a + 1, b - 1))
        heapq.heappush(heap, entry(a, middle))
        heapq.heappush(heap, entry(middle, b))
    return edges[: kept + 1] + sorted(b for *_, b in heap)
