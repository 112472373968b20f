"""Tuning records: what became of a kernel, and what was chosen inside a network."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from typing import Any, ClassVar

from ansorlite.ir.definition import Definition
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.tracks import checked_tracks

_FLUSHED = "alone, cache flushed"

OUTCOMES = ("ok", "compile_error", "too_large", "wrong", "crash", "timeout")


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
        }


def from_json(data: dict[str, Any], definitions: dict[str, Definition]) -> Record | NetworkRecord:
    """`definitions` keeps those that have been decoded, by their keys."""
    times = tuple(float(time) for time in data["times_us"])
    if not all(0 < time < math.inf for time in times) or (
        data.get("outcome", "ok") == "ok"
    ) != bool(times):
        raise ValueError(f"{list(times)} are not the times of such a record")
    gpu, toolchain = str(data["gpu"]), str(data["toolchain"])
    if data["kind"] == "network":
        schedules = tuple(Schedule.from_json(call) for call in data["calls"])
        kernels = tuple(str(call["kernel"]) for call in data["calls"])
        fused, tracks = (
            tuple(map(int, data.get("fused", ()))),
            checked_tracks(data.get("tracks", 1)),
        )
        network = str(data["network"])
        return NetworkRecord(network, gpu, toolchain, schedules, kernels, times, fused, tracks)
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
        str(data["kernel"]),
        data["outcome"],
        times,
        str(data["message"]),
        data.get("timed") == _FLUSHED,
    )
