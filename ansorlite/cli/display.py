"""Live progress and closing tables. Names from a file are shown as text, never as markup."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from ansorlite.errors import counted

if TYPE_CHECKING:
    from ansorlite.compiler.report import Report, TaskReport, Trial
    from ansorlite.runtime.foreign import Part
    from ansorlite.tasks.task import Task


def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 160
    return made


def show_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def show_result(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    if as_json:
        show_json(result)
    else:
        console().print(text, soft_wrap=True)


@contextmanager
def results_only() -> Iterator[None]:
    """What libraries print meanwhile goes to standard error."""
    with redirect_stdout(sys.stderr):
        yield


def _table(first: str, *numbers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right")
    return table


def _time(value: float | None, spread: float | None = None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" + ("" if spread is None else f" +-{spread:.2f}")


def before_and_after(report: Report | TaskReport) -> tuple[str, str]:
    before = _time(report.before_us, report.before_spread_us)
    return before, _time(report.after_us, report.after_spread_us)


def show_tasks(tasks: Sequence[Task]) -> None:
    table = _table("task", "calls", "MFLOP", "key")
    for task in tasks:
        table.add_row(task.name, str(task.weight), f"{task.flops / 1e6:.2f}", task.key)
    console().print(table)


def show_coverage(parts: Sequence[Part]) -> None:
    table = _table("run by", "nodes")
    table.add_column("because", overflow="fold")
    for part in parts:
        table.add_row(part.engine, str(len(part.nodes)), "\n".join(part.causes))
    console().print(table)


def show_log(rows: Sequence[Mapping[str, Any]]) -> None:
    table = _table("task or network", "GPU", "toolchain", "timed", "records", "failed", "best, us")
    for row in rows:
        words = (
            str(row[name]) for name in ("name", "gpu", "toolchain", "timed", "records", "failed")
        )
        table.add_row(*words, _time(row["best_us"]))
    console().print(table)


def tally(history: Sequence[Trial], seconds: float) -> str:
    outcomes = Counter(trial.outcome for trial in history)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    return f"{counted(len(history), 'trial')} in {seconds:.0f} s" + f" ({counts})" * bool(counts)


def show_kernel(result: Mapping[str, Any], history: Sequence[Trial]) -> None:
    lines = [f"{result['task']}: {result['schedule']}", tally(history, result["seconds"])]
    if result["latency_us"] is not None:
        time = _time(result["latency_us"], result["spread_us"])
        lines.append(f"Measured on {result['target']}: {time} us")
    elif result["predicted_us"] is not None:
        lines.append(f"Predicted for {result['target']}: {_time(result['predicted_us'])} us")
        lines.append("No GPU was used: nothing was measured, and nothing was written to a log.")
    else:
        lines.append("It was not timed.")
    console().print("\n".join(lines), soft_wrap=True)


def _rivals(report: Report) -> Table:
    table = _table("task", "library", "alone, us", "in the network")
    for task, _ in report.shares:
        for name, time in task.rivals:
            verdict = "won" if task.schedule == name else "failed" if time is None else "lost"
            table.add_row(task.name, name, _time(time), verdict)
    return table


def show_report(report: Report) -> None:
    kind, screen = report.kind, console()
    table = _table("task", "calls", "trials", "share", f"before, us\n{kind}", f"after, us\n{kind}")
    for task, share in report.shares:
        counts = str(task.weight), str(task.trials), "-" if share is None else f"{share:.1%}"
        table.add_row(task.name, *counts, *before_and_after(task))
    screen.print(table)
    if any(task.rivals for task in report.tasks):
        screen.print(_rivals(report))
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
        lines.append(f"Not compared with onnxruntime: {report.error_note}")
    else:
        where = "" if report.measured else ", in the interpreter"
        lines.append(f"Error against onnxruntime: {report.error:.1e} (relative L2{where})")
    screen.print("\n".join(lines), soft_wrap=True)
