"""How the compiler's front end sees us: each call is one node, whose rule runs later, on fake tensors.

The front end holds a length as the expression that gives it, and the node works it out. This file imports the compiler,
which takes over a second, so only code that is being compiled imports it.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import allow_in_graph, assume_constant_result, is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from .._private import (
    HigherOrderOperator,
    allow_sizes_from_data,
    excuse_hidden_sizes,
    is_compiling,
    run_eagerly,
    traced_line,
    with_rules,
    without_modes,
)
from . import dynamo_patch  # noqa: F401
from .arguments import Args, Kwargs
from .arithmetic import BINARY, COMPARISONS, Arithmetic
from .dispatch import is_machinery
from .errors import name_of, running, unsupported
from .number import Number, on_sizes
from .registry import RULES, SIZE_QUERIES, Function, functions_named, getters

# Tags of the tuples that stand for these in a node's arguments.
_NUMBER, _SLICE = "torch_ragged.number", "torch_ragged.slice"
# The front end answers these from the wrapper itself.
_ABOUT_THE_WRAPPER = {
    *functions_named("dim ndimension is_floating_point is_complex element_size get_device"),
    *getters("dtype device ndim is_cpu is_cuda is_meta is_mps is_sparse is_quantized requires_grad itemsize"),
}
# The front end asks us to look up those of a tensor's methods that are written in Python.
_PYTHON_METHODS = {method.__get__: method for method in vars(Tensor).values() if inspect.isfunction(method)}
# These give a number or a bool, which a node cannot return.
_COUNTS = set(functions_named("numel nelement"))
_QUESTIONS = set(functions_named("is_contiguous is_conj is_neg"))
_LAYOUT = getters("layout")[0]
_BOTH = 2
# The front end of torch 2.11 cannot unpack our class, as in view(*x.shape[:2], -1).
_STARS_ONLY_TUPLES = torch.__version__.startswith("2.11.")
_FUNCTIONS: dict[str, Function] = {}


class TracedSplit(BaseException):
    """Inside per_item, the longest and the shortest item disagree on a comparison, which is in ``args``."""


class TracedLength(Arithmetic):
    """A number that differs by item. ``expression`` is ``(_NUMBER, "size", tensor, dim)`` or an operation on others."""

    def __init__(self, *expression: Any) -> None:
        self.expression = (_NUMBER, *expression)

    def calculate(self, name: str, *operands: Any) -> Any:
        for operand in operands:
            if isinstance(operand, Tensor):
                return call(_operate, (name, *operands), {})
        return TracedLength(name, *encoded(operands))

    def compare(self, name: str, other: Any) -> Any:
        if isinstance(other, Tensor):
            return call(_operate, (name, self, other), {})
        if not isinstance(other, TracedLength | int | float | torch.SymInt):
            return name == "ne"
        answer = ask(_compare, name, self, other)[0]
        if answer == _BOTH:
            raise TracedSplit(name, self, other)
        return answer == 1

    def __index__(self) -> int:
        return ask(_index, self)[0]

    __int__ = __index__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(func, args, kwargs or {})


class TracedShape:
    """As sizes.Shape. It is no tuple, since the front end would take a tuple's subclass apart too eagerly."""

    def __init__(self, sizes: list[Any], padded: Any) -> None:
        self.sizes, self.padded = sizes, padded

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.sizes[index]
        part = _shape(self.sizes[index], self.padded[index])
        return tuple(part.sizes) if _STARS_ONLY_TUPLES and isinstance(part, TracedShape) else part

    def __add__(self, other: Any) -> Any:
        return (*self.sizes, *other)

    def __radd__(self, other: Any) -> Any:
        return (*other, *self.sizes)

    def __eq__(self, other: Any) -> bool:
        return tuple(self.padded) == tuple(other.padded if isinstance(other, TracedShape) else other)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(func, args, kwargs or {})

    def numel(self) -> Any:
        count = 1
        for size in self.sizes:
            count = count * size
        return count


def _shape(sizes: list[Any], padded: Any) -> Any:
    for size in sizes:
        if isinstance(size, TracedLength):
            return TracedShape(sizes, padded)
    return torch.Size(sizes)


def _operate(name: str, *operands: Any) -> Any:
    number = next((x for x in operands if isinstance(x, Number)), None)
    if name in COMPARISONS:
        return COMPARISONS[name](*operands)
    if number is None:
        return BINARY[name](*operands) if any(isinstance(x, Tensor) for x in operands) else on_sizes(name, *operands)
    return number.calculate(name, *operands)


def _compare(name: str, first: Any, second: Any) -> int:
    is_hidden = isinstance(first, Number) and first.items.run is not None and is_compiling()
    if is_hidden and len(set(first.sampled_truths(name, second))) > 1:
        return _BOTH
    return COMPARISONS[name](first, second)


def _index(number: Number) -> int:
    return int(number)


def _is_jagged(x: Tensor) -> bool:
    return x.layout == torch.jagged


def _describe(x: Any) -> list[int]:
    """Whether the batch is hidden, and then whether each dim is ragged."""
    structure = x._structure
    with without_modes():
        return [structure.hidden, *[d in getattr(structure, "dims", ()) for d in range(x.dim())]]


def encoded(value: Any) -> Any:
    if isinstance(value, TracedLength):
        return value.expression
    if isinstance(value, slice):
        return (_SLICE, encoded(value.start), encoded(value.stop), encoded(value.step))
    if isinstance(value, list):
        return [encoded(part) for part in value]
    if isinstance(value, tuple | TracedShape):
        return tuple([encoded(part) for part in value])
    return value


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(part) for part in value]
    if not isinstance(value, tuple):
        return value
    tag, *parts = [_decoded(part) for part in value] or [None]
    if type(tag) is not str or tag not in (_NUMBER, _SLICE):
        return (tag, *parts) if value else ()
    if tag == _SLICE:
        if any(isinstance(part, Number) for part in parts):
            allow_sizes_from_data()  # the front end cannot carry such a slice across a graph break
        return slice(*parts)
    return parts[1]._structure.length(parts[2]) if parts[0] == "size" else _operate(*parts)


@assume_constant_result
def _register(func: Function) -> str:
    """A graph holds names, and no functions."""
    name = next((name for name, known in _FUNCTIONS.items() if known == func), f"{name_of(func)} {len(_FUNCTIONS)}")
    _FUNCTIONS[name] = func
    return name


@assume_constant_result
def _caller() -> tuple[str, str]:
    return traced_line()


def caller() -> tuple[str, str]:
    """A length may outlive a graph break, and be used by code that is not being traced."""
    return _caller() if is_dynamo_compiling() else ("", "")


@allow_in_graph
@run_eagerly
def _node(name: str, line: str, args: Any, kwargs: Any, gives_sizes: bool) -> Any:
    """With ``gives_sizes``, the result is an empty tensor whose shape holds the numbers that the function gives."""
    running.line = line
    with with_rules():
        result = _FUNCTIONS[name](*_decoded(args), **{key: _decoded(value) for key, value in kwargs})
    excuse_hidden_sizes()
    if gives_sizes:
        return torch.empty([*[size * 1 for size in (result if isinstance(result, list) else [result])], 0])
    return result


def ask(func: Function, *args: Any, **kwargs: Any) -> Any:
    """The numbers that ``func`` gives."""
    return _node(_register(func), caller()[1], encoded(args), encoded(list(kwargs.items())), True).shape[:-1]


def _checked(result: Any) -> Any:
    """Raises if dynamo_patch.py has had no effect."""
    if is_dynamo_compiling() and getattr(type(result), "_has_rules", False) and not has_torch_function_unary(result):
        raise RuntimeError(f"torch_ragged cannot compile a RaggedTensor on torch {torch.__version__}.")
    return result


def _sizes(func: Function, x: Any, *dim: Any) -> Any:
    with without_modes():
        padded = x.size()
    hidden, *is_ragged = ask(_describe, x)
    if hidden == 0 and is_machinery(caller()[0]):
        return padded[dim[0]] if dim else padded
    sizes = [TracedLength("size", x, d) if is_ragged[d] == 1 else padded[d] for d in range(len(padded))]
    return sizes[dim[0]] if dim else _shape(sizes, sizes if hidden == 1 else padded)


def checkpointed(func: Any, args: Args, kwargs: Kwargs, context: Any) -> Any:
    """The front end traces the body, within ``context``. That closes over the tensors, or the call would come back."""
    if func is not torch.ops.higher_order.tag_activation_checkpoint:
        raise unsupported("a higher-order operator other than checkpoint")
    body, *operands = args
    tensors = {name: x for name, x in kwargs.items() if isinstance(x, Tensor | TracedLength)}

    def closed(**options: Any) -> Any:
        if context is None:
            return body(*operands, **tensors, **options)
        with context():
            return body(*operands, **tensors, **options)

    return func(closed, **{name: x for name, x in kwargs.items() if name not in tensors})


def call(func: Function, args: Args, kwargs: Kwargs, through: Callable[..., Any] | None = None, *first: Any) -> Any:
    """``through(*first, name, *args, **kwargs)`` makes the call, if it is given."""
    if isinstance(func, HigherOrderOperator):
        return checkpointed(func, args, kwargs, None)
    if func in _PYTHON_METHODS:
        return lambda *more, **options: call(_PYTHON_METHODS[func], (args[0], *more), options)
    if func in SIZE_QUERIES:
        return _sizes(func, *[x for x in (*args, *kwargs.values()) if x is not None])
    if func == Tensor.__len__:
        return _sizes(func, args[0], 0)
    if func in _ABOUT_THE_WRAPPER:
        with without_modes():
            return func(*args, **kwargs)
    if func == _LAYOUT:
        return torch.jagged if ask(_is_jagged, *args)[0] == 1 else torch.strided
    if func in _COUNTS:
        return ask(func, *args)[0] if through is None else TracedShape(list(_sizes(func, *args)), None).numel()
    if func in _QUESTIONS:
        return ask(func, *args, **kwargs)[0] == 1
    if func is RULES["ragged dim"]:
        dims = [d for d, is_ragged in enumerate(ask(_describe, *args)[1:]) if is_ragged == 1]
        return dims[0] if len(dims) == 1 else tuple(dims)
    if through is not None:
        func, args = through, (*first, _register(func), *args)
    return _checked(_node(_register(func), caller()[1], encoded(args), encoded(list(kwargs.items())), False))


def registered(name: str) -> Function:
    return _FUNCTIONS[name]
