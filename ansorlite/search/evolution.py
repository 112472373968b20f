"""Evolutionary search over one task's schedules, with the cost model as the judge of fitness."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random

from ansorlite.cost_model.examples import Array, describe
from ansorlite.cost_model.model import CostModel
from ansorlite.plan.schedule import Answer, Schedule
from ansorlite.sketches.space import Candidate, Space

_FIRST_POPULATION = 128
_IMMIGRANTS = 16
_GENERATIONS = 2
_CHILDREN = 48
_PARENTS = 12
_MOST_KEPT = 512
_MUTATION = 0.85
_RANDOM_PICKS = 0.05
#: The spread of the noise on predictions, which lets near-ties take turns.
_DOUBT = 0.04


@dataclass(frozen=True)
class _Individual:
    candidate: Candidate
    row: Array


class Evolution:
    """Proposes schedules and observes what became of them. It never proposes a kernel twice."""

    def __init__(self, space: Space, model: CostModel, seed: int) -> None:
        self.space, self._model = space, model
        self._random = Random(f"{seed} {space.definition.key}")
        self._population: dict[Schedule, _Individual] = {}
        self._tried: set[Schedule] = set()
        self._kernels: set[str] = set()
        self._measured: list[tuple[float, Candidate]] = []
        self._first: list[Candidate] = [space.candidate()]

    def suggest(self, schedules: Iterable[Schedule]) -> None:
        """Have these tried before anything that evolution finds."""
        self._first += map(self.space.candidate, schedules)

    def exclude(self, candidate: Candidate, kernel: str) -> None:
        self._tried.add(candidate.schedule)
        self._kernels.add(kernel)
        self._population.pop(candidate.schedule, None)

    def claim(self, candidate: Candidate) -> bool:
        """Take a candidate for a trial, unless its very kernel has had one."""
        if candidate.schedule in self._tried:
            return False
        is_new = candidate.spec.digest not in self._kernels
        self.exclude(candidate, candidate.spec.digest)
        return is_new

    def observe(self, candidate: Candidate, latency_us: float | None) -> None:
        self._model.observe(self.space.definition.key, describe(candidate.nest), latency_us)
        if latency_us is not None:
            everything = [*self._measured, (latency_us, candidate)]
            self._measured = heapq.nsmallest(_PARENTS, everything, key=lambda pair: pair[0])

    def propose(self, count: int) -> list[Candidate]:
        """Up to `count` new candidates; none once the space is used up."""
        chosen: list[Candidate] = []
        while self._first and len(chosen) < count:
            chosen += filter(self.claim, [self._first.pop(0)])
        for _ in range(3):
            if len(chosen) < count:
                self.evolve()
                picks = filter(self.claim, self._picks())
                chosen += (pick for _, pick in zip(range(count - len(chosen)), picks, strict=False))
        return chosen

    def evolve(self) -> None:
        random = self._random
        newcomers = _IMMIGRANTS if len(self._population) > _PARENTS else _FIRST_POPULATION
        self._admit(self.space.sample(random) for _ in range(newcomers))
        for _ in range(_GENERATIONS):
            fittest = [candidate for candidate, _ in self.ranked()[:_PARENTS]]
            if parents := [candidate for _, candidate in self._measured] + fittest:
                self._admit([self._child(parents) for _ in range(_CHILDREN)])
        for candidate, _ in self.ranked()[_MOST_KEPT:]:
            del self._population[candidate.schedule]

    def ranked(self) -> list[tuple[Candidate, float]]:
        """The untried population with its predicted times, fastest first."""
        individuals = list(self._population.values())
        if not individuals:
            return []
        times = self._model.predict_us([individual.row for individual in individuals]).tolist()
        pairs = zip((individual.candidate for individual in individuals), times, strict=True)
        return sorted(pairs, key=lambda pair: pair[1])

    def _admit(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            if candidate.schedule not in self._tried and candidate.schedule not in self._population:
                self._population[candidate.schedule] = _Individual(
                    candidate, describe(candidate.nest)
                )

    def _child(self, parents: list[Candidate]) -> Candidate:
        random = self._random
        first, second = random.choice(parents), random.choice(parents)
        if random.random() < _MUTATION:
            return self.space.candidate(mutated(first, random), random)
        return self.space.candidate(crossed(first.schedule, second.schedule, random), random)

    def _picks(self) -> Iterator[Candidate]:
        """The most promising first. Those that the analysis cannot tell apart wait their turn."""
        random, alike = self._random, Counter[float]()
        ranked = [(time * random.lognormvariate(0, _DOUBT), c) for c, time in self.ranked()]
        order = []
        for time, candidate in sorted(ranked, key=lambda pair: pair[0]):
            estimate = float(self._population[candidate.schedule].row[0])
            order.append((time * 1.06 ** alike[estimate], candidate))
            alike[estimate] += 1
        for _, candidate in sorted(order, key=lambda pair: pair[0]):
            if random.random() < _RANDOM_PICKS:
                yield self.space.sample(random)
            yield candidate


def alternatives(candidate: Candidate, knob: str) -> list[Answer]:
    """A knob's other values: the two beside it if they are ordered, or else all."""
    options, answer = candidate.options[knob], candidate.schedule.knobs[knob]
    place = options.index(answer)
    near = options[max(place - 1, 0) : place + 2] if type(answer) is int else options
    return [option for option in near if option != answer]


def mutated(parent: Candidate, random: Random) -> Schedule:
    knobs = list(parent.options)
    changed = random.sample(knobs, min(random.choice((1, 1, 2, 3)), len(knobs)))
    return parent.schedule.changed(**{k: random.choice(alternatives(parent, k)) for k in changed})


def crossed(first: Schedule, second: Schedule, random: Random) -> Schedule:
    own = first.knobs
    taken = {k: v for k, v in second.answers if k not in own or random.random() < 0.5}
    return first.changed(**taken)
