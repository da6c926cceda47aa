"""unpad's cache, in generate and in loops written by hand."""

import copy

import pytest
import torch
import transformers as hf
from hugging_face import LM, close, items_of, padded, pair, tiny
from support import assert_same

import torch_ragged as nested
from torch_ragged.transformers import unpad

FOUR = {"max_new_tokens": 4, "eos_token_id": None}
SEQ2SEQ = "AutoModelForSeq2SeqLM"


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", LM), ("gpt2", LM), ("gemma2", LM), ("bloom", LM), ("t5", SEQ2SEQ), ("bart", SEQ2SEQ)]
)
@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3, "repetition_penalty": 1.5}, {"use_cache": False}],
    ids=["sampling", "beams", "no cache"],
)
def test_generate_gives_the_padded_models_tokens(family, kind, options):
    inputs, outputs = padded(items_of(), "left" if kind == LM else "right"), []
    for model in pair(family, kind):
        torch.manual_seed(1)
        output = model.generate(**inputs, **options, **FOUR, return_dict_in_generate=True, output_logits=True)
        outputs.append((output.sequences, output.logits))
    close(*outputs)


@pytest.mark.parametrize("beams", [1, 2])
def test_the_cache_grows_and_a_sliding_window_bounds_it(beams):
    inputs, options = padded(items_of(), "left"), FOUR | {"max_new_tokens": 70, "return_dict_in_generate": True}
    theirs, ours = (m.generate(**inputs, **options, num_beams=beams) for m in pair("gemma2", LM))
    assert_same(ours.sequences, theirs.sequences)
    sliding, full = (len(layer.rows[0]) for layer in ours.past_key_values.layers)
    assert sliding <= 4 * beams * 36 < full


def test_prompts_that_are_ragged_or_padded_on_the_right():
    (plain, model), items = pair("gpt2", LM), items_of()
    expected = [plain.generate(x[None], **FOUR)[0] for x in items]
    assert_same(list(model.generate(nested.nested_tensor(items), **FOUR).unbind()), expected)
    inputs = padded(items)
    new = torch.stack([x[-4:] for x in expected])
    ids, mask = inputs.values()
    for actual in (
        model.generate(**inputs, **FOUR),
        model.generate(ids, **FOUR),
        model.generate(ids, hf.GenerationConfig(**FOUR), attention_mask=mask, past_key_values=hf.DynamicCache()),
    ):
        assert_same(actual, torch.cat([ids, new], 1))


def test_a_second_turn_on_ragged_prompts():
    (plain, model), options = pair("llama", LM), FOUR | {"return_dict_in_generate": True, "output_logits": True}
    first = model.generate(nested.nested_tensor(items_of()), **options)
    prompts = torch.cat([first.sequences, nested.nested_tensor(items_of([1, 5, 2, 3]))], 1)
    second = model.generate(prompts, past_key_values=first.past_key_values, **options)
    each = [plain.generate(x[None], **options) for x in prompts.unbind()]
    close(torch.stack(second.logits), torch.cat([torch.stack(x.logits) for x in each], 1))
    assert_same(list(second.sequences.unbind()), [x.sequences[0] for x in each])


@pytest.mark.parametrize("numbered", ["first", "second"])
@torch.no_grad()
def test_columns_as_positions_in_one_call_of_two(numbered):
    (ids, mask), logits = padded(items_of(), "left").values(), []
    first, second = (torch.arange(*span)[None] for span in [(0, 8), (8, 9)])
    for model in pair("llama", LM):
        cache = model(ids[:, :8], mask[:, :8], first if numbered == "first" else None).past_key_values
        logits.append(model(ids[:, 8:], mask, second if numbered == "second" else None, cache).logits)
    close(*logits)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_chunk_of_nothing_but_padding_takes_no_position(mode):
    (plain, model), items, cache = pair("gpt2", LM), items_of(), None
    ids, mask = padded(items, "left").values()
    for end in (3, 6, 9):
        with mode():
            output = model(ids[:, end - 3 : end], cache, attention_mask=mask[:, :end])
            cache = output.past_key_values
    close(output.logits[:, -1], torch.stack([plain(x[None]).logits[0, -1] for x in items]))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gptj"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_loop_written_by_hand_gives_each_item_its_own(family, mode):
    plain, model = pair(family, LM)
    chunks = [items_of(lengths) for lengths in ([5, 2, 9], [1, 1, 1], [2, 6, 1], [1, 1, 1])]
    expected = [plain(torch.cat(parts)[None]).logits[0] for parts in zip(*chunks, strict=True)]
    for form in ("left", "right", "ragged"):
        cache, mask, logits = None, torch.ones(3, 0).long(), []
        for chunk in chunks:
            inputs = padded(chunk, "left" if form == "left" else "right")
            real, mask = inputs["attention_mask"].bool(), torch.cat([mask, inputs["attention_mask"]], 1)
            given = (
                {"input_ids": nested.nested_tensor(chunk)} if form == "ragged" else inputs | {"attention_mask": mask}
            )
            with mode():
                output = model(**given, past_key_values=cache)
                cache, rows = (
                    output.past_key_values,
                    output.logits.values() if form == "ragged" else output.logits[real],
                )
            logits.append(rows.split(list(map(len, chunk))))
        close([torch.cat(parts) for parts in zip(*logits, strict=True)], expected)


@pytest.mark.parametrize("has_positions", [True, False])
@torch.no_grad()
def test_a_step_neither_copies_the_cache_nor_holds_padding(has_positions):
    model, lengths = unpad(tiny("llama", LM, max_position_embeddings=4096)), torch.tensor([2000] + [3] * 15)
    cache, ids = model(**padded(items_of(lengths.tolist()), "left")).past_key_values, torch.full((16, 1), 5)
    for step in range(2):
        with torch.profiler.profile(profile_memory=True) as profile:
            model(ids, past_key_values=cache, position_ids=lengths[:, None] + step if has_positions else None)
    keys = cache.layers[0].rows[0]
    assert len(keys) < 2 * lengths.sum()
    tensors = [e.self_cpu_memory_usage for e in profile.events() if e.name.startswith("ragged::")]
    assert max(tensors) < keys.nbytes / 20


@torch.no_grad()
def test_a_cache_is_cropped_picked_read_and_handed_to_the_padded_model():
    plain, model = pair("llama", LM)
    ids, mask = padded(items_of(), "left").values()
    positions, results = (mask.cumsum(1) - 1).clamp_min(0), []
    for first in (plain, model):
        cache = hf.DynamicCache()
        first(ids, mask, positions, cache)
        cache.crop(-1)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([7, 0, 1]))
        inputs = [x[[3, 0, 0]] for x in (ids[:, -1:], mask, positions[:, -1:])]
        keys = copy.deepcopy(cache).layers[1].keys.transpose(1, 2)[inputs[1][:, :-1] > 0]
        results.append([keys, *(m(*inputs, copy.deepcopy(cache)).logits for m in (plain, model))])
    close(*results)
    cache = model(ids, mask).past_key_values  # the padded model would count the padding among the positions
    with pytest.raises(NotImplementedError, match="explicit position_ids"):
        plain(ids[:, :1], past_key_values=cache)
    assert cache.layers[0].keys.shape == (4, 2, 9, 4)
    with pytest.raises(NotImplementedError, match="explicit position_ids"):
        hf.DynamicCache().update(cache.layers[0].keys, cache.layers[0].values, 0)
    inputs = padded(items_of())
    ours, theirs = (m(**inputs).past_key_values.layers[1].keys for m in (model, plain))
    close(ours, theirs * inputs["attention_mask"][:, None, :, None])
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        ours[:, :, 0] = 0


@pytest.mark.parametrize("first", [[4, 6], [6, 6]])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_an_item_that_sits_out_a_call_keeps_its_window(mode, first):
    plain, model = pair("mistral", LM)
    chunks, cache, mask = [items_of(first), items_of([2, 0]), items_of([1, 1])], None, torch.ones(2, 0).long()
    for chunk in chunks:
        ids, real = padded(chunk).values()
        mask = torch.cat([mask, real], 1)
        with mode():
            output = model(ids, mask, past_key_values=cache)
            cache = output.past_key_values
    close(
        output.logits[:, 0], torch.stack([plain(torch.cat(x)[None]).logits[0, -1] for x in zip(*chunks, strict=True)])
    )


def test_prompts_that_would_continue_from_padding_raise():
    (plain, model), items = pair("llama", LM), nested.nested_tensor(items_of())
    with pytest.raises(NotImplementedError, match="a cache that may hold padding"):
        model(items, past_key_values=plain(**padded(items_of(), "left")).past_key_values)
    with pytest.raises(NotImplementedError, match="a cache that may hold padding"):
        cache = plain(**padded(items_of(), "left")).past_key_values
        model.generate(nested.nested_tensor(items_of([12] * 4)), past_key_values=cache, **FOUR)
    with pytest.raises(ValueError, match="decoder_input_ids must be dense, and padded on the left"):
        unpad(tiny("t5", SEQ2SEQ)).generate(items, decoder_input_ids=items)


@torch.no_grad()
def test_a_shared_prefix_is_continued():
    (plain, model), (prefix,), items = pair("mistral", LM), items_of([6]), items_of()
    cache = model(prefix[None]).past_key_values
    cache.batch_repeat_interleave(4)
    expected = [plain(torch.cat([prefix, x])[None]).logits[0, 6:] for x in items]
    close(list(model(nested.nested_tensor(items), past_key_values=cache).logits.unbind()), expected)


@pytest.mark.filterwarnings("ignore:per_item")
def test_a_cache_of_another_kind_is_the_padded_models():
    (plain, model), inputs = pair("mamba", LM), padded(items_of([3, 2]), "left")
    assert_same(model.generate(**inputs, **FOUR), plain.generate(**inputs, **FOUR))
    with pytest.raises(ValueError, match="Pass use_cache=True"):
        model(inputs["input_ids"][:, :1], cache_params=model(**inputs).cache_params)


def test_a_wide_model_decodes_with_its_weights_first():
    inputs, options = padded(items_of([3, 5] * 4), "left"), {"return_dict_in_generate": True, "output_logits": True}
    both = pair("qwen2", LM, torch.float32, hidden_size=256, num_hidden_layers=1)
    close(*(m.generate(**inputs, **FOUR, **options).logits for m in both), 1e-3)
