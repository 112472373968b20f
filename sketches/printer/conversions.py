"""Printing changes of type: casts, quantizing, and unpacking."""

from __future__ import annotations

import math
import operator
from functools import reduce

from ansorlite.ir import dtypes
from ansorlite.ir.expr import Apply, Const, Expr, const
from ansorlite.ir.node import walk
from ansorlite.ir.quantization import (
    as_saturated,
    as_saturated_and_centred,
    before_saturation,
    is_whole_number,
)
from ansorlite.sketches.blocks import Lane, Read, Regrouped, RunSums, Unpacked, lanes_of
from ansorlite.sketches.printer import spelling
from ansorlite.sketches.printer.addresses import AddressPrinter
from ansorlite.sketches.printer.scopes import Value

_ROUNDER_BITS = 0x4B400000  # Of `spelling.ROUNDER`.
_ZERO = const(0, "float32")


class ConversionPrinter(AddressPrinter):
    def _convert(self, value: Value, dtype: str) -> Value:
        if value.dtype == dtype:
            return value
        if value.dtype in dtypes.FLOAT8 and not self.nest.target.has_float8(value.dtype):
            text = f"decode_float8({value.text}, {spelling.float8_arguments(value.dtype)})"
            return self._convert(Value(text, value.lanes, "float32"), dtype)
        if value.dtype in dtypes.FLOAT8 and dtype != "float16":
            return self._convert(self._convert(value, "float16"), dtype)
        if dtype in dtypes.FLOAT8:
            return self._encode_float8(self._convert(value, "float32"), dtype)
        if dtype == "bool":
            wide = self._convert(value, dtypes.in_registers(value.dtype))
            return Value(f"{wide.tight} != 0", value.lanes, dtype, loose=True)
        if "bfloat16" in (value.dtype, dtype) and "float32" not in (value.dtype, dtype):
            value = self._convert(value, "float32")
        name = spelling.type_name(dtype)
        text = f"{value.tight}.to({name})" if value.lanes else f"tl.cast({value.text}, {name})"
        return Value(text, value.lanes, dtype)

    def _encode_float8(self, value: Value, dtype: str, *, saturating: bool = False) -> Value:
        """The GPU's own conversion always saturates."""
        name, is_native = spelling.type_name(dtype), self.nest.target.has_float8(dtype)
        if saturating:
            return Value(f"tl.cast({value.text}, {name})", value.lanes, dtype)
        text = f"encode_float8({value.text}, {spelling.float8_arguments(dtype)})"
        return Value(text + f".to({name}, bitcast=True)" * is_native, value.lanes, dtype)

    def _working_value(self, node: Expr) -> Value:
        """A value in the type that arithmetic uses."""
        return self._convert(self.value(node), dtypes.in_registers(node.dtype))

    def _quantizing(self, node: Apply, lanes: tuple[Lane, ...]) -> Value | None:
        """Quantizing and back, without the slow instructions that round and convert."""
        if (given := before_saturation(node)) is not None:
            if self.nest.target.has_float8(node.dtype):
                scaled = self._working_value(_multiplied_out(given))
                return self._encode_float8(scaled, node.dtype, saturating=True)
        elif node.op == "round_clip":
            return self._rounded(node, lanes)
        elif (steps := as_saturated(node)) is not None:
            return self._steps(node.dtype, *steps, lanes)
        elif (steps := as_saturated_and_centred(node)) is not None:
            return self._rounded(steps[0], lanes, steps[1])
        elif lanes:
            return self._from_bytes(node, lanes)
        return None

    def _from_bytes(self, node: Apply, lanes: tuple[Lane, ...]) -> Value | None:
        """Widened as integers first, so that Triton changes their layout while they are bytes.

        They are added into a float's low bits if a zero point is subtracted anyway, and on sm_80,
        which has no quick conversion.
        """
        value, zero = node.operands if node.op == "sub" else (node, _ZERO)
        match value:
            case Apply("cast", (steps,), "float32") if steps.dtype == "int8":
                if not lanes_of(steps) or not is_whole_number(zero):
                    return None
                loaded = self.value(steps).over(lanes)
                if zero is _ZERO and self.nest.target.arch > 80:
                    return Value(f"from_int8({loaded.text})", lanes, "float32")
                bits = f"({loaded.tight}.to(tl.int32) + {_ROUNDER_BITS:#x})"
                origin = self._limit(zero + spelling.ROUNDER, lanes)
                text = f"{bits}.to(tl.float32, bitcast=True) - {origin}"
                return Value(text, lanes, "float32", loose=True)
        return None

    def _limit(self, number: Expr, lanes: tuple[Lane, ...]) -> str:
        if isinstance(number, Const):
            return repr(number.value)
        return self._working_value(number).over(lanes).tight

    def _clipped(self, rounding: Apply, lanes: tuple[Lane, ...]) -> str:
        x, *limits = rounding.operands
        texts = ", ".join(self._limit(end, lanes) for end in limits)
        return f"clip({self._working_value(_multiplied_out(x)).over(lanes).text}, {texts})"

    def _rounded(self, rounding: Apply, lanes: tuple[Lane, ...], zero: Expr = _ZERO) -> Value:
        """Less a zero point. A share of the range is clipped by the instruction that gives it."""
        match rounding.operands:
            case Apply("add", (Apply("mul", (share, Const(width))), Const(start))), Const(
                low
            ), Const(high) if (start, width) == (low, high - low):
                shares = self._working_value(share).over(lanes).text
                shifted = f"clip({shares}, 0.0, 1.0) * {width} + {spelling.ROUNDER + low}"
            case _:
                shifted = f"{self._clipped(rounding, lanes)} + {spelling.ROUNDER}"
        text = f"{shifted} - {self._limit(zero + spelling.ROUNDER, lanes)}"
        return Value(text, lanes, "float32", loose=True)

    def _steps(self, dtype: str, rounding: Apply, zero: Expr, lanes: tuple[Lane, ...]) -> Value:
        """A value that may lie on a tie gets its zero point only after it is rounded."""
        x = rounding.operands[0]
        is_even = isinstance(zero, Const) and zero.value % 2 == 0
        may_shift = is_even or (_is_scaled(x) and _is_computed(zero))
        is_packed = dtype == "int8" and math.prod(lane.extent for lane in lanes) >= 4
        if is_packed and may_shift and _limits(rounding, zero) == (-128, 127):
            shifted = self._filling(self._working_value(_multiplied_out(x, zero)), lanes).text
            lowest = shifted if _is_never_nan(x) else f"tl.maximum({shifted}, -128.0)"
            return Value(f"to_int8({lowest})", lanes, dtype)
        shifted = f"{self._clipped(rounding, lanes)} + {spelling.ROUNDER}"
        if not (isinstance(zero, Const) and zero.value == 0):
            shifted += f" + {self._limit(zero, lanes)}"
        return self._convert(Value(f"tl.cast({shifted}, tl.int32, bitcast=True)", lanes), dtype)

    def _regroup(self, node: Regrouped, lanes: tuple[Lane, ...]) -> Value:
        """The work is done along the last dimension, where Triton keeps a run in one thread."""
        before = tuple(node.old if lane is node.new else lane for lane in lanes)
        others = [number for number, lane in enumerate(lanes) if lane is not node.new]
        order = [*others, lanes.index(node.new)]
        text = self._filling(self._working_value(node.value), before).text
        if order != sorted(order):
            text = f"tl.permute({text}, {order})"
        lead, (short, long) = (
            [lanes[n].extent for n in others],
            sorted((node.old.extent, node.new.extent)),
        )
        runs = [*lead, short, long // short]
        if isinstance(node, RunSums):
            text = f"tl.sum(tl.reshape({text}, {runs}), {len(lanes)})"
        elif isinstance(node, Unpacked):
            text = f"unpack_{32 // runs[-1]}_bits({text}, {float(node.zero)})"
        else:
            text = f"tl.broadcast_to(tl.expand_dims({text}, {len(lanes)}), {runs})"
        if not isinstance(node, RunSums):
            text = f"tl.reshape({text}, {[*lead, long]})"
        if order != sorted(order):
            text = f"tl.permute({text}, {[order.index(dim) for dim in range(len(order))]})"
        return Value(text, lanes, dtypes.in_registers(node.dtype))


def _limits(rounding: Apply, zero: Expr) -> tuple[float | None, ...]:
    """Those of the integer that a rounding gives, once the zero point is added."""

    def limit(end: Expr) -> float | None:
        match end, zero:
            case Const(number), Const(origin):
                return number + origin
            case Apply("sub", (Const(number), origin)), _ if origin is zero:
                return number
        return None

    return tuple(map(limit, rounding.operands[1:]))


def _factor_and_rest(value: Expr) -> tuple[Expr, Expr] | None:
    """Of a product: the factor that is shared by whole rows or columns, and the other."""
    if isinstance(value, Apply) and value.op in ("mul", "dequantize"):
        factor, rest = sorted(value.operands, key=lambda x: len(lanes_of(x)))
        return (factor, rest) if len(lanes_of(factor)) < len(lanes_of(value)) else None
    return None


def _is_scaled(value: Expr) -> bool:
    return _factor_and_rest(value) is not None


def _multiplied_out(value: Expr, plus: Expr = _ZERO) -> Expr:
    """`value + plus` as one multiply-add for each whole block in it, whatever scales it has."""
    if not _is_scaled(value):
        return value + plus
    width = len(lanes_of(value))

    def terms(part: Expr, scale: Expr) -> list[Expr]:
        if len(lanes_of(part)) == width:
            if isinstance(part, Apply) and part.op == "add":
                return [term for x in part.operands for term in terms(x, scale)]
            if (found := _factor_and_rest(part)) is not None:
                return terms(found[1], found[0] * scale)
        return [part * scale]

    every = [plus, *terms(value, const(1, "float32"))]
    return reduce(operator.add, sorted(every, key=lambda term: len(lanes_of(term))))


def _is_computed(zero: Expr) -> bool:
    """Whether it follows from the data's range. Then so does the scale, which leaves no ties."""
    return any(isinstance(node, Read) and not node.tensor.constant for node in walk(zero))


def _is_never_nan(value: Expr) -> bool:
    """Whether it is made of integers and the file's own numbers, by operations without a pole."""
    if isinstance(value, Const) or value.dtype in dtypes.INTEGERS:
        return True
    match value:
        case Apply("add" | "sub" | "mul" | "dequantize" | "max" | "min" | "cast", operands):
            return all(map(_is_never_nan, operands))
        case Apply("erf" | "tanh", (x,)):
            return _is_never_nan(x)
        case Apply("div", (x, Const(divisor))):
            return bool(divisor) and _is_never_nan(x)
    return isinstance(value, Read) and value.tensor.constant
