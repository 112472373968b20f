"""Tasks of a near shape, whose best schedules are worth a try on one another."""

from __future__ import annotations

import heapq
import math
from functools import lru_cache

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.index import highest
from ansorlite.plan.log import Log
from ansorlite.plan.schedule import Schedule
from ansorlite.sketches.space import Space

_RELATIVES = 3
_FURTHEST = 6.0  # In doublings, summed over the measures below.


@lru_cache(maxsize=4096)
def _measures(definition: Definition) -> list[float]:
    y = definition.outputs[0]
    inputs = sorted((highest(x.size) for x in definition.inputs if not x.constant), reverse=True)
    reductions = sum(len(stage.reductions) for stage in definition.stages)
    sizes = (
        highest(y.size),
        highest(y.shape[-1]) if y.shape else 1,
        max(definition.flops / max(highest(y.size), 1), 16),
        *(inputs[:1] or [1]),
    )
    kind = dtypes.ITEMSIZE[y.dtype], 3 * min(reductions, 3)
    return [*(math.log2(max(size, 1)) for size in sizes), *kind]


def borrowed(log: Log, space: Space) -> list[Schedule]:
    """The fastest schedule of each of the nearest other tasks, on any GPU; the nearest first."""
    own, near = _measures(space.definition), []
    for record in log.fastest.values():
        if record.schedule.sketch in space.sketches and record.definition != space.definition:
            pairs = zip(own, _measures(record.definition), strict=True)
            if (distance := sum(abs(a - b) for a, b in pairs)) <= _FURTHEST:
                near.append((distance, record.schedule))
    return [schedule for _, schedule in heapq.nsmallest(_RELATIVES, near, key=lambda p: p[0])]
