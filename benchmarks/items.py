"""Cases for the operators along the ragged dim. Each contender starts from (values, offsets), and ends unpadded."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ragged import ops

from .harness import Call, Case, Contest
from .workloads import SHAPES, WORKLOADS, Batch, Workload, with_fbgemm

fbgemm = torch.ops.fbgemm
MAX_LOOP_ITEMS = 100_000
MAX_GPU_LOOP_ITEMS = 100
MAX_PADDED_ELEMENTS = 100_000_000  # beyond it, the forms that pad take seconds on a CPU and are far behind the loop
MAX_GPU_PADDED_ELEMENTS = 2**31 - 1


class Peers:
    """The general ways to do without a ragged operator."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.lengths = batch, batch.lengths.tolist()
        most_padded = MAX_GPU_PADDED_ELEMENTS if batch.values.is_cuda else MAX_PADDED_ELEMENTS
        self.fits_padded = len(self.lengths) * batch.longest * batch.values[0].numel() <= most_padded
        self.loops = len(self.lengths) <= (MAX_GPU_LOOP_ITEMS if batch.values.is_cuda else MAX_LOOP_ITEMS)

    def loop(self, function: Callable[..., Tensor], join: Callable[..., Tensor], *others: Tensor) -> dict[str, Call]:
        def call() -> Tensor:
            parts = [x.split(self.lengths) if len(x) == self.batch.total else x for x in (self.batch.values, *others)]
            return join([function(*each) for each in zip(*parts, strict=True)])

        return {"loop": call} if self.loops else {}

    def padded(self, function: Callable[[Tensor], Tensor], fill: float, ragged: bool) -> dict[str, Call]:
        if not self.fits_padded:
            return {}
        batch = self.batch
        mask = (torch.arange(batch.longest) < batch.lengths[:, None]).to(batch.values.device)
        aten_pad = torch.ops.aten._jagged_to_padded_dense_forward

        def call() -> Tensor:
            result = function(aten_pad(batch.values, [batch.offsets], [batch.longest], fill))
            if ragged and result.is_cuda:  # a mask would wait for the GPU
                return ops.from_padded(result, batch.offsets, batch.total)
            return result[mask] if ragged else result

        return {"padded": call}

    def nested(self, function: Callable[[Tensor], Tensor]) -> dict[str, Call]:
        def call() -> Tensor:
            result = function(jagged)
            return result.values() if result.is_nested else result

        jagged = self.batch.jagged()
        return {"torch.nested": call} if self.fits_padded else {}


def contest(name: str, batch: Batch, arguments: tuple[Any, ...], peers: dict[str, Call], **options: Any) -> Contest:
    wrapper, operator = getattr(ops, name), getattr(torch.ops.ragged, name)
    options = {
        "trains": [batch.values],
        "tolerance": 0.05 if batch.values.dtype == torch.bfloat16 else 1e-3,
        "moved_bytes": batch.values.nbytes,
    } | options
    return Contest({"python": lambda: wrapper(*arguments), "torch.ops": lambda: operator(*arguments)}, peers, **options)


# The dense function of a tensor and a dim, and a padding value that does not change its result.
REDUCTIONS: dict[str, tuple[Callable[[Tensor, int], Tensor], float | None]] = {
    "sum": (torch.sum, 0),
    "mean": (torch.mean, None),
    "max": (lambda x, dim: x.max(dim).values, -1e30),
    "amax": (torch.amax, -1e30),
    "prod": (torch.prod, 1),
    "logsumexp": (torch.logsumexp, -1e30),
    "var": (lambda x, dim: x.var(dim, correction=0), None),
    "any": (torch.any, 0),
}
SCANS: dict[str, tuple[Callable[[Tensor, int], Tensor], float | None]] = {
    "softmax": (torch.softmax, -1e30),
    "log_softmax": (torch.log_softmax, -1e30),
    "cumsum": (torch.cumsum, 0),
    "sort": (lambda x, dim: x.sort(dim=dim, stable=True).values, 1e30),
    "flip": (lambda x, dim: x.flip(dim), None),
    "roll": (lambda x, dim: x.roll(1, dim), None),
}


def along(name: str, workload: Workload, device: str, trains: bool) -> Contest:
    batch = Batch(workload if workload.row else Workload(workload.lengths, ()), device, False)
    values = batch.values
    if values.is_floating_point() and name in ("prod", "any"):
        values = batch.laid_out(values / 100 + 1 if name == "prod" else values > 3)
    batch.values, offsets, general = values.requires_grad_(trains), batch.offsets, Peers(batch)
    is_scan = name in SCANS
    dense, fill = (SCANS | REDUCTIONS)[name]
    peers = general.loop(lambda x: dense(x, 0), torch.cat if is_scan else torch.stack)
    peers |= general.nested(lambda x: dense(x, 1))
    if fill is not None and (values.is_floating_point() or abs(fill) <= 1):
        peers |= general.padded(lambda x: dense(x, 1), fill, is_scan)
    if name in ("sum", "mean", "max"):
        rows, table = torch.arange(batch.total, device=device), values.reshape(batch.total, -1)
        peers["embedding_bag"] = lambda: F.embedding_bag(rows, table, offsets, mode=name, include_last_offset=True)
    if name in ("sum", "mean", "max", "prod"):
        peers["segment_reduce"] = lambda: torch.segment_reduce(values, name, offsets=offsets, unsafe=True)
    if name == "softmax":
        peers |= with_fbgemm(lambda: fbgemm.jagged_softmax(values.view(batch.total, -1), offsets, batch.longest))
    extra = {"var": (0.0,), "roll": (1,)}.get(name, ())
    return contest(name, batch, (values, offsets, *extra), peers, plain=torch.flatten)


SELECTIONS = ("topk", "spread", "pick_items", "slice", "select", "gather", "keep_rows", "pad_items", "cat_items")


def selection(name: str, workload: Workload, device: str, trains: bool) -> Contest:
    batch = Batch(workload, device, trains)
    values, offsets, general, count = batch.values, batch.offsets, Peers(batch), len(batch.lengths)
    if name == "pick_items":
        index = torch.randperm(count, device=device)

        def loop() -> Tensor:
            items = values.split(general.lengths)
            return torch.cat([items[i] for i in index.tolist()])

        lengths = batch.lengths.to(device)
        peers = ({"loop": loop} if general.loops else {}) | with_fbgemm(
            lambda: fbgemm.jagged_index_select(values.view(batch.total, -1), lengths, index)
        )
        return contest(name, batch, (values, offsets, index), peers, plain=torch.flatten)
    if name == "spread":
        rows, lengths = values.detach()[:count].clone().requires_grad_(trains), batch.lengths.to(device)
        peers = {"repeat_interleave": lambda: rows.repeat_interleave(lengths, 0, output_size=batch.total)}
        return contest(name, batch, (rows, offsets, batch.total), peers, trains=[rows])
    if name == "keep_rows":
        mask = torch.rand(batch.total, device=device) < 0.5
        peers = {"mask": lambda: (values[mask], F.pad(mask.cumsum(0), (1, 0))[offsets])}
        return contest(name, batch, (values, offsets, mask), peers)
    if name == "gather":
        index = ops.argsort(values.detach(), offsets)
        return contest(
            name, batch, (values, offsets, index, offsets), general.loop(lambda x, i: x.gather(0, i), torch.cat, index)
        )
    if name == "cat_items":
        return contest(
            name,
            batch,
            ([values] * 2, [offsets] * 2),
            general.loop(lambda x: (x, x), lambda pairs: torch.cat([x for pair in pairs for x in pair])),
        )
    extra, dense, join = {
        "slice": ((1, None), lambda x: x[1:], torch.cat),
        "pad_items": ((1, 1), lambda x: F.pad(x, (0, 0) * (x.dim() - 1) + (1, 1)), torch.cat),
        "select": ((-1,), lambda x: x[-1], torch.stack),
        "topk": ((1,), lambda x: x.topk(1, 0).values, torch.stack),
    }[name]
    peers = general.loop(dense, join)
    if name == "topk":
        peers |= general.padded(lambda x: x.topk(1, 1).values, -1e9, False)
    return contest(name, batch, (values, offsets, *extra), peers)


def product(name: str, workload: Workload, device: str, trains: bool) -> Contest:
    batch = Batch(workload, device, trains)
    values, offsets, general, longest = batch.values, batch.offsets, Peers(batch), batch.longest
    shape = (len(batch.lengths), values.size(1), 64) if name == "bmm" else (batch.total, 64)
    other = torch.randn(shape, dtype=values.dtype, device=device, requires_grad=trains)
    if name == "bmm":
        peers = general.loop(torch.mm, torch.cat, other) | general.padded(lambda x: x @ other, 0, True)
        peers |= general.nested(lambda x: x @ other) | with_fbgemm(
            lambda: fbgemm.jagged_dense_bmm(values, offsets, other, longest)
        )
    else:
        peers = general.loop(lambda x, y: x.T @ y, torch.stack, other)
        peers |= with_fbgemm(lambda: fbgemm.jagged_jagged_bmm(values, other, offsets, longest))
    return contest(name, batch, (values, offsets, other), peers, trains=[values, other], products=values.numel() * 64)


def scaling(name: str, long_items: bool, device: str, trains: bool) -> Contest:
    """One call on ten times the rows, against ten calls. A ratio near 1 means that time is in proportion."""
    lengths = torch.randint(1, 100, (1000,))
    large = Batch(Workload(lambda: lengths * 10 if long_items else lengths.repeat(10), (192,)), device, False)
    small = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(device)
    function, parts = getattr(ops, name), large.values.chunk(10)
    return Contest(
        {"python": lambda: function(large.values, large.offsets)},
        {"ten calls on a tenth": lambda: [function(part, small) for part in parts]},
        plain=lambda result: result.isfinite().all(),
        moved_bytes=large.values.nbytes,
    )


def cases() -> Iterator[Case]:
    for name in REDUCTIONS | SCANS:
        for label, workload in WORKLOADS.items():
            yield Case(name, label, partial(along, name, workload), trains=name != "any")
    for name in SELECTIONS:
        for label, workload in WORKLOADS.items():
            yield Case(name, label, partial(selection, name, workload), workload.dtype.is_floating_point)
    for name in ("bmm", "bmm_transposed"):
        for label in ("histories", "text", "proteins"):
            yield Case(name, label, partial(product, name, WORKLOADS[label]))
    for label in ("histories", "text"):  # complex products go through buckets on every device
        complex_rows = Workload(WORKLOADS[label].lengths, WORKLOADS[label].row, torch.complex64)
        yield Case("bmm on buckets", f"{label}, complex64", partial(product, "bmm", complex_rows), devices=("cpu",))
    for name in ("sum", "softmax"):
        halves = Workload(WORKLOADS["proteins"].lengths, WORKLOADS["proteins"].row, torch.bfloat16)
        yield Case(name, "proteins, bfloat16", partial(along, name, halves), devices=("cuda",))
    for name in ("sum", "max", "softmax", "cumsum"):
        for label, workload in SHAPES.items():
            yield Case(f"{name}, odd shapes", label, partial(along, name, workload))
    for name in ("sum", "max", "softmax", "cumsum", "argsort", "flip"):
        for label, long_items in [("more items", False), ("longer items", True)]:
            yield Case("ten times the rows", f"{name}, {label}", partial(scaling, name, long_items), False, False)
