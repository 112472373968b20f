"""Ctrl-C and SIGTERM: both end a run at once, and leave it the time to hand over its best."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ansorlite.errors import Interrupted

_USUAL: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
#: A signal to a process and then to its group arrives twice. A later one means "now".
_ECHO_SECONDS = 1.0

#: The signal that came, and when.
_received: list[tuple[int, float]] = []


@contextmanager
def stoppable() -> Iterator[None]:
    """Either signal comes out as `Interrupted`. A handler of the program's own is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    taken = [n for n, usual in _USUAL.items() if is_main and signal.getsignal(n) == usual]
    for number in taken:
        signal.signal(number, _handle)
    try:
        yield
    except KeyboardInterrupt as error:
        stop = error if isinstance(error, Interrupted) else Interrupted()
        stop.signal = received_signal()
        raise stop from None
    finally:
        for number in taken:
            signal.signal(number, _USUAL[number])
        if taken:
            _received.clear()


def received_signal() -> int:
    """The signal behind a KeyboardInterrupt."""
    return _received[0][0] if _received else signal.SIGINT


def check() -> None:
    """Python drops an exception that a signal raises inside a finaliser, so raise it again."""
    if _received:
        raise KeyboardInterrupt


def _handle(number: int, _: object) -> None:
    if not _received:
        _received.append((number, time.monotonic()))
    elif time.monotonic() - _received[0][1] < _ECHO_SECONDS:
        return
    raise KeyboardInterrupt
