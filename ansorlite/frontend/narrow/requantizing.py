"""What lies between one rounding and the next is mostly linear, and its numbers are known.

So a product's scales, zero points and bias, a residual's scale and the next scale are multiplied
out now. A kernel is left with one multiply-add for each term, by tables that it loads.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ansorlite.frontend.folding import is_known, value_of
from ansorlite.frontend.narrow.tables import Table, stage_over
from ansorlite.ir import dtypes
from ansorlite.ir.expr import Apply, Const, Expr, Load, Reduce, cast, const
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import highest, symbols_in
from ansorlite.ir.node import Node, replace_nodes, substitute, walk
from ansorlite.ir.quantization import as_quantized, as_saturated, saturate, without_float_casts
from ansorlite.ir.structure import is_integer_product, loads_in, span
from ansorlite.ir.tensor import Tensor

_LOW, _HIGH = dtypes.limits("int8")
_ZERO, _ONE = const(0, "float64"), const(1, "float64")
#: In steps. A term cancels the offset, whose last bit must therefore be far below a step.
_MOST_OFFSET = 1 << 11
_FEW_BITS = 8


def unchanged_steps(stage: Tensor) -> Expr | None:
    """The steps that the stage quantizes again, if it does so by their own scale and zero point."""
    if stage.body is None or stage.kept or (found := as_saturated(stage.body)) is None:
        return None
    match without_float_casts(found[0].operands[0]):
        case Apply("mul" | "div" as op, (value, by)):
            value = without_float_casts(value)
        case _:
            return None
    if isinstance(value, Load) and value.tensor.body is not None and not value.tensor.kept:
        value = value.tensor.at(value.indices)
    parts = as_quantized(value)
    if parts is None or parts.scale is None or not isinstance(parts.steps, Load):
        return None
    ends = [end + found[1] for end in found[0].operands[1:]]
    numbers = parts.scale * by if op == "mul" else parts.scale / by, parts.zero - found[1], *ends
    if parts.steps.dtype != stage.dtype or not all(_is_known(x) and not x.free for x in numbers):
        return None
    ratio, *others = (float(value_of(stage_over(x, []))) for x in numbers)
    is_same = abs(ratio - 1) < 2e-7 and others == [0, *dtypes.limits(stage.dtype)]
    return parts.steps if is_same else None


class _Linear(NamedTuple):
    """`sum(term * factor) + offset`. Factors and offset are known, and in double precision."""

    factors: dict[Expr, Expr]
    offset: Expr = _ZERO

    def times(self, by: Expr) -> _Linear:
        by = cast(by, "float64")
        offset = self.offset if self.offset is _ZERO else self.offset * by
        return _Linear({term: x * by for term, x in self.factors.items()}, offset)

    def plus(self, other: _Linear) -> _Linear:
        sums = {term: self.factors.get(term, _ZERO) + x for term, x in other.factors.items()}
        return _Linear(self.factors | sums, self.offset + other.offset)


class Requantizer:
    """A rewrite of stages. `origins` has the nodes of the integer sums that it sets apart."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._outputs = graph, set(graph.outputs.values())
        self._originals: dict[Tensor, Tensor] = {}
        self.origins: dict[Tensor, tuple[str, str]] = {}

    def __call__(self, tensor: Tensor, stage: Tensor) -> Tensor:
        found = None if stage.body is None or stage.dtype != "int8" else as_saturated(stage.body)
        if found is not None and (steps := self._fold(tensor, *found)) is not None:
            stage = replace(stage, body=cast(steps, "int8"))
        self._originals[stage] = tensor
        return stage

    def _fold(self, tensor: Tensor, rounding: Apply, zero: Expr) -> Expr | None:
        value = rounding.operands[0]
        is_whole_byte = as_saturated(cast(saturate(value, zero, _LOW, _HIGH), "int8"))
        if is_whole_byte != (rounding, zero) or not _is_known(zero):
            return None
        if (linear := self._linear(value)) is None:
            return None
        if not all(map(_fits_table, (*linear.factors.values(), linear.offset + zero))):
            return None
        numbers = [Table.of(x).values for x in linear.factors.values()]
        offsets = Table.of(linear.offset).values
        if not (all(np.isfinite(x).all() for x in numbers) and (abs(offsets) < _MOST_OFFSET).all()):
            return None
        # Scales that are powers of two leave many exact ties, which must go to even.
        if all((np.frexp(x)[0] * 2**_FEW_BITS % 1 == 0).all() for x in numbers):
            return saturate(_sum_of(linear), zero, _LOW, _HIGH)
        linear = linear.plus(_Linear({}, cast(zero, "float64")))
        if self._is_stored(tensor):
            return saturate(_sum_of(linear), _ZERO, _LOW, _HIGH)
        # As a share of the range it is clipped for free, by the instruction that computes it.
        share = _sum_of(linear.plus(_Linear({}, _ZERO - _LOW)).times(_ONE / (_HIGH - _LOW)))
        return saturate(share * (_HIGH - _LOW) + _LOW, _ZERO, _LOW, _HIGH)

    def _is_stored(self, steps: Tensor) -> bool:
        """A guess, on which only speed depends."""
        readers = self._graph.readers[steps]
        others = (x.reductions or x.size != steps.size or x.body is None for x in readers)
        return steps.kept or not readers or any(others)

    def _linear(self, value: Expr) -> _Linear | None:
        """None unless each term is a load. Integers that cancel are not taken apart."""
        if _is_known(value):
            return _Linear({}, cast(value, "float64"))
        match value:
            case Apply("add" | "sub" as op, operands):
                a, b = map(self._linear, operands)
                return a and b and a.plus(b if op == "add" else b.times(-_ONE))
            case Apply("mul" | "dequantize", (a, b)) if value.dtype in dtypes.FLOATS:
                known, other = (a, b) if _is_known(a) else (b, a)
                rest = self._linear(other) if _is_known(known) else None
                return rest and rest.times(known)
            case Apply("cast", (inner,), "float32"):
                return self._linear(inner)
            case Load():
                return self._open(value) or _Linear({value: _ONE})
        return None

    def _open(self, load: Load) -> _Linear | None:
        """The formula of a linear stage that nothing else reads."""
        stage, original = load.tensor, self._originals.get(load.tensor)
        if stage.body is None or stage.kept or original is None or original in self._outputs:
            return None
        if len(self._graph.readers[original]) > 1 or len(stage.reductions) > 1:
            return None
        body = without_float_casts(stage.body)
        if isinstance(body, Reduce) or dtypes.ITEMSIZE[stage.dtype] == 1:
            return None
        for total in filter(is_integer_product, stage.reductions):
            sums = replace(stage, dtype="int32", body=total)
            body = replace_nodes(body, {total: Load(sums, stage.indices)})
            if original in self._graph.origins:
                self.origins[sums] = self._graph.origins[original]
        return self._linear(substitute(body, dict(zip(stage.axes, load.indices, strict=True))))


def _is_known(value: Expr) -> bool:
    """Whether it is made of the file's own numbers, less its narrow weights and its lookups."""

    def is_number(node: Node) -> bool:
        if not isinstance(node, Load):
            return isinstance(node, Apply | Const)
        is_narrow = dtypes.ITEMSIZE[node.dtype] == 1 and node.tensor.size != 1
        return is_known(node.tensor) and not is_narrow and not loads_in(node.indices)

    return all(map(is_number, walk(value, stop=lambda node: isinstance(node, Load))))


def _fits_table(value: Expr) -> bool:
    entry, axes, _ = Table.of(value)
    largest = max((highest(load.tensor.size) for load in loads_in(entry)), default=1)
    return not symbols_in(entry, axes) and span(axes) <= largest


def _sum_of(linear: _Linear) -> Expr:
    """The offset comes second. Its block is then used up as it arrives, which saves registers."""
    terms = [cast(term, "float32") * Table.of(x).load() for term, x in linear.factors.items()]
    if linear.offset is not _ZERO:
        terms.insert(1, Table.of(linear.offset).load())
    return sum(terms, const(0, "float32"))
