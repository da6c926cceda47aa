"""Keeps the compiler's front end out of the functions that touch autograd, and from taking a batch for dense.

This imports the compiler, which takes over a second, so only code that is being compiled imports it.
"""

from typing import Any

import torch
from torch import Tensor

from .._private import assume, hide_static_shape, show_rules_to_modules
from . import history
from .type import RaggedTensor

for _function in (history._wrap, history._unwrap, history._renew):
    torch.compiler.allow_in_graph(_function)
hide_static_shape(RaggedTensor)
show_rules_to_modules(RaggedTensor)


@torch.compiler.allow_in_graph
def equate_trimmed(rows: Tensor, offsets: Tensor, start: Any, stop: Any) -> Tensor:
    """Tells the compiler that slices such as ``[:-1]`` and ``[1:]`` of the same items have as many rows."""
    trims = (start is None or (type(start) is int and start >= 0)) and (
        stop is None or (type(stop) is int and stop < 0)
    )
    if trims and isinstance(rows.shape[0], torch.SymInt):
        totals = vars(offsets).setdefault("_trimmed_totals", {})
        assume(rows.shape[0] == totals.setdefault((start or 0) - (stop or 0), rows.shape[0]))
    return rows
