"""Fast PyTorch operators for batches whose items differ in length."""

import torch  # noqa: F401  (loads the libraries that the extension links to)

from . import ops, rnn
from .ops import cat, constant_pad_nd, sparse_mul, sparse_zero_

__all__ = ["cat", "constant_pad_nd", "ops", "rnn", "sparse_mul", "sparse_zero_"]
