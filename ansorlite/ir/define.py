"""What a compute definition is written with; public as `ansorlite.define`.

The functions of scalars take elements (`x[i, j]`) or whole tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from ansorlite.errors import Error
from ansorlite.ir import dtypes, expr, quantization
from ansorlite.ir.expr import Expr, apply, as_expr, inside
from ansorlite.ir.index import Ix, Symbol
from ansorlite.ir.tensor import Tensor, compute, elementwise, placeholder, reduce_over, sum_over

__all__ = [
    "Tensor",
    "cast",
    "compute",
    "cos",
    "dequantize",
    "equal",
    "erf",
    "exp",
    "inside",
    "isnan",
    "log",
    "maximum",
    "minimum",
    "placeholder",
    "quantize",
    "reduce_over",
    "sigmoid",
    "sin",
    "softmax",
    "sqrt",
    "sum_over",
    "symbol",
    "tanh",
    "unpack",
    "where",
]


def scalar_function(op: str) -> Callable[..., Any]:
    def function(*operands: Any) -> Any:
        whole = any(isinstance(operand, Tensor) for operand in operands)
        return Tensor.operate(op, *operands) if whole else apply(op, *operands)

    function.__name__ = op
    return function


exp, log, sqrt, erf, tanh, sin, cos = map(
    scalar_function, ("exp", "log", "sqrt", "erf", "tanh", "sin", "cos")
)
maximum, minimum, where, equal, isnan = map(scalar_function, ("max", "min", "where", "eq", "isnan"))


def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(-x))


def softmax(x: Tensor, axis: int | list[int] = -1) -> Tensor:
    weights: Tensor = exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _on_elements(function: Callable[..., Expr], *operands: Any) -> Any:
    def on_scalars(*values: Any) -> Expr:
        return function(*map(as_expr, values))

    is_whole = any(isinstance(operand, Tensor) for operand in operands)
    return elementwise(on_scalars, *operands) if is_whole else on_scalars(*operands)


def cast(x: Any, dtype: str) -> Any:
    """Convert values. Two int8 that are each cast to int32 multiply on the tensor cores."""
    return _on_elements(lambda value: expr.cast(value, dtypes.check_dtype(dtype)), x)


def quantize(x: Any, dtype: str = "int8", zero_point: Any = 0) -> Any:
    """The nearest value of an 8-bit type, plus its zero point. What lies beyond it saturates."""
    if dtypes.check_dtype(dtype) not in (*dtypes.BYTES, *dtypes.FLOAT8):
        raise Error(f"values are quantized to a type of 8 bits, not to {dtype}")

    def nearest(value: Expr, zero: Expr) -> Expr:
        if dtype in dtypes.FLOAT8:
            return quantization.saturate_to_float8(value + zero, dtype)
        if zero.dtype not in dtypes.INTEGERS:
            raise Error(f"a zero point of {dtype} must be an integer, not of type {zero.dtype}")
        return expr.cast(quantization.saturate(value, zero, *dtypes.limits(dtype)), dtype)

    return _on_elements(nearest, x, zero_point)


def dequantize(steps: Any, scale: Any, zero_point: Any = 0) -> Any:
    """`(steps - zero_point) * scale`, in the scale's type."""
    return _on_elements(quantization.dequantize, steps, zero_point, scale)


def unpack(words: Tensor, indices: Sequence[Ix], bits: int = 4) -> Expr:
    """An unsigned element of a tensor whose last dimension is packed in int32, low bits first."""
    if not isinstance(words, Tensor) or words.dtype != "int32" or bits not in (2, 4, 8):
        raise Error(f"elements of 2, 4 or 8 bits are unpacked from int32, not {bits} from {words}")
    *outer, place = indices
    count = 32 // bits
    return quantization.Field(words[(*outer, place // count)], place % count, bits).value


def symbol(name: str, low: int, high: int) -> Ix:
    """An extent from `low` to `high`, which a kernel takes from the shapes of its inputs."""
    is_plain = isinstance(name, str) and name.isascii() and name.isidentifier()
    are_whole = all(isinstance(end, Integral) for end in (low, high))
    if not (is_plain and are_whole and 0 <= low <= high):
        raise Error(f"a symbol needs a plain name and 0 <= low <= high, not {(name, low, high)}")
    return Symbol(name, int(low), int(high)).index
