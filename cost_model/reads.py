"""The loads in a loop's body, and how regular each is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from ansorlite.ir import dtypes
from ansorlite.ir.expr import TRUE, Apply, Expr, Load, Reduce, inside
from ansorlite.ir.index import Axis, highest, terms
from ansorlite.ir.node import walk
from ansorlite.ir.structure import is_narrow_weight, loads_in
from ansorlite.sketches.nest import Tile
from ansorlite.sketches.unpacking import run_length

_COSTLY = {"exp", "log", "erf", "tanh", "div", "sqrt", "pow", "sin", "cos", "log1p", "expm1"}


@dataclass(frozen=True)
class Read:
    axes: frozenset[Axis]
    itemsize: int
    #: The axis along which it is contiguous, if any; packing makes weights so along any.
    along: Axis | None
    is_weight: bool
    in_bounds: bool
    #: Only a weight that is read in fixed steps, and always in bounds, can be.
    packed: bool
    #: Set for a quantized weight's words and scales, which a run of terms loads only once.
    shared: Load | None

    def tiles_among(self, tiles: Sequence[Tile]) -> list[Tile]:
        return [tile for tile in tiles if not self.axes.isdisjoint(tile.axes)]

    def elements_in(self, own: Sequence[Tile]) -> int:
        """How many a block of these tiles loads."""
        elements = math.prod(tile.block for tile in own)
        if self.shared is None or not own:
            return elements
        return elements // min(run_length(self.shared, own[-1].axes), own[-1].block)

    def run_in(self, own: Sequence[Tile]) -> int:
        """How many neighbouring elements a block of these tiles reads at an aligned address."""
        run = max((tile.block for tile in own), default=1) if self.packed else 1
        for tile in own:
            if tile.axes[-1] is self.along:
                extent = highest(tile.axes[-1].extent)
                run = min(tile.block, extent if extent * self.itemsize % 16 == 0 else 1)
        return run

    def is_masked_in(self, own: Sequence[Tile]) -> bool:
        """TMA fills what lies outside a box of pixels, so that needs no test."""
        return not self.in_bounds and not any(tile.box for tile in own)


@lru_cache(maxsize=4096)
def body_of(values: tuple[Expr, ...]) -> tuple[list[Read], int]:
    """The reads and the operations of one loop's body, without the loops inside it."""
    nodes = walk(*values, stop=lambda node: isinstance(node, Reduce))
    reads = []
    narrow = loads_in(*(x for x in nodes if isinstance(x, Apply) and is_narrow_weight(x)))
    for load in (node for node in nodes if isinstance(node, Load)):
        unit = (a for a, step in terms(load.offset).items() if step == 1 and isinstance(a, Axis))
        size = dtypes.ITEMSIZE[load.dtype]
        is_weight, in_bounds = load.tensor.constant, inside(load.indices, load.tensor.shape) is TRUE
        packed = is_weight and in_bounds and all(isinstance(a, Axis) for a in terms(load.offset))
        shared = load if load in narrow else None
        reads.append(Read(load.free, size, next(unit, None), is_weight, in_bounds, packed, shared))
    return reads, sum(6 if n.op in _COSTLY else 1 for n in nodes if isinstance(n, Apply))
