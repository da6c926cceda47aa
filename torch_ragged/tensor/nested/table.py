"""Which rule serves a call on a batch with nested levels, and how such a rule calls the level below."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._extension import _C
from .. import rules, saving
from ..aliasing import note_write
from ..arguments import PLAIN_OPTIONS, Args, Kwargs, leaves, mapped, written_by
from ..batch import plain
from ..checks import expected
from ..dispatch import apply_rule, with_usual_names
from ..errors import Unsupported
from ..levels import below, covered, for_level_below, has_levels, not_for_levels
from ..number import Number
from ..operands import Frame
from ..registry import RULES, Function, Rule, functions_named, step
from ..sizes import LowerLength, of_level_below
from ..type import NestedRaggedTensor, RaggedTensor, ragged_dim

NESTED_RULES: dict[Function, Function] = {}
_PARAMETERS = PLAIN_OPTIONS | {Tensor, Parameter}
_questions = rules.questions
# These ordinary rules need only the rows, and whatever structure they have.
_FOR_ANY_STRUCTURE = {
    *(_questions.size, _questions.length, _questions.layout, _questions.ask_wrapper, _questions.ask_rows),
    *(_questions.ask_about_memory, _questions.refuse, saving.reduce, saving.deepcopy, rules.printing.describe),
    *[rule for rule in RULES.values() if rule.__module__ == rules.autograd.__name__],
}


def nested_rule(names: str, *others: Function, like: tuple[Function, ...] = ()) -> Callable[[Rule], Rule]:
    """For the functions with these names, for ``others``, and for those that the ordinary rules ``like`` serve."""

    def register(function: Rule) -> Rule:
        alike = [func for func, rule in RULES.items() if rule in like]
        NESTED_RULES.update(dict.fromkeys([*alike, *functions_named(names), *others], function))
        return function

    return register


@step("nested")
def apply_nested_rule(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if func is ragged_dim or RULES.get(func) in _FOR_ANY_STRUCTURE:
        return apply_rule(func, args, kwargs)
    if func in NESTED_RULES:
        return NESTED_RULES[func](func, *args, **with_usual_names(kwargs))
    if func in RULES or sum(isinstance(x, Tensor) for x in leaves((args, kwargs))) > 1:
        raise not_for_levels(func)
    try:
        return func(*args, **kwargs)  # a question such as is_cuda, or else it raises further down
    except Unsupported:
        raise not_for_levels(func) from None


def call(func: Function, *args: Any, **kwargs: Any) -> Any:
    """``func`` by its rule, whatever the arguments are."""
    kinds = set(map(type, leaves((args, kwargs) if kwargs else args)))
    if NestedRaggedTensor in kinds:
        return apply_nested_rule(func, args, kwargs)
    return apply_rule(func, args, kwargs) if RaggedTensor in kinds else func(*args, **kwargs)


def model_of(args: Args, kwargs: Kwargs) -> Any:
    """The argument with nested levels that has the most dims."""
    if _is_only_batch(args, kwargs, _PARAMETERS):
        return args[0]
    return max(filter(has_levels, leaves((args, kwargs))), key=Tensor.dim)


def _is_only_batch(args: Args, kwargs: Kwargs, others: frozenset[type]) -> bool:
    """Whether the first argument is, and the rest are of the ``others``. Most calls are so, and need no search."""
    return len(args) > 0 and has_levels(args[0]) and others.issuperset(map(type, (*args[1:], *kwargs.values())))


def on_level_below(func: Function, args: Args, kwargs: Kwargs, broadcasts: bool = False) -> Any:
    """Calls ``func`` with the level below in the place of each batch, and puts the outer level on its results.

    If it ``broadcasts``, the other tensors are operands. Else they are parameters, which all items share.
    """
    model, written = model_of(args, kwargs), written_by(func, args, kwargs)
    if not all(map(has_levels, written)):
        raise not_for_levels(func, "into a tensor without them")
    batches = {id(model): (model, below(model))}  # each with its level below

    def lowered(x: Any) -> Any:
        if isinstance(x, Number):
            return _for_each_part(x, model) if broadcasts and type(x) is not LowerLength else of_level_below(x)
        if not isinstance(x, Tensor) or not (broadcasts or isinstance(x, RaggedTensor)):
            return plain(x)
        if x.dim() > model.dim() or not (broadcasts or has_levels(x)):
            raise not_for_levels(func, "with an operand of more dims, or with parameters that differ by item,")
        if id(x) in batches:
            return batches[id(x)][1]
        lower = for_level_below(x, model._structure, model.dim() if broadcasts else x.dim())
        return batches.setdefault(id(x), (x, lower))[1] if has_levels(x) else plain(lower)

    def raised(part: Any) -> Any:
        if not isinstance(part, Tensor):
            return part
        for x, lower in batches.values():
            if lower is part:
                return x
        is_first = part.dim() > 0 and (not isinstance(part, RaggedTensor) or part._structure.batch_dim == 0)
        if not is_first or not expected(part.shape[0] == model._structure.outer.total):
            raise not_for_levels(func, "across the items of the level below")
        return covered(part, model._structure.outer)

    if _is_only_batch(args, kwargs, PLAIN_OPTIONS if broadcasts else _PARAMETERS):
        lower = batches[id(model)][1]
        result = (apply_nested_rule if has_levels(lower) else apply_rule)(func, (lower, *args[1:]), kwargs)
    else:
        args, kwargs = mapped(lowered, (args, kwargs))
        result = call(func, *args, **kwargs)
    for x in written:
        _after_write(*batches[id(x)])
    return mapped(raised, result)


def _for_each_part(number: Number, model: Any) -> Tensor:
    """A number that differs by item, as an operand for the level below."""
    dtype, levels = torch.result_type(model._rows, 0.0 if isinstance(number, float) else 0), model._structure
    each = Frame(levels.outer, levels.dim + 1).rows_of_length(number, model.device)
    return each.to(dtype).view(-1, *[1] * (model.dim() - levels.dim - 1))


def _after_write(x: Any, lower: Any) -> None:
    if x._source is None:
        note_write(x)
    elif lower._rows is not x._rows:
        x._rows = lower._rows
        _C.follow_rows(x)
