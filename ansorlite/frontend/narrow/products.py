"""Products of two quantized operands, as sums of the very bytes that are stored.

Scales move behind the sum. So do zero points, since

    sum((a - y) * (b - z)) = sum(a * b) - y * sum(b - z) - z * sum(a)

Both operands thus stay bare loads, which go from shared memory straight to the tensor cores. For a
weight `b`, `sum(b - z)` is a table. Padding reads as zero and not as the zero point, so next to a
border that sum leaves out some taps, and the table has a row for each kind of place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ansorlite.frontend.folding import is_known
from ansorlite.frontend.narrow.tables import Table, stage_over, table_over
from ansorlite.frontend.narrow.weights import NarrowWeights
from ansorlite.ir import dtypes
from ansorlite.ir.expr import (
    TRUE,
    Apply,
    Const,
    Expr,
    Load,
    Loaded,
    NotNegative,
    Reduce,
    all_of,
    apply,
    cast,
    conjuncts,
    const,
    less,
    reduction,
)
from ansorlite.ir.index import Axis, Ix, highest, symbols_in, terms
from ansorlite.ir.node import substitute
from ansorlite.ir.quantization import as_quantized, without_float_casts
from ansorlite.ir.structure import MOST_INTEGER_TERMS, loads_in, span
from ansorlite.ir.tensor import Tensor, elementwise

_MOST_KINDS_OF_PLACE = 1024
_MOST_TAPS = 64  # Along one dimension.


class _Operand(NamedTuple):
    """`where(inside, (steps - zero) * scale, 0)`. The zero point is an int32."""

    steps: Expr
    zero: Expr
    scale: Expr | None
    inside: Expr

    @property
    def padded(self) -> Expr:
        return apply("where", self.inside, self.steps, 0)

    @property
    def filled(self) -> Expr:
        """Its steps, padded with the zero point."""
        return apply("where", self.inside, self.steps, cast(self.zero, self.steps.dtype))

    @property
    def has_zero_point(self) -> bool:
        return not (isinstance(self.zero, Const) and self.zero.value == 0)

    @property
    def is_known(self) -> bool:
        return all(is_known(load.tensor) for load in loads_in(self.steps, self.zero))


def narrow_product(
    total: Reduce, stage: Tensor, weights: NarrowWeights, *, in_halves: bool = False
) -> Expr | None:
    """The same sum over 8-bit operands, if both of its factors are quantized alike.

    `in_halves` asks for their steps as fp16 instead, which attention takes.
    """
    match total:
        case Reduce("sum", _, Apply("mul", factors)):
            found = [_operand(factor, total, weights) for factor in factors]
        case _:
            return None
    if len(operands := [x for x in found if x is not None]) < 2:
        return None
    a, b = sorted(operands, key=lambda operand: operand.is_known)
    if a.steps.dtype != b.steps.dtype or (a.scale is None) != (b.scale is None):
        return None
    if in_halves and (halves := _sums_of_halves(a, b, total)) is not None:
        sums: Expr | None = halves
    elif a.steps.dtype == "int8":
        sums = _integer_sums(a, b, total, stage)
    elif a.steps.dtype in dtypes.FLOAT8 and not (a.has_zero_point or b.has_zero_point):
        sums = reduction("sum", total.axes, a.padded * b.padded)
    else:
        return None
    if sums is None or a.scale is None or b.scale is None:
        return sums
    scale = cast(a.scale, "float32") * b.scale
    if all(is_known(load.tensor) for load in loads_in(scale)) and not symbols_in(scale):
        scale = Table.of(scale).load()
    return (sums if sums.dtype == "float16" else cast(sums, "float32")) * scale


def _sums_of_halves(a: _Operand, b: _Operand, total: Reduce) -> Expr | None:
    def centred(x: _Operand) -> Expr | None:
        if x.scale is None or x.inside is not TRUE or x.zero.free or x.is_known:
            return None
        if not isinstance(x.steps, Load) or dtypes.ITEMSIZE[x.steps.dtype] > 1:
            return None
        origin = cast(x.zero, "float32")
        halves = elementwise(lambda v: cast(cast(v, "float32") - origin, "float16"), x.steps.tensor)
        return Load(halves, x.steps.indices)

    left, right = centred(a), centred(b)
    return None if left is None or right is None else reduction("sum", total.axes, left * right)


def without_padding(value: Expr, fill: float) -> tuple[Expr, Expr]:
    """The formula of an element that is padded with `fill`, and the condition that it is inside."""
    conditions = []
    while True:
        match without_float_casts(value):
            case Apply("where", (condition, inner, Const(number))) if number == fill and all(
                isinstance(part, NotNegative) for part in conjuncts(condition)
            ):
                value = inner
                conditions.append(condition)
            case Load(tensor, indices) if _may_dequantize(tensor):
                value = tensor.at(indices)
            case _:
                return value, all_of(conditions)


def _may_dequantize(stage: Tensor) -> bool:
    if stage.body is None or stage.kept:
        return False
    inner = without_float_casts(stage.body)
    return isinstance(inner, Load) or as_quantized(inner) is not None


def _operand(factor: Expr, total: Reduce, weights: NarrowWeights) -> _Operand | None:
    if isinstance(factor, Load) and factor.tensor.is_view and not is_known(factor.tensor):
        return _operand_of_copy(factor, total, weights)
    value, inside = without_padding(factor, 0)
    if (parts := as_quantized(value)) is None:
        return None
    if any(x is not None and not x.free.isdisjoint(total.axes) for x in (parts.zero, parts.scale)):
        return None
    match parts.zero:
        case Const(number) if number == int(number):
            zero: Expr = const(number, "int32")
        case Apply("cast", (given,)) if given.dtype in dtypes.BYTES:
            zero = cast(given, "int32")
        case _:
            return None
    if weights.bits_of(parts.steps) < 8:  # It stays packed.
        return None
    found = _Operand(weights.as_stored(parts.steps), zero, parts.scale, inside)
    if inside is TRUE or not found.is_known or symbols_in(found.padded):
        return found
    # A padded weight is stored padded, unless that would repeat it for each place of the result.
    axes = [*sorted(found.padded.free - set(total.axes), key=str), *total.axes]
    if span(axes) > 2 * max(highest(load.tensor.size) for load in loads_in(found.steps)):
        return found
    return found._replace(steps=table_over(found.filled, axes), inside=TRUE)


def _operand_of_copy(load: Load, total: Reduce, weights: NarrowWeights) -> _Operand | None:
    """A view that is loaded is a copy which the product wants stored. It becomes one of bytes."""
    copy = load.tensor
    assert copy.body is not None
    found = _operand(copy.body, total, weights)
    if found is None or found.zero.free or (found.scale is not None and found.scale.free):
        return None
    stored = Tensor("t", copy.shape, found.steps.dtype, copy.axes, found.filled)
    return found._replace(steps=Load(stored, load.indices), inside=TRUE)


def _integer_sums(a: _Operand, b: _Operand, total: Reduce, stage: Tensor) -> Expr | None:
    widest = math.prod(255 if x.has_zero_point else 128 for x in (a, b))
    length = highest(total.extent)
    if length >= MOST_INTEGER_TERMS or (a.scale is not None and length * widest >= 2**31):
        return None
    left, right = (cast(x.padded, "int32") for x in (a, b))
    sums = reduction("sum", total.axes, left * right)
    if a.has_zero_point:
        if (correction := _weight_correction(a, b, total, stage)) is None:
            if a.inside is not TRUE and b.is_known:  # It would be a convolution of its own.
                return None
            centred = apply("where", a.inside & b.inside, cast(b.steps, "int32") - b.zero, 0)
            correction = a.zero * _stage_of(reduction("sum", total.axes, centred), stage)
        sums -= correction
    if b.has_zero_point:
        own = reduction("sum", total.axes, apply("where", b.inside, left, 0))
        sums -= b.zero * _stage_of(own, stage)
    return sums


def _in_order(value: Expr, stage: Tensor) -> list[Axis]:
    return sorted(value.free, key=lambda a: stage.axes.index(a) if a in stage.axes else -1)


def _stage_of(value: Expr, stage: Tensor) -> Expr:
    """The value, read from a stage of its own that has only the axes which it depends on."""
    axes = _in_order(value, stage)
    return stage_over(value, axes)[[axis.index for axis in axes]]


class _Border(NamedTuple):
    """One edge of a window's image. Places are of one `kind` if as many taps are inside it."""

    kind: Axis
    #: Whether a tap is inside, in terms of `kind`.
    holds: Expr
    #: The kind of the result's place.
    number: Ix


def _border(condition: Expr, summed: Sequence[Axis], name: str) -> _Border | None:
    assert isinstance(condition, NotNegative)
    taps = condition.free.intersection(summed)
    steps = {atom: c for atom, c in terms(condition.index).items() if atom.free & taps}
    if len(taps) > 1 or steps.keys() != taps:
        return None
    tap = next(iter(taps), Axis("tap", 1))
    if not isinstance(tap.extent, int) or tap.extent > _MOST_TAPS:
        return None
    each = [substitute(condition, {tap: at}) for at in range(tap.extent)]
    varying = [cast(x, "int32") for x in each if not isinstance(x, Const)]
    kind = Axis(name, len(varying) + 1)
    count = kind.index + sum(x is TRUE for x in each)
    from_inside = tap.index if steps.get(tap, 0) < 0 else tap.extent - 1 - tap.index
    number = Loaded(sum(varying[1:], varying[0]), kind.extent).index if varying else 0
    return _Border(kind, less(from_inside, count), number)


def _weight_correction(a: _Operand, b: _Operand, total: Reduce, stage: Tensor) -> Expr | None:
    """`a.zero * sum(b - b.zero)` over the terms that are inside `a`, if a table can hold that."""
    if not b.is_known or b.inside is not TRUE or symbols_in(b.steps, total.extent):
        return None
    found = [_border(x, total.axes, f"kind{n}") for n, x in enumerate(conjuncts(a.inside))]
    borders = [border for border in found if border is not None]
    kinds = [border.kind for border in borders]
    if len(borders) < len(found) or math.prod(x.extent for x in kinds) > _MOST_KINDS_OF_PLACE:
        return None
    taps = [axis for axis in total.axes if axis in a.inside.free]
    channels = [axis for axis in total.axes if axis not in taps]
    by_tap = reduction("sum", channels, cast(b.steps, "int32") - b.zero)
    by_tap = Table.of(by_tap).load()
    inside = all_of([border.holds for border in borders])
    sums, factor = reduction("sum", taps, apply("where", inside, by_tap, 0)), a.zero
    if not factor.free and all(is_known(load.tensor) for load in loads_in(factor)):
        sums, factor = sums * factor, const(1, "int32")
    table = Table.of(sums).load()
    entry: Expr = substitute(table, {border.kind: border.number for border in borders})
    return factor * entry
