"""The commands."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

import ansorlite as al
from ansorlite.cli import arguments, deploying, display, inspecting, logs, outputs
from ansorlite.cli.arguments import (
    Device,
    Exit,
    Fallback,
    Inputs,
    Json,
    KeepFp32,
    Log,
    Network,
    Output,
    Precision,
    Providers,
    Shapes,
    State,
    Target,
    Vendor,
)
from ansorlite.errors import WrongAnswer
from ansorlite.inspection.progress import live_progress
from ansorlite.inspection.text import printable
from ansorlite.search.signals import stoppable

_PLAIN = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
_HELP = """Tune ONNX networks into Triton kernels.

\b
For example:
  ansorlite tune net.onnx --precision fp16 --log net.jsonl -o net.ansor
  ansorlite run net.ansor --inputs x.npy -o y.npy

\b
Exit status: 0 done, 1 an error, 2 a malformed command line, 3 a wrong answer,
130 or 143 stopped by Ctrl-C or SIGTERM.
"""

app = typer.Typer(help=_HELP, no_args_is_help=True, **_PLAIN)  # type: ignore[arg-type]
app.add_typer(inspecting.app)
app.add_typer(deploying.app)
app.add_typer(logs.app, name="log")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        display.say(f"ansorlite {metadata.version('ansorlite')}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command(short_help="Tune networks or one operator, check the answers, and save.")
def tune(
    networks: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="NETWORK",
            help="ONNX files or built-in networks (tiny, resnet18, resnet50, mobilenet_v2, bert, "
            "gpt2, vit_b_16), or one operator (matmul, conv2d, attention, softmax, layer_norm, "
            "group_norm).",
        ),
    ] = None,
    named: Annotated[
        list[str] | None, typer.Option("--network", metavar="NETWORK", help="The same as NETWORK.")
    ] = None,
    trials: Annotated[
        int | None, typer.Option("--trials", "--n-trials", help="Stop after this many new trials.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="Stop after this long; 120 without --trials.")
    ] = None,
    precision: Precision = None,
    keep_fp32: KeepFp32 = None,
    state: State = None,
    fallback: Fallback = False,
    providers: Providers = None,
    vendor: Vendor = False,
    log: Log = None,
    load_log: Annotated[
        Path | None, typer.Option(help="Another log to resume from, which is only read.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="Where to save the model; a folder for several; an operator's Triton source.",
        ),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="Write the run's charts and kernels as one HTML page.")
    ] = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    batch_size: Annotated[int | None, typer.Option(help="The same as --shape batch=N.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the search.")] = 0,
    task_scheduler: Annotated[str, typer.Option(help="gradient or round-robin.")] = "gradient",
    early_stopping: Annotated[
        int | None, typer.Option(help="Leave a task after this many trials without a gain.")
    ] = None,
    trials_per_round: Annotated[
        int,
        typer.Option(
            "--trials-per-round", "--num-measure-per-iter", help="A task's trials at each turn."
        ),
    ] = 8,
    build_timeout: Annotated[float, typer.Option(help="Seconds to compile a candidate.")] = 20,
    run_timeout: Annotated[float, typer.Option(help="Seconds to check and time one.")] = 10,
    compiler_mb: Annotated[float, typer.Option(help="Memory to compile one.")] = 8192,
    workspace_mb: Annotated[
        float, typer.Option(help="GPU memory that one may use beside its tensors.")
    ] = 256,
    flush_cache: Annotated[
        bool, typer.Option("--flush-cache", help="Time each task with no input in the cache.")
    ] = False,
    cost_model: Annotated[
        Path | None,
        typer.Option(
            "--cost-model",
            "--load-model",
            help="A model from `ansorlite log train`, to start from.",
        ),
    ] = None,
    device: Device = None,
    target: Target = None,
    ray_address: Annotated[
        str | None, typer.Option(help="Work on a running Ray cluster, given as host:port.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Tune networks, check them against onnxruntime, and save them; or tune one operator.

    Ctrl-C saves the best so far. The same command again resumes from its log.

    \b
    For example:
      ansorlite tune net.onnx --precision fp16 --log net.jsonl -o net.ansor
      ansorlite tune resnet18 resnet50 --batch-size 8 --seconds 300 -o models/
      ansorlite tune matmul --shape m=1024 --shape n=1024 --shape k=512
    """
    if not (names := [*(networks or ()), *(named or ())]):
        raise typer.BadParameter("name an ONNX file, a built-in network or an operator")
    with _stoppable(), live_progress() as shown, display.results_only():
        from ansorlite.cli import tuning
        from ansorlite.runtime.foreign import providers_for
        from ansorlite.search.settings import Settings

        curve = tuning.Curve(shown)
        early_stopping = None if early_stopping == -1 else early_stopping  # As TVM says "never".
        settings = Settings.among(locals() | {"address": ray_address, "progress": curve})
        request = tuning.Request(
            names,
            inputs=inputs,
            shapes=[*(shapes or ()), *([] if batch_size is None else [f"batch={batch_size}"])],
            precision=precision,
            output=output,
            keep_fp32=keep_fp32,
            state=arguments.read_state(state),
            report=report,
            providers=providers_for("onnxruntime" if fallback else None, providers),
        )
        show, stop = tuning.tune(request, settings, curve)
    show(as_json)
    if stop is not None:
        raise typer.Exit(Exit.SIGNALLED + stop)


@app.command("compile", short_help="Build a network without tuning, and save it.")
def compile_network(
    network: Network,
    precision: Precision = None,
    keep_fp32: KeepFp32 = None,
    state: State = None,
    fallback: Fallback = False,
    providers: Providers = None,
    vendor: Vendor = False,
    log: Log = None,
    output: Output = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    device: Device = None,
    target: Target = None,
    as_json: Json = False,
) -> None:
    """Compile a network with the best schedules in a log, or with predicted ones, and save it.

    For example: ansorlite compile net.onnx --precision fp16 --log net.jsonl -o net.ansor
    """
    from ansorlite.cli.networks import NamedNetwork

    named = NamedNetwork(network)
    claims = outputs.Claims([*named.paths, log], inputs)
    destination = outputs.Destination(named, output, claims, tunes=False)
    with live_progress() as shown, display.results_only():
        model = al.compile(
            named.source,
            inputs=named.read_inputs(inputs),
            shapes=named.read_shapes(shapes),
            precision=precision,
            keep_fp32=keep_fp32,
            state=arguments.read_state(state),
            fallback="onnxruntime" if fallback else None,
            providers=providers,
            vendor=vendor,
            log=log,
            device=device,
            target=target,
            progress=shown,
        )
        path = destination.save(model, from_log=log is not None)
    result = {
        "saved": str(path),
        "inputs": model.inputs,
        "outputs": model.outputs,
        "coverage": list(map(asdict, model.coverage)),
    }
    if (fallback or vendor) and not as_json:
        display.show_coverage(model.coverage)
    display.show_result(result, f"Saved {path}", as_json)


@app.command()
def run(
    model: deploying.SavedModel,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .npz file, or .npy for one output.")
    ] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Run a saved model, and write its outputs to a file.

    \b
    For example:
      ansorlite run net.ansor --inputs x.npy -o y.npy
      ansorlite run bert.ansor --inputs ids=a.npy --inputs mask=b.npy -o out.npz
    """
    outputs.Claims([model], inputs).add_outputs(output)
    loaded = al.load(model, device=device)
    if output is not None and outputs.is_npy(output) and len(loaded.outputs) != 1:
        raise al.Error(f"an .npy file holds one array; name an .npz file for {loaded.outputs}")
    if loaded.inputs and not inputs:
        raise typer.BadParameter(f"give the inputs {loaded.inputs} with --inputs")
    results = loaded.run(arguments.read_inputs(inputs, lambda: loaded.inputs) or {})
    if output is not None:
        outputs.write_arrays(output, results)
    found = {name: {"dtype": str(y.dtype), "shape": list(y.shape)} for name, y in results.items()}
    lines = (f"{printable(name)}: {y['dtype']}{y['shape']}" for name, y in found.items())
    result = {"saved": output and str(output), "outputs": found}
    display.show_result(result, "\n".join(lines), as_json)


@app.command()
def tasks(
    network: Network,
    precision: Precision = None,
    keep_fp32: KeepFp32 = None,
    state: State = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    as_json: Json = False,
) -> None:
    """List the tasks that a network is cut into.

    For example: ansorlite tasks net.onnx --shape batch=8
    """
    from ansorlite.cli.networks import NamedNetwork

    named = NamedNetwork(network)
    with display.results_only():
        given, sizes = named.read_inputs(inputs), named.read_shapes(shapes)
        found = al.extract_tasks(
            named.source,
            inputs=given,
            shapes=sizes,
            precision=precision,
            keep_fp32=keep_fp32,
            state=arguments.read_state(state),
        )
    if as_json:
        fields = "name", "weight", "flops", "key"
        display.show_json([{field: getattr(task, field) for field in fields} for task in found])
    else:
        display.show_tasks(found)


@contextmanager
def _stoppable() -> Iterator[None]:
    try:
        with stoppable():
            yield
    except al.Interrupted as stop:
        print("Stopped before there was a result to save.", file=sys.stderr)
        raise typer.Exit(Exit.SIGNALLED + stop.signal) from None


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    display.say(f"warning: {message}", stderr=True)


def _run(commands: typer.Typer) -> None:
    warnings.showwarning = _show_warning
    try:
        commands()
    except al.Error as error:
        display.say(f"error: {error}", stderr=True)
        sys.exit(Exit.WRONG if isinstance(error, WrongAnswer) else Exit.ERROR)
    except ModuleNotFoundError as error:
        if error.name not in ("onnxruntime", "xgboost"):
            raise
        advice = 'install any variant of it, or ansorlite with its extra "tuning"'
        display.say(f"error: this command needs {error.name}; {advice}", stderr=True)
        sys.exit(Exit.ERROR)
    except SystemExit as end:
        if isinstance(end.code, int) and end.code > Exit.SIGNALLED:
            sys.stdout.flush()
            os._exit(end.code)  # Python would wait for onnxruntime's thread to finish its run.
        raise


def main() -> None:
    _run(app)


def tune_network() -> None:
    alone = typer.Typer(**_PLAIN)  # type: ignore[arg-type]
    alone.command(no_args_is_help=True)(tune)
    _run(alone)
