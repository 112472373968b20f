"""cuBLAS and cuDNN as rivals of the generated kernels. Their trials are beyond the budget."""

from __future__ import annotations

from functools import partial

from ansorlite.compiler.choosing import counts
from ansorlite.measure.bench import Measurement
from ansorlite.measure.pool import UNPREPARED
from ansorlite.search.tuner import Tuner
from ansorlite.sketches.space import Candidate
from ansorlite.tasks.task import Task

_PATIENCE = 4.0  # A library's first call loads it.


def try_libraries(tuner: Tuner) -> None:
    """Give each library that suits a task one trial, unless the log has it."""
    log, workers, waiting = tuner.log, tuner.workers, set[Candidate]()

    def ended(task: Task, candidate: Candidate, result: Measurement) -> None:
        waiting.remove(candidate)
        if result.outcome == UNPREPARED:
            tuner.give_up(task, result.message)
        else:
            tuner.record(task, candidate, result)

    for task in tuner.tasks if log.vendor else ():
        known = {
            record.kernel
            for record in log.trials.get(task.key, ())
            if counts(record, log, workers.target) and not workers.limits.have_risen(record.message)
        }
        for rival in tuner.searches[task.key].space.libraries.values():
            if rival.spec.digest not in known and task.key not in tuner.unprepared:
                waiting.add(rival)
                then = partial(ended, task, rival)
                workers.trial(
                    task.definition, rival.spec, then, cold=tuner.cold, patience=_PATIENCE
                )
    tuner.wait(lambda: not waiting)
