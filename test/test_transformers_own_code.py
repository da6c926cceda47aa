"""unpad on models that hold a user's own code: heads, losses, hooks and layers."""

import copy
import functools

import pytest
import torch
import transformers as hf
from hugging_face import LM, alone, close, items_of, padded, tiny
from torch import nn

import torch_ragged as nested
from torch_ragged.transformers import unpad

SEQUENCES = "AutoModelForSequenceClassification"


class Contrastive(hf.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = hf.BertModel(config)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, counts=False):
        states = self.bert(input_ids, attention_mask).last_hidden_state
        if counts:  # which a RaggedTensor refuses
            return states * torch.arange(states.shape[1])[:, None]
        pooled = (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        return nn.functional.cross_entropy(pooled[:2] @ pooled[2:].T, torch.arange(2)), states.mean(1)


@pytest.mark.filterwarnings("ignore:per_item")  # it loops or splits
def test_a_head_of_ones_own_sees_the_whole_batch():
    plain, items = Contrastive(tiny("bert").config).double().eval(), items_of()
    model, inputs = unpad(copy.deepcopy(plain)), padded(items)
    with pytest.raises(IndexError):  # which must not change how later calls run
        model(inputs["input_ids"] + 100, inputs["attention_mask"])
    loss, means = model(**inputs)
    close((loss, means), (plain(**inputs)[0], torch.cat([x[0].mean(1) for x in alone(plain.bert, items)])))
    real = inputs["attention_mask"].bool()
    expected = plain(**inputs, counts=True)[real]
    close(model(**inputs, counts=True)[real], expected)
    close(model(nested.nested_tensor(items), counts=True).values(), expected)


class Similar(hf.BertModel):
    def forward(self, input_ids, attention_mask=None, joins=False):
        states, pooled = super().forward(input_ids, attention_mask)[:2]
        return states[attention_mask.bool()] if joins else pooled @ pooled.T


@pytest.mark.filterwarnings("ignore:per_item")  # it loops or splits
def test_a_forward_that_compares_items_never_runs_on_one():
    plain, inputs = Similar(tiny("bert").config).eval(), padded(items_of())
    close(unpad(copy.deepcopy(plain))(**inputs), plain(**inputs))
    close(unpad(copy.deepcopy(plain))(**inputs, joins=True), plain(**inputs, joins=True))
    with pytest.raises(NotImplementedError, match="may compare the items"):
        unpad(plain)(nested.nested_tensor(items_of()))
    plain, labels = tiny("llama", LM), inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    plain.loss_function = lambda logits, labels, **_: (logits[..., 0] * (labels > 0)).sum() / (labels > 0).sum()
    close(unpad(copy.deepcopy(plain))(**inputs, labels=labels).loss, plain(**inputs, labels=labels).loss)
    plain = tiny("bert", SEQUENCES)
    plain.forward = functools.partial(lambda self, **inputs: self.bert(**inputs)[1].softmax(0), plain)
    close(unpad(copy.deepcopy(plain))(**inputs), plain(**inputs))


class Extras(Contrastive):
    def forward(self, input_ids, attention_mask, labels=None, features=None, places=None):
        states = self.bert(input_ids, attention_mask).last_hidden_state
        if places is not None:
            return states[torch.arange(4), places]
        return (
            states[..., 0] * attention_mask
            if labels is features
            else states[:, 0, :9] + (labels if features is None else features)
        )


def test_sizes_that_equal_the_number_of_tokens_by_chance():
    plain, items = Extras(tiny("bert").config).eval(), items_of()
    model, inputs = unpad(copy.deepcopy(plain)), padded(items)
    for extra in {}, {"labels": torch.randn(4, 9)}, {"features": torch.randn(4, 9)}:
        close(model(**inputs, **extra), plain(**inputs, **extra))
    last = torch.cat([x[0][:, -1] for x in alone(plain.bert, items)])
    close(model(**padded(items, "left"), places=torch.full((4,), 8)), last)


@pytest.mark.parametrize("way", ["hook", "module"])
def test_what_a_user_puts_into_a_layer_sees_one_item(way):
    plain, items = tiny("llama"), items_of()
    if way == "hook":
        plain.layers[0].mlp.register_forward_hook(lambda _, __, x: x.cumsum(1))
    else:
        plain.layers[0].mlp = nn.Softmax(1)
    expected = [x[0][0] for x in alone(plain, items)]
    close(list(unpad(plain)(nested.nested_tensor(items))[0].unbind()), expected)
