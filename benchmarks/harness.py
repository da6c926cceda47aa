"""Times the contenders of one case, in turns, on the same inputs."""

import importlib
import itertools
import math
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]
ROUND_SECONDS = 0.004
GPU_ROUNDS = 5  # its times vary little


@dataclass
class Contest:
    """Ways to compute one result."""

    ours: dict[str, Call]
    peers: dict[str, Call]
    trains: list[Tensor] = field(default_factory=list)  # the inputs whose gradient is timed
    plain: Callable[[Tensor], Tensor] = lambda result: result  # brings results to one form, outside the timing
    moved_bytes: int | None = None  # for the limit; by default, those of the result
    products: int = 0  # if set, the limit is so many multiplications at the rate of a large matmul
    limit: Call | None = None  # if set, the limit itself
    tolerance: float | None = None
    unchecked: set[str] = field(default_factory=set)  # peers whose padding or order changes their result
    weighs: bool = False  # whether peak memory is measured too


@dataclass
class Case:
    family: str
    name: str
    build: Callable[[str, bool], Contest]  # from the device, and whether the inputs need gradients
    trains: bool = True
    compiles: bool = True
    rounds: int = 15
    devices: tuple[str, ...] = ("cpu", "cuda")

    def matches(self, pattern: str) -> bool:
        return re.search(pattern, f"{self.family}: {self.name}") is not None


def first_tensor(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else first_tensor(result[0])


def backward_call(forward: Call, inputs: list[Tensor]) -> Call:
    output = first_tensor(forward())
    grad = output.detach()
    return lambda: torch.autograd.grad(output, inputs, grad, retain_graph=True)


def seconds_per_call(call: Call, repeats: int, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def peak_bytes(call: Call, device: str) -> int:
    """The most that one call adds to what torch's allocator holds."""
    with torch.autograd.profiler.profile(
        use_device=None if device == "cpu" else device, profile_memory=True
    ) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    own = sorted((event.start_ns(), event.nbytes()) for event in events if event.device_type().name.lower() == device)
    return max(itertools.accumulate(size for _, size in own))


def take_turns(calls: dict[str, Call], first: dict[str, float], rounds: int, device: str) -> dict[str, float]:
    """The median over the rounds. ``first`` has each call's first time; the longer that is, the fewer its rounds."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for turn in range(rounds):
        for name, call in order.sample(list(calls.items()), len(calls)):
            if turn >= 3 and sum(times[name]) > 0.15:
                continue
            last = times[name][-1] if turn else first[name] if device == "cpu" else seconds_per_call(call, 1, device)
            if last < 0.5:
                call()  # undoes what the contender before did to the caches
            times[name].append(seconds_per_call(call, max(1, int(ROUND_SECONDS / last)), device))
    return {name: statistics.median(samples) for name, samples in times.items()}


def agreeing(contest: Contest, backward: bool, notes: list[str]) -> Iterator[tuple[str, Call, float]]:
    """The contenders whose result equals our first one, and their time for it. Only a peer may drop out."""
    expected = None
    for name, call in (contest.ours | contest.peers).items():
        try:
            timed = backward_call(call, contest.trains) if backward else call
            start = time.perf_counter()
            result = first_tensor(timed())
            seconds = time.perf_counter() - start
            result = result.to_dense() if backward else contest.plain(result)
            expected = result if expected is None else expected
            if name not in contest.unchecked and not torch.equal(result, expected):
                largest = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.is_floating_point() else 0
                close = {"atol": contest.tolerance * largest, "rtol": 0} if contest.tolerance else {}
                torch.testing.assert_close(result, expected, equal_nan=True, **close)
        except Exception as error:
            if name in contest.ours:
                raise
            notes.append(f"{name} {'differs' if isinstance(error, AssertionError) else 'fails'}")
        else:
            yield name, timed, seconds


def measure(case: Case, device: str, backward: bool, compiled: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    contest = case.build(device, backward)
    if compiled:
        importlib.import_module("torch._functorch.config").donated_buffer = False  # backward runs many times
        contest.ours["compiled"] = torch.compile(contest.ours["python"], fullgraph=True)
    notes: list[str] = []
    checked = list(agreeing(contest, backward, notes))
    first = {name: seconds for name, _, seconds in checked}
    # A peer that is far behind another, or that takes seconds and is far behind us, keeps the time of its one call.
    best = min((first[name] for name in contest.peers if name in first), default=0)
    slow = min(max(5 * best, 0.1), max(2, 1.5 * first["python"])) if device == "cpu" else math.inf
    calls = {name: call for name, call, seconds in checked if name in contest.ours or seconds < slow}
    result = first_tensor(calls["python"]())
    size = contest.moved_bytes or result.nbytes
    source = torch.ones(size, dtype=torch.uint8, device=device)
    target = source.clone()
    side, dtype = (1024, torch.float32) if device == "cpu" else (4096, result.dtype)
    square = torch.randn(side, side, dtype=dtype, device=device) if contest.products else None
    calls["limit"] = contest.limit or (lambda: target.copy_(source) if square is None else square @ square)
    rounds = case.rounds if device == "cpu" else GPU_ROUNDS
    times = first | take_turns(
        calls, first | {"limit": first["python"] if contest.limit else ROUND_SECONDS}, rounds, device
    )
    if contest.products:
        times["limit"] *= contest.products * (2 if backward else 1) / side**3
    weighed = {name: call for name, call, _ in checked}
    if contest.limit:
        weighed = {"python": calls["python"], "limit": contest.limit}
    return {
        "family": case.family,
        "case": case.name,
        "backward": backward,
        "bytes": size,
        "limit": times["limit"],
        "ours": {name: times[name] for name in contest.ours},
        "peers": {name: times[name] for name in contest.peers if name in times},
        "notes": notes,
        "memory": {name: peak_bytes(call, device) for name, call in weighed.items() if contest.weighs},
    }
