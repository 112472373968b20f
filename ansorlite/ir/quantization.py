"""The formulas of quantized values: how each is written, and how it is recognised again."""

from __future__ import annotations

from typing import Any, NamedTuple

from ansorlite.ir import dtypes
from ansorlite.ir.expr import (
    Apply,
    Const,
    Expr,
    Load,
    Position,
    Reduce,
    apply,
    cast,
    const,
    position,
)
from ansorlite.ir.index import Ix
from ansorlite.ir.node import walk
from ansorlite.ir.tensor import Tensor

#: What is subtracted from a uint8 to make it an int8, the only integer that `tl.dot` takes.
UNSIGNED_OFFSET = 128
_SHORT_INTEGERS = (*dtypes.BYTES, "int16", "uint16")


def saturate(value: Expr, zero: Expr, low: float, high: float) -> Expr:
    """`round(value) + zero` within the limits, as a float. Ties go to even, and NaN to `low`."""
    origin = cast(zero, "float32")
    return apply("round_clip", cast(value, "float32"), low - origin, high - origin) + origin


def as_saturated(value: Expr) -> tuple[Apply, Expr] | None:
    """The rounding and the zero point, if the value is `saturate` cast to an integer type."""
    if not (isinstance(value, Apply) and value.op == "cast" and value.dtype in _SHORT_INTEGERS):
        return None
    match value.operands[0]:
        case Apply("add", (Apply("round_clip") as rounding, zero)):
            return rounding, zero
        case Apply("round_clip") as rounding:
            return rounding, const(0, "float32")
    return None


def as_saturated_and_centred(value: Expr) -> tuple[Apply, Expr] | None:
    """If the value is such an integer as a float: the rounding, and what is taken from that."""
    zero: Expr = const(0, "float32")
    match value:
        case Apply("sub", (value, zero)):
            pass
    match value:
        case Apply("cast", (steps,), "float32") if (found := as_saturated(steps)) is not None:
            rounding, origin = found
            if origin is zero:
                return rounding, const(0, "float32")
            return (
                (rounding, zero)
                if origin is const(0, "float32") and is_whole_number(zero)
                else None
            )
    return None


def saturate_to_float8(value: Expr, dtype: str) -> Expr:
    """The nearest finite value of an 8-bit float. NaN stays NaN."""
    low, high = dtypes.limits(dtype)
    return cast(apply("min", apply("max", cast(value, "float32"), low), high), dtype)


def before_saturation(value: Expr) -> Expr | None:
    """What `saturate_to_float8` was given, if that made this value."""
    match value:
        case Apply("cast", (Apply("min", (Apply("max", (inner, Const(low))), Const(high))),), kind):
            return inner if kind in dtypes.FLOAT8 and (low, high) == dtypes.limits(kind) else None
    return None


def unsigned(value: Expr) -> Expr:
    return cast(cast(value, "int32") + UNSIGNED_OFFSET, "uint8")


def signed(value: Expr) -> Expr:
    """A uint8 less 128, as an int8. It undoes `unsigned`, in another stage too."""
    inner = value
    if isinstance(value, Load) and value.tensor.body is not None and not value.tensor.kept:
        inner = value.tensor.at(value.indices)
    match inner:
        case Apply("cast", (Apply("add", (Apply("cast", (x,), "int32"), Const(128))),), "uint8"):
            if x.dtype == "int8":
                return x
    return cast(cast(value, "int32") - UNSIGNED_OFFSET, "int8")


def dequantize(steps: Expr, zero: Expr, scale: Expr) -> Expr:
    """`(steps - zero) * scale`, in the scale's type, as one factor that no rule takes apart."""
    return apply("dequantize", cast(steps, "float32") - cast(zero, "float32"), scale)


class Quantized(NamedTuple):
    """The parts of `(steps - zero) * scale`. Without a `scale`, it is an exact integer."""

    steps: Expr
    zero: Expr
    scale: Expr | None


def as_quantized(value: Expr) -> Quantized | None:
    """The parts of a dequantized value, or of an int32 that is a byte less its zero point."""
    scale = None
    match without_float_casts(value):
        case Apply("dequantize", (value, factor)):
            scale = factor
        case _ if value.dtype != "int32":
            return None
    zero: Expr = const(0, value.dtype)
    match value:
        case Apply("sub", (value, zero)):
            pass
    match value:
        case Apply("cast", (steps,)) if scale is not None or steps.dtype in dtypes.BYTES:
            return Quantized(steps, zero, scale)
    return None


def is_whole_number(zero: Expr) -> bool:
    """Whether a zero point, as a float, is surely a small integer."""
    match zero:
        case Const(number):
            return abs(number) <= 1 << 16 and number == int(number)
        case Apply("cast", (given,)):
            return given.dtype in _SHORT_INTEGERS
    return False


def without_float_casts(value: Expr) -> Expr:
    """The value before any casts between floats of 16 bits or more."""
    while isinstance(value, Apply) and value.op == "cast":
        kinds = {value.dtype, value.operands[0].dtype}
        if not kinds <= {*dtypes.HALVES, "float32"}:
            break
        value = value.operands[0]
    return value


def is_dynamic_range(x: Tensor) -> bool:
    """Whether it holds both ends of the range from which DynamicQuantizeLinear takes its scale."""
    match x.reductions if x.kept and x.shape == (2,) else ():
        case [Reduce("max", _, Apply("where", (side, _, _)))]:
            return side.free == set(x.axes)
    return False


class Field(NamedTuple):
    """An unsigned integer of `bits` bits inside a `word`. Field 0 has the lowest bits."""

    word: Expr
    number: Ix
    bits: int

    @property
    def value(self) -> Expr:
        shift = cast(position(self.number * self.bits), "int32")
        shifted = apply("bitwise_right_shift", cast(self.word, "int32"), shift)
        return apply("bitwise_and", shifted, (1 << self.bits) - 1)


def as_field(value: Expr) -> Field | None:
    """The field of a 32-bit word that the value is, if it is one whose number varies."""
    match value:
        case Apply(
            "bitwise_and",
            (
                Apply("bitwise_right_shift", (Load() as word, Apply("cast", (Position(shift),)))),
                Const(3 | 15 | 255 as mask),
            ),
            "int32",
        ) if shift % (bits := int(mask).bit_length()) == 0:
            return Field(word, shift // bits, bits)
    return None


def fields_in(*roots: Any) -> list[Field]:
    found = (as_field(node) for node in walk(*roots) if isinstance(node, Apply))
    return [field for field in found if field is not None]
