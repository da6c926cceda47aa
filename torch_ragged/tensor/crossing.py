"""Slices of a ragged dim at the edge of a compiled graph.

Such a slice is a copy, and its tie to its origin does not cross the edge. We do not know which of the call's other
batches it was cut from, so it raises wherever a change to any of them could have mattered.
"""

import collections
import threading
import weakref
from typing import Any

from .._private import has_memory, memory_id, version_of
from .aliasing import ReadOnly
from .errors import running

_MOST_BATCHES = 64  # that are remembered of one call, since a graph without such inputs does not show where it starts
_REASON = "it is a slice of a ragged dim that has passed into or out of a compiled function"
_STALE = (
    "A slice of a ragged dim has passed into or out of a compiled function, and a batch that it may have been cut from "
    "has since been changed in place. Slice it after the change, or clone the slice where you cut it."
)


class _Call(threading.local):
    """The real batches that the latest call of a graph took, and those that it gave with their versions."""

    def __init__(self) -> None:
        self.inputs: collections.deque[Any] = collections.deque(maxlen=_MOST_BATCHES)
        self.outputs: collections.deque[Any] = collections.deque(maxlen=_MOST_BATCHES)


_call = _Call()


def note_input(x: Any) -> None:
    if _call.outputs:
        _Call.__init__(_call)
    _call.inputs.append(weakref.ref(x))


def note_output(x: Any) -> None:
    _call.outputs.append((weakref.ref(x), version_of(x._rows)))


class SliceOutput(ReadOnly):
    """The source of a real slice that a graph has returned."""

    def __init__(self, x: Any, of_input: bool) -> None:
        super().__init__(_REASON)
        self.slice, self.of_input = weakref.ref(x), of_input
        inputs = [each for each in (ref() for ref in _call.inputs) if each is not None] if of_input else []
        self.others = [(weakref.ref(each), version_of(each._rows)) for each in inputs] or _call.outputs

    def origins(self) -> list[tuple[Any, Any]]:
        alive = [(each(), version) for each, version in self.others]
        return [(x, version) for x, version in alive if x is not None and x is not self.slice()]

    def refresh(self) -> None:
        if any(version_of(x._rows) != version for x, version in self.origins()):
            raise RuntimeError(_STALE)

    def write_back(self) -> None:
        if not self.is_a_copy():
            super().write_back()

    def is_a_copy(self) -> bool:
        """Whether nothing is left that it could be a view of."""
        return not self.of_input and not self.origins()


class FakeSlice(ReadOnly):
    """The source of a fake slice that a graph takes, or of one that the compiler has rebuilt among its outputs."""

    def __init__(self, is_from_outside: bool) -> None:
        super().__init__(_REASON)
        self.is_from_outside, self.seen = is_from_outside, running.writes_to_inputs

    def refresh(self) -> None:
        if self.is_from_outside and self.seen != running.writes_to_inputs:
            raise RuntimeError(_STALE)

    def leads_to_graph_input(self) -> bool:
        return self.is_from_outside


def note_fake_input(x: Any) -> None:
    if has_memory(x._rows):
        running.graph_inputs[memory_id(x._rows)] = x
