"""Makes torch's losses inside per_item give each item's share of the batch's loss, so that their mean is that loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._private import is_compiling, without_modes
from ..tensor.arguments import Args, Kwargs
from ..tensor.batch import Batch, is_ragged
from ..tensor.errors import Refused
from ..tensor.number import Number
from ..tensor.registry import Function, functions_named

_OF_CLASSES = {F.cross_entropy, F.nll_loss}
LOSSES = {
    *_OF_CLASSES,
    *functions_named("l1_loss mse_loss smooth_l1_loss huber_loss binary_cross_entropy"),
    *(F.binary_cross_entropy_with_logits, F.ctc_loss),
}
_IGNORED = -100


class LossShares:
    """A mean divides by a count over all items. If the batch splits, a first pass finds those counts."""

    def __init__(self) -> None:
        self.counts: list[Tensor] = []  # of this run, for each mean
        self.totals: list[Tensor] | None = None
        self.has_split = False

    def start_run(self) -> list[Tensor]:
        """The list that the function must return."""
        self.counts = []
        return self.counts

    def needs_totals(self, counts: list[Tensor]) -> bool:
        """Whether the function must run again, given the ``counts`` that it has returned."""
        if self.has_split and any((each != each[0]).any() for each in counts):
            self.totals = [each.sum() for each in counts]
        return self.totals is not None

    def share(self, run: Any, func: Function, args: Args, kwargs: Kwargs) -> Tensor:
        reduction, items = kwargs.get("reduction", "mean"), run.call.count
        if is_compiling() and not run.is_whole_batch:
            raise Refused("A graph cannot give the loss of a batch whose items take different branches.")
        if func is F.ctc_loss:
            return func(*args, **kwargs | {"reduction": "none"}).sum() * items
        scores, target = args[:2]
        has_classes = func in _OF_CLASSES and not target.is_floating_point()
        if has_classes and isinstance(kwargs.get("ignore_index"), Number):
            target = target.masked_fill(target == kwargs["ignore_index"], _IGNORED)
            kwargs = kwargs | {"ignore_index": _IGNORED}
        losses = func(scores, target, *args[2:], **kwargs | {"reduction": "none"})
        total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        if reduction == "sum":
            return (total * items).to(losses.dtype)
        counted = target != kwargs.get("ignore_index", _IGNORED) if has_classes else torch.ones_like(losses)
        if has_classes and kwargs.get("weight") is not None:
            counted = kwargs["weight"][target * counted] * counted
        return (total / self._per_item(run, counted.sum(dtype=total.dtype))).to(losses.dtype)

    def _per_item(self, run: Any, count: Tensor) -> Tensor:
        """The mean of ``count`` over all items."""
        self.counts.append(count)
        self.has_split = self.has_split or not run.is_whole_batch
        if self.totals is not None:
            return self.totals[len(self.counts) - 1] / run.call.count
        if not run.is_whole_batch or not is_ragged(count):
            return count
        with without_modes():
            return Batch.of(count).rows.mean()


def has_share(func: Function, args: Args, kwargs: Kwargs) -> bool:
    is_plain = len(args) >= 2 and all(kwargs.get(name) is None for name in ("size_average", "reduce"))
    divides_by_weight = func in (F.l1_loss, F.mse_loss) and kwargs.get("weight") is not None
    reductions = ("sum",) if func is F.ctc_loss else ("mean", "sum")  # its mean is over the items already
    return is_plain and not divides_by_weight and kwargs.get("reduction") in reductions
