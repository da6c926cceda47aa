"""The functions behind nn.LSTM, nn.GRU and nn.RNN."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ..history import unwrap
from ..layout import like, listed, offsets_from
from ..registry import TIME_FIRST_RULES, Function, rule, unsupported
from ..type import RaggedTensor

NAMES = "lstm gru rnn_tanh rnn_relu"


@rule(NAMES)
@rule(NAMES, table=TIME_FIRST_RULES)
def recur(func: Function, input: Any, hx: Any, params: list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    *settings, bidirectional, batch_first = options
    if not isinstance(input, RaggedTensor) or input._dim != batch_first or input.dim() != 3:
        raise unsupported(func, "unless it is (B, T, D) with batch_first=True, or transposed to (T, B, D) without,")
    states, values, lengths = listed(hx), unwrap(input), input._offsets.diff()
    if values.shape[0] == 0:
        output = values[:, :1].expand(0, states[0].shape[2] * (1 + bidirectional))
        return like(input, output.clone()), *[state.clone() for state in states]
    # A packed batch cannot hold an empty item, which keeps its initial state.
    items = lengths.nonzero()[:, 0]
    data, batch_sizes, order, ranks = ops.to_packed(values, offsets_from(lengths[items]))
    items = items[order]
    first = [state.index_select(1, items) for state in states]
    output, *last = func(data, batch_sizes, first if func is torch.lstm else first[0], params, *settings, bidirectional)
    finals = [state.to(new.dtype).index_copy(1, items, new) for state, new in zip(states, last, strict=True)]
    return like(input, ops.from_packed(output, batch_sizes, ranks)[0]), *finals
