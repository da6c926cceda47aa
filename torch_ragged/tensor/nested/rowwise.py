"""Functions that never join two items of the level below: elementwise ones, and layers on the last dims."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._private import with_dropped_weight
from ..arguments import leaves, mapped
from ..levels import below, covered, has_levels, not_for_levels
from ..registry import Function
from ..rules import creation, dtypes, losses, pointwise, questions
from ..sizes import LowerLength, given_sizes, ordinary
from .across import merged
from .table import call, model_of, nested_rule, on_level_below


@nested_rule("where", like=(pointwise.pointwise, pointwise.in_place, pointwise.comparison))
def elementwise(func: Function, *args: Any, **kwargs: Any) -> Any:
    return on_level_below(func, args, kwargs, broadcasts=True)


@nested_rule(
    "linear embedding one_hot layer_norm rms_norm isin bucketize pin_memory",
    F.embedding_bag,
    like=(creation.new_like, dtypes.complex_view, pointwise.initialise),
)
def layer(func: Function, *args: Any, **kwargs: Any) -> Any:
    # These two look at all rows, and would show one item the others.
    counts = kwargs.get("scale_grad_by_freq") or (func is torch.embedding and any(args[3:4]))
    finds_classes = func is F.one_hot and (*args[1:], *kwargs.values(), -1)[0] == -1
    if (counts or finds_classes) and model_of(args, kwargs)._structure.hidden:
        raise not_for_levels(func, "with scale_grad_by_freq, or without num_classes,")
    return on_level_below(func, args, kwargs)


@nested_rule("matmul __matmul__ __rmatmul__ scaled_dot_product_attention", torch.linalg.matmul)
def product(func: Function, *args: Any, **kwargs: Any) -> Any:
    """The last two dims are the matrices."""
    model = model_of(args, kwargs)
    is_batched = model.dim() - model._structure.dim >= 3
    others = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor) and not has_levels(x)]
    if not is_batched or not all(x.dim() > 1 or func.__name__ != "scaled_dot_product_attention" for x in others):
        raise not_for_levels(func, "on the outer level")
    return on_level_below(func, args, kwargs, broadcasts=True)


@nested_rule("contiguous")
def contiguous(func: Function, input: Any, **options: Any) -> Any:
    """A dense slice would have gaps, and be copied."""
    return on_level_below(func, (input if input._source is None else call(torch.clone, input),), options)


def _new_with_levels(func: Function, input: Any, sizes: list[Any], *args: Any, **kwargs: Any) -> Any:
    levels = input._structure
    first, own = sizes[: levels.dim + 1], levels.sizes(input._rows)
    if first[-1] is not own[levels.dim] or not all(map(operator.eq, first[:-1], own)):
        raise not_for_levels(func, "with sizes that do not start as its shape does")
    return on_level_below(func, (input, [levels.outer.total, *sizes[len(first) :]], *args), kwargs)


@nested_rule("as_tensor", like=(dtypes.convert, creation.new_from))
def convert(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Of another tensor, these use only the dtype and the device."""
    args, kwargs = mapped(lambda x: getattr(x, "_rows", x), (args, kwargs))
    if has_levels(input) and not func.__name__.startswith("new_"):
        return on_level_below(func, (input, *args), kwargs)
    if has_levels(input) and any(type(size) is LowerLength for size in map(ordinary, leaves(args))):
        is_one_list = isinstance(args[0], list | tuple)
        return _new_with_levels(
            func, input, given_sizes(args[:1] if is_one_list else args, {}), *args[1:] * is_one_list, **kwargs
        )
    if has_levels(input):  # a new tensor may take the lengths of the outer level
        input = covered(input._rows.new_empty(input._structure.outer.total), input._structure.outer)
    return call(func, input, *args, **kwargs)


@nested_rule("", like=(losses.elementwise,))
def loss(func: Function, *args: Any, **kwargs: Any) -> Any:
    kwargs = with_dropped_weight(kwargs) if func is F.l1_loss else kwargs
    if kwargs.get("reduction") == "none" and kwargs.get("reduce") is None and kwargs.get("size_average") is None:
        return elementwise(func, *args, **kwargs)
    model = model_of(args, kwargs)
    if kwargs.get("reduce") is False:
        raise not_for_levels(func, "with reduce=False")

    def whole(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return merged(func, call(torch.where, call(torch.ones_like, model, dtype=torch.bool), x, x))

    args, kwargs = mapped(whole, (args, kwargs))
    return call(func, *args, **kwargs)


@nested_rule("numel nelement", like=(questions.only_value,))
def question(func: Function, input: Any) -> Any:
    return call(func, merged(func, input) if input._structure.hidden else below(input))


@nested_rule("is_contiguous")
def is_contiguous(func: Function, input: Any, *args: Any, **kwargs: Any) -> bool:
    return call(func, below(input), *args, **kwargs)


@nested_rule("equal allclose")
def compare(func: Function, input: Any, other: Any, *args: Any, **kwargs: Any) -> bool:
    if not has_levels(input) or not has_levels(other) or input._structure.hidden:
        raise not_for_levels(func, "with a tensor without them, or inside per_item,")
    if func.__name__ == "equal" and not input._structure.outer.count.is_same(other._structure.outer.count):
        return False
    return on_level_below(func, (input, other, *args), kwargs)
