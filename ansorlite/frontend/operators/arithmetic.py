"""Operators that work element by element."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

from ansorlite.errors import Unsupported
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.source import dtype_of
from ansorlite.ir import dtypes
from ansorlite.ir.define import equal, erf, exp, maximum, minimum, sigmoid, tanh, where
from ansorlite.ir.expr import Const, Expr, apply, cast, const
from ansorlite.ir.tensor import Tensor, balanced, elementwise

_ONE_OPERATION = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Neg": "neg", "Abs": "abs", "Exp": "exp",
    "Log": "log", "Sqrt": "sqrt", "Erf": "erf", "Tanh": "tanh", "Sin": "sin", "Cos": "cos",
    "Floor": "floor", "Ceil": "ceil", "Round": "round", "Less": "lt", "LessOrEqual": "le",
    "Equal": "eq", "IsNaN": "isnan", "And": "and", "Or": "or", "Xor": "xor", "Not": "not",
    "Where": "where",
}  # fmt: skip
for _operator, _op in _ONE_OPERATION.items():
    lowers(_operator)(partial(Tensor.operate, _op))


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
    "Sum": lambda *xs: balanced(operator.add, xs),
    "Mean": lambda *xs: balanced(operator.add, xs) / len(xs),
    "Max": lambda *xs: balanced(maximum, xs),
    "Min": lambda *xs: balanced(minimum, xs),
}
for _operator, _formula in _FORMULAS.items():
    lowers(_operator)(partial(elementwise, _formula))


@lowers("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@lowers("Dropout")
def dropout(
    x: Tensor, ratio: Tensor | float = 0.5, training: Tensor | None = None, *, seed: int = 0
) -> Tensor:
    if training is not None and not (isinstance(flag := training[()], Const) and not flag.value):
        raise Unsupported("training mode is not supported")
    return x


@lowers("Cast")
def cast_to(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(dtype_of(to))  # The other attributes concern 8-bit floats only.


@lowers("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(like.dtype)


@lowers("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in dtypes.FLOATS:
        return a / b
    return elementwise(lambda x, y: apply("idiv", x, _divisor(y)), a, b)


def _divisor(y: Expr) -> Expr:
    """Integer division by zero is undefined; dividing by one makes it the same everywhere."""
    return y if y.dtype in dtypes.FLOATS else apply("where", equal(y, 0), 1, y)


@lowers("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    def element(x: Expr, y: Expr) -> Expr:
        rest = apply("rem", x, _divisor(y))
        return (
            rest
            if fmod
            else apply("where", ~equal(rest, 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)
        )

    return elementwise(element, a, b)


@lowers("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    is_whole = exponent.dtype in dtypes.INTEGERS

    def element(x: Expr, y: Expr) -> Expr:
        if isinstance(y, Const) and y.value in (1, 2, 3):
            return x ** int(y.value)
        if base.dtype in dtypes.FLOATS and not is_whole:
            return cast(x**y, base.dtype)
        if base.dtype in ("int64", "uint64") and is_whole:
            raise Unsupported("powers of 64-bit integers are exact only up to the cube")
        wide = cast(x, "float64") ** cast(y, "float64")
        if is_whole and base.dtype in dtypes.INTEGERS:  # The last bit may be low, and a cast cuts.
            wide = apply("where", y < 0, wide, apply("round", wide))
        return cast(wide, base.dtype)

    return elementwise(element, base, exponent)


@lowers("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    raised: Tensor = x if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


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
