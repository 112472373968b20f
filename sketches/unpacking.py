"""Reading packed weights: each word, scale and zero point is loaded once for all that share it.

The formula of a packed weight loads a word for every element. Here the loads get shorter lanes of
their own, and the blocks grow to their full length in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ansorlite.ir.expr import Apply, Const, Expr, Load
from ansorlite.ir.index import Axis, highest
from ansorlite.ir.node import Visit, rewriter, substitute
from ansorlite.ir.quantization import as_field
from ansorlite.ir.structure import factors, is_narrow_weight
from ansorlite.sketches.blocks import Lane, Read, Repeated, Unpacked, lanes_of
from ansorlite.sketches.lowering import Lowering, lane_of
from ansorlite.sketches.nest import Tile


def run_length(value: Expr, axes: Sequence[Axis]) -> int:
    """How many neighbouring terms over these axes surely share a value: a power of two."""
    length = 1
    for axis in reversed(axes):
        if axis in value.free or not isinstance(axis.extent, int):
            break
        length *= highest(axis.extent)
    return length & -length


def shorter_lane(tile: Tile, run: int) -> Lane:
    """A lane with one position for each `run` of the tile's."""
    return Lane(f"{tile.name}_by{run}", tile.block // run, tile.rank)


def read_once_per_run(value: Expr, inside: Lowering, tile: Tile, run: int) -> Expr:
    """The lowered value at the first of each run of terms."""
    first = shorter_lane(tile, run).index * run

    def rule(node: Any, visit: Visit) -> Any:
        if isinstance(node, Read):
            offset, mask = (substitute(x, {lane_of(tile): first}) for x in (node.offset, node.mask))
            return Read(node.tensor, offset, mask, node.fill)
        return None

    result: Expr = rewriter(rule)(inside(value))
    return result


def lower_operand(value: Expr, inside: Lowering, tile: Tile) -> Expr:
    """Lower a product's operand inside its tile."""
    lane = lane_of(tile)

    def unpacked(steps: Expr, zero: float) -> Expr | None:
        field = as_field(steps)
        if field is None or tile.padded or field.number != tile.axes[-1].index:
            return None
        run = 32 // field.bits
        if tile.axes[-1].extent != run or min(run_length(field.word, tile.axes), tile.block) < run:
            return None
        words = read_once_per_run(field.word, inside, tile, run)
        return Unpacked(words, shorter_lane(tile, run), lane, zero)

    def rule(node: Any, _: Visit) -> Any:
        match node:
            case Apply("sub", (Apply("cast", (steps,), "float32"), Const(zero))):
                return unpacked(steps, zero) if zero == int(zero) else None
            case Apply("cast", (steps,), "float32"):
                return unpacked(steps, 0.0)
            case Load():
                run = 1 if tile.padded else min(run_length(node, tile.axes), tile.block)
                if run == 1 or lane not in lanes_of(inside(node)):
                    return node
                return Repeated(
                    read_once_per_run(node, inside, tile, run), shorter_lane(tile, run), lane
                )
        return None

    weights = {part: rewriter(rule)(part) for part in factors(value) if _is_dequantized(part)}
    return inside(rewriter(lambda node, _: weights.get(node))(value) if weights else value)


def _is_dequantized(factor: Expr) -> bool:
    return is_narrow_weight(factor) and factor.dtype != "int32"
