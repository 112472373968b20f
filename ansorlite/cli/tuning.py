"""What `ansorlite tune` does with one operator, or with some networks."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ansorlite.cli import arguments, display, outputs
from ansorlite.cli.networks import NamedNetwork
from ansorlite.compiler.importing import Fused
from ansorlite.compiler.network import Network, open_network
from ansorlite.compiler.partitioning import Parts
from ansorlite.errors import Error
from ansorlite.inspection.profile import Profile
from ansorlite.inspection.report import Report, Status, TaskReport
from ansorlite.ir import dtypes
from ansorlite.model.kernel import Kernel
from ansorlite.model.model import Model
from ansorlite.search import driver
from ansorlite.search.settings import Settings
from ansorlite.tasks.networks import NETWORKS
from ansorlite.tasks.task import Task
from ansorlite.tasks.workloads import WORKLOADS, workload

if TYPE_CHECKING:  # Importing matplotlib is slow, and wants a cache in the home folder.
    from ansorlite.inspection.page import Tuned

#: Prints the results, as JSON or not; and the signal that cut the run short, if one did.
Outcome = tuple[Callable[[bool], None], int | None]


@dataclass(frozen=True)
class Request:
    names: Sequence[str]
    inputs: list[str] | None
    shapes: list[str]
    precision: str | None
    output: str | None
    keep_fp32: list[str] | None
    state: str | dict[str, str] | None
    report: Path | None
    providers: tuple[str, ...] | None


class Curve(list[tuple[float, float]]):
    """Listens to a run's progress, and keeps each moment at which its measured latency changed."""

    def __init__(self, progress: Callable[[Status], None] | None) -> None:
        self._progress = progress

    def __call__(self, status: Status) -> None:
        is_sum = status.measured and status.stage != driver.CHECKING
        if is_sum and status.latency_us and (not self or self[-1][1] != status.latency_us):
            self.append((status.seconds, status.latency_us))
        if self._progress is not None:
            self._progress(status)


def tune(request: Request, settings: Settings, curve: Curve) -> Outcome:
    """`curve` listens to the progress of the run."""
    if not any(name in WORKLOADS and not os.path.isfile(name) for name in request.names):
        request = replace(request, names=list(map(_known_as, request.names)))
        return _networks(request, settings, curve)
    if len(request.names) > 1 or request.inputs or request.keep_fp32 or request.state:
        raise Error(
            "an operator is tuned on its own, with --shape but no --inputs, --keep-fp32 or --state"
        )
    return _operator(request, settings, curve)


def _write_report(path: Path, tuned: Sequence[Tuned], curve: Curve) -> None:
    from ansorlite.inspection.page import page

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


def _operator(request: Request, settings: Settings, curve: Curve) -> Outcome:
    task, path = _task(request), Path(request.output) if request.output else None
    if request.output and request.output.endswith(os.sep):
        raise Error(f"an operator is saved as one file; name one, not the folder {request.output}")
    _claims(request, settings, ()).add_outputs(path)
    outcome = driver.tune(lambda: [task], settings)
    with outcome.run.database.log.rescuing():
        (kernel,), stop = cast(list[Kernel], outcome.drafts()), outcome.signal
        if path is not None and kernel.package.plan.calls_libraries:
            warnings.warn(f"{kernel.schedule} won, so there is no kernel to save", stacklevel=1)
            path = None
        if path is not None:
            kernel.export(path)
        if request.report is not None:
            _write_report(request.report, [_as_tuned(task, kernel, outcome)], curve)
    figures = "schedule", "latency_us", "spread_us", "predicted_us"
    result = {
        "task": task.name,
        "target": outcome.machine.target.name,
        "measured": outcome.measured,
        **{name: getattr(kernel, name) for name in figures},
        "seconds": outcome.run.elapsed,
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


def _as_tuned(task: Task, kernel: Kernel, outcome: driver.Outcome) -> Tuned:
    """An operator, as a network of one task."""
    from ansorlite.inspection.page import Tuned

    plan, history = kernel.package.plan, tuple(kernel.history)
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
        outcome.measured,
        (row,),
        history,
        outcome.run.elapsed,
        after_us=after,
        after_spread_us=spread,
        error_note="an operator is checked against its definition",
    )
    return Tuned(task.name, report, plan.target, plan.launches)


def _networks(request: Request, settings: Settings, curve: Curve) -> Outcome:
    named, subjects = list(map(NamedNetwork, request.names)), list[Fused | Parts]()
    destinations = _destinations(request, settings, named)

    def read() -> list[Fused | Parts]:
        subjects.extend(_subject(network, request) for network in named)
        return subjects

    outcome = driver.tune(read, settings)
    with outcome.run.database.log.rescuing():
        models, stop = cast(list[Model], outcome.drafts()), outcome.signal
        paths = [place.save(model) for place, model in zip(destinations, models, strict=True)]
    if request.report is not None:
        from ansorlite.inspection.page import Tuned

        traces, target = outcome.machine.has_gpu and stop is None, outcome.machine.target
        tuned = [
            Tuned(
                name,
                model.report,
                target,
                [x for package in model.executable.packages for x in package.plan.at().launches],
                _profile(model, whole.network) if traces else None,
            )
            for name, model, whole in zip(request.names, models, subjects, strict=True)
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
            if request.providers or settings.vendor:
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


def _subject(named: NamedNetwork, request: Request) -> Fused | Parts:
    try:
        opened = open_network(
            named.source,
            named.read_inputs(request.inputs),
            named.read_shapes(request.shapes),
            request.precision,
            keep_fp32=request.keep_fp32,
            providers=request.providers,
            state=request.state,
        )
        return driver.subject_of(opened)
    except Error as error:
        if len(request.names) == 1:
            raise
        raise type(error)(f"{named.name}: {error}") from error


def _destinations(
    request: Request, settings: Settings, named: Sequence[NamedNetwork]
) -> list[outputs.Destination]:
    claims, output = _claims(request, settings, named), request.output
    if output and len(named) > 1:
        output += os.sep
    return [outputs.Destination(network, output, claims, tunes=True) for network in named]


def _claims(request: Request, settings: Settings, named: Sequence[NamedNetwork]) -> outputs.Claims:
    """The files that the run reads and writes. --load-log may name the log itself."""
    read = [path for network in named for path in network.paths]
    claims = outputs.Claims([*read, cast(Path | None, settings.cost_model)], request.inputs)
    claims.add_log(cast(Path | None, settings.log))
    claims.add(cast(Path | None, settings.load_log))
    claims.add_outputs(request.report)
    return claims
