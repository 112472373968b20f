"""What the commands print. Names from a file are shown as text, never as markup."""

from __future__ import annotations

import json
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from ansorlite.inspection.report import before_and_after, tally, time_text
from ansorlite.inspection.text import printable

if TYPE_CHECKING:
    from ansorlite.inspection.report import Report, TaskReport, Trial
    from ansorlite.runtime.foreign import Part
    from ansorlite.tasks.task import Task


def say(*lines: str, stderr: bool = False) -> None:
    plain = (printable(part) for line in lines for part in line.split("\n"))
    print(*plain, sep="\n", file=sys.stderr if stderr else sys.stdout)


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], words: Container[int] = (0,)
) -> None:
    """The columns numbered in `words` may fold. The others have numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for number, heading in enumerate(headings):
        if number in words:
            table.add_column(heading, overflow="fold")
        else:
            table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(printable, row))
    screen = Console(markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = 160
    screen.print(table)


def show_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def show_result(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    if as_json:
        show_json(result)
    else:
        say(text)


@contextmanager
def results_only() -> Iterator[None]:
    """What libraries print meanwhile goes to standard error."""
    with redirect_stdout(sys.stderr):
        yield


def show_tasks(tasks: Sequence[Task]) -> None:
    rows = ((task.name, task.weight, f"{task.flops / 1e6:.2f}", task.key) for task in tasks)
    show_table(["task", "calls", "MFLOP", "key"], rows)


def show_coverage(parts: Sequence[Part]) -> None:
    rows = ((part.engine, len(part.nodes), "; ".join(part.causes)) for part in parts)
    show_table(["run by", "nodes", "because"], rows, words=(0, 2))


def show_log(rows: Sequence[Mapping[str, Any]]) -> None:
    fields = "name", "gpu", "toolchain", "timed", "records", "failed"
    cells = ((*(row[name] for name in fields), time_text(row["best_us"])) for row in rows)
    show_table(["task or network", "GPU", *fields[2:], "best, us"], cells, words=range(4))


def show_kernel(result: Mapping[str, Any], history: Sequence[Trial]) -> None:
    lines = [f"{result['task']}: {result['schedule']}", tally(history, result["seconds"])]
    if result["latency_us"] is not None:
        time = time_text(result["latency_us"], result["spread_us"])
        lines.append(f"Measured on {result['target']}: {time} us")
    elif result["predicted_us"] is not None:
        lines.append(f"Predicted for {result['target']}: {time_text(result['predicted_us'])} us")
        lines.append("No GPU was used: nothing was measured, and nothing was written to a log.")
    else:
        lines.append("It was not timed.")
    say(*lines)


def _show_baselines(report: Report) -> None:
    rows = (
        (task.name, name, time_text(time), _verdict(task, name, time))
        for task, _ in report.shares
        for name, time in task.rivals
    )
    show_table(["task", "library", "alone, us", "in the network"], rows)


def _verdict(task: TaskReport, library: str, time: float | None) -> str:
    """The budget may end before a library has had its contest, so it need not have lost."""
    if task.schedule == library:
        return "won"
    return "failed" if time is None else "not chosen"


def show_report(report: Report) -> None:
    rows = []
    for task, share in report.shares:
        part = "-" if share is None else f"{share:.1%}"
        rows.append((task.name, task.weight, task.trials, part, *before_and_after(task)))
    moments = (f"{moment}, us\n{report.kind}" for moment in ("before", "after"))
    show_table(["task", "calls", "trials", "share", *moments], rows)
    if any(task.rivals for task in report.tasks):
        _show_baselines(report)
    lines = [tally(report.history, report.seconds)]
    times = "{} us before, {} us after".format(*before_and_after(report))
    if report.measured:
        lines.append(f"Network, measured on {report.where}: {times}")
        lines.append("Tasks were timed alone, and the network whole, as it will run.")
        lines.append("Times are medians, +- half the distance between their quartiles.")
    else:
        lines += [
            f"Network, predicted for {report.where}: {times}",
            "No GPU was used: nothing was measured, and nothing was written to a log.",
            "The cost model chose the kernels, they were compiled for the target, and a sample "
            "of each one's tiles was checked in Triton's interpreter.",
        ]
    if report.error is None:
        lines.append(f"Not compared with {report.reference}: {report.error_note}")
    else:
        where = "" if report.measured else ", in the interpreter"
        lines.append(f"Error against {report.reference}: {report.error:.1e} (relative L2{where})")
        lines += [f"Note: {report.error_note}"] * bool(report.error_note)
    lines += [f"Kept in fp32: {node!r}, since {why}" for node, why in report.kept_fp32.items()]
    gains = [
        f"{gain:.1f}x with {name}" for name, gain in report.precision_gains.items() if gain > 1.05
    ]
    if gains:
        lines.append(
            f"It runs in full fp32; --precision would gain an estimated {', or '.join(gains)}."
        )
    say(*lines)
