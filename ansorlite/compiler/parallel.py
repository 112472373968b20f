"""Guessing, compiling and checking a network's kernels on many cores, ahead of `build_package`.

That function then finds them in the kernel cache, and checked. It does whatever could not be done
here, and alone decides what becomes of a kernel that fails.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, as_completed
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ansorlite.compiler.assembly import build_package
from ansorlite.compiler.database import Database
from ansorlite.compiler.untuned import load_compiler, untuned_schedule
from ansorlite.ir.definition import Definition
from ansorlite.measure.checking import check_kernel
from ansorlite.measure.isolation import isolated_pool, warm_up
from ansorlite.measure.repeats import MOST_SECONDS
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.plan import Launch, Plan
from ansorlite.plan.schedule import Schedule
from ansorlite.runtime.archive import Package
from ansorlite.runtime.build import build, cached_binary
from ansorlite.runtime.cores import cores
from ansorlite.runtime.machine import Machine
from ansorlite.runtime.processes import Process, ProcessPool, process_pool
from ansorlite.sketches.space import Space

#: Gets the stage that the work is at, and how many of its steps are done, out of how many.
Tell = Callable[[str, int, int], None]

#: A process takes about as long to start as this many kernels take to compile, or to check.
_FOR_A_COMPILER, _FOR_A_CHECKER = 3, 8
#: Checks keep the host busy more than the GPU, but more than this many only wait for one another.
_MOST_CHECKERS = 4
_CHECKER_BYTES = 8 << 30  # Of free GPU memory, for each one's context and right answers.


def checkers_for(machine: Machine, kernels: int) -> int:
    """How many processes check that many kernels."""
    if machine.device.where.type != "cuda":
        return 1
    room = torch.cuda.mem_get_info(machine.device.where)[0] // _CHECKER_BYTES
    return max(min(kernels // _FOR_A_CHECKER, _MOST_CHECKERS, cores() // 2, room), 1)


class Ahead(ExitStack):
    """Its processes start when they are first worth it, and end when it is left."""

    def __init__(self, machine: Machine, database: Database, tell: Tell) -> None:
        super().__init__()
        self._machine, self._database, self._tell = machine, database, tell
        self._compilers: ProcessPool | None = None
        self._checkers: ProcessPool | None = None
        self._guesses: dict[Definition, Future[Schedule]] = {}

    def _compilers_for(self, kernels: int) -> ProcessPool | None:
        if self._compilers is None and (size := min(kernels // _FOR_A_COMPILER, cores())) > 1:
            self._compilers = self.enter_context(process_pool(load_compiler, size))
        return self._compilers

    def start_checkers(self, kernels: int) -> None:
        if self._checkers is None and (size := checkers_for(self._machine, kernels)) > 1:
            self._checkers = self.enter_context(isolated_pool(self._machine.device, size))
        if self._checkers is None:
            warm_up(self._machine.device)

    def start_guessing(self, definitions: Iterable[Definition]) -> None:
        """Begin on the untuned schedules of those that the log has no trial of."""
        database, target = self._database, self._machine.target
        wanted = [d for d in definitions if d not in self._guesses and not database.trials(d)]
        if target.interpreted or not (pool := self._compilers_for(len(wanted))):
            return
        for each in wanted:
            near = database.transfers(Space(each, target, chained=True))
            given = each, target, near, self._machine.has_gpu
            self._guesses[each] = pool.submit(_calling(untuned_schedule, *given))

    def guesses(self) -> dict[Definition, Schedule]:
        self._wait("choosing schedules", self._guesses.values())
        return {d: job.result() for d, job in self._guesses.items() if not job.exception()}

    def compile(self, specs: Iterable[KernelSpec]) -> None:
        distinct, arch = {spec.digest: spec for spec in specs}, self._machine.target.arch
        missing = [spec for spec in distinct.values() if cached_binary(spec, arch) is None]
        if missing and (pool := self._compilers_for(len(missing))):
            self._wait("compiling", [pool.submit(_calling(build, x, arch)) for x in missing])

    def package(
        self, plan: Plan, tried: Mapping[str, Binary] = {}, seconds: float = math.inf
    ) -> Package:
        """`build_package`, for which `tried` are the binaries that a tuning run has built."""
        if plan.target.interpreted:
            return Package(plan, {})
        distinct = {launch.spec.digest: launch for launch in plan.launches}
        self.start_checkers(len(distinct))
        self.compile(x.spec for digest, x in distinct.items() if digest not in tried)
        self._tell("checking kernels" if self._machine.has_gpu else "compiling", 0, 0)
        found = self._check(self._checkers, distinct, tried, seconds) if self._checkers else {}
        return build_package(
            plan,
            self._machine,
            self._database,
            tried,
            checked={digest for digest, complaint in found.items() if complaint is None},
            complaints={digest: complaint for digest, complaint in found.items() if complaint},
            seconds=seconds,
        )

    def _check(
        self,
        pool: ProcessPool,
        launches: Mapping[str, Launch],
        tried: Mapping[str, Binary],
        seconds: float,
    ) -> dict[str, str | None]:
        """What is wrong, if anything, with each kernel that could be checked, by its digest."""
        device, target = self._machine.device, self._machine.target
        each, jobs = min(seconds * pool.size / len(launches), MOST_SECONDS), {}
        for digest, x in launches.items():
            verdict = self._database.verdicts(x.definition).get(digest)
            binary = tried.get(digest) or cached_binary(x.spec, target.arch)
            if binary and not binary.misfit(target) and verdict not in ("wrong", "crash"):
                how: dict[str, Any] = {
                    "is_right": verdict == "ok" and digest in tried,
                    "seconds": each,
                }
                check = partial(check_kernel, device, x.definition, x.spec, binary, **how)
                jobs[digest] = pool.submit(partial(_check_in, check))
        self._wait("checking kernels", jobs.values())
        if any(job.exception() for job in jobs.values()):  # They may have crowded one another out.
            self.close()
        return {digest: job.result() for digest, job in jobs.items() if not job.exception()}

    def close(self) -> None:
        super().close()
        self._compilers = self._checkers = None

    def _wait(self, stage: str, jobs: Iterable[Future[Any]]) -> None:
        self._tell(stage, 0, len(jobs := list(jobs)))
        for done, _ in enumerate(as_completed(jobs), 1):
            self._tell(stage, done, len(jobs))


def _calling(function: Callable[..., Any], *arguments: Any) -> Callable[[Process], Any]:
    return lambda process: process.call(function, *arguments)


def _check_in(check: Callable[..., str | None], process: Process) -> str | None:
    return check(process=process)
