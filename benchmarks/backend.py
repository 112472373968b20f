"""The time of a call through `torch.compile`, with live and with frozen weights, beside eager's.

Calls follow one another without a CUDA graph around them, so the host's share counts.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ansorlite.dynamo.backend import backend
from ansorlite.tasks import networks

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "backend.json"
PAGE = ROOT / "docs" / "pytorch.md"

WAYS = {"eager": None, "live weights": {}, "frozen weights": {"freeze": True}}


def call_us(call: Callable[[], object], wait: Callable[[], None], calls: int) -> float:
    """The median over 11 rounds of the mean of that many calls."""
    times = []
    for _ in range(12):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return round(statistics.median(times[1:]))


def measure(name: str, way: str, options: argparse.Namespace, ready: Any, turn: Any) -> float:
    """Time one network compiled one way. All processes compile at once, then take turns."""
    try:
        example = networks.example(name)
        module = example.module.to(options.device, torch.float16)
        inputs = [x.to(options.device) for x in example.inputs.values()]
        inputs = [x.half() if x.is_floating_point() else x for x in inputs]
        if (own := WAYS[way]) is not None:
            module = torch.compile(module, backend=backend, options=own)
        call = torch.inference_mode()(partial(module, *inputs))
        call()
    finally:
        ready.wait()
    with turn:
        return call_us(call, torch.get_device_module(options.device).synchronize, options.calls)


def fill_page(page: str, results: Mapping[str, Any]) -> str:
    lines = [f"| µs a call, {results['card']}, torch {results['torch']} | {' | '.join(WAYS)} |"]
    lines.append("|---|" + "--:|" * len(WAYS))
    for name, row in results["networks"].items():
        lines.append(f"| {name} | {' | '.join(f'{row[way]:,}' for way in WAYS)} |")
    table = "\n".join(lines)
    return re.sub("(?s)(<!-- backend -->\n).*?(<!-- end -->)", rf"\g<1>{table}\n\g<2>", page)


def run(options: argparse.Namespace) -> dict[str, Any]:
    jobs = [(name, way) for name in options.networks for way in WAYS]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        shared = options, manager.Barrier(len(jobs)), manager.Lock()
        times = {job: pool.submit(measure, *job, *shared) for job in jobs}
        rows = {name: {way: times[name, way].result() for way in WAYS} for name in options.networks}
    card = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    return {"card": card, "torch": torch.__version__.split("+")[0], "networks": rows}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["resnet50", "bert"], help="built-in ones")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file to write")
    parser.add_argument("--page", action="store_true", help="only copy the results to the docs")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--calls", type=int, default=20, help="in each round")
    options = parser.parse_args(arguments)
    if options.page:
        PAGE.write_text(fill_page(PAGE.read_text(), json.loads(options.results.read_text())))
        return
    text = json.dumps(run(options), indent=1)
    options.results.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
