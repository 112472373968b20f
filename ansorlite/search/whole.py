"""Tuning a whole network."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ansorlite.compiler import verify
from ansorlite.compiler.assembly import assemble, plan_of, spaces_of
from ansorlite.compiler.choosing import Choice, choose, counts, network_choice, record_of
from ansorlite.compiler.machine import Machine
from ansorlite.compiler.model import Model
from ansorlite.compiler.network import Network, open_network
from ansorlite.compiler.report import Report, Status, TaskReport, Trial
from ansorlite.cost_model.features import features
from ansorlite.cost_model.trained import Trained
from ansorlite.errors import Error, WrongAnswer
from ansorlite.frontend.source import Source
from ansorlite.ir.definition import Definition
from ansorlite.measure.workers import Workers, hired
from ansorlite.plan.log import Log, PathLike
from ansorlite.runtime.tensors import Array
from ansorlite.search.in_network import NetworkTuner
from ansorlite.search.options import Options
from ansorlite.search.predicted import Predictor
from ansorlite.search.site import Site, site_for
from ansorlite.search.tuner import Tuner
from ansorlite.sketches.space import Space
from ansorlite.tasks.task import Task, optional_tasks, tasks_of

_SEARCH_SHARE = 0.72  # Of the budget; the rest is spent inside the network.
_CLOSING_SECONDS = 4.0  # Kept for building and checking the model.
_MOST_INTERPRETED_STEPS = 5000


@dataclass(frozen=True)
class _Outcome:
    chosen: Choice
    tasks: tuple[TaskReport, ...]
    history: Sequence[Trial]
    before_us: float | None
    after_us: float | None
    #: What the chosen network gave on a cluster's GPU, if there is none here to run it.
    outputs: Mapping[str, Array] | None = None


def tune_network(
    network: Source,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    inputs: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    outputs: Sequence[str] | None = None,
    log: PathLike | None = None,
    seed: int = 0,
    task_scheduler: str = "gradient",
    early_stopping: int | None = None,
    flush_cache: bool = False,
    cost_model: PathLike | None = None,
    device: str | None = None,
    target: str | None = None,
    address: str | None = None,
    progress: Callable[[Status], None] | None = None,
) -> Model:
    """Tune until `trials` new trials or `seconds` are spent (120 s if neither is given).

    The result is compared with onnxruntime, and `model.report` says what was found.
    """
    trained = None if cost_model is None else Trained.load(cost_model)
    options = Options(trials, seconds, seed, task_scheduler, early_stopping, progress, trained)
    with site_for(device, target, address) as site:
        options.tell("reading the network")
        opened = open_network(network, inputs, shapes, precision, outputs)
        records = Log(log, flushed=bool(flush_cache), tasks=opened.program.task_keys)
        return _tuned(opened, site, records, options)


def _tuned(opened: Network, site: Site, records: Log, options: Options) -> Model:
    program, samples, machine = opened.program, opened.samples, site.machine
    tasks, spaces = tasks_of(program), spaces_of(program, machine.target)
    if site.measures:
        records.check_writable()
    options.tell("starting workers")
    with hired(machine.target, site.gpus) as workers, ThreadPoolExecutor(1) as side:
        expected = side.submit(verify.reference_outputs, opened)
        run = _by_measuring if site.measures else _by_predicting
        outcome = run(opened, tasks, spaces, machine, workers, records, options)
    options.tell(
        "checking the network", len(outcome.history), outcome.after_us, measured=site.measures
    )
    plan = plan_of(program, machine.target, *outcome.chosen)
    model = Model(assemble(plan, machine, records, workers.binaries), machine)
    steps = (
        found.programs * (found.steps + 1)
        for found in map(features, (c.nest for c in outcome.chosen.candidates))
    )
    error, note = None, "the whole network is too large to run in the interpreter"
    got = outcome.outputs
    if got is None and (machine.has_gpu or sum(steps) <= _MOST_INTERPRETED_STEPS):
        got = model.run(samples)
    if got is not None:
        error, note = _checked(got, expected.result, verify.tolerance(opened))
    model.report = Report(
        machine.target.name,
        site.measures,
        outcome.tasks,
        tuple(outcome.history),
        outcome.before_us,
        outcome.after_us,
        error,
        note,
        options.elapsed,
    )
    return model


def _checked(
    got: Mapping[str, Array], expected: Callable[[], Mapping[str, Array]], tolerance: float
) -> tuple[float | None, str]:
    try:
        error = verify.relative_error(got, expected())
    except Error as cause:
        return None, str(cause)
    if error > tolerance:
        raise WrongAnswer(
            f"the network differs from onnxruntime by {error:.2g} (relative L2; the limit is "
            f"{tolerance:g}), although each kernel passed its own check. It may need a wider "
            "precision, or sample inputs like its real ones"
        )
    return error, ""


def _by_measuring(
    network: Network,
    tasks: Sequence[Task],
    spaces: Mapping[Definition, Space],
    machine: Machine,
    workers: Workers,
    log: Log,
    options: Options,
) -> _Outcome:
    program, target = network.program, machine.target
    cold = 2 * sum(weight.nbytes for weight in program.constants.values()) > target.l2_bytes
    until = options.time_limit - min(_CLOSING_SECONDS, options.time_limit / 10)
    earlier = network_choice(log, program, spaces, target)
    optional = optional_tasks(program)
    every = {
        **spaces,
        **{t.definition: Space(t.definition, target, chained=True) for t in optional},
    }
    fusions = {task.key: parts for task, parts in optional.items()}
    tuner = Tuner([*tasks, *optional], every, workers, log, options, cold=cold, fusions=fusions)
    with closing(tuner):
        spent = min(options.elapsed, until)
        searched = options.trial_limit * _SEARCH_SHARE
        tuner.search(
            math.ceil(searched) if options.trials else searched,
            spent + (until - spent) * _SEARCH_SHARE,
        )
        tuner.stage = "choosing inside the network"
        start = earlier or choose(log, program, spaces, target, tuner.guess)
        inside = NetworkTuner(tuner, program, start, network.samples)
        inside.improve(options.trial_limit, until)
        workers.abandon()
        chosen = inside.chosen
        defaults = {definition: space.candidate() for definition, space in every.items()}
        untuned = Choice(tuple(defaults[call.definition] for call in program.calls))
        times = inside.times([chosen, untuned], 21) or inside.times([chosen], 21) or []
        outputs = None if machine.has_gpu else inside.outputs()
    after, before, *_ = [*map(statistics.median, times), None, None]
    if times:
        log.append(record_of(program, target, chosen, times[0]))
    launches = plan_of(program, target, *chosen).launches
    used, weights = {x.definition: x for x in launches}, Counter(x.definition for x in launches)
    reports = []
    for task in (task for task in tuner.tasks if task.definition in used):
        alone = {r.kernel: r.latency_us for r in log.trials[task.key] if counts(r, log, target)}
        first, last = defaults[task.definition], used[task.definition]
        latencies = alone.get(first.spec.digest), alone.get(last.spec.digest)
        weight = weights[task.definition]
        reports.append(TaskReport(task.name, weight, len(alone), *latencies, str(last.schedule)))
    return _Outcome(chosen, tuple(reports), tuner.history, before, after, outputs)


def _by_predicting(
    network: Network,
    tasks: Sequence[Task],
    spaces: Mapping[Definition, Space],
    machine: Machine,
    workers: Workers,
    log: Log,
    options: Options,
) -> _Outcome:
    predictor = Predictor(machine, workers, log, options)
    found = dict(zip(tasks, predictor.choose(tasks, spaces), strict=True))
    tried = Counter(trial.task for trial in predictor.history)
    reports = tuple(
        TaskReport(
            t.name, t.weight, tried[t.name], p.default_us, p.predicted_us, str(p.candidate.schedule)
        )
        for t, p in found.items()
    )
    best = {task.definition: prediction.candidate for task, prediction in found.items()}
    return _Outcome(
        Choice(tuple(best[call.definition] for call in network.program.calls)),
        reports,
        predictor.history,
        sum(task.weight * prediction.default_us for task, prediction in found.items()),
        sum(task.weight * prediction.predicted_us for task, prediction in found.items()),
    )
