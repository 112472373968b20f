"""The pieces rules: Triton's blocks are powers of two, and two of them make any other tile.

So a head of 80 is 64 and 16, and a tile of 192 rows can fill a last wave that 128 would leave idle.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ansorlite.ir.expr import Expr, Reduce
from ansorlite.ir.structure import span
from ansorlite.sketches.blocks import dot
from ansorlite.sketches.choices import Choices, round_up
from ansorlite.sketches.lowering import Lowering, lane_of
from ansorlite.sketches.nest import Nest, Tile, reductions_in
from ansorlite.sketches.rules.contract import (
    SMALLEST,
    Contract,
    contract_all,
    on_tensor_cores,
    operand_bytes,
    operand_type,
    tile_product,
)

_LARGEST_AREA = 3 << 14  # 192 accumulators for each thread of eight warps.
_WGMMA_ROWS = 64


@dataclass(frozen=True)
class InPieces(Contract):
    """A product of one step, as a dot for each piece of its depth."""

    def lower(self, total: Reduce, lowering: Lowering) -> Expr:
        block: Expr | None = None
        for piece in self.tile.cuts:
            inside = lowering.enter(piece, 0)
            left, right = (inside.operand(self.operand(x, inside)) for x in (self.left, self.right))
            lanes = lane_of(self.rows), lane_of(piece), lane_of(self.columns)
            block = dot(left, right, block, lanes, operand_type(lowering.nest, total))
        assert block is not None
        return self.finish(block, lowering)


def pieces_of(nest: Nest, tile: Tile, least: int = SMALLEST) -> tuple[int, ...]:
    """Two blocks that hold a tile of one step more closely than its own block does, if any do."""
    if nest.target.interpreted or tile.steps > 1 or tile.parts > 1 or len(tile.axes) > 1:
        return ()
    first = tile.block // 2
    second = max(round_up(span(tile.axes) - first), least)
    return (first, second) if second < first < span(tile.axes) else ()


def cut_depths(nest: Nest, choose: Choices) -> Nest:
    """Cut the depth of a product inside another, where a loop of its own would stall that one's."""
    for total, sweep in list(nest.sweeps.items()):
        if type(sweep) is not Contract or total in nest.outermost or reductions_in((total.body,)):
            continue
        pieces = pieces_of(nest, sweep.tile, max(32 // operand_bytes(nest, total), SMALLEST))
        if pieces and choose.whether(f"cut_{sweep.tile.name}", default=True):
            tile = replace(sweep.tile, block=sum(pieces), pieces=pieces)
            nest = nest.sweeping(total, InPieces(**vars(replace(sweep, tile=tile))))
    return nest


def stretch(nest: Nest, choose: Choices) -> Nest:
    """Make the rows or the columns of the result's tile a quarter or a half longer."""
    if nest.target.interpreted or not all(on_tensor_cores(nest, x) for x in nest.outermost):
        return nest
    batch, *sides = nest.tiles
    area = math.prod(tile.block for tile in sides) * len(nest.outermost)
    options = {
        f"{tile.name}+{extra}": (tile, extra)
        for tile, other in (sides, sides[::-1])
        for extra in (tile.block // 4, tile.block // 2)
        if not tile.box
        and tile.steps > 1
        and extra >= (_WGMMA_ROWS if tile.rank < other.rank else 2 * SMALLEST)
        and (tile is sides[0] or extra >= nest.run)
        and area + area * extra // tile.block <= _LARGEST_AREA
        and min(tile.block, other.block) >= _WGMMA_ROWS
    }
    if (answer := choose.among("stretch", ["none", *options])) == "none":
        return nest
    tile, extra = options[answer]
    longer = replace(tile, block=tile.block + extra, pieces=(tile.block, extra))
    rows, columns = (longer if side is tile else side for side in sides)
    group = math.gcd(nest.group, rows.steps) if isinstance(rows.trips, int) else nest.group
    return nest.but(tiles=(batch, rows, columns), group=group)


def contract_stretched(nest: Nest, choose: Choices) -> Nest:
    nest = stretch(tile_product(nest, choose), choose)
    return contract_all(nest, choose, nest.values, *nest.tiles[1:])
