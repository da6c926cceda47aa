"""What one call of a per_item function keeps from one run of the function to the next."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._private import memory_id
from ..tensor.errors import Refused

# What a rule or torch raises for a call that it does not take. Other exceptions steer, as checkpointing's do.
CALL_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, AssertionError, AttributeError, ArithmeticError)


class Settings:
    shares: Any = None  # a LossShares, if the mean of the items' losses is to be the loss of the batch

    def __init__(self, loop: bool, shares: Any = None) -> None:
        self.loop, self.shares = loop, shares
        self.said: set[tuple[str, str]] = set()

    def allow_loop(self, what: str, line: str, reason: str = "") -> None:
        """Raises, or says it once."""
        if not self.loop:
            raise Refused(f"per_item(loop=False): {what}, at {line}.{reason}")
        if (what, line) not in self.said:
            self.said.add((what, line))
            file, _, number = line.rpartition(":")
            warnings.warn_explicit(f"per_item: {what}. This is right, but slower.", UserWarning, file, int(number))


class CallState:
    def __init__(self, settings: Settings, count: int) -> None:
        self.settings, self.count = settings, count
        # The lines whose tensors the function later fills with each item's own data.
        self.lines_of_buffers: set[str] = set()
        # The first step that must be taken once, for all items together, and its line.
        self.step_for_all: str | None = None
        self._before_writes: dict[object, tuple[Tensor, Tensor]] = {}

    def keep_for_undo(self, tensor: Tensor) -> None:
        key = memory_id(tensor), tensor.storage_offset(), tensor.shape
        if key not in self._before_writes:
            self._before_writes[key] = tensor, tensor.detach().clone()

    def undo(self) -> None:
        """So that the function can start again on the same items."""
        if any(tensor.grad_fn is not None for tensor, _ in self._before_writes.values()):
            raise Refused(f"per_item must run the function again, but cannot take back {self.step_for_all}.")
        with torch.no_grad():
            for tensor, before in reversed(self._before_writes.values()):
                tensor.copy_(before)
        self.forget()

    def forget(self) -> None:
        self._before_writes.clear()
        self.step_for_all = None
