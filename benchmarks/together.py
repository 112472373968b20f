"""Preparing several rows at once, and timing each one with the machine to itself."""

from __future__ import annotations

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import filelock


class Turns:
    """A lock on the GPU across processes, which a process loses if it dies."""

    def __init__(self, path: str) -> None:
        self._lock = filelock.FileLock(path)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock.acquire(poll_interval=0.002):
            yield


#: Given a row's name, does the slow work and returns the function that takes the timings.
Prepare = Callable[[str, Turns], Callable[[], Any]]


def _work(prepare: Prepare, name: str, lock: str, pipe: Connection) -> None:
    os.setpgrp()
    measure = prepare(name, Turns(lock))
    pipe.send("ready")
    pipe.recv()
    pipe.send(measure())


def _signal(groups: Iterable[int], number: int) -> None:
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, number)


def measure_rows(prepare: Prepare, names: Sequence[str], jobs: int) -> Iterator[tuple[str, Any]]:
    """Each row as it is done, with None for one whose process failed."""
    context, waiting = multiprocessing.get_context("spawn"), list(names)
    running: dict[Any, tuple[str, Any]] = {}
    with tempfile.TemporaryDirectory() as folder:
        lock = os.path.join(folder, "gpu")
        try:
            while waiting or running:
                while waiting and len(running) < jobs:
                    (ours, theirs), name = context.Pipe(), waiting.pop(0)
                    process = context.Process(target=_work, args=(prepare, name, lock, theirs))
                    process.start()
                    theirs.close()
                    running[ours] = name, process
                pipe: Any = wait(list(running))[0]
                others = [process.pid for key, (_, process) in running.items() if key is not pipe]
                row = None
                with suppress(EOFError), Turns(lock)():
                    pipe.recv()
                    _signal(others, signal.SIGSTOP)
                    pipe.send("go")
                    row = pipe.recv()
                name, process = running.pop(pipe)
                _signal([process.pid], signal.SIGKILL)
                _signal(others, signal.SIGCONT)
                process.join()
                yield name, row
        finally:
            _signal((process.pid for _, process in running.values()), signal.SIGKILL)
