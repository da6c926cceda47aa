"""Trains torch's own TransformerEncoder to tell whether a sequence holds a 0. There is no padding, and no mask."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_ragged as nested

torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(20, 32),
    nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2),
    nn.Linear(32, 2),
)
optimizer = torch.optim.Adam(model.parameters(), 3e-3)  # torch.compile(model, fullgraph=True) trains the same way

for _ in range(60):
    ids = nested.nested_tensor([torch.randint(20, (n,)) for n in torch.randint(1, 30, (32,))])
    loss = F.cross_entropy(model(ids).mean(dim=1), (ids == 0).any(dim=1).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"loss: {loss.item():.3f}")
assert loss < 0.2
