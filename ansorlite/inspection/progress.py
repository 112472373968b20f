"""Showing how far a run has come: in a notebook, a terminal or a plain log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich.console import Console
from rich.text import Text

from ansorlite.errors import Error, quantity
from ansorlite.inspection.report import Status

Listener = Callable[[Status], None]

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_UPDATES = 10, 0.5


def listening(progress: Listener | bool | None) -> AbstractContextManager[Listener | None]:
    if isinstance(progress, bool):
        return live_progress() if progress else nullcontext()
    if not (progress is None or callable(progress)):
        raise Error(f"progress must be True, False or a function, not {progress!r}")
    return nullcontext(progress)


@contextmanager
def telling_steps(progress: Listener | bool | None) -> Iterator[Callable[[str, int, int], None]]:
    """For work without trials. What a model compiles later, as it meets new sizes, is not told."""
    began = time.monotonic()

    def tell(stage: str, done: int, total: int) -> None:
        if listener is not None:
            listener(Status(stage, 0, time.monotonic() - began, None, False, done, total))

    with listening(progress) as listener:
        try:
            yield tell
        finally:
            listener = None


@contextmanager
def live_progress() -> Iterator[Listener]:
    """One line that changes; in a plain log, a line for each stage and every so often."""
    screen = Console(stderr=True)
    if screen.is_jupyter:
        handle = sys.modules["IPython.display"].display(display_id=True)
        yield _sparing(
            lambda line: handle.update({"text/plain": line}, raw=True), _SECONDS_BETWEEN_UPDATES
        )
    elif screen.is_terminal:
        with screen.status("") as spinner:
            yield lambda status: spinner.update(Text(_line(status)))
    else:
        yield _sparing(lambda line: print(line, file=sys.stderr), _SECONDS_BETWEEN_LINES)


def _sparing(write: Callable[[str], object], seconds: float) -> Listener:
    shown: set[object] = set()

    def show(status: Status) -> None:
        if (moment := (status.stage, status.trials > 0, status.seconds // seconds)) not in shown:
            shown.add(moment)
            write(_line(status))

    return show


def _line(status: Status) -> str:
    line = f"{status.seconds:4.0f} s  {status.stage}"
    if status.total > 1:
        line += f", {status.done} of {status.total}"
    if status.trials:
        line += f", {quantity(status.trials, 'trial')}"
    if status.latency_us is not None:
        line += f", {status.latency_us:.1f} us {'measured' if status.measured else 'predicted'}"
    return line
