"""Tuning whole networks. Those that are tuned together share workers, tasks, log and budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

from ansorlite.compiler import verify
from ansorlite.compiler.choosing import choose, network_choice, record_of
from ansorlite.compiler.division import Division, divide
from ansorlite.compiler.model import Model
from ansorlite.compiler.network import Network, open_network
from ansorlite.compiler.report import Trial
from ansorlite.cost_model.features import features
from ansorlite.cost_model.model import OwnModel
from ansorlite.errors import Error, Interrupted, WrongAnswer
from ansorlite.frontend.files import Source
from ansorlite.frontend.functions import Operators
from ansorlite.ir.extents import highest_sizes
from ansorlite.measure.limits import Limits
from ansorlite.measure.samples import network_inputs
from ansorlite.measure.workers import Workers, hired
from ansorlite.plan.log import Log, PathLike
from ansorlite.runtime.foreign import providers_for
from ansorlite.runtime.tensors import Array, sizes_for
from ansorlite.search.drafts import Draft, Unfinished
from ansorlite.search.in_network import NetworkTuner
from ansorlite.search.options import ROUND, Options, opened_model
from ansorlite.search.predicted import Predictor
from ansorlite.search.progress import Listener, listening
from ansorlite.search.rivals import try_libraries
from ansorlite.search.run import Entry, Run
from ansorlite.search.signals import stoppable
from ansorlite.search.site import Site, site_for
from ansorlite.search.steered import PolicyMaker
from ansorlite.search.stops import stops_of
from ansorlite.search.tuner import Tuner
from ansorlite.sketches.space import OwnRule

CHECKING = "checking the network"
#: Of the budget; the rest is spent inside the networks. One with ranges has many sizes to visit.
_SEARCH_SHARE, _RANGED_SEARCH_SHARE = 0.72, 0.5
_CLOSING_SECONDS = 4.0  # Kept for building and checking each model.
_MOST_INTERPRETED_STEPS = 5000

_Joiner = Callable[[Iterable[Model]], list[Model]]


def tune_network(
    network: Source,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    inputs: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    outputs: Sequence[str] | None = None,
    keep_fp32: Sequence[str] | None = None,
    operators: Operators | None = None,
    fallback: str | None = None,
    providers: Sequence[str] | None = None,
    vendor: bool = False,
    log: PathLike | None = None,
    load_log: PathLike | None = None,
    seed: int = 0,
    task_scheduler: str = "gradient",
    early_stopping: int | None = None,
    trials_per_round: int = ROUND,
    flush_cache: bool = False,
    build_timeout: float = Limits.build_timeout,
    run_timeout: float = Limits.run_timeout,
    compiler_mb: float = Limits.compiler_mb,
    workspace_mb: float = Limits.workspace_mb,
    cost_model: PathLike | OwnModel | None = None,
    rules: Sequence[OwnRule] = (),
    policy: PolicyMaker | None = None,
    device: str | None = None,
    target: str | None = None,
    address: str | None = None,
    progress: Listener | bool | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Model:
    """Tune until `trials` new trials or `seconds` are spent (120 s if neither is given).

    The result is compared with onnxruntime, and `model.report` says what was found.
    """
    limits = Limits(build_timeout, run_timeout, compiler_mb, workspace_mb)
    options = Options(
        trials,
        seconds,
        seed,
        scheduler=task_scheduler,
        early_stopping=early_stopping,
        cost_model=opened_model(cost_model),
        limits=limits,
        trials_per_round=trials_per_round,
        rules=rules,
        policy=policy,
        on_trial=on_trial,
    )
    with stoppable(), site_for(device, target, address) as site, listening(progress) as heard:
        options = replace(options, progress=heard)
        options.tell("reading the network")
        others = providers_for(fallback, providers)
        opened = open_network(
            network, inputs, shapes, precision, outputs, keep_fp32, operators, others
        )
        whole = [divide(opened, site.machine)]
        records = log_for(whole, log, load_log, flush_cache, vendor)
        return tune_together(whole, site, records, options)[0]


def log_for(
    networks: Sequence[Division],
    log: PathLike | None,
    earlier: PathLike | None,
    flushed: bool,
    vendor: bool,
) -> Log:
    keys = {key for whole in networks for part in whole.tunable for key in part.program.task_keys}
    return Log(log, flushed=bool(flushed), vendor=vendor, tasks=keys, earlier=earlier)


def tune_together(
    networks: Sequence[Division], site: Site, log: Log, options: Options
) -> list[Model]:
    """A model for each network. A task that several of them have is tuned once."""

    def whole(parts: Iterable[Model]) -> list[Model]:
        made = iter(parts)
        return [n.model(site.machine, log, [next(made) for _ in n.tunable]) for n in networks]

    parts = [part for network in networks for part in network.tunable]
    return whole(_tune_parts(parts, site, log, options, whole) if parts else [])


def _tune_parts(
    networks: Sequence[Network], site: Site, log: Log, options: Options, whole: _Joiner
) -> list[Model]:
    run = Run(networks, site, log, options)
    site.prepare(log)
    side = ThreadPoolExecutor(1, "onnxruntime")
    try:
        options.tell("starting workers")
        with hired(site.machine.target, site.gpus, options.limits) as workers:
            run.binaries = workers.binaries
            expected = [side.submit(verify.reference_outputs, network) for network in networks]
            (_by_measuring if site.measures else _by_predicting)(run, workers)
        pairs = zip(run.entries, expected, strict=True)
        return [_finished(run, entry, reference.result) for entry, reference in pairs]
    except KeyboardInterrupt:
        raise _interrupted(run, whole) from None
    finally:
        side.shutdown(wait=False, cancel_futures=True)


def _by_measuring(run: Run, workers: Workers) -> None:
    options, log, target = run.options, run.log, workers.target
    programs = [entry.network.program for entry in run.entries]
    cold = any(2 * sum(w.nbytes for w in p.constants.values()) > target.l2_bytes for p in programs)
    until = options.time_limit - min(_CLOSING_SECONDS * len(programs), options.time_limit / 10)
    earlier = [network_choice(log, p, run.spaces_of(p), target) for p in programs]
    tasks = [*run.tasks, *run.optional]
    fusions = {task.key: parts for task, parts in run.optional.items()}
    tuner = Tuner(
        tasks, run.spaces, workers, log, options, cold=cold, fusions=fusions, mixes=run.mixes
    )
    run.history = tuner.history
    with closing(tuner):
        try_libraries(tuner)
        spent = min(options.elapsed, until)
        share = _RANGED_SEARCH_SHARE if run.mixes else _SEARCH_SHARE
        searched = options.trial_limit * share
        tuner.search(
            math.ceil(searched) if options.trials else searched,
            spent + (until - spent) * share,
        )
        for task in run.tasks:
            tuner.rescue(task)
        tuner.stage = "choosing inside the network"
        for number, (entry, program) in enumerate(zip(run.entries, programs, strict=True)):
            start = earlier[number]
            start = start or choose(log, program, run.spaces_of(program), target, tuner.guess)
            entry.chosen, left = run.within_limits(start), len(programs) - number
            trials = tuner.started + (options.trial_limit - tuner.started) / left
            now = options.elapsed
            inside = _improved(tuner, entry, trials, now + (until - now) / left)
            if left == 1:
                workers.abandon()
            if not run.site.machine.has_gpu:
                sampled = NetworkTuner(tuner, program, inside.chosen, entry.network.samples)
                entry.outputs = sampled.outputs()
            entry.after_us, entry.before_us = inside.against_defaults()
            if entry.after_us:
                log.append(record_of(program, target, inside.chosen, entry.after_us))
            entry.inside = None


def _improved(tuner: Tuner, entry: Entry, trials: float, until: float) -> NetworkTuner:
    """A network with ranges is timed at several sizes in turn, the highest last."""
    program = entry.network.program
    stops = stops_of(program, {key: x.best for key, x in tuner.scheduler.progress.items()})
    for number, (sizes, keys) in enumerate(stops):
        if number < len(stops) - 1 and tuner.options.elapsed > until:
            continue
        left = sum(len(stop.keys) + 1 for stop in stops[number:]) / (len(keys) + 1)
        assert entry.chosen is not None
        inputs = network_inputs(program.at(sizes)) if sizes else entry.network.samples
        inside = entry.inside = NetworkTuner(tuner, program, entry.chosen, inputs)
        now = tuner.options.elapsed
        more, seconds = (trials - tuner.started) / left, (until - now) / left
        inside.improve(keys, tuner.started + more, now + seconds)
        entry.chosen = inside.chosen
    return inside


def _by_predicting(run: Run, workers: Workers) -> None:
    predictor = Predictor(run.site.machine, workers, run.log, run.options)
    run.history, run.predictions = predictor.history, predictor.found
    predictor.choose(run.tasks, run.spaces)


def _finished(run: Run, entry: Entry, expected: Callable[[], Mapping[str, Array]]) -> Model:
    machine, latency = run.site.machine, run.report(entry).after_us
    run.options.tell(CHECKING, len(run.history), latency, measured=run.site.measures)
    model = Model(run.draft(entry).built(), machine)
    program = entry.network.program
    sizes = sizes_for(program, entry.network.samples)
    steps = (
        found.programs * (found.steps + 1)
        for call, chosen in zip(program.calls, run.choice(entry).candidates, strict=True)
        if call.runs_at(sizes)
        for found in [features(chosen.nest)]
    )
    error, note = None, "the whole network is too large to run in the interpreter"
    got = entry.outputs
    if got is None and (machine.has_gpu or sum(steps) <= _MOST_INTERPRETED_STEPS):
        got = model.run(entry.network.samples)
    if got is not None:
        error, note = _checked(got, expected, verify.tolerance(entry.network))
    model.report = replace(run.report(entry), error=error, error_note=note)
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


def _interrupted(run: Run, whole: _Joiner) -> Interrupted:
    """The best so far, without compiling, timing or checking anything more."""
    if not run.history:
        return Interrupted()
    for entry in run.entries:
        if (inside := entry.inside) is not None:
            program, target = entry.network.program, run.site.machine.target
            entry.chosen = inside.chosen
            if inside.times_us and inside.sizes == highest_sizes(program.symbols):
                entry.after_us = inside.times_us
                run.log.append(record_of(program, target, inside.chosen, entry.after_us))
    drafts = [run.draft(entry) for entry in run.entries]
    reports = [replace(run.report(e), error_note="the run was interrupted") for e in run.entries]

    def models(make: Callable[[Draft], Model]) -> list[Model]:
        parts = list(map(make, drafts))
        for part, report in zip(parts, reports, strict=True):
            part.report = report
        return whole(parts)

    return Interrupted(
        lambda: models(lambda draft: Model(draft.built(), draft.machine))[0],
        lambda: models(Unfinished),
    )
