"""The schedules that a model likes best, found by climbing from one to its neighbours."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter
from random import Random
from typing import NamedTuple

from ansorlite.cost_model.examples import Array, describe
from ansorlite.cost_model.model import CostModel
from ansorlite.plan.schedule import Schedule
from ansorlite.sketches.space import Candidate, Space

_DRAWS = 96
_STEPS, _WIDTH = 6, 3
_NEAR = 1.3
_COST = attrgetter("cost")


class Scored(NamedTuple):
    candidate: Candidate
    row: Array
    cost: float


def hill_climb(
    space: Space,
    model: CostModel,
    random: Random,
    starts: Iterable[Candidate] = (),
) -> list[Scored]:
    """Hill-climb on predicted cost, and return every candidate seen, the best first."""
    seen: dict[Schedule, Scored] = {}
    frontier: dict[Schedule, Scored] = {}
    found = [space.candidate(), *starts, *(space.sample(random) for _ in range(_DRAWS))]
    for step in range(_STEPS + 1):
        if new := {c.schedule: c for c in found if c.schedule not in seen}:
            rows = [describe(candidate.nest) for candidate in new.values()]
            scored = map(Scored, new.values(), rows, model.costs(rows).tolist())
            frontier.update(zip(new, scored, strict=True))
            seen |= frontier
        best = _beam(frontier.values(), seen.values()) if step < _STEPS else ()
        near = (n for schedule in best for n in _moves(frontier.pop(schedule).candidate))
        found = [space.candidate(schedule) for schedule in near if schedule not in seen]
    return sorted(seen.values(), key=_COST)


def _beam(frontier: Iterable[Scored], seen: Iterable[Scored]) -> list[Schedule]:
    """The best few, and the best of each other sketch that is near, since no move leads there."""
    ranked, limit = sorted(frontier, key=_COST), min(map(_COST, seen)) * _NEAR
    beam = [x.candidate.schedule for x in ranked[:_WIDTH]]
    for x in itertools.takewhile(lambda x: x.cost < limit, ranked):
        if all(x.candidate.schedule.sketch != schedule.sketch for schedule in beam):
            beam.append(x.candidate.schedule)
    return beam


def _moves(candidate: Candidate) -> Iterator[Schedule]:
    """Its neighbours, and tiles of the same area. One side alone changes the number of programs."""
    yield from candidate.neighbours()
    m, n = map(candidate.schedule.knobs.get, ("block_m", "block_n"))
    if isinstance(m, int) and isinstance(n, int):
        yield candidate.schedule.changed(block_m=m * 2, block_n=n // 2)
        yield candidate.schedule.changed(block_m=m // 2, block_n=n * 2)
