"""What `ansorlite tune` does with one operator, or with some networks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ansorlite.cli import arguments, display
from ansorlite.compiler.network import Network, open_network
from ansorlite.compiler.report import Report
from ansorlite.errors import Error, Interrupted
from ansorlite.ir import dtypes
from ansorlite.plan.log import Log
from ansorlite.runtime import archive
from ansorlite.search import stopping
from ansorlite.search.options import Options
from ansorlite.search.single import schedule_all
from ansorlite.search.site import site_for
from ansorlite.search.whole import log_for, tune_together
from ansorlite.tasks.networks import NETWORKS
from ansorlite.tasks.task import Task
from ansorlite.tasks.workloads import WORKLOADS, workload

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
    flush_cache: bool
    output: Path | None
    device: str | None
    target: str | None
    address: str | None


def tune(request: Request, options: Options) -> Outcome:
    if not any(name in WORKLOADS and not os.path.isfile(name) for name in request.names):
        return _networks(replace(request, names=list(map(_known_as, request.names))), options)
    if len(request.names) > 1 or request.inputs:
        raise Error("an operator is tuned on its own, and takes --shape but no --inputs")
    return _operator(request, options)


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


def _operator(request: Request, options: Options) -> Outcome:
    task, path, stop = _task(request), request.output, None
    _check_outputs([path] if path else [], request)
    log = Log(request.log, flushed=request.flush_cache, tasks={task.key}, earlier=request.load_log)
    with site_for(request.device, request.target, request.address) as site:
        try:
            (kernel,) = schedule_all([task], site, log, options)
        except Interrupted as interrupted:
            if (kernel := interrupted.result) is None:
                raise
            stop = stopping.received()
    if path is not None:
        with arguments.writing(path) as file:
            file.write(kernel.source.encode())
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
            display.console().print(f"Saved {path}")

    return show, stop


def _networks(request: Request, options: Options) -> Outcome:
    paths, stop = _model_paths(request), None
    _check_outputs(paths, request)
    savers: list[tuple[Callable[[Path], None], Any]]
    with site_for(request.device, request.target, request.address) as site:
        options.tell("reading the network")
        opened = [_opened(name, request) for name in request.names]
        log = log_for(opened, request.log, request.load_log, request.flush_cache)
        try:
            savers = [(m.save, m.report) for m in tune_together(opened, site, log, options)]
        except Interrupted as interrupted:
            if not interrupted.unfinished:
                raise
            stop = stopping.received()
            savers = [(partial(archive.save, d.as_it_is()), r) for d, r in interrupted.unfinished]
    for (save, _), path in zip(savers, paths, strict=True):
        save(path)
    reports: list[Report] = [report for _, report in savers]
    rows = list(zip(request.names, reports, paths, strict=True))

    def show(as_json: bool) -> None:
        if stop is not None:
            print("Stopped early; the best so far is saved.", file=sys.stderr)
        if as_json:
            common = {"interrupted": stop is not None, "history": asdict(reports[0])["history"]}
            return display.show_json({"networks": [_as_json(*row) for row in rows], **common})
        for name, report, path in rows:
            if len(rows) > 1:
                display.console().print(f"\n{name}")
            display.show_report(report)
            display.console().print(f"Saved {path}")

    return show, stop


def _as_json(name: str, report: Report, path: Path) -> dict[str, Any]:
    figures = asdict(replace(report, history=()))
    del figures["history"]
    return {"network": name, "saved": str(path), **figures}


def _opened(name: str, request: Request) -> Network:
    shapes = arguments.read_shapes(request.shapes)
    try:
        inputs = arguments.read_inputs(request.inputs, arguments.input_names(name))
        network = open_network(name, inputs, shapes, request.precision)
        _ = network.program
    except Error as error:
        if len(request.names) == 1:
            raise
        raise type(error)(f"{name}: {error}") from error
    return network


def _model_paths(request: Request) -> list[Path]:
    own = list(map(arguments.model_path, request.names))
    if len(own) == 1:
        return [request.output or own[0]]
    if request.output is not None and not request.output.is_dir():
        raise Error(f"with several networks --output is a folder, and {request.output} is none")
    if len(set(own)) < len(own):
        raise Error("two of the networks would be saved under one name; rename one of the files")
    return [(request.output or Path()) / path for path in own]


def _check_outputs(paths: Sequence[Path], request: Request) -> None:
    read = {Path(p).resolve() for p in (request.log, request.load_log, *request.names) if p}
    for path in paths:
        arguments.check_folder(path)
        if path.resolve() in read:
            raise Error(f"--output would overwrite {path}, which this run uses; name another file")
