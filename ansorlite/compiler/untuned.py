"""The schedule of a task that nobody has measured: the cost model's first choice."""

from __future__ import annotations

from random import Random

from ansorlite.compiler.relatives import borrowed
from ansorlite.cost_model.climbing import climbed
from ansorlite.cost_model.model import CostModel
from ansorlite.plan.log import Log
from ansorlite.sketches.space import Candidate, Space


def first_choice(model: CostModel, log: Log, space: Space) -> Candidate:
    """The analytical estimate alone is too rough to overrule the rules' defaults."""
    if not model.is_trained:
        return space.candidate()
    starts = map(space.candidate, borrowed(log, space))
    return climbed(space, model, Random(space.definition.key), starts)[0].candidate
