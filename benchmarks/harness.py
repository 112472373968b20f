"""What the benchmarks share: timing side by side, and results that are kept row by row."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable, Collection, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ansorlite.measure.timing import time_us

Row = dict[str, Any]


def parser(description: str | None, names: Collection[str]) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("rows", nargs="*", help=f"any of {', '.join(names)}; all by default")
    made.add_argument("--results", type=Path, required=True, help="JSON; rows in it are kept")
    made.add_argument("--log", type=Path, help="the tuning log to resume from and add to")
    made.add_argument("--commit", help="to note with each row, where git cannot tell")
    return made


def graphed(function: Callable[[], object], launches: int = 1) -> Callable[[], None]:
    """The function, warmed up and captured that many times in one CUDA graph."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(side):
            for _ in range(3):
                function()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            for _ in range(launches):
                function()
    return graph.replay


def side_by_side(runs: Mapping[str, Callable[[], None]], repeats: int, launches: int = 1) -> Row:
    """Each run's median and quartiles in microseconds, over 41 rounds in which they take turns."""
    time_us(list(runs.values()), 5, repeats)
    rows = {}
    for name, times in zip(runs, time_us(list(runs.values()), 41, repeats), strict=True):
        low, median, high = (round(time / launches, 2) for time in statistics.quantiles(times))
        rows[name] = {"us": median, "quartiles": [low, high]}
    return rows


def fill(
    options: argparse.Namespace, names: Collection[str], measure: Callable[[str], Row]
) -> None:
    """Measure the rows that the results file lacks, and save after each."""
    if unknown := set(options.rows) - set(names):
        raise SystemExit(f"unknown rows {sorted(unknown)}; choose from {', '.join(names)}")
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need a CUDA GPU")
    git = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True, text=True)
    setting = {
        "card": torch.cuda.get_device_name(),
        "commit": options.commit or git.stdout.strip() or None,
        "versions": {name: metadata.version(name) for name in ("torch", "triton", "onnxruntime")},
    }
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for name in options.rows or names:
        if name not in results:
            results[name] = measure(name) | setting
            options.results.write_text(json.dumps(results, indent=1) + "\n")
        print(name, json.dumps(results[name]), flush=True)
