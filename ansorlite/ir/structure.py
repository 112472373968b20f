"""What fusion and the sketch rules both need to know about a formula. No operator is named."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from ansorlite.ir import dtypes, scalars
from ansorlite.ir.expr import Apply, Const, Expr, Load, Loaded, Reduce, const
from ansorlite.ir.index import Axis, Ix, flatten, highest, unflatten
from ansorlite.ir.node import Node, replace_nodes, rewriter, substitute, walk
from ansorlite.ir.quantization import as_saturated
from ansorlite.ir.tensor import Tensor

#: With fewer terms than this, no sum of products of two int8 overflows.
MOST_INTEGER_TERMS = 1 << 17


def span(axes: Iterable[Axis]) -> int:
    """How many combinations the axes have, with symbols at their highest."""
    return math.prod(highest(axis.extent) for axis in axes)


def outermost_reductions(*roots: Any) -> list[Reduce]:
    nodes = walk(*roots, stop=lambda node: isinstance(node, Reduce))
    return [node for node in nodes if isinstance(node, Reduce)]


def loads_in(*roots: Any) -> list[Load]:
    return [node for node in walk(*roots) if isinstance(node, Load)]


def loads_of(tensor: Tensor, *roots: Any) -> list[Load]:
    return [load for load in loads_in(*roots) if load.tensor is tensor]


def is_statistic(stage: Tensor) -> bool:
    """Whether it reduces whole rows of one tensor, reading no element twice."""
    if len(stage.reductions) != 1:
        return False
    (total,) = stage.reductions
    work = highest(stage.size) * highest(total.extent)
    return len(loads_in(total)) == 1 and highest(loads_in(total)[0].tensor.size) >= work


def stride(load: Load, axis: Axis) -> int:
    """How far the first step along an axis moves a load, in elements."""

    def offset(step: int) -> int:
        def rule(node: Any, _: Any) -> int | None:
            if isinstance(node, Axis | Loaded):
                return step if node is axis else 0
            return None

        return highest(rewriter(rule)(load.offset))

    return abs(offset(1) - offset(0)) if axis in load.free else 0


def is_mild(number: Const) -> bool:
    """Whether a 16-bit operand can do without this factor, and not leave its range."""
    return 1 / 32 <= abs(number.value) <= 32


def factors(value: Expr) -> list[Expr]:
    """The value as a product. Division by a number counts as a factor."""
    match value:
        case Apply("mul", (a, b)) if all(is_mild(x) for x in (a, b) if isinstance(x, Const)):
            return factors(a) + factors(b)
        case Apply("div", (a, Const() as divisor)) if is_mild(divisor):
            return [*factors(a), const(1 / divisor.value, value.dtype)]
    return [value]


def is_step(node: Node) -> bool:
    """Whether the node's value can jump when a float changes in its last bit."""
    if not isinstance(node, Apply) or node.operands[0].dtype not in dtypes.FLOATS:
        return False
    if node.op == "cast":
        is_whole = node.dtype not in dtypes.FLOATS
        return (is_whole and as_saturated(node) is None) or node.dtype in dtypes.FLOAT8
    return node.op in scalars.STEPS


def is_quantizing(node: Node) -> bool:
    """Whether it is the step that rounds a value to a quantized type."""
    if not isinstance(node, Apply) or not is_step(node):
        return False
    return node.op == "round_clip" or (node.op == "cast" and node.dtype in dtypes.FLOAT8)


def is_integer_product(total: Reduce) -> bool:
    """Whether it sums products of two int8 in int32, which tensor cores do exactly."""
    match total:
        case Reduce("sum", _, Apply("mul", (Apply("cast", (a,)), Apply("cast", (b,))), "int32")):
            return a.dtype == b.dtype == "int8" and highest(total.extent) < MOST_INTEGER_TERMS
    return False


def _can_contract(total: Reduce) -> bool:
    is_float = total.op == "sum" and dtypes.in_registers(total.dtype) == "float32"
    return is_float or is_integer_product(total)


def multiply(values: Sequence[Expr], dtype: str) -> Expr:
    return reduce(lambda a, b: a * b, values) if values else const(1, dtype)


@dataclass(frozen=True)
class Roles:
    """The axes that make a sum of products a matrix product: no factor reads both kinds."""

    rows: frozenset[Axis]
    columns: frozenset[Axis]

    def matches(self, other: Roles) -> bool:
        return {self.rows, self.columns} == {other.rows, other.columns}


def contraction(total: Reduce) -> Roles | None:
    """The largest matrix product in a reduction, if there is one. Other axes are its batch."""
    if not _can_contract(total):
        return None
    summed = [f for f in factors(total.body) if not f.free.isdisjoint(total.axes)]
    classes: dict[frozenset[Expr], set[Axis]] = {}
    for axis in sorted(total.free, key=str):
        if readers := frozenset(factor for factor in summed if axis in factor.free):
            classes.setdefault(readers, set()).add(axis)
    pairs = [
        Roles(frozenset(classes[a]), frozenset(classes[b]))
        for a, b in itertools.combinations(classes, 2)
        if a.isdisjoint(b)
    ]
    return max(pairs, key=lambda roles: span(roles.rows | roles.columns), default=None)


def operands(
    total: Reduce, rows: Collection[Axis], columns: Collection[Axis]
) -> tuple[Expr, Expr, Expr] | None:
    """`left, right, scale` such that the reduction is `scale * sum(left * right)`.

    Integer operands are given as the int8 that they are before they are widened.
    """
    if not _can_contract(total):
        return None
    left, right, scale = [], [], []
    for factor in factors(total.body):
        if factor.free.isdisjoint(total.axes):
            scale.append(factor)
        elif factor.free.isdisjoint(columns):
            left.append(factor)
        elif factor.free.isdisjoint(rows):
            right.append(factor)
        else:
            return None
    a, b, c = (multiply(group, total.dtype) for group in (left, right, scale))
    if a.free.isdisjoint(rows) or b.free.isdisjoint(columns):
        return None
    if total.dtype == "int32" and isinstance(a, Apply) and isinstance(b, Apply):
        return a.operands[0], b.operands[0], c
    return a, b, c


@lru_cache(maxsize=4096)
def is_narrow_weight(factor: Expr) -> bool:
    """Whether it is a weight that is widened or unpacked as it is read."""
    if not isinstance(factor, Apply) or factor.op not in ("cast", "dequantize"):
        return False
    read = [load.tensor for load in loads_in(factor)]
    is_narrow = any(dtypes.ITEMSIZE[x.dtype] == 1 or x.dtype == "int32" for x in read)
    return is_narrow and all(x.constant and x.dtype != "bool" for x in read)


def weights_of(total: Reduce) -> list[Expr]:
    """The factors of a sum that are matrices of weights."""
    return [
        part
        for part in (factors(total.body) if total.op == "sum" else ())
        if (part.tensor.constant if isinstance(part, Load) else is_narrow_weight(part))
        and part.free & total.free
        and not part.free.isdisjoint(total.axes)
    ]


class Pairing(NamedTuple):
    """An axis whose positions fall into pairs. `first` and `second` are a pair's, over `half`."""

    axis: Axis
    half: Axis
    first: Ix
    second: Ix


def pairing(value: Expr, axes: Sequence[Axis]) -> Pairing | None:
    """Pairs of elements that are made from the same two products, as in a rotary embedding."""
    products = [total for total in outermost_reductions(value) if weights_of(total)]
    weights = {loads_in(weights_of(total)[0])[0].tensor for total in products}
    if len(products) < 2 or len(weights) > 1:
        return None
    for axis in reversed(axes):
        if isinstance(axis.extent, int) and axis.extent % 2 == 0:
            half = Axis(f"{axis.name}h", count := axis.extent // 2)
            for pair in (half.index, half.index + count), (2 * half.index, 2 * half.index + 1):
                both = outermost_reductions(*(substitute(value, {axis: at}) for at in pair))
                if len(both) == 2:
                    return Pairing(axis, half, *pair)
    return None


@dataclass(frozen=True)
class SoftmaxAverage:
    """A reduction that is `sum(softmax(score) * value)`."""

    score: Expr
    value: Expr
    #: Which rows give zeros: "nan" for any whose weights are NaN, "empty" for those of -inf alone.
    guard: str | None
    #: If the weights are quantized before they are applied: how, in terms of `SOFTMAX`.
    weight: Expr | None = None


#: Stands for one of a softmax's weights.
SOFTMAX = Load(Tensor("softmax", (), "float32"), ())


def softmax_average(total: Reduce) -> SoftmaxAverage | None:
    if total.op != "sum":
        return None
    parts = factors(total.body)
    for number, part in enumerate(parts):
        weight, guard = _without_casts(part), None
        tested: Expr | None = None
        match weight:
            case Apply("where", (Apply("isnan", (tested,)), Const(0), kept)) if tested is kept:
                weight, guard = _without_casts(kept), "nan"
            case Apply("where", (Apply("eq", (tested, Const(low))), Const(0), kept)) if (
                low == -math.inf
            ):
                weight, guard = _without_casts(kept), "empty"
        if (found := _softmax(weight, total)) and (guard != "empty" or tested is found[1]):
            return SoftmaxAverage(found[0], _without_factor(parts, number, total), guard)
    return _quantized_average(parts, total)


def _without_factor(parts: Sequence[Expr], number: int, total: Reduce) -> Expr:
    return multiply([*parts[:number], *parts[number + 1 :]], total.dtype)


def _softmax(weight: Node, total: Reduce) -> tuple[Expr, Reduce] | None:
    """The score and its maximum, if the weight is their softmax along the sum's axes."""
    match weight:
        case Apply(
            "div",
            (
                Apply("exp", (Apply("sub", (score, Reduce("max") as peak)),)) as numerator,
                Reduce("sum") as denominator,
            ),
        ) if _runs_over(peak, score, total) and _runs_over(denominator, numerator, total):
            return score, peak
    return None


def _quantized_average(parts: Sequence[Expr], total: Reduce) -> SoftmaxAverage | None:
    for number, part in enumerate(parts):
        nodes = walk(part, stop=lambda node: not isinstance(node, Apply))
        for node in nodes if any(map(is_quantizing, nodes)) else ():
            if found := _softmax(node, total):
                weight = replace_nodes(part, {node: SOFTMAX})
                if not weight.free and not outermost_reductions(weight):
                    value = _without_factor(parts, number, total)
                    return SoftmaxAverage(found[0], value, None, weight)
    return None


def _without_casts(value: Expr) -> Expr:
    while isinstance(value, Apply) and value.op == "cast" and value.dtype in dtypes.FLOATS:
        if value.dtype in dtypes.FLOAT8:  # That quantizes it.
            break
        value = value.operands[0]
    return value


def _runs_over(inner: Reduce, body: Expr, outer: Reduce) -> bool:
    """Whether `inner` reduces the very values that `body` takes along the outer axes."""
    if inner.extent != outer.extent or not inner.free.isdisjoint(outer.axes):
        return False
    place = flatten([a.index for a in outer.axes], [a.extent for a in outer.axes])
    indices = unflatten(place, [axis.extent for axis in inner.axes])
    return substitute(inner.body, dict(zip(inner.axes, indices, strict=True))) is body
