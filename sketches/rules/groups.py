"""The groups rule: narrow groups of a convolution share a tile, as a block-diagonal product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ansorlite.ir import dtypes
from ansorlite.ir.define import where
from ansorlite.ir.expr import Expr, Reduce, apply, as_index, cast, const, not_negative, reduction
from ansorlite.ir.index import Axis
from ansorlite.ir.node import Visit, rewriter, substituter
from ansorlite.ir.structure import loads_in, operands, span, stride
from ansorlite.sketches.blocks import Carried, across, lanes_of, looped
from ansorlite.sketches.choices import Choices, round_up
from ansorlite.sketches.lowering import Lowering, step_of
from ansorlite.sketches.nest import Nest, Store, Tile, memory_order, reductions_in
from ansorlite.sketches.rules.contract import (
    SMALLEST,
    Axes,
    Contract,
    main_product,
    on_tensor_cores,
    operand_bytes,
    tile_product,
)
from ansorlite.sketches.rules.map import COLUMNS, ROWS
from ansorlite.sketches.rules.patch import has_patches, tile_patches

_WIDTHS = 16, 32, 64


@dataclass(frozen=True, kw_only=True)
class BlockDiagonal(Contract):
    """A product whose weights are zero between one group's channels and another's filters.

    Zero times an infinity is NaN, which would spread to the other groups. So a tile that has a NaN
    is summed again, term by term.
    """

    #: The sum over each group's own channels.
    exact: Reduce

    def lower(self, total: Reduce, lowering: Lowering) -> Expr:
        quick = whole = super().lower(total, lowering)
        if quick.dtype not in dtypes.FLOATS:
            return quick
        for lane in reversed(lanes_of(quick)):
            whole = across("sum", lane, whole)
        is_spoiled, terms = apply("isnan", whole), Tile("term", memory_order(self.exact))
        term = lowering.enter(terms)(self.exact.body)
        running = Carried("exact", step_of(terms), lanes_of(quick), where(is_spoiled, 0.0, quick))
        stop = as_index(cast(is_spoiled, "int32"), 2) * terms.trips
        return looped([running], lambda acc: [acc + term], stop)[0]


class _Groups(NamedTuple):
    total: Reduce
    pixels: Axes
    #: How many may share a tile.
    counts: list[int]


def narrow_groups(nest: Nest) -> _Groups | None:
    """The one product, if its groups lie side by side in the input and in the result."""
    found = main_product(nest.outermost, nest.axes)
    if nest.target.interpreted or found is None or len(nest.outermost) > 1 or len(nest.axes) < 3:
        return None
    (total, pixels, filters), group = found, nest.axes[-2]
    channels, sides = memory_order(total)[-1].extent, operands(total, pixels, filters)
    if (
        filters != nest.axes[-1:]
        or group in pixels
        or sides is None
        or not isinstance(channels, int)
        or channels != round_up(channels)
        or not on_tensor_cores(nest, total)
        or reductions_in((total.body,))
        or any(stride(x, group) != channels for x in loads_in(sides[0]))
    ):
        return None
    least = max(32 // operand_bytes(nest, total), SMALLEST)
    counts = [width // max(round_up(span(filters)), channels) for width in _WIDTHS]
    counts = [n for n in counts if n > 1 and group.extent % n == 0 and n * channels >= least]
    return _Groups(total, pixels, counts) if counts else None


def share_groups(nest: Nest, choose: Choices) -> Nest:
    found = narrow_groups(nest)
    assert found is not None
    (total, pixels, counts), (*others, group, filters) = found, nest.axes
    sides = operands(total, pixels, [filters])
    assert sides is not None
    count = choose.among("groups", counts, counts[-1])
    outer, own, other = Axis("tile", group.extent // count), Axis("own", count), Axis("any", count)
    of_own, of_other = (substituter({group: outer.index * count + x.index}) for x in (own, other))
    is_own = not_negative(own.index - other.index) & not_negative(other.index - own.index)
    image, weight, scale = of_other(sides[0]), of_own(sides[1]), of_own(sides[2])
    diagonal = apply("where", is_own, weight, const(0, weight.dtype))
    shared = reduction(
        "sum", (*total.axes, other), cast(image, total.dtype) * cast(diagonal, total.dtype)
    )
    exact = reduction(
        "sum", total.axes, cast(of_own(sides[0]), total.dtype) * cast(weight, total.dtype)
    )
    assert isinstance(shared, Reduce) and isinstance(exact, Reduce)

    def rule(node: Any, _: Visit) -> Any:
        return shared * scale if node is total else of_own(node) if node is group else None

    rewrite = rewriter(rule)
    stores = tuple(Store(*map(rewrite, (x.place, x.value, x.when))) for x in nest.stores)
    nest = nest.but(axes=(*others, outer, own, filters), stores=stores)
    by_patches = has_patches(nest) and choose.whether("patches", default=True)
    nest = (tile_patches if by_patches else tile_product)(nest, choose, (128, 64))
    axes, one = memory_order(shared), const(1, total.dtype)
    depth = Tile("k", axes, span(axes[-2:]), (ROWS + COLUMNS) / 2)
    sweep = BlockDiagonal(depth, nest.tiles[1], nest.tiles[2], image, diagonal, one, exact=exact)
    return nest.sweeping(shared, sweep)
