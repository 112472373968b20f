"""The cost model's best schedules for each task, found on the workers before any trial.

One task's hill climb takes about as long as compiling a kernel, so the driver would keep every core
waiting if it made them all itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ansorlite.compiler.untuned import leading_schedules
from ansorlite.ir.definition import Definition
from ansorlite.measure.pool import Failure
from ansorlite.measure.workers import Workers
from ansorlite.plan.schedule import Schedule
from ansorlite.search.run import Run

_FEWEST_TASKS = 4
_LEADERS = 64


def find_leaders(
    run: Run, workers: Workers, definitions: Sequence[Definition], until: float
) -> dict[Definition, list[Schedule]]:
    """For those that the log knows nothing of, in this order, until the run is `until` s old.

    The workers have only the shipped cost model and the built-in rules.
    """
    settings, database = run.settings, run.database
    fresh = [definition for definition in definitions if not database.trials(definition)]
    is_plain = settings.first_model is None and settings.policy is None and not settings.rules
    if not is_plain or len(fresh) < _FEWEST_TASKS:
        return {}
    found: dict[Definition, list[Schedule] | Failure] = {}
    for each in fresh:
        given = each, database.target, run.chained, database.transfers(run.space(each)), _LEADERS
        workers.call(leading_schedules, given, partial(found.__setitem__, each))
    while len(found) < len(fresh) and run.elapsed < until:
        workers.advance()
        run.tell("choosing first schedules", done=len(found), total=len(fresh))
    if len(found) < len(fresh):
        workers.abandon()
    return {each: own for each, own in found.items() if not isinstance(own, Failure)}
