"""Keeps the compiler's front end out of the functions that touch autograd, and from taking a batch for dense.

This imports the compiler, which takes over a second, so only code that is being compiled imports it.
"""

import torch

from .._private import hide_static_shape, show_rules_to_modules
from . import history
from .type import RaggedTensor

for _function in (history._wrap, history._unwrap, history._renew):
    torch.compiler.allow_in_graph(_function)
hide_static_shape(RaggedTensor)
show_rules_to_modules(RaggedTensor)
