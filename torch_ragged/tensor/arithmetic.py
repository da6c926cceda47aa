"""Python's operators, for the classes that stand for a number which differs by item."""

import math
import operator
from collections.abc import Callable
from typing import Any

Operation = Callable[..., Any]

BINARY: dict[str, Operation] = {
    name: getattr(operator, name) for name in "add sub mul truediv floordiv mod pow lshift rshift".split()
} | {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "sym_max": max, "sym_min": min}
UNARY: dict[str, Operation] = {
    "neg": operator.neg,
    "abs": abs,
    "ceil": math.ceil,
    "floor": math.floor,
    "trunc": math.trunc,
    "round": round,
    "sym_float": float,
}
COMPARISONS: dict[str, Operation] = {name: getattr(operator, name) for name in "eq ne lt le gt ge".split()}


class Arithmetic:
    """Sends every operator to ``calculate`` or ``compare``, with the operator's name and its operands in order."""

    def calculate(self, name: str, *operands: Any) -> Any:
        raise NotImplementedError

    def compare(self, name: str, other: Any) -> Any:
        raise NotImplementedError

    def __pos__(self) -> Any:
        return self

    def __bool__(self) -> bool:
        return self.compare("ne", 0)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self.calculate("floordiv", self, other), self.calculate("mod", self, other)


def _add_methods(name: str) -> None:
    def forward(self: Arithmetic, *other: Any) -> Any:
        return self.calculate(name, self, *other)

    def reflected(self: Arithmetic, other: Any) -> Any:
        return self.calculate(name, other, self)

    def comparison(self: Arithmetic, other: Any) -> Any:
        return self.compare(name, other)

    setattr(Arithmetic, f"__{name}__", comparison if name in COMPARISONS else forward)
    if name in BINARY:
        setattr(Arithmetic, f"__r{name}__", reflected)


for _name in (*BINARY, *UNARY, *COMPARISONS):
    _add_methods(_name)
