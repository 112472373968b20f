"""Whole networks in fp16 against PyTorch, on the same weights and under CUDA graphs."""

from __future__ import annotations

import argparse
import gc
import itertools
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ansorlite as al
from ansorlite.cli.display import show_report
from ansorlite.compiler.importing import import_whole
from ansorlite.compiler.network import open_network
from ansorlite.compiler.parallel import Ahead
from ansorlite.compiler.pipeline import pipeline_for
from ansorlite.ir import dtypes
from ansorlite.ir.expr import Loaded
from ansorlite.ir.graph import Program
from ansorlite.ir.index import highest
from ansorlite.ir.node import walk
from ansorlite.ir.structure import loads_in
from ansorlite.measure.onnx_oracles import by_onnxruntime
from ansorlite.measure.tolerances import relative_error, tolerance_of
from ansorlite.plan.target import Target
from benchmarks import examples, harness, peers, together

BUILT_IN = (
    *("resnet50-1", "resnet50-32", "mobilenet_v2-1", "mobilenet_v2-32"),
    *("bert-1", "bert-16", "vit_b_16-1", "gpt2-1"),
)
WORKLOADS = (
    *BUILT_IN,
    *("vae_decoder-1", "unet-2", "bert_large-16", "convnext_tiny-32"),
    *("whisper_encoder-1", "densenet121-4", "lstm-16", "yolov8s-1"),
)
#: The last is only for trying the benchmark itself.
_EVERY = *WORKLOADS, "tiny-1"
OTHER_PRECISIONS = ("fp32", "tf32", "bf16")
_COMPILED = "compiled"
_BUFFERS = 16  # More sets of inputs than a model keeps graphs for.

Inputs = Mapping[str, torch.Tensor]


def export(folder: Path, workload: str) -> tuple[Path, dict[str, Any]]:
    inputs = examples.example(workload).inputs
    return examples.file_of(workload, folder), {name: x.numpy() for name, x in inputs.items()}


def tune(options: argparse.Namespace, file: Path, inputs: Mapping[str, Any]) -> harness.Row:
    settings = {"seconds": options.seconds, "precision": "fp16", "log": options.log}
    report = al.tune_network(file, inputs=inputs, progress=True, **settings).report
    assert report is not None
    show_report(report)
    return {
        "budget_s": options.seconds,
        "tuning_s": round(report.seconds, 1),
        "trials": len(report.history),
        "kernels": sum(task.weight for task in report.tasks),
        "tuner": {
            "before_us": report.before_us,
            "after_us": report.after_us,
            "error": report.error,
        },
    }


def roofline(program: Program, target: Target) -> harness.Row:
    """The time of the arithmetic or of one pass over weights, inputs and outputs, at the peaks.

    Tables that are indexed by data are left out, since few of their rows are read.
    """
    moved, sizes = {*program.constants, *program.inputs.values(), *program.outputs.values()}, {}
    for call in program.calls:
        loads = loads_in(*(stage.body for stage in call.definition.stages))
        tables = {x.tensor for x in loads if any(isinstance(n, Loaded) for n in walk(x))}
        tensors = call.definition.inputs + call.definition.stored
        for name, x in zip(call.inputs + call.outputs, tensors, strict=True):
            if name in moved and x not in tables:
                sizes[name] = highest(x.size) * dtypes.ITEMSIZE[x.dtype]
    flops, size = sum(call.definition.flops for call in program.calls), sum(sizes.values())
    least = max(flops / target.tensor_tflops / 1e6, size / target.bandwidth / 1e3)
    peaks = {"peak_tflops": target.tensor_tflops, "peak_gb_per_s": target.bandwidth}
    return {"flops": flops, "bytes": size, **peaks, "us": round(least, 2)}


def with_peak_mib(load: Callable[[], partial[Any]]) -> tuple[partial[Any], float]:
    """A contender, and all that it holds at the height of a warm run: weights and inputs too."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    before, run = torch.cuda.memory_allocated(), load()
    run()
    torch.cuda.reset_peak_memory_stats()
    run()
    return run, round((torch.cuda.max_memory_allocated() - before) / 2**20, 1)


def on_gpu(model: al.Model, inputs: Inputs) -> partial[Any]:
    return partial(model, *(x.cuda() for x in inputs.values()))


def host_us(model: al.Model, inputs: Inputs, buffers: int) -> float:
    """The median time that a call keeps the host busy, taking that many sets of inputs in turn."""
    sets = [{name: x.cuda() for name, x in inputs.items()} for _ in range(buffers)]
    times, results = [], []
    for given in itertools.islice(itertools.cycle(sets), 200):
        torch.cuda.synchronize()
        began = time.perf_counter()
        result = model.run(given)
        times.append(time.perf_counter() - began)
        results = [*results[-(buffers - 1) :], result] if buffers > 2 else [result]
    return round(statistics.median(times) * 1e6, 1)


def earlier_peer(path: Path | None, workload: str) -> harness.Row:
    """torch.compile's time from other results, with eager's time there, to compare the two runs."""
    row = json.loads(path.read_text()).get(workload, {}) if path else {}
    if _COMPILED not in row.get("times", {}):
        return {}
    setting = torch.cuda.get_device_name(), torch.__version__
    if (row["card"], row["versions"]["torch"]) != setting:
        raise SystemExit(f"{path} has {workload} for another card or another torch")
    return {_COMPILED: {"beside_eager_us": row["times"]["eager"]["us"]} | row["times"][_COMPILED]}


def prepare(
    options: argparse.Namespace, workload: str, turn: together.Turns
) -> Callable[[], harness.Row]:
    torch.set_num_threads(2)
    example = examples.example(workload)
    # Without gradients, torch picks fused layers that it cannot export.
    file = examples.file_of(workload, options.folder)
    torch.set_grad_enabled(False)
    with turn():
        torch.cuda.set_stream(torch.cuda.Stream())
        eager, eager_mib = with_peak_mib(partial(peers.eager, example))
    baselines: dict[str, Callable[[], torch.Tensor]] = {"eager": eager}
    began, earlier, row = time.monotonic(), earlier_peer(options.peers, workload), harness.Row()
    if compiles := options.compile and not earlier:
        baselines[_COMPILED] = peers.compiled(eager, options.mode, turn)
        row["peer_compile_s"] = round(time.monotonic() - began)

    fused = import_whole(open_network(file, example.inputs, precision="fp16"))
    expected = by_onnxruntime(str(file), list(fused.program.outputs), fused.samples)
    versions = {"fp16": (fused, options.log)}
    if options.untuned:
        versions["untuned"] = fused, None
    versions |= {p: (fused.with_options(precision=p), None) for p in options.precisions}
    models, limits = {}, {}
    for name, (version, log) in versions.items():
        pipeline = pipeline_for("cuda", None, log)
        program = pipeline.with_precision(version).program
        with Ahead(pipeline.machine, pipeline.database, lambda *_: None) as ahead:
            ahead.start_checkers(len(program.weights))  # No other row should wait for their start.
            limits[name], choice = tolerance_of(program.weights), pipeline.choose(program, ahead)
            with turn() if compiles else nullcontext():  # Only Inductor times meanwhile.
                models[name] = al.Model(pipeline.build(program, choice, ahead))
    row["roofline"] = roofline(fused.program, pipeline.machine.target)

    def measure() -> harness.Row:
        tuned, own_mib = with_peak_mib(partial(on_gpu, models["fp16"], example.inputs))
        runs = {name: partial(model, *tuned.args) for name, model in models.items()} | baselines
        graphs = {name: harness.capture_graph(run) for name, run in runs.items()}
        providers = peers.onnxruntime_peers(example, eager())
        usable = {name: run for name, run in providers.items() if callable(run)}
        errors = {
            name: relative_error({"output": run().float().cpu().numpy()}, expected)
            for name, run in (runs | usable).items()
        }
        if wrong := {name: errors[name] for name in limits if not errors[name] <= limits[name]}:
            raise SystemExit(f"{workload} is beyond its tolerances: {wrong}")
        slow = {name: graphs.pop(name) for name in options.precisions}
        times = harness.side_by_side(graphs | usable, 10) | harness.side_by_side(slow, 1) | earlier
        if compiles:
            times[_COMPILED]["mode"] = options.mode
        fastest = min(times[name]["us"] for name in (*baselines, *earlier))
        return row | {
            "times": times,
            "speedup": round(fastest / times["fp16"]["us"], 2),
            "not_timed": {name: why for name, why in providers.items() if name not in usable},
            "error": {name: float(f"{error:.2g}") for name, error in errors.items()},
            "tolerance": limits,
            "kernels": len(models["fp16"].sources),
            "peak_mib": {"fp16": own_mib, "eager": eager_mib},
            "host_us": host_us(models["fp16"], example.inputs, 1),
            "host_us_moving": host_us(models["fp16"], example.inputs, _BUFFERS),
        }

    return measure


def main() -> None:
    parser = harness.parser(__doc__, WORKLOADS)
    parser.add_argument("--seconds", type=float, default=120, help="of tuning; 0 applies the log")
    parser.add_argument("--jobs", type=int, default=4, help="rows that are prepared at once")
    parser.add_argument("--precisions", nargs="*", default=OTHER_PRECISIONS, help="beside fp16")
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": True}
    parser.add_argument("--compile", **switch, help="time torch.compile, which takes minutes")
    parser.add_argument("--mode", choices=peers.MODES, default="max-autotune", help="of the peer")
    parser.add_argument("--peers", type=Path, help="results whose torch.compile times are reused")
    parser.add_argument("--untuned", **switch, help="time the network with no log too")
    examples.add_folder(parser)
    parser.add_argument("--time", **switch, help="time the rows, and do not only tune them")
    options = parser.parse_args()
    results = harness.Results(options, _EVERY, default=WORKLOADS)
    if options.seconds and (names := results.lacking("tuning_s")):
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            files = list(pool.map(partial(export, options.folder), names))
        for name, (file, inputs) in zip(names, files, strict=True):
            results.add(name, tune(options, file, inputs))
    if options.time:
        names = results.lacking("times")
        for name, row in together.measure_rows(partial(prepare, options), names, options.jobs):
            if row is not None:
                results.add(name, row)
        if failed := results.lacking("times"):
            raise SystemExit(f"these rows failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
