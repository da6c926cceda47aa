"""Cases for ``unpad`` on pretrained models: generation, and sentence-transformers at its default settings."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .harness import Case, Contest
from .models import paragraphs

NEW_TOKENS = 32


def generate(count: int, device: str, trains: bool) -> Contest:
    """Greedy. The limit is the stock model on equal prompts with as many tokens."""
    import transformers

    from torch_ragged.transformers import unpad

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    model.generation_config.eos_token_id = None
    prompts = tokenizer(paragraphs(count), truncation=True, max_length=512)["input_ids"]
    equal = torch.randint(1000, (count, sum(map(len, prompts)) // count), device=device)
    unpadded, continuous = unpad(copy.deepcopy(model)), copy.deepcopy(model)

    def new_tokens(module: Any, chosen: list[list[int]]) -> Tensor:
        inputs = tokenizer.pad({"input_ids": chosen}, return_tensors="pt").to(device)
        return module.generate(**inputs, max_new_tokens=NEW_TOKENS)[:, -NEW_TOKENS:]

    def by_length(size: int) -> Tensor:
        order = sorted(range(count), key=lambda i: len(prompts[i]))
        parts = [new_tokens(model, [prompts[i] for i in order[at : at + size]]) for at in range(0, count, size)]
        return torch.cat(parts)[torch.tensor(order).argsort()]

    def generate_batch() -> Tensor:
        config = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1, do_sample=False)
        sizes = transformers.ContinuousBatchingConfig(page_size=32, num_blocks=16 * count, max_batch_tokens=256)
        results = continuous.generate_batch(prompts, config, sizes, progress_bar=False)
        return torch.tensor([result.generated_tokens for result in results.values()], device=device)

    return Contest(
        {"python": partial(new_tokens, unpadded, prompts)},
        {
            "padded": partial(new_tokens, model, prompts),
            "generate_batch": generate_batch,
            "two sorted halves": partial(by_length, count // 2),
        },
        limit=partial(new_tokens, model, equal.tolist()),
    )


def encode(device: str, trains: bool) -> Contest:
    from sentence_transformers import SentenceTransformer

    from torch_ragged.transformers import unpad

    model, texts = SentenceTransformer("sentence-transformers/all-mpnet-base-v2", device=device), paragraphs(512)
    tokens = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length)["input_ids"]
    weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Linear))
    return Contest(
        {"python": partial(unpad(copy.deepcopy(model)).encode, texts, convert_to_tensor=True)},
        {"padded": partial(model.encode, texts, convert_to_tensor=True)},
        products=sum(map(len, tokens)) * weights,
        tolerance=1e-3,
    )


def cases() -> Iterator[Case]:
    for count in (32, 6):
        yield Case("generate", f"SmolLM2-135M, {count} paragraphs", partial(generate, count), False, False, 3)
    yield Case("SentenceTransformer", "all-mpnet-base-v2, 512 paragraphs", encode, False, False, 3)
