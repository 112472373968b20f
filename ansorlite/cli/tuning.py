"""What `ansorlite tune` does with one operator, or with some networks."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ansorlite.cli import arguments, display, outputs
from ansorlite.cli.networks import NamedNetwork
from ansorlite.compiler.division import Division, divide
from ansorlite.compiler.kernel import Kernel
from ansorlite.compiler.machine import Machine
from ansorlite.compiler.model import Model
from ansorlite.compiler.network import Network, open_network
from ansorlite.compiler.profile import Profile
from ansorlite.compiler.report import Report, Status, TaskReport
from ansorlite.errors import Error, Interrupted
from ansorlite.ir import dtypes
from ansorlite.plan.log import Log
from ansorlite.search import signals
from ansorlite.search.options import Options
from ansorlite.search.single import schedule_all
from ansorlite.search.site import site_for
from ansorlite.search.whole import CHECKING, log_for, tune_together
from ansorlite.tasks.networks import NETWORKS
from ansorlite.tasks.task import Task
from ansorlite.tasks.workloads import WORKLOADS, workload

if TYPE_CHECKING:  # Importing matplotlib is slow, and wants a cache in the home folder.
    from ansorlite.cli.page import Tuned

#: Prints the results, as JSON or not; and the signal that cut the run short, if one did.
Outcome = tuple[Callable[[bool], None], int | None]


@dataclass(frozen=True)
class Request:
    names: Sequence[str]
    inputs: list[str] | None
    shapes: list[str]
    precision: str | None
    log: Path | None
    load_log: Path | None
    cost_model: Path | None
    flush_cache: bool
    output: str | None
    device: str | None
    target: str | None
    address: str | None
    keep_fp32: list[str] | None
    report: Path | None
    providers: tuple[str, ...] | None
    vendor: bool


class _Curve(list[tuple[float, float]]):
    """Listens to a run's progress, and keeps each moment at which its measured latency changed."""

    def __init__(self, progress: Callable[[Status], None] | None) -> None:
        self._progress = progress

    def __call__(self, status: Status) -> None:
        is_sum = status.measured and status.stage != CHECKING
        if is_sum and status.latency_us and (not self or self[-1][1] != status.latency_us):
            self.append((status.seconds, status.latency_us))
        if self._progress is not None:
            self._progress(status)


def tune(request: Request, options: Options) -> Outcome:
    options = replace(options, progress=(curve := _Curve(options.progress)))
    if not any(name in WORKLOADS and not os.path.isfile(name) for name in request.names):
        request = replace(request, names=list(map(_known_as, request.names)))
        return _networks(request, options, curve)
    if len(request.names) > 1 or request.inputs or request.keep_fp32:
        raise Error("an operator is tuned on its own, with --shape but no --inputs or --keep-fp32")
    return _operator(request, options, curve)


def _write_report(path: Path, tuned: Sequence[Tuned], curve: _Curve) -> None:
    from ansorlite.cli.page import page

    text = page(tuned, curve)
    with outputs.writing(path) as file:
        file.write(text.encode())


def _known_as(name: str) -> str:
    """TVM's scripts write resnet-50 or resnet_50."""
    plain = str.maketrans("", "", "-_")
    alike = (known for known in NETWORKS if known.translate(plain) == name.translate(plain))
    return name if os.path.exists(name) else next(alike, name)


def _task(request: Request) -> Task:
    (name,), given = request.names, arguments.read_arguments(request.shapes)
    if precision := dtypes.checked_precision(request.precision):
        given["dtype"] = dtypes.PRECISIONS[precision]
    try:
        task = workload(name, given)
    except Error as error:
        raise Error(f"{error}. Sizes are given as --shape NAME=SIZE") from error
    if precision == "tf32":  # No argument of a workload says that.
        return Task(replace(task.definition, precision=precision), task.name)
    return task


def _operator(request: Request, options: Options, curve: _Curve) -> Outcome:
    task, path, stop = _task(request), Path(request.output) if request.output else None, None
    if request.output and request.output.endswith(os.sep):
        raise Error(f"an operator is saved as one file; name one, not the folder {request.output}")
    _claims(request, ()).add_outputs(path)
    log = Log(
        request.log,
        flushed=request.flush_cache,
        vendor=request.vendor,
        tasks={task.key},
        earlier=request.load_log,
    )
    with site_for(request.device, request.target, request.address) as site:
        try:
            (kernel,) = schedule_all([task], site, log, options)
        except Interrupted as interrupted:
            if (kernel := interrupted.result) is None:
                raise
            stop = signals.received()
    if path is not None and kernel._launch.schedule.is_library:
        warnings.warn(f"{kernel.schedule} won, so there is no kernel to save", stacklevel=1)
        path = None
    if path is not None:
        kernel.export(path)
    if request.report is not None:
        _write_report(request.report, [_as_tuned(task, kernel, site.measures, options)], curve)
    figures = "schedule", "latency_us", "spread_us", "predicted_us"
    result = {
        "task": task.name,
        "target": site.machine.target.name,
        "measured": site.measures,
        **{name: getattr(kernel, name) for name in figures},
        "seconds": options.elapsed,
        "interrupted": stop is not None,
        "saved": path and str(path),
        "history": list(map(asdict, kernel.history)),
    }

    def show(as_json: bool) -> None:
        if as_json:
            return display.show_json(result)
        display.show_kernel(result, kernel.history)
        if path is not None:
            display.say(f"Saved {path}")

    return show, stop


def _as_tuned(task: Task, kernel: Kernel, measured: bool, options: Options) -> Tuned:
    """An operator, as a network of one task."""
    from ansorlite.cli.page import Tuned

    plan, history = kernel._package.plan, tuple(kernel.history)
    after, spread = kernel.latency_us or kernel.predicted_us, kernel.spread_us
    row = TaskReport(
        task.name,
        1,
        len(history),
        None,
        after,
        kernel.schedule,
        after_spread_us=spread,
        key=task.key,
    )
    report = Report(
        plan.target.name,
        measured,
        (row,),
        history,
        options.elapsed,
        after_us=after,
        after_spread_us=spread,
        error_note="an operator is checked against its definition",
    )
    return Tuned(task.name, report, plan.target, plan.launches)


def _networks(request: Request, options: Options, curve: _Curve) -> Outcome:
    named, stop = list(map(NamedNetwork, request.names)), None
    destinations = _destinations(request, named)
    with site_for(request.device, request.target, request.address) as site:
        options.tell("reading the network")
        opened = [_opened(network, request, site.machine) for network in named]
        log = log_for(opened, request.log, request.load_log, request.flush_cache, request.vendor)
        try:
            models = tune_together(opened, site, log, options)
        except Interrupted as interrupted:
            if not (models := interrupted._unfinished()):
                raise
            stop = signals.received()
        paths = [place.save(model) for place, model in zip(destinations, models, strict=True)]
    if request.report is not None:
        from ansorlite.cli.page import Tuned

        traces, target = site.machine.has_gpu and stop is None, site.machine.target
        tuned = [
            Tuned(
                name,
                model.report,
                target,
                [x for package in model._packages for x in package.plan.at().launches],
                _profile(model, whole.network) if traces else None,
            )
            for name, model, whole in zip(request.names, models, opened, strict=True)
            if model.report
        ]
        if tuned:
            _write_report(request.report, tuned, curve)
        else:
            warnings.warn("nothing was tuned, so there is no report", stacklevel=1)
    rows = list(zip(request.names, models, paths, strict=True))

    def show(as_json: bool) -> None:
        if stop is not None:
            print("Stopped early; the best so far is saved.", file=sys.stderr)
        if as_json:
            history = next((model.report.history for model in models if model.report), ())
            common = {"interrupted": stop is not None, "history": list(map(asdict, history))}
            return display.show_json({"networks": [_as_json(*row) for row in rows], **common})
        for name, model, path in rows:
            if len(rows) > 1:
                display.say(f"\n{name}")
            if model.report:
                display.show_report(model.report)
            if request.providers or request.vendor:
                display.show_coverage(model.coverage)
            display.say(f"Saved {path}")

    return show, stop


def _profile(model: Model, network: Network) -> Profile | None:
    try:
        return model.profile(None if network.has_ranges else network.given)
    except Error as error:
        warnings.warn(f"the report has no trace of a run: {error}", stacklevel=1)
        return None


def _as_json(name: str, model: Model, path: Path) -> dict[str, Any]:
    figures = asdict(replace(model.report, history=())) if model.report else {}
    figures.pop("history", None)
    coverage = list(map(asdict, model.coverage))
    return {"network": name, "saved": str(path), **figures, "coverage": coverage}


def _opened(named: NamedNetwork, request: Request, machine: Machine) -> Division:
    try:
        opened = open_network(
            named.source,
            named.read_inputs(request.inputs),
            named.read_shapes(request.shapes),
            request.precision,
            keep_fp32=request.keep_fp32,
            providers=request.providers,
        )
        network = divide(opened, machine)
        _ = [part.program for part in network.tunable]
    except Error as error:
        if len(request.names) == 1:
            raise
        raise type(error)(f"{named.name}: {error}") from error
    return network


def _destinations(request: Request, named: Sequence[NamedNetwork]) -> list[outputs.Destination]:
    claims, output = _claims(request, named), request.output
    if output and len(named) > 1:
        output += os.sep
    return [outputs.Destination(network, output, claims, tunes=True) for network in named]


def _claims(request: Request, named: Sequence[NamedNetwork]) -> outputs.Claims:
    """All that the run reads, its log and its report. --load-log may name the log itself."""
    read = [path for network in named for path in network.paths]
    claims = outputs.Claims([*read, request.cost_model], request.inputs)
    claims.add_log(request.log)
    claims.add(request.load_log)
    claims.add_outputs(request.report)
    return claims
