"""Operators that work element by element."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.folding import value_of
from ansorlite.frontend.operators.quantized import convert, element_type
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.source import dtype_of
from ansorlite.ir import dtypes, scalars
from ansorlite.ir.define import equal, erf, exp, maximum, minimum, sigmoid, tanh, where
from ansorlite.ir.expr import TRUE, Apply, Const, Expr, Load, apply, cast, const
from ansorlite.ir.tensor import Tensor, compute, elementwise, few, fold_by_halves

_LARGEST = dtypes.limits("float32")[1]
_ONE_OPERATION = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Neg": "neg", "Abs": "abs", "Exp": "exp",
    "Log": "log", "Sqrt": "sqrt", "Erf": "erf", "Tanh": "tanh", "Log1p": "log1p", "Expm1": "expm1",
    "Floor": "floor", "Ceil": "ceil", "Round": "round", "Less": "lt", "LessOrEqual": "le",
    "Equal": "eq", "IsNaN": "isnan", "And": "and", "Or": "or", "Xor": "xor", "Not": "not",
    "Where": "where", "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor", **{op.capitalize(): op for op in scalars.TRIGONOMETRY},
}  # fmt: skip
for _operator, _op in _ONE_OPERATION.items():
    lowers(_operator, broadcasts=True)(partial(Tensor.operate, _op))


@lowers("Atan", since=7)
def arc_tangent(x: Tensor) -> Tensor:
    """The phase of a spectrum's bin that cancels exactly is 0, as in PyTorch's `atan2`.

    Exporters write a quotient. Whether that is 0 / 0 depends on the order of the transform's sum.
    """
    match x.body:
        case Apply("div", (Load(spectrum) as imaginary, Load(same) as real)) if (
            spectrum is same and spectrum.reductions and imaginary is not real
        ):
            is_empty = replace(x, dtype="bool", body=equal(imaginary, 0) & equal(real, 0))
            return elementwise(lambda none, v: where(none, 0, apply("atan", v)), is_empty, x)
    return elementwise(partial(apply, "atan"), x)


def _softplus(x: Expr) -> Expr:
    """Written so that large values do not overflow."""
    return apply("max", x, 0) + apply("log1p", exp(-abs(x)))


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return apply("min", maximum(x * alpha + beta, 0), 1)


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: maximum(x, 0),
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
    "Sigmoid": sigmoid,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * tanh(_softplus(x)),
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "Sign": lambda x: cast(where(x > 0, 1, where(x < 0, -1, x)), x.dtype),
    "BitwiseNot": lambda x: apply("bitwise_xor", x, cast(const(-1, "int64"), x.dtype)),
}
for _operator, _formula in _FORMULAS.items():
    lowers(_operator, broadcasts=True)(partial(elementwise, _formula))


def _variadic(combine: Callable[[Expr, Expr], Expr], averages: bool, *xs: Tensor) -> Tensor:
    """Partial results are stored wide, since they can overflow where the whole does not."""
    dtype = xs[0].dtype

    def part(*x: Expr) -> Expr:
        return cast(fold_by_halves(combine, x), dtypes.in_registers(dtype))

    def whole(*x: Expr) -> Expr:
        total = fold_by_halves(combine, x)
        return cast(total / len(xs) if averages else total, dtype)

    return elementwise(whole, *few(xs, partial(elementwise, part)))


_VARIADIC = {"Sum": operator.add, "Mean": operator.add, "Max": maximum, "Min": minimum}
for _operator, _combine in _VARIADIC.items():
    lowers(_operator, broadcasts=True)(partial(_variadic, _combine, _operator == "Mean"))


@lowers("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@lowers("Dropout", since=10)
def dropout(
    x: Tensor, ratio: Tensor | float = 0.5, training: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training is not None and value_of(training, "the mode").any():
        raise Unsupported("training mode is not supported")
    return x, compute(x.shape, lambda *_: TRUE)


@lowers("Dropout")
def dropout_without_mask(x: Tensor, *, ratio: float = 0.5) -> Tensor:
    """Before opset 10, nothing says what the mask holds outside training."""
    return x


@lowers("Cast")
def cast_to(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, element_type(to), bool(saturate))  # `round_mode` is for float8_e8m0fnu.


@lowers("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, bool(saturate))


@lowers("BitCast", since=26)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if dtypes.ITEMSIZE[dtype] != dtypes.ITEMSIZE[x.dtype]:
        raise Error(f"{x.dtype} and {dtype} differ in width")
    if dtype != x.dtype and any(dtypes.in_registers(kind) != kind for kind in (dtype, x.dtype)):
        raise Unsupported("narrow floats are held in 32 bits, so their own cannot be read")

    def element(value: Expr) -> Expr:
        whole = apply("bits", value) if x.dtype in dtypes.FLOATS else value
        if dtype in dtypes.FLOATS:
            return apply("bits", cast(whole, scalars.SAME_WIDTH[dtype]))
        return cast(whole, dtype)

    return x if dtype == x.dtype else elementwise(element, x)


@lowers("BitShift", since=11, broadcasts=True)
def bit_shift(a: Tensor, b: Tensor, *, direction: str) -> Tensor:
    """A shift by a negative count, or by the type's width or more, leaves only the sign."""
    op = {"LEFT": "bitwise_left_shift", "RIGHT": "bitwise_right_shift"}[direction]

    def element(x: Expr, places: Expr) -> Expr:
        fits = (places >= 0) & (places < 8 * dtypes.ITEMSIZE[x.dtype])
        rest: Expr = const(0, x.dtype)
        if direction == "RIGHT" and x.dtype.startswith("int"):
            rest = where(x < 0, -1, rest)
        return apply("where", fits, apply(op, x, where(fits, places, 0)), rest)

    return elementwise(element, a, b)


@lowers("Div", broadcasts=True)
def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in dtypes.FLOATS:
        return a / b
    return elementwise(lambda x, y: apply("idiv", x, _divisor(y)), a, b)


def _divisor(y: Expr) -> Expr:
    """Integer division by zero is undefined; dividing by one makes it the same everywhere."""
    return y if y.dtype in dtypes.FLOATS else apply("where", equal(y, 0), 1, y)


@lowers("Mod", broadcasts=True)
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    def element(x: Expr, y: Expr) -> Expr:
        rest = apply("rem", x, _divisor(y))
        return (
            rest
            if fmod
            else apply("where", ~equal(rest, 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)
        )

    return elementwise(element, a, b)


def _by_squaring(x: Expr, y: Expr) -> Expr:
    """An integer power by repeated squaring, since no float holds every 64-bit power.

    Past an exponent of 63, only 0, 1 and -1 have powers that fit.
    """
    bits = where((y < 0) | (y > 63), 62 + apply("bitwise_and", y, 1), y)
    result: Expr = const(1, x.dtype)
    square = x
    for place in range(6):
        result *= where(equal(apply("bitwise_and", bits, 1 << place), 0), 1, square)
        square *= square
    return apply("where", (y < 0) & ((x > 1) | (x + 1 < 0)), 0, result)


@lowers("Pow", broadcasts=True)
def power(base: Tensor, exponent: Tensor) -> Tensor:
    is_whole = exponent.dtype in dtypes.INTEGERS

    def element(x: Expr, y: Expr) -> Expr:
        if isinstance(y, Const) and y.value in (1, 2, 3):
            return x ** int(y.value)
        if base.dtype in dtypes.FLOATS and not is_whole:
            return cast(x**y, base.dtype)
        if base.dtype in ("int64", "uint64") and is_whole:
            return _by_squaring(x, cast(y, "int64"))
        wide = cast(x, "float64") ** cast(y, "float64")
        if is_whole and base.dtype in dtypes.INTEGERS:  # The last bit may be low, and a cast cuts.
            wide = apply("where", y < 0, wide, apply("round", wide))
        return cast(wide, base.dtype)

    return elementwise(element, base, exponent)


@lowers("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    raised: Tensor = x if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


@lowers("Clip")
def clip_by_attributes(x: Tensor, *, min: float = -_LARGEST, max: float = _LARGEST) -> Tensor:
    return elementwise(lambda v: minimum(maximum(v, min), max), x)


@lowers("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return elementwise(
        lambda v: (
            (equal(v, math.inf) & const(detect_positive, "bool"))
            | (equal(v, -math.inf) & const(detect_negative, "bool"))
        ),
        x,
    )


@lowers("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return elementwise(lambda v: where(v < 0, v * alpha, v), x)


@lowers("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise(lambda v: where(v < 0, alpha * apply("expm1", v), v), x)


@lowers("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.67326319217681885, gamma: float = 1.05070102214813232
) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@lowers("Celu", since=12)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise(lambda v: maximum(v, 0) + minimum(alpha * apply("expm1", v / alpha), 0), x)


@lowers("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise(lambda v: where(v > alpha, v, 0), x)


@lowers("Shrink", since=9)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if x.dtype in dtypes.FLOATS else x.astype("float64")
    return elementwise(
        lambda v: cast(where(v < -lambd, v + bias, where(v > lambd, v - bias, 0)), x.dtype), real
    )


@lowers("Swish", since=24)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elementwise(lambda v: v * sigmoid(v * alpha), x)


@lowers("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return elementwise(lambda v: _hard_sigmoid(v, alpha, beta), x)


@lowers("Gelu", since=20)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    def gate(v: Expr) -> Expr:
        if approximate == "tanh":
            return apply("tanh", math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))
        result: Expr = erf(v * math.sqrt(0.5))
        return result

    return elementwise(lambda v: 0.5 * v * (1 + gate(v)), x)
