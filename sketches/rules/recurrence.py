"""The rules for a recurrence, which tile one step. The launch has those programs for every step.

Programs start in the order of their numbers, so those of later steps are already resident, with
their weights loaded, while they wait for the step before (`printer/recurrence.py`).
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ansorlite.ir.expr import Expr, Load, Reduce, all_of, less
from ansorlite.ir.index import constant_part
from ansorlite.ir.node import substituter
from ansorlite.ir.structure import operands, span
from ansorlite.sketches.blocks import Half, Lane, Read, masked
from ansorlite.sketches.choices import Choices, powers_of_two, round_up
from ansorlite.sketches.lowering import Lowering, lane_of
from ansorlite.sketches.nest import Nest, Tile, memory_order
from ansorlite.sketches.rules.contract import (
    SMALLEST,
    ZERO,
    Contract,
    on_tensor_cores,
    operand_bytes,
)
from ansorlite.sketches.rules.launch import largest_block, staged_bytes
from ansorlite.sketches.rules.map import COLUMNS, ROWS

_WIDEST = 128  # Columns of one dot, over all its gates.


@dataclass(frozen=True, kw_only=True)
class Gated(Contract):
    """Products of one operand with blocks of one weight, as one dot whose columns alternate."""

    #: The right operands of all, at even steps in memory.
    rights: tuple[Expr, ...]

    def lower(self, total: Reduce, lowering: Lowering) -> Expr:
        inside, lane = lowering.enter(self.tile), lane_of(self.columns)
        left, first, second, last = (
            masked(inside.guard, inside(x), ZERO)
            for x in (self.left, *self.rights[:2], self.rights[-1])
        )
        assert isinstance(first, Read) and isinstance(second, Read) and isinstance(last, Read)
        count, number = round_up(len(self.rights)), self.rights.index(self.right)
        wide = Lane(f"{lane.name}_by{count}", count * lane.extent, lane.rank)
        spread, gate = substituter({lane: wide.index // count}), wide.index % count
        offset = spread(first.offset) + gate * (second.offset - first.offset)
        mask = all_of([spread(first.mask), spread(last.mask), less(gate, len(self.rights))])
        right = Read(first.tensor, offset, mask, first.fill)
        block = self.accumulate(total, inside, left, right, wide)
        while (count := count // 2) > 0:
            half = Lane(f"{lane.name}_by{count}", count * lane.extent, lane.rank)
            half = half if count > 1 else lane
            block, wide, number = Half(block, wide, half, number % 2, True), half, number // 2
        return block * lowering(self.scale)

    @property
    def product_block(self) -> tuple[int, int]:
        wide = round_up(len(self.rights)) * self.columns.block
        is_swapped = self.columns.rank < self.rows.rank
        return (wide, self.rows.block) if is_swapped else (self.rows.block, wide)


def one_step(nest: Nest, choose: Choices) -> Nest:
    """Leave out the axis of the steps, which lowering puts outside all tiles."""
    return nest.but(axes=nest.axes[1:])


def _gates(nest: Nest) -> dict[Reduce, tuple[Expr, Expr, Expr]] | None:
    """Each product's operands, if the last two axes are the rows and columns of all."""
    if len(nest.axes) < 2 or not nest.outermost:
        return None
    found = {
        x: own for x in nest.outermost if (own := operands(x, nest.axes[-2:-1], nest.axes[-1:]))
    }
    if len(found) < len(nest.outermost) or len({left for left, _, _ in found.values()}) > 1:
        return None
    loads = [right for _, right, _ in found.values() if isinstance(right, Load)]
    if len(loads) < len(found) or len({load.tensor for load in loads}) > 1:
        return None
    offsets = sorted((load.offset for load in loads), key=constant_part)
    gaps = {b - a for a, b in itertools.pairwise(offsets)}
    return found if len(gaps) < 2 and all(isinstance(gap, int) for gap in gaps) else None


def recurrent_sketches(nest: Nest) -> tuple[str, ...]:
    """The sketches that suit a recurrence, the default first."""
    step = one_step(nest, Choices({}))
    if not _gates(step):
        return ("step_reduce",)
    is_fast = nest.target.interpreted or on_tensor_cores(nest, nest.outermost[0])
    both = "step_contract", "step_reduce"
    return both if is_fast and span(step.axes[-2:-1]) > 2 else both[::-1]


def contract_gates(nest: Nest, choose: Choices) -> Nest:
    """One dot for all gates. If its depth is one block, the weights are loaded before the wait."""
    gates, (*batch, rows, columns) = _gates(nest), nest.axes
    assert gates is not None
    total, count = next(iter(gates)), round_up(len(gates))
    length, size = round_up(span(total.axes)), operand_bytes(nest, total)
    is_large = nest.target.interpreted
    heights = powers_of_two(SMALLEST, min(round_up(span([rows])), 64))
    block_m = choose.among("block_m", heights, 64 if is_large else span([rows]) // 2 or 1)
    widths = powers_of_two(SMALLEST // count, min(round_up(span([columns])), _WIDEST // count))
    block_n = choose.among("block_n", widths, (_WIDEST if is_large else 64) // count)
    room = nest.target.shared_memory * 3 // 4 // size
    deepest = round_up(room // (count * block_n + block_m) + 1) // 2
    if not (is_large or on_tensor_cores(nest, total)):
        deepest = 64
    depths = powers_of_two(SMALLEST, min(length, deepest))[-3:]
    block_k = choose.among("block_k", depths, length if length <= deepest else deepest // 2)
    swap = block_m < 64 <= count * block_n and choose.whether("swap", default=not is_large)
    m = Tile("m", (rows,), block_m, COLUMNS if swap else ROWS)
    n = Tile("n", (columns,), block_n, ROWS if swap else COLUMNS)
    depth = Tile("k", memory_order(total), block_k, (ROWS + COLUMNS) / 2)
    loads = (right for _, right, _ in gates.values() if isinstance(right, Load))
    rights = tuple(sorted(loads, key=lambda load: constant_part(load.offset)))
    for number, (total, found) in enumerate(gates.items()):
        sweep = Contract(depth, m, n, *found, borrowed=0 if number else None)
        nest = nest.sweeping(total, Gated(**vars(sweep), rights=rights) if count > 1 else sweep)
    return nest.but(tiles=(Tile("b", tuple(batch)), m, n))


def launch_steps(nest: Nest, choose: Choices) -> Nest:
    if nest.target.interpreted:
        return nest
    has_dots = any(sweep.product_block for sweep in nest.sweeps.values())
    most = 8 if has_dots else min(max(largest_block(nest) // 64, 1), 16)
    options = powers_of_two(2 if has_dots else round_up(largest_block(nest) // 2048), most)
    wanted = 4 if has_dots else min(max(largest_block(nest) // 512, 1), 8)
    nest = nest.but(warps=choose.among("warps", options, wanted))
    if each := staged_bytes(nest)[0]:
        room = max(nest.target.shared_memory * 3 // 4 // each, 1)
        nest = nest.but(stages=choose.among("stages", range(1, min(room, 4) + 1), 3))
    if nest.chained and nest.target.has_dependent_launch:
        nest = nest.but(overlap=choose.among("overlap", ("off", "early"), default="early"))
    return nest
