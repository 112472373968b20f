"""The workers of a tuning run: a compiler on every core, and one measuring actor for each GPU."""

from __future__ import annotations

import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ansorlite.errors import Error
from ansorlite.ir.definition import Definition
from ansorlite.measure.bench import Measurement
from ansorlite.measure.builder import Builder
from ansorlite.measure.cluster import is_connected, nodes_of, on_node, ray_session
from ansorlite.measure.gpu_worker import GpuWorker
from ansorlite.measure.limits import Limits
from ansorlite.measure.pool import Failure, Job, Pool, SetUp, advance
from ansorlite.plan.kernel import Binary, KernelSpec, toolchain
from ansorlite.plan.target import Target
from ansorlite.runtime import cache, files

_CALL_SECONDS = 60.0
_LOOK_SECONDS = 1.0  # Between looks for nodes that have joined.
_SURVEY_SECONDS, _STRAGGLER_SECONDS = 120, 10  # For the first node to name its GPU, and the rest.


class Workers:
    """Results arrive through callbacks, which run inside `advance`."""

    def __init__(
        self, ray: Any, target: Target, gpus: int | None, limits: Limits, folder: str
    ) -> None:
        """With `gpus` None, the pool uses whatever nodes the cluster has at each moment."""
        self.ray, self.target, self.limits = ray, target, limits
        #: Every binary that was built and fits, by its kernel's digest.
        self.binaries: dict[str, Binary] = {}
        self._nodes: set[str] | None = set() if gpus is None else None
        self._looked, self._staffed = -math.inf, time.monotonic()
        resources = ray.cluster_resources()
        if resources.get("GPU", 0) < (gpus or 0) or resources.get("CPU", 0) < 1:
            raise Error(f"the Ray session has too few CPUs or GPUs for tuning: {resources}")
        gpu_worker, builder = _gpu_worker(ray), ray.remote(num_cpus=1)(Builder)
        disk = (None, {}) if gpus is None else (folder, cache.settings())
        self.gpu_workers = Pool(
            ray, lambda node: on_node(gpu_worker, node).remote(target.name), gpus or 0
        )
        self.builders = Pool(
            ray,
            lambda node: on_node(builder, node).remote(toolchain(), *disk),
            0 if gpus is None else int(resources["CPU"]),
        )

    @property
    def unfinished(self) -> int:
        return self.builders.unfinished + self.gpu_workers.unfinished

    def advance(self, seconds: float = 0.05) -> None:
        pools = self.gpu_workers, self.builders
        if self._nodes is not None and time.monotonic() - self._looked > _LOOK_SECONDS:
            self._follow_cluster(self._nodes)
        if not any(worker.running for pool in pools for worker in pool.workers) and self.unfinished:
            time.sleep(seconds)  # Until a node joins.
        advance(self.ray, pools, seconds)

    def _follow_cluster(self, known: set[str]) -> None:
        now = self._looked = time.monotonic()
        for node, counts in nodes_of(self.ray).items():
            if node not in known:
                known.add(node)
                for pool, count in zip((self.builders, self.gpu_workers), counts, strict=True):
                    for _ in range(count):
                        pool.add(node)
        if self.gpu_workers.workers and self.builders.workers:
            self._staffed = now
        elif now - self._staffed > self.limits.unstaffed_seconds:
            lacking = "core that can compile" if self.gpu_workers.workers else self.target.name
            raise Error(f"the cluster has had no {lacking} for {self.limits.unstaffed_seconds:g} s")

    def abandon(self) -> None:
        """Drop the jobs that no worker has been given yet."""
        self.builders.backlog.clear()
        self.gpu_workers.backlog.clear()

    def close(self) -> None:
        self.gpu_workers.close()
        self.builders.close()

    def call(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], then: Callable[[Any], None]
    ) -> None:
        """Have a compiler's core call a function. `then` gets its result, or a `Failure`."""
        self.builders.submit(Job("call", (function, arguments), _CALL_SECONDS, then))

    def build(
        self,
        spec: KernelSpec,
        then: Callable[[Binary | Failure], None],
        patience: float = 1.0,
        *,
        urgent: bool = False,
        limits: Limits | None = None,
    ) -> None:
        def on_built(result: Binary | Failure | Exception) -> None:
            if isinstance(result, Exception):
                raise Error(str(result))
            if isinstance(result, Binary) and (cause := result.misfit(self.target)):
                result = Failure("too_large", cause)
            if isinstance(result, Binary):
                self.binaries[spec.digest] = result
            then(result)

        limits = limits or self.limits
        arguments, seconds = (spec, self.target.arch, limits), patience * limits.build_timeout
        job = Job("build", arguments, seconds, on_built, limit=limits.citation("build_timeout"))
        self.builders.submit(job, urgent=urgent)

    def trial(
        self,
        definition: Definition,
        spec: KernelSpec,
        then: Callable[[Measurement], None],
        *,
        cold: str = "nothing",
        thorough: bool = False,
        patience: float = 1.0,
        limits: Limits | None = None,
    ) -> None:
        """Build, check and time a kernel. Whatever goes wrong becomes its outcome.

        `cold` is what each launch finds outside the cache: "nothing", "weights" or "inputs".
        """
        limits = limits or self.limits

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
            seconds, limit = patience * limits.run_timeout, limits.citation("run_timeout")
            self.gpu_workers.submit(Job("measure", arguments, seconds, report, answers, limit))

        if cause := limits.excess(spec):
            report(Failure("too_large", cause))
        elif spec.digest in self.binaries:
            run(self.binaries[spec.digest])
        else:
            self.build(spec, run, patience, limits=limits)


def _gpu_worker(ray: Any) -> Any:
    return ray.remote(num_cpus=0, num_gpus=1)(GpuWorker)


def cards_of(ray: Any) -> Counter[Target]:
    """The GPUs of a cluster, going by one on each node."""
    counts = {node: gpus for node, (_, gpus) in nodes_of(ray).items() if gpus}
    probes = {node: on_node(_gpu_worker(ray), node).remote(None) for node in counts}
    answers, cards = {probes[node].start.remote(): node for node in counts}, Counter[Target]()
    if answers and not ray.wait(list(answers), timeout=_SURVEY_SECONDS)[0]:
        raise Error(f"none of the cluster's GPUs came free in {_SURVEY_SECONDS} s")
    ready, busy = ray.wait(list(answers), num_returns=len(answers), timeout=_STRAGGLER_SECONDS)
    if busy:
        warnings.warn(f"the GPUs of {len(busy)} of the cluster's nodes are busy", stacklevel=2)
    for answer in ready:
        try:
            cards[ray.get(answer)] += counts[answers[answer]]
        except ray.exceptions.RayError as error:
            warnings.warn(
                f"a node's GPU cannot be used: {getattr(error, 'cause', error)}", stacklevel=2
            )
    for probe in probes.values():
        ray.kill(probe)
    return cards


@contextmanager
def worker_pool(
    target: Target, gpus: Sequence[int] | None, limits: Limits | None = None
) -> Iterator[Workers]:
    """`gpus` are this machine's. None takes those of the cluster that has been joined."""
    count = None if gpus is None else len(gpus)
    cache.tidy()
    is_borrowed = is_connected()
    with files.scratch_folder() as folder, ray_session(gpus or ()) as ray:
        workers = Workers(ray, target, count, limits or Limits(), folder)
        try:
            yield workers
        finally:
            if is_borrowed:  # Our own Ray takes its actors with it, and may be gone already.
                workers.close()
