"""Weight streaming: a product of very few rows only has to read its weights, once and early.

Its sums, and those of a norm that is folded into it, run over the same lanes. So they share their
loads and their loop. If the steps are written out, the weights can be loaded before the PDL wait.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ansorlite.ir.expr import Apply, Expr, Reduce, const
from ansorlite.ir.node import walk
from ansorlite.ir.quantization import dequantize, fields_in, without_float_casts
from ansorlite.ir.structure import factors, multiply, span, weights_of
from ansorlite.sketches.blocks import RunSums, masked
from ansorlite.sketches.choices import Choices, powers_of_two, round_up
from ansorlite.sketches.lowering import Lowering, lane_of
from ansorlite.sketches.nest import Nest, Tile, memory_order
from ansorlite.sketches.rules.contract import ZERO
from ansorlite.sketches.rules.map import COLUMNS, block_limit, streamed_length
from ansorlite.sketches.rules.reduce import Accumulate
from ansorlite.sketches.unpacking import lower_operand, read_once_per_run, run_length, shorter_lane

_MOST_STEPS = 16
_MOST_HELD = 1 << 15  # Weights in one program's registers.
_PACKED_IN_A_PROGRAM = 1 << 15
_MOST_IN_A_THREAD = 32  # The 4-bit weights that one load of 16 bytes brings.
_WIDEST = 64


@dataclass(frozen=True)
class StreamWeights(Accumulate):
    #: Up to this many packed weights are held in the registers that one of 16 bits would take.
    density: int = 1

    def lower(self, total: Reduce, lowering: Lowering) -> Expr:
        """A block's scale multiplies the sum of its terms, and not each of them."""
        if (found := _dequantized_weight(total)) is None:
            return super().lower(total, lowering)
        (others, weight, scale), tile = found, self.tile
        run = min(run_length(scale, tile.axes), tile.block, _MOST_IN_A_THREAD)
        lane = shorter_lane(tile, run) if run > 1 else lane_of(tile)

        def term(step: int | None) -> Expr:
            inside = lowering.enter(tile, step)
            terms = masked(inside.guard, lower_operand(others * weight, inside, tile), ZERO)
            if run == 1:
                return terms * inside(scale)
            return RunSums(terms, lane_of(tile), lane) * read_once_per_run(scale, inside, tile, run)

        return self.accumulate(total, lowering, term, lane)


def _dequantized_weight(total: Reduce) -> tuple[Expr, Expr, Expr] | None:
    """A sum's other factors, its quantized weight without the scale, and that scale."""
    for weight in weights_of(total):
        match without_float_casts(weight):
            case Apply("dequantize", (centred, scale)):
                others = [part for part in factors(total.body) if part is not weight]
                unscaled = dequantize(centred, ZERO, const(1, "float32"))
                return multiply(others, total.dtype), unscaled, scale
    return None


def _widen_tiles(nest: Nest, choose: Choices, weights: int) -> Nest:
    """Give a program more columns, which have that many packed `weights` each."""
    rows, columns = nest.tiles
    filling = round_up(span(nest.axes) // (2 * nest.target.multiprocessors) + 1)
    wanted = max(min(_PACKED_IN_A_PROGRAM // weights, filling), 1)
    widths = powers_of_two(1, min(round_up(span(columns.axes)), _WIDEST))
    width = choose.among("block_n", widths, wanted)
    heights = powers_of_two(1, min(round_up(span(rows.axes)), _WIDEST // width))
    height = choose.among("block_m", heights, 1)
    return nest.but(tiles=(replace(rows, block=height), replace(columns, block=width)))


def stream_weights(nest: Nest, choose: Choices) -> Nest:
    if not (length := streamed_length(nest.stores)) or any(tile.serial for tile in nest.tiles):
        return nest
    totals = [x for x in walk(*nest.values) if isinstance(x, Reduce) and span(x.axes) == length]
    products = sum(bool(weights_of(total)) for total in totals)
    density = max((16 // field.bits for field in fields_in(*totals)), default=1)
    if density > 1 and not nest.target.interpreted:
        nest = _widen_tiles(nest, choose, products * min(round_up(length), 8192))
    results = math.prod(tile.block for tile in nest.tiles)
    room = max(block_limit(nest) * (1 if nest.target.interpreted else density) // results, 1)
    options = powers_of_two(1, min(round_up(length), room))
    if density > 1:  # A shorter block leaves threads without a word of their own.
        options = [block for block in options if block >= min(options[-1], 256)]
    # The longest block that leaves few lanes idle.
    snug = [block for block in options if -(-length // block) * block <= 1.2 * length] or options[
        :1
    ]
    wanted = options[-1] if nest.target.interpreted else min(snug[-1], 2048 * density)
    block = choose.among("block_r", options, wanted)
    steps = -(-length // block)
    fits = 1 < steps <= _MOST_STEPS and results * block * steps * products <= _MOST_HELD * density
    unrolled = fits and choose.whether("unroll_r", default=block == wanted)
    for total in totals:
        tile = Tile("r", memory_order(total), block, COLUMNS + 1)
        nest = nest.sweeping(total, StreamWeights(tile, unrolled, density))
    return nest
