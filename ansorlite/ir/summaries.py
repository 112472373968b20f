"""Definitions whose second output holds statistics of boxes of the first, a product's result."""

from __future__ import annotations

from typing import Any

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition, inliner
from ansorlite.ir.expr import TRUE, Load, Reduce, inside
from ansorlite.ir.index import Axis, highest, strides, symbols_in, terms
from ansorlite.ir.node import Visit, rewriter, substitute
from ansorlite.ir.structure import loads_in, operands, outermost_reductions, span, weights_of

#: The pixels in a box, which is one side of a tile.
BOXES = 128, 256
#: The lengths of the runs into which a row is cut for its moments, the longest first, and the
#: most runs in a row.
RUN_LENGTHS, MOST_RUNS = (128, 64, 32), 64
_MOST_PRODUCTS = 2


def summarised_load(definition: Definition) -> tuple[tuple[Axis, ...], Load] | None:
    """The axes of a box, and the element of the first output that the second reads along them.

    Each element lies in one box, each statistic is of one channel, and along the last dimension
    come the statistics of one box. A box and some channels are then a tile of each product.
    """
    if len(definition.outputs) != 2 or definition.apart or definition.scatters:
        return None
    y, statistics = definition.outputs
    totals = statistics.reductions
    if symbols_in(y.shape[1:]) or y.dtype not in dtypes.HALVES or statistics.sources != (y,):
        return None
    if not totals or span(box := totals[0].axes) not in BOXES or statistics.shape[-1] != 2:
        return None
    load = loads_in(totals[0])[0]
    shape = [axis.extent for axis in box]
    if any([axis.extent for axis in total.axes] != shape for total in totals):
        return None
    moved = (zip(box, (axis.index for axis in total.axes), strict=True) for total in totals)
    if set(loads_in(statistics.body)) != {substitute(load, dict(pairs)) for pairs in moved}:
        return None
    steps = terms(load.offset)
    axes = sorted(load.free, key=lambda axis: -steps.get(axis, 0))
    is_each_once = (
        steps == dict(zip(axes, strides([axis.extent for axis in axes]), strict=True))
        and inside(load.indices, y.shape) is TRUE
        and span(axes) == highest(y.size) == span(box) * span(statistics.axes[:-1])
        and statistics.axes[-1] not in axes
        and axes[-1] not in box
    )
    products = outermost_reductions(inliner(definition.stages)(load))
    are_tiles = 0 < len(products) <= _MOST_PRODUCTS and all(
        weights_of(total)
        and operands(total, box, axes[-1:])
        and definition.operand_type(total.dtype) in dtypes.HALVES
        and not outermost_reductions(total.body)
        for total in products
    )
    return (box, load) if is_each_once and are_tiles else None


def summarised_stores(definition: Definition) -> tuple[tuple[Axis, ...], list[Any]] | None:
    """For such a definition: the axes of one loop nest, and each store's place, value and mask.

    The statistics reduce over the very axes of the box, so they share the first output's value.
    """
    if (found := summarised_load(definition)) is None:
        return None
    (box, place), statistics = found, definition.outputs[1]

    def over_box(node: Any, visit: Visit) -> Any:
        if not isinstance(node, Reduce):
            return None
        same = {own: axis.index for own, axis in zip(node.axes, box, strict=True)}
        return Reduce(node.op, box, substitute(visit(node.body), same))

    inline, steps = inliner(definition.stages), terms(place.offset)
    parts = [place, inline(place), TRUE]
    for number in range(highest(statistics.shape[-1])):
        at = (*statistics.indices[:-1], number)
        parts += Load(statistics, at), inline(rewriter(over_box)(statistics.at(at))), TRUE
    return tuple(sorted(place.free, key=lambda axis: -steps[axis])), parts
