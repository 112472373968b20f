"""Networks as they are deployed: in C, in sessions of one Python process, and by AOTInductor."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch

import ansorlite as al
from ansorlite.runtime.tensors import Array
from benchmarks import examples, harness, peers, served
from benchmarks.served import Calls

WORKLOADS = "resnet50-1", *served.KINDS
SOURCE = Path(__file__).with_suffix(".c")
_TIMED = 512
#: For a new process, with the source of `load` put in. CUDA's own start is left out.
_STARTING = """
import json, statistics, sys, time, torch
{loader}
inputs = torch.load(sys.argv[2], map_location="cuda")
torch.cuda.synchronize()
began = time.perf_counter()
model = load(sys.argv[1])
model(*inputs)
torch.cuda.synchronize()
first, times = time.perf_counter() - began, []
for _ in range(512):
    torch.cuda.synchronize()
    began = time.perf_counter()
    model(*inputs)
    times.append(time.perf_counter() - began)
host = round(statistics.median(times) * 1e6, 1)
print(json.dumps({{"first_answer_s": round(first, 3), "host_us": host}}))
"""
#: The loader that C++ programs use. `aoti_load_package` also probes the CPU, which takes seconds.
_AOT_LOADER = """
def load(path):
    run = torch._C._aoti.AOTIModelPackageLoader(path, "model", True, 1, -1).run
    return lambda *inputs: run(list(inputs))
"""


def on_gpu(calls: Calls) -> Calls:
    return [{name: x.contiguous().cuda() for name, x in call.items()} for call in calls]


def python_us(model: al.Model, calls: Calls, sessions: int, runs: int) -> float:
    """The wall time for each run, when one thread feeds that many sessions on their own streams."""
    each = [(model.session(), torch.cuda.Stream()) for _ in range(sessions)]
    usual, rounds = torch.cuda.current_stream(), max(runs // sessions // len(calls), 1)
    for count in 1, rounds:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for (number, call), (session, stream) in itertools.product(
            [*enumerate(calls)] * count, each
        ):
            torch.cuda.set_stream(stream)
            if not number:
                session.reset()
            session.run(call)
        torch.cuda.synchronize()
    torch.cuda.set_stream(usual)
    return round((time.perf_counter() - began) * 1e6 / (rounds * len(calls) * sessions), 1)


def python_host_us(model: al.Model, calls: Calls) -> float:
    """The median of runs that each find the GPU idle."""
    session, times = model.session(), []
    for number, call in itertools.islice(itertools.cycle(enumerate(calls)), _TIMED):
        if not number:
            session.reset()
        torch.cuda.synchronize()
        began = time.perf_counter()
        session.run(call)
        times.append(time.perf_counter() - began)
    return round(statistics.median(times) * 1e6, 1)


def packed(arrays: Iterable[Array]) -> bytes:
    """As `serving.c` reads and writes tensors."""
    return b"".join(
        struct.pack(f"<{x.ndim + 1}q", *x.shape, x.nbytes) + x.tobytes() for x in arrays
    )


def write_calls(model: al.Model, calls: Calls, path: Path) -> bytes:
    """Gives the outputs that the model has for them in Python."""
    arrays = [{name: np.asarray(call[name]) for name in model.inputs} for call in calls]
    path.write_bytes(struct.pack("<q", len(calls)) + packed(x for c in arrays for x in c.values()))
    session = model.session()
    return packed(y for call in arrays for y in session.run(call).values())


def in_c(model: al.Model, calls: Calls, runs: int) -> harness.Row:
    """The example program must pass first."""
    with tempfile.TemporaryDirectory() as folder:

        def build_and_run(main: str | Path, *arguments: object) -> bytes:
            sources, program = (f"{folder}/model.c", main), f"{folder}/program"
            subprocess.run(["cc", "-O2", "-I", folder, *sources, "-ldl", "-o", program], check=True)
            return subprocess.check_output([program, folder, *map(str, arguments)])

        model.export(folder, name="model")
        build_and_run(f"{folder}/model_example.c", 0)
        given, results = Path(folder, "calls"), Path(folder, "outputs")
        wanted = write_calls(model, calls, given)
        row = dict(json.loads(build_and_run(SOURCE, given, results, runs)))
        return row | {"same_bits": results.read_bytes() == wanted}


def starting(loader: str, file: Path, inputs: Iterable[torch.Tensor]) -> harness.Row:
    """A new Python process's time from loading the file to its first answer, and its host time.

    The second of two such processes counts, so that whatever a loader caches on disk is there.
    """
    torch.save(list(inputs), saved := file.with_suffix(".inputs"))
    program = _STARTING.format(loader=loader)
    rows = [subprocess.check_output([sys.executable, "-c", program, file, saved]) for _ in range(2)]
    return dict(json.loads(rows[-1]))


def in_python(model: al.Model, calls: Calls, runs: int) -> harness.Row:
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.ansor"))
        first = (calls[0][name] for name in model.inputs)
        row = (
            starting("from ansorlite import load", path, first) if not model.signature.state else {}
        )
    given = on_gpu(calls)
    return row | {
        "host_us_moving": python_host_us(model, given),
        "run_us": python_us(model, given, 1, runs),
        **{f"run_us_in_{n}_sessions": python_us(model, given, n, runs) for n in (4, 8)},
    }


def by_aot_inductor(workload: str) -> harness.Row:
    """Frozen, in fp16 and channels-last. Its runner launches each kernel itself."""
    plain, options = peers.eager(examples.example(workload)), {"freezing": True}
    module = cast(torch.nn.Module, plain.func)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        program, path = torch.export.export(module, plain.args), Path(folder, "model.pt2")
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(path), inductor_configs=options
        )
        return starting(_AOT_LOADER, path, plain.args)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.parser(__doc__, WORKLOADS)
    parser.add_argument("--runs", type=int, default=2000, help="100000 shows any leak in C")
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--peer", action=switch, default=True, help="needs the CUDA toolkit")
    options = parser.parse_args(arguments)
    results = harness.Results(options, WORKLOADS, WORKLOADS)
    for name in results.lacking("c"):
        model, calls = served.served(name, options.log if options.log.exists() else None)
        results.add(name, {"python": in_python(model, calls, min(options.runs, 2048))})
        runs = -(-options.runs // len(calls)) * len(calls)
        results.add(name, {"c": in_c(model, calls, runs) | {"runs": runs}})
    for name in results.lacking("aot_inductor") if options.peer else ():
        if name not in served.KINDS:
            results.add(name, {"aot_inductor": by_aot_inductor(name)})
    if differing := [x for x in WORKLOADS if not results.row(x).get("c", {}).get("same_bits", 1)]:
        raise SystemExit(f"C gives other bits than Python for {', '.join(differing)}")


if __name__ == "__main__":
    main()
