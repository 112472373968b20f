"""The commands that look into a network."""

import math
import shlex
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ansorlite as al
from ansorlite.cli import arguments, display, outputs
from ansorlite.cli.arguments import (
    Device,
    Exit,
    Inputs,
    Json,
    KeepFp32,
    Log,
    Network,
    Precision,
    Shapes,
    Target,
)

if TYPE_CHECKING:
    from ansorlite.inspection.verify import Verdict

app = typer.Typer()


@app.command(short_help="Compare a network with onnxruntime.")
def verify(
    network: Network,
    precision: Precision = None,
    keep_fp32: KeepFp32 = None,
    log: Log = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Seeds generated inputs.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative L2 error allowed; else by the types.")
    ] = None,
    device: Device = None,
    target: Target = None,
    as_json: Json = False,
) -> None:
    """Compare a network with onnxruntime, and name the first tensor that diverges.

    For example: ansorlite verify net.onnx --precision fp16 --log net.jsonl
    """
    from ansorlite.cli.networks import NamedNetwork
    from ansorlite.compiler.network import open_network
    from ansorlite.compiler.pipeline import pipeline_for
    from ansorlite.inspection.verify import examine

    if seed is not None and inputs is not None:
        raise al.Error("--seed is for generated inputs, so it cannot go with --inputs")
    pipeline = pipeline_for(device, target, log)
    named = NamedNetwork(network)
    given, sizes = named.read_inputs(inputs), named.read_shapes(shapes)
    opened = open_network(named.source, given, sizes, precision, keep_fp32=keep_fp32)
    if seed is not None:
        opened = replace(opened, given=None, expected=None, seed=seed)
    verdict = examine(opened, pipeline, tolerance)
    if as_json:
        display.show_json(_finite(asdict(verdict)))
    else:
        _show_verdict(verdict)
    raise typer.Exit(0 if verdict.agrees else Exit.WRONG)


@app.command(short_help="Show where a network's time goes.")
def profile(
    network: Annotated[
        str, typer.Argument(help="A saved model, an ONNX file or a built-in network.")
    ],
    precision: Precision = None,
    keep_fp32: KeepFp32 = None,
    log: Log = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    device: Device = None,
    target: Target = None,
    as_json: Json = False,
    csv: Annotated[Path | None, typer.Option(help="Also write the table to this file.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Also write a Chrome trace there.")] = None,
) -> None:
    """Show each kernel's nodes, shapes, time inside the network, speed and registers.

    For example: ansorlite profile net.ansor --trace trace.json
    """
    from ansorlite.plan.target import DEFAULT_TARGET
    from ansorlite.runtime.machine import machine_for

    machine = machine_for(device, target)
    if trace is not None and not machine.has_gpu:
        raise al.Error("--trace needs a GPU: without one nothing is measured")
    if network.lower().endswith(".ansor") or _is_saved_model(network):
        if precision or keep_fp32 or log or shapes or target:
            raise al.Error(
                "a saved model is profiled as it is: --precision, --keep-fp32, --log, --shape "
                "and --target are for a network"
            )
        outputs.Claims([Path(network)], inputs).add_outputs(csv, trace)
        model = al.load(network, device=device)
        given: Any = arguments.read_inputs(inputs, lambda: model.inputs)
    else:
        from ansorlite.cli.networks import NamedNetwork

        named = NamedNetwork(network)
        outputs.Claims([*named.paths, log], inputs).add_outputs(csv, trace)
        given, sizes = named.read_inputs(inputs), named.read_shapes(shapes)
        target = target or (None if machine.has_gpu else DEFAULT_TARGET)
        options = {"precision": precision, "keep_fp32": keep_fp32, "log": log, "target": target}
        model = al.compile(named.source, inputs=given, shapes=sizes, device=device, **options)  # type: ignore[arg-type]
    found = model.profile(given)
    for path, text in (csv, found.to_csv), (trace, found.to_trace):
        if path is not None:
            with outputs.writing(path) as file:
                file.write(text().encode())
    if as_json:
        typer.echo(found.to_json())
    else:
        display.show_table(*found._table(), words=range(4))
        display.say(found._summary())


def _is_saved_model(path: str) -> bool:
    """An ONNX file's weights could end in bytes that look like the end of a zip file."""
    if not Path(path).is_file() or not zipfile.is_zipfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(2) == b"PK"


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    if isinstance(value, tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _show_verdict(verdict: "Verdict") -> None:
    rows = [
        [x.tensor, f"{x.error:.1e}", f"{x.worst:.1e}", "yes" if x.agrees else "NO"]
        for x in verdict.outputs
    ]
    display.show_table(["output", "error", "worst element", "agrees"], rows)
    word = "agree with" if all(x.agrees for x in verdict.outputs) else "DIFFER from"
    display.say(
        f"On {verdict.ran_on}, the outputs {word} onnxruntime's (limit {verdict.tolerance:g})."
    )
    if verdict.differs_by_ties:
        display.say(
            "That comes from values on a tie, or from inputs that only onnxruntime rounds: "
            "each node and each kernel is right on its own inputs, so the network agrees."
        )
    if not verdict.repeatable:
        display.say("A second run on the same inputs gave other bits.")
    if verdict.note:
        display.say(f"No tensor can be named: {verdict.note}")
    if first := verdict.first:
        display.say(
            f"First to diverge: tensor {first.tensor!r} of {first.operator} node {first.node!r}, "
            f"with an error of {first.error:.1e} and a worst element of {first.worst:.1e}."
        )
        display.say(f"Launch {first.launch} computes it, from the nodes {list(first.fused_nodes)}.")
        display.say(f"Cause: {first.cause}; {first.detail}.")
        if first.keep_fp32:
            flags = (shlex.quote(f"--keep-fp32={name}") for name in first.keep_fp32)
            display.say("With these --inputs, compile and tune keep such nodes in fp32 unasked.")
            display.say(f"Try --precision bf16, or: {' '.join(flags)}")
