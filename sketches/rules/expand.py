"""The expand rule: a window over a narrow matrix product, which each tap computes for itself.

That is the start of an inverted residual, whose widened image then never goes to memory.
"""

from __future__ import annotations

from ansorlite.ir.expr import Reduce
from ansorlite.ir.structure import contraction, span, weights_of
from ansorlite.sketches.choices import Choices
from ansorlite.sketches.nest import Nest, Tile, reductions_in
from ansorlite.sketches.rules.contract import Axes, contract_all, sides
from ansorlite.sketches.rules.map import COLUMNS, ROWS
from ansorlite.sketches.rules.reduce import MOST_UNROLLED, Accumulate

_LARGEST_AREA = 1 << 13  # The window's sum and one tap's product are both in registers.


def expanded_channels(nest: Nest) -> Axes:
    """The columns of the product, if the nest is one small window over one product with weights."""
    if len(nest.outermost) != 1 or contraction(window := nest.outermost[0]):
        return ()
    match reductions_in((window.body,)):
        case [Reduce() as inner] if weights_of(inner) and span(window.axes) <= MOST_UNROLLED:
            weight = weights_of(inner)[0]
            if inner.free >= {*window.axes, *nest.axes} and weight.free.isdisjoint(window.axes):
                channels = tuple(axis for axis in nest.axes if axis in weight.free)
                return channels if contraction(inner) and channels != nest.axes else ()
    return ()


def expand_each_tap(nest: Nest, choose: Choices) -> Nest:
    (window,), channels = nest.outermost, expanded_channels(nest)
    pixels, width = tuple(axis for axis in nest.axes if axis not in channels), span(channels)
    block_n, block_m = sides(width, 256)[-1], sides(span(pixels), 2048)[-1]
    if not nest.target.interpreted:
        block_n = choose.among("block_n", sides(width, 128), 64 if width % 64 == 0 else 32)
        heights = sides(span(pixels), min(_LARGEST_AREA // block_n, 256))
        block_m = choose.among("block_m", heights, 128)
    m, n = Tile("m", pixels, block_m, ROWS), Tile("n", channels, block_n, COLUMNS)
    taps = Accumulate(Tile("r", window.axes, 1, COLUMNS + 1))
    nest = nest.but(tiles=(Tile("b", ()), m, n)).sweeping(window, taps)
    return contract_all(nest, choose, (window.body,), m, n)
