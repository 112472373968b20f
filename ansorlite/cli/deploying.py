"""The commands for a saved model that is to be deployed."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import ansorlite as al
from ansorlite.cli import display
from ansorlite.cli.arguments import Device, Json

SavedModel = Annotated[Path, typer.Argument(help="A saved model.")]

app = typer.Typer()


@app.command()
def info(model: SavedModel, as_json: Json = False) -> None:
    """Describe a saved model: its inputs, outputs, state and ranges, and the GPU that it is for.

    It needs no GPU, and runs none of the model's kernels.
    """
    loaded = al.load(model, device="cpu")
    packages = loaded.executable.packages
    targets = sorted({package.plan.target.name for package in packages})
    checked_on = sorted({package.checked_on or "no GPU yet" for package in packages})
    kernels = sum(len(package.plan.launches) for package in packages)
    size = sum(x.nbytes for package in packages for x in package.plan.constants.values())
    engines = list(dict.fromkeys(part.engine for part in loaded.coverage))
    result = asdict(loaded.signature) | {
        "kernels": kernels,
        "weight_bytes": size,
        "targets": targets,
        "is_checked": all(package.checked_on for package in packages),
        "engines": engines,
        "metadata": dict(loaded.metadata),
    }
    lines = [str(loaded.signature), f"run by: {', '.join(engines)}"]
    if packages:
        lines += f"kernels: {kernels}", f"weights: {size:,} bytes"
        lines += f"built for: {', '.join(targets)}", f"checked on: {', '.join(checked_on)}"
    display.show_result(result, "\n".join(lines), as_json)


@app.command(short_help="Write a saved model as C source, kernels and weights.")
def export(
    model: SavedModel,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    name: Annotated[str | None, typer.Option(help="The prefix of its C names and files.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Write a saved model as C source, kernels and weights, which need only the NVIDIA driver.

    For example: ansorlite export net.ansor -o net
    """
    with display.results_only():
        al.load(model, device=device).export(output, name=name)
    display.show_result({"saved": str(output)}, f"Saved {output}", as_json)
