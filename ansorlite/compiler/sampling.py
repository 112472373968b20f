"""Making up samples for a network whose data decide a size, or when a loop ends."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from ansorlite.compiler.importing import Fused, in_phases
from ansorlite.errors import Error
from ansorlite.ir.graph import Program
from ansorlite.measure.simulation import simulate
from ansorlite.runtime.tensors import Array
from ansorlite.tasks.memo import cache_by_identity

#: Means and standard deviations, from the one that shows most to the one that asks least.
_NORMALS = (
    (0.0, 1.0),
    (0.0, 0.1),
    (-1.0, 1.0),
    (1.0, 1.0),
    (-2.0, 1.0),
    (0.5, 0.1),
    (3.0, 0.3),
    (0.0, 0.0),
)
#: A run is taken to be endless once it has passed both.
_MOST_PHASES, _MOST_SECONDS = 256, 1.0


class NoSamples(Error):
    """Every input that was made up breaks a bound, or keeps a loop going."""


def with_working_samples(fused: Fused, where: torch.device) -> Fused:
    """The network, with samples on which its counts stay within their bounds and its loops end."""
    rules = fused.program.size_rules
    if fused.network.given is not None or not (rules.counts or rules.loops):
        return fused
    causes = []
    # The longest of a batch's lengths may have to be one of its dimensions.
    lengths = sorted({n for x in fused.samples.values() for n in x.shape if n > 1})
    has_vectors = any(x.dtype.kind == "i" and x.ndim < 2 for x in fused.samples.values())
    others = [replace(fused, normal=normal) for normal in _NORMALS]
    others[1:1] = (replace(fused, length=n) for n in lengths if has_vectors)
    for other in others:
        try:
            _run_to_the_end(other, where)
            return other
        except Error as cause:
            causes.append(cause)
    raise NoSamples(f"no generated inputs suit the network, so give sample inputs: {causes[0]}")


def _run_to_the_end(fused: Fused, where: torch.device) -> None:
    phases, deadline = itertools.count(), time.monotonic() + _MOST_SECONDS

    def run(program: Program, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if (count := next(phases)) > _MOST_PHASES and time.monotonic() > deadline:
            raise Error(f"a loop had not ended after {count} passes")
        return simulate(program, inputs, where).outputs

    in_phases(fused.program, fused.samples, run)


@cache_by_identity
def other_branches(fused: Fused, where: torch.device) -> list[Fused]:
    """A copy for each branch that its own samples do not take, if others can be made up."""
    found = []
    for other in fused.on_other_branches():
        with suppress(NoSamples):
            found.append(with_working_samples(other, where))
    return found
