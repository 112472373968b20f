"""The scalar operations, each defined by what NumPy does for it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ansorlite.ir import dtypes


def _truncating_divide(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _round_clip(x: Any, low: Any, high: Any) -> Any:
    return np.rint(np.fmin(np.fmax(x, low), high))


def _bits(x: Any) -> Any:
    return np.asarray(x).view(SAME_WIDTH[x.dtype.name])


#: The type as which the operation "bits" reads each other.
SAME_WIDTH = {"float32": "int32", "int32": "float32", "float64": "int64", "int64": "float64"}
TRIGONOMETRY = (
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "asinh",
    "acosh",
    "atanh",
)
#: Operations whose result is a float whatever they are given.
REAL: dict[str, Callable[..., Any]] = {
    "div": np.divide,
    "pow": np.power,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "tanh": np.tanh,
    **{name: getattr(np, name) for name in TRIGONOMETRY},
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    # Between whole numbers of at most 22 bits. NaN gives the lower.
    "round_clip": _round_clip,
    # Whole steps times their scale. Unlike a product, it stays one operand of a matrix product.
    "dequantize": np.multiply,
}
#: Operations whose result is a bool.
PREDICATES: dict[str, Callable[..., Any]] = {
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "isnan": np.isnan,
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
    "not": np.logical_not,
}
LOGIC = ("and", "or", "xor", "not")
#: Operations on integers. A shift must be by less than the type's width, and not negative.
BITWISE: dict[str, Callable[..., Any]] = {
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "bitwise_left_shift": np.left_shift,
    "bitwise_right_shift": np.right_shift,
}
#: Operations whose result can jump when an operand changes in its last bit.
STEPS = ("lt", "le", "eq", "floor", "ceil", "round", "round_clip", "rem", "bits")
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "idiv": _truncating_divide,
    "rem": np.fmod,  # Takes the sign of the dividend.
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,  # Both pass NaN on.
    "min": np.minimum,
    "where": np.where,
    "bits": _bits,
    **BITWISE,
    **REAL,
    **PREDICATES,
}

#: The operation that folds two values, for each kind of reduction.
COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def compute(op: str, operands: list[Any], dtype: str) -> Any:
    """Apply an operation to arrays, as a kernel would: 16-bit floats are held in 32 bits."""
    with np.errstate(all="ignore"):
        if op == "cast":
            result = np.asarray(operands[0]).astype(dtypes.to_numpy(dtype))
        else:
            result = np.asarray(OPERATIONS[op](*operands))
        return result.astype(dtypes.in_registers(dtype), copy=False)


def identity(reduction: str, dtype: str) -> float:
    """The result of reducing nothing."""
    low, high = (-math.inf, math.inf) if dtype in dtypes.FLOATS else dtypes.limits(dtype)
    return {"sum": 0, "prod": 1, "max": low, "min": high}[reduction]
