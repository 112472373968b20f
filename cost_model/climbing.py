"""The schedules that a model likes best, found by turning one knob at a time."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from random import Random
from typing import NamedTuple

from ansorlite.cost_model.examples import Array, describe
from ansorlite.cost_model.model import CostModel
from ansorlite.plan.schedule import Schedule
from ansorlite.sketches.space import Candidate, Space

_DRAWS = 96
_STEPS, _WIDTH = 6, 3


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
        best = heapq.nsmallest(_WIDTH * (step < _STEPS), frontier.values(), key=lambda x: x.cost)
        near = (n for x in best for n in frontier.pop(x.candidate.schedule).candidate.neighbours())
        found = [space.candidate(schedule) for schedule in near if schedule not in seen]
    return sorted(seen.values(), key=lambda x: x.cost)
