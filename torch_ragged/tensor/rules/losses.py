"""The losses of torch.nn.functional. They count real rows only. Inside per_item, each item has a loss of its own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ..._private import with_dropped_weight, with_rules
from ..arguments import has_numbers
from ..batch import Batch, is_ragged, widened_by_autocast
from ..blocks import sliced
from ..checks import expected, known, listed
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


def _among_own_rows(
    func: Function,
    input: Any,
    target: Any,
    dim: int,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **old_options: Any,
) -> Tensor:
    """The classes are the ragged ``dim``: each item chooses among its own rows."""
    is_soft = target.dim() == input.dim() and func is F.cross_entropy and target.is_floating_point()
    plain = weight is None and all(x is None for x in old_options.values()) and reduction in ("none", "mean", "sum")
    if not plain or not is_ragged(input) or not 0 <= label_smoothing <= 1:
        raise unsupported(func, "over a ragged dim with these options")
    with with_rules():
        if tuple(target.shape) != tuple(input.shape[: None if is_soft else dim]) or not (
            is_soft or target.dtype == torch.int64
        ):
            raise ValueError(
                f"{func.__name__}: a target of shape {tuple(target.shape)} does not fit {tuple(input.shape)}."
            )
        input = widened_by_autocast(input, on_cpu_too=True)
        logs = input.log_softmax(dim) if func is F.cross_entropy else input
        if is_soft:
            losses = -(logs * target).sum(dim)
            counted = torch.ones_like(losses, dtype=torch.bool)
        else:
            counted = target != ignore_index
            losses = -logs.gather(dim, (target * counted).unsqueeze(dim)).squeeze(dim)
        if label_smoothing:
            losses = (1 - label_smoothing) * losses - label_smoothing * logs.mean(dim)
        losses = losses.masked_fill(~counted, 0)
        return losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)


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
    if scores.structure.dims == (classes := min(scores.dim() - 1, 1),) and scores.dim() <= 2:
        return _among_own_rows(func, input, target, classes, **kwargs)
    if scores.dim() < 2 or not scores.is_dense(1):
        raise unsupported(
            func, "with several dims beside ragged classes (pass logits.transpose(1, 2), or view(-1, classes))"
        )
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


def _cut_to(batch: Batch, dim: int, lengths: Any, name: str) -> Batch:
    """The first ``lengths`` places of each item, which may be numbers, a tensor or each item's own length."""
    batch, items = batch.widened(dim), batch.structure.items
    own, parts = batch.structure.length(dim), listed(lengths)
    if len(parts) == 1 and type(parts[0]) is Length:
        wanted = parts[0]
    else:
        if has_numbers(lengths) or (is_ragged(lengths) and not items.hidden):
            raise unsupported("ctc_loss", f"with these {name}")
        each = Batch.of(lengths).rows if is_ragged(lengths) else torch.as_tensor(lengths)
        each = each.expand(items.count, *each.shape) if items.hidden and not is_ragged(lengths) else each
        if each.is_floating_point() or not expected(each.numel() == items.count):
            raise RuntimeError(f"ctc_loss: {name} must hold an integer for each of the {items.count} items.")
        wanted = Length.of_sizes(items, each.flatten().long().clone())
    each = wanted.on(own.each.device)
    own.require((each >= 0) & (each <= own.each), f"ctc_loss: {name} must be from 0 to each item's length")
    return batch if wanted.is_same(own) else sliced(batch, dim, 0, wanted)


def _labels(targets: Any, lengths: Any, like: Structure) -> Batch:
    """As a batch of vectors."""
    if is_ragged(targets) or like.hidden or targets.dim() == 2:
        batch = Batch.of(targets) if is_ragged(targets) else Batch.of_dense(targets, like)
        if batch.structure.batch_dim or batch.dim() > 2 or (like.hidden and batch.dim() == 2 and batch.size(0) != 1):
            raise unsupported("ctc_loss", f"with targets of shape {tuple(targets.shape)}")
        batch = batch.squeezed([0]) if like.hidden and batch.dim() == 2 else batch
        return _cut_to(batch, batch.dim() - 1, lengths, "target_lengths")
    each = torch.as_tensor(lengths).flatten()  # the targets lie end to end, which the operator checks
    return Batch(targets, Structure(like.items, (Length.of_sizes(like.items, each, None, targets.shape[0]),), (1,)))


@rule("", F.ctc_loss, takes_lengths=True)
def ctc_loss(
    func: Function,
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """For ``(T, B, classes)`` as in torch, and for ``(B, T, classes)``."""
    options = blank, reduction, zero_infinity
    if not is_ragged(log_probs):
        if not is_ragged(targets) or targets._structure.hidden or has_numbers((input_lengths, target_lengths)):
            raise unsupported(func, "of dense log_probs")
        labels = _labels(targets, target_lengths, targets._structure)
        return func(log_probs, labels.rows, input_lengths, target_lengths, *options)
    scores, structure = Batch.of(log_probs), log_probs._structure
    has_batch_dim = scores.dim() == 3
    if structure.hidden and has_batch_dim and scores.is_dense(1) and known(scores.size(1) == 1):
        scores = scores.squeezed([1])
    if scores.item().dim() != 2 or scores.item().structure.dims not in ((), (0,)) or structure.batch_dim == 2:
        raise unsupported(func, f"of shape {tuple(log_probs.shape)}")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"ctc_loss: {reduction} is not a valid value for reduction.")
    scores, labels = (
        _cut_to(scores.item(), 0, input_lengths, "input_lengths"),
        _labels(targets, target_lengths, structure),
    )
    rows = widened_by_autocast(scores.rows, on_cpu_too=True)
    offsets = labels.structure.offsets(rows.device)
    losses = ops.ctc_loss(rows, scores.offsets(), labels.rows.to(rows.device), offsets, blank, zero_infinity)
    if reduction == "mean":
        losses = losses / offsets.diff().clamp_min(1)
    if not structure.hidden:
        return losses if reduction == "none" else getattr(losses, reduction)()
    rows = losses[:, None] if reduction == "none" and has_batch_dim else losses
    return Batch(rows, Structure(structure.items, batch_dim=None)).result()
