import copy
import pickle

import pytest
import torch
import transformers as hf
from support import assert_same, assert_same_training
from torch.testing import assert_close

import torch_ragged as nested
from torch_ragged.transformers import unpad

PAD, LENGTHS = 1, [5, 2, 7, 1]
ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 4}
CONFIGS = {
    "bert": ENCODER,
    "roberta": ENCODER,
    "xlm-roberta": ENCODER,
    "camembert": ENCODER,
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 4, "hidden_dim": 24},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 3},
    "qwen2": DECODER | {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": DECODER,
}
DECODERS = {"gpt2", "llama", "mistral", "qwen2", "qwen3"}


def tiny(family, head="", **options):
    head = ("ForCausalLM" if family in DECODERS else "ForMaskedLM") if head == "LM" else head
    settings = {"vocab_size": 30, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 2, "initializer_range": 0.3}
    config = hf.AutoConfig.for_model(family, **CONFIGS[family] | settings | options)
    return getattr(hf, f"AutoModel{head}").from_config(config).double().eval()


def tokens(side="right", width=8):
    real = torch.arange(width) < torch.tensor(LENGTHS)[:, None]
    real = real.flip(1) if side == "left" else real
    return torch.randint(3, 30, real.shape).masked_fill(~real, PAD), real


def at_real_tokens(output, real):
    def pick(x):
        return x.values() if nested.is_nested(x) else x[real] if x.dim() == 3 else x

    return [
        pick(x)
        for value in output.values()
        for x in (value if isinstance(value, tuple) else [value])
        if torch.is_tensor(x)
    ]


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("head", ["", "LM", "ForSequenceClassification", "ForTokenClassification"])
def test_equals_the_padded_model(family, head):
    padded = tiny(family, head)
    model = unpad(copy.deepcopy(padded))
    assert list(model.state_dict()) == list(padded.state_dict())
    for form in ("right", "left", "ragged"):
        ids, real = tokens(form)
        inputs = {"input_ids": ids, "attention_mask": real.long(), "output_hidden_states": True}
        if head:
            labels = ids.remainder(30 if head == "LM" else 2).masked_fill(~real, -100)
            if head == "LM" and family in DECODERS:
                labels = labels.masked_fill(~real.roll(1, 1), -100)
            inputs["labels"] = torch.tensor([0, 1, 1, 0]) if "Sequence" in head else labels
        given = inputs
        if form == "ragged":
            given = {
                k: nested.masked_select(v, real) if torch.is_tensor(v) and v.dim() == 2 else v
                for k, v in inputs.items()
            }
        outputs = model(**given), padded(**inputs)
        assert nested.is_nested(outputs[0].hidden_states[0]) == (form == "ragged")
        actual, expected = (at_real_tokens(output, real) for output in outputs)
        assert_close(actual, expected, atol=1e-5, rtol=1e-5)
        losses = [sum(y.sin().sum() for y in ys) for ys in (actual, expected)]
        grads = [
            torch.autograd.grad(y, m.parameters(), materialize_grads=True)
            for y, m in zip(losses, (model, padded), strict=True)
        ]
        assert_close(*grads, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_holes_embeddings_and_given_positions(family):
    padded = tiny(family)
    model, (_, real) = unpad(copy.deepcopy(padded)), tokens()
    real[0, 2] = False
    for extra in ({}, {"position_ids": torch.arange(2, 18, 2)[None]}):
        inputs = {"inputs_embeds": torch.randn(4, 8, 16).double(), "attention_mask": real, **extra}
        assert_close(*(at_real_tokens(m(**inputs), real) for m in (model, padded)), atol=1e-5, rtol=1e-5)


def test_only_real_tokens_are_computed_and_count_in_the_loss():
    model, (ids, real), seen = unpad(tiny("gpt2", "LM")), tokens("left"), []
    for module in (model.transformer.h[0].mlp, model.lm_head):
        module.register_forward_hook(lambda _, inputs, output: seen.append(inputs[0].numel() // 16))
    loss = model(ids, attention_mask=real, labels=ids).loss
    assert seen == [sum(LENGTHS)] * 2
    assert_same(loss, model(ids, attention_mask=real, labels=ids.masked_fill(~(real & real.roll(1, 1)), -100)).loss)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_generation_and_caches_take_the_ordinary_path(family, use_cache):
    padded, (ids, real) = tiny(family, "LM"), tokens("left")
    models = unpad(copy.deepcopy(padded)), padded
    assert_same(*(m.generate(ids, attention_mask=real.long(), max_new_tokens=4, use_cache=use_cache) for m in models))
    outputs = [m(ids, attention_mask=real, use_cache=True) for m in models]
    assert list(outputs[0]) == list(outputs[1]) and len(outputs[0]) == 2


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral"])
def test_a_loop_written_by_hand_keeps_its_context(family):
    ids = torch.randint(3, 30, (2, 7))
    mask = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])
    plain, results = tiny(family, "LM").eval(), []
    for model in (plain, unpad(copy.deepcopy(plain))):
        cache = model(ids[:, :-1], attention_mask=mask[:, :-1]).past_key_values
        results.append(model(ids[:, -1:], attention_mask=mask, past_key_values=cache).logits)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert model(ids, attention_mask=mask, use_cache=False).past_key_values is None


def test_copies_checkpointing_and_tuples(tmp_path):
    model, (ids, real) = unpad(unpad(tiny("llama", "LM"))), tokens()
    expected = model(ids, real, labels=ids)
    other, replica = copy.deepcopy(model), model._replicate_for_data_parallel()
    replica.lm_head = torch.nn.Identity()
    assert replica(ids, real).logits.shape[2] == 16
    assert_same(other(ids, real, return_dict=False)[0], expected.logits)
    assert_same(pickle.loads(pickle.dumps(model))(ids, real).logits, expected.logits)
    torch.nn.init.zeros_(other.lm_head.weight)
    assert not other(ids, real).logits.any()
    model.gradient_checkpointing_enable()
    assert_same_training(model.train()(ids, real, labels=ids).loss, expected.loss, model.parameters())
    model.save_pretrained(tmp_path)
    assert_close(
        hf.AutoModelForCausalLM.from_pretrained(tmp_path)(ids, real).logits[real],
        expected.logits[real],
        atol=1e-5,
        rtol=1e-5,
    )


def test_token_classification_needs_no_padding_token():
    padded, (_, real) = tiny("llama", "ForTokenClassification"), tokens()
    inputs = {"inputs_embeds": torch.randn(4, 8, 16).double(), "attention_mask": real}
    assert_close(
        unpad(copy.deepcopy(padded))(**inputs).logits[real], padded(**inputs).logits[real], atol=1e-5, rtol=1e-5
    )


def test_another_attention_implementation_brings_back_the_ordinary_path():
    model = unpad(tiny("bert"))
    model.set_attn_implementation("eager")
    assert model(*tokens(), output_attentions=True).attentions[0].shape == (4, 4, 8, 8)


def test_what_it_cannot_serve_raises():
    ids, real = tokens()
    t5 = hf.T5Config(vocab_size=8, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=1)
    for message, call in {
        "of type 't5'": lambda: unpad(hf.T5Model(t5)),
        "BertForQuestionAnswering": lambda: unpad(tiny("bert", "ForQuestionAnswering")),
        "output_attentions": lambda: unpad(tiny("bert"))(ids, real, output_attentions=True),
        "encoder_hidden_states": lambda: unpad(tiny("bert"))(ids, real, encoder_hidden_states=torch.zeros(4, 2, 16)),
        "attention_mask": lambda: unpad(tiny("bert"))(ids, torch.ones(4, 1, 8, 8)),
        "pack sequences": lambda: unpad(tiny("llama"))(ids, position_ids=torch.arange(8)[None] % 4),
        "needs padded input": lambda: unpad(tiny("gpt2"))(nested.masked_select(ids, real), use_cache=True),
        "by its padding": lambda: unpad(tiny("gpt2", "ForSequenceClassification"))(
            ids.masked_fill(~real, 4), attention_mask=real
        ),
        "padding between": lambda: unpad(tiny("mistral"))(ids, real & (torch.arange(8) != 2)),
    }.items():
        with pytest.raises(NotImplementedError, match=message):
            call()


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "kind"),
    [("sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel), ("distilbert/distilgpt2", hf.AutoModelForCausalLM)],
)
def test_pretrained_models(name, kind):
    try:
        tokenizer, padded = hf.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = unpad(copy.deepcopy(padded))
    for side in ("right", "left"):
        inputs = tokenizer(
            ["A short one.", "A sentence that takes rather more tokens to say."],
            padding=True,
            padding_side=side,
            return_tensors="pt",
        )
        with torch.no_grad():
            assert_close(
                *(at_real_tokens(m(**inputs), inputs["attention_mask"].bool()) for m in (model, padded)),
                atol=1e-3,
                rtol=1e-4,
            )
