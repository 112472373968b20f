"""What a run has chosen, before it is built and checked."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ansorlite.compiler.assembly import NoRoomToCheck, assemble
from ansorlite.compiler.choosing import verdicts
from ansorlite.compiler.machine import Machine
from ansorlite.compiler.model import Model
from ansorlite.plan.kernel import Binary
from ansorlite.plan.log import Log
from ansorlite.plan.plan import Plan
from ansorlite.runtime.archive import Package
from ansorlite.runtime.build import cached
from ansorlite.runtime.device import open_device


@dataclass(frozen=True)
class Draft:
    plan: Plan
    machine: Machine
    log: Log
    binaries: Mapping[str, Binary]
    chained: bool = True

    def built(self) -> Package:
        """With every kernel compiled, and on a GPU checked."""
        try:
            return assemble(self.plan, self.machine, self.log, self.binaries, chained=self.chained)
        except NoRoomToCheck as error:
            if not self.chained:  # Only a network is compared as a whole afterwards.
                raise
            warnings.warn(str(error), stacklevel=2)
        elsewhere = replace(self.machine, device=open_device("cpu"))
        return assemble(self.plan, elsewhere, self.log, self.binaries, chained=self.chained)

    def as_it_is(self) -> Package:
        """At once. Whatever is not compiled or not checked yet will be when it is loaded."""
        target, binaries, is_checked = self.plan.target, {}, self.machine.has_gpu
        for digest, launch in {x.spec.digest: x for x in self.plan.launches}.items():
            if binary := self.binaries.get(digest) or cached(launch.spec, target.arch):
                binaries[digest] = binary
            verdict = verdicts(self.log, launch.definition, target).get(digest)
            is_checked = is_checked and digest in self.binaries and verdict == "ok"
        return Package(self.plan, binaries, target.name if is_checked else None)


class Unfinished(Model):
    """Only for saving: its kernels are compiled and checked when it is loaded."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft.as_it_is(), draft.machine)

    def _stored(self) -> Package:
        return self._package
