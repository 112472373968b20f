"""Evolutionary search over one task's schedules, with the cost model as the judge of fitness."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

from ansorlite.cost_model.climbing import hill_climb
from ansorlite.cost_model.examples import Array, describe
from ansorlite.cost_model.model import CostModel
from ansorlite.plan.schedule import Schedule
from ansorlite.sketches.space import Candidate, Space

_IMMIGRANTS, _MANY_IMMIGRANTS = 12, 128
_GENERATIONS = 2
_CHILDREN = 40
_PARENTS = 12
_MOST_KEPT = 256
_MUTATION = 0.85
_RANDOM_PICKS = 0.05
_MOST_RISK = 0.25  # Of failure, for a random pick.
#: The spread of the noise on predictions, which lets near-ties take turns.
_DOUBT = 0.04


@dataclass
class _Individual:
    candidate: Candidate
    row: Array
    #: Its predicted cost, and how much the model had seen then.
    cost: float = 0.0
    version: int = -1


class Evolution:
    """Proposes schedules and observes what became of them. It never proposes a kernel twice."""

    #: So many rounds of ideas without a new one show that the space is used up.
    patience = 3

    def __init__(self, space: Space, model: CostModel, seed: int) -> None:
        self.space, self._model = space, model
        self._random = Random(f"{seed} {space.definition.key}")
        self._population: dict[Schedule, _Individual] = {}
        self._tried: set[Schedule] = set()
        self._kernels: set[str] = set()
        self._measured: list[tuple[float, Candidate]] = []
        self._first: list[Schedule] = [default.schedule for default in space.defaults()]
        self._has_climbed = False
        self._leaders: Sequence[Schedule] = ()

    def suggest(self, schedules: Iterable[Schedule]) -> None:
        """Have these tried before anything that evolution finds."""
        self._first += schedules

    def adopt(self, schedules: Iterable[Schedule]) -> None:
        """Let these compete, and breed, with what evolution finds."""
        self._admit(map(self.space.candidate, schedules))

    def start_from(self, leaders: Sequence[Schedule]) -> None:
        """Take the results of a hill climb made elsewhere. The first is tried after the default."""
        self.suggest(leaders[:1])
        self._leaders, self._has_climbed = leaders, True

    def exclude(self, schedule: Schedule, kernel: str) -> None:
        self._tried.add(schedule)
        self._kernels.add(kernel)
        self._population.pop(schedule, None)

    def claim(self, candidate: Candidate) -> bool:
        """Take a candidate for a trial, unless its very kernel has had one."""
        if candidate.schedule in self._tried:
            return False
        is_new = candidate.spec.digest not in self._kernels
        self.exclude(candidate.schedule, candidate.spec.digest)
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
            chosen += filter(self.claim, [self.space.candidate(self._first.pop(0))])
        for _ in range(self.patience):
            if lacking := count - len(chosen):
                chosen += itertools.islice(filter(self.claim, self._ideas(lacking)), lacking)
        return chosen

    def _ideas(self, count: int) -> Iterator[Candidate]:
        self.evolve()
        return self._picks()

    def evolve(self) -> None:
        random, population = self._random, self._population
        if not self._has_climbed:
            starts = [x.candidate for x in population.values()] + [c for _, c in self._measured]
            for candidate, row, _ in hill_climb(self.space, self._model, random, starts):
                if candidate.schedule not in self._tried:
                    population[candidate.schedule] = _Individual(candidate, row)
            self._has_climbed = True
            return
        if self._leaders:
            self.adopt(self._leaders)
            self._leaders = ()
            return
        newcomers = _IMMIGRANTS if len(population) > _PARENTS else _MANY_IMMIGRANTS
        self._admit(self.space.sample(random) for _ in range(newcomers))
        ranked = [candidate for candidate, _ in self.ranking()]
        for candidate in ranked[_MOST_KEPT:]:
            del population[candidate.schedule]
        for generation in range(_GENERATIONS):
            if generation:
                ranked = [candidate for candidate, _ in self.ranking()]
            if parents := [candidate for _, candidate in self._measured] + ranked[:_PARENTS]:
                children = filter(self._is_new, (self._child(parents) for _ in range(_CHILDREN)))
                self._admit(self.space.candidate(child, random) for child in children)

    def ranking(self) -> list[tuple[Candidate, float]]:
        """The untried population with its predicted costs, the lowest first."""
        individuals, version = self._population.values(), self._model.trained_on
        if outdated := [x for x in individuals if x.version != version]:
            costs = self._model.costs([individual.row for individual in outdated]).tolist()
            for individual, cost in zip(outdated, costs, strict=True):
                individual.cost, individual.version = cost, version
        return sorted(((x.candidate, x.cost) for x in individuals), key=lambda pair: pair[1])

    def _is_new(self, schedule: Schedule) -> bool:
        return schedule not in self._tried and schedule not in self._population

    def _admit(self, candidates: Iterable[Candidate]) -> None:
        for new in candidates:
            if self._is_new(new.schedule):
                self._population[new.schedule] = _Individual(new, describe(new.nest))

    def _child(self, parents: list[Candidate]) -> Schedule:
        random = self._random
        first, second = random.choice(parents), random.choice(parents)
        if random.random() < _MUTATION:
            return mutate(first, random)
        return crossover(first.schedule, second.schedule, random)

    def _picks(self) -> Iterator[Candidate]:
        """The most promising first. Those that the analysis cannot tell apart wait their turn."""
        random, alike = self._random, Counter[float]()
        ranked = [(time * random.lognormvariate(0, _DOUBT), c) for c, time in self.ranking()]
        order = []
        for time, candidate in sorted(ranked, key=lambda pair: pair[0]):
            estimate = float(self._population[candidate.schedule].row[0])
            order.append((time * 1.06 ** alike[estimate], candidate))
            alike[estimate] += 1
        for _, candidate in sorted(order, key=lambda pair: pair[0]):
            if random.random() < _RANDOM_PICKS:
                drawn = self.space.sample(random)
                if self._model.risks([describe(drawn.nest)])[0] < _MOST_RISK:
                    yield drawn
            yield candidate


def mutate(parent: Candidate, random: Random) -> Schedule:
    knobs = list(parent.options)
    changed = random.sample(knobs, min(random.choice((1, 1, 2, 3)), len(knobs)))
    return parent.schedule.changed(**{k: random.choice(parent.alternatives(k)) for k in changed})


def crossover(first: Schedule, second: Schedule, random: Random) -> Schedule:
    own = first.knobs
    taken = {k: v for k, v in second.answers if k not in own or random.random() < 0.5}
    return first.changed(**taken)
