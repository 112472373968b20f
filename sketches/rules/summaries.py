"""The summary rule: a product's epilogue also stores statistics of its tile, for a later norm.

The statistics' own reductions decide the tile: it is one box of pixels. Those are the columns of
the accumulator, so that a thread holds many of them and little passes between threads.
"""

from __future__ import annotations

from collections.abc import Iterable

from ansorlite.ir.expr import Reduce
from ansorlite.ir.index import highest
from ansorlite.ir.structure import span
from ansorlite.sketches.choices import Choices, Value, powers_of_two, round_up
from ansorlite.sketches.nest import Nest, Tile
from ansorlite.sketches.rules.contract import contract_all
from ansorlite.sketches.rules.map import COLUMNS, ROWS
from ansorlite.sketches.rules.reduce import Accumulate

_FILTERS = 64  # The fewest that fill the rows of a `wgmma`.
_LARGEST_AREA = 1 << 15
_DEPTH = 64  # Elements of 16 bits in 128 bytes.


class _DeepSteps(Choices):
    """Leaves out blocks of terms that are shorter than both the default and a row of TMA's swizzle.

    With a tile that is fixed, they can only starve the tensor cores.
    """

    def __init__(self, choose: Choices) -> None:
        self._choose = choose

    def among(self, name: str, options: Iterable[Value], default: Value | None = None) -> Value:
        legal = list(options)
        if name.startswith("block_k") and isinstance(default, int):
            legal = [x for x in legal if int(x) >= min(default, _DEPTH)] or legal[-1:]
        return self._choose.among(name, legal, default)


def summaries(nest: Nest) -> list[Reduce]:
    """The reductions over axes of the result itself."""
    return [total for total in nest.outermost if total.axes[0] in nest.axes]


def contract_summarised(nest: Nest, choose: Choices) -> Nest:
    pixels, filters = summaries(nest)[0].axes, nest.axes[-1:]
    batch = Tile("b", tuple(axis for axis in nest.axes if axis not in pixels + filters))
    products = len(nest.outermost) - len(summaries(nest))
    widest = min(round_up(span(filters)), _LARGEST_AREA // products // span(pixels))
    # With fewer than half the largest tile's filters, it would wait for its operands.
    narrowest = min(widest, _LARGEST_AREA // 2 // span(pixels))
    if nest.target.interpreted:
        narrowest = widest = round_up(span(filters))
    block_n = choose.among("block_n", powers_of_two(max(narrowest, _FILTERS), widest))
    m = Tile("m", pixels, span(pixels), COLUMNS, box=tuple(highest(a.extent) for a in pixels))
    n = Tile("n", filters, block_n, ROWS)
    nest = contract_all(nest.but(tiles=(batch, m, n)), _DeepSteps(choose), nest.values, m, n)
    return nest.but(sweeps={**nest.sweeps, **dict.fromkeys(summaries(nest), Accumulate(m))})
