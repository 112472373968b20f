"""The workers of a tuning run: a compiler on every core, and one measuring actor for each GPU."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from ansorlite.errors import Error
from ansorlite.ir.definition import Definition
from ansorlite.measure.bench import Measurement
from ansorlite.measure.builder import Builder
from ansorlite.measure.cluster import ray_session
from ansorlite.measure.pool import Failure, Job, Pool, SetUp, advance
from ansorlite.measure.runner import Runner
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.target import Target
from ansorlite.runtime import cache


@dataclass(frozen=True)
class Limits:
    build_seconds: float = 20.0
    run_seconds: float = 10.0


class Workers:
    """Results arrive through callbacks, which run inside `advance`."""

    def __init__(self, ray: Any, target: Target, gpus: int, limits: Limits, folder: str) -> None:
        self.ray, self.target, self.limits = ray, target, limits
        #: Every binary that was built and fits, by its kernel's digest.
        self.binaries: dict[str, Binary] = {}
        resources = ray.cluster_resources()
        if resources.get("GPU", 0) < gpus or resources.get("CPU", 0) < 1:
            raise Error(f"the Ray session has too few CPUs or GPUs for tuning: {resources}")
        runner, builder = (
            ray.remote(num_cpus=0, num_gpus=1)(Runner),
            ray.remote(num_cpus=1)(Builder),
        )
        self.runners = Pool(ray, lambda: runner.remote(target), gpus)
        settings = cache.settings()
        self.builders = Pool(ray, lambda: builder.remote(folder, settings), int(resources["CPU"]))

    @property
    def unfinished(self) -> int:
        return self.builders.unfinished + self.runners.unfinished

    def advance(self, seconds: float = 0.05) -> None:
        advance(self.ray, [self.runners, self.builders], seconds)

    def abandon(self) -> None:
        """Drop the kernels that no compiler has been given yet."""
        self.builders.backlog.clear()

    def close(self) -> None:
        self.runners.close()
        self.builders.close()

    def build(
        self,
        spec: KernelSpec,
        then: Callable[[Binary | Failure], None],
        patience: float = 1.0,
        *,
        urgent: bool = False,
    ) -> None:
        def built(result: Binary | Failure | str) -> None:
            if isinstance(result, str):
                then(Failure("compile_error", result))
            elif isinstance(result, Binary) and (cause := result.misfit(self.target)):
                then(Failure("too_large", cause))
            else:
                if isinstance(result, Binary):
                    self.binaries[spec.digest] = result
                then(result)

        seconds = patience * self.limits.build_seconds
        self.builders.submit(Job("build", (spec, self.target.arch), seconds, built), urgent=urgent)

    def trial(
        self,
        definition: Definition,
        spec: KernelSpec,
        then: Callable[[Measurement], None],
        *,
        cold: str = "nothing",
        thorough: bool = False,
        patience: float = 1.0,
    ) -> None:
        """Build, check and time a kernel. Whatever goes wrong becomes its outcome.

        `cold` is what each launch finds outside the cache: "nothing", "weights" or "inputs".
        """

        def report(result: Measurement | Failure) -> None:
            if isinstance(result, Failure):
                result = Measurement(result.outcome, message=result.message)
            then(result)

        def run(binary: Binary | Failure) -> None:
            if isinstance(binary, Failure):
                report(binary)
                return
            arguments = definition, spec, binary, cold, thorough
            answers = SetUp(definition.key, "prepare", (definition,))
            seconds = patience * self.limits.run_seconds
            self.runners.submit(Job("measure", arguments, seconds, report, answers))

        if spec.digest in self.binaries:
            run(self.binaries[spec.digest])
        else:
            self.build(spec, run, patience)


@contextmanager
def hired(target: Target, gpus: Sequence[int], limits: Limits | None = None) -> Iterator[Workers]:
    with (
        ray_session(gpus) as ray,
        tempfile.TemporaryDirectory(prefix="ansorlite-", ignore_cleanup_errors=True) as folder,
        closing(Workers(ray, target, len(gpus), limits or Limits(), folder)) as workers,
    ):
        yield workers
