"""Keeps the compiler's front end out of the functions that touch autograd.

This imports the compiler, which takes over a second, so only code that is being compiled imports it.
"""

import torch

from . import type as _type

for _function in (_type._wrap, _type._unwrap, _type._renew):
    torch.compiler.allow_in_graph(_function)
