"""Elementwise functions, with broadcasting. The in-place form of each is served too."""

from typing import Any

import torch
from torch import Tensor

from ..blocks import assembled, blocks_of, reordered
from ..history import renew, unwrap
from ..layout import check_writable, finish, leading, like, operand, view_of
from ..registry import Function, rule, unsupported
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
FILLS = "bernoulli cauchy copy exponential fill geometric log_normal normal random uniform zero clone"
NAMES = f"{UNARY} {BINARY} {ACTIVATIONS} {FILLS}".split()
ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()
OPERATORS = [*ARITHMETIC, *(f"r{name}" for name in ARITHMETIC), *"eq ne lt le gt ge neg pos abs invert".split()]


@rule(" ".join([*NAMES, *(f"__{name}__" for name in OPERATORS)]))
def pointwise(func: Function, *args: Any, **kwargs: Any) -> Any:
    # The commonest calls first, since on a small batch the rule is most of their time.
    if len(args) == 1 and not kwargs:
        values = unwrap(args[0])
        return finish(args[0], values, func(values))
    if len(args) == 2 and not kwargs and isinstance(args[0], RaggedTensor):
        x, other = args
        if other is x or not isinstance(other, RaggedTensor):
            values = unwrap(x)
            return finish(x, values, func(values, values if other is x else operand(x, other)))
    if kwargs.get("inplace"):
        return in_place(func, *args, **kwargs)
    out = kwargs.pop("out", None)
    x = leading([*args, *kwargs.values(), out] if kwargs or out is not None else args)
    values = unwrap(x)
    args = [values if a is x else operand(x, a) for a in args]  # type: ignore[assignment]
    kwargs = {name: operand(x, a) for name, a in kwargs.items()} if kwargs else kwargs
    if out is None:
        return finish(x, values, func(*args, **kwargs))
    if not isinstance(out, RaggedTensor):
        raise unsupported(func, "with a dense out=")
    check_writable(out)
    target, result = operand(x, out), func(*args, **kwargs)
    if target.shape != result.shape or not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"out= is {out.dtype} of shape {tuple(out.shape)}, which cannot take the result.")
    target.copy_(result)
    return renew(out)


@rule(" ".join([*(f"{name}_" for name in NAMES), *(f"__i{name}__" for name in ARITHMETIC)]))
def in_place(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, RaggedTensor):
        raise unsupported(func, "into a dense tensor")
    check_writable(input)
    func(unwrap(input), *[operand(input, a) for a in args], **{name: operand(input, a) for name, a in kwargs.items()})
    return renew(input)


@rule("", *(getattr(torch.nn.init, name) for name in ("uniform_", "normal_", "constant_")))
def initialise(func: Function, tensor: RaggedTensor, **kwargs: Any) -> RaggedTensor:
    func(tensor._data, **kwargs)
    return tensor


@rule("where")
def where(func: Function, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        raise unsupported(func, "with only a condition")
    return pointwise(func, *args, **kwargs)


@rule("isin bucketize")
def lookup(func: Function, input: Any, *args: Any, **kwargs: Any) -> RaggedTensor:
    if any(isinstance(table, RaggedTensor) for table in (*args, *kwargs.values())):
        raise unsupported(func, "with a ragged second argument")
    return like(input, func(unwrap(input), *args, **kwargs))


@rule("empty_like zeros_like ones_like full_like rand_like randn_like randint_like")
def fresh_like(
    func: Function, input: RaggedTensor, *args: Any, requires_grad: bool = False, layout: Any = None, **kwargs: Any
) -> Tensor:
    if layout not in (None, torch.jagged, torch.strided):
        raise unsupported(func, f"with layout {layout}")
    result = input.with_values(func(input._data, *args, **kwargs))
    return result.requires_grad_() if requires_grad else result


@rule("real imag conj resolve_conj resolve_neg view_as_real view_as_complex")
def complex_view(func: Function, input: RaggedTensor) -> RaggedTensor:
    values = unwrap(input)
    result = func(values)
    if result.dim() < input._dim:
        raise unsupported(func, "on the ragged dim")
    return input if result is values else view_of(input, result)


@rule("", Tensor.real.__get__, Tensor.imag.__get__)  # type: ignore[attr-defined]
def complex_part(func: Function, input: RaggedTensor) -> RaggedTensor:
    return complex_view(torch.real if func == Tensor.real.__get__ else torch.imag, input)  # type: ignore[attr-defined]


@rule("equal allclose")
def compare(func: Function, input: Any, other: Any, *args: Any, **kwargs: Any) -> bool:
    if not isinstance(input, RaggedTensor) or not isinstance(other, RaggedTensor):
        raise unsupported(func, "with a dense tensor")
    if func in (torch.equal, Tensor.equal):
        if isinstance(input._dim, tuple) and isinstance(other._dim, tuple) and sorted(input._dim) == sorted(other._dim):
            other = assembled(*reordered(blocks_of(other), input._dim))
        return (
            input._dim == other._dim
            and torch.equal(input._offsets, other._offsets)
            and torch.equal(input._data, other._data)
        )
    return func(input._data, operand(input, other), *args, **kwargs)
