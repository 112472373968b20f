"""The sizes at which a network with ranges is timed, so that each bucket is chosen inside it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ansorlite.ir.extents import Sizes, highest_sizes, probes
from ansorlite.ir.graph import Program

_LEAST_SHARE = 0.15


class ProbeShape(NamedTuple):
    sizes: Sizes
    #: Of the tasks to choose for.
    keys: set[str]


def probe_shapes(program: Program, times: Mapping[str, float]) -> list[ProbeShape]:
    """The sizes at which a ranged network is timed, from small to large.

    One is added wherever tasks that have had no turn take a fair share of the time.

    `times` are by task. The last is at the highest sizes, where the closing times are taken.
    """
    if not program.symbols:
        return [ProbeShape({}, program.task_keys)]
    shapes, seen, highest = list[ProbeShape](), set[str](), highest_sizes(program.symbols)
    for sizes in sorted(probes(program.symbols), key=_order):
        calls = program.mix_at(sizes)
        spent = {key: n * times[key] if times[key] < math.inf else 0 for key, n in calls.items()}
        new = spent.keys() - seen
        if sizes == highest or sum(map(spent.__getitem__, new)) > _LEAST_SHARE * sum(
            spent.values()
        ):
            shapes.append(ProbeShape(sizes, new))
            seen |= new
    return shapes


def _order(sizes: Sizes) -> tuple[int, ...]:
    """A sort key: the product of the sizes, then a small batch of long inputs first."""
    return math.prod(sizes.values()), *sizes.values()
