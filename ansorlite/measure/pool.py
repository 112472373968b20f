"""Ray actors with queues, time limits and replacement, so that a bad job costs only itself."""

from __future__ import annotations

import time
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ansorlite.errors import Error

_SET_UP_SECONDS = 300
_NO_MEMORY = "out of memory", "out_of_memory", "memoryerror"
#: The outcome of a job that was never run, since what it needs could not be set up.
UNPREPARED = "unprepared"


@dataclass(frozen=True)
class Failure:
    outcome: str
    message: str
    #: If not, the machine may be to blame, and the job gets one more try on a fresh worker.
    is_sure: bool = True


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
    #: Names the setting that `seconds` comes from.
    limit: str = ""
    is_retry: bool = False


@dataclass(eq=False)
class _Worker:
    actor: Any
    #: The node that it is tied to, in a cluster whose nodes may come and go.
    node: str | None
    running: deque[tuple[Any, Job | SetUp]] = field(default_factory=deque)
    prepared: set[Hashable] = field(default_factory=set)
    #: When the call at the head of the queue began.
    since: float = field(default_factory=time.monotonic)
    #: What took down the worker before it. That call is to blame only if the node is still there.
    suspect: tuple[Job | SetUp, Failure] | None = None

    #: Whether the worker before it died while it was starting.
    is_retry: bool = False

    @property
    def takes_jobs(self) -> bool:
        """Whether to send it jobs. On a cluster, an actor may start late, or never."""
        if any(isinstance(call, Job) and call.is_retry for _, call in self.running):
            return False  # A crash of the next job could take this one's answer with it.
        return self.node is None or _START.key in self.prepared


_START = SetUp("start", "start")


class Pool:
    def __init__(self, ray: Any, make_actor: Callable[[str | None], Any], size: int) -> None:
        """`make_actor` takes a node, or None for any. An actor's `start` is called first."""
        self._ray, self._make_actor = ray, make_actor
        #: Jobs that a worker holds, so that it never waits for the driver.
        self.depth = 2
        self.backlog: deque[Job] = deque()
        self.workers: list[_Worker] = []
        self._troubles: dict[Hashable, list[Failure]] = {}
        self._refused: deque[tuple[Job, Failure]] = deque()
        for _ in range(size):
            self.add(None)

    @property
    def unfinished(self) -> int:
        held = (call for worker in self.workers for _, call in worker.running)
        suspects = sum(worker.suspect is not None for worker in self.workers)
        waiting = len(self.backlog) + len(self._refused)
        return waiting + suspects + sum(isinstance(call, Job) for call in held)

    @property
    def room(self) -> int:
        """How many more jobs it takes to keep every worker busy."""
        return self.depth * len(self.workers) - self.unfinished

    def add(self, node: str | None) -> None:
        self.workers.append(_Worker(self._make_actor(node), node))
        self._send(self.workers[-1], _START)

    def submit(self, job: Job, *, urgent: bool = False) -> None:
        self.backlog.insert(0 if urgent else len(self.backlog), job)
        self._dispatch()

    def close(self) -> None:
        for worker in self.workers:
            self._ray.kill(worker.actor)

    def _send(self, worker: _Worker, call: Job | SetUp) -> None:
        if not worker.running:
            worker.since = time.monotonic()
        worker.running.append((getattr(worker.actor, call.method).remote(*call.arguments), call))

    def _dispatch(self) -> None:
        while self.backlog:
            if failure := self._unmet(self.backlog[0]):
                self._refused.append((self.backlog.popleft(), failure))
                continue
            free = [w for w in self.workers if w.takes_jobs and len(w.running) < self.depth]
            if not free:
                return
            worker, job = min(free, key=lambda worker: len(worker.running)), self.backlog.popleft()
            if job.needs is not None and job.needs.key not in worker.prepared:
                worker.prepared.add(job.needs.key)
                self._send(worker, job.needs)
            self._send(worker, job)

    def _unmet(self, job: Job) -> Failure | None:
        """A set-up is given up when it has failed twice."""
        troubles = self._troubles.get(job.needs.key, ()) if job.needs else ()
        return Failure(UNPREPARED, troubles[-1].message) if len(troubles) > 1 else None

    def _collect(self, ready: set[Any]) -> None:
        while self._refused:
            self._report(*self._refused.popleft())
        for worker in [worker for worker in self.workers if worker.running]:
            reference, call = worker.running[0]
            limit = call.seconds if isinstance(call, Job) else _SET_UP_SECONDS
            is_broken = True
            if reference in ready:
                try:
                    result, is_broken = self._ray.get(reference), False
                except self._ray.exceptions.RayError as error:
                    result = _failure(getattr(error, "cause", None))
            elif time.monotonic() - worker.since > limit and not self._is_done(reference):
                message = f"no result after {limit:g} s {getattr(call, 'limit', '')}"
                result = Failure("timeout", message.strip(), is_sure=False)
            else:
                continue
            worker.running.popleft()
            worker.since = time.monotonic()
            ended: tuple[Job | SetUp, Any] | None = call, result
            if isinstance(result, Failure) and (is_broken or not result.is_sure):
                ended = self._replace(worker, call, result)
            elif call is _START:
                worker.prepared.add(_START.key)
                ended, worker.suspect = worker.suspect, None
            if ended is not None and isinstance(ended[1], Failure):
                self._report(*ended)  # First, for it decides what the next jobs get.
                ended = None
            self._dispatch()
            if ended is not None:
                self._report(*ended)

    def _replace(
        self, worker: _Worker, call: Job | SetUp, failure: Failure
    ) -> tuple[Job | SetUp, Failure] | None:
        """A CUDA error outlives its kernel, so begin afresh. Gives the verdict, if it is sure."""
        self._ray.kill(worker.actor)
        self.workers.remove(worker)
        innocent = [each for _, each in worker.running] + list((worker.suspect or ())[:1])
        self.backlog.extendleft(job for job in reversed(innocent) if isinstance(job, Job))
        if worker.node is not None and call is _START:
            warnings.warn(f"going on without one of the workers: {failure.message}", stacklevel=2)
            return None
        if call is _START and (failure.is_sure or worker.is_retry):
            raise Error(f"a worker failed to start: {failure.message}")
        self.add(worker.node)
        if call is _START:
            self.workers[-1].is_retry = True
            return None
        if worker.node is None:
            return call, failure
        self.workers[-1].suspect = call, failure
        return None

    def _is_done(self, reference: Any) -> bool:
        return bool(self._ray.wait([reference], timeout=0)[0])

    def _report(self, call: Job | SetUp, result: Any) -> None:
        if isinstance(call, SetUp):
            if isinstance(result, Failure):
                self._troubles.setdefault(call.key, []).append(result)
        elif isinstance(result, Failure) and not (result.is_sure or call.is_retry):
            self.backlog.appendleft(replace(call, is_retry=True))
        else:
            call.then(result)


def _failure(raised: BaseException | None) -> Failure:
    if raised is None:
        return Failure("crash", "the worker died", is_sure=False)
    message = repr(raised)[:400]
    if any(words in repr(raised).lower() for words in _NO_MEMORY):
        return Failure("too_large", message, is_sure=False)
    return Failure("crash", message)


def advance(ray: Any, pools: Sequence[Pool], seconds: float) -> None:
    """Wait at most that long for a result, and then handle all that there are."""
    while True:
        heads = [w.running[0][0] for pool in pools for w in pool.workers if w.running]
        if heads and seconds:
            ray.wait(heads, timeout=seconds)
        ready = set(ray.wait(heads, num_returns=len(heads), timeout=0)[0] if heads else ())
        for pool in pools:
            pool._collect(ready)
        if not ready:
            return
        seconds = 0
