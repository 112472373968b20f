"""The nest that rules start from: stages inlined, axes free of div and mod, sums factored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ansorlite.ir.definition import Definition, inliner
from ansorlite.ir.expr import TRUE, Apply, Expr, Load, Position, Reduce, less, reduction
from ansorlite.ir.index import Axis, Div, Ix, Mod, flatten, highest, unflatten
from ansorlite.ir.node import Visit, rewriter, substitute, walk
from ansorlite.ir.structure import (
    contraction,
    factors,
    multiply,
    outermost_reductions,
    pairing,
    softmax_average,
    span,
    weights_of,
)
from ansorlite.ir.summaries import summarised_stores
from ansorlite.ir.tensor import Tensor
from ansorlite.plan.target import Target
from ansorlite.sketches.nest import Nest, Store
from ansorlite.sketches.rounding import usual_rounding
from ansorlite.sketches.run_sums import run_store


def initial_nest(definition: Definition, target: Target, chained: bool) -> Nest:
    """Of outputs that are computed apart, the largest has the nest. The rest are its siblings."""
    numbers = range(len(definition.outputs))
    if not definition.apart:
        return _nest_of(definition, numbers, target, chained)
    nests = [_nest_of(definition, [number], target, chained) for number in numbers]
    work = [span(nest.axes) * max(len(nest.outermost), 1) for nest in nests]
    first = max(numbers, key=lambda n: (len(nests[n].outermost), work[n]))
    if not target.interpreted:  # Rules then fill only its share of the GPU.
        count = max(round(target.multiprocessors * work[first] / max(sum(work), 1)), 1)
        tflops = target.tensor_tflops * count / target.multiprocessors
        target = replace(target, multiprocessors=count, tensor_tflops=tflops)
    nests = [nest.but(target=target) for nest in nests]
    return nests.pop(first).but(siblings=tuple(nests))


def _nest_of(definition: Definition, numbers: Sequence[int], target: Target, chained: bool) -> Nest:
    outputs = [definition.outputs[number] for number in numbers]
    main = max(outputs, key=lambda output: highest(output.size))
    axes = main.axes
    if not all(_fits(output, main) for output in outputs):
        axes = (Axis("i", sum(output.size for output in outputs)),)
    axes, parts = summarised_stores(definition) or (
        axes,
        [part for number in numbers for part in _store_of(definition, number, axes)],
    )
    is_plain = not definition.earlier  # The axis of a recurrence's steps must stay whole.
    if is_plain and len(numbers) == 1 and (pair := pairing(parts[1], axes)):
        parts = [substitute(x, {pair.axis: at}) for at in (pair.first, pair.second) for x in parts]
        axes = _replace_axes(axes, pair.axis, (pair.half,))
    axes = tuple(axis for axis in axes if axis.extent != 1)
    while is_plain and (found := _divided_axis(parts)):
        axis, halves = found
        parts = list(map(_splitter(axis, halves), parts))
        axes = _replace_axes(axes, axis, halves)
    for rule in _factor_sums, _hoist_statistics:
        parts = list(map(rewriter(rule), parts))
    stores = tuple(Store(*parts[first : first + 3]) for first in range(0, len(parts), 3))
    nest = Nest(definition, target, chained, axes, stores)
    return nest.but(rounding=usual_rounding(definition)) if chained else nest


def _store_of(definition: Definition, number: int, axes: tuple[Axis, ...]) -> list[Any]:
    """The fields of an output's `Store`."""
    output, stored = definition.outputs[number], definition.stored[number]
    if found := run_store(definition, output, axes):
        return found
    inline = inliner(definition.stages)
    indices, when = _output_element(output, axes)
    place = list(indices)
    if definition.part is not None:
        place[definition.part.dim] += definition.part.start
    if scatter := definition.scatters.get(number):
        flat = inline(scatter.places.at(indices))
        place = [flat.index if isinstance(flat, Position) else int(flat.value)]
        when &= less(place[0], scatter.size)
    return [Load(stored, tuple(place)), inline(output.at(indices)), when]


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


def _hoist_statistics(node: Any, visit: Visit) -> Any:
    """Scale a product of one row after its sum, so that the sum need not wait for the norm's."""
    if not isinstance(node, Reduce) or not weights_of(node) or contraction(node):
        return None
    weights, inner, scales = weights_of(node), [], []
    waiting = [part for part in factors(node.body) if part not in weights]
    for part in waiting:
        match part:
            case Apply("div", (a, b)) if b.free.isdisjoint(node.axes) and a.free:
                waiting += [*factors(a), 1 / b]
            case _ if part.free.isdisjoint(node.axes) and outermost_reductions(part):
                scales.append(part)
            case _:
                inner.append(part)
    if not scales:
        return None
    total = reduction("sum", node.axes, multiply([*inner, *weights], node.dtype))
    return multiply([total, *scales], node.dtype)
