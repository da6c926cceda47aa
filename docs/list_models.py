"""Writes the table of tested models. Each is tiny and random, and must give what its items get alone."""

import copy
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.testing import assert_close

import torch_ragged
from torch_ragged.transformers import unpad

FAMILIES = {
    "AutoModel": """albert bert camembert clip_text_model convbert deberta deberta-v2 distilbert electra ernie esm fnet
        megatron-bert mobilebert modernbert mpnet mra nystromformer rembert roberta roformer xlm xlm-roberta xlnet""",
    "AutoModelForCausalLM": """biogpt bloom codegen cohere cohere2 falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode
        gpt_neo gpt_neox gpt_oss gptj granite granitemoe jamba lfm2 llama mamba mistral mixtral mpt nemotron olmo olmo2
        olmoe opt phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe smollm3 stablelm starcoder2 xglm""",
    "AutoModelForSeq2SeqLM": "bart blenderbot longt5 m2m_100 marian mbart mt5 pegasus switch_transformers t5 umt5",
}
# A setting whose name matches gets the value.
SIZES = {
    r"(hidden|embedding|pooler_hidden|(in|out)put_embedding)_size|d_model|n_embd|dim|emb_dim|word_embed_proj_dim": 16,
    r"(\w+_)?intermediate_size|d_ff|d_inner|hidden_dim|(\w+_)?ffn_dim|(true_hidden|intra_bottleneck)_size": 16,
    r"num_(hidden_|decoder_|sparse_(en|de)coder_)?layers|n_layers?|(en|de)coder_layers": 2,
    r"(num_|encoder_|decoder_)?attention_heads|n_heads?|num_heads": 4,
    r"num_key_value_heads|num_experts_per_tok|eos_token_id": 2,
    r"head_dim|d_kv|d_head|rotary_dim|num_(local_)?experts|sliding_window|local_attention|window_size": 4,
    r"pad_token_id|decoder_start_token_id|bos_token_id": 1,
    r"(decoder_)?vocab_size": 40,
}
SPECIAL: dict[str, dict[str, Any]] = {
    "esm": {"position_embedding_type": "rotary"},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "xlm": {"pad_index": 1},
}
LENGTHS = [5, 2, 9, 3]


def tiny(family: str, kind: str = "AutoModel", **options: Any) -> Any:
    names = transformers.AutoConfig.for_model(family).to_dict()
    sizes = {name: size for pattern, size in SIZES.items() for name in names if re.fullmatch(pattern, name)}
    if names.get("is_encoder_decoder"):
        sizes["decoder_start_token_id"] = 1
    config = transformers.AutoConfig.for_model(family, **sizes | SPECIAL.get(family, {}) | options)
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():  # so that each token depends on its context
            weight += 0.2 * torch.randn_like(weight)
    return model


def padded(items: list[Tensor], side: Any = "right", prefix: str = "") -> dict[str, Tensor]:
    batch = torch_ragged.nested_tensor(items)
    mask = (~batch.padding_mask(side)).long()
    return {f"{prefix}input_ids": batch.to_padded_tensor(1, side=side), f"{prefix}attention_mask": mask}


def check_forward(plain: Any, items: list[Tensor]) -> None:
    """The first output and the gradients, for padding on both sides."""
    model, prefix = unpad(copy.deepcopy(plain)), "decoder_" * plain.config.is_encoder_decoder
    targets = [item[1:] if prefix else item for item in items]
    each = [{"input_ids": x[None]} | {f"{prefix}input_ids": y[None]} for x, y in zip(items, targets, strict=True)]

    def with_gradients(output: Tensor, module: Any) -> Any:
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        return output, torch.autograd.grad(output.sin().mean(), weights, materialize_grads=True)

    expected = with_gradients(torch.cat([plain(**inputs)[0][0] for inputs in each]), plain)
    for side in ("right", "left"):
        inputs = padded(items, side) | padded(targets, side, prefix)
        real = inputs[f"{prefix}attention_mask"].bool()
        assert_close(with_gradients(model(**inputs)[0][real], model), expected, atol=1e-3, rtol=1e-3)


def check_generation(plain: Any, items: list[Tensor]) -> None:
    options = {"max_new_tokens": 4, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    inputs = padded(items, "right" if plain.config.is_encoder_decoder else "left")
    actual = torch.stack(unpad(copy.deepcopy(plain)).generate(**inputs, **options).logits)
    alone = [plain.generate(**padded([item]), **options).logits for item in items]
    assert_close(actual, torch.cat(list(map(torch.stack, alone)), 1), atol=1e-3, rtol=1e-3)


def how_it_runs(check: Callable[[Any, list[Tensor]], None], plain: Any) -> str:
    """per_item warns when it loops or splits. A model that runs padded sees padding in its embedding."""
    sizes: list[int] = []
    hook = plain.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        check(plain, [torch.randint(3, 40, (n,)) for n in LENGTHS])
    hook.remove()
    if any(type(size) is int and size == len(LENGTHS) * max(LENGTHS) for size in sizes):
        return "padded"
    return "loops" if any(str(warning.message).startswith("per_item") for warning in said) else "batched"


def main() -> None:
    transformers.logging.set_verbosity_error()
    print("---\norphan: true\n---\n\n# Tested models\n")
    print(f"`make models` writes this page, here with transformers {transformers.__version__}.")
    print("[Hugging Face](hugging_face.md#models) explains the words.\n")
    print("| Type | Forward and backward | `generate` |\n|---|---|---|")
    for kind, families in FAMILIES.items():
        for family in families.split():
            if family in sys.argv[1:] or not sys.argv[1:]:
                model = tiny(family, kind)
                generation = "" if kind == "AutoModel" else how_it_runs(check_generation, model)
                print(f"| `{family}` | {how_it_runs(check_forward, model)} | {generation} |", flush=True)


if __name__ == "__main__":
    main()
