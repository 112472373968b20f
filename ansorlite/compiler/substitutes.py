"""Finding a kernel that works, when the one that was chosen does not."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable
from random import Random

from ansorlite.plan.schedule import Schedule
from ansorlite.sketches.space import Candidate, Space

#: How many schedules are tried beyond those that the caller prefers: the default, then random ones.
LAST_RESORTS = 12


def first_working(
    space: Space, preferred: Iterable[Candidate], works: Callable[[Candidate], bool]
) -> Candidate | None:
    """Each distinct kernel is tried once."""
    random, tried = Random(0), set()
    drawn = (
        space.sample(random) if number else space.candidate() for number in range(LAST_RESORTS)
    )
    for candidate in itertools.chain(preferred, drawn):
        if candidate.spec.digest not in tried and works(candidate):
            return candidate
        tried.add(candidate.spec.digest)
    return None


def warn_of_last_resort(problem: str, space: Space, schedule: Schedule) -> None:
    kept = "its default schedule" if schedule == space.candidate().schedule else schedule
    warnings.warn(f"{problem}; it keeps {kept}, which was checked", stacklevel=3)
