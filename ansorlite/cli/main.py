"""The commands."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import ansorlite as al
from ansorlite.cli import arguments, display, inspecting, logs
from ansorlite.cli.arguments import Device, Inputs, Log, Network, Output, Precision, Shapes, Target

_PLAIN = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
app = typer.Typer(help="Tune ONNX networks into Triton kernels.", no_args_is_help=True, **_PLAIN)  # type: ignore[arg-type]
app.add_typer(inspecting.app)
app.add_typer(logs.app, name="log")


@app.command()
def tune(
    network: Network,
    trials: Annotated[int | None, typer.Option(help="Stop after this many new trials.")] = None,
    seconds: Annotated[
        float | None, typer.Option(help="Stop after this long; 120 without --trials.")
    ] = None,
    precision: Precision = None,
    log: Log = None,
    output: Output = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    seed: Annotated[int, typer.Option(help="Seeds the search.")] = 0,
    task_scheduler: Annotated[str, typer.Option(help="gradient or round-robin.")] = "gradient",
    early_stopping: Annotated[
        int | None, typer.Option(help="Leave a task after this many trials without a gain.")
    ] = None,
    flush_cache: Annotated[
        bool, typer.Option("--flush-cache", help="Time each task with no input in the cache.")
    ] = False,
    cost_model: Annotated[
        Path | None, typer.Option(help="A model from `ansorlite log train`, to start from.")
    ] = None,
    device: Device = None,
    target: Target = None,
    ray_address: Annotated[
        str | None, typer.Option(help="Work on a running Ray cluster, given as host:port.")
    ] = None,
) -> None:
    """Tune a network, check it against onnxruntime, and save it.

    For example: tune_network net.onnx --precision fp16 --log net.jsonl -o net.ansor
    """
    arguments.check_folder(output)
    with display.live_progress() as progress:
        model = al.tune_network(
            network,
            trials=trials,
            seconds=seconds,
            inputs=arguments.read_inputs(inputs),
            shapes=arguments.read_shapes(shapes),
            precision=precision,
            log=log,
            seed=seed,
            task_scheduler=task_scheduler,
            early_stopping=early_stopping,
            flush_cache=flush_cache,
            cost_model=cost_model,
            device=device,
            target=target,
            address=ray_address,
            progress=progress,
        )
    assert model.report is not None
    display.show_report(model.report)
    _save(model, network, output)


@app.command("compile")
def compile_network(
    network: Network,
    precision: Precision = None,
    log: Log = None,
    output: Output = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    device: Device = None,
    target: Target = None,
) -> None:
    """Compile a network with the best schedules in a log, or with default ones, and save it."""
    arguments.check_folder(output)
    model = al.compile(
        network,
        inputs=arguments.read_inputs(inputs),
        shapes=arguments.read_shapes(shapes),
        precision=precision,
        log=log,
        device=device,
        target=target,
    )
    _save(model, network, output)


@app.command()
def run(
    model: Annotated[Path, typer.Argument(help="A saved model.")],
    inputs: Annotated[Path, typer.Option(help="Inputs by name, in an .npz file.")],
    output: Output = None,
    device: Device = None,
) -> None:
    """Run a saved model, and write its outputs to an .npz file."""
    arguments.check_folder(output)
    results = al.load(model, device=device).run(arguments.read_inputs(inputs) or {})
    for name, result in results.items():
        display.console().print(f"{name}: {result.dtype}{list(result.shape)}")
    if output is not None:
        arguments.write_arrays(output, results)


@app.command()
def tasks(
    network: Network, precision: Precision = None, inputs: Inputs = None, shapes: Shapes = None
) -> None:
    """List the tasks that a network is cut into."""
    given, sizes = arguments.read_inputs(inputs), arguments.read_shapes(shapes)
    display.show_tasks(al.extract_tasks(network, inputs=given, shapes=sizes, precision=precision))


def _save(model: "al.Model", network: str, output: Path | None) -> None:
    path = output or Path(Path(network).name).with_suffix(".ansor")
    model.save(path)
    display.console().print(f"Saved {path}")


def _run(commands: typer.Typer) -> None:
    try:
        commands()
    except al.Error as error:
        display.console(stderr=True).print(f"error: {error}", soft_wrap=True)
        sys.exit(1)


def main() -> None:
    _run(app)


def tune_network() -> None:
    alone = typer.Typer(**_PLAIN)  # type: ignore[arg-type]
    alone.command(no_args_is_help=True)(tune)
    _run(alone)
