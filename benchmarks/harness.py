"""What the benchmarks share: timing side by side, and results that are kept row by row."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ansorlite.measure.timing import time_us

Row = dict[str, Any]

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it when imported.


def parser(
    description: str | None, names: Collection[str], *, with_log: bool = True
) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("rows", nargs="*", help=f"any of {', '.join(names)}; all by default")
    made.add_argument("--results", type=Path, required=True, help="JSON; rows in it are kept")
    if with_log:
        made.add_argument("--log", type=Path, required=True, help="the tuning log to resume from")
    made.add_argument("--commit", help="to note with each row, where git cannot tell")
    return made


def capture_graph(function: Callable[[], object], launches: int = 1) -> Callable[[], None]:
    """The function, warmed up and captured that many times in one CUDA graph."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(side):
            for _ in range(3):
                function()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=side):
            for _ in range(launches):
                function()
    return graph.replay


def side_by_side(runs: Mapping[str, Callable[[], Any]], repeats: int, launches: int = 1) -> Row:
    """Each run's median and quartiles in microseconds, over 41 rounds in which they take turns."""
    time_us(list(runs.values()), 5, repeats)
    rows = {}
    for name, times in zip(runs, time_us(list(runs.values()), 41, repeats), strict=True):
        low, median, high = (round(time / launches, 2) for time in statistics.quantiles(times))
        rows[name] = {"us": median, "quartiles": [low, high]}
    return rows


class Results:
    """A file of rows, saved after each one, so that a run that is cut short resumes."""

    def __init__(
        self, options: argparse.Namespace, names: Collection[str], default: Collection[str]
    ) -> None:
        if unknown := set(options.rows) - set(names):
            raise SystemExit(f"unknown rows {sorted(unknown)}; choose from {', '.join(names)}")
        self._path, self._names, self._wanted = options.results, names, options.rows or default
        self._rows = json.loads(self._path.read_text()) if self._path.exists() else {}
        packages = "torch", "triton", "onnxruntime"
        self._setting = {
            "card": _card(),
            "commit": options.commit or _commit(),
            "versions": {name: import_module(name).__version__ for name in packages},
        }

    def lacking(self, field: str) -> list[str]:
        return [name for name in self._wanted if field not in self._rows.get(name, {})]

    def row(self, name: str) -> Row:
        return dict(self._rows.get(name, {}))

    def add(self, name: str, fields: Row) -> None:
        self._rows[name] = self._rows.get(name, {}) | fields | self._setting
        self._rows = {n: self._rows[n] for n in [*self._names, *self._rows] if n in self._rows}
        self._path.write_text(json.dumps(self._rows, indent=1) + "\n")
        print(name, json.dumps(fields), flush=True)


def _card() -> str:
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need a CUDA GPU")
    return torch.cuda.get_device_name()


def _commit() -> str | None:
    if shutil.which("git") is None:
        return None
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
