"""A product in full fp32 as three in tf32, of each operand's nearest tf32 and of the rest.

Tensor cores truncate their sums. So each step's product of the high parts is added to the total
outside them; the two others are too small for that to matter.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ansorlite.ir.expr import Expr, apply, const
from ansorlite.ir.index import Axis
from ansorlite.plan.split_weights import LOW_SCALE
from ansorlite.sketches.blocks import Awaited, Carried, Lane, Tf32Part, dot, lanes_of, looped

_ZERO = const(0, "float32")

Lanes = tuple[Lane, Lane, Lane]


class Parts(NamedTuple):
    high: Expr
    low: Expr


def parts_of(value: Expr) -> Parts:
    high = Tf32Part(value, True)
    return Parts(high, Tf32Part((value - high) * LOW_SCALE, False))


def split_product(left: Parts, right: Parts, lanes: Lanes) -> Expr:
    small = _unscaled(_small_products(left, right, None, lanes))
    return dot(left.high, right.high, small, lanes, "tf32")


def split_products(left: Parts, right: Parts, lanes: Lanes, step: Axis, *, is_roomy: bool) -> Expr:
    """The sum over a loop. With room in the registers, small products have a total of their own."""
    total, small = (Carried(x, step, lanes_of(*lanes[::2]), _ZERO) for x in ("acc", "small"))
    if not is_roomy:
        return looped([total], lambda acc: [acc + split_product(left, right, lanes)])[0]
    large = Awaited(dot(left.high, right.high, None, lanes, "tf32"))
    rest, most = looped(
        [small, total], lambda low, acc: [_small_products(left, right, low, lanes), acc + large]
    )
    return most + _unscaled(rest)


def _small_products(left: Parts, right: Parts, plus: Expr | None, lanes: Lanes) -> Expr:
    return dot(left.high, right.low, dot(left.low, right.high, plus, lanes, "tf32"), lanes, "tf32")


def _unscaled(small: Expr) -> Expr:
    """An infinite operand has no low part, and then the product of the high parts says it all."""
    return apply("where", abs(small) < math.inf, small * (1 / LOW_SCALE), 0)
