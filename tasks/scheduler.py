"""The task scheduler: whose turn it is, so that trials go where they shorten the network most."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ansorlite.errors import Error
from ansorlite.ir.graph import Alternative, Program
from ansorlite.ir.structure import contraction
from ansorlite.tasks.task import Task

STRATEGIES = ("gradient", "round-robin")

_ALPHA = 0.2  # The weight of recent progress against hope.
_BETA = 2.0  # A task is expected to get within this factor of the speed of the best similar task.
_WINDOW = 24  # The trials over which recent progress is taken.
WARM_UP = 8  # Every task gets this many trials before any gradient counts, if the budget allows.
_NOISE = 0.005  # A smaller gain does not put off early stopping.
# An alternative is tried once the main task that it replaces is tuned. One that repeats a task's
# work in each tile is tried only if that task is bound by its launch.
_LAUNCH_BOUND_US = 4.0
_TUNED = 24
_PROBATION = 16  # Trials for each of its tasks, after which it must have come near.
#: What more trials may still gain, and what a short kernel may gain from its neighbours.
_TO_GAIN, _FROM_NEIGHBOURS, _MOST_FROM_NEIGHBOURS_US = 0.06, 0.2, 2.0

_Kind = tuple[bool, ...]


def check_strategy(strategy: str) -> None:
    if strategy not in STRATEGIES:
        raise Error(f"unknown task scheduler {strategy!r}; choose from {', '.join(STRATEGIES)}")


class Offer(NamedTuple):
    """An alternative by the keys of its tasks, with one for each call. Alike ones are equal."""

    new: tuple[str, ...]
    old: tuple[str, ...]
    #: Those of `old` whose work each tile would do again.
    repeated: tuple[str, ...] = ()

    @staticmethod
    def of(program: Program, alternative: Alternative) -> Offer:
        def keys(numbers: Iterable[int]) -> tuple[str, ...]:
            return tuple(program.calls[n].definition.key for n in sorted(numbers))

        new = tuple(call.definition.key for _, call in sorted(alternative.calls.items()))
        repeated = alternative.dropped if alternative.repeats_work else ()
        return Offer(new, keys(alternative.numbers), keys(repeated))


@dataclass
class Progress:
    """How one task has fared."""

    task: Task
    #: What the cost model says of it, which stands in until a trial has ended.
    predicted: float = math.inf
    #: The best latency after each finished trial; infinite until one succeeds.
    curve: list[float] = field(default_factory=list)
    #: Trials that were handed out, finished or not.
    granted: int = 0
    last_gain: int = 0
    exhausted: bool = False

    @property
    def best(self) -> float:
        return self.curve[-1] if self.curve else math.inf

    @property
    def expected(self) -> float:
        return self.curve[-1] if self.curve else self.predicted


class TaskScheduler:
    def __init__(
        self,
        tasks: Sequence[Task],
        strategy: str = "gradient",
        early_stopping: int | None = None,
        optional: Mapping[str, Sequence[Offer]] | None = None,
        mixes: Sequence[Mapping[str, int]] = (),
    ) -> None:
        """`early_stopping` retires a task after that many trials without a gain.

        `optional` has the keys of the tasks that only alternatives have, each with those.
        `mixes` has the calls of each task at several sizes of a network with ranges. The aim is
        then the geometric mean of its latencies, so that small sizes count as much as large ones.
        """
        check_strategy(strategy)
        self.progress = {task.key: Progress(task) for task in tasks}
        self.optional, self._mixes = optional or {}, mixes
        self._strategy, self._patience = strategy, early_stopping or math.inf
        self.warm_up = WARM_UP
        self._kinds = {task.key: _kind(task) for task in tasks}

    @property
    def latency(self) -> float:
        """The sum of the best times by weight, without the optional tasks."""
        states = (state for key, state in self.progress.items() if key not in self.optional)
        return sum(state.task.weight * state.best for state in states if state.task.weight)

    def is_hopeful(self, key: str) -> bool:
        """Whether the task is needed, or is part of an alternative that has come near."""
        return key not in self.optional or any(map(self.has_come_near, self.optional[key]))

    def has_come_near(self, offer: Offer) -> bool:
        new, old = (sum(self.progress[key].best for key in keys) for keys in offer[:2])
        return new < old * (1 + _TO_GAIN) + min(old * _FROM_NEIGHBOURS, _MOST_FROM_NEIGHBOURS_US)

    def _is_on_probation(self, key: str) -> bool:
        def is_due(offer: Offer) -> bool:
            main = max(map(self.progress.__getitem__, offer.old), key=_network_us)
            return (main.granted >= _TUNED or main.exhausted) and all(
                self.progress[part].best < _LAUNCH_BOUND_US for part in offer.repeated
            )

        return self.progress[key].granted < _PROBATION and any(map(is_due, self.optional[key]))

    def grant(self, key: str, trials: int) -> None:
        """Note that trials were handed out. None at all means that the task's space is used up."""
        self.progress[key].granted += trials
        self.progress[key].exhausted |= trials == 0

    def observe(self, key: str, latency: float | None) -> None:
        """Note a finished trial; a failed one has no latency."""
        state = self.progress[key]
        if latency is not None and latency < state.best * (1 - _NOISE):
            state.last_gain = len(state.curve) + 1
        state.curve.append(min(state.best, latency or math.inf))
        state.granted = max(state.granted, len(state.curve))

    def by_share(self) -> list[Task]:
        """The tasks that are not optional, from the one that counts most in the objective."""
        weights = self._weights()
        needed = (state for key, state in self.progress.items() if key not in self.optional)
        return [s.task for s in sorted(needed, key=lambda s: -_share(s, weights))]

    def pick(self, among: Container[str] | None = None) -> Task | None:
        """The task to try next, or None once all have stopped."""
        live = [
            state
            for key, state in self.progress.items()
            if among is None or key in among
            if not state.exhausted and len(state.curve) - state.last_gain < self._patience
            if self.is_hopeful(key) or self._is_on_probation(key)
        ]
        if not live:
            return None
        weights = self._weights()
        least = min(live, key=lambda state: (state.granted, -_share(state, weights)))
        # Until something is known of every task, the gradient would favour those with a result.
        is_known = all(state.curve or math.isfinite(state.predicted) for state in live)
        if self._strategy == "round-robin" or least.granted < self.warm_up or not is_known:
            return least.task
        speeds = defaultdict[_Kind, float](float)
        for key, state in self.progress.items():
            kind = self._kinds[key]
            speeds[kind] = max(speeds[kind], state.task.flops / state.best)

        def promise(state: Progress) -> tuple[float, int]:
            key = state.task.key
            return _gain(state, weights[key], speeds[self._kinds[key]]), -state.granted

        return max(live, key=promise).task

    def _weights(self) -> dict[str, float]:
        """How much each task's time counts in the objective."""
        states, mixed = self.progress, defaultdict[str, float](float)
        for mix in self._mixes:
            times = (calls * states[key].expected for key, calls in mix.items())
            total = sum(filter(math.isfinite, times)) or 1.0
            for key, calls in mix.items():
                mixed[key] += calls / total / len(self._mixes)
        scale = 1 / self.latency if self._mixes and self.latency else 1.0
        return {key: mixed.get(key, state.task.weight * scale) for key, state in states.items()}


def _gain(state: Progress, weight: float, fastest: float) -> float:
    """The expected drop in the network's latency for one more trial.

    `fastest` is the most operations in a microsecond that any similar task reaches.
    """
    best, trials = state.expected, max(state.granted, 1)
    if not math.isfinite(best):
        return math.inf if state.granted < 4 * WARM_UP else 0.0  # Every trial has failed.
    earlier = [value for value in state.curve[-_WINDOW - 1 :] if math.isfinite(value)] or [best]
    waiting = state.granted - len(state.curve)
    recent = (earlier[0] - best) / (_WINDOW + waiting)
    # Both hopes fade as trials pass; small tasks never reach a large similar one's speed.
    lag = best - _BETA * state.task.flops / fastest if fastest else 0.0
    hope = (best + max(lag, 0.0) / 2) / trials
    return weight * (_ALPHA * recent + (1 - _ALPHA) * hope)


def _network_us(state: Progress) -> float:
    return state.task.weight * state.best


def _share(state: Progress, weights: Mapping[str, float]) -> float:
    return weights[state.task.key] * state.expected if math.isfinite(state.expected) else 0.0


def _kind(task: Task) -> _Kind:
    """Tasks are similar if the same ones among their reductions are matrix products."""
    stages = task.definition.stages
    return tuple(contraction(total) is not None for stage in stages for total in stage.reductions)
