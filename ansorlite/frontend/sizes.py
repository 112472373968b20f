"""Shape arithmetic on dimensions that have a range, and so are symbols."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ansorlite.errors import Unsupported
from ansorlite.frontend.assumptions import ASSUMED, Reimport
from ansorlite.frontend.cases import decide, plainest
from ansorlite.ir import dtypes, scalars
from ansorlite.ir.checks import BoundsCheck
from ansorlite.ir.expr import (
    Apply,
    Const,
    Expr,
    Load,
    NotNegative,
    Position,
    Reduce,
    apply,
    cast,
    const,
    less,
)
from ansorlite.ir.expr import position as as_value
from ansorlite.ir.index import (
    Div,
    Ix,
    Mod,
    bounds,
    flatten,
    highest,
    indicator,
    larger_of,
    smaller_of,
    symbols_in,
    terms,
    with_bounds,
)
from ansorlite.ir.node import Visit, rewriter, substitute, walk
from ansorlite.ir.size_tables import fit_formula, grid_of, tabulate
from ansorlite.ir.size_text import dimension_names
from ansorlite.ir.structure import span
from ansorlite.ir.tensor import Tensor, compute, constant

_MOST_SIZES = 64  # In one tensor.
_LONGEST_TABLE = 1 << 21
#: Of a size that is computed in floats, whose rounding may change at each power of two.
_MOST_PIECES = 48

#: Of each tensor that `tensor_of_sizes` made. A decoder's file has hundreds in each layer.
_elements: WeakKeyDictionary[Tensor, tuple[Ix, ...]] = WeakKeyDictionary()


class SizeDependent(Unsupported):
    """What an operator does is not the same for every size in range."""


def static_sizes(extents: Iterable[Ix]) -> list[int]:
    sizes = list(extents)
    if varying := [size for size in sizes if not isinstance(size, int)]:
        raise SizeDependent(f"it needs one size for {dimension_names(*varying)}")
    return [size for size in sizes if isinstance(size, int)]


def known_sign(index: Ix) -> bool | None:
    """Whether `index >= 0`, or None if that differs between the sizes being imported."""
    if isinstance(index, int):
        return index >= 0
    assumed = ASSUMED.get()
    return decide(plainest(index), assumed.case.facts if assumed else ())


def is_nonzero(index: Ix) -> Ix:
    """1 where the index is not 0, and 0 where it is."""
    return _indicator(index - 1) + _indicator(-index - 1)


def _indicator(index: Ix) -> Ix:
    return indicator(index) if (answer := known_sign(index)) is None else int(answer)


def is_less(a: Ix, b: Ix) -> bool:
    """If that depends on the sizes, the graph is imported once for each answer."""
    if (answer := known_sign(b - a - 1)) is not None:
        return answer
    if (assumed := ASSUMED.get()) is None:
        raise SizeDependent(f"which of two sizes is larger depends on {dimension_names(a - b)}")
    assumed.watch(assumed.case, a - b, False)
    raise Reimport(assumed.case.given(b - a - 1), assumed.case.given(a - b))


def is_equal(a: Ix, b: Ix) -> bool:
    """If that depends on the sizes, the graph is imported once for each answer."""
    if (differs := known_sign(unequal := is_nonzero(a - b) - 1)) is not None:
        return not differs
    if (assumed := ASSUMED.get()) is None:
        raise SizeDependent(f"whether two sizes are equal depends on {dimension_names(a - b)}")
    raise Reimport(assumed.case.given(unequal), assumed.case.given(a - b, b - a))


def is_always_equal(a: Ix, b: Ix) -> bool:
    return bool(known_sign(a - b) and known_sign(b - a))


def one_size(extent: Ix, most: int) -> int:
    """An extent of a few values at most, such as a rank. The graph is imported once for each."""
    return next((n for n in range(most + 1) if not is_less(n, extent)), most + 1)


def smaller(a: Ix, b: Ix) -> Ix:
    if known_sign(b - a):
        return a
    if known_sign(a - b):
        return b
    size = simplest(smaller_of(a, b))
    if assumed := ASSUMED.get():
        assumed.watch(assumed.case, a - b, False)
        assumed.minima |= {(size, a): b - a, (size, b): a - b}
    return size


def larger(a: Ix, b: Ix) -> Ix:
    if known_sign(b - a):
        return b
    return a if known_sign(a - b) else simplest(larger_of(a, b))


def as_extent(size: Ix) -> Ix:
    """A size that is known not to be negative, written so that its bounds show it."""
    return larger_of(simplest(size), 0)


@lru_cache(maxsize=4096)
def simplest(size: Ix) -> Ix:
    """A function of one symbol in its plainest form: `w + (4 - w % 4) % 4` is a multiple of 4."""
    divisions = [node for node in walk(size) if isinstance(node, Div | Mod)]
    is_plain = len(divisions) == len(terms(size)) == 1 and isinstance(divisions[0], Div)
    if not divisions or is_plain or len(symbols := symbols_in(size)) > 1:
        return size
    (symbol,) = symbols
    if symbol.high - symbol.low > _LONGEST_TABLE:
        return size
    values = tabulate(size, grid_of(symbols) or {})
    found = fit_formula(values, symbol.index, symbol.low)
    return with_bounds(size, int(values.min()), int(values.max())) if found is None else found


def tensor_of_sizes(sizes: Sequence[Ix], shape: Sequence[int], dtype: str = "int64") -> Tensor:
    """A tensor with these elements, in row-major order."""
    if all(isinstance(size, int) for size in sizes):
        return constant(np.array(sizes).astype(dtype).reshape(shape))

    steps = {b - a for a, b in itertools.pairwise(sizes)}

    def element(*i: Ix) -> Expr:
        if len(sizes) > 2 and len(steps) == 1:  # As the starts of a mask's rows: it stays a view.
            return cast(as_value(sizes[0] + flatten(i, shape) * (sizes[1] - sizes[0])), dtype)
        value = as_value(sizes[-1])
        for place in reversed(range(len(sizes) - 1)):
            value = apply(
                "where", less(flatten(i, shape), place + 1), as_value(sizes[place]), value
            )
        return cast(value, dtype)

    _elements[tensor := compute(shape, element)] = tuple(sizes)
    return tensor


def is_list_of_sizes(tensor: Tensor) -> bool:
    return tensor in _elements


def sizes_in(tensor: Tensor, *, with_flags: bool = False) -> list[Ix] | None:
    """The elements of a small tensor of integers, if they follow from symbols and weights alone.

    `with_flags` lets them depend on inputs that are flags too, which the host must then read.
    """
    if tensor.dtype in dtypes.FLOATS or not isinstance(tensor.size, int):
        return None
    if tensor.size > _MOST_SIZES or not all(isinstance(extent, int) for extent in tensor.shape):
        return None
    if tensor in _elements:
        return list(_elements[tensor])
    visit = rewriter(partial(_evaluate_sizes, with_flags))
    try:
        return [_size(visit(Load(tensor, at))) for at in np.ndindex(*static_sizes(tensor.shape))]
    except (SizeDependent, RecursionError):  # Sizes are folded at each node, so only data lie deep.
        return None


def real_at(tensor: Tensor, place: int) -> Expr:
    """An element of a vector of floats: a constant, a formula of sizes, or else a load."""
    try:
        value: Expr = rewriter(partial(_evaluate_sizes, False))(Load(tensor, (place,)))
        return value
    except (SizeDependent, RecursionError):
        return tensor[place]


def _size(value: Expr) -> Ix:
    if isinstance(value, Position):
        return value.index
    if isinstance(value, Const) and value.dtype not in dtypes.FLOATS:
        return int(value.value)
    raise SizeDependent


def _as_expr(size: Ix, dtype: str) -> Expr:
    (low, high), (least, most) = bounds(size := simplest(size)), dtypes.limits(dtype)
    if dtype != "bool" and (low < least or high > most):
        raise SizeDependent
    return const(size, dtype) if isinstance(size, int) else Position(size)


def _evaluate_sizes(with_flags: bool, node: Any, visit: Visit) -> Any:
    """Integers and conditions become indices, and floats formulas of those."""
    match node:
        case Load(tensor, indices):
            at = static_sizes(map(visit, indices))
            inside = [
                i >= 0 and known_sign(n - i - 1) for i, n in zip(at, tensor.shape, strict=True)
            ]
            if False in inside:
                return const(0, tensor.dtype)  # Only ever under a false condition.
            if tensor.value is not None:
                return const(tensor.value[tuple(at)], tensor.dtype)
            if tensor in _elements:
                return _as_expr(_elements[tensor][highest(flatten(at, tensor.shape))], tensor.dtype)
            if with_flags and (assumed := ASSUMED.get()) and tensor in assumed.flags:
                return _as_expr(assumed.flags[tensor], "bool")
            if tensor.body is None or None in inside:
                raise SizeDependent
            return visit(tensor.at(at))
        case Reduce(op, axes, body):
            if span(axes) > _MOST_SIZES:
                raise SizeDependent
            places = np.ndindex(*static_sizes(axis.extent for axis in axes))
            parts = [visit(substitute(body, dict(zip(axes, at, strict=True)))) for at in places]
            return reduce(
                lambda a, b: _apply_to_sizes(scalars.COMBINERS[op], [a, b], node.dtype), parts
            )
        case NotNegative(index):
            return _as_expr(_indicator(visit(index)), "bool")
        case BoundsCheck(condition):
            if not isinstance(passes := visit(condition), Const):
                raise SizeDependent
            return passes
        case Apply("where", (condition, a, b), dtype):
            if isinstance(chosen := _size(visit(condition)), int):
                return visit(a if chosen else b)
            first, second = _size(visit(a)), _size(visit(b))
            lows, highs = zip(bounds(first), bounds(second), strict=True)
            size = with_bounds(second + (first - second) * chosen, min(lows), max(highs))
            return _as_expr(size, dtype)
        case Apply(op, operands, dtype):
            return _apply_to_sizes(op, list(map(visit, operands)), dtype)
    return None


def _quotient(a: Ix, b: Ix) -> Ix:
    """Rounded towards zero."""
    if not known_sign(b - 1):
        raise SizeDependent
    return larger(a, 0) // larger_of(b, 1) - larger(-a, 0) // larger_of(b, 1)


def _remainder(a: Ix, b: Ix) -> Ix:
    return a % b if bounds(a)[0] >= 0 and bounds(b)[0] > 0 else a - _quotient(a, b) * b


_OPERATIONS: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: larger(a, -a),
    "idiv": _quotient,
    "rem": _remainder,
    "min": smaller,
    "max": larger,
    "eq": lambda a, b: 1 - is_nonzero(a - b),
    "lt": lambda a, b: _indicator(b - a - 1),
    "le": lambda a, b: _indicator(b - a),
    "not": lambda a: 1 - a,
    "and": operator.mul,
    "or": lambda a, b: a + b - a * b,
    "xor": lambda a, b: a + b - 2 * a * b,
    "cast": lambda a: a,
}


def _apply_to_sizes(op: str, operands: Sequence[Expr], dtype: str) -> Expr:
    if dtype in dtypes.FLOATS or any(operand.dtype in dtypes.FLOATS for operand in operands):
        value = cast(operands[0], dtype) if op == "cast" else apply(op, *operands)
        is_done = dtype in dtypes.FLOATS or isinstance(value, Const)
        return value if is_done else _as_expr(_size_from_floats(value), dtype)
    if all(isinstance(operand, Const) for operand in operands):
        return cast(operands[0], dtype) if op == "cast" else apply(op, *operands)
    if op not in _OPERATIONS:
        raise SizeDependent
    result = _OPERATIONS[op](*map(_size, operands))
    return _as_expr(is_nonzero(result) if (op, dtype) == ("cast", "bool") else result, dtype)


@lru_cache(maxsize=1024)
def _size_from_floats(value: Expr) -> Ix:
    """An integer that floats compute from one size, as an index with the very same values."""
    leaves = [node.index for node in walk(value) if isinstance(node, Position)]
    symbols = symbols_in(*leaves)
    if len(symbols) != 1 and len(leaves) != 1:
        raise SizeDependent
    variable = symbols[0].index if len(symbols) == 1 else leaves[0]
    low, high = bounds(variable)
    if high - low > _LONGEST_TABLE:
        raise SizeDependent
    counted = np.arange(low, high + 1)

    def rule(node: Any, visit: Visit) -> Any:
        match node:
            case Position(index):
                return counted if index == variable else tabulate(index, {symbols[0].name: counted})
            case Const(number, dtype):
                return np.array(number).astype(dtypes.in_registers(dtype))
            case Apply(op, operands, dtype):
                return scalars.compute(op, list(map(visit, operands)), dtype)
        raise SizeDependent

    values = rewriter(rule)(value).astype(np.int64)
    if np.abs(values.astype(float)).max() >= 2**40:  # Such as infinity.
        raise SizeDependent
    if (found := fit_formula(values, variable, low, _MOST_PIECES)) is None:
        raise SizeDependent
    return with_bounds(found, int(values.min()), int(values.max()))
