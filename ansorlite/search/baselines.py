"""cuBLAS and cuDNN as vendor baselines. Their trials are beyond the budget."""

from __future__ import annotations

from functools import partial

from ansorlite.measure.bench import Measurement
from ansorlite.measure.pool import UNPREPARED
from ansorlite.search.tuner import Tuner
from ansorlite.sketches.space import Candidate
from ansorlite.tasks.task import Task

_PATIENCE = 4.0  # A library's first call loads it.


def try_libraries(tuner: Tuner) -> None:
    """Give each library that suits a task one trial, unless the log has it."""
    database, workers, waiting = tuner.database, tuner.workers, set[Candidate]()

    def on_result(task: Task, candidate: Candidate, result: Measurement) -> None:
        waiting.remove(candidate)
        if result.outcome == UNPREPARED:
            tuner.give_up(task, result.message)
        else:
            tuner.record(task, candidate, result)

    for task in tuner.tasks if database.vendor else ():
        known = {
            record.kernel
            for record in database.trials(task.definition)
            if database.counts(record) and not workers.limits.have_risen(record.message)
        }
        for library in tuner.searches[task.key].space.libraries.values():
            if library.spec.digest not in known and task.key not in tuner.unprepared:
                waiting.add(library)
                then = partial(on_result, task, library)
                workers.trial(
                    task.definition, library.spec, then, cold=tuner.cold, patience=_PATIENCE
                )
    tuner.wait(lambda: not waiting)
