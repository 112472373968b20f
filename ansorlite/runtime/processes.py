"""Calling functions in other Python processes, which may crash or hang without harm to this one.

Unlike those of `multiprocessing`, they are not forked from a process that has CUDA and threads, and
they do not run the user's script again.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, TypeVar

from ansorlite.errors import Error

Result = TypeVar("Result")

#: An idle process holds memory, and maybe a CUDA context, so it ends after this long.
_IDLE_SECONDS = 30.0


class ProcessFault(Error):
    """A call hung, took its process down, or left it unfit for another."""


class Process:
    """It starts when it is needed, and again after a fault. Functions must be those of a module."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        """Each new process calls `prepare` at once, to get slow imports out of the way."""
        self._prepare, self._lock = prepare, threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._timer: threading.Timer | None = None

    def start(self) -> Connection:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            if self._running is not None and self._running[0].poll() is not None:
                self._stop()
            if self._running is None:
                ours, theirs = Pipe()
                with theirs:
                    child = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                        stdin=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno()],
                        env=os.environ
                        | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                        start_new_session=True,  # Ctrl-C is for us to handle.
                    )
                    ours.send(self._prepare)
                self._running = child, ours
            return self._running[1]

    def call(
        self, function: Callable[..., Result], *arguments: Any, seconds: float | None = None
    ) -> Result:
        with self._lock:
            pipe = self.start()
            try:
                pipe.send((function, arguments))
                if not pipe.poll(seconds):
                    raise ProcessFault(f"it had not ended after {seconds:g} s")
                is_raised, answer = pipe.recv()
                if isinstance(answer, ProcessFault):
                    raise answer
            except (EOFError, ConnectionError):
                self._stop()
                raise ProcessFault("the process that ran it died") from None
            except BaseException:
                self._stop()
                raise
            self._timer = threading.Timer(_IDLE_SECONDS, self._stop_if_idle)
            self._timer.daemon = True
            self._timer.start()
        if is_raised:
            raise answer
        result: Result = answer
        return result

    def kill(self) -> None:
        """End it now, even during another thread's call."""
        if running := self._running:
            running[0].kill()

    def close(self) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            self._stop()

    def _stop_if_idle(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread() and not self._timer.finished.is_set():
                self._stop()

    def _stop(self) -> None:
        if self._running is not None:
            (child, pipe), self._running = self._running, None
            child.kill()
            child.wait()
            pipe.close()


class ProcessPool:
    """Each job gets a process to itself, for as many calls as it needs."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self.size = len(processes)
        self.threads, self._idle = ThreadPoolExecutor(self.size), SimpleQueue[Process]()
        for process in processes:
            process.start()
            self._idle.put(process)

    def submit(self, job: Callable[[Process], Result]) -> Future[Result]:
        def run() -> Result:
            process = self._idle.get()
            try:
                return job(process)
            finally:
                self._idle.put(process)

        return self.threads.submit(run)


@contextmanager
def process_pool(
    prepare: Callable[[], object], size: int, borrowed: Sequence[Process] = ()
) -> Iterator[ProcessPool]:
    """On leaving, jobs that are not done are dropped, and all end but the `borrowed` processes."""
    processes = [Process(prepare) for _ in range(size - len(borrowed))]
    pool = ProcessPool([*borrowed, *processes])
    try:
        yield pool
    finally:
        pool.threads.shutdown(wait=False, cancel_futures=True)
        for process in processes:
            process.kill()
        pool.threads.shutdown()
        for process in processes:
            process.close()


def serve(pipe: Connection) -> None:
    """Answer calls until the caller has gone."""
    with suppress(EOFError, ConnectionError):
        prepare = pipe.recv()
        with suppress(Exception):  # The first call meets the same trouble, and reports it.
            prepare()
        while True:
            function, arguments = pipe.recv()
            try:
                pipe.send((False, function(*arguments)))
            except Exception as error:
                pipe.send((True, error))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
