"""Elementwise functions, with broadcasting. The in-place form of each is served too."""

from typing import Any

import torch
from torch import Tensor

from ..aliasing import note_write, rows_to_write
from ..arguments import PLAIN_OPTIONS
from ..batch import Batch, each_tensor, is_ragged, unwrap, wrap
from ..errors import unsupported
from ..number import Number
from ..operands import Frame
from ..registry import Function, is_function, rule
from ..strides import of_format, with_levels
from ..type import RaggedTensor

UNARY = """
abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh bitwise_not ceil
conj_physical cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 fix floor frac frexp i0 isfinite isinf isnan
isneginf isposinf isreal lgamma log log10 log1p log2 logical_not logit mvlgamma nan_to_num neg negative polygamma
positive rad2deg reciprocal round rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt square tan tanh trunc
airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 entr erfcx expit gammaln i0e i1 i1e log_ndtr modified_bessel_i0
modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 multigammaln ndtr ndtri psi scaled_modified_bessel_k0
scaled_modified_bessel_k1 spherical_bessel_j0
"""
BINARY = """
add addcdiv addcmul arctan2 atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor clamp
clamp_max clamp_min clip complex copysign div divide eq float_power floor_divide fmax fmin fmod gcd ge greater
greater_equal gt heaviside hypot igamma igammac isclose lcm ldexp le lerp less less_equal logaddexp logaddexp2
logical_and logical_or logical_xor lt masked_fill maximum minimum mul multiply ne nextafter not_equal polar pow
remainder rsub sub subtract true_divide xlogy
chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w gammainc gammaincc
hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p shifted_chebyshev_polynomial_t
shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w xlog1py zeta
"""
ACTIVATIONS = """
celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 rrelu selu silu softplus
softshrink softsign tanhshrink threshold dropout alpha_dropout native_dropout
"""
NAMES = f"{UNARY} {BINARY} {ACTIVATIONS} _standard_gamma bernoulli binomial clone fill normal poisson".split()
IN_PLACE_ONLY = "cauchy_ copy_ exponential_ geometric_ log_normal_ random_ uniform_ zero_ "
ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()
OPERATORS = [*ARITHMETIC, *(f"r{name}" for name in ARITHMETIC), *"eq ne lt le gt ge neg pos abs invert".split()]


_PLAIN_NUMBERS, _PLAIN_TENSORS = (int, float, bool), (Tensor, torch.nn.Parameter)
_HALF_TYPES = (torch.float16, torch.bfloat16)


def _existing(names: list[str]) -> str:
    """Not each function has an in-place form, nor each operator a reflected one."""
    return " ".join(filter(is_function, names))


def _finished(x: RaggedTensor, rows: Tensor, result: Any) -> Any:
    if result is rows:  # such as dropout in evaluation
        return x
    if isinstance(result, Tensor):
        wrapped = wrap(result, x._structure)
        return wrapped if x._levels is None else with_levels(wrapped, of_format(None, x))
    return result if result is NotImplemented else each_tensor(result, lambda part: wrap(part, x._structure))


@rule(" ".join(NAMES) + " " + _existing([f"__{name}__" for name in OPERATORS]), takes_lengths=True)
def pointwise(func: Function, *args: Any, **kwargs: Any) -> Any:
    # The commonest calls first, since on a small batch the rule is most of their time.
    if not kwargs and type(x := args[0]) is RaggedTensor:
        if len(args) == 1:
            return _finished(x, rows := unwrap(x), func(rows))
        if len(args) == 2:
            kind = type(other := args[1])
            if kind is RaggedTensor:
                if other._structure is x._structure and other.dim() == x.dim():
                    return _finished(x, rows := unwrap(x), func(rows, unwrap(other)))
            elif kind in _PLAIN_NUMBERS or (
                kind in _PLAIN_TENSORS and 0 < other.dim() <= x.dim() - x._structure.leading
            ):
                return _finished(x, rows := unwrap(x), func(rows, other))
    if kwargs.get("inplace"):
        return in_place(func, *args, **kwargs)
    if len(args) == 1 and type(x := args[0]) is RaggedTensor and PLAIN_OPTIONS.issuperset(map(type, kwargs.values())):
        return _finished(x, own := unwrap(x), func(own, **kwargs))
    if (out := kwargs.pop("out", None)) is not None:
        return write_out(func, out, pointwise(func, *args, **kwargs))
    memory_format = kwargs.pop("memory_format", None)
    operands = [*args, *kwargs.values()]
    frame = Frame.common(operands)
    given, dtypes = _rows_of_all(func, frame, operands)
    result = func(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
    if result is NotImplemented or (result is given[0] and is_ragged(operands[0])):
        return operands[0] if result is given[0] else result
    # As in torch, the first operand with all the dims says how the result lies in memory.
    model = next((x for x in operands if is_ragged(x) and x.dim() == frame.rank), None)
    levels = None if model is None else of_format(memory_format, model)
    return each_tensor(
        result, lambda part: with_levels(wrap(part.to(dtypes.get(part.dtype, part.dtype)), frame.structure), levels)
    )


def _rows_of_all(func: Function, frame: Frame, operands: list[Any]) -> tuple[list[Any], dict[torch.dtype, torch.dtype]]:
    """Also says which dtype of a result is to become which.

    A number, or a tensor without dims, gives way to the dtype of a tensor with dims. Its rows have dims, and would not.
    """
    rows = [frame.rows_of(x) for x in operands]
    weak = [i for i, x in enumerate(operands) if isinstance(x, Number) or (is_ragged(x) and x.dim() == 0)]
    if not weak:
        return rows, {}
    strong = [x for x in operands if isinstance(x, Tensor) and (x.dim() > 0 or frame.rank == 0)]
    strong_dtype = _promoted([x.dtype for x in strong])
    device, dtypes = next((x.device for x in operands if isinstance(x, Tensor)), None), {}
    for i in weak:
        x = operands[i]
        if isinstance(x, Number):
            rows[i] = frame.rows_of_length(x, device)
        stand_in = (0.0 if isinstance(x, float) else 0) if isinstance(x, Number) else torch.empty((), dtype=x.dtype)
        dtype = torch.result_type(torch.empty(1, dtype=strong_dtype), stand_in)
        # As in torch, a factor is not rounded to a half type first.
        is_factor = any(word in func.__name__ for word in ("mul", "div"))
        wide = torch.float32 if is_factor and dtype in _HALF_TYPES and rows[i].dtype != dtype else dtype
        rows[i], dtypes[wide] = rows[i].to(wide), dtype
    if frame.rank == 0:
        rows = [x.to(device)[None] if isinstance(x, Tensor) and x.dim() == 0 else x for x in rows]
    return rows, dtypes


def _promoted(dtypes: list[torch.dtype]) -> torch.dtype:
    result = torch.bool
    for dtype in dtypes:
        result = torch.promote_types(result, dtype)
    return result


def write_out(func: Function, out: Any, result: Any) -> Any:
    """Serves ``out=``."""
    if not is_ragged(out) or not is_ragged(result):
        raise unsupported(func, "with a dense out=")
    target, rows = rows_to_write(out), Frame.of(out).rows_of(result)
    if target.shape != rows.shape or not torch.can_cast(rows.dtype, target.dtype):
        raise RuntimeError(f"out= is {out.dtype} of shape {tuple(out.shape)}, which cannot take the result.")
    target.copy_(rows)
    return note_write(out)


@rule(
    IN_PLACE_ONLY + _existing([*(f"{name}_" for name in NAMES), *(f"__i{name}__" for name in ARITHMETIC)]),
    takes_lengths=True,
)
def in_place(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_ragged(input):
        raise unsupported(func, "into a dense tensor")
    frame = Frame.of(input)

    def rows_of(x: Any) -> Any:
        if not isinstance(x, Number):
            return frame.rows_of(x)
        rows = frame.rows_of_length(x, input.device)
        return rows.to(torch.promote_types(input.dtype, torch.float32)) if input.is_floating_point() else rows

    operands, options = [rows_of(x) for x in args], {name: rows_of(x) for name, x in kwargs.items()}
    rows = rows_to_write(input)
    if input._source is not None:  # dense code would refuse, or be lucky, where these overlap
        operands = [x.clone() if isinstance(x, Tensor) and x is not rows else x for x in operands]
    if func is Tensor.fill_ and any(isinstance(x, Tensor) and x.dim() > 0 for x in operands):
        func = Tensor.copy_
    func(rows, *operands, **options)
    return note_write(input)


@rule("", *(getattr(torch.nn.init, name) for name in ("uniform_", "normal_", "constant_")))
def initialise(func: Function, tensor: RaggedTensor, **kwargs: Any) -> RaggedTensor:
    with torch.no_grad():
        func(rows_to_write(tensor), **kwargs)
        return note_write(tensor)


@rule("gt ge lt le eq ne __gt__ __ge__ __lt__ __le__ __eq__ __ne__", takes_lengths=True)
def comparison(func: Function, *args: Any, **kwargs: Any) -> Any:
    """A length from an earlier batch is less than any other (see Number.compare), also when it is held in a tensor."""
    is_stale = [is_ragged(x) and x._structure.hidden and x._structure.items.are_stale for x in args]
    if any(is_stale) and len(args) == 2 and not kwargs:
        old = args[is_stale.index(True)]
        if old.dim() == 0 and old.dtype == torch.int64:
            return func(torch.tensor(not is_stale[0]), torch.tensor(is_stale[0]))
    return pointwise(func, *args, **kwargs)


@rule("where", takes_lengths=True)
def where(func: Function, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        raise unsupported(func, "with only a condition")
    return pointwise(func, *args, **kwargs)


@rule("isin")
def lookup(func: Function, input: Any, *args: Any, **kwargs: Any) -> RaggedTensor:
    if any(map(is_ragged, (*args, *kwargs.values()))):
        raise unsupported(func, "with a ragged second argument")
    return wrap(func(unwrap(input), *args, **kwargs), input._structure)


def calculate(func: Function, *operands: Any, **options: Any) -> Batch:
    """An elementwise step of another rule, on Batches and dense tensors."""
    frame = Frame.common(operands)
    return Batch(func(*map(frame.rows_of, operands), **options), frame.structure)
