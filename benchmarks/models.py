"""Cases for whole models."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ragged

from .harness import Case, Contest
from .workloads import WORKLOADS, log_normal

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def paragraphs(count: int) -> list[str]:
    """Real text of uneven length, from Python's own help."""
    texts = [text for page in topics.values() for text in page.split("\n\n") if text.strip()]
    return [texts[i] for i in torch.randperm(len(texts))[:count]]


def embed_paragraphs(device: str, trains: bool) -> Contest:
    """Mean-pooled embeddings of 512 paragraphs, in batches of 64. Tokenising is not timed."""
    import transformers

    from torch_ragged.transformers import unpad

    def attend_each(module: Any, *rows: Any, lengths: list[int], scaling: float, **_: Any) -> tuple[Tensor, None]:
        items = zip(*[x.split(lengths, 2) for x in rows[:3]], strict=True)
        return torch.cat([F.scaled_dot_product_attention(*x, scale=scaling).transpose(1, 2) for x in items], 1), None

    transformers.logging.disable_progress_bar()
    transformers.AttentionInterface.register("each_item", attend_each)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModel.from_pretrained(MINILM).to(device).requires_grad_(False)
    unpadded, looping = unpad(copy.deepcopy(model)), copy.deepcopy(model)
    looping.set_attn_implementation("each_item")
    ids = tokenizer(paragraphs(512), truncation=True, max_length=512)["input_ids"]
    order = sorted(range(512), key=lambda i: len(ids[i]))

    def batches(places: Any) -> list[Any]:
        chunks = [[ids[i] for i in places[start : start + 64]] for start in range(0, 512, 64)]
        return [tokenizer.pad({"input_ids": chunk}, return_tensors="pt").to(device) for chunk in chunks]

    def pooled(module: Any, batch: Any) -> Tensor:
        real = batch["attention_mask"][..., None]
        return (module(**batch).last_hidden_state * real).sum(1) / real.sum(1)

    def flat(batch: Any) -> Tensor:
        real = batch["attention_mask"].bool()
        row, lengths = batch["input_ids"][real][None], real.sum(1)
        hidden = looping(row, position_ids=real.nonzero()[None, :, 1], lengths=lengths.tolist()).last_hidden_state
        return torch.segment_reduce(hidden[0], "mean", lengths=lengths)

    def ours(batch: Any) -> Tensor:
        return unpadded(torch_ragged.masked_select(batch["input_ids"], batch["attention_mask"].bool()))[0].mean(1)

    given, by_length, back = batches(range(512)), batches(order), torch.tensor(order).argsort()
    layers = [module for module in model.encoder.modules() if isinstance(module, nn.Linear)]
    return Contest(
        {"python": lambda: torch.cat(list(map(ours, given)))},
        {
            "padded": lambda: torch.cat([pooled(model, batch) for batch in given]),
            "sorted, then padded": lambda: torch.cat([pooled(model, batch) for batch in by_length])[back],
            "one row with a loop": lambda: torch.cat(list(map(flat, given))),
        },
        products=sum(map(len, ids)) * sum(layer.weight.numel() for layer in layers),
        tolerance=1e-3,
    )


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(1000, 128), nn.Linear(128, 1)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True), 2)

    def forward(self, ids: Tensor, padding: Tensor | None) -> Tensor:
        return self.head(self.layers(self.tokens(ids), src_key_padding_mask=padding)[:, 0])


class Recommender(nn.Module):
    """A candidate attends to a history."""

    def __init__(self) -> None:
        super().__init__()
        self.products, self.keys_and_values = nn.Embedding(10_000, 64), nn.Linear(64, 128)
        self.score = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids: Tensor, padding: Tensor | None) -> Tensor:
        candidate = self.products(ids[:, 0])[:, None, None]
        keys, values = self.keys_and_values(self.products(ids)).unsqueeze(1).chunk(2, -1)
        mask = None if padding is None else ~padding[:, None, None]
        return self.score(F.scaled_dot_product_attention(candidate, keys, values, mask) * candidate)


def training_step(
    kind: type[nn.Module], lengths: Callable[[], Tensor], compiled: bool, device: str, trains: bool
) -> Contest:
    ids = torch_ragged.nested_tensor([torch.randint(1000, (n,)) for n in lengths()], device=device)
    model = kind().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)  # so that each step has the same result
    run = torch.compile(model, fullgraph=True) if compiled else model

    def step(*inputs: Any) -> Tensor:
        optimizer.zero_grad()
        output = run(*inputs)
        output.square().mean().backward()
        optimizer.step()
        return output.detach()

    ours, padded = partial(step, ids, None), partial(step, ids.to_padded_tensor(0), ids.padding_mask())
    ours(), padded()  # compiles
    return Contest({"python": ours}, {"padded": padded}, tolerance=1e-3, weighs=True)


class BertLayer(nn.Module):
    """A layer of BERT-base without dropout, for padded, ragged and torch.nested batches alike."""

    def __init__(self) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(768, 768) for _ in range(3))
        self.mix, self.first_norm, self.second_norm = nn.Linear(768, 768), nn.LayerNorm(768), nn.LayerNorm(768)
        self.feed_forward = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        heads = [project(x).unflatten(-1, (12, 64)).transpose(1, 2) for project in self.projections]
        x = self.first_norm(x + self.mix(F.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.feed_forward(x))


def bert_step(compiled: bool, batches: int, device: str, trains: bool) -> Contest:
    """Forward, backward and SGD under autocast. The compiler takes one layer at a time."""
    lengths = torch.cat([WORKLOADS["text"].lengths() for _ in range(batches)])
    ids = torch_ragged.nested_tensor([torch.randint(30_000, (n,)) for n in lengths], device=device)
    padded_ids, real, longest = ids.to_padded_tensor(0), ~ids.padding_mask(), int(lengths.max())
    with torch.device(device):
        tokens, layers = nn.Embedding(30_000, 768), nn.ModuleList(BertLayer() for _ in range(12))
    optimizer = torch.optim.SGD([*tokens.parameters(), *layers.parameters()], lr=0, fused=True)
    runs = [torch.compile(layer, fullgraph=True) if compiled else layer for layer in layers]

    def step(embed: Callable[[], Tensor], mask: Tensor | None, rows: Callable[[Tensor], Tensor]) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            x = embed()
            for run in runs:
                x = run(x, mask)
        output = rows(x)
        output[:, 0].square().mean().backward()
        optimizer.step()
        return output.detach()

    def jagged() -> Tensor:
        return torch.nested.nested_tensor_from_jagged(tokens(ids.values()), ids.offsets(), None, 1, 1, longest)

    unpad = partial(torch_ragged.ops.from_padded, offsets=ids.offsets(), total_length=len(ids.values()))
    return Contest(
        {"python": partial(step, lambda: tokens(ids), None, lambda x: x.values())},
        {
            "padded": partial(step, lambda: tokens(padded_ids), real[:, None, None], unpad),
            "torch.nested": partial(step, jagged, None, lambda x: x.values()),
        },
        tolerance=0.05,
    )


def cases() -> Iterator[Case]:
    yield Case("MiniLM", "512 paragraphs", embed_paragraphs, False, False, devices=("cpu",))
    for compiled in (False, True):
        name = "compiled" if compiled else "eager"
        yield Case("BERT-base step", name, partial(bert_step, compiled, 1), False, False, devices=("cuda",))
    yield Case("BERT-base step", "eager, 192 items", partial(bert_step, False, 3), False, False, devices=("cuda",))
    for kind, lengths in {
        Encoder: partial(log_normal, 64, 60, 512),
        Recommender: partial(log_normal, 1024, 12, 200),
    }.items():
        for compiled in (False, True):
            name = f"{kind.__name__.lower()}, {'compiled' if compiled else 'eager'}"
            yield Case("training step", name, partial(training_step, kind, lengths, compiled), False, False)
