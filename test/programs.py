"""Small models, and a training step on a batch that is built from CPU data."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_ragged as nested

WIDTH, VOCABULARY = 32, 50


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.mix = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.places = nn.Parameter(torch.randn(64, WIDTH))

    def heads(self, x):
        return [part.unflatten(-1, (4, -1)).transpose(1, 2) for part in self.mix(x).chunk(3, -1)]


class Encoder(Base):
    """With dropout, and pooled in several ways."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.1, batch_first=True)

    def forward(self, ids):
        x = self.layer(self.tokens(ids))
        pooled = x[:, 0] + x[:, -1] + x.mean(1) + x.max(1).values + x.std(1) + (x.softmax(1) * x.cumsum(1)).sum(1)
        return (pooled + x.sort(1).values.logsumexp(1) + x.topk(2, 1).values.sum(1)).square().mean()


class Decoder(Base):
    def forward(self, ids):
        x = nested.per_item(self.features, loop=False)(ids[:, :-1])
        return F.cross_entropy((x @ self.tokens.weight.T).values(), ids[:, 1:].values())

    def features(self, ids):
        x = self.tokens(ids) + self.places[: ids.size(1)]
        return F.scaled_dot_product_attention(*self.heads(x), is_causal=True).transpose(1, 2).flatten(2)


class AttentionByHand(Base):
    def forward(self, ids):
        q, k, v = self.heads(self.tokens(ids))
        scores = q @ k.mT
        return (scores.softmax(-1) @ v + F.scaled_dot_product_attention(q, k, v, scores / 2)).square().mean()


class Convolutions(Base):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(WIDTH, 8, 3, 2, 2), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool1d(2))

    def forward(self, ids):
        x = self.layers(self.tokens(ids).transpose(1, 2))
        return (x.mT @ (x @ x.mT)).square().mean()


PROGRAMS = {kind.__name__: kind for kind in (Encoder, Decoder, AttentionByHand, Convolutions)}


def training_step(name, device, autocast=False):
    with torch.device(device):
        model = PROGRAMS[name]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        items = [torch.randint(VOCABULARY, (n,)) for n in (5, 60, 3, 17)]
        ids = nested.nested_tensor(items).pin_memory() if autocast else None
        ids = nested.nested_tensor(items, device=device) if ids is None else ids.to(device, non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(ids)
        loss.backward()
        optimizer.step()
        return loss

    return step
