"""Shape arithmetic on dimensions that have a range, and so are symbols."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ansorlite.errors import Unsupported
from ansorlite.ir import dtypes, scalars
from ansorlite.ir.expr import Apply, Const, Expr, Load, Position, Reduce, apply, cast, const, less
from ansorlite.ir.expr import position as as_value
from ansorlite.ir.index import Ix, bounds, flatten
from ansorlite.ir.node import Visit, rewriter, substitute
from ansorlite.ir.size_text import dimension_names
from ansorlite.ir.structure import span
from ansorlite.ir.tensor import Tensor, compute, constant

_MOST_SIZES = 64  # In one tensor.


class SizeDependent(Unsupported):
    """What an operator does is not the same for every size in range."""


def static_sizes(extents: Iterable[Ix]) -> list[int]:
    sizes = list(extents)
    if varying := [size for size in sizes if not isinstance(size, int)]:
        raise SizeDependent(f"it needs one size for {dimension_names(*varying)}")
    return [size for size in sizes if isinstance(size, int)]


def is_less(a: Ix, b: Ix) -> bool:
    if not isinstance(answer := less(a, b), Const):
        raise SizeDependent(f"which of two sizes is larger depends on {dimension_names(a - b)}")
    return bool(answer.value)


def smaller(a: Ix, b: Ix) -> Ix:
    return a if bounds(b - a)[0] >= 0 or is_less(a, b) else b


def larger(a: Ix, b: Ix) -> Ix:
    return a + b - smaller(a, b)


def maximum_size(a: Ix, b: Ix) -> Ix:
    """The larger of two extents, as an extent, even if which one that is depends on the sizes."""
    low, high = bounds(a - b)
    if low >= 0 or high <= 0:
        return a if low >= 0 else b
    period = max(high, -low) + 1
    is_a, is_b = (a - b + period) // period, (b - a - 1 + period) // period  # Each is 0 or 1.
    # The remainder changes no value. It gives tight bounds, by which memory is reserved.
    return (a * is_a + b * is_b) % (max(bounds(a)[1], bounds(b)[1]) + 1)


def is_equal(a: Ix, b: Ix) -> bool:
    low, high = bounds(a - b)
    if a != b and low <= 0 <= high:
        raise SizeDependent(f"whether two sizes are equal depends on {dimension_names(a - b)}")
    return a == b


def tensor_of_sizes(sizes: Sequence[Ix], shape: Sequence[int], dtype: str = "int64") -> Tensor:
    """A tensor with these elements, in row-major order."""
    if all(isinstance(size, int) for size in sizes):
        return constant(np.array(sizes).astype(dtype).reshape(shape))

    def element(*i: Ix) -> Expr:
        value = as_value(sizes[-1])
        for place in reversed(range(len(sizes) - 1)):
            value = apply(
                "where", less(flatten(i, shape), place + 1), as_value(sizes[place]), value
            )
        return cast(value, dtype)

    return compute(shape, element)


def sizes_in(tensor: Tensor) -> list[Ix] | None:
    """The elements of a small tensor of integers, if they follow from symbols and weights alone."""
    if tensor.dtype in dtypes.FLOATS or not isinstance(tensor.size, int):
        return None
    if tensor.size > _MOST_SIZES or not all(isinstance(extent, int) for extent in tensor.shape):
        return None
    visit = rewriter(_evaluate_sizes)
    try:
        return [_size(visit(Load(tensor, at))) for at in np.ndindex(*static_sizes(tensor.shape))]
    except SizeDependent:
        return None


def _size(value: Expr) -> Ix:
    if isinstance(value, Position):
        return value.index
    if isinstance(value, Const) and value.dtype not in dtypes.FLOATS:
        return int(value.value)
    raise SizeDependent


def _evaluate_sizes(node: Any, visit: Visit) -> Any:
    match node:
        case Load(tensor, indices):
            at, shape = static_sizes(map(visit, indices)), tensor.shape
            if any(is_less(i, 0) or not is_less(i, n) for i, n in zip(at, shape, strict=True)):
                return const(0, tensor.dtype)  # Only ever under a false condition.
            if tensor.value is not None:
                return const(tensor.value[tuple(at)], tensor.dtype)
            if tensor.body is None:
                raise SizeDependent
            return visit(tensor.at(at))
        case Reduce(op, axes, body):
            if span(axes) > _MOST_SIZES:
                raise SizeDependent
            places = np.ndindex(*static_sizes(axis.extent for axis in axes))
            terms = [visit(substitute(body, dict(zip(axes, at, strict=True)))) for at in places]
            return reduce(
                lambda a, b: _apply_to_sizes(scalars.COMBINERS[op], [a, b], a.dtype), terms
            )
        case Apply("where", (condition, a, b)):
            return visit(b if is_equal(_size(visit(condition)), 0) else a)
        case Apply(op, operands, dtype):
            return _apply_to_sizes(op, list(map(visit, operands)), dtype)
    return None


def _quotient(a: Ix, b: Ix) -> Ix:
    if is_less(a, 0) or is_less(b, 1):
        raise SizeDependent
    return a // b


_OPERATIONS: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: larger(a, -a),
    "idiv": _quotient,
    "rem": lambda a, b: a - _quotient(a, b) * b,
    "min": smaller,
    "max": larger,
    "eq": is_equal,
    "lt": is_less,
    "le": lambda a, b: is_less(a, b + 1),
    "cast": lambda a: a,
}


def _apply_to_sizes(op: str, operands: Sequence[Expr], dtype: str) -> Expr:
    if all(isinstance(operand, Const) for operand in operands):
        return cast(operands[0], dtype) if op == "cast" else apply(op, *operands)
    if op not in _OPERATIONS or dtype in dtypes.FLOATS:
        raise SizeDependent
    result = _OPERATIONS[op](*map(_size, operands))
    if dtype == "bool":
        return const(not is_equal(result, 0), "bool")
    (low, high), (least, most) = bounds(result), dtypes.limits(dtype)
    if low < least or high > most:
        raise SizeDependent
    return const(result, dtype) if isinstance(result, int) else Position(result)
