"""The sizes at which a network with ranges is timed, so that each bucket is chosen inside it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ansorlite.ir.extents import Sizes
from ansorlite.ir.graph import Program
from ansorlite.ir.index import Symbol, lone_atom, symbols_in
from ansorlite.ir.structure import outermost_reductions, softmax_average

_LEAST_SHARE = 0.15
#: A decoder takes many steps for each prompt, so its steps count this many times as much.
_STEP_WEIGHT = 3


class ProbeShape(NamedTuple):
    sizes: Sizes
    #: Of the tasks to choose for.
    keys: set[str]
    #: Its share of the time, against the others'.
    weight: float = 1.0


def step_probes(program: Program) -> list[dict[str, int]]:
    """If it attends to a cache, the probes that have one new token."""
    held = symbols_in(*(program.buffers[cache.input].shape for cache in program.caches.values()))
    for definition, bucket in {(call.definition, call.bucket) for call in program.calls}:
        for own, value in bucket if program.caches else ():
            is_single = own.bounds == (1, 1) and isinstance(tokens := lone_atom(value), Symbol)
            totals = outermost_reductions(*definition.formulas) if is_single else ()
            if any(map(softmax_average, totals)) and tokens not in held:
                return [sizes for sizes in program.probes if sizes[str(tokens)] == 1]
    return []


def mixes_of(program: Program) -> list[Mapping[str, int]]:
    """How often each task is called, at each of the sizes that tuning aims at."""
    if not program.symbols:
        return []
    steps = list(map(program.mix_at, step_probes(program)))
    repeats = _STEP_WEIGHT * len(program.probes) // max(len(steps), 1)
    return [*map(program.mix_at, program.probes), *steps * (repeats - 1)]


def probe_shapes(program: Program, times: Mapping[str, float]) -> list[ProbeShape]:
    """The sizes at which a ranged network is timed: its steps, and then from small to large.

    One is added wherever tasks that have had no turn take a fair share of the time.

    `times` are by task. The last is at the highest sizes, where the closing times are taken.
    """
    if not program.symbols:
        return [ProbeShape({}, program.task_keys)]
    shapes, seen, highest = list[ProbeShape](), set[str](), program.highest_sizes
    steps = sorted(step_probes(program), key=_order, reverse=True)
    others = sorted((x for x in program.probes if x not in steps and x != highest), key=_order)
    for sizes in (*(x for x in steps if x != highest), *others, highest):
        calls = program.mix_at(sizes)
        spent = {key: n * times[key] if times[key] < math.inf else 0 for key, n in calls.items()}
        new, weight = spent.keys() - seen, _STEP_WEIGHT if sizes in steps else 1
        share = sum(map(spent.__getitem__, new)) / (sum(spent.values()) or 1)
        if sizes == highest or weight * share > _LEAST_SHARE:
            shapes.append(ProbeShape(sizes, new, weight * (len(new) + 1)))
            seen |= new
    return shapes


def _order(sizes: Sizes) -> tuple[int, ...]:
    """A sort key: the product of the sizes, then a small batch of long inputs first."""
    return math.prod(sizes.values()), *sizes.values()
