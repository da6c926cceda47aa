"""Runs the six core operators on the paragraphs of Python's own manual, beside their torch counterparts."""

import re
import timeit
import warnings
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch.nn.utils import rnn as torch_rnn

import torch_ragged
from torch_ragged import ops, rnn

warnings.filterwarnings("ignore", message=".*(beta state|prototype stage|invariant checks)")


def compare(
    step: str, ours: Callable[[], Any], theirs: Callable[[], Any], view: Callable[[Any], Any] = lambda x: x
) -> Any:
    result = ours()
    torch.testing.assert_close(view(result), view(theirs()))
    mine, other = (min(timeit.repeat(call, number=1, repeat=7)) * 1e3 for call in (ours, theirs))
    print(f"{step:<48}{mine:>10.3f} ms{other:>10.3f} ms{other / mine:>8.1f}x  equal")
    return result


paragraphs = [re.findall(r"\w+", text.lower()) for topic in topics.values() for text in topic.split("\n\n")]
words = {word: number for number, word in enumerate(sorted({w for text in paragraphs for w in text}), 2)}
texts = [torch.tensor([words[word] for word in text]) for text in paragraphs if text]
print(f"{len(texts):,} paragraphs, {sum(map(len, texts)):,} words\n")
print(f"{'':<48}{'torch_ragged':>13}{'torch':>13}")

ids, offsets = ops.nested_tensor(texts)
lengths = offsets.diff()
compare(
    "nested_tensor: batch the paragraphs",
    lambda: ops.nested_tensor(texts)[0],
    lambda: torch.nested.nested_tensor(texts, layout=torch.jagged).values(),
)

table = torch.randn(len(words) + 2, 32)
vectors = table[ids]
jagged = torch.nested.nested_tensor_from_jagged(vectors, offsets, max_seqlen=int(lengths.max()))
padded = compare(
    "to_padded: pad their word vectors", lambda: ops.to_padded(vectors, offsets), lambda: jagged.to_padded_tensor(0)
)
padded = compare(
    "constant_pad_nd: put a start row ahead of each",
    lambda: torch_ragged.constant_pad_nd(padded, (0, 0, 1, 0), 1.0),
    lambda: torch.nn.functional.pad(padded, (0, 0, 1, 0), value=1.0),
)
parts = [padded, torch.randn(padded.size(1), 8).expand(len(texts), -1, -1)]
padded = compare("cat: join position features", lambda: torch_ragged.cat(parts, 2), lambda: torch.cat(parts, 2))

lstm = torch.nn.LSTM(40, 16).requires_grad_(False)
compare(
    "pack_padded: pack them for an LSTM",
    lambda: rnn.pack_padded_sequence(padded, lengths + 1, batch_first=True, enforce_sorted=False),
    lambda: torch_rnn.pack_padded_sequence(padded, lengths + 1, batch_first=True, enforce_sorted=False),
    view=lambda sequence: lstm(sequence)[1][0],
)

places = torch.stack([torch.repeat_interleave(lengths), ids])
counts = torch.sparse_coo_tensor(places, torch.ones(len(ids)), (len(texts), len(table))).coalesce()
rarity = (len(texts) / (1 + counts.indices()[1].bincount(minlength=len(table)))).log()
compare(
    "sparse_mul: weight the term matrix by rarity",
    lambda: torch_ragged.sparse_mul(counts, rarity),
    lambda: counts * rarity,
)
