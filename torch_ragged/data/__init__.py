"""From a dataset to ragged batches: collation, sampling by a budget of tokens, and Arrow."""

from .arrow import from_arrow, to_arrow
from .collation import collate
from .sampler import TokenBatchSampler

__all__ = ["TokenBatchSampler", "collate", "from_arrow", "to_arrow"]
