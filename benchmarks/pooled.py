"""Many small searches on one set of workers, so that none has to wait for another's stragglers."""

from __future__ import annotations

import time
from collections.abc import Iterable

from ansorlite.measure.workers import Workers
from ansorlite.search.tuner import Tuner


def search_all(workers: Workers, searches: Iterable[tuple[Tuner, int]], deadline: float) -> bool:
    """Give each tuner its number of trials. False if the monotonic clock reached the deadline."""
    waiting, active = iter(searches), dict[Tuner, int]()
    try:
        while time.monotonic() < deadline:
            is_hungry = all(tuner.is_hungry for tuner in active)
            is_busy = is_hungry and any(tuner.offer(trials) for tuner, trials in active.items())
            if is_hungry and not is_busy:
                for tuner in [each for each in active if each.started == len(each.run.history)]:
                    tuner.close()
                    del active[tuner]
                if is_busy := (following := next(waiting, None)) is not None:
                    active.update([following])
                elif not active:
                    return True
            workers.advance(0.0 if is_busy else 0.05)
            for tuner in active:
                tuner.learn()
        return False
    finally:
        for tuner in active:
            tuner.close()
