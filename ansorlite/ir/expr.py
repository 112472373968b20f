"""Scalar expressions, and the constructors that type and simplify them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from ansorlite.errors import Error
from ansorlite.ir import dtypes, scalars
from ansorlite.ir.index import (
    Atom,
    Axis,
    Bounds,
    Div,
    Index,
    Ix,
    Mod,
    Shape,
    bounds,
    flatten,
    highest,
    lone_atom,
    product,
)
from ansorlite.ir.node import Node, Visit

if TYPE_CHECKING:
    from ansorlite.ir.tensor import Tensor


class Arithmetic:
    """Python's operators, for anything that can apply a scalar operation."""

    @classmethod
    def operate(cls, op: str, *operands: Any) -> Self:
        raise NotImplementedError

    def __bool__(self) -> bool:
        raise Error(
            "a value in a definition is not known to Python: "
            "use where, maximum and minimum in place of if, max and min"
        )

    def __add__(self, other: Any) -> Self:
        return self.operate("add", self, other)

    def __radd__(self, other: Any) -> Self:
        return self.operate("add", other, self)

    def __sub__(self, other: Any) -> Self:
        return self.operate("sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self.operate("sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self.operate("mul", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self.operate("mul", other, self)

    def __truediv__(self, other: Any) -> Self:
        return self.operate("div", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.operate("div", other, self)

    def __pow__(self, other: Any) -> Self:
        return self.operate("pow", self, other)

    def __neg__(self) -> Self:
        return self.operate("neg", self)

    def __abs__(self) -> Self:
        return self.operate("abs", self)

    def __lt__(self, other: Any) -> Self:
        return self.operate("lt", self, other)

    def __le__(self, other: Any) -> Self:
        return self.operate("le", self, other)

    def __gt__(self, other: Any) -> Self:
        return self.operate("lt", other, self)

    def __ge__(self, other: Any) -> Self:
        return self.operate("le", other, self)

    def __and__(self, other: Any) -> Self:
        return self.operate("and", self, other)

    def __or__(self, other: Any) -> Self:
        return self.operate("or", self, other)

    def __xor__(self, other: Any) -> Self:
        return self.operate("xor", self, other)

    def __invert__(self) -> Self:
        return self.operate("not", self)


class Expr(Node, Arithmetic):
    """One value. A narrow float `dtype` is nominal: the value is held and computed in fp32."""

    if TYPE_CHECKING:

        @property
        def dtype(self) -> str: ...

    @classmethod
    def operate(cls, op: str, *operands: Any) -> Any:
        return apply(op, *operands)


Operand: TypeAlias = "Expr | Index | float"


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: float
    dtype: str

    @staticmethod
    def identity(fields: tuple[Any, ...]) -> Any:
        return repr(fields)  # Tells -0.0 from 0.0, and finds NaN again.


@dataclass(frozen=True, eq=False)
class Position(Expr):
    """An index, used as a number."""

    index: Index

    @property
    def dtype(self) -> str:
        return "int64"

    def rebuild(self, visit: Visit) -> Any:
        return position(visit(self.index))


@dataclass(frozen=True, eq=False)
class NotNegative(Expr):
    """The condition `index >= 0`."""

    index: Index

    @property
    def dtype(self) -> str:
        return "bool"

    def rebuild(self, visit: Visit) -> Any:
        return not_negative(visit(self.index))


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """An element of a tensor. Outside the tensor its value is unspecified, and nothing is read."""

    tensor: Tensor
    indices: Shape

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @cached_property
    def offset(self) -> Ix:
        return flatten(self.indices, self.tensor.shape)

    def rebuild(self, visit: Visit) -> Any:
        return Load(self.tensor, tuple(map(visit, self.indices)))


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    op: str
    operands: tuple[Expr, ...]
    dtype: str

    def rebuild(self, visit: Visit) -> Any:
        operands = list(map(visit, self.operands))
        return cast(operands[0], self.dtype) if self.op == "cast" else apply(self.op, *operands)


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    op: str
    axes: tuple[Axis, ...]
    body: Expr

    @property
    def dtype(self) -> str:
        return self.body.dtype

    @property
    def bound(self) -> tuple[Axis, ...]:
        return self.axes

    @cached_property
    def extent(self) -> Ix:
        return product(axis.extent for axis in self.axes)

    def rebuild(self, visit: Visit) -> Any:
        return reduction(self.op, self.axes, visit(self.body))


@dataclass(frozen=True, eq=False)
class Loaded(Atom):
    """An index that comes from data, clamped to `0 <= index < extent`."""

    value: Expr
    extent: Ix

    @property
    def bounds(self) -> Bounds:
        return 0, max(highest(self.extent) - 1, 0)

    def rebuild(self, visit: Visit) -> Any:
        return as_index(visit(self.value), visit(self.extent))

    def __str__(self) -> str:
        from ansorlite.ir.formula import formula  # It prints these very classes.

        return formula(self.value)


def const(value: Any, dtype: str) -> Const:
    convert = float if "float" in dtype else bool if dtype == "bool" else int
    return Const(convert(value), dtype)


TRUE, FALSE = const(True, "bool"), const(False, "bool")


def position(index: Ix) -> Expr:
    return const(index, "int64") if isinstance(index, int) else Position(index)


def as_index(value: Expr, extent: Ix) -> Ix:
    """Use an integer value as an index into a dimension."""
    if value.dtype not in dtypes.INTEGERS:
        raise Error(f"an index must be an integer, not of type {value.dtype}")
    if isinstance(value, Const | Position):
        index = int(value.value) if isinstance(value, Const) else value.index
        if within(index, extent) is TRUE:
            return index
    return Loaded(value, extent).index


def not_negative(index: Ix) -> Expr:
    low, high = bounds(index)
    if isinstance(index, int) or low >= 0 or high < 0:
        return const(low >= 0, "bool")
    match index.terms:
        case ((Div(operand, int(divisor)), 1),):
            return not_negative(operand + index.offset * divisor)
        case ((Div(operand, int(divisor)), -1),):
            return less(operand, (index.offset + 1) * divisor)
    match [term for term in index.terms if term[0].free]:  # The same, for a limit with symbols.
        case [(Div() as atom, -1)] if bounds(atom.divisor)[0] > 0:
            return less(atom.operand, (index + atom.index + 1) * atom.divisor)
    return NotNegative(index)


def less(a: Ix, b: Ix) -> Expr:
    return not_negative(b - a - 1)


@lru_cache(maxsize=1 << 14)
def within(index: Ix, extent: Ix) -> Expr:
    match lone_atom(index):
        case Axis(_, limit) if limit == extent:
            return TRUE
        case Loaded(_, limit) | Mod(_, limit) if limit == extent:
            return less(0, extent)
    return not_negative(index) & less(index, extent)


def inside(indices: Sequence[Ix], shape: Sequence[Ix]) -> Expr:
    """Whether the indices name an element of a tensor of that shape."""
    return all_of([within(i, extent) for i, extent in zip(indices, shape, strict=True)])


def all_of(conditions: Sequence[Expr]) -> Expr:
    distinct = dict.fromkeys(part for c in conditions for part in conjuncts(c))
    return reduce(lambda a, b: a & b, distinct, TRUE)


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Apply) and condition.op == "and":
        return [part for operand in condition.operands for part in conjuncts(operand)]
    return [] if condition is TRUE else [condition]


def reduction(op: str, axes: Sequence[Axis], body: Expr) -> Expr:
    if op not in scalars.COMBINERS:
        raise Error(f"unknown reduction {op!r}; choose from {', '.join(scalars.COMBINERS)}")
    if body.dtype == "bool" and op in ("sum", "prod"):
        body = cast(body, "int64")
    if any(axis.extent == 0 for axis in axes):
        return const(scalars.identity(op, body.dtype), body.dtype)
    long_axes = tuple(axis for axis in axes if axis.extent != 1)
    return Reduce(op, long_axes, body) if long_axes else body


def cast(value: Expr, dtype: str) -> Expr:
    """Convert a value. A cast to a narrow float really rounds."""
    return value if value.dtype == dtype else _fold("cast", (value,), dtypes.check_dtype(dtype))


def as_expr(value: Operand, like: str | None = None) -> Expr:
    """A Python number takes the type `like` if it can."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, Index):
        return Position(value)
    if isinstance(value, bool | np.bool_):
        raise Error("== and != compare Python objects, not values: use equal(a, b)")
    if isinstance(value, int | np.integer) and like not in dtypes.FLOATS:
        low, high = dtypes.limits(like or "bool")
        return const(value, like if like and like != "bool" and low <= value <= high else "int64")
    if not isinstance(value, int | float | np.number):
        raise Error(f"expected a number or an element of a tensor, not {value!r}")
    return const(value, like if like and like in dtypes.FLOATS else "float32")


def apply(op: str, *operands: Operand) -> Expr:
    """Apply a scalar operation to operands promoted to one type."""
    if op == "pow" and isinstance(power := operands[1], int) and power in (1, 2, 3):
        return reduce(lambda a, b: a * b, [as_expr(operands[0])] * power)
    condition = (cast(as_expr(operands[0]), "bool"),) if op == "where" else ()
    given = operands[len(condition) :]
    typed = [value.dtype for value in given if isinstance(value, Expr)]
    values = [as_expr(v, reduce(dtypes.promote, typed) if typed else None) for v in given]
    dtype = reduce(dtypes.promote, (value.dtype for value in values))
    if op in scalars.LOGIC and dtype != "bool":
        raise Error(f"{op!r} takes conditions, not values of type {dtype}")
    if op in scalars.BITWISE and dtype not in dtypes.INTEGERS:
        raise Error(f"{op!r} takes integers, not values of type {dtype}")
    if op in scalars.REAL and dtype not in dtypes.FLOATS:
        dtype = "float32"
    elif dtype == "bool" and op not in (*scalars.LOGIC, "where", "eq", "max", "min"):
        dtype = "int64"
    held = dtypes.in_registers(dtype)
    values = [v if dtypes.in_registers(v.dtype) == held else cast(v, held) for v in values]
    result = "bool" if op in scalars.PREDICATES else dtype
    if op == "bits":
        result = scalars.SAME_WIDTH[held]
    elif op == "dequantize":
        result = values[1].dtype
    simpler = _simplify(op, (*condition, *values))
    if simpler is not None and dtypes.in_registers(simpler.dtype) == dtypes.in_registers(result):
        return simpler
    return _fold(op, (*condition, *values), result)


def _fold(op: str, operands: tuple[Expr, ...], dtype: str) -> Expr:
    constants = [operand for operand in operands if isinstance(operand, Const)]
    if len(constants) < len(operands):
        return Apply(op, operands, dtype)
    with np.errstate(all="ignore"):
        arrays = [np.array(c.value).astype(dtypes.in_registers(c.dtype)) for c in constants]
    return const(scalars.compute(op, arrays, dtype).item(), dtype)


def _simplify(op: str, operands: tuple[Expr, ...]) -> Expr | None:
    """Identities that hold for every value, NaN included (the sign of a zero aside)."""
    match op, operands:
        case "where", (Const(chosen), a, b):
            return a if chosen else b
        case "and", (Const(kept), a) | (a, Const(kept)):
            return a if kept else FALSE
        case "or", (Const(decided), a) | (a, Const(decided)):
            return TRUE if decided else a
        case ("add", (Const(0), a)) | ("add" | "sub", (a, Const(0))):
            return a
        case ("mul", (Const(1), a)) | ("mul" | "div" | "pow", (a, Const(1))):
            return a
        case "pow", (a, Const(2)):
            return a * a
        case "pow", (a, Const(3)):
            return a * a * a
    return _on_indices(op, operands)


def _on_indices(op: str, operands: tuple[Expr, ...]) -> Expr | None:
    """Keep arithmetic on positions affine, so that bounds can decide comparisons."""
    if len(operands) != 2 or not any(isinstance(operand, Position) for operand in operands):
        return None
    indices: list[Ix] = []
    for operand in operands:
        if isinstance(operand, Position):
            indices.append(operand.index)
        elif isinstance(operand, Const) and abs(operand.value) < 2**31:
            indices.append(int(operand.value))
        else:
            return None
    a, b = indices
    if op in ("lt", "le"):
        return less(a, b + (op == "le"))
    if op in ("add", "sub", "mul"):
        result = a + b if op == "add" else a - b if op == "sub" else a * b
        return position(result) if max(map(abs, bounds(result))) < 2**31 else None
    return None
