"""Cases for image, speech and point-cloud models under ``per_item``. The weights are random, which times the same."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torch_ragged

from .harness import Call, Case, Contest
from .models import paragraphs
from .workloads import log_normal

SORTED_BATCH_SIZES = 4, 16


class Work(NamedTuple):
    model: nn.Module
    function: Callable[..., Tensor]  # one row for each item of a dense batch; a second argument is its mask
    items: list[Tensor]
    equal_shape: tuple[int, ...]  # of the items of the limit, which have as many rows in all
    masks: bool = False


def resnet(count: int, low: int, high: int) -> Work:
    import transformers

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = transformers.ResNetModel(transformers.ResNetConfig(**sizes))
    items = [torch.rand(3, *torch.randint(low, high + 1, (2,)).tolist()) for _ in range(count)]
    side = round((sum(item[0].numel() for item in items) / count) ** 0.5)
    return Work(model, lambda x: model(x).pooler_output.flatten(1), items, (3, side, side))


def wav2vec2() -> Work:
    import transformers

    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(mask_time_prob=0))
    items = [torch.randn(n) for n in log_normal(12, 19_200, 160_000).clamp_min(4000)]
    return Work(model, lambda x: model(x).last_hidden_state[:, 0], items, (sum(map(len, items)) // 12,))


def mpnet() -> Work:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-mpnet-base-v2")
    model = transformers.MPNetModel(transformers.MPNetConfig(max_position_embeddings=514))
    items = list(map(torch.tensor, tokenizer(paragraphs(128), truncation=True, max_length=384)["input_ids"]))
    shape = (sum(map(len, items)) // 128,)
    return Work(model, lambda *inputs: model(*inputs).last_hidden_state[:, 0], items, shape, masks=True)


def within_sets(kind: str) -> Work:
    width = 3 if kind == "kNN" else 128
    model = nn.Linear(width, width)

    def neighbours(x: Tensor) -> Tensor:
        points = model(x)
        return torch.cdist(points, points).topk(8, largest=False).values[..., -1].mean(1, keepdim=True)

    def max_sim(x: Tensor) -> Tensor:
        return (model(x[:, :8]) @ x.mT).amax(2).sum(1, keepdim=True)

    items = [torch.randn(n, width) for n in torch.randint(10, 201, (1000,))]
    return Work(model, neighbours if kind == "kNN" else max_sim, items, (sum(map(len, items)) // 1000, width))


def contest(make: Callable[[], Work], is_step: bool, device: str, trains: bool) -> Contest:
    work = make()
    model = work.model.to(device).eval().requires_grad_(is_step)
    items = [item.to(device) for item in work.items]

    def over(function: Callable[..., Tensor], batches: list[tuple[Any, ...]]) -> Call:
        """In a step, each batch has its own backward pass, and their gradients add up."""

        def call() -> Tensor:
            model.zero_grad()
            outputs = []
            for batch in batches:
                outputs.append(function(*batch))
                if is_step:
                    outputs[-1].square().sum().backward()
            return torch.cat(outputs).detach()

        return call

    def padded(group: list[Tensor]) -> tuple[Tensor, ...]:
        batch = torch_ragged.nested_tensor(group)
        return (batch.to_padded_tensor(1), (~batch.padding_mask()).long())[: 1 + work.masks]

    peers = {"loop": over(work.function, [(item[None],) for item in items])}
    by_size = sorted(items, key=Tensor.numel)
    for size in (*SORTED_BATCH_SIZES, len(items)):
        name = "padded" if size == len(items) else f"sorted batches of {size}"
        fills = len(items) * by_size[-1].numel() < 4 * sum(map(Tensor.numel, items))  # or it is far behind the others
        if size < len(items) or fills:
            peers[name] = over(work.function, [padded(by_size[i : i + size]) for i in range(0, len(items), size)])
    equal = by_size[-1].flatten().repeat(1 + torch.Size(work.equal_shape).numel() // by_size[-1].numel())
    equal = equal[: torch.Size(work.equal_shape).numel()].view(work.equal_shape)
    return Contest(
        {"python": over(torch_ragged.per_item(work.function, loop=False), [(torch_ragged.nested_tensor(items),)])},
        peers,
        limit=over(work.function, [(torch.stack([equal] * len(items)),)]),
        tolerance=2e-3,
        unchecked=set(peers) - {"loop"},
        weighs=True,
    )


def cases() -> Iterator[Case]:
    for family, name, make in [
        ("ResNet-18, small", "256 images with sides of 24 to 96", partial(resnet, 256, 24, 96)),
        ("ResNet-18, large", "24 images with sides of 160 to 448", partial(resnet, 24, 160, 448)),
        ("wav2vec2", "12 clips of median 1.2 s", wav2vec2),
        ("MPNet", "128 paragraphs", mpnet),
        ("within sets", "kNN in 1,000 clouds of 10 to 200", partial(within_sets, "kNN")),
        ("within sets", "MaxSim in 1,000 items of 10 to 200", partial(within_sets, "MaxSim")),
    ]:
        for is_step in (False, True):
            label = f"{name}, {'training step' if is_step else 'inference'}"
            yield Case(family, label, partial(contest, make, is_step), False, False, 3, ("cpu",))
