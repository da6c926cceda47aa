"""The losses of torch.nn.functional. They count real rows only."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..history import wrap
from ..layout import from_rows, leading, like, max_length, on_all_rows, operand, rows_of
from ..registry import Function, rule, unsupported
from ..type import RaggedTensor
from .shape import unsqueeze


def _whole(x: RaggedTensor, other: Any) -> Any:
    """Like ``operand``, but with a row for each row, since a loss does not broadcast."""
    values = operand(x, other)
    if not isinstance(values, Tensor) or isinstance(other, RaggedTensor) or values.dim() < x.dim() - x._dim:
        return values
    return on_all_rows(x, values)


@rule(
    "",
    *(
        F.l1_loss,
        F.mse_loss,
        F.smooth_l1_loss,
        F.huber_loss,
        F.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
    ),
    *(
        F.poisson_nll_loss,
        F.gaussian_nll_loss,
        F.hinge_embedding_loss,
        F.margin_ranking_loss,
        F.soft_margin_loss,
        F.kl_div,
    ),
)
def elementwise(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    x = leading([*args, *kwargs.values()])
    if func is F.gaussian_nll_loss and isinstance(variance := args[2], Tensor) and variance.dim() == x.dim() - 1:
        args = (
            *args[:2],
            unsqueeze(func, variance, -1) if isinstance(variance, RaggedTensor) else variance[..., None],
            *args[3:],
        )
    per_item = kwargs.get("reduction") == "batchmean"
    kwargs = {name: _whole(x, value) for name, value in kwargs.items()} | ({"reduction": "sum"} if per_item else {})
    loss = func(*[_whole(x, value) for value in args], **kwargs)
    return like(x, loss) if loss.dim() > 0 else loss / x.shape[0] if per_item else loss


@rule("", F.cross_entropy, F.nll_loss)
def classification(func: Function, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The classes are dim 1, as for dense input, so each row is a sample."""
    if not isinstance(input, RaggedTensor):
        if not isinstance(target, RaggedTensor):
            raise unsupported(func, "with ragged weights")
        model = target if target.dim() == input.dim() else unsqueeze(func, target, 1)
        input = like(model, _whole(model, input))
    if input._dim == 1:
        raise unsupported(func, "with the ragged dim as classes (pass logits.transpose(1, 2), or view(-1, classes))")
    labels = (
        input
        if target.dim() == input.dim()
        else wrap(input._data[0], input._offsets, max_length(input), input._dim - 1)
    )
    loss = func(rows_of(input), _whole(labels, target).movedim(labels._dim - 1, 0), *args, **kwargs)
    return (
        loss
        if loss.dim() == 0
        else wrap(loss.movedim(0, input._dim - 2), input._offsets, max_length(input), input._dim - 1)
    )


@rule(
    "pairwise_distance",
    *(F.cosine_embedding_loss, F.triplet_margin_loss, F.triplet_margin_with_distance_loss),
    *(F.multi_margin_loss, F.multilabel_margin_loss, F.multilabel_soft_margin_loss),
)
def of_vectors(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    """For ``(B, T, D)``: each row is one sample. Per-sample arguments are ``(B, T)``."""
    x = args[0] if args else kwargs.get("x1")
    if not isinstance(x, RaggedTensor) or x.dim() != 3 or x._dim != 1:
        raise unsupported(func, "unless the first argument is ragged and (B, T, D)")
    samples = x.positions()
    labelled = func in (F.cosine_embedding_loss, F.multi_margin_loss)

    def on_rows(a: Any) -> Any:
        return _whole(samples if labelled and isinstance(a, Tensor) and a.dim() == 2 else x, a)

    loss = func(*map(on_rows, args), **{name: on_rows(a) for name, a in kwargs.items()})
    return loss if loss.dim() == 0 else from_rows(x, loss)


@rule("", F.ctc_loss)
def ctc_loss(func: Function, log_probs: Tensor, targets: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Ragged targets are the concatenated form that the function takes anyway."""
    if isinstance(log_probs, RaggedTensor):
        raise unsupported(func, "with ragged log_probs, which it takes time first,")
    return func(log_probs, rows_of(targets), *args, **kwargs)
