"""Tuning records: what became of a kernel, and what was chosen inside a network."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ansorlite.ir.definition import Definition
from ansorlite.plan.graph_branches import checked_tracks
from ansorlite.plan.launching import LaunchFlags
from ansorlite.plan.schedule import Schedule

_FLUSHED = "alone, cache flushed"

OUTCOMES = ("ok", "compile_error", "too_large", "wrong", "crash", "timeout")


def spread_of(times: Sequence[float]) -> float | None:
    """Half the distance between the quartiles."""
    if len(times) < 2:
        return None
    low, _, high = statistics.quantiles(times, method="inclusive")
    return (high - low) / 2


@dataclass(frozen=True)
class Record:
    """What became of one kernel on a GPU, when it ran alone."""

    definition: Definition
    schedule: Schedule
    gpu: str
    toolchain: str
    #: The digest of the kernel's source and launch settings.
    kernel: str
    outcome: str
    times_us: tuple[float, ...] = ()
    message: str = ""
    #: Whether every launch found all its inputs outside the cache.
    flushed: bool = False
    #: The `name` and `arguments` of the registered workload that made the task, in JSON.
    workload: str = ""

    @property
    def title(self) -> str:
        """The workload as a call, or else the task's key and what it gives."""
        if not self.workload:
            y = self.definition.outputs[0]
            return f"{self.definition.key} {y.dtype}[{', '.join(map(str, y.shape))}]"
        call = json.loads(self.workload)
        return f"{call['name']}({', '.join(f'{k}={v!r}' for k, v in call['arguments'].items())})"

    @property
    def timed(self) -> str:
        return _FLUSHED if self.flushed else "alone"

    @property
    def latency_us(self) -> float | None:
        return statistics.median(self.times_us) if self.outcome == "ok" else None

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": "trial",
            "task": self.definition.key,
            "gpu": self.gpu,
            "toolchain": self.toolchain,
            **self.schedule.to_json(),
            "kernel": self.kernel,
            "outcome": self.outcome,
            "timed": self.timed,
            "times_us": self.times_us,
            "message": self.message,
            **({"workload": json.loads(self.workload)} if self.workload else {}),
            "definition": self.definition.as_json,
        }


@dataclass(frozen=True)
class NetworkRecord:
    """The schedule of each call that was chosen inside a network, and that network's times."""

    #: The digest of the network's structure, shapes and precision.
    network: str
    gpu: str
    toolchain: str
    schedules: tuple[Schedule, ...]
    kernels: tuple[str, ...]
    times_us: tuple[float, ...]
    flags: tuple[LaunchFlags, ...]
    #: The calls whose kernels also do the work of the call that feeds them.
    fused: tuple[int, ...] = ()
    tracks: int = 1
    timed: ClassVar[str] = "in network"

    def to_json(self) -> dict[str, Any]:
        calls = zip(self.schedules, self.kernels, strict=True)
        return {
            "kind": "network",
            "network": self.network,
            "gpu": self.gpu,
            "toolchain": self.toolchain,
            "timed": self.timed,
            "times_us": self.times_us,
            "calls": [{**schedule.to_json(), "kernel": kernel} for schedule, kernel in calls],
            "fused": self.fused,
            "tracks": self.tracks,
            **{
                name: [number for number, flags in enumerate(self.flags) if getattr(flags, name)]
                for name in LaunchFlags._fields
            },
        }


@dataclass(frozen=True)
class PrecisionRecord:
    """The nodes of a network that were kept in fp32, since fp16 could not hold their samples."""

    #: The digest of the network before they were.
    network: str
    #: Each node's name, and the cause.
    widened: tuple[tuple[str, str], ...]

    def to_json(self) -> dict[str, Any]:
        return {"kind": "precision", "network": self.network, "fp32": dict(self.widened)}


AnyRecord = Record | NetworkRecord | PrecisionRecord


def from_json(data: dict[str, Any], definitions: dict[str, Definition]) -> AnyRecord:
    """`definitions` keeps those that have been decoded, by their keys."""
    if data["kind"] == "precision":
        nodes = tuple((node, str(cause)) for node, cause in data["fp32"].items())
        return PrecisionRecord(_text(data["network"]), nodes)
    if not all(type(time) in (int, float) for time in data["times_us"]):
        raise ValueError("its times are not numbers")
    times = tuple(float(time) for time in data["times_us"])
    if not all(0 < time < math.inf for time in times) or (
        data.get("outcome", "ok") == "ok"
    ) != bool(times):
        raise ValueError(f"{list(times)} are not the times of such a record")
    gpu, toolchain = _text(data["gpu"]), _text(data["toolchain"])
    if data["kind"] == "network":
        schedules = tuple(Schedule.from_json(call) for call in data["calls"])
        kernels = tuple(_text(call["kernel"]) for call in data["calls"])
        fused = tuple(map(int, data.get("fused", ())))
        flagged = [set(map(int, data.get(name, ()))) for name in LaunchFlags._fields]
        flags = tuple(LaunchFlags(*(n in calls for calls in flagged)) for n in range(len(kernels)))
        tracks = checked_tracks(data.get("tracks", 1))
        where = _text(data["network"]), gpu, toolchain
        return NetworkRecord(*where, schedules, kernels, times, flags, fused, tracks)
    if data["kind"] != "trial" or data.get("timed", "alone") not in ("alone", _FLUSHED):
        raise ValueError("it is no known kind of record")
    if data["outcome"] not in OUTCOMES:
        raise ValueError(f"{data['outcome']!r} is not an outcome")
    if data["task"] not in definitions:
        definition = Definition.from_json(data["definition"])
        if definition.key != data["task"]:
            raise ValueError("the definition does not match the task's key")
        definitions[definition.key] = definition
    return Record(
        definitions[data["task"]],
        Schedule.from_json(data),
        gpu,
        toolchain,
        _text(data["kernel"]),
        data["outcome"],
        times,
        str(data["message"]),
        data.get("timed") == _FLUSHED,
        _workload(data["workload"]) if "workload" in data else "",
    )


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable() or "\ufffd" in value:
        raise ValueError(f"{value!r} is not a name")
    return value


def _workload(call: Any) -> str:
    arguments = {_text(name): value for name, value in call["arguments"].items()}
    return json.dumps({"name": _text(call["name"]), "arguments": arguments})
