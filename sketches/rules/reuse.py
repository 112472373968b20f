"""The reuse rule: where windows overlap, one lane computes several neighbours from shared loads."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from ansorlite.ir.expr import Reduce
from ansorlite.ir.index import Axis, terms
from ansorlite.ir.structure import loads_in
from ansorlite.sketches.choices import Choices
from ansorlite.sketches.nest import Nest
from ansorlite.sketches.rules.reduce import Accumulate

_MOST_TERMS = 200  # Written out in one kernel.
_MOST_RESULTS = 1 << 13


def reuse_loads(nest: Nest, choose: Choices) -> Nest:
    *outer, rows, columns = nest.tiles
    sweeps = nest.sweeps.values()
    if not all(isinstance(s, Accumulate) and s.unrolled and s.tile.block == 1 for s in sweeps):
        return nest
    if nest.target.interpreted or columns.serial or not rows.axes:
        return nest
    if not any(_overlaps(total, rows.axes[-1]) for total in nest.sweeps):
        return nest
    most = min(
        _MOST_TERMS // sum(sweep.tile.steps for sweep in sweeps),
        _MOST_RESULTS // (rows.block * columns.block),
    )
    options = [1, *(n for n in range(2, min(most, 8) + 1) if rows.axes[-1].extent % n == 0)]
    spare = nest.programs // (8 * nest.target.multiprocessors)
    copies = choose.among("copies", options, default=max(min(spare, 4), 1))
    return nest.but(tiles=(*outer, replace(rows, copies=copies), columns))


@lru_cache(maxsize=1024)
def _overlaps(total: Reduce, axis: Axis) -> bool:
    """Whether a step along the axis moves a window by less than its width."""
    return any(
        isinstance(tap.extent, int) and 0 < steps.get(axis, 0) < steps.get(tap, 0) * tap.extent
        for load in loads_in(total)
        for steps in map(terms, load.indices)
        for tap in total.axes
    )
