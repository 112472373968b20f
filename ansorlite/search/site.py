"""Where a run measures: on this machine's GPUs, on a cluster's, or nowhere."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ansorlite.compiler.machine import Machine, machine_for
from ansorlite.errors import Error
from ansorlite.measure.cluster import joined
from ansorlite.measure.workers import cards_of
from ansorlite.plan.log import Log


@dataclass(frozen=True)
class Site:
    #: Where the result will run in this process, and the GPU that it is made for.
    machine: Machine
    #: This machine's GPUs, or None for a cluster's.
    gpus: Sequence[int] | None

    @property
    def measures(self) -> bool:
        return self.gpus is None or self.machine.has_gpu

    def prepare(self, log: Log) -> None:
        """A run that measures must be able to add to it; any other only needs it to exist."""
        if self.measures:
            log.check_writable()
        else:
            log.create()


@contextmanager
def site_for(device: str | None, target: str | None, address: str | None) -> Iterator[Site]:
    """On a cluster, tuning is for the GPU here, or else `target`, or else its commonest model."""
    machine = machine_for(device, target)
    if address is None:
        yield Site(machine, machine.gpus(device))
        return
    with joined(address) as ray:
        cards = [card for card, _ in cards_of(ray).most_common()]
        wanted = machine.target.name if machine.has_gpu or target else None
        if (card := next((c for c in cards if wanted in (None, c.name)), None)) is None:
            found = ", ".join(card.name for card in cards) or "none"
            raise Error(f"the cluster at {address} has no {wanted or 'GPU'}; its GPUs are: {found}")
        yield Site(replace(machine, target=card), None)
