"""What the rules raise, and how a message names a function or the user's line."""

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

WAYS_OUT = (
    "Wrap the code in torch_ragged.per_item, which gives each item its own length. Or use x.positions() for "
    "arange(T), x.lengths() for the lengths as a tensor, or x.padded_shape for the sizes of the padded form."
)


class Unsupported(NotImplementedError):
    """What a function cannot do on a RaggedTensor. Inside per_item, torch's own function then serves each item."""


class _Running(threading.local):
    items: Any = None  # those of the innermost per_item call in this thread
    interruption: BaseException | None = None
    line: str = ""  # under the compiler, the user's line
    writes_to_inputs = 0  # under the compiler, to any of ``graph_inputs``

    def __init__(self) -> None:
        self.graph_inputs: Any = weakref.WeakValueDictionary()  # the fake batches that graphs take, by their memory


running = _Running()


class Interruption(BaseException):
    """Ends a run of a per_item function, even if the function catches it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if running.items is not None:
            running.interruption = self


class Refused(Interruption, RuntimeError):
    """What per_item cannot do, not even item by item."""


class Disagreement(Interruption):
    """Inside per_item, Python needs one value and the items have several. The batch splits by ``values``."""

    def __init__(self, values: Sequence[Any], what: str) -> None:
        super().__init__(what)
        self.values, self.what, self.line = values, what, user_line()


def name_of(func: Callable[..., Any] | str) -> str:
    name = func if isinstance(func, str) else getattr(func, "__name__", "this function")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[union-attr]


def unsupported(func: Callable[..., Any] | str, what: str = "") -> Unsupported:
    return Unsupported(
        f"{name_of(func)}{what and ' '}{what} is not supported on a RaggedTensor. Wrap the code in "
        "torch_ragged.per_item, or call to_padded_tensor() for a dense tensor."
    )


def is_library(frame: FrameType) -> bool:
    """Whether it runs torch's code or ours."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torch_ragged")


def user_line() -> str:
    """The innermost line that is neither torch's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back and is_library(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
