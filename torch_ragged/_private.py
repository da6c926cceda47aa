"""Every private name of torch that the Python code uses, each with its reason."""

from typing import Any

import torch
from torch import Tensor

# Inside a rule, calls on a RaggedTensor must not come back to the rules.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
# torch.func would unwrap a subclass that has a history of its own.
in_func_transform = torch._C._are_functorch_transforms_active
# A check of data that the compiler keeps, and that does not wait for a GPU.
assert_async = torch._assert_async
# Tells the compiler a fact about a size that depends on data.
assume = torch._check
# The compiler treats these dims of an input as dynamic, without a mark on each tensor.
DYNAMIC_DIMS = "_dynamo_weak_dynamic_indices"


def view_base(tensor: Tensor) -> Tensor:
    """The tensor whose history an in-place change to ``tensor`` rewrites."""
    base = tensor._base
    return tensor if base is None else base


def jagged_dim_of(tensor: Any) -> int:
    """torch's jagged tensors have no public way to ask."""
    return tensor._ragged_idx
