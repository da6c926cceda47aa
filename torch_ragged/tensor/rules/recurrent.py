"""The functions behind nn.LSTM, nn.GRU and nn.RNN."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops._common import ragged
from ..batch import Batch, is_ragged
from ..checks import listed
from ..errors import unsupported
from ..registry import Function, rule


def _of_all_items(state: Tensor, count: int) -> Tensor:
    """Inside per_item, a state of shape (layers, 1, width) as (layers, B, width)."""
    return Batch.of(state).rows[:, :, 0].transpose(0, 1) if is_ragged(state) else state.expand(-1, count, -1)


@rule("lstm gru rnn_tanh rnn_relu")
def recur(func: Function, input: Any, hx: Any, params: list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    *settings, bidirectional, batch_first = options
    if not is_ragged(input) or input.dim() != 3 or isinstance(options[0], list) or any(map(is_ragged, params)):
        raise unsupported(func, "of anything but a batch of sequences")
    time, hidden = int(batch_first), input._structure.hidden
    batch = Batch.of(input).widened(time) if hidden else Batch.of(input)
    structure, states = batch.structure, listed(hx)
    if structure.dims != (time,) or (batch.rows.shape[1] != 1 if hidden else structure.batch_dim != 1 - time):
        raise unsupported(func, "unless it is (B, T, D) with batch_first=True, or transposed to (T, B, D) without,")
    if hidden:
        states = [_of_all_items(state, structure.items.count) for state in states]
    rows, finals = _run(
        func, batch.rows.flatten(1), structure.count.on(input.device), states, params, settings, bidirectional
    )
    if not hidden:
        return batch.results(rows), *finals
    output, each = batch.with_rows(rows[:, None]), Batch(rows, structure.with_levels([]))
    output = output if input._structure.dims else output.narrowed(input.shape[time])
    return output.result(), *[each.results(state.transpose(0, 1)[:, :, None]) for state in finals]


def _run(
    func: Function, rows: Tensor, lengths: Tensor, states: list[Tensor], params: Any, settings: Any, bidirectional: bool
) -> tuple[Tensor, list[Tensor]]:
    if rows.shape[0] == 0:
        return rows[:, :1].expand(0, states[0].shape[2] * (1 + bidirectional)).clone(), [
            state.clone() for state in states
        ]
    # A packed batch cannot hold an empty item, which keeps its initial state.
    items = lengths.nonzero()[:, 0]
    data, batch_sizes, order, ranks = ops.to_packed(rows, ragged()._offsets(lengths[items]))
    items = items[order]
    first = [state.index_select(1, items) for state in states]
    output, *last = func(data, batch_sizes, first if func is torch.lstm else first[0], params, *settings, bidirectional)
    finals = [state.to(new.dtype).index_copy(1, items, new) for state, new in zip(states, last, strict=True)]
    return ops.from_packed(output, batch_sizes, ranks)[0], finals
