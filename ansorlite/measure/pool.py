"""Ray actors with queues, time limits and replacement, so that a bad job costs only itself."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ansorlite.errors import Error

_SET_UP_SECONDS = 300
_DEPTH = 2  # Jobs that a worker holds, so that it never waits for the driver.


@dataclass(frozen=True)
class Failure:
    outcome: str
    message: str


@dataclass(frozen=True)
class SetUp:
    """A call that each worker makes once, before its first job that needs it."""

    key: Hashable
    method: str
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Job:
    method: str
    arguments: tuple[Any, ...]
    seconds: float
    #: Called in the driver with the result, or with a `Failure`.
    then: Callable[[Any], None]
    needs: SetUp | None = None


@dataclass
class _Worker:
    actor: Any
    running: deque[tuple[Any, Job | SetUp]] = field(default_factory=deque)
    prepared: set[Hashable] = field(default_factory=set)
    #: When the call at the head of the queue began.
    since: float = field(default_factory=time.monotonic)


_START = SetUp("start", "start")


class Pool:
    def __init__(self, ray: Any, hire: Callable[[], Any], size: int) -> None:
        """`hire` makes an actor, whose method `start` is called before any job."""
        self._ray, self._hire = ray, hire
        self.backlog: deque[Job] = deque()
        self.workers = [self._new_worker() for _ in range(size)]

    @property
    def unfinished(self) -> int:
        held = (call for worker in self.workers for _, call in worker.running)
        return len(self.backlog) + sum(isinstance(call, Job) for call in held)

    @property
    def room(self) -> int:
        """How many more jobs it takes to keep every worker busy."""
        return _DEPTH * len(self.workers) - self.unfinished

    def submit(self, job: Job, *, urgent: bool = False) -> None:
        self.backlog.insert(0 if urgent else len(self.backlog), job)
        self._dispatch()

    def close(self) -> None:
        for worker in self.workers:
            self._ray.kill(worker.actor)

    def _new_worker(self) -> _Worker:
        worker = _Worker(self._hire())
        self._send(worker, _START)
        return worker

    def _send(self, worker: _Worker, call: Job | SetUp) -> None:
        if not worker.running:
            worker.since = time.monotonic()
        worker.running.append((getattr(worker.actor, call.method).remote(*call.arguments), call))

    def _dispatch(self) -> None:
        while self.backlog:
            worker = min(self.workers, key=lambda worker: len(worker.running))
            if len(worker.running) >= _DEPTH:
                return
            job = self.backlog.popleft()
            if job.needs is not None and job.needs.key not in worker.prepared:
                worker.prepared.add(job.needs.key)
                self._send(worker, job.needs)
            self._send(worker, job)

    def _collect(self, ready: set[Any]) -> None:
        for number, worker in enumerate(self.workers):
            if not worker.running:
                continue
            reference, call = worker.running[0]
            limit = call.seconds if isinstance(call, Job) else _SET_UP_SECONDS
            if reference in ready:
                try:
                    result = self._ray.get(reference)
                except self._ray.exceptions.RayError as error:
                    cause = getattr(error, "cause", None)
                    result = Failure("crash", repr(cause)[:400] if cause else "the worker died")
            elif time.monotonic() - worker.since > limit and not self._is_done(reference):
                result = Failure("timeout", f"no result after {limit:g} s")
            else:
                continue
            worker.running.popleft()
            worker.since = time.monotonic()
            if isinstance(result, Failure):  # A CUDA error outlives its kernel: begin afresh.
                self._ray.kill(worker.actor)
                if isinstance(call, SetUp):
                    raise Error(f"a worker failed in {call.method}: {result.message}")
                innocent = [job for _, job in worker.running if isinstance(job, Job)]
                self.backlog.extendleft(reversed(innocent))
                self.workers[number] = self._new_worker()
            self._dispatch()
            if isinstance(call, Job):
                call.then(result)

    def _is_done(self, reference: Any) -> bool:
        return bool(self._ray.wait([reference], timeout=0)[0])


def advance(ray: Any, pools: Sequence[Pool], seconds: float) -> None:
    """Wait at most that long for a result, and then handle all that there are."""
    while heads := [w.running[0][0] for pool in pools for w in pool.workers if w.running]:
        if seconds:
            ray.wait(heads, timeout=seconds)
        ready = set(ray.wait(heads, num_returns=len(heads), timeout=0)[0])
        for pool in pools:
            pool._collect(ready)
        if not ready:
            return
        seconds = 0
