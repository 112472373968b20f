"""Weight streaming: a product of very few rows only has to read its weights, once and early.

Its sums, and those of a norm that is folded into it, run over the same lanes. So they share their
loads and their loop. If the steps are written out, the weights can be loaded before the PDL wait.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ansorlite.ir.expr import Reduce
from ansorlite.ir.node import walk
from ansorlite.ir.structure import span, weights_of
from ansorlite.sketches.choices import Choices, powers_of_two, round_up
from ansorlite.sketches.nest import Nest, Tile, memory_order
from ansorlite.sketches.rules.map import COLUMNS, block_limit, streamed_length
from ansorlite.sketches.rules.reduce import Accumulate

_MOST_STEPS = 16
_MOST_HELD = 1 << 15  # Weights in one program's registers.


@dataclass(frozen=True)
class StreamWeights(Accumulate):
    pass


def stream_weights(nest: Nest, choose: Choices) -> Nest:
    if not (length := streamed_length(nest.stores)) or any(tile.serial for tile in nest.tiles):
        return nest
    totals = [x for x in walk(*nest.values) if isinstance(x, Reduce) and span(x.axes) == length]
    results = math.prod(tile.block for tile in nest.tiles)
    room = max(block_limit(nest) // results, 1)
    options = powers_of_two(1, min(round_up(length), room))
    # The longest block that leaves few lanes idle.
    snug = [block for block in options if -(-length // block) * block <= 1.2 * length]
    wanted = options[-1] if nest.target.interpreted else min(snug[-1], 2048)
    block = choose.among("block_r", options, wanted)
    steps, products = -(-length // block), sum(bool(weights_of(total)) for total in totals)
    fits = 1 < steps <= _MOST_STEPS and results * block * steps * products <= _MOST_HELD
    unrolled = fits and choose.whether("unroll_r", default=block == wanted)
    for total in totals:
        tile = Tile("r", memory_order(total), block, COLUMNS + 1)
        nest = nest.sweeping(total, StreamWeights(tile, unrolled))
    return nest
