"""The commands under `ansorlite log`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from ansorlite.cli import arguments, display
from ansorlite.errors import Error

app = typer.Typer(
    help="Show, merge and prune tuning logs, and learn from them.", no_args_is_help=True
)

Logs = Annotated[
    list[Path], typer.Argument(help="Tuning logs, oldest first; gzip and xz are read.")
]
NewLog = Annotated[
    Path, typer.Option("--output", "-o", help="A new file; .gz and .xz are compressed.")
]


def _records(logs: list[Path]) -> list[Any]:
    from ansorlite.plan.log import read
    from ansorlite.plan.pruning import distinct

    return distinct(record for log in logs for record in read(log))


def _new_file(path: Path) -> AbstractContextManager[BinaryIO]:
    arguments.check_folder(path)
    if path.exists():
        raise Error(f"{path} exists; name a new file, so that nothing is lost")
    return arguments.writing(path)


def _write(records: list[Any], path: Path) -> None:
    from ansorlite.plan.log import COMPRESSIONS, line_of

    packer = COMPRESSIONS.get(path.suffix)
    with _new_file(path) as raw, packer[1].open(raw, "wb") if packer else nullcontext(raw) as file:
        for record in records:
            file.write(line_of(record).encode())
    display.console().print(f"Saved {len(records)} records in {path}")


@app.command()
def show(logs: Logs) -> None:
    """List each task and network with its best measured time."""
    display.show_log(_records(logs))


@app.command()
def merge(logs: Logs, output: NewLog) -> None:
    """Join logs, keeping each record once."""
    _write(_records(logs), output)


@app.command()
def prune(
    logs: Logs,
    output: NewLog,
    keep: Annotated[int, typer.Option(min=1, help="Of each task's fastest kernels.")] = 4,
) -> None:
    """Keep only the best records, what networks chose, and the failures."""
    from ansorlite.compiler.choosing import is_current
    from ansorlite.plan.pruning import pruned

    _write(pruned(_records(logs), keep, is_current), output)


@app.command()
def train(
    logs: Logs, output: Annotated[Path, typer.Option("--output", "-o", help="A new file.")]
) -> None:
    """Train a cost model on logs, for `tune --cost-model`."""
    from ansorlite.cost_model.examples import examples_of
    from ansorlite.cost_model.trained import Trained

    with _new_file(output) as file:
        examples, architectures = examples_of(_records(logs))
        file.write(Trained.on(examples, architectures).to_bytes())
    display.console().print(f"Saved {output}, trained on {len(examples)} trials")
