"""unpad under the libraries around transformers."""

import copy

import peft
import pytest
import torch
import transformers as hf
from hugging_face import LM, close, items_of, padded, pair, tiny

from torch_ragged.data import collate
from torch_ragged.transformers import unpad


def test_a_peft_model_is_taken_whole():
    plain = peft.get_peft_model(
        tiny("qwen3", LM), peft.LoraConfig(init_lora_weights=False, target_modules="all-linear")
    )
    model, inputs = unpad(copy.deepcopy(plain)), padded(items_of(), "left")
    real, logits = inputs["attention_mask"].bool(), model(**inputs).logits
    close(logits[real], plain(**inputs).logits[real])
    assert not logits[~real].any()
    close(*(m.generate(**inputs, max_new_tokens=3) for m in (model, plain)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
def test_a_quantized_model():
    plain, items = torch.ao.quantization.quantize_dynamic(tiny("bert", dtype=torch.float32)), items_of()
    expected = torch.cat([plain(x[None]).pooler_output for x in items])
    close(unpad(plain)(**padded(items)).pooler_output, expected, 1e-3)


@pytest.mark.parametrize(("family", "kind"), [("llama", LM), ("t5", "AutoModelForSeq2SeqLM")])
def test_the_trainer_trains_evaluates_and_predicts(family, kind, tmp_path):
    items = items_of([3, 6, 2, 4, 7])
    data = [{"input_ids": x, "labels": x if kind == LM else x[1:]} for x in items]

    def pad(batch):
        labels = torch.nn.utils.rnn.pad_sequence([x["labels"] for x in batch], True, -100)
        return padded([x["input_ids"] for x in batch]) | {"labels": labels}

    def run(model, collator):
        options = hf.Seq2SeqTrainingArguments(
            tmp_path,
            max_steps=2,
            gradient_accumulation_steps=2,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=3,
            learning_rate=0.1,
            optim="sgd",
            predict_with_generate=kind != LM,
            use_cpu=True,
            report_to=[],
            save_strategy="no",
        )
        trainer = hf.Seq2SeqTrainer(
            model, options, collator, data, compute_metrics=lambda out: {"tokens": (out.label_ids > 0).sum()}
        )
        loss, (predictions, labels, metrics) = trainer.train().training_loss, trainer.predict(data)
        predictions = predictions[labels > 0] if kind == LM else predictions
        return loss, predictions, labels, metrics["test_loss"], metrics["test_tokens"]

    plain, model = pair(family, kind, **{"dropout_rate": 0.0} if family == "t5" else {})
    expected = run(plain, pad)
    for collator in (pad, collate):
        close(run(copy.deepcopy(model), collator), expected)
