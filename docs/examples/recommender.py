"""Trains a recommender in which a dense candidate attends to each user's ragged history."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ragged as nested


class Recommender(nn.Module):
    def __init__(self, products: int, width: int) -> None:
        super().__init__()
        self.products, self.keys_and_values = nn.Embedding(products, width), nn.Linear(width, 2 * width)
        self.score = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, histories: Tensor, candidates: Tensor) -> Tensor:
        candidate = self.products(candidates)[:, None]  # dense, (B, 1, width)
        keys, values = self.keys_and_values(self.products(histories)).chunk(2, -1)  # ragged, (B, T, width)
        interest = F.scaled_dot_product_attention(candidate, keys, values)  # dense; 0 for a user with no history
        return self.score(interest * candidate).flatten()


torch.manual_seed(0)
model = Recommender(30, 32)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)

for _ in range(150):
    histories = nested.nested_tensor([torch.randint(30, (n,)) for n in torch.randint(0, 30, (128,))])
    candidates = torch.randint(30, (128,))
    bought_before = (histories == candidates[:, None]).any(dim=1).float()
    loss = F.binary_cross_entropy_with_logits(model(histories, candidates), bought_before)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"loss: {loss.item():.3f}")
assert loss < 0.2
