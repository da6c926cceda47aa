"""A hierarchical attention network reads the words of each sentence, and then the sentences of each document."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ragged
from torch_ragged import per_item


class Reader(nn.Module):
    """Encodes a dense batch of sequences, and pools each by attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encode = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
        self.score = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        return (self.score(x).softmax(1) * x).sum(1)


class Classifier(nn.Module):
    def __init__(self, words: int = 20, width: int = 16) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(words, width), nn.Linear(width, 2)
        self.read_sentences, self.read_document = per_item(Reader(width)), Reader(width)

    def forward(self, ids: Tensor) -> Tensor:  # one document: (1, sentences, words)
        return self.head(self.read_document(self.read_sentences(self.words(ids))))


def random_documents(count: int) -> tuple[Tensor, Tensor]:
    """The label says whether the word 0 occurs."""
    lengths = [torch.randint(1, 6, (sentences,)) for sentences in torch.randint(1, 4, (count,))]
    documents = [[torch.randint(20, (n,)).tolist() for n in each] for each in lengths]
    ids = torch_ragged.nested_tensor(documents, jagged_dim=(1, 2))
    return ids, (ids == 0).any((1, 2)).long()


torch.manual_seed(0)
model = per_item(Classifier())
compiled, optimizer = torch.compile(model, fullgraph=True), torch.optim.Adam(model.parameters(), 0.01)
for _ in range(60):
    ids, labels = random_documents(32)
    optimizer.zero_grad()
    F.cross_entropy(compiled(ids), labels).backward()
    optimizer.step()

ids, labels = random_documents(200)
accuracy = (model(ids).argmax(1) == labels).float().mean().item()
print(f"accuracy on new documents: {accuracy:.2f}")
assert accuracy > 0.95
