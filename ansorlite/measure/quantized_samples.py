"""Samples for quantized tasks: bytes over their whole range, and scales that suit them.

With scales of any other size every result would saturate or round to zero, and no check could fail.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence

import torch

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import Apply, Const, Expr, Load, Reduce
from ansorlite.ir.index import highest
from ansorlite.ir.node import walk
from ansorlite.ir.quantization import (
    as_field,
    as_quantized,
    before_saturation,
    fields_in,
    without_float_casts,
)
from ansorlite.ir.structure import factors, is_integer_product, is_quantizing, loads_in
from ansorlite.ir.tensor import Tensor

#: Typical sizes: of a byte, of an int32 bias, and of what is about to be rounded to a byte.
_BYTE, _BIAS, _STEPS = 74.0, 4000, 40.0


def is_quantized(definition: Definition) -> bool:
    is_on_bytes = {x.dtype for x in definition.inputs + definition.outputs} == {"int8"}
    is_pool = is_on_bytes and any(
        len(total.axes) > 1 for x in definition.stages for total in x.reductions
    )
    return is_pool or any(
        is_quantizing(node)
        or (isinstance(node, Apply) and node.op == "dequantize")
        or (isinstance(node, Reduce) and (is_integer_product(node) or node.dtype in dtypes.FLOAT8))
        for node in walk(*(stage.body for stage in definition.stages))
    )


def draw_quantized(
    definition: Definition,
    samples: Sequence[torch.Tensor],
    indices: Container[Tensor],
    generator: torch.Generator,
) -> None:
    """Draw again, in place, what quantization gives a meaning to. `indices` are left alone."""
    if not is_quantized(definition):
        return
    words = {x.tensor for field in fields_in(*definition.formulas) for x in loads_in(field.word)}
    corrections, zero_points = _corrections(definition), _packed_zero_points(definition)
    scales = _Scales(definition, corrections | zero_points).sizes
    for x, values in zip(definition.inputs, samples, strict=True):
        if x in scales or (x.dtype in dtypes.FLOATS and highest(x.size) <= 2):
            values.uniform_(0.7, 1.4, generator=generator).mul_(scales.get(x, 1.0))
        elif x.dtype in dtypes.FLOAT8:
            values.normal_(generator=generator).mul_(_STEPS).clamp_(-240, 240)
        elif x not in indices and x in zero_points:
            low = -zero_points[x] * (x.dtype == "int8")
            values.random_(low, low + 2 * zero_points[x], generator=generator)
        elif x not in indices and (x in words or x.dtype in dtypes.BYTES):
            low, high = map(int, dtypes.limits(x.dtype))
            values.random_(low, high + 1, generator=generator)
        elif x not in indices and x in corrections:
            values.random_(-corrections[x], corrections[x], generator=generator)


def _packed_zero_points(definition: Definition) -> dict[Tensor, int]:
    """Half the range of the fields that each is taken from. A whole byte would drown them."""
    found = map(as_quantized, (x for x in walk(*definition.formulas) if isinstance(x, Apply)))
    return {
        load.tensor: 1 << (field.bits - 1)
        for parts in found
        if parts and (field := as_field(parts.steps)) and field.bits < 8
        for load in loads_in(parts.zero)
        if load.dtype in dtypes.BYTES
    }


def _corrections(definition: Definition) -> dict[Tensor, int]:
    """A size for each int32 that joins an integer sum. It is less if a zero point multiplies it."""
    sizes: dict[Tensor, int] = {}
    for node in walk(*definition.formulas):
        if isinstance(node, Apply) and node.dtype == "int32" and node.op in ("add", "sub", "mul"):
            loads = (x for x in node.operands if isinstance(x, Load))
            sizes |= {x.tensor: _BIAS // (16 if node.op == "mul" else 1) for x in loads}
    return sizes


class _Scales:
    """Estimates each value's size from the inside out, and sizes each scale when it is met."""

    def __init__(self, definition: Definition, corrections: Mapping[Tensor, int]) -> None:
        self.sizes: dict[Tensor, float] = {}
        self._corrections, self._operands = corrections, definition.operands
        self._of: dict[Expr, float] = {}
        nodes = walk(*definition.formulas)
        #: What some values should come to. Any other that has a scale should be near 1.
        self._wanted: dict[Expr, float] = {}
        for node in nodes:
            if isinstance(node, Apply) and is_quantizing(node):
                given = before_saturation(node)
                self._want(node.operands[0] if given is None else given, _STEPS)
            elif isinstance(node, Reduce) and node.op == "sum" and len(factors(node.body)) > 1:
                for part in map(without_float_casts, factors(node.body)):
                    if isinstance(part, Apply) and part.op == "dequantize":
                        self._wanted[part] = max(highest(node.extent), 1) ** -0.5
        for node in nodes:
            if isinstance(node, Expr):
                self._fit(node)
                self._of[node] = self._size(node)

    def _want(self, value: Expr, size: float, centre: float = 0.0) -> None:
        """Each term of a sum should have that size. A table of offsets moves it to its centre."""
        match value := without_float_casts(value):
            case Apply("add", (term, Const(number))):
                self._want(term, size, centre - number)
            case Apply("add", terms):
                for term in terms:
                    self._want(term, size, centre)
            case Apply("mul", (term, Const(factor))) if factor:
                self._want(term, size / abs(factor), centre / factor)
            case Load(tensor) if tensor.constant and tensor.dtype == "float32":
                self.sizes.setdefault(tensor, centre or size / 4)
            case _:
                self._wanted[value] = size

    def _fit(self, node: Expr) -> None:
        """Size the scale in a product or a quotient, if it has one that is still free."""
        if not isinstance(node, Apply) or node.op not in ("mul", "div", "dequantize"):
            return
        value, by = node.operands
        free = [x for x in factors(without_float_casts(by)) if self._is_free(x, value)]
        if free and (node in self._wanted or self._of[value] > 4) and (size := self._size(node)):
            ratio, scale = self._wanted.get(node, 1.0) / size, loads_in(free[-1])[-1]
            self.sizes[scale.tensor] = 1 / ratio if node.op == "div" else ratio
            self._of[by] *= self.sizes[scale.tensor]

    def _is_free(self, factor: Expr, value: Expr) -> bool:
        load = without_float_casts(factor)
        if (
            not isinstance(load, Load)
            or load.dtype not in dtypes.FLOATS
            or load.tensor in self.sizes
            or load.tensor in self._operands
        ):
            return False
        return load.dtype not in dtypes.FLOAT8 and (load.tensor.constant or load.free < value.free)

    def _size(self, node: Expr) -> float:
        if isinstance(node, Apply) and (field := as_field(node)):
            return float(1 << (field.bits - 1))
        if is_quantizing(node):
            return _STEPS
        match node:
            case Const(number):
                return abs(number) if math.isfinite(number) else 0.0
            case Load(tensor) if tensor.dtype in dtypes.FLOAT8:
                return _STEPS
            case Load(tensor) if tensor.dtype in dtypes.INTEGERS:
                return self._corrections.get(tensor, _BYTE if tensor.dtype in dtypes.BYTES else 1)
            case Load(tensor):
                return self.sizes.get(tensor, 1.0)
            case Reduce(op, _, body):
                is_narrow = is_integer_product(node) or node.dtype in dtypes.FLOAT8
                has_weights = any(x in self._wanted for x in walk(body))
                count = highest(node.extent) if op == "sum" else 1
                if isinstance(body, Apply) and body.op == "exp":  # A softmax's weights add up to 1.
                    return count
                if len(factors(body)) == 1:  # A zero point may give all terms one sign.
                    return self._of[body] * count
                return self._of[body] * (math.sqrt(count) if is_narrow or has_weights else 1.0)
            case Apply("mul" | "dequantize", (a, b)):
                return self._of[a] * self._of[b]
            case Apply("div", (a, b)):
                return self._of[a] / (self._of[b] or 1.0)
            case Apply("add" | "sub" | "max" | "min" | "where", (*_, a, b)):
                return max((self._of[x] for x in (a, b) if not isinstance(x, Const)), default=1.0)
            case Apply("cast" | "neg" | "abs", (a,)):
                return self._of[a]
        return 1.0
