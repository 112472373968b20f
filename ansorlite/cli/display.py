"""Live progress and closing tables. Names from a file are shown as text, never as markup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from ansorlite.compiler.report import Report, Status
    from ansorlite.plan.records import NetworkRecord, Record
    from ansorlite.tasks.task import Task

_SECONDS_BETWEEN_LINES = 10


def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 160
    return made


def _line(status: Status) -> str:
    line = f"{status.seconds:4.0f} s  {status.stage}"
    if status.trials:
        line += f", {status.trials} trials"
    if status.latency_us is not None:
        line += f", {status.latency_us:.1f} us {'measured' if status.measured else 'predicted'}"
    return line


@contextmanager
def live_progress() -> Iterator[Callable[[Status], None]]:
    """One line that changes in a terminal; elsewhere a line for each stage and every so often."""
    screen = console(stderr=True)
    if screen.is_terminal:
        with screen.status("") as spinner:
            yield lambda status: spinner.update(Text(_line(status)))
        return
    shown: set[object] = set()

    def show(status: Status) -> None:
        if (
            moment := (status.stage, status.trials > 0, status.seconds // _SECONDS_BETWEEN_LINES)
        ) not in shown:
            shown.add(moment)
            screen.print(_line(status))

    yield show


def _table(first: str, *numbers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right")
    return table


def _time(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def show_tasks(tasks: Sequence[Task]) -> None:
    table = _table("task", "calls", "MFLOP", "key")
    for task in tasks:
        table.add_row(task.name, str(task.weight), f"{task.flops / 1e6:.2f}", task.key)
    console().print(table)


def show_log(records: Iterable[Record | NetworkRecord]) -> None:
    from ansorlite.plan.pruning import summaries

    table = _table("task or network", "GPU", "toolchain", "timed", "records", "failed", "best, us")
    for (key, *where), found in summaries(records).items():
        table.add_row(key, *where, str(found.count), str(found.failed), _time(found.best_us))
    console().print(table)


def show_report(report: Report) -> None:
    kind, screen = "measured" if report.measured else "predicted", console()
    total = sum(task.weight * (task.after_us or 0.0) for task in report.tasks) or 1.0
    table = _table("task", "calls", "trials", "share", f"before, us\n{kind}", f"after, us\n{kind}")
    for task in sorted(report.tasks, key=lambda task: -task.weight * (task.after_us or 0.0)):
        share = "-" if task.after_us is None else f"{task.weight * task.after_us / total:.1%}"
        times = _time(task.before_us), _time(task.after_us)
        table.add_row(task.name, str(task.weight), str(task.trials), share, *times)
    screen.print(table)
    outcomes = Counter(trial.outcome for trial in report.history)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    lines = [
        f"{len(report.history)} trials in {report.seconds:.0f} s" + f" ({counts})" * bool(counts)
    ]
    times = f"{_time(report.before_us)} us before", f"{_time(report.after_us)} us after"
    if report.measured:
        lines.append(f"Network, measured on {report.target}: {', '.join(times)}")
        lines.append("Tasks were timed alone, and the network as one CUDA graph.")
    else:
        lines += [
            f"Network, predicted for {report.target}: {', '.join(times)}",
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
