"""Where fp32 values are rounded to tf32, which tensor cores would otherwise truncate.

Rounding an operand inside a product's loop takes it through registers, and costs half the speed. So
weights are rounded when they are packed, and results by the kernel that stores them.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import lru_cache
from typing import NamedTuple

from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Call
from ansorlite.plan.plan import Launch


class Rounding(NamedTuple):
    #: The names of the operands that arrive rounded. The kernel rounds any other as it reads it.
    operands: frozenset[str] = frozenset()
    #: Whether it rounds the fp32 results that it stores.
    results: bool = False


@lru_cache(maxsize=4096)
def _operands(definition: Definition) -> frozenset[str]:
    if definition.precision != "tf32":
        return frozenset()
    found = definition.operands.items()
    return frozenset(
        x.name for x, kind in found if (x.dtype, kind) == ("float32", "tf32") and not x.constant
    )


def usual_rounding(definition: Definition) -> Rounding:
    """The rounding of a kernel in the middle of a network, which is what tuning times."""
    return Rounding(_operands(definition), definition.precision == "tf32")


def roundings_of(
    calls: Sequence[Call | Launch], outputs: Container[str], foreign: Container[int]
) -> list[Rounding]:
    """Each call's tf32 rounding. Calls in `foreign` are not printed by us, and round nothing.

    A result is rounded if it is an operand, and neither an output nor read at another precision.
    """
    wanted, exact = set[str](), set[str]()
    for number, call in enumerate(calls):
        definition = call.definition
        pairs = zip(definition.inputs, call.inputs, strict=True)
        wanted |= {buffer for x, buffer in pairs if x.name in _operands(definition)}
        if definition.precision != "tf32":
            exact.update(call.inputs, call.outputs)
        if number in foreign:
            exact.update(call.outputs)
    written = {name for call in calls for name in call.outputs if name not in outputs}
    rounded = wanted & written - exact
    for call in calls:  # A kernel rounds all its results or none.
        if not rounded.issuperset(call.outputs):
            rounded -= set(call.outputs)

    def rounding(call: Call | Launch) -> Rounding:
        pairs = zip(call.definition.inputs, call.inputs, strict=True)
        arriving = _operands(call.definition).intersection(x.name for x, b in pairs if b in rounded)
        return Rounding(arriving, call.outputs[0] in rounded)

    return list(map(rounding, calls))
