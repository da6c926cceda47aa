"""unpad's forward pass, against the padded model and against each item alone."""

import copy
import functools
import inspect
import math
import pickle

import pytest
import torch
import transformers as hf
from hugging_face import LM, alone, close, items_of, models, padded, pair, tiny
from support import assert_same, assert_same_training
from torch import nn

import torch_ragged as nested
from torch_ragged.transformers import restore, unpad

SEQUENCES, TOKENS = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"


def at_real_tokens(output, real):
    def pick(x):
        return x.values() if nested.is_nested(x) else x[real] if x.dim() == 3 else x

    return [
        pick(x)
        for value in output.values()
        for x in (value if isinstance(value, tuple) else [value])
        if torch.is_tensor(x)
    ]


def gradients(model, outputs):
    return torch.autograd.grad(sum(y.sin().sum() for y in outputs), model.parameters(), materialize_grads=True)


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "distilbert", "modernbert", "mpnet", "gpt2", "mistral", "gemma2"]
)
@pytest.mark.parametrize("head", ["AutoModel", "LM", SEQUENCES, TOKENS])
def test_equals_the_model_that_is_padded_on_the_right(family, head):
    is_causal = family in ("gpt2", "mistral", "gemma2")
    plain, model = pair(family, head if head != "LM" else LM if is_causal else "AutoModelForMaskedLM")
    assert list(model.state_dict()) == list(plain.state_dict())
    items = items_of()

    def call(module, form):
        inputs = padded(items, "right" if form == "ragged" else form)
        real = inputs["attention_mask"].bool()
        if head != "AutoModel":
            labels = inputs["input_ids"].remainder(40 if head == "LM" else 2).masked_fill(~real, -100)
            inputs["labels"] = torch.tensor([0, 1, 1, 0]) if head == SEQUENCES else labels
        if form == "ragged":
            inputs = {name: nested.masked_select(x, real) if x.dim() == 2 else x for name, x in inputs.items()}
        output = module(**inputs, output_hidden_states=True)
        assert nested.is_nested(output.hidden_states[0]) == (form == "ragged")
        outputs = at_real_tokens(output, real)
        return outputs, gradients(module, outputs)

    expected = call(plain, "right")
    for form in ("right", "left", "ragged"):
        close(call(model, form), expected)


@pytest.mark.parametrize("family", ["xlnet", "bloom", "mixtral", "t5", "bart"])
def test_other_kinds_of_model_run_batched(family):
    kind = next(kind for kind, names in models.FAMILIES.items() if family in names.split())
    assert models.how_it_runs(models.check_forward, tiny(family, kind)) == "batched"


@pytest.mark.parametrize("family", ["bert", "roberta", "mistral"])
@pytest.mark.filterwarnings("ignore:per_item")  # it loops or splits
def test_holes_embeddings_and_given_positions(family):
    plain, model = pair(family)
    real = padded(items_of())["attention_mask"].bool()
    real[0, 2] = real[1] = False
    for extra in ({}, {"position_ids": torch.arange(2, 20, 2)[None]}):
        inputs = {"inputs_embeds": torch.randn(4, 9, 16).double(), "attention_mask": real, **extra}
        close(*(m(**inputs)[0][real] for m in (model, plain)))


def test_only_real_tokens_are_computed_and_count_in_the_loss():
    (plain, model), items = pair("gpt2", LM), items_of()
    inputs = padded(items, "left")
    with torch.profiler.profile(record_shapes=True) as profile:
        loss = model(**inputs, labels=inputs["input_ids"]).loss
    seen = {
        event.input_shapes[-2 if event.name == "aten::mm" else 1][0]
        for event in profile.events()
        if event.name in ("aten::mm", "aten::addmm")
    }
    assert seen == {sum(map(len, items))}
    total = sum(plain(x[None], labels=x[None]).loss * (len(x) - 1) for x in items)
    close(loss, total / sum(len(x) - 1 for x in items))
    close(model(**inputs, labels=inputs["input_ids"], num_items_in_batch=torch.tensor(7)).loss, total / 7)


@pytest.mark.filterwarnings("ignore:per_item")
def test_the_loss_spans_the_batch_when_that_splits():
    model = unpad(tiny("mamba", LM))
    inputs = padded(items_of([5, 1, 5, 3]))
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    assert_same_training(model(**inputs).loss, restore(model)(**inputs).loss, model.parameters(), 1e-5)


@pytest.mark.filterwarnings("ignore:per_item")
def test_equal_items_are_padded_again_after_a_split():
    plain, model = (m.encoder for m in pair("switch_transformers", dtype=torch.float32))
    ids, mask = torch.randint(3, 40, (3, 6)), (torch.arange(6) < 4).expand(3, 6)
    close(model(ids, mask)[0], plain(ids, mask)[0] * mask[..., None])


def test_the_balance_of_experts_spans_the_batch():
    plain, model = pair("mixtral", LM, torch.float32)
    inputs = padded(items_of()) | {"output_router_logits": True}
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    ours, theirs = model(**inputs), plain(**inputs)
    assert ours.router_logits[0].shape == theirs.router_logits[0].shape
    close(*((out.loss, out.aux_loss, gradients(m, [out.loss])) for m, out in ((model, ours), (plain, theirs))), 1e-3)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.filterwarnings("ignore:per_item")  # it loops or splits
def test_an_answer_is_chosen_among_real_tokens(side):
    plain, model = pair("distilbert", "AutoModelForQuestionAnswering")
    items, starts = items_of(), torch.tensor([4, 0, 7, 99])
    inputs = padded(items, side)
    columns = starts + inputs["attention_mask"].argmax(1)
    output = model(**inputs, start_positions=columns, end_positions=columns)
    real = inputs["attention_mask"].bool()
    close(output.start_logits.softmax(1)[real], torch.cat([x.start_logits[0].softmax(0) for x in alone(plain, items)]))
    losses = [
        plain(x[None], start_positions=n[None], end_positions=n[None]).loss for x, n in zip(items, starts, strict=True)
    ]
    close(output.loss, sum(losses[:3]) / 3)


@pytest.mark.filterwarnings("ignore:per_item")
def test_a_model_that_adds_tokens_of_its_own_to_the_cache():
    (plain, model), items = pair("cpmant", LM, torch.float32, dim_head=4, dim_ff=16, prompt_length=2), items_of()
    inputs = padded(items)
    expected = torch.cat([x.logits[0] for x in alone(plain, items)])
    close(model(**inputs).logits[inputs["attention_mask"] > 0], expected, 1e-3)


def test_multiple_choice():
    inputs = {name: x.view(2, 2, -1) for name, x in padded(items_of()).items()}
    close(*(m(**inputs, labels=torch.tensor([1, 0]))[:2] for m in pair("bert", "AutoModelForMultipleChoice")))


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_and_decoder_train(family):
    labels = nested.nested_tensor(items_of([4, 2, 9, 3])).to_padded_tensor(-100)
    plain, model = pair(family, "AutoModelForSeq2SeqLM")
    inputs = padded(items_of()) | {"labels": labels}
    ours, theirs = model(**inputs), plain(**inputs)
    assert ours.encoder_last_hidden_state.shape == theirs.encoder_last_hidden_state.shape
    close(
        *((out.logits[labels > 0], out.loss, gradients(m, [out.loss])) for m, out in ((model, ours), (plain, theirs)))
    )


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rotary_embeddings_that_scale_with_the_batch(kind):
    rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 100.0}
    if kind == "longrope":
        rope |= {"original_max_position_embeddings": 6, "short_factor": [1.0] * 2, "long_factor": [4.0] * 2}
    both, inputs = pair("llama", LM, max_position_embeddings=6, rope_parameters=rope), padded(items_of(), "left")
    options = {"max_new_tokens": 3, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    close(*(m.generate(**inputs, **options).logits for m in both))


def test_texts_and_images_are_still_compared():
    parts = {"text_config": tiny("clip_text_model").config.to_dict()}
    parts["vision_config"] = tiny("clip_vision_model", image_size=8, patch_size=4).config.to_dict()
    plain = hf.CLIPModel(hf.CLIPConfig(**parts)).eval()
    inputs = padded(items_of()) | {"pixel_values": torch.randn(4, 3, 8, 8)}
    close(unpad(copy.deepcopy(plain))(**inputs).logits_per_text, plain(**inputs).logits_per_text)


def test_speech_is_unpadded_by_its_mask():
    sizes = {"conv_dim": (4, 4), "conv_stride": (3, 2), "conv_kernel": (5, 3), "num_conv_pos_embeddings": 4}
    plain, model = pair(
        "wav2vec2", "AutoModelForCTC", num_conv_pos_embedding_groups=2, num_feat_extract_layers=2, **sizes
    )
    clips, labels = [torch.randn(n).double() for n in (90, 50)], torch.tensor([[5, 6, 7], [8, -100, -100]])
    batch = nested.nested_tensor(clips)
    output = model(batch.to_padded_tensor(0), (~batch.padding_mask()).long(), labels=labels)
    each = [plain(clip[None], labels=label[None]) for clip, label in zip(clips, labels, strict=True)]
    close(output.loss, sum(x.loss for x in each))
    close(output.logits[1:, : each[1].logits.shape[1]], each[1].logits)


@pytest.mark.filterwarnings("ignore:per_item")
def test_images_are_unpadded_by_their_mask():
    backbone = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], out_features=["stage2"])
    options = {
        "backbone_config": backbone,
        "backbone": None,
        "use_timm_backbone": False,
        "use_pretrained_backbone": False,
    }
    plain, model = pair("detr", "AutoModelForObjectDetection", torch.float32, num_queries=3, **options)
    images = [torch.randn(3, 40, 24), torch.randn(3, 20, 33)]
    batch = nested.nested_tensor(images)
    boxes = model(batch.to_padded_tensor(0), (~batch.padding_mask()).long()).pred_boxes
    close(boxes, torch.cat([x.pred_boxes for x in alone(plain, images)]), 1e-4)


@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_a_packed_row(family):
    plain, model = pair(family, TOKENS)
    items = items_of([5, 1, 1, 3])
    collate = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = dict(collate([{"input_ids": x.tolist(), "labels": (x % 2).tolist()} for x in items]))
    inputs["position_ids"] += 2 * (family == "roberta")
    output, logits = model(**inputs), torch.cat([x.logits for x in alone(plain, items)], 1)
    close(output.logits, logits)
    close(output.loss.double(), nn.functional.cross_entropy(logits[0], inputs["labels"][0]))


def test_a_repeated_position_does_not_pack_a_row():
    inputs = {"input_ids": items_of()[0][None], "position_ids": torch.tensor([[0, 1, 2, 2, 3]])}
    close(*(m(**inputs).logits for m in pair("llama", LM)))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("last", [1, 5, 20, torch.tensor([0, 8])], ids=str)
def test_logits_to_keep(side, last):
    model, inputs = unpad(tiny("llama", LM)), padded(items_of(), side)
    columns = last if torch.is_tensor(last) else slice(-last, None)
    close(model(**inputs, logits_to_keep=last).logits, model(**inputs).logits[:, columns])


@pytest.mark.parametrize("side", ["right", "left"])
def test_attention_weights(side):
    plain, model = pair("bart", "AutoModel", attn_implementation="eager")
    items, targets = items_of(), items_of([3, 4, 2, 2])
    inputs = padded(items, side) | padded(targets, side, "decoder_")
    output = model(**inputs, output_attentions=True)
    own = plain(items[1][None], decoder_input_ids=targets[1][None], output_attentions=True)
    keys, queries = inputs["attention_mask"][1].bool(), inputs["decoder_attention_mask"][1].bool()
    assert output.cross_attentions[0].shape == (4, 4, 4, 9)
    close(output.cross_attentions[0][1][:, queries][..., keys], own.cross_attentions[0][0])
    close(output.encoder_attentions[1][1][:, keys][..., keys], own.encoder_attentions[1][0])


def test_copies_checkpointing_and_tuples(tmp_path):
    model, (ids, real) = unpad(unpad(tiny("llama", LM))), padded(items_of()).values()
    expected = model(ids, real, labels=ids)
    other, replica = copy.deepcopy(model), model._replicate_for_data_parallel()
    replica.lm_head = nn.Identity()
    assert replica(ids, real).logits.shape[2] == 16
    assert_same(other(ids, real, return_dict=False)[0], expected.logits)
    assert_same(pickle.loads(pickle.dumps(model))(ids, real).logits, expected.logits)
    nn.init.zeros_(other.lm_head.weight)
    assert not other(ids, real).logits.any()
    for is_reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        model.train().zero_grad()
        model(ids, real, labels=ids).loss.backward()
        close(
            [x.grad for x in model.parameters()],
            torch.autograd.grad(expected.loss, model.parameters(), retain_graph=True),
        )
    model.save_pretrained(tmp_path)
    close(hf.AutoModelForCausalLM.from_pretrained(tmp_path)(ids, real).logits[real > 0], expected.logits[real > 0])


@pytest.mark.parametrize(("family", "kind"), [("bert", SEQUENCES), ("llama", LM), ("modernbert", "AutoModel")])
def test_nothing_but_the_mask_is_read_from_the_device(family, kind):
    """Meta tensors have no values, so any other read would raise."""
    plain, model = pair(family, kind, torch.float32)
    ids, mask = padded(items_of(), "left").values()
    labels = {LM: {"labels": ids.to("meta")}, SEQUENCES: {"labels": ids[:, 0].to("meta")}}.get(kind, {})
    with torch.profiler.profile(record_shapes=True) as profile:
        output = model.to("meta")(ids.to("meta"), mask, **labels)[len(labels)]
    assert output.is_meta and output.shape == plain(ids, mask)[0].shape
    assert max(math.prod(x.input_shapes[0][:-1]) for x in profile.events() if x.name == "aten::linear") == mask.sum()


def test_a_model_that_was_pickled_by_version_0_2_runs():
    """Its forward was this partial, which names a function of the package by this path."""
    plain, inputs = tiny("bert"), padded(items_of())
    model = copy.deepcopy(plain)
    forward = functools.partial(type(model).forward, model)
    model.forward = functools.partial(nested.transformers._forward, model, forward, inspect.signature(model.forward))
    model._replicate_for_data_parallel = functools.partial(nested.transformers._replica, model)
    model.set_attn_implementation("torch_ragged")
    close(model(**inputs)[0], plain(**inputs)[0] * inputs["attention_mask"][..., None])
    close(restore(model)(**inputs)[0], plain(**inputs)[0])


def test_restore_gives_the_model_back():
    plain, model = pair("gpt2", LM)
    inputs = padded(items_of(), "left")
    model(**inputs)
    assert restore(model).config._attn_implementation == "sdpa"
    assert not {"forward", "generate"} & set(vars(model))
    assert_same(model(**inputs).logits, plain(**inputs).logits)


def test_what_only_the_padded_model_can_serve():
    plain, model = pair("llama", LM)
    ids, mask = padded(items_of())["input_ids"], torch.ones(4, 1, 9, 9, dtype=torch.bool)
    close(model(ids, mask).logits, plain(ids, mask).logits)
    with pytest.raises(
        NotImplementedError, match=r"padded input for a call with an attention_mask that is not \(B, T\)"
    ):
        model(nested.nested_tensor(items_of()), mask)
    with pytest.raises(TypeError, match="must be or hold a transformers model, but is a Linear"):
        unpad(nn.Linear(2, 2))


@pytest.mark.compiles
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("family", "form"), [("mistral", "left"), ("bert", "ragged")])
def test_compiles_whole(family, form):
    model = unpad(tiny(family, LM if family == "mistral" else SEQUENCES, num_hidden_layers=1))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    items = items_of()
    inputs = padded(items, "left") if form == "left" else {"input_ids": nested.nested_tensor(items)}
    inputs["labels"] = inputs["input_ids"] if form == "left" else torch.tensor([0, 1, 1, 0])
    outputs = [call(**inputs)[:2] for call in (compiled, model)]
    close(*((output, gradients(model, output)) for output in outputs))


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "kind"),
    [("sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel), ("distilbert/distilgpt2", hf.AutoModelForCausalLM)],
)
def test_pretrained_models(name, kind):
    try:
        tokenizer, plain = hf.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = unpad(copy.deepcopy(plain))
    texts, outputs = ["A short one.", "A sentence that takes rather more tokens to say."], []
    for module, side in (plain, "right"), (model, "right"), (model, "left"):
        inputs = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        with torch.no_grad():
            outputs.append(at_real_tokens(module(**inputs), inputs["attention_mask"].bool()))
    close(outputs[1:], outputs[:1] * 2, 1e-3)
