"""How a packing says that a weight is split into two tf32 parts."""

from __future__ import annotations

from ansorlite.plan.kernel import Packing

#: Low parts are this much larger than they should be, so that those of tiny values keep digits.
LOW_SCALE = 2048.0


def is_split(packing: Packing) -> bool:
    """A weight that is rounded to tf32 and repeated has, the second time, what rounding took."""
    return packing.tf32 and packing.strides[:1] == (0,)
