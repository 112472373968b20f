"""A search that a user's policy steers in place of evolution."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from ansorlite.cost_model.examples import describe
from ansorlite.cost_model.model import CostModel
from ansorlite.errors import Error, expect
from ansorlite.search.evolution import Evolution
from ansorlite.sketches.space import Candidate, Space

_UNMEASURED = 32  # Asked for at a time without a GPU, where the cost model picks among them.


class Policy(Protocol):
    def propose(self, count: int) -> Iterable[Candidate]: ...

    def observe(self, candidate: Candidate, latency_us: float | None) -> None: ...


#: Makes one task's policy from its space, and a function that predicts candidates' times.
PolicyMaker = Callable[[Space, Callable[[Sequence[Candidate]], list[float]]], Policy]


class CustomSearch(Evolution):
    """The default and the log's hints still come first, and no kernel is tried twice."""

    patience = 32

    def __init__(self, space: Space, model: CostModel, seed: int, make: PolicyMaker) -> None:
        super().__init__(space, model, seed)
        self._policy = make(space, self._predict)
        if not all(callable(getattr(self._policy, name, None)) for name in ("propose", "observe")):
            raise Error("a policy needs the methods propose(count) and observe(candidate, us)")

    def observe(self, candidate: Candidate, latency_us: float | None) -> None:
        super().observe(candidate, latency_us)
        self._policy.observe(candidate, latency_us)

    def evolve(self) -> None:
        self._admit(self._ideas(_UNMEASURED))

    def _ideas(self, count: int) -> Iterator[Candidate]:
        proposed = self._policy.propose(count)
        expect("what a policy proposes", proposed, Iterable, "a list of candidates")
        for candidate in proposed:
            expect("each proposal of a policy", candidate, Candidate, "a candidate of its space")
            yield self.space.candidate(candidate.schedule)

    def _predict(self, candidates: Sequence[Candidate]) -> list[float]:
        rows = [describe(candidate.nest) for candidate in candidates]
        return list(map(float, self._model.predict_us(rows))) if rows else []
