"""What the rules raise, and how a message names a function or the user's line."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

WAYS_OUT = (
    "Wrap the code in torch_ragged.per_item, which gives each item its own length. Or use x.positions() for "
    "arange(T), x.lengths() for the lengths as a tensor, or x.padded_shape for the sizes of the padded form."
)


class Unsupported(NotImplementedError):
    """What a function cannot do on a RaggedTensor. Inside per_item, torch's own function then serves each item."""


class Refused(RuntimeError):
    """What per_item cannot do, not even item by item."""


class Disagreement(BaseException):
    """Inside per_item, Python needs one value and the items have several. The batch splits by ``values``.

    It is no Exception, so that a model's ``except Exception`` lets it through.
    """

    def __init__(self, values: Sequence[Any], what: str) -> None:
        super().__init__(what)
        self.values, self.what, self.line = values, what, user_line()
        self.may_be_an_error = False  # the items run alone to find out


def name_of(func: Callable[..., Any] | str) -> str:
    name = func if isinstance(func, str) else getattr(func, "__name__", "this function")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[union-attr]


def unsupported(func: Callable[..., Any] | str, what: str = "") -> Unsupported:
    return Unsupported(
        f"{name_of(func)}{what and ' '}{what} is not supported on a RaggedTensor. Wrap the code in "
        "torch_ragged.per_item, or call to_padded_tensor() for a dense tensor."
    )


def user_line() -> str:
    """The innermost line that is neither torch's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torch_ragged"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
