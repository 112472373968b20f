"""Starting the workers while a large network is still being read. Each takes some seconds."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

Value = TypeVar("Value")

#: Bad input is refused sooner than this, and so starts nothing.
_DELAY_SECONDS = 0.5
#: A thread waits this long for the GIL after each system call, and Ray's start makes thousands.
_SWITCH_SECONDS = 1e-4


@contextmanager
def head_start(
    context: AbstractContextManager[Value], meanwhile: Callable[[Value], None] = lambda _: None
) -> Iterator[AbstractContextManager[Value]]:
    """The same context, which a thread enters meanwhile unless the caller does so soon.

    That thread then calls `meanwhile`.
    """
    is_due, stack = threading.Event(), ExitStack()

    def enter_unless_due() -> Value | None:
        if is_due.wait(_DELAY_SECONDS):
            return None
        with _switching_often():
            meanwhile(value := stack.enter_context(context))
            return value

    @contextmanager
    def claim() -> Iterator[Value]:
        is_due.set()
        value = entered.result()
        with stack:
            yield stack.enter_context(context) if value is None else value

    with ThreadPoolExecutor(1, "head start") as thread, stack:
        entered = thread.submit(enter_unless_due)
        try:
            yield claim()
        finally:
            is_due.set()
            wait([entered])


@contextmanager
def _switching_often() -> Iterator[None]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
