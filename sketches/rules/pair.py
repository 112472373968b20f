"""The pair rule: two products of one operand and one weight become a dot of twice the width.

Their columns alternate in the packed weight. A wider dot reads its left operand half as often, and
neighbouring columns are in one thread, so taking them apart costs nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

from ansorlite.ir.expr import Expr, Load, Reduce
from ansorlite.ir.index import constant_part
from ansorlite.ir.node import substituter
from ansorlite.sketches.blocks import Half, Lane, Read
from ansorlite.sketches.choices import Choices
from ansorlite.sketches.lowering import Lowering, lane_of
from ansorlite.sketches.nest import Nest
from ansorlite.sketches.packing import packed_loads
from ansorlite.sketches.rules.contract import Contract, on_tensor_cores

_WIDEST = 256


@dataclass(frozen=True, kw_only=True)
class Paired(Contract):
    #: The right operands of both, in the order of their columns.
    rights: tuple[Expr, ...]

    def lower(self, total: Reduce, lowering: Lowering) -> Expr:
        inside, lane = lowering.enter(self.tile), lane_of(self.columns)
        left, first, second = (self.operand(x, inside) for x in (self.left, *self.rights))
        assert isinstance(first, Read) and isinstance(second, Read)
        wide = Lane(f"{lane.name}_pairs", 2 * lane.extent, lane.rank)
        spread = substituter({lane: wide.index // 2})
        offset = spread(first.offset) + wide.index % 2 * (second.offset - first.offset)
        right = Read(first.tensor, offset, spread(first.mask), first.fill)
        both = self.accumulate(total, inside, left, right, wide)
        block = Half(both, wide, lane, self.rights.index(self.right), True)
        return self.finish(block, lowering)


def pair_products(nest: Nest, choose: Choices) -> Nest:
    sweeps = [(total, x) for total, x in nest.sweeps.items() if type(x) is Contract]
    if len(sweeps) != 2 or not on_tensor_cores(nest, sweeps[0][0]):
        return nest
    (_, first), (_, second) = sweeps
    rights = [x.right for x in (first, second) if isinstance(x.right, Load)]
    rights.sort(key=lambda load: constant_part(load.offset))
    if (
        first.left is second.left
        and len(rights) == 2
        and rights[0].tensor is rights[1].tensor
        and first.rows.rank < first.columns.rank
        and 2 * first.columns.block <= _WIDEST
        and rights[0] in packed_loads(nest)
        and choose.whether("pair_up", default=True)
    ):
        for total, sweep in sweeps:
            nest = nest.sweeping(total, Paired(**vars(sweep), rights=tuple(rights)))
    return nest
