"""Collectives on ragged batches, with gradients. All ranks of the group must call them, and then all run backward."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import ops
from ._private import with_rules
from .tensor import RaggedTensor, nested_tensor_from_jagged
from .tensor.functions import as_ours
from .tensor.registry import RULES, Function

__all__ = ["all_gather", "all_to_all"]

_INTO_ONE_BUFFER = {"all_gather_into_tensor", "all_gather_single"}  # by release of torch


class _Header(NamedTuple):
    """What each rank tells all others first, so that a fault raises on all of them and none waits."""

    fault: str | None
    form: tuple[Any, ...] = ()  # the dtype, the ragged dim, the shape of a row and the kind of device
    trains: bool = False
    items: tuple[int, ...] = ()  # for each rank
    rows: tuple[int, ...] = ()


def _as_bytes(rows: Tensor) -> Tensor:
    """An empty tensor counts as contiguous with any stride, and could then not be viewed."""
    flat = rows.resolve_conj().resolve_neg().contiguous().flatten()
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        context.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        # As bytes, since a backend takes only some dtypes.
        width = rows.shape[1:].numel() * rows.itemsize
        output, source = (_as_bytes(x) for x in (result, rows))
        dist.all_to_all_single(output, source, [n * width for n in received], [n * width for n in sent], group)
        return result

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Any, ...]:
        return _Exchange.apply(grad, *context.way_back), None, None, None


def all_gather(batch: RaggedTensor, group: Any = None) -> RaggedTensor:
    """The items of all ranks, in the order of the ranks. An item's gradient is the sum of those on all ranks."""
    return _send("all_gather", batch, None, group)[0]


def all_to_all(batch: RaggedTensor, counts: Sequence[int], group: Any = None) -> tuple[RaggedTensor, list[int]]:
    """Sends the first ``counts[0]`` items to rank 0, the next ``counts[1]`` to rank 1, and so on.

    Returns the items received, in the order of their senders, and how many came from each: the counts for the way back.
    """
    return _send("all_to_all", batch, counts.tolist() if hasattr(counts, "tolist") else list(counts), group)


def _header(batch: Any, counts: list[int] | None, ranks: int) -> _Header:
    if not isinstance(batch, RaggedTensor) or not isinstance(batch.ragged_dim, int) or batch._structure.batch_dim != 0:
        return _Header("batch must be a RaggedTensor with the batch first and one ragged dim")
    dim, items = batch.ragged_dim, batch.shape[0]
    form = batch.dtype, dim, (*batch.shape[1:dim], *batch.shape[dim + 1 :]), batch.device.type
    trains = batch.requires_grad and torch.is_grad_enabled()
    if counts is None:
        return _Header(None, form, trains, (items,) * ranks, (batch.values().shape[dim - 1],) * ranks)
    if len(counts) != ranks or any(type(n) is not int or n < 0 for n in counts) or sum(counts) != items:
        return _Header(f"counts must share its {items} items among {ranks} ranks, but is {counts}")
    edges = batch.offsets()[[0, *itertools.accumulate(counts)]]
    return _Header(None, form, trains, tuple(counts), tuple(edges.diff().tolist()))


def _send(name: str, batch: Any, counts: list[int] | None, group: Any) -> tuple[RaggedTensor, list[int]]:
    batch = as_ours(batch)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    headers: list[Any] = [None] * ranks
    dist.all_gather_object(headers, own := _header(batch, counts, ranks), group)
    for sender, header in enumerate(headers):
        if header.fault:
            raise ValueError(f"{name}: on rank {sender}, {header.fault}.")
    # A batch without rows may not know its dtype, row shape or device, so it takes the others'.
    forms = {sender: header.form for sender, header in enumerate(headers) if any(header.rows)}
    forms = forms or {rank: max((header.form for header in headers), key=lambda form: form[-1] != "cpu")}
    if len(set(forms.values())) > 1:
        raise ValueError(f"{name}: the ranks differ in dtype, ragged dim, row shape or device: {forms}.")
    dtype, dim, row, device = form = next(iter(forms.values()))
    rows, lengths = batch.values().movedim(batch.ragged_dim - 1, 0), batch.lengths().long()
    if form != own.form:
        rows, lengths = rows.reshape(0, *row).to(device, dtype), lengths.to(device)
    # The backward pass is a collective too, so every rank needs it if one does.
    if (
        any(header.trains for header in headers)
        and not rows.requires_grad
        and (rows.is_floating_point() or rows.is_complex())
    ):
        rows = rows.detach().requires_grad_()
    if counts is None:
        rows, lengths = ops.cat([rows] * ranks), lengths.repeat(ranks)
    items, received = ([getattr(header, field)[rank] for header in headers] for field in ("items", "rows"))
    if any(any(header.items) for header in headers):  # or no rank may know a device that the group serves
        lengths = _Exchange.apply(lengths, list(own.items), items, group)
        rows = _Exchange.apply(rows, list(own.rows), received, group)
    return nested_tensor_from_jagged(rows.movedim(0, dim - 1), lengths=lengths, jagged_dim=dim), items


def _gather_into_list(
    func: Function, tensor_list: list[Tensor], tensor: RaggedTensor, group: Any = None, async_op: bool = False
) -> None:
    """``torch.distributed.all_gather``. No rank knows the others' lengths, so the list gets new tensors."""
    if async_op or len(tensor_list) != dist.get_world_size(group):
        raise ValueError("all_gather: a RaggedTensor needs async_op=False, and a list with an entry for each rank.")
    with with_rules():
        gathered, counts = _send("all_gather", tensor.detach(), None, group)
        tensor_list[:] = gathered.split(counts)


def _refuse_one_buffer(func: Function, *args: Any, **kwargs: Any) -> None:
    raise TypeError(
        f"{func.__name__} needs equal sizes on all ranks, so it takes no RaggedTensor. Use "
        "torch_ragged.distributed.all_gather, or with accelerate, gather_for_metrics(list(x), use_gather_object=True)."
    )


if dist.is_available():
    RULES[dist.all_gather] = _gather_into_list
    RULES.update({vars(dist)[name]: _refuse_one_buffer for name in _INTO_ONE_BUFFER & vars(dist).keys()})
