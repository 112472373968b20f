"""Tuning records, and the append-only JSON Lines log that keeps them."""

from __future__ import annotations

import json
import math
import os
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from ansorlite.errors import Error, expect
from ansorlite.ir.definition import Definition
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.tracks import MOST_TRACKS

FORMAT = 1
_MARK = "ansorlite"
_OPENING = f'{{"{_MARK}":'
_FLUSHED = "alone, cache flushed"

OUTCOMES = ("ok", "compile_error", "too_large", "wrong", "crash", "timeout")

PathLike: TypeAlias = "str | os.PathLike[str]"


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
            "timed": _FLUSHED if self.flushed else "alone",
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

    def to_json(self) -> dict[str, Any]:
        calls = zip(self.schedules, self.kernels, strict=True)
        return {
            "kind": "network",
            "network": self.network,
            "gpu": self.gpu,
            "toolchain": self.toolchain,
            "timed": "in network",
            "times_us": self.times_us,
            "calls": [{**schedule.to_json(), "kernel": kernel} for schedule, kernel in calls],
            "fused": self.fused,
            "tracks": self.tracks,
        }


class Log:
    """The records of a file, and of this run. Without a path they are only kept in memory."""

    def __init__(
        self, path: PathLike | None = None, *, must_exist: bool = False, flushed: bool = False
    ) -> None:
        """Times that were not taken as `flushed` says are only hints."""
        self.flushed = flushed
        expect("log", path, str | os.PathLike | None, "a path")
        self.path = None if path is None else Path(path)
        self.trials: dict[str, list[Record]] = defaultdict(list)
        self.networks: dict[str, list[NetworkRecord]] = defaultdict(list)
        if self.path is not None and (must_exist or self.path.exists()):
            try:
                with self.path.open(encoding="utf-8-sig", errors="replace") as lines:
                    for record in _parse(lines, self.path):
                        self._keep(record)
            except OSError as error:
                raise Error(f"cannot read the log {self.path}: {error.strerror}") from error

    def append(self, record: Record | NetworkRecord) -> None:
        self._write(json.dumps({_MARK: FORMAT, **record.to_json()}, separators=(",", ":")) + "\n")
        self._keep(record)

    def check_writable(self) -> None:
        self._write("")

    def _write(self, line: str) -> None:
        """One write to a file opened for appending, so that two runs can share it."""
        if self.path is None:
            return
        try:
            with self.path.open("a+b") as file:
                if line and file.tell() > 0:
                    file.seek(-1, os.SEEK_END)
                    line = line if file.read(1) == b"\n" else "\n" + line  # After a torn line.
                file.write(line.encode())
        except OSError as error:
            raise Error(f"cannot write to the log {self.path}: {error.strerror}") from error

    def _keep(self, record: Record | NetworkRecord) -> None:
        if isinstance(record, Record):
            self.trials[record.definition.key].append(record)
        else:
            self.networks[record.network].append(record)


def _parse(lines: Iterable[str], path: Path) -> Iterator[Record | NetworkRecord]:
    definitions: dict[str, Definition] = {}
    recognised = False
    for number, raw in enumerate(lines, start=1):
        line = raw.strip().lstrip("\ufeff")
        if not line:
            continue
        recognised = (
            recognised or _OPENING.startswith(line[: len(_OPENING)]) or f'"{_MARK}":' in line
        )
        if not recognised:
            raise Error(f"{path} is not a tuning log")
        try:
            data = json.loads(line)
            if data[_MARK] > FORMAT:
                raise Error(
                    f"line {number} of {path} has format {data[_MARK]}, and this version of "
                    f"ansorlite reads up to {FORMAT}: upgrade it"
                )
            yield _record(data, definitions)
        except (
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            RecursionError,
            OverflowError,
        ) as error:
            warnings.warn(
                f"skipped line {number} of {path}, which is damaged: {error!r}", stacklevel=2
            )


def _record(data: dict[str, Any], definitions: dict[str, Definition]) -> Record | NetworkRecord:
    times = tuple(float(time) for time in data["times_us"])
    if not all(0 < time < math.inf for time in times) or (
        data.get("outcome", "ok") == "ok"
    ) != bool(times):
        raise ValueError(f"{list(times)} are not the times of such a record")
    gpu, toolchain = str(data["gpu"]), str(data["toolchain"])
    if data["kind"] == "network":
        schedules = tuple(Schedule.from_json(call) for call in data["calls"])
        kernels = tuple(str(call["kernel"]) for call in data["calls"])
        fused, tracks = tuple(map(int, data.get("fused", ()))), int(data.get("tracks", 1))
        if not 1 <= tracks <= MOST_TRACKS:
            raise ValueError(f"{tracks} is not a number of tracks")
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
