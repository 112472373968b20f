"""Where a network's time goes, launch by launch."""

from __future__ import annotations

import csv
import io
import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch

from ansorlite.errors import Error
from ansorlite.inspection.text import csv_cell, html_table, html_text
from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import Reduce
from ansorlite.ir.extents import own_sizes
from ansorlite.ir.index import highest
from ansorlite.ir.node import walk
from ansorlite.ir.structure import contraction, loads_in, span
from ansorlite.ir.tensor import Tensor
from ansorlite.measure import timeline
from ansorlite.measure.samples import network_inputs
from ansorlite.measure.timing import affordable_rounds, time_us
from ansorlite.plan.plan import Launch
from ansorlite.plan.records import spread_of
from ansorlite.plan.target import Target
from ansorlite.runtime import calling
from ansorlite.runtime.archive import Package
from ansorlite.runtime.device import launched_tiles
from ansorlite.runtime.executables import Engines, Planned
from ansorlite.runtime.frame import current_value
from ansorlite.runtime.machine import Machine
from ansorlite.runtime.sizes import sizes_for
from ansorlite.runtime.tensors import ready

#: Nominal TFLOP/s of one multiprocessor in fp32, without its tensor cores, by architecture.
_PLAIN_TFLOPS = {80: 0.18, 86: 0.43, 89: 0.65, 90: 0.51}
_ROUNDS, _ROUND_US = 21, 1000
_CLOSE = 0.05


@dataclass(frozen=True)
class Row:
    """One launch. What takes a GPU to know is None without one."""

    launch: int
    label: str
    nodes: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    schedule: str
    #: The graph branch that it runs on.
    track: int
    flops: int
    bytes: int
    #: None for a model that was built for the interpreter.
    registers: int | None
    #: Its part of the network's time, and half the distance between its quartiles.
    time_us: float | None = None
    spread_us: float | None = None
    share: float | None = None
    #: How long it worked, alone or beside others. The rates are over this time.
    busy_us: float | None = None
    tflops: float | None = None
    gb_per_s: float | None = None
    roofline: float | None = None
    #: When it was on the GPU in a typical run, waiting included.
    start_us: float | None = None
    end_us: float | None = None


@dataclass(frozen=True)
class Profile:
    target: str
    measured: bool
    kernels: tuple[Row, ...]
    #: A whole run, timed without tracing.
    latency_us: float | None = None
    spread_us: float | None = None
    #: When no kernel worked: between launches, and between runs.
    idle_us: float | None = None
    #: The kernels' times and `idle_us`, summed. It is never scaled to fit `latency_us`.
    accounted_us: float | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def to_csv(self) -> str:
        writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(field.name for field in fields(Row))
        for row in self.kernels:
            cells = (" | ".join(x) if isinstance(x, tuple) else x for x in asdict(row).values())
            writer.writerow(map(csv_cell, cells))
        return text.getvalue()

    def to_trace(self) -> str:
        """A typical run in Chrome's format. Launches that overlap get lines of their own."""
        if not self.measured:
            raise Error("a trace needs a GPU: nothing was measured")
        ends: dict[int, float] = {}
        events: list[dict[str, Any]] = []
        for row in self.kernels:
            if row.start_us is not None and row.end_us is not None:
                line = first = row.track * len(self.kernels)
                while ends.get(line, row.start_us) > row.start_us:
                    line += 1
                if line not in ends:
                    name = {"name": f"track {row.track}.{line - first}"}
                    events.append({"ph": "M", "name": "thread_name", "tid": line, "args": name})
                ends[line] = row.end_us
                times = {"ts": row.start_us, "dur": row.end_us - row.start_us}
                events.append(
                    {"ph": "X", "name": row.label, "tid": line, **times, "args": asdict(row)}
                )
        return json.dumps(
            {"traceEvents": [x | {"pid": 0} for x in events], "displayTimeUnit": "ns"}
        )

    def _table(self) -> tuple[list[str], list[list[str]]]:
        columns = {"MFLOP": ("flops", 1e-6, ".2f"), "MB": ("bytes", 1e-6, ".3f")}
        if self.measured:
            columns = {
                "us": ("time_us", 1, ".2f"),
                "spread": ("spread_us", 1, ".2f"),
                "share": ("share", 1, ".1%"),
                "TFLOP/s": ("tflops", 1, ".1f"),
                "GB/s": ("gb_per_s", 1, ".0f"),
                "roofline": ("roofline", 1, ".0%"),
            }
        columns["registers"] = "registers", 1, "d"
        rows = []
        for row in self.kernels:
            more = f" and {len(row.nodes) - 4} more" * (len(row.nodes) > 4)
            shapes = f"{', '.join(row.inputs)} -> {', '.join(row.outputs)}"
            rows.append([str(row.launch), row.label, ", ".join(row.nodes[:4]) + more, shapes])
            for name, unit, style in columns.values():
                value = getattr(row, name)
                rows[-1].append("-" if value is None else format(value * unit, style))
        return ["launch", "operators", "ONNX nodes", "shapes", *columns], rows

    def _summary(self) -> str:
        if self.latency_us is None or self.accounted_us is None:
            return f"Built for {self.target}. No GPU was used, so there are no times."
        text = (
            f"Measured on {self.target}: {self.latency_us:.2f} +-{self.spread_us:.2f} us a run. "
            f"The trace accounts for {self.accounted_us:.2f} us "
            f"({self.accounted_us / self.latency_us:.1%}), {self.idle_us:.2f} of them idle."
        )
        if abs(self.accounted_us / self.latency_us - 1) > _CLOSE:
            text += " Tracing, or other work on the GPU, has changed the times by more than 5%."
        return text

    def _repr_html_(self) -> str:
        return f"{html_table(*self._table())}<p>{html_text(self._summary())}</p>"


def profile(package: Package, machine: Machine, inputs: Mapping[str, Any] | None) -> Profile:
    plan = package.plan
    if plan.calls_libraries and machine.has_gpu:
        raise Error(
            "a model that calls cuBLAS or cuDNN cannot be profiled; compile it without vendor"
        )
    types = {name: plan.buffers[buffer].dtype for name, buffer in plan.inputs.items()}
    given = calling.tensors_for(types, network_inputs(plan) if inputs is None else inputs)
    sizes = sizes_for(plan, given)
    if inputs is not None and plan.size_rules.counts and machine.has_gpu:
        sizes |= _counted_sizes(Planned(package, machine), given)
    found = _profile(replace(package, plan=package.plan.at(sizes)), machine, given)
    numbers = (number for number, launch in enumerate(plan.launches) if launch.runs_at(sizes))
    rows = (replace(row, launch=n) for row, n in zip(found.kernels, numbers, strict=True))
    return replace(found, kernels=tuple(rows))


def _counted_sizes(planned: Planned, given: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """The sizes that data decide. At their bounds, a run may take a thousand times as long."""
    engine = Engines(planned.machine.device).in_phases(planned)
    engine.run(given, {})
    return engine.counted


def _profile(package: Package, machine: Machine, given: Mapping[str, torch.Tensor]) -> Profile:
    if not machine.has_gpu:
        return static_profile(package)
    planned = Planned(package, machine)
    engine = Engines(machine.device).of(planned)
    tensors = {name: ready(x, machine.device.where) for name, x in given.items()}
    tensors |= {f"{name} (output)": y for name, y in engine.run(tensors, {}).items()}  # Kept alive.
    run = engine.replay()
    with torch.cuda.device(machine.device.where):
        once = time_us([run], 2)[0][-1]
        repeats = affordable_rounds(max(min(round(_ROUND_US / once), 50), 5), once)
        latencies = time_us([run], affordable_rounds(_ROUNDS, repeats * once), repeats)[0]
        return timed_profile(package, latencies, timeline.record_trace(run, once))


def static_profile(package: Package) -> Profile:
    """A profile without times: what is known of each launch without running it."""
    plan, binaries = package.plan, package.binaries
    rows = (
        Row(
            number,
            launch.label,
            launch.nodes,
            tuple(map(_shape, launch.static_definition.inputs)),
            tuple(map(_shape, launch.static_definition.outputs)),
            str(launch.schedule),
            slot.track,
            launch.static_definition.flops,
            bytes_moved(launch.static_definition),
            getattr(binaries.get(launch.spec.digest), "registers", None),
        )
        for number, (launch, slot) in enumerate(zip(plan.launches, plan.slots, strict=True))
    )
    return Profile(plan.target.name, False, tuple(rows))


def timed_profile(
    package: Package, latencies_us: Sequence[float], trace: Sequence[Mapping[str, Any]]
) -> Profile:
    """`latencies_us` are of whole runs, and `trace` has the kernel events of others."""
    plan = package.plan
    looks = [
        (current_value(tiles), x.spec.grid[1], package.binaries[x.spec.digest].threads)
        for x in plan.launches
        for tiles in [launched_tiles(x.spec, own_sizes(x.bucket, {}) or {})]
    ]
    runs = sorted(timeline.replays(trace, looks, plan.slots), key=lambda run: run.period)
    if not runs:
        raise Error(
            "PyTorch's profiler saw no whole run of the model's kernels; it needs CUPTI, which "
            "another profiler may hold, or the driver may deny"
        )
    typical, idle = runs[(len(runs) - 1) // 2], statistics.median(run.idle for run in runs)
    times = {n: statistics.median(run.shares[n] for run in runs) for n in typical.events}
    accounted, rows = sum(times.values()) + idle, list(static_profile(package).kernels)
    for n, (start, end, _) in typical.events.items():
        row, busy = rows[n], statistics.median(run.busy[n] for run in runs)
        spread = spread_of([run.shares[n] for run in runs])
        row = replace(row, time_us=times[n], spread_us=spread, share=times[n] / accounted)
        rows[n] = row = replace(row, busy_us=busy, start_us=start, end_us=end)
        if busy:
            tflops, speed = row.flops / busy / 1e6, row.bytes / busy / 1e3
            reached = max(
                tflops / peak_tflops(plan.launches[n], plan.target), speed / plan.target.bandwidth
            )
            rows[n] = replace(row, tflops=tflops, gb_per_s=speed, roofline=reached)
    whole = statistics.median(latencies_us), spread_of(latencies_us), idle, accounted
    return Profile(plan.target.name, True, tuple(rows), *whole)


def _shape(tensor: Tensor) -> str:
    return f"{tensor.dtype}[{'x'.join(map(str, tensor.shape))}]"


def bytes_moved(definition: Definition) -> int:
    """Each element that is read or written, once. Of a table, only as many as are looked up."""
    loads = loads_in(*definition.formulas)
    counts = {y: highest(y.size) for y in definition.outputs}
    for x in definition.inputs:
        counts[x] = min(highest(x.size), sum(span(y.free) for y in loads if y.tensor is x))
    return sum(count * dtypes.ITEMSIZE[tensor.dtype] for tensor, count in counts.items())


def peak_tflops(launch: Launch, target: Target) -> float:
    """The TFLOP/s of the units that could do its products, even if its schedule uses others."""
    totals = (node for node in walk(*launch.definition.formulas) if isinstance(node, Reduce))
    kinds = {launch.definition.operand_type(x.dtype) for x in totals if contraction(x)}
    plain = target.multiprocessors * _PLAIN_TFLOPS.get(target.arch, _PLAIN_TFLOPS[90])
    in_fp32 = max(plain, target.tensor_core_rate("tf32") / 3)  # As three products in tf32.
    rates = (in_fp32 if kind == "float32" else target.tensor_core_rate(kind) for kind in kinds)
    return min(rates, default=plain)
