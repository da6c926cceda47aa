"""The rules that a time-first batch, and one with several ragged dims, share with the ordinary kind."""

from functools import partial
from typing import Any

from .. import saving
from ..layout import batch_first, time_first
from ..registry import MULTI_RULES, RULES, TIME_FIRST_RULES, Function, share, unsupported
from ..type import RaggedTensor
from . import autograd, conversion, joining, nn, pointwise, products, shape

_FOR_ALL_KINDS: list[Any] = [
    *(pointwise.pointwise, pointwise.in_place, pointwise.initialise, pointwise.where, pointwise.lookup),
    *(pointwise.fresh_like, pointwise.compare),
    *(conversion.convert, conversion.ask_values, conversion.nbytes, conversion.on_both_parts, conversion.values),
    *(conversion.to_padded_tensor, conversion.describe),
    *(shape.permute, shape.transpose, shape.movedim),
    *(function for function in RULES.values() if function.__module__ == autograd.__name__),
]
share(TIME_FIRST_RULES, _FOR_ALL_KINDS)
share(MULTI_RULES, [*_FOR_ALL_KINDS, shape.matrix_transpose, joining.cat, products.matmul, products.reversed_matmul])
share(MULTI_RULES, [saving.reduce, saving.deepcopy])


def _on_batch_first(rule: Function, func: Function, input: Any, *args: Any, **kwargs: Any) -> RaggedTensor:
    if not isinstance(input, RaggedTensor) or (
        rule is not nn.linear and rule is not nn.embedding and len(args[0]) > input.dim() - 2
    ):
        raise unsupported(func, "across the batch")
    return time_first(rule(func, batch_first(input), *args, **kwargs))


def _refuse(what: str, func: Function, *args: Any, **kwargs: Any) -> None:
    raise unsupported(func, what)


for _func, _rule in RULES.items():
    if _rule in (nn.linear, nn.embedding, nn.layer_norm, nn.rms_norm):
        TIME_FIRST_RULES[_func] = partial(_on_batch_first, _rule)
    TIME_FIRST_RULES.setdefault(_func, partial(_refuse, "with the batch as dim 1 (transpose it back first)"))
    MULTI_RULES.setdefault(_func, partial(_refuse, "with several ragged dims"))
