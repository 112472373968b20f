"""The reuse rule: where windows overlap, one lane computes several neighbours from shared loads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce

from ansorlite.ir import scalars
from ansorlite.ir.expr import Expr, Reduce, apply, const
from ansorlite.ir.index import Axis, terms
from ansorlite.ir.structure import loads_in, span
from ansorlite.sketches.blocks import Carried, lanes_of, looped
from ansorlite.sketches.choices import Choices, powers_of_two, round_up
from ansorlite.sketches.lowering import Lowering
from ansorlite.sketches.nest import Nest, Sweep, Tile, memory_order, reductions_in
from ansorlite.sketches.rules.map import COLUMNS, ROWS
from ansorlite.sketches.rules.reduce import Accumulate

_MOST_TERMS = 200  # Written out in one kernel.
_MOST_RESULTS = 1 << 13
_SMALL_WINDOW = 16  # Taps. With no more than these, writing all of them out is quicker.
_LONGEST_LINE, _LONGEST_RUN = 31, 16
_RAGGED_RUNS = 2, 4


@dataclass(frozen=True)
class Lines(Sweep):
    """A loop over a window's lines, each of which is written out."""

    def lower(self, total: Reduce, lowering: Lowering) -> Expr:
        length, combiner = span(self.tile.axes[-1:]), scalars.COMBINERS[total.op]
        nothing = const(scalars.identity(total.op, total.dtype), total.dtype)
        line = Axis("line", self.tile.steps // length)
        taps = [
            lowering.enter(self.tile, line.index * length + n)(total.body) for n in range(length)
        ]
        running = Carried("acc", line, lanes_of(*taps), nothing)
        return looped([running], lambda acc: [reduce(partial(apply, combiner), taps, acc)])[0]


def has_wide_window(nest: Nest) -> bool:
    """Whether it is one large window that slides along an axis that is not the innermost."""
    if nest.target.interpreted or len(nest.outermost) != 1 or len(nest.axes) < 2:
        return False
    total, along = nest.outermost[0], nest.axes[-2]
    return (
        len(total.axes) > 1
        and isinstance(total.extent, int)
        and total.extent > _SMALL_WINDOW
        and span(memory_order(total)[-1:]) <= _LONGEST_LINE
        and not reductions_in((total.body,))
        and set(nest.axes) <= total.free
        and _overlaps(total, along)
    )


def slide_window(nest: Nest, choose: Choices) -> Nest:
    """Each lane keeps a run of results, and loads a line of their windows once for all of them."""
    (total,), (*pixels, channels) = nest.outermost, nest.axes
    width = span([channels])
    widths = powers_of_two(8, min(round_up(width), 256))
    block_n = choose.among("block_n", widths, min(max(width & -width, 16), 64))
    runs = _run_lengths(pixels[-1], _LONGEST_RUN)
    copies = choose.among("copies", runs, max(n for n in runs if n <= 8))
    heights = powers_of_two(1, min(round_up(span(pixels)), _MOST_RESULTS // copies // block_n))
    block_m = choose.among("block_m", heights, 512 // block_n)
    rows = Tile("m", tuple(pixels), block_m, ROWS, copies=copies)
    nest = nest.but(tiles=(rows, Tile("n", (channels,), block_n, COLUMNS)), reduction_last=False)
    return nest.sweeping(total, Lines(Tile("r", memory_order(total), 1, COLUMNS + 1)))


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
    options = _run_lengths(rows.axes[-1], min(most, 8))
    spare = nest.programs // (8 * nest.target.multiprocessors)
    copies = choose.among("copies", options, default=max(min(spare, 4), 1))
    return nest.but(tiles=(*outer, replace(rows, copies=copies), columns))


def _run_lengths(axis: Axis, longest: int) -> list[int]:
    """Those that divide the axis. If its extent is a symbol, a short last run may hang over."""
    ragged = () if isinstance(axis.extent, int) else _RAGGED_RUNS
    return [1, *(n for n in range(2, longest + 1) if axis.extent % n == 0 or n in ragged)]


@lru_cache(maxsize=1024)
def _overlaps(total: Reduce, axis: Axis) -> bool:
    """Whether a step along the axis moves a window by less than its width."""
    return any(
        isinstance(tap.extent, int) and 0 < steps.get(axis, 0) < steps.get(tap, 0) * tap.extent
        for load in loads_in(total)
        for steps in map(terms, load.indices)
        for tap in total.axes
    )
