"""Random draws. They differ by item, and a group that runs again after a split gets the same ones."""

from typing import Any

import torch
from torch import Tensor

from .._private import as_plain_tensors, is_compiling
from ..tensor.aliasing import shared_by_items
from ..tensor.arguments import Args, Kwargs, leaves
from ..tensor.batch import Batch, is_ragged, wrap
from ..tensor.errors import Refused
from ..tensor.number import Items
from ..tensor.registry import Function, functions_named
from ..tensor.rules.creation import new_for_items
from ..tensor.structure import Structure

_FROM_SIZES = set(functions_named("rand randn randint"))
# Code may branch on these. Without the same draws in the next run, the rarer branch would be taken too seldom.
REPLAYED = _FROM_SIZES | set(
    functions_named(
        "randperm rand_like randn_like randint_like bernoulli binomial multinomial normal poisson gumbel_softmax "
        "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_ "
        "_standard_gamma _sample_dirichlet"
    )
)
_DROPOUTS = set(
    functions_named(
        "dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout "
        "native_dropout rrelu"
    )
)
_ATTENTION = torch.nn.functional.scaled_dot_product_attention, torch.nn.functional.multi_head_attention_forward
_INITIALISERS = {getattr(torch.nn.init, name) for name in ("uniform_", "normal_", "kaiming_uniform_")}
MAY_DRAW = REPLAYED | _DROPOUTS | _INITIALISERS | set(_ATTENTION) | set(functions_named("lstm gru rnn_tanh rnn_relu"))


def draws_for_each_item(func: Function, args: Args, kwargs: Kwargs) -> bool:
    """For a call in MAY_DRAW on tensors that the items share. A draw without dims is shared too, as in LayerDrop."""
    if func in _FROM_SIZES:
        sizes = kwargs.get("size", next((arg for arg in args if isinstance(arg, list | tuple)), args))
        return len(sizes) > 0
    if func in _DROPOUTS:
        return bool(kwargs.get("training", kwargs.get("train", args[-1] if len(args) > 2 else False)))
    if func is _ATTENTION[0]:
        return bool(kwargs.get("dropout_p", args[4] if len(args) > 4 else 0))
    if func is _ATTENTION[1]:
        return args[10] > 0 and kwargs.get("training", True)
    if func not in REPLAYED and func not in _INITIALISERS:  # a recurrent layer
        return args[-4] > 0 and args[-3]
    tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    return any(x.dim() > 0 for x in tensors) if tensors else True


def is_newly_seeded(generator: torch.Generator | None) -> bool:
    """If the function itself has seeded it, each item alone would get the same numbers."""
    if generator is None or is_compiling():
        return False
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return torch.equal(generator.get_state(), fresh.get_state())


def draw_from_sizes(func: Function, args: Args, kwargs: Kwargs, items: Items) -> Any:
    """Serves the draws that take no tensor. Gives NotImplemented for the others."""
    if func in _FROM_SIZES:
        return new_for_items(func, items, args, kwargs)
    structure = Structure(items, batch_dim=None)
    if func is torch.randperm:
        dtype, size = kwargs.get("dtype") or torch.int64, args[0] if args else kwargs["n"]
        options = {name: kwargs[name] for name in ("generator", "device") if name in kwargs}
        return wrap(torch.rand(items.count, size, dtype=torch.float64, **options).argsort(1).to(dtype), structure)
    if func is torch.normal and not any(isinstance(x, Tensor) for x in leaves((args, kwargs))):
        return new_for_items(func, items, args, kwargs)
    return NotImplemented


def with_own_input(args: Args, kwargs: Kwargs, items: Items) -> tuple[Args, Kwargs]:
    """The first tensor becomes each item's own, so that the call draws for each."""
    given = [*args, *kwargs.values()]
    place = next(i for i, x in enumerate(given) if isinstance(x, Tensor))
    given[place] = shared_by_items(given[place], items)
    return tuple(given[: len(args)]), dict(zip(kwargs, given[len(args) :], strict=True))


class Draws:
    """Those of one run. Each is a Batch, or a tensor that the items share."""

    def __init__(self) -> None:
        self.made: list[Any] = []
        self.to_repeat: list[Tensor] = []  # what an earlier run drew for these items

    def note(self, result: Any, run: Any) -> None:
        if self.to_repeat and (run.has_ended or (len(self.made) < len(self.to_repeat) and result.requires_grad)):
            raise Refused("per_item has split the batch after a random draw, and cannot repeat it for a backward pass.")
        if run.has_ended or is_compiling() or (is_ragged(result) and not result._structure.hidden):
            return
        with as_plain_tensors():
            if len(self.made) < len(self.to_repeat):
                copy = result, self.to_repeat[len(self.made)]
                run.on_items(Tensor.copy_, copy, {}) if is_ragged(result) else Tensor.copy_(*copy)
            if is_ragged(result):
                batch = Batch.of(result)
                self.made.append(batch.with_rows(batch.rows.detach().clone()))
            else:
                self.made.append(result.detach().clone())
