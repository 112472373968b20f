"""Quantized weights, which each reader dequantizes itself. They stay as narrow as in the file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ansorlite.frontend.folding import Array, is_quantized_weight, loaded_constant, value_of
from ansorlite.ir import dtypes
from ansorlite.ir.expr import Apply, Expr, Load, Reduce, cast, const, reduction
from ansorlite.ir.index import Axis, lone_atom
from ansorlite.ir.node import Visit, free, rewriter
from ansorlite.ir.quantization import (
    Field,
    Quantized,
    as_quantized,
    dequantize,
    signed,
    without_float_casts,
)
from ansorlite.ir.structure import loads_in
from ansorlite.ir.tensor import Tensor, elementwise

_WORD_BITS = 32
_ZERO, _HIGHEST_FP16 = const(0, "float32"), dtypes.limits("float16")[1]


class NarrowWeights:
    """Each tensor is converted or packed once, however many stages read it."""

    def __init__(self) -> None:
        self._signed: dict[Tensor, Tensor] = {}
        self._words: dict[tuple[Tensor, int], Tensor] = {}
        self._in_units: dict[tuple[Tensor, float], Tensor] = {}

    def as_stored(self, steps: Expr) -> Expr:
        """A uint8 that is made an int8 as it is read becomes a load of one that is stored so."""
        if (load := _unsigned_load(steps)) is None:
            return steps
        if (x := load.tensor) not in self._signed:
            self._signed[x] = (
                elementwise(signed, x)
                if x.value is None
                else loaded_constant((x.value.astype(np.uint8) ^ np.uint8(128)).view(np.int8))
            )
        return Load(self._signed[x], load.indices)

    def bits_of(self, steps: Expr) -> int:
        """How many bits the file has for each element."""
        if not isinstance(steps, Load) or steps.tensor.value is None:
            return 8
        kind = steps.tensor.value.dtype.name
        return int(kind[-1]) if kind in dtypes.SUB_BYTE else 8

    def inline(self, load: Load, summed: Sequence[Axis] = ()) -> Expr | None:
        """The formula of a quantized weight's element. A product gives the axes that it sums."""
        if not is_quantized_weight(load.tensor):
            return None

        def rule(node: Any, _: Visit) -> Any:
            if isinstance(node, Load):
                return self.inline(node, summed)
            if isinstance(node, Apply) and node.op == "dequantize":
                return self._read_narrow(node, summed)
            return None

        result: Expr = rewriter(rule)(load.tensor.at(load.indices))
        return result

    def scale_after_sum(self, total: Reduce) -> Expr | None:
        """A product with a quantized weight. A scale that all terms share moves behind the sum."""
        match total:
            case Reduce("sum", axes, Apply("mul", (x, Load(w) as load) | (Load(w) as load, x))):
                weight = self.inline(load, axes)
            case _:
                return None
        if weight is None or (isinstance(x, Load) and is_quantized_weight(x.tensor)):
            return None
        match without_float_casts(weight):
            case Apply("dequantize", (centred, scale)) if (
                scale.free.isdisjoint(axes) and _largest_step(weight) <= _HIGHEST_FP16
            ):
                exact = dequantize(centred, _ZERO, const(1, w.dtype))
                return reduction("sum", axes, x * exact) * scale
            case Apply("dequantize", (centred, Load(scales, at))) if (
                w.dtype == "float32" and (unit := _unit_of(scales, _largest_step(weight))) != 1
            ):
                if (scales, unit) not in self._in_units:
                    self._in_units[scales, unit] = loaded_constant(value_of(scales / unit))
                weight = dequantize(centred, _ZERO, Load(self._in_units[scales, unit], at))
                return reduction("sum", axes, x * weight) * unit
        return reduction("sum", axes, x * weight)

    def _read_narrow(self, value: Apply, summed: Sequence[Axis]) -> Expr:
        """Integers are packed into words along the sum. Bytes are if it is their only long run."""
        if (parts := as_quantized(value)) is None or parts.scale is None:
            return value
        steps, bits = self.as_stored(parts.steps), self.bits_of(parts.steps)
        if not isinstance(steps, Load) or steps.tensor.value is None:
            return value
        x, count = steps.tensor, _WORD_BITS // bits
        dims = [d for d, i in enumerate(steps.indices) if not free(i).isdisjoint(summed)]
        is_matrix = len(summed) == len(dims) == 1 and lone_atom(steps.indices[dims[0]]) in summed
        if bits == 8 and not (is_matrix and x.dtype == "int8" and x.shape[dims[0]] % count == 0):
            return dequantize(steps, parts.zero, parts.scale)
        dim = dims[0] if dims else x.rank - 1
        lowest = -(1 << (bits - 1)) if x.dtype == "int8" else 0
        if (x, dim) not in self._words:
            self._words[x, dim] = loaded_constant(_pack(x.value, dim, bits, lowest))
        place, others = steps.indices[dim], steps.indices[:dim] + steps.indices[dim + 1 :]
        field = Field(self._words[x, dim][(*others, place // count)], place % count, bits)
        return dequantize(field.value, cast(parts.zero, "float32") - lowest, parts.scale)


def _largest_step(weight: Expr) -> float:
    """A bound on its steps less their zero point."""
    match as_quantized(weight):
        case Quantized(Load(steps)) if steps.dtype in dtypes.FLOAT8:
            return dtypes.limits(steps.dtype)[1]
        case Quantized(Load(steps), zero) if dtypes.ITEMSIZE[steps.dtype] > 1:
            parts = steps, *(load.tensor for load in loads_in(zero))
            return sum(float(abs(value_of(x).astype(np.float32)).max(initial=0)) for x in parts)
    return 255


def _unit_of(scales: Tensor, largest_step: float) -> float:
    """A power of two in whose units the weights suit fp16, in which they may be multiplied."""
    if scales.dtype != "float32":
        return 1
    largest = largest_step * float(abs(value_of(scales)).max(initial=0))
    is_extreme = 2**-100 < largest < 2**-6 or _HIGHEST_FP16 < largest < 2**100
    return 2.0 ** (math.frexp(largest)[1] - 4) if is_extreme else 1


def _unsigned_load(steps: Expr) -> Load | None:
    match steps:
        case Apply("cast", (Apply("sub", (Apply("cast", (Load() as load,)), _)),)):
            return load if load.dtype == "uint8" and signed(load) is steps else None
    return None


def _pack(values: Any, dim: int, bits: int, lowest: int) -> Array:
    """Words along `dim`, which comes last. Each field is a value's distance from `lowest`."""
    fields = np.moveaxis(values.astype(np.int8).view(np.uint8) + np.uint8(-lowest), dim, -1)
    spare = -fields.shape[-1] % (_WORD_BITS // bits)
    fields = np.pad(fields, [(0, 0)] * (fields.ndim - 1) + [(0, spare)])
    per_byte = 8 // bits
    packed = np.zeros((*fields.shape[:-1], fields.shape[-1] // per_byte), np.uint8)
    for number in range(per_byte):
        packed |= fields[..., number::per_byte] << np.uint8(number * bits)
    return packed.view("<i4")
