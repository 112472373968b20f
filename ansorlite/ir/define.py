"""What a compute definition is written with; public as `ansorlite.define`.

The functions of scalars take elements (`x[i, j]`) or whole tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

from ansorlite.errors import Error
from ansorlite.ir.expr import apply, inside
from ansorlite.ir.index import Ix, Symbol
from ansorlite.ir.tensor import Tensor, compute, placeholder, reduce_over, sum_over

__all__ = [
    "Tensor",
    "compute",
    "cos",
    "equal",
    "erf",
    "exp",
    "inside",
    "isnan",
    "log",
    "maximum",
    "minimum",
    "placeholder",
    "reduce_over",
    "sigmoid",
    "sin",
    "softmax",
    "sqrt",
    "sum_over",
    "symbol",
    "tanh",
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


def symbol(name: str, low: int, high: int) -> Ix:
    """An extent from `low` to `high`, which a kernel takes from the shapes of its inputs."""
    is_plain = isinstance(name, str) and name.isascii() and name.isidentifier()
    are_whole = all(isinstance(end, Integral) for end in (low, high))
    if not (is_plain and are_whole and 0 <= low <= high):
        raise Error(f"a symbol needs a plain name and 0 <= low <= high, not {(name, low, high)}")
    return Symbol(name, int(low), int(high)).index
