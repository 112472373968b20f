"""The reduce rule: any reduction, by accumulating blocks and then folding their lanes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

from ansorlite.ir import scalars
from ansorlite.ir.expr import Const, Expr, Reduce, apply, const
from ansorlite.ir.node import walk
from ansorlite.ir.structure import span, weights_of
from ansorlite.sketches.blocks import Carried, Lane, across, lanes_of, looped, masked
from ansorlite.sketches.choices import Choices, powers_of_two, round_up
from ansorlite.sketches.lowering import Lowering, lane_of, step_of
from ansorlite.sketches.nest import Nest, Sweep, Tile, memory_order, reductions_in
from ansorlite.sketches.rules.map import COLUMNS, block_limit, scores_in

#: The most steps that are written out one by one; a 7 x 7 window has this many.
MOST_UNROLLED = 49


@dataclass(frozen=True)
class Accumulate(Sweep):
    unrolled: bool = False

    def lower(self, total: Reduce, lowering: Lowering) -> Expr:
        def term(step: int | None) -> Expr:
            inside = lowering.enter(self.tile, step)
            return masked(inside.guard, inside(total.body), _identity(total))

        return self.accumulate(total, lowering, term, lane_of(self.tile))

    def accumulate(
        self, total: Reduce, lowering: Lowering, term: Callable[[int | None], Expr], lane: Lane
    ) -> Expr:
        """Fold the steps' terms, and then their `lane`. The step None is a loop's variable."""
        tile, combiner = self.tile, scalars.COMBINERS[total.op]
        if self.unrolled or tile.steps == 1:
            block = reduce(lambda a, b: apply(combiner, a, b), map(term, range(tile.steps)))
        else:
            each = term(None)
            running = Carried("acc", step_of(tile), lanes_of(each), _identity(total))
            (block,) = looped([running], lambda acc: [apply(combiner, acc, each)])
        return lowering.combined(total.op, across(total.op, lane, block), tile)

    @property
    def can_split(self) -> bool:
        return not self.unrolled


def _identity(total: Reduce) -> Const:
    return const(scalars.identity(total.op, total.dtype), total.dtype)


def reduce_blocks(nest: Nest, choose: Choices) -> Nest:
    """Give a sweep to every reduction that has none yet."""
    while waiting := next((r for r in nest.reductions() if r[0] not in nest.sweeps), None):
        total, live = waiting
        sweep = _pass_over_runs(nest, total) or _pass_over_row(nest, total, live)
        nest = nest.sweeping(total, sweep or _own(nest, total, live, choose))
    return nest


def _pass_over_runs(nest: Nest, total: Reduce) -> Sweep | None:
    """A row's moments are one block, which all their sums share."""
    if total not in walk(*nest.row_sums):
        return None
    length = span(total.axes)
    return Accumulate(Tile(f"runs{length}", total.axes, round_up(length), COLUMNS + 0.5))


def _pass_over_row(nest: Nest, total: Reduce, live: tuple[Tile, ...]) -> Sweep | None:
    """Use the lanes of the row that shares the result: a row that fits is then loaded once."""
    row = nest.tiles[-1]
    same_length = [axis.extent for axis in row.axes] == [a.extent for a in memory_order(total)]
    if row.serial and same_length and all(tile.name != row.name for tile in live):
        return Accumulate(replace(row, axes=memory_order(total)))
    return None


def _is_folded_statistic(nest: Nest, total: Reduce) -> bool:
    return any(
        sweep.product_block and total in reductions_in(sweep.inner(outer))
        for outer, sweep in nest.sweeps.items()
        if weights_of(outer) and total.free.isdisjoint(outer.axes)
    )


def _own(nest: Nest, total: Reduce, live: tuple[Tile, ...], choose: Choices) -> Sweep:
    taken = {sweep.tile.name for sweep in nest.sweeps.values()}
    name = next(f"r{n or ''}" for n in range(len(taken) + 1) if f"r{n or ''}" not in taken)
    length, others = span(total.axes), math.prod(tile.block for tile in live)
    room = max(block_limit(nest) // others, 1)
    is_leaf = not reductions_in((total.body,))
    is_window = is_leaf and length <= MOST_UNROLLED and isinstance(total.extent, int)
    wanted = room if nest.target.interpreted else max(2048 // others, 1)
    around = (t for t, s in nest.sweeps.items() if isinstance(s, Accumulate) and not s.tile.serial)
    if any(total in scores_in(outer) for outer in around):
        wanted = room
    elif scores := scores_in(total):  # Leave room for a whole score for each term.
        longest = max(round_up(span(score.axes)) for score in scores)
        wanted = max(block_limit(nest) // 2 // longest, 32)
    elif _is_folded_statistic(nest, total):  # The product waits for it, so it loads all at once.
        wanted = room
    elif is_window and (others >= 64 or not nest.reduction_last):
        wanted = 1
    elif any(not inner.free.isdisjoint(total.axes) for inner in reductions_in((total.body,))):
        wanted = min(wanted, 32)
    block = choose.among(f"block_{name}", powers_of_two(1, min(round_up(length), room)), wanted)
    tile = Tile(name, memory_order(total), block, COLUMNS + 1 + len(taken))
    unrolled = is_window and tile.steps > 1 and choose.whether(f"unroll_{name}", default=True)
    return Accumulate(tile, unrolled)
