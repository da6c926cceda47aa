"""Turns the arguments of a call into RaggedTensors, and keeps where their items were."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._private import is_compiling, tree_flatten
from ..tensor import RaggedTensor, masked_select, nested_tensor_from_padded
from ..tensor.number import sent_to
from .columns import Side, packed_side, padded_side, taken
from .containers import mapped
from .layout import Positions

Arguments = dict[str, Any]

IGNORED = -100
TOKENS = ("input_ids", "inputs_embeds")
SIGNALS = ("input_values", "input_features", "pixel_values", "pixel_values_videos", "visual_feats", "visual_embeds")
MAIN, DECODER, ENCODER = "", "decoder_", "encoder_"  # the prefixes of their arguments
_SEQUENCES = {
    MAIN: (*TOKENS, "input_values", "input_features", "encoder_outputs"),
    DECODER: ("decoder_input_ids", "decoder_inputs_embeds"),
    ENCODER: ("encoder_hidden_states",),
}
_LABELS = ("labels", "shift_labels")
_COLUMN_NUMBERS = ("start_positions", "end_positions", "mc_token_ids")
# A shape cannot tell what has something for each token, since another size may equal theirs by chance.
_PER_TOKEN = {
    *(
        *TOKENS,
        *_LABELS,
        "input_values",
        "input_features",
        "hidden_states",
        "outputs",
        "attention_mask",
        "position_ids",
    ),
    *("token_type_ids", "mm_token_type_ids", "task_type_ids", "global_attention_mask", "bbox", "langs"),
}
_PER_ITEM = {*_COLUMN_NUMBERS, "pixel_values", "pixel_mask", "next_sentence_label", "sentence_order_label", "mc_labels"}
# These say again where the items or the new tokens are.
_REDUNDANT = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "cache_position")


class Unserved(NotImplementedError):
    """A call that only the padded model can serve."""


class Unpadded(NamedTuple):
    arguments: Arguments
    sides: dict[str, Side]
    has_padding: bool
    has_holes: bool
    positions: Positions = "own"


def has_ragged(given: Arguments) -> bool:
    return any([isinstance(x, RaggedTensor) for x in given.values()])


def has_stock_forward(model: Any) -> bool:
    """Whether it is transformers' own code, which never compares one item with another."""
    is_replaced = getattr(model, "_had_own_forward", False) or getattr(model, "_loss_function", None) is not None
    return type(model).forward.__module__.startswith("transformers.") and not is_replaced


def sequences_in(model: Any, given: Arguments) -> dict[str, Tensor]:
    """For each side, a tensor whose first dims are its batch and its tokens."""
    found = {}
    for side, names in _SEQUENCES.items():
        if side == DECODER and side_of(model, "labels") == DECODER:
            names = (*names, "labels")
        values = [given[name][0] if name == "encoder_outputs" else given[name] for name in names if name in given]
        if values and isinstance(values[0], Tensor) and values[0].dim() >= 2:
            found[side] = values[0]
    return found


def side_of(model: Any, name: str) -> str | None:
    """The side whose tokens an argument may follow."""
    if name in _LABELS and "SequenceClassification" in type(model).__name__:
        return None
    if name.startswith(DECODER) or (name in _LABELS and model.config.is_encoder_decoder):
        return DECODER
    return ENCODER if name.startswith(ENCODER) and name != "encoder_outputs" else MAIN


def is_per_token(name: str) -> bool:
    return name.removeprefix(DECODER).removeprefix(ENCODER) in _PER_TOKEN


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With one wait for the GPU."""
    if is_compiling() or all([x.is_cpu for x in tensors.values()]):
        return tensors
    device = next(x.device for x in tensors.values() if not x.is_cpu)
    joined = torch.cat([x.flatten().to(device, non_blocking=True) for x in tensors.values()]).cpu()
    parts = joined.split([x.numel() for x in tensors.values()])
    return {name: part.view(x.shape) for (name, x), part in zip(tensors.items(), parts, strict=True)}


def _of_targets(model: Any, labels: Tensor, ids: Tensor | None) -> Tensor:
    """A target ends at its last label, unless the decoder is given more than the token of that label."""
    if labels.is_floating_point() or labels.dim() != 2 or (ids is not None and ids.shape != labels.shape):
        return torch.ones((labels if ids is None else ids).shape[:2], dtype=torch.bool, device=labels.device)
    wanted, padding = labels != IGNORED, getattr(model.config, "pad_token_id", None)
    if ids is not None:
        wanted = wanted | ((ids != (IGNORED if padding is None else padding)) & ~wanted.roll(1, 1))
    return (wanted.flip(1).cumsum(1).flip(1) > 0) | (torch.arange(labels.shape[1], device=labels.device) == 0)


def _masks(model: Any, given: Arguments, sequences: dict[str, Tensor], columns: int) -> dict[str, Tensor]:
    """All that must be read to find the items, as bool tensors. A cache holds the first ``columns``."""
    masks = {}
    for side in sequences:
        mask = given.get(f"{side}attention_mask")
        if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
            raise Unserved(f"an {side}attention_mask that is not (B, T)")
        if mask is not None:
            masks[side] = (mask.values() if isinstance(mask, RaggedTensor) else mask) != 0
    if "pixel_mask" in given and not isinstance(given["pixel_mask"], RaggedTensor):
        masks["pixels"] = given["pixel_mask"] != 0
    if has_ragged(sequences):
        return masks
    has_targets = "labels" in given and side_of(model, "labels") == DECODER and "decoder_inputs_embeds" not in given
    if has_targets and DECODER in sequences and DECODER not in masks:
        masks[DECODER] = _of_targets(model, given["labels"], given.get("decoder_input_ids"))
    positions = given.get("position_ids")
    if MAIN not in sequences or positions is None or positions.dim() != 2:
        return masks
    masks["counts columns"] = (positions == torch.arange(positions.shape[1], device=positions.device) + columns).all()
    if MAIN not in masks:
        steps = positions.diff(prepend=positions[:, :1] - 2).expand(sequences[MAIN].shape[0], -1)
        masks["begins"], masks["restarts"] = (
            steps != 1,
            ((steps < 0) | ((steps == 0) & (positions == positions.min()))).any(),
        )
    return masks


def _side(name: str, sequence: Tensor, masks: dict[str, Tensor], past: Any) -> Side | None:
    """``past`` has the columns that a cache holds. The mask of the side covers them too."""
    mask = masks.get(name)
    if isinstance(sequence, RaggedTensor):
        has_holes = mask is not None and not is_compiling() and not bool(mask.all())
        if has_holes and past is not None:
            raise Unserved("a cache and a ragged mask with a 0")
        return Side(sequence, has_holes=has_holes) if sequence.ragged_dim == 1 else None
    count, width = sequence.shape[:2]
    if name == MAIN and "begins" in masks and is_compiling():
        raise Unserved("position_ids without a mask, under the compiler")
    if name == MAIN and "begins" in masks and masks["restarts"] and past is None:
        return packed_side(masks["begins"], sequence.device)
    if mask is None:
        mask = torch.ones(count, width, dtype=torch.bool, device=sequence.device if is_compiling() else "cpu")
    if mask.shape[0] != count or (mask.shape[1] != width and (past is None or mask.shape[1] < width)):
        raise Unserved(f"an {name}attention_mask of shape {tuple(mask.shape)} for tokens of shape {(count, width)}")
    if count == 0 or width == 0:
        raise Unserved("no tokens")
    earlier = mask[:, : mask.shape[1] - width]
    side = padded_side(mask[:, earlier.shape[1] :], sequence.device)
    return side._replace(has_holes=True) if name in masks and past is not None and past.is_masked(earlier) else side


def _follows(x: Tensor, side: Side) -> bool:
    """Whether a dense tensor has something for each token."""
    if side.shape is None or isinstance(x, RaggedTensor) or x.dim() < 2:
        return False
    return x.shape[1] == side.shape[1] and (x.shape[0] == side.shape[0] or x.shape[0] == 1)


def _items_of(x: Tensor, side: Side) -> RaggedTensor:
    return taken(x.expand(*side.shape, *x.shape[2:]), side.items, side.firsts)


def _cropped(given: Arguments, real: Tensor) -> Arguments:
    """Images that are padded below and on the right."""
    heights, widths = real.any(2), real.any(1)
    sizes = torch.stack([heights.sum(1), widths.sum(1)], 1)
    rows, columns = (
        torch.arange(x.shape[1], device=x.device) < sizes[:, d, None] for d, x in enumerate((heights, widths))
    )
    if is_compiling() or not torch.equal(real, rows[:, :, None] & columns[:, None]):
        raise Unserved("a pixel_mask that is compiled, or that is no rectangle in the upper left corner")
    names = ("pixel_values", "pixel_mask")
    return {name: nested_tensor_from_padded(given[name], sizes) for name in names}


def _check_split(name: str, value: Any, count: int) -> None:
    """per_item splits every tensor on dim 0."""
    for x in tree_flatten(value)[0] if isinstance(value, (dict, list, tuple)) else [value]:
        is_shared = isinstance(x, Tensor) and x.dim() > 0 and x.shape[0] != count
        if is_shared or (isinstance(x, Tensor) and x is not value and name != "encoder_outputs"):
            raise Unserved(f"the argument {name}, which does not have the batch as its dim 0")
    if name.endswith("position_ids") and value.dim() > 2:
        raise Unserved(f"{name} of {value.dim()} dims")


def _check_known(model: Any, name: str, value: Any, sides: dict[str, Side]) -> None:
    """An argument that we do not know may follow the columns of the padded form, or name some of them."""
    if not isinstance(value, Tensor) or value.dim() == 0 or name in _PER_ITEM:
        return
    side = sides.get(MAIN)
    if name in _LABELS and side is not None and not has_stock_forward(model) and _follows(value, side):
        if value.is_floating_point() or value.shape[1] == getattr(model.config, "num_labels", None):
            raise Unserved("labels that may be for tokens or for classes")
    elif not is_per_token(name):
        has_moved = side is not None and side.firsts is not None and (is_compiling() or bool(side.firsts.any()))
        if value.dim() > 1 or has_moved:
            raise Unserved(f"the argument {name}")


def without_padding(model: Any, given: Arguments, past: Any, is_foreign: bool) -> Unpadded:
    """``past`` is None, or the layout of a cache that holds tokens. A foreign one was filled by the padded model."""
    sequences = sequences_in(model, given)
    if (
        "input_features" in given
        and "attention_mask" in given
        and sequences[MAIN].shape[:2] != given["attention_mask"].shape
    ):
        del sequences[MAIN]  # time is its last dim, as in Whisper, whose encoder takes one length only
    masks = _on_host(_masks(model, given, sequences, 0 if past is None else past.columns))
    cached = DECODER if DECODER in sequences else MAIN
    found = {name: _side(name, x, masks, past if name == cached else None) for name, x in sequences.items()}
    sides = {name: side for name, side in found.items() if side is not None}
    arguments = {name: value for name, value in given.items() if name not in _REDUNDANT}
    if "pixels" in masks and "pixel_values" in given and given["pixel_values"].shape[2:] == masks["pixels"].shape[1:]:
        arguments.update(_cropped(given, masks["pixels"]))
    tensors = [x for x in arguments.values() if isinstance(x, Tensor) and x.dim() > 0]
    is_ragged = has_ragged(given)
    is_packed = MAIN in sides and sides[MAIN].is_packed
    has_padding = is_ragged or is_packed or (is_compiling() and bool(masks))
    has_padding = has_padding or any([not bool(masks[name].all()) for name in (*sequences, "pixels") if name in masks])
    if is_foreign and not is_ragged and cached in masks and not masks[cached][:, : past.columns].all():
        raise Unserved("a cache that the padded model has filled")
    if not tensors or not (has_padding or (past is not None and not is_foreign)):
        return Unpadded(given, sides, False, False)

    positions: Positions = "given" if f"{cached}position_ids" in given else "own"
    if not is_compiling() and masks.get("counts columns", False):
        positions = "columns"
        if past is not None and past.positions == "own":  # the padded model would go on from its own count
            positions = "own"
            del arguments["position_ids"]
    for name, value in list(arguments.items()):
        if not is_ragged:
            _check_known(model, name, value, sides)
        side = sides.get(side_of(model, name))  # type: ignore[arg-type]
        if side is not None:
            arguments[name] = _argument(name, value, side, given.get(f"{side_of(model, name)}attention_mask"))
    if past is not None and cached in sides and f"{cached}attention_mask" in given:
        name, side = f"{cached}attention_mask", sides[cached]
        del arguments[name]
        if side.has_holes:
            kept = torch.cat([past.kept, side.kept], 1)
            arguments[name] = masked_select(masks[cached], kept).to(given[name].device, given[name].dtype)
    count = next(iter(sides.values())).items.shape[0] if sides else tensors[0].shape[0]
    for name, value in arguments.items():
        _check_split(name, value, count)
    return Unpadded(arguments, sides, True, any([side.has_holes for side in sides.values()]), positions)


def _argument(name: str, value: Any, side: Side, mask: Tensor | None) -> Any:
    if name == "encoder_outputs":
        return mapped(value, lambda _, x: _items_of(x, side) if _follows(x, side) and x.dim() == 3 else x)
    if not isinstance(value, Tensor):
        return value
    if name in _COLUMN_NUMBERS and side.firsts is not None:
        moved = value - sent_to(side.firsts, value.device).view(-1, *[1] * (value.dim() - 1))
        return moved.masked_fill((moved < 0) & (value >= 0), side.shape[1])  # past its end, an item ignores it
    if not is_per_token(name) or not _follows(value, side):
        return value
    if name in _LABELS and side.has_holes and mask is not None and not value.is_floating_point() and value.dim() == 2:
        value = value.masked_fill(mask[:, -value.shape[1] :] == 0, IGNORED)
    return _items_of(value, side)
