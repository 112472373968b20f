"""Quantized files against the same networks in floats, and fp32 against PyTorch's defaults."""

from __future__ import annotations

import argparse
import gc
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

import ansorlite as al
from ansorlite.cli.display import show_report
from ansorlite.runtime.executables import Planned
from ansorlite.tasks import networks
from benchmarks import decoders, decoding, examples, generators, harness, quantizers

_MINILM = "Xenova/all-MiniLM-L6-v2"
_MINILM_SIZES = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536}
_LAUNCHES = 20


def _model(options: argparse.Namespace, path: Path, seconds: float, **settings: Any) -> al.Model:
    if not seconds:
        return al.compile(path, **settings, log=options.log if options.log.exists() else None)
    model = al.tune_network(path, **settings, seconds=seconds, log=options.log)
    assert model.report is not None
    show_report(model.report)
    return model


def _first(outputs: Any) -> torch.Tensor:
    first: torch.Tensor = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
    return first


def _compare(runs: Mapping[str, Callable[[], Any]], launches: int = 1) -> harness.Row:
    """The first of two runs against the second: their times, and how far their results differ."""
    ours, theirs = (_first(run()).double() for run in runs.values())
    graphs = {name: harness.capture_graph(run, launches) for name, run in runs.items()}
    times = harness.side_by_side(graphs, 2, launches)
    new, old = (time["us"] for time in times.values())
    difference = float(f"{(ours - theirs).norm() / theirs.norm():.2g}")
    return {"times": times, "speedup": round(old / new, 2), "difference": difference}


def _against_floats(
    options: argparse.Namespace,
    paths: tuple[Path, Path],
    inputs: Mapping[str, torch.Tensor],
    precision: str | None,
) -> harness.Row:
    settings = {"inputs": {name: x.numpy() for name, x in inputs.items()}, "precision": precision}
    quantized = _model(options, paths[0], options.seconds, **settings)
    floats = _model(options, paths[1], options.baseline_seconds, **settings)
    models, given = (
        {"quantized": quantized, precision or "fp32": floats},
        {name: x.cuda() for name, x in inputs.items()},
    )
    if options.profile:
        print(quantized.profile(given))
    runs = {
        name: partial(model, *(given[x] for x in model.inputs)) for name, model in models.items()
    }
    return _compare(runs) | {"launches": {name: len(x.sources) for name, x in models.items()}}


def static(options: argparse.Namespace, workload: str, dtype: str) -> harness.Row:
    """All of a convolutional network is quantized, and of a transformer its linear layers."""
    example, folder = examples.example(workload), options.folder
    floats = examples.file_of(workload, folder)
    is_text = "input_ids" in example.inputs
    quantize = quantizers.quantize_linear_layers if is_text else quantizers.quantize_everything
    samples = {name: x.numpy() for name, x in example.inputs.items()}

    def make(path: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            source, target = Path(drafts, "floats.onnx"), Path(drafts, "int8.onnx")
            row = replace(example, inputs={name: x[:1] for name, x in example.inputs.items()})
            source.write_bytes(row.to_onnx(dimensions=["batch"]))
            quantize(source, target, samples)
            model = onnx.load(target)
        make_dim_param_fixed(model.graph, "batch", len(next(iter(samples.values()))))
        onnx.save(model, path)

    file = examples.made(folder / f"{workload}-int8.onnx", make)
    if dtype == "fp8":
        file = examples.made(
            folder / f"{workload}-fp8.onnx", partial(quantizers.int8_to_float8, file)
        )
    return _against_floats(options, (file, floats), example.inputs, "fp16")


def minilm(options: argparse.Namespace) -> harness.Row:
    """With no option, at 1 x 128. Seeded weights get the published file's quantization."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        example = networks.bert(1, **_MINILM_SIZES)
    inputs = example.inputs
    if options.published:
        from huggingface_hub import hf_hub_download

        names = "onnx/model_quantized.onnx", "onnx/model.onnx"
        file, floats = (Path(hf_hub_download(_MINILM, name)) for name in names)
        inputs = inputs | {"token_type_ids": torch.zeros_like(inputs["input_ids"])}
    else:
        floats = examples.made(
            options.folder / "minilm.onnx", lambda x: x.write_bytes(example.to_onnx())
        )
        file = examples.made(
            floats.with_stem("minilm-int8"), partial(quantizers.quantize_dynamically, floats)
        )
    return _against_floats(options, (file, floats), inputs, None) | {"published": options.published}


def decoder(options: argparse.Namespace, name: str) -> harness.Row:
    """Greedy generation, by the wall time of a real loop. `precision` narrows the scales."""
    floats = examples.made(
        options.folder / f"{name}-float32.onnx",
        lambda path: decoders.export(decoders.seeded_model(name, "cuda").float(), path),
    )
    file = examples.made(
        floats.with_stem(f"{name}-4bit"), partial(quantizers.quantize_to_4_bits, floats)
    )
    workload, seeded = decoding.Workload(name), torch.Generator().manual_seed(0)
    tokens = torch.randint(
        decoders.CONFIGS[name]["vocab_size"], (1, workload.context), generator=seeded
    )
    settings = {"shapes": decoding.RANGES | {"batch": 1}, "precision": "fp16", "state": "auto"}
    times, held = {}, {}
    sides = ("quantized", file, options.seconds), ("fp16", floats, options.baseline_seconds)
    for side, path, seconds in sides:
        gc.collect()
        model = _model(options, path, seconds, **settings)
        capacity = workload.context + workload.steps + 1
        generator = generators.Ours(model, 1, capacity, torch.device("cuda"))
        times[side] = decoding.time_loop(generator, workload, tokens.cuda())
        assert isinstance(model.executable, Planned)
        held[side] = round(model.executable.weights.nbytes / 2**20, 1)
        print(side, times[side], held[side], flush=True)
        if options.profile and side == "quantized":
            print(model.profile(generator.step_inputs() | generator.session.state))
        del model, generator
    speedup = round(times["fp16"]["us"] / times["quantized"]["us"], 2)
    return {"times": times, "speedup": speedup, "weights_mib": held}


def plain_fp32(options: argparse.Namespace, workload: str) -> harness.Row:
    """No option on either side. PyTorch's defaults let convolutions round to tf32."""
    example = examples.example(workload)
    file = examples.file_of(workload, options.folder)
    samples = {name: x.numpy() for name, x in example.inputs.items()}
    model = _model(options, file, options.seconds, inputs=samples)
    given = [x.cuda() for x in example.inputs.values()]
    if options.profile:
        print(model.profile(dict(zip(example.inputs, given, strict=True))))
    with torch.no_grad():
        row = _compare(
            {"fp32": partial(model, *given), "eager": partial(example.module.cuda(), *given)}
        )
        exact = example.module.double()(
            *(x.double() if x.is_floating_point() else x for x in given)
        )
    return row | {"error": float(f"{(model(*given) - exact).norm() / exact.norm():.2g}")}


def product(options: argparse.Namespace, dtype: str, side: int = 8192) -> harness.Row:
    task = al.tasks.quantized_matmul(side, side, side, dtype=dtype)
    kernel = al.auto_schedule(task, None, seconds=options.seconds or 1, log=options.log)
    a, b = ((torch.randn(side, side, device="cuda") * 30).clamp(-127, 127) for _ in range(2))
    a, b = (x.to(getattr(torch, dtype)) for x in (a, b))
    if dtype == "int8":
        runs = {"ansorlite": partial(kernel, a, b), "torch._int_mm": partial(torch._int_mm, a, b.T)}
    else:
        scales = [torch.full([], 1 / 64, device="cuda")] * 2
        vendor = partial(torch._scaled_mm, a, b.T, *scales, out_dtype=torch.float16)
        runs = {"ansorlite": partial(kernel, a, b, *scales), "torch._scaled_mm": vendor}
    return _compare(runs, _LAUNCHES) | {"schedule": kernel.schedule}


def prompt_product(options: argparse.Namespace, rows: int = 512) -> harness.Row:
    """A decoder's widest product on a prompt, where packing saves no time."""
    columns, depth = 8192, 2048
    tasks = al.tasks.packed_matmul(rows, columns, depth), al.tasks.matmul(rows, columns, depth)
    packed, plain = (
        al.auto_schedule(task, None, seconds=options.seconds or 1, log=options.log)
        for task in tasks
    )
    x = torch.randn(rows, depth, dtype=torch.float16, device="cuda")
    steps = torch.randint(16, (columns, depth), dtype=torch.uint8, device="cuda")
    words = (steps[:, ::2] | steps[:, 1::2] << 4).view(torch.int32)
    scales = torch.rand(columns, depth // 32, dtype=torch.float16, device="cuda") / 64
    weights = ((steps.half() - 8) * scales.repeat_interleave(32, 1)).T.contiguous()
    runs = {"4-bit": partial(packed, x, words, scales), "fp16": partial(plain, x, weights)}
    return _compare(runs, _LAUNCHES)


ROWS: dict[str, Callable[[argparse.Namespace], harness.Row]] = {
    "resnet50-32-int8": partial(static, workload="resnet50-32", dtype="int8"),
    "bert_large-16-int8": partial(static, workload="bert_large-16", dtype="int8"),
    "bert_large-16-fp8": partial(static, workload="bert_large-16", dtype="fp8"),
    "llama-1b-4bit": partial(decoder, name="llama-1b"),
    "minilm-int8": minilm,
    "resnet50-32-fp32": partial(plain_fp32, workload="resnet50-32"),
    "bert-16-fp32": partial(plain_fp32, workload="bert-16"),
    "matmul-int8": partial(product, dtype="int8"),
    "matmul-fp8": partial(product, dtype="float8_e4m3fn"),
    "matmul-512-4bit": prompt_product,
    "resnet50-1-int8": partial(static, workload="resnet50-1", dtype="int8"),
}
#: Only for trying the benchmark itself.
_TRIALS: dict[str, Callable[[argparse.Namespace], harness.Row]] = {
    "tiny-1-int8": partial(static, workload="tiny-1", dtype="int8"),
    "tiny-4bit": partial(decoder, name="tiny"),
}


def main() -> None:
    parser = harness.parser(__doc__, ROWS)
    parser.add_argument("--seconds", type=float, default=120, help="of tuning; 0 applies the log")
    parser.add_argument("--baseline-seconds", type=float, help="for the floats; as many by default")
    examples.add_folder(parser)
    parser.add_argument("--published", action="store_true", help="download MiniLM from the Hub")
    parser.add_argument("--profile", action="store_true", help="print each row's launches")
    options = parser.parse_args()
    if options.baseline_seconds is None:
        options.baseline_seconds = options.seconds
    results = harness.Results(options, ROWS | _TRIALS, default=ROWS)
    tuning = {"tuning_s": options.seconds, "baseline_tuning_s": options.baseline_seconds}
    for name in results.lacking("times"):
        results.add(name, tuning | (ROWS | _TRIALS)[name](options))


if __name__ == "__main__":
    main()
