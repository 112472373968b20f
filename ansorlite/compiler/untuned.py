"""The schedule of a task that nobody has measured: the cost model's first choice."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from random import Random

from ansorlite.compiler.relatives import borrowed
from ansorlite.cost_model.climbing import climbed
from ansorlite.cost_model.model import CostModel
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.log import Log
from ansorlite.runtime.build import build_all
from ansorlite.sketches.space import Candidate, Space

_HARMLESS_BYTES = 64  # Of spills for each thread: a few addresses, and not a loop's operands.


def first_choice(model: CostModel, log: Log, space: Space) -> Candidate:
    """The analytical estimate alone is too rough to overrule the rules' defaults."""
    if not model.is_trained:
        return space.candidate()
    starts = map(space.candidate, borrowed(log, space))
    return climbed(space, model, Random(space.definition.key), starts)[0].candidate


def unless_it_spills(
    guess: Candidate,
    space: Space,
    build: Callable[[list[KernelSpec]], Mapping[str, object]] | None = None,
) -> Candidate:
    """Or else the default. Spills slow a kernel manyfold, and only the compiler knows of them.

    `build` gives binaries by digest. Without it, this process compiles.
    """
    build = build or partial(build_all, arch=space.target.arch)

    def spilled(candidate: Candidate) -> float:
        built = build([candidate.spec]).get(candidate.spec.digest)
        return built.spilled_bytes if isinstance(built, Binary) else math.inf

    if (amount := spilled(guess)) <= _HARMLESS_BYTES:
        return guess
    return guess if amount < spilled(space.candidate()) else space.candidate()
