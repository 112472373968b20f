"""Printing changes of type: casts, quantizing, and unpacking."""

from __future__ import annotations

from ansorlite.ir import dtypes
from ansorlite.ir.expr import Apply, Const, Expr
from ansorlite.ir.quantization import as_saturated, as_saturated_and_centred, before_saturation
from ansorlite.sketches.blocks import Lane, Regrouped, RunSums, Unpacked
from ansorlite.sketches.printer import spelling
from ansorlite.sketches.printer.addresses import AddressPrinter
from ansorlite.sketches.printer.scopes import Value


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
        """Quantizing without the instructions that round and convert, which are slow."""
        if (given := before_saturation(node)) is not None:
            if self.nest.target.has_float8(node.dtype):
                return self._encode_float8(self._working_value(given), node.dtype, saturating=True)
        elif node.op == "round_clip":
            return self._rounded(node, lanes)
        elif (steps := as_saturated(node)) is not None:
            return self._steps(node.dtype, *steps, lanes)
        elif (steps := as_saturated_and_centred(node)) is not None:
            return self._rounded(steps[0], lanes)
        return None

    def _clipped(self, rounding: Apply, lanes: tuple[Lane, ...]) -> str:
        x, *limits = rounding.operands
        texts = [
            spelling.literal(end) if isinstance(end, Const) else self.value(end).over(lanes).text
            for end in limits
        ]
        return f"clip({self._working_value(x).over(lanes).text}, {', '.join(texts)})"

    def _rounded(self, rounding: Apply, lanes: tuple[Lane, ...]) -> Value:
        text = f"{self._clipped(rounding, lanes)} + {spelling.ROUNDER} - {spelling.ROUNDER}"
        return Value(text, lanes, "float32", loose=True)

    def _steps(self, dtype: str, rounding: Apply, zero: Expr, lanes: tuple[Lane, ...]) -> Value:
        """An odd zero point is added after the rounding, or ties would go the other way."""
        early = zero.value if isinstance(zero, Const) and zero.value % 2 == 0 else None
        shifted = f"{self._clipped(rounding, lanes)} + {spelling.ROUNDER + (early or 0)}"
        if early is None:
            shifted += f" + {self._working_value(zero).over(lanes).tight}"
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
