"""Lets the Trainer evaluate on ragged batches. It collects predictions as padded arrays, so it gets padded batches."""

import functools
from typing import Any

import transformers

from ..tensor import RaggedTensor
from .forward import is_unpadded
from .inputs import IGNORED, Arguments, has_ragged

_MASKS = {
    **dict.fromkeys(("input_ids", "inputs_embeds", "input_values", "input_features"), "attention_mask"),
    "decoder_input_ids": "decoder_attention_mask",
    "pixel_values": "pixel_mask",
}


def padded_batch(model: Any, batch: Arguments) -> Arguments:
    """With the masks by which unpad finds the items again."""
    fillers = {"input_ids": getattr(model.config, "pad_token_id", None), "labels": IGNORED, "shift_labels": IGNORED}
    result = dict(batch)
    for name, x in batch.items():
        if isinstance(x, RaggedTensor):
            result[name] = x.to_padded_tensor(fillers.get(name) or 0)
            if name in _MASKS and batch.get(_MASKS[name]) is None:
                result[_MASKS[name]] = (~x.padding_mask()).long()
    return result


@functools.cache
def evaluate_on_padded_batches() -> None:
    """It changes nothing but the RaggedTensors that go to an unpadded model in evaluation."""
    prepare = transformers.Trainer._prepare_inputs

    @functools.wraps(prepare)
    def prepared(trainer: Any, inputs: Any) -> Any:
        inputs, model = prepare(trainer, inputs), trainer.model
        if model.training or not has_ragged(inputs):
            return inputs
        unpadded = next(filter(is_unpadded, model.modules()), None)
        return inputs if unpadded is None else padded_batch(unpadded, inputs)

    transformers.Trainer._prepare_inputs = prepared
