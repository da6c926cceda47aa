"""Trains a small language model on several processes, from a Parquet file. Run it again to resume.

torchrun --nproc-per-node 2 docs/examples/distributed_training.py run/
"""

import argparse
import collections
import re
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from torch_ragged.data import TokenBatchSampler, from_arrow

WORDS, LONGEST, WIDTH = 2000, 256, 64


def write_corpus(path: Path) -> None:
    """The paragraphs of Python's own help pages, as the numbers of their words. 0 is any rare word."""
    paragraphs = [re.findall(r"\w+|\S", text.lower()) for page in topics.values() for text in page.split("\n\n")]
    common = collections.Counter(word for words in paragraphs for word in words).most_common(WORDS - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, 1)}
    ids = [[numbers.get(word, 0) for word in words[:LONGEST]] for words in paragraphs if len(words) > 1]
    pq.write_table(pa.table({"ids": ids}), path)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 256, 0.0, batch_first=True), 2)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids) + self.places(ids.positions())
        return self.head(self.layers(x, is_causal=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="run", help="for the corpus and the checkpoint")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    corpus, checkpoint = options.folder / "corpus.parquet", options.folder / "checkpoint.pt"

    dist.init_process_group("gloo")
    leads = dist.get_rank() == 0
    if leads and not checkpoint.exists():
        options.folder.mkdir(parents=True, exist_ok=True)
        write_corpus(corpus)
    dist.barrier()
    texts = from_arrow(pq.read_table(corpus)["ids"])
    sampler = TokenBatchSampler(texts.lengths(), max_tokens=1024)

    torch.manual_seed(0)
    model = DistributedDataParallel(LanguageModel())
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    step = epoch = done_in_epoch = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step, epoch, done_in_epoch = saved["step"], saved["epoch"], saved["done_in_epoch"]

    progress = tqdm(total=options.steps, initial=step, disable=not leads)
    while step < options.steps:
        sampler.set_epoch(epoch, start=done_in_epoch)
        for indices in sampler:
            ids = texts[indices]
            targets = ids[:, 1:].flatten()
            loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), targets, reduction="sum")
            # Each token counts the same, whichever rank has it. DDP averages the ranks' gradients.
            totals = torch.tensor([len(targets), loss.item()])
            dist.all_reduce(totals)
            optimizer.zero_grad()
            (loss * dist.get_world_size() / totals[0]).backward()
            optimizer.step()
            step, done_in_epoch = step + 1, done_in_epoch + 1
            progress.set_postfix(loss=(totals[1] / totals[0]).item(), refresh=False)
            progress.update()
            if leads and (step % 50 == 0 or step == options.steps):
                state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
                place = {"step": step, "epoch": epoch, "done_in_epoch": done_in_epoch}
                torch.save(state | place, partial := checkpoint.with_suffix(".partial"))
                partial.replace(checkpoint)  # so that a killed run leaves a whole file
            if step == options.steps:
                break
        epoch, done_in_epoch = epoch + 1, 0
    progress.close()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
