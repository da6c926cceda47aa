"""The losses of torch.nn.functional. They count real rows only. Inside per_item, each item has a loss of its own."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..._private import with_dropped_weight
from ..batch import Batch, is_ragged
from ..checks import expected
from ..errors import unsupported
from ..length import Length
from ..operands import Frame
from ..registry import Function, rule
from ..structure import Structure
from .nn import channels_second
from .reductions import reduce_to_batch


def _reduction(func: Function, structure: Structure, kwargs: dict[str, Any]) -> str | None:
    """Inside per_item, takes the reduction out of torch's hands."""
    if not structure.hidden or kwargs.get("reduction") == "none":
        return None
    if kwargs.get("size_average") is not None or kwargs.get("reduce") is not None:
        raise unsupported(func, "with size_average or reduce")
    reduction, kwargs["reduction"] = kwargs.get("reduction", "mean"), "none"
    if reduction not in ("mean", "sum"):
        raise unsupported(func, f"with reduction {reduction!r}")
    return reduction


def _of_each_item(name: str, losses: Batch) -> Batch:
    losses = losses if losses.dim() else losses.unsqueezed(0)
    return reduce_to_batch(name, losses, list(range(losses.dim())))


def _finished(loss: Tensor, structure: Structure, reduction: str | None) -> Tensor:
    if loss.dim() == 0:
        return loss
    losses = Batch(loss, structure)
    return (losses if reduction is None else _of_each_item(reduction, losses)).result()


def _whole(frame: Frame, other: Any) -> Any:
    """With a row for each row, since a loss does not broadcast. A weight for the last dims stays as it is."""
    is_weight = (
        isinstance(other, Tensor) and not is_ragged(other) and other.dim() <= frame.rank - frame.structure.leading
    )
    return other if is_weight and frame.structure.dims else frame.all_rows_of(other)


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
    kwargs = with_dropped_weight(kwargs) if func is F.l1_loss else kwargs
    if func is F.gaussian_nll_loss and isinstance(variance := args[2], Tensor) and variance.dim() == args[0].dim() - 1:
        variance = (
            Batch.of(variance).unsqueezed(variance.dim()).result() if is_ragged(variance) else variance[..., None]
        )
        args = (*args[:2], variance, *args[3:])
    frame = Frame.common([*args, *kwargs.values()])
    divides_by_weight = func in (F.l1_loss, F.mse_loss) and kwargs.get("weight") is not None
    if frame.structure.hidden and divides_by_weight:
        raise unsupported(func, "with a weight")
    reduction = _reduction(func, frame.structure, kwargs)
    by_items = kwargs.get("reduction") == "batchmean"
    kwargs = {name: _whole(frame, value) for name, value in kwargs.items()} | ({"reduction": "sum"} if by_items else {})
    loss = func(*[_whole(frame, value) for value in args], **kwargs)
    return loss / frame.structure.items.count if by_items else _finished(loss, frame.structure, reduction)


def _fits(target: Any, sizes: list[Any]) -> bool:
    """Unlike an operand, a target does not broadcast."""
    given = target._structure.sizes(target._rows) if is_ragged(target) else target.shape
    return len(given) == len(sizes) and all(
        type(a) is Length or type(b) is Length or expected(a == b) for a, b in zip(given, sizes, strict=True)
    )


@rule("", F.cross_entropy, F.nll_loss)
def classification(func: Function, input: Any, target: Any, **kwargs: Any) -> Tensor:
    """The classes are dim 1, as for dense input, so each row is a sample."""
    if is_ragged(kwargs.get("weight")):
        raise unsupported(func, "with ragged weights")
    is_soft = target.dim() == input.dim()
    if is_ragged(input):
        scores = Batch.of(input)
    else:
        model = Batch.of(target) if is_soft else Batch.of(target).unsqueezed(1)
        scores = model.with_rows(Frame.of(model).all_rows_of(input))
    if scores.dim() < 2 or not scores.is_dense(1):
        raise unsupported(func, "with the ragged dim as classes (pass logits.transpose(1, 2), or view(-1, classes))")
    samples, sizes = scores.structure.removed([1]), scores.sizes()
    if not _fits(target, sizes if is_soft else [sizes[0], *sizes[2:]]):
        raise ValueError(f"{func.__name__}: a target of shape {tuple(target.shape)} does not fit {tuple(input.shape)}.")
    if is_soft:
        labels = channels_second(func, scores.with_rows(Frame.of(scores).all_rows_of(target)))
    else:
        labels = Frame(samples, scores.dim() - 1).all_rows_of(target)
    reduction = _reduction(func, samples, kwargs)
    rows = channels_second(func, scores)
    loss = func(rows if rows.dim() == 2 else rows.contiguous(), labels, **kwargs)
    if reduction != "mean" or is_soft:
        return _finished(loss, samples, reduction)
    counted, weight = labels != kwargs.get("ignore_index", -100), kwargs.get("weight")
    shares = counted.float() if weight is None else weight[labels * counted] * counted
    total, share = (_of_each_item("sum", Batch(rows, samples)) for rows in (loss, shares))
    return total.results((total.rows / share.rows).to(loss.dtype))


@rule(
    "pairwise_distance",
    *(F.cosine_embedding_loss, F.triplet_margin_loss, F.triplet_margin_with_distance_loss),
    *(F.multi_margin_loss, F.multilabel_margin_loss, F.multilabel_soft_margin_loss),
)
def of_vectors(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    """For ``(B, T, D)``: each row is one sample. Per-sample arguments are ``(B, T)``."""
    x: Any = args[0] if args else kwargs.get("x1")
    if not is_ragged(x) or x.dim() != 3 or x._structure.special_dims != [0, 1] or x._structure.hidden:
        raise unsupported(func, "unless the first argument is ragged and (B, T, D)")
    labelled = func in (F.cosine_embedding_loss, F.multi_margin_loss)

    def on_rows(a: Any) -> Any:
        return _whole(Frame(x._structure, 2 if labelled and isinstance(a, Tensor) and a.dim() == 2 else 3), a)

    return _finished(func(*map(on_rows, args), **{name: on_rows(a) for name, a in kwargs.items()}), x._structure, None)


@rule("", F.ctc_loss)
def ctc_loss(func: Function, log_probs: Tensor, targets: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Ragged targets are the concatenated form that the function takes anyway."""
    if is_ragged(log_probs) or not is_ragged(targets) or targets._structure.hidden:
        raise unsupported(func, "with ragged log_probs, which it takes time first,")
    return func(log_probs, Batch.of(targets).rows, *args, **kwargs)
