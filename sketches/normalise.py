"""The nest that rules start from: stages inlined, axes free of div and mod, sums factored."""

from __future__ import annotations

from typing import Any

from ansorlite.ir.definition import Definition, inliner
from ansorlite.ir.expr import TRUE, Expr, Load, Reduce, less, reduction
from ansorlite.ir.index import Axis, Div, Ix, Mod, flatten, highest, unflatten
from ansorlite.ir.node import Visit, rewriter, walk
from ansorlite.ir.structure import factors, multiply, softmax_average
from ansorlite.ir.tensor import Tensor
from ansorlite.plan.target import Target
from ansorlite.sketches.nest import Nest, Store
from ansorlite.sketches.rounding import usual_rounding


def initial_nest(definition: Definition, target: Target, chained: bool) -> Nest:
    main = max(definition.outputs, key=lambda output: highest(output.size))
    axes = main.axes
    if not all(_fits(output, main) for output in definition.outputs):
        axes = (Axis("i", sum(output.size for output in definition.outputs)),)
    inline = inliner(definition.stages)
    parts: list[Any] = []
    for output, stored in zip(definition.outputs, definition.stored, strict=True):
        indices, when = _output_element(output, axes)
        place = list(indices)
        if definition.part is not None:
            place[definition.part.dim] += definition.part.start
        parts += [Load(stored, tuple(place)), inline(output.at(indices)), when]
    axes = tuple(axis for axis in axes if axis.extent != 1)
    while found := _divided_axis(parts):
        axis, halves = found
        parts = list(map(_splitter(axis, halves), parts))
        axes = _replace_axes(axes, axis, halves)
    parts = list(map(rewriter(_factor_sums), parts))
    stores = tuple(Store(*parts[first : first + 3]) for first in range(0, len(parts), 3))
    nest = Nest(definition, target, chained, axes, stores)
    return nest.but(rounding=usual_rounding(definition)) if chained else nest


def _fits(output: Tensor, main: Tensor) -> bool:
    """Whether the output is no larger than the main one, whatever the symbols are."""
    return less(main.size, output.size) is ~TRUE or _row_length(output, main.axes) is not None


def _row_length(output: Tensor, axes: tuple[Axis, ...]) -> int | None:
    """How many positions of the axes there are to each element of the output, if that is fixed."""
    whole = flatten([axis.extent - 1 for axis in axes], [axis.extent for axis in axes]) + 1
    ratio = highest(whole) // max(highest(output.size), 1)
    return ratio if ratio and output.size * ratio == whole else None


def _output_element(output: Tensor, axes: tuple[Axis, ...]) -> tuple[tuple[Ix, ...], Expr]:
    """The element of an output that each position computes, and whether it has one."""
    indices, shape = tuple(axis.index for axis in axes), tuple(axis.extent for axis in axes)
    if output.shape == shape:
        return indices, TRUE
    place = flatten(indices, shape)
    if ratio := _row_length(output, axes):
        return unflatten(place // ratio, output.shape), less(place % ratio, 1)
    return unflatten(place, output.shape), less(place, output.size)


def _divided_axis(roots: list[Any]) -> tuple[Axis, tuple[Axis, Axis]] | None:
    """An axis that is really two, as a grouped convolution's filters or merged heads are."""
    for node in walk(*roots):
        if isinstance(node, Div | Mod) and isinstance(node.divisor, int):
            for axis, coefficient in node.operand.terms:
                if not isinstance(axis, Axis) or coefficient <= 0 or node.divisor % coefficient:
                    continue
                inner = node.divisor // coefficient
                if inner > 1 and axis.extent % inner == 0 and highest(axis.extent) > inner:
                    outer = Axis(f"{axis.name}a", axis.extent // inner)
                    return axis, (outer, Axis(f"{axis.name}b", inner))
    return None


def _replace_axes(axes: tuple[Axis, ...], old: Axis, new: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple(each for axis in axes for each in (new if axis is old else (axis,)))


def _splitter(axis: Axis, halves: tuple[Axis, Axis]) -> Visit:
    outer, inner = halves

    def rule(node: Any, visit: Visit) -> Any:
        if isinstance(node, Reduce):
            return reduction(node.op, _replace_axes(node.axes, axis, halves), visit(node.body))
        return outer.index * inner.extent + inner.index if node is axis else None

    return rewriter(rule)


def _factor_sums(node: Any, visit: Visit) -> Any:
    """Sum first over axes that only some factors read: `sum_kl A B C = sum_l (sum_k A B) C`."""
    if not isinstance(node, Reduce) or node.op != "sum" or softmax_average(node):
        return None
    parts = factors(node.body)
    summed = [part for part in parts if not part.free.isdisjoint(node.axes)]
    for axis in node.axes:
        readers = [part for part in summed if axis in part.free]
        others = [part for part in summed if axis not in part.free]
        if len(readers) > 1 and others:
            own = [a for a in node.axes if all(a not in part.free for part in others)]
            if len(own) < len(node.axes):
                inner = reduction("sum", own, multiply(readers, node.dtype))
                body = multiply([inner, *(p for p in parts if p not in readers)], node.dtype)
                return visit(reduction("sum", [a for a in node.axes if a not in own], body))
    return None
