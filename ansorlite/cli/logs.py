"""The commands under `ansorlite log`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from ansorlite.cli import display, outputs
from ansorlite.cli.arguments import Json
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


def _check_new(path: Path) -> None:
    outputs.check_writable(path)
    if path.exists():
        raise Error(f"{path} exists; name a new file, so that nothing is lost")


def _new_file(path: Path) -> AbstractContextManager[BinaryIO]:
    _check_new(path)  # Again, since reading the logs may have taken long.
    return outputs.writing(path)


def _write(records: list[Any], path: Path, as_json: bool) -> None:
    from ansorlite.plan.log import COMPRESSIONS, line_of

    packer = COMPRESSIONS.get(path.suffix.lower())
    with _new_file(path) as raw, packer[1].open(raw, "wb") if packer else nullcontext(raw) as file:
        for record in records:
            file.write(line_of(record).encode())
    result = {"saved": str(path), "records": len(records)}
    display.show_result(result, f"Saved {len(records)} records in {path}", as_json)


@app.command()
def show(logs: Logs, as_json: Json = False) -> None:
    """List each task and network with its best measured time.

    For example: ansorlite log show net.jsonl
    """
    from ansorlite.plan.pruning import summaries
    from ansorlite.plan.records import Record

    records = _records(logs)
    trials = sorted((r for r in records if isinstance(r, Record)), key=lambda r: bool(r.workload))
    names = {key: r.title for key, r in {r.definition.key: r for r in trials}.items()}
    rows: list[dict[str, Any]] = [
        {"key": key, "name": names.get(key, key), "gpu": gpu, "toolchain": toolchain}
        | {"timed": timed, "records": found.count, "failed": found.failed, "best_us": found.best_us}
        for (key, gpu, toolchain, timed), found in summaries(records).items()
    ]
    (display.show_json if as_json else display.show_log)(rows)


@app.command()
def merge(logs: Logs, output: NewLog, as_json: Json = False) -> None:
    """Join logs, keeping each record once.

    For example: ansorlite log merge monday.jsonl tuesday.jsonl -o all.jsonl
    """
    _check_new(output)
    _write(_records(logs), output, as_json)


@app.command()
def prune(
    logs: Logs,
    output: NewLog,
    keep: Annotated[int, typer.Option(min=1, help="Of each task's fastest kernels.")] = 4,
    as_json: Json = False,
) -> None:
    """Keep only the best records, what networks chose, and the failures.

    For example: ansorlite log prune all.jsonl -o best.jsonl.gz
    """
    from ansorlite.compiler.database import is_current
    from ansorlite.plan.pruning import prune_records

    _check_new(output)
    _write(prune_records(_records(logs), keep, is_current), output, as_json)


@app.command()
def train(
    logs: Logs,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new file.")],
    as_json: Json = False,
) -> None:
    """Train a cost model on logs, for `tune --cost-model`.

    For example: ansorlite log train all.jsonl -o mine.ubj
    """
    from ansorlite.cost_model.examples import examples_of
    from ansorlite.cost_model.trained import Trained

    with _new_file(output) as file:
        examples, architectures = examples_of(_records(logs))
        file.write(Trained.on(examples, architectures).to_bytes())
    result = {"saved": str(output), "trials": len(examples)}
    display.show_result(result, f"Saved {output}, trained on {len(examples)} trials", as_json)
