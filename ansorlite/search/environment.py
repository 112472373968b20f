"""Where a run measures: on this machine's GPUs, on a cluster's, or nowhere."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ansorlite.errors import Error
from ansorlite.measure.cluster import connect, nodes_of
from ansorlite.measure.workers import cards_of
from ansorlite.plan.log import Log
from ansorlite.runtime.cores import cores
from ansorlite.runtime.machine import Machine, machine_for
from ansorlite.search.jobs import NetworkJob, TaskJob
from ansorlite.search.measuring import MeasuringRunner
from ansorlite.search.predicting import PredictingRunner
from ansorlite.search.run import Run
from ansorlite.search.runner import Runner
from ansorlite.search.settings import Settings


@dataclass(frozen=True)
class Environment:
    #: Where the result will run in this process, and the GPU that it is made for.
    machine: Machine
    #: This machine's GPUs, or None for a cluster's.
    gpus: Sequence[int] | None
    #: That compile.
    cores: int

    @property
    def measures(self) -> bool:
        return self.gpus is None or self.machine.has_gpu

    def runner(self, run: Run, jobs: Sequence[TaskJob | NetworkJob]) -> Runner:
        if self.measures:
            return MeasuringRunner(run, jobs, is_remote=not self.machine.has_gpu)
        return PredictingRunner(run, jobs, self.machine.device)

    def prepare(self, log: Log) -> None:
        """A run that measures must be able to add to it; any other only needs it to exist."""
        if self.measures:
            log.check_writable()
        else:
            log.create()


@contextmanager
def environment_for(settings: Settings) -> Iterator[Environment]:
    """Set up the machines that a run uses.

    On a cluster, tuning is for the GPU here, or else for `target`, or else for the commonest model
    of GPU.
    """
    device, target, address = settings.device, settings.target, settings.address
    machine = machine_for(device, target)
    if address is None:
        yield Environment(machine, machine.gpus(device), cores())
        return
    with connect(address) as ray:
        cards = [card for card, _ in cards_of(ray).most_common()]
        wanted = machine.target.name if machine.has_gpu or target else None
        if (card := next((c for c in cards if wanted in (None, c.name)), None)) is None:
            found = ", ".join(card.name for card in cards) or "none"
            raise Error(f"the cluster at {address} has no {wanted or 'GPU'}; its GPUs are: {found}")
        compilers = sum(count for count, _ in nodes_of(ray).values())
        yield Environment(replace(machine, target=card), None, max(compilers, 1))
