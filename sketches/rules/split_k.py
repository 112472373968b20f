"""Split-K (the knob `split`): share a long reduction among programs, if tiles are too few."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from ansorlite.ir import dtypes
from ansorlite.ir.expr import Reduce
from ansorlite.ir.node import walk
from ansorlite.ir.structure import span
from ansorlite.sketches.choices import Choices
from ansorlite.sketches.nest import Nest

_PARTS = (2, 3, 4, 6, 8, 9, 12, 16, 32, 64)
_MOST_GATHERED = 1 << 16  # Elements that the last part to arrive has to read.


@lru_cache(maxsize=1024)
def _reductions_inside(totals: tuple[Reduce, ...]) -> frozenset[Reduce]:
    nodes = walk(*(total.body for total in totals))
    return frozenset(node for node in nodes if isinstance(node, Reduce))


def split_reduction(nest: Nest, choose: Choices) -> Nest:
    sweeps = {total: nest.sweeps[total] for total in nest.outermost}
    nested = _reductions_inside(nest.outermost)
    if (
        not sweeps
        or not nested.isdisjoint(sweeps)  # Its total would be needed before the parts meet.
        or (nested and not all(sweep.product_block for sweep in sweeps.values()))
        or nest.target.interpreted
        or any(tile.serial or tile.copies > 1 for tile in nest.tiles)
    ):
        return nest
    if not all(
        s.can_split and (s.product_block or dtypes.in_registers(t.dtype) == "float32")
        for t, s in sweeps.items()
    ):
        return nest
    room = 4 * nest.target.multiprocessors // max(nest.programs, 1)
    steps = [sweep.tile.steps for sweep in sweeps.values()]
    area = nest.tiles[-2].block * nest.tiles[-1].block * len(sweeps)
    # Triton 3.6 miscompiles some parts of one masked step, which are too short to gain anyway.
    is_ragged = any(s.product_block and span(s.tile.axes[-1:]) % 8 for s in sweeps.values())
    options = [1] + [
        parts
        for parts in _PARTS
        if parts <= min(room, *steps, _MOST_GATHERED // area)
        and -(-max(steps) // parts) * (parts - 1) < max(steps)  # No part is left without work.
        and not (parts == max(steps) and is_ragged)
    ]
    parts = choose.among("split", options, default=max(min(room // 4, max(steps) // 4), 1))
    split = {t: replace(s, tile=replace(s.tile, parts=parts)) for t, s in sweeps.items()}
    return nest.but(sweeps={**nest.sweeps, **split}) if parts > 1 else nest
