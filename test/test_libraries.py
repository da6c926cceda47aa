"""Batches in the libraries that people use around a model."""

import copy
import pickle

import accelerate
import einops
import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from support import each_alone
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import torch_ragged as nested
from torch_ragged.data import collate

ITEMS = [torch.arange(2.0 * n).view(n, 2) + n for n in (3, 0, 6, 2, 4)]
ALL = list(range(len(ITEMS)))


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize(
    ("function", "chosen"),
    [
        (lambda data: data[1:4], [1, 2, 3]),
        (lambda data: data[torch.tensor([4, 0])], [4, 0]),
        (lambda data: data[data["number"] > 2], [3, 4]),
        (lambda data: data.chunk(2)[1], [3, 4]),
        (lambda data: data.split([2, 3])[0], [0, 1]),
        (lambda data: torch.cat([data[3:], data[:1]]), [3, 4, 0]),
        (lambda data: torch.cat([data[:1], *data.chunk(3)]), [0, *ALL]),
        (lambda data: torch.cat([*data.chunk(3), data[:1]]), [*ALL, 0]),
        (lambda data: data.consolidate(), ALL),
        (lambda data: data.consolidate().to("cpu"), ALL),
        (lambda data: pickled(data.consolidate()), ALL),
        (lambda data: data.to(torch.float64).to("cpu").float(), ALL),
        (lambda data: data.clone().contiguous().detach(), ALL),
        (pickled, ALL),
        (copy.deepcopy, ALL),
    ],
)
def test_tensordict(function, chosen, dim):
    items = [item.transpose(0, dim - 1) for item in ITEMS]
    data = TensorDict({"x": nested.nested_tensor(items, jagged_dim=dim), "number": torch.arange(5.0)}, [5])
    result = function(data)
    assert result["number"].tolist() == chosen
    assert_close(list(result["x"].unbind()), [items[i] for i in chosen])
    assert_close(result["x"].values(), torch.cat([items[i] for i in chosen], dim - 1))
    assert_close(data[2]["x"], items[2])


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(9, 4), nn.Linear(4, 2)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def forward(self, ids):
        return self.head(self.tokens(ids).mean(1))

    def training_step(self, batch):
        loss = F.cross_entropy(self(batch["ids"]), batch["label"])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("accuracy", self.accuracy(self(batch["ids"]), batch["label"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


SAMPLES = [{"ids": torch.arange(n) + i, "label": i % 2} for i, n in enumerate((3, 1, 6, 2, 4))]


def trained_item_by_item(model):
    """For an epoch in batches of two. Also gives the mean loss."""
    model, losses = copy.deepcopy(model), []
    optimizer = model.configure_optimizers()
    for first in range(0, len(SAMPLES), 2):
        batch = SAMPLES[first : first + 2]
        losses += [F.cross_entropy(model(each["ids"][None]), torch.tensor([each["label"]])) for each in batch]
        optimizer.zero_grad()
        torch.stack(losses[first:]).mean().backward()
        optimizer.step()
    return model, torch.stack(losses).mean()


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*workers", "ignore:.*batch_size")
def test_a_lightning_fit(tmp_path):
    model, loader = Classifier(), DataLoader(SAMPLES, 2, collate_fn=collate)
    wanted, loss = trained_item_by_item(model)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, default_root_dir=tmp_path)
    trainer.fit(model, loader, loader)
    assert_close(model.state_dict(), wanted.state_dict())
    right = [wanted(each["ids"][None]).argmax().item() == each["label"] for each in SAMPLES]
    assert_close(trainer.callback_metrics["loss_epoch"], loss)
    assert trainer.callback_metrics["accuracy"].item() == pytest.approx(sum(right) / len(right))


def test_accelerate():
    accelerator, model = accelerate.Accelerator(cpu=True), Classifier()
    wanted, _ = trained_item_by_item(model)
    loader, seen = DataLoader(SAMPLES, 2, collate_fn=collate), []
    model, optimizer, loader = accelerator.prepare(model, model.configure_optimizers(), loader)
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(F.cross_entropy(model(batch["ids"]), batch["label"]))
        optimizer.step()
        seen += accelerator.gather_for_metrics(batch["ids"]).unbind()
    assert_close(model.state_dict(), wanted.state_dict())
    assert_close(seen, [each["ids"] for each in SAMPLES])


def _scores_and_labels(x):
    return x.transpose(1, 2), x.cumsum(1).argmax(-1)


@pytest.mark.parametrize(
    ("metric", "arguments"),
    [
        (torchmetrics.MeanSquaredError, lambda x: (x, x.sin())),
        (torchmetrics.MeanAbsoluteError, lambda x: (x, x.sin())),
        (torchmetrics.MeanMetric, lambda x: (x,)),
        (lambda: torchmetrics.Accuracy("binary"), lambda x: (x.sigmoid(), (x.sin() > 0.5).long())),
        (lambda: torchmetrics.F1Score("multiclass", num_classes=3, average="macro"), _scores_and_labels),
        (lambda: torchmetrics.Accuracy("multiclass", num_classes=3, ignore_index=1), _scores_and_labels),
        (lambda: torchmetrics.ConfusionMatrix("multiclass", num_classes=3), _scores_and_labels),
        (lambda: torchmetrics.AUROC("binary"), lambda x: (x.sigmoid(), (x.cumsum(1) > 0).long())),
        (torchmetrics.text.Perplexity, lambda x: (x, x.cumsum(1).argmax(-1))),
    ],
)
def test_torchmetrics_count_the_real_rows(metric, arguments):
    items, wanted = [torch.randn(n, 3) for n in (7, 2, 12)], metric()
    for item in items:
        wanted.update(*arguments(item[None]))
    assert_close(metric()(*arguments(nested.nested_tensor(items))), wanted.compute())


def test_a_metric_that_moves_the_classes_before_the_batch_takes_the_values():
    scores = nested.nested_tensor([torch.randn(n, 3) for n in (7, 2, 12)])
    labels, metric = scores.argmax(-1), torchmetrics.AUROC("multiclass", num_classes=3)
    with pytest.raises(NotImplementedError, match="reshape that mixes the batch"):
        metric(scores.transpose(1, 2), labels)
    assert metric((scores * 100).values(), labels.values()) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: einops.rearrange(x, "b t (h d) -> b h t d", h=2),
        lambda x: einops.rearrange(einops.rearrange(x, "b t (h d) -> b h t d", h=2), "b h t d -> b t (d h)"),
        lambda x: einops.rearrange(x, "b (t two) d -> b t (two d)", two=2),
        lambda x: einops.reduce(x, "b t d -> b d", "mean"),
        lambda x: einops.reduce(x, "b (t two) d -> b t d", "max", two=2),
        lambda x: einops.repeat(x, "b t d -> b t copies d", copies=3),
        lambda x: einops.einsum(x, x, "b s d, b t d -> b s t"),
    ],
)
def test_einops(function):
    items = [torch.randn(n, 4) for n in (6, 2, 4)]
    x, wanted = nested.nested_tensor(items), each_alone(function, items)
    assert_close(list(function(x).unbind()), wanted)
    assert_close(list(nested.per_item(function, loop=False)(x).unbind()), wanted)
