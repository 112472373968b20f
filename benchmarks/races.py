"""Products whose left operand passes through registers, with and without the wait that fences them.

For each task it counts the kernels whose bits vary, and how many of those each net catches.
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from ansorlite.ir import define
from ansorlite.ir.definition import Definition, canonical
from ansorlite.measure.repeats import bind_to_samples, count_varying, find_race, under_contention
from ansorlite.measure.timing import time_us
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.schedule import Schedule
from ansorlite.runtime.build import binary_of, compile_with_triton, races
from ansorlite.runtime.cores import cores
from ansorlite.runtime.gpu import gpu
from ansorlite.sketches.space import Space
from benchmarks.harness import Row

#: Rows, depth, columns and precision of a product of fp32 inputs.
TASKS = {
    "large": (16384, 2304, 256, "fp16"),
    "small": (3000, 768, 768, "fp16"),
}
#: The region in which searches end. Most other kernels wait for memory, and so hide the race.
_FAST_KNOBS = {
    "descriptors": ("none", "loads", "all"),
    "block_m": (128,),
    "block_n": (128,),
    "block_k": (32, 64),
    "stages": (2, 3, 4),
    "warps": (4, 8),
}
_LONG_RUNS = 2000


def product_of(rows: int, depth: int, columns: int, precision: str) -> Definition:
    x = define.placeholder((rows, depth), "float32")
    kind = "float16" if precision == "fp16" else "float32"
    w = define.placeholder((depth, columns), kind, constant=True)
    y = define.compute(
        (rows, columns), lambda i, j: define.sum_over(depth, lambda k: x[i, k] * w[k, j])
    )
    return canonical([x, w], [y], precision)


def without_fence(spec: KernelSpec) -> KernelSpec:
    return replace(spec, source=spec.source.replace("= wait_for(", "= ("))


def _build(spec: KernelSpec, arch: int) -> tuple[Binary, bool]:
    """The binary, even if it races, and whether the scan of its machine code says so."""
    compiled = compile_with_triton(spec, arch)
    return binary_of(compiled, arch), races(compiled.asm["cubin"])


def measure(definition: Definition, pool: ProcessPoolExecutor) -> Row:
    device, drawn = gpu(0), {}
    space = Space(definition, device.target, chained=True)
    for values in itertools.product(*_FAST_KNOBS.values()):
        knobs = dict(zip(_FAST_KNOBS, values, strict=True))
        candidate = space.candidate(Schedule.of("contract", knobs))
        drawn[candidate.spec] = candidate.schedule.knobs["descriptors"]
    versions = {"fenced": list(drawn), "unfenced": list(map(without_fence, drawn))}
    builds = {s: pool.submit(_build, s, device.target.arch) for v in versions.values() for s in v}
    built, row = {spec: build.result() for spec, build in builds.items()}, {}
    for name, specs in versions.items():
        kernels = []
        for spec, descriptors in zip(specs, drawn.values(), strict=True):
            binary, is_flagged = built[spec]
            if binary.misfit(device.target) or binary.spilled_bytes > 256:
                continue
            began = time.monotonic()
            is_caught = find_race(definition, spec, binary, device) is not None
            seconds = time.monotonic() - began
            run, outputs = bind_to_samples(definition, spec, binary, device)
            varies = (
                is_caught or count_varying(under_contention(run, device), outputs, _LONG_RUNS) > 0
            )
            us = statistics.median(time_us([device.record([run] * 5)], 5)[0]) / 5
            kernels.append((varies, is_caught, is_flagged, descriptors, seconds, us))
        racing = [kernel for kernel in kernels if kernel[0]]
        row[name] = {
            "kernels": len(kernels),
            "flagged_by_scan": sum(kernel[2] for kernel in kernels),
            "racing": len(racing),
            "racing_with_pointer_loads": sum(k[3] == "none" for k in racing),
            "caught_by_repeats": sum(kernel[1] for kernel in racing),
            "caught_by_scan": sum(kernel[2] for kernel in racing),
            "seconds_of_repeats": round(statistics.median(k[4] for k in kernels), 3),
            "best_us": round(min(kernel[5] for kernel in kernels), 1),
        }
    return row | {"card": torch.cuda.get_device_name()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True)
    options, rows = parser.parse_args(), {}
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        for name, task in TASKS.items():
            rows[name] = measure(product_of(*task), pool)
            print(name, json.dumps(rows[name]), flush=True)
            options.results.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
