"""What a sketch rule is written with; public as `ansorlite.rules`."""

from ansorlite.ir.expr import Apply, Const, Load, NotNegative, Reduce, const
from ansorlite.ir.index import terms
from ansorlite.ir.node import substitute
from ansorlite.sketches.blocks import Carried, across, dot, lanes_of, looped, masked
from ansorlite.sketches.lowering import lane_of, step_of
from ansorlite.sketches.nest import Sweep, Tile
from ansorlite.sketches.rules.contract import Contract
from ansorlite.sketches.space import built_in

__all__ = [
    "Apply",
    "Carried",
    "Const",
    "Contract",
    "Load",
    "NotNegative",
    "Reduce",
    "Sweep",
    "Tile",
    "across",
    "built_in",
    "const",
    "dot",
    "lane_of",
    "lanes_of",
    "looped",
    "masked",
    "step_of",
    "substitute",
    "terms",
]
