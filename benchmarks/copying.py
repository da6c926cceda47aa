"""Cases for the operators that build, pad, pack and join."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils import rnn as stock

from torch_ragged import ops, rnn

from .harness import Case, Contest
from .workloads import WORKLOADS, Batch, Workload, with_fbgemm

ragged, aten, fbgemm = torch.ops.ragged, torch.ops.aten, torch.ops.fbgemm


def nested_tensor(workload: Workload, device: str, trains: bool) -> Contest:
    items = Batch(workload, device, trains).items()

    def by_cat() -> tuple[Tensor, Tensor]:
        return torch.cat(items), torch.tensor([0, *itertools.accumulate([x.shape[0] for x in items])], device=device)

    return Contest(
        {"python": lambda: ops.nested_tensor(items), "torch.ops": lambda: ragged.nested_tensor(items)},
        {
            "torch.cat": by_cat,
            "nested jagged": lambda: torch.nested.as_nested_tensor(items, layout=torch.jagged),
            "nested strided": lambda: torch.nested.as_nested_tensor(items),
        },
        items,
        lambda result: (result.values() if result.is_nested else result).flatten(),
    )


def to_padded(workload: Workload, device: str, trains: bool) -> Contest:
    batch = Batch(workload, device, trains)
    values, offsets, longest = batch.values, batch.offsets, batch.longest
    items = batch.items()
    jagged, strided = batch.jagged(), torch.nested.as_nested_tensor(items)
    # These two give the items a gradient, not the values.
    on_items = {
        "nested strided": lambda: strided.to_padded_tensor(0),
        "pad_sequence": lambda: stock.pad_sequence(items, batch_first=True),
    }
    return Contest(
        {
            "python": lambda: ops.to_padded(values, offsets, 0, longest),
            "torch.ops": lambda: ragged.to_padded(values, offsets, 0, longest),
        },
        {
            "nested jagged": lambda: jagged.to_padded_tensor(0),
            **({} if trains else on_items),
            "aten jagged": lambda: aten._jagged_to_padded_dense_forward(values, [offsets], [longest]),
            **with_fbgemm(lambda: fbgemm.jagged_to_padded_dense(values, [offsets], [longest])),
        },
        [values],
    )


def from_padded(workload: Workload, device: str, trains: bool) -> Contest:
    batch = Batch(workload, device, trains)
    padded, offsets, total = batch.padded(True), batch.offsets, batch.total
    mask = (torch.arange(batch.longest) < batch.lengths[:, None]).to(device)
    rows = padded if padded.dim() == 3 else padded[..., None]
    return Contest(
        {
            "python": lambda: ops.from_padded(padded, offsets, total),
            "torch.ops": lambda: ragged.from_padded(padded, offsets, total),
        },
        {
            "mask": lambda: padded[mask],
            "aten jagged": lambda: aten._padded_dense_to_jagged_forward(rows, [offsets], total),
            **with_fbgemm(lambda: fbgemm.dense_to_jagged(rows, [offsets], total)),
        },
        [padded],
        torch.flatten,
    )


def pack(in_order: bool, workload: Workload, device: str, trains: bool) -> Contest:
    batch = Batch(workload, device, trains, in_order)
    arguments = batch.padded(True), batch.lengths, True, in_order
    return Contest(
        {"python": lambda: rnn.pack_padded_sequence(*arguments), "torch.ops": lambda: ragged.pack_padded(*arguments)},
        {"torch": lambda: stock.pack_padded_sequence(*arguments)},
        [arguments[0]],
        # torch orders ties differently.
        lambda data: data.reshape(len(data), -1)[:, -1].sort().values,
    )


def pad_packed(in_order: bool, batch_first: bool, workload: Workload, device: str, trains: bool) -> Contest:
    sequence = stock.pack_sequence(Batch(workload, device, False, in_order).items(), in_order)
    data, batch_sizes, _, ranks = sequence
    return Contest(
        {
            "python": lambda: rnn.pad_packed_sequence(sequence, batch_first),
            "torch.ops": lambda: ragged.pad_packed(data, batch_sizes, ranks, batch_first),
        },
        {"torch": lambda: stock.pad_packed_sequence(sequence, batch_first)},
        [data.requires_grad_(trains)],
    )


def constant_pad(shape: tuple[int, ...], pad: tuple[int, ...], device: str, trains: bool) -> Contest:
    x = torch.randn(shape, device=device, requires_grad=trains)
    return Contest(
        {"python": lambda: ops.constant_pad_nd(x, pad, 1.0), "torch.ops": lambda: ragged.constant_pad_nd(x, pad, 1.0)},
        {"torch": lambda: torch.constant_pad_nd(x, pad, 1.0)},
        [x],
    )


def cat(count: int, shape: tuple[int, ...], dim: int, device: str, trains: bool) -> Contest:
    items = [torch.randn(shape, device=device, requires_grad=trains) for _ in range(count)]
    return Contest(
        {"python": lambda: ops.cat(items, dim), "torch.ops": lambda: ragged.cat(items, dim)},
        {"torch": lambda: torch.cat(items, dim)},
        items,
    )


def cases() -> Iterator[Case]:
    for family, variant, build in [
        ("nested_tensor", "", nested_tensor),
        ("to_padded", "", to_padded),
        ("from_padded", "", from_padded),
        ("pack, unsorted", "", partial(pack, False)),
        ("pack, sorted", "", partial(pack, True)),
        ("pad_packed", ", unsorted, batch first", partial(pad_packed, False, True)),
        ("pad_packed", ", sorted, time first", partial(pad_packed, True, False)),
    ]:
        for name, workload in WORKLOADS.items():
            too_slow = (family, name) == ("pad_packed", "proteins")  # torch's backward pass is quadratic
            yield Case(
                family, name + variant, partial(build, workload), workload.dtype.is_floating_point and not too_slow
            )
    sizes = {"8 KB": (32, 64), "1 MB": (512, 512), "20 MB": (5000, 1000), "200 MB": (50_000, 1000)}
    for name, (rows, columns) in sizes.items():
        for side, dim, pad in [("first", 0, (0, 0, 2, 3)), ("last", 1, (2, 3))]:
            yield Case("constant_pad_nd", f"{name}, {side} dim", partial(constant_pad, (rows, columns), pad))
            part = (rows // 4, columns) if dim == 0 else (rows, columns // 4)
            yield Case("cat", f"{name}, {side} dim", partial(cat, 4, part, dim))
    yield Case("constant_pad_nd", "images, both dims", partial(constant_pad, (16, 3, 224, 224), (3, 3, 3, 3)))
    yield Case("constant_pad_nd", "rows of 3, last dim", partial(constant_pad, (500_000, 3), (0, 1)))
    yield Case("cat", "1,000 small, first dim", partial(cat, 1000, (8, 16), 0))
    yield Case("cat", "1,000 small, last dim", partial(cat, 1000, (8, 16), 1))
