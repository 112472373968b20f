"""The moments rule: a mean and then a deviation across memory, from one load of a block.

The block's lanes run along memory, and its few warps leave little to exchange between threads.
"""

from __future__ import annotations

from ansorlite.ir.structure import loads_in, span
from ansorlite.sketches.choices import Choices, powers_of_two, round_up
from ansorlite.sketches.nest import Nest, Tile, memory_order, reductions_in
from ansorlite.sketches.rules.map import (
    COLUMNS,
    ROWS,
    block_limit,
    reduces_along_memory,
    shared_row,
)
from ansorlite.sketches.rules.reduce import Accumulate

_NARROWEST = 16  # Elements of 16 bits in a sector of memory.


def has_moments(nest: Nest) -> bool:
    """Whether it makes two short passes across memory over the same elements, for two results."""
    if len(nest.outermost) != 2 or reduces_along_memory(nest.stores):
        return False
    first, second = nest.outermost
    return (
        reductions_in((second.body,)) == (first,)
        and len(loads_in(second)) == 2 == span(shared_row(nest.stores, nest.axes))
        and first.extent == second.extent
        and round_up(span(first.axes)) * _NARROWEST <= block_limit(nest)
    )


def share_block(nest: Nest, choose: Choices) -> Nest:
    results = shared_row(nest.stores, nest.axes)
    rows, length = tuple(a for a in nest.axes if a not in results), span(nest.outermost[0].axes)
    most = min(round_up(span(rows)), block_limit(nest) // round_up(length))
    wanted = most if nest.target.interpreted else 64 if length <= 64 else 32
    block = choose.among("block_m", powers_of_two(min(_NARROWEST, most), most), wanted)
    nest = nest.but(
        tiles=(Tile("m", rows, block, ROWS), Tile("n", results, 2, COLUMNS, serial=True))
    )
    for total in nest.outermost:
        tile = Tile("r", memory_order(total), round_up(length), COLUMNS + 1)
        nest = nest.sweeping(total, Accumulate(tile))
    return nest
