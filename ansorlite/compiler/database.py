"""What a tuning log says for one GPU: which times count, and which schedule each call gets."""

from __future__ import annotations

import heapq
import itertools
import math
import statistics
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from ansorlite.compiler.untuned import untuned_tracks
from ansorlite.cost_model.model import CostModel
from ansorlite.errors import expect
from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Alternative, Call, Program
from ansorlite.ir.index import highest
from ansorlite.plan.kernel import toolchain
from ansorlite.plan.launching import UNTUNED, LaunchFlags
from ansorlite.plan.log import Log
from ansorlite.plan.records import NetworkRecord, PrecisionRecord, Record
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS, Target
from ansorlite.sketches.space import Candidate, Space, is_own, warn_of_missing_rule

#: If this many of a task's best records describe kernels that are no longer generated, all do.
_STALE_LIMIT = 16
_HINTS, _TRANSFERS = 4, 3
_FURTHEST_TRANSFER = 6.0  # In doublings, summed over a task's `_measures`.

Guess = Callable[[Space], Candidate]


class Choice(NamedTuple):
    #: One for each call. An alternative is taken if its calls have candidates for its definitions.
    candidates: tuple[Candidate, ...]
    flags: tuple[LaunchFlags, ...]
    #: How many graph branches may run side by side.
    tracks: int = 1

    @staticmethod
    def of(program: Program, best: Mapping[Definition, Candidate]) -> Choice:
        """What does best where nothing has been timed inside the network."""
        candidates = tuple(best[call.definition] for call in program.calls)
        return Choice(candidates, (UNTUNED,) * len(candidates))

    def with_flags(self, calls: Container[int], **flags: bool) -> Choice:
        """A copy of this choice in which the given calls have the given launch flags."""
        changed = (x._replace(**flags) if n in calls else x for n, x in enumerate(self.flags))
        return self._replace(flags=tuple(changed))

    def with_candidates(self, changes: Mapping[int, Candidate]) -> Choice:
        """A copy of this choice with these candidates, by the numbers of their calls."""
        held = enumerate(self.candidates)
        return self._replace(candidates=tuple(changes.get(n, old) for n, old in held))

    def of_calls(self, calls: Sequence[int]) -> Choice:
        """This choice, cut down to a program of the given calls alone."""
        candidates = tuple(self.candidates[n] for n in calls)
        return Choice(candidates, tuple(self.flags[n] for n in calls), self.tracks)


def taken_alternatives(program: Program, candidates: Sequence[Candidate]) -> list[Alternative]:
    return [
        each
        for each in program.alternatives
        if all(candidates[n].nest.definition == call.definition for n, call in each.calls.items())
    ]


def switched_calls(
    program: Program, choice: Choice, alike: Sequence[Alternative]
) -> dict[int, Call]:
    """The calls that need new candidates if these alternatives are taken, or else given up.

    Any other that has a call in common with them is given up.
    """
    taken = taken_alternatives(program, choice.candidates)
    new, used = _take_in_turn(alike if set(taken).isdisjoint(alike) else ())
    lost = (each for each in taken if each in alike or not used.isdisjoint(each.numbers))
    return {number: program.calls[number] for each in lost for number in each.calls} | new


def _logged_calls(program: Program, replaced: Sequence[int]) -> dict[int, Call]:
    """The calls of the alternatives that replace just those, the largest taken first."""
    fitting = [each for each in program.alternatives if each.calls.keys() <= set(replaced)]
    return _take_in_turn(sorted(fitting, key=lambda each: -len(each.calls)))[0]


def _take_in_turn(alternatives: Sequence[Alternative]) -> tuple[dict[int, Call], set[int]]:
    """The calls of those that overlap no earlier one, and the numbers of all that they replace."""
    calls, used = dict[int, Call](), set[int]()
    for each in alternatives:
        if used.isdisjoint(each.numbers):
            calls |= each.calls
            used |= each.numbers
    return calls, used


@dataclass(frozen=True)
class Database:
    target: Target
    log: Log = field(default_factory=Log)
    #: Whether times are taken with the cache flushed. Those of the other kind are only hints.
    flushed: bool = False
    #: Whether cuBLAS and cuDNN may be chosen. If not, what they won is left aside.
    vendor: bool = False

    def __post_init__(self) -> None:
        expect("vendor", self.vendor, bool, "True or False")

    def trials(self, definition: Definition) -> Sequence[Record]:
        return self.log.trials.get(definition.key, ())

    def is_local(self, record: Record | NetworkRecord) -> bool:
        """Whether it is from this model of GPU and this toolchain."""
        return (record.gpu, record.toolchain) == (self.target.name, toolchain())

    def counts(self, record: Record) -> bool:
        """Whether it is a result for this GPU, toolchain and state of the cache, and not a hint."""
        return self.is_local(record) and (record.flushed == self.flushed or record.outcome != "ok")

    def verdicts(self, definition: Definition) -> dict[str, str]:
        """The latest outcome of each kernel that was tried on this GPU and toolchain."""
        return {r.kernel: r.outcome for r in self.trials(definition) if self.is_local(r)}

    def by_speed(self, space: Space) -> list[Record]:
        """Generated kernels that worked, those whose times count first; a later verdict rules."""
        latest = {
            (r.gpu, r.toolchain, r.kernel, self.counts(r)): r
            for r in self.trials(space.definition)
            if not r.schedule.is_library
        }
        working = [(not key[-1], r) for key, r in latest.items() if r.outcome == "ok"]
        ordered = [r for _, r in sorted(working, key=lambda pair: (pair[0], pair[1].latency_us))]
        if ordered and space.lacks_rule(ordered[0].schedule):
            warn_of_missing_rule(ordered[0].schedule)
        return [record for record in ordered if not space.lacks_rule(record.schedule)]

    def valid_records(self, space: Space) -> Iterator[tuple[Candidate, Record]]:
        """The records with today's source, GPU and toolchain, the fastest first."""
        stale = 0
        for record in self.by_speed(space):
            if not self.counts(record) or stale == _STALE_LIMIT:
                return
            candidate = space.candidate(record.schedule)
            if candidate.spec.digest == record.kernel:
                yield candidate, record
            elif candidate.schedule == record.schedule:  # Else it may be from a wider space.
                stale += not is_own(record.schedule)

    def baselines(self, space: Space) -> list[tuple[Candidate, Record]]:
        """The vendor libraries that may compete and have been tried, with the latest record."""
        records = self.trials(space.definition) if self.vendor else ()
        latest = {r.kernel: r for r in records if r.schedule.is_library and self.counts(r)}
        offered = space.libraries.values() if latest else ()
        return [(c, latest[c.spec.digest]) for c in offered if c.spec.digest in latest]

    def transfers(self, space: Space) -> list[Schedule]:
        """The fastest schedule of each of the nearest tasks, on any GPU (transfer tuning)."""
        own, near = _measures(space.definition), []
        for record in self.log.fastest.values():
            if record.schedule.sketch in space.sketches and record.definition != space.definition:
                pairs = zip(own, _measures(record.definition), strict=True)
                if (distance := sum(abs(a - b) for a, b in pairs)) <= _FURTHEST_TRANSFER:
                    near.append((distance, record.schedule))
        return [schedule for _, schedule in heapq.nsmallest(_TRANSFERS, near, key=lambda p: p[0])]

    def preferences(self, space: Space, guess: Guess | None = None) -> Iterator[Candidate]:
        """Measured kernels from the fastest down, other records' hints, a guess, the default."""
        known = self.verdicts(space.definition)
        hints = (space.candidate(record.schedule) for record in self.by_speed(space)[:_HINTS])
        fastest = (candidate for candidate, _ in self.valid_records(space))
        for candidate in itertools.chain(fastest, hints, map(guess, [space]) if guess else ()):
            if known.get(candidate.spec.digest, "ok") == "ok":
                yield candidate
        yield space.candidate()

    def network_choice(self, program: Program, spaces: Mapping[Definition, Space]) -> Choice | None:
        """What was chosen inside this network: the latest choice here, or else another GPU's.

        A kernel that the generator now prints otherwise keeps its schedule, unless its task has
        been measured since that choice.
        """
        records = [
            record
            for record in self.log.networks.get(program.key, ())
            if len(record.kernels) == len(program.calls)
            if self.vendor or not any(schedule.is_library for schedule in record.schedules)
        ]
        if local := list(filter(self.is_local, records)):
            record = local[-1]
        elif records and not any(
            next(self.valid_records(space), None) for space in spaces.values()
        ):
            name = self.target.name
            record = min(records, key=lambda r: (r.gpu != name, statistics.median(r.times_us)))
        else:
            return None
        others = _logged_calls(program, record.fused)
        definitions = [others.get(n, call).definition for n, call in enumerate(program.calls)]
        rules = next((space.rules for space in spaces.values()), ())
        fused = {*definitions} - {*spaces}
        every = {**spaces, **{d: Space(d, self.target, chained=True, rules=rules) for d in fused}}
        calls = list(zip(definitions, record.schedules, record.kernels, strict=True))
        chosen = {call: self._successor(every[call[0]], *call[1:]) for call in set(calls)}
        return Choice(tuple(chosen[call] for call in calls), record.flags, record.tracks)

    def _successor(self, space: Space, schedule: Schedule, kernel: str) -> Candidate:
        """The kernel that a network chose, or the best for its place if that is printed no more."""
        candidate = space.candidate(schedule)
        if candidate.spec.digest == kernel:
            return candidate
        times = (r.latency_us for r in self.trials(space.definition) if r.kernel == kernel)
        bar = min(filter(None, times), default=math.inf)
        best, record = next(self.valid_records(space), (candidate, None))
        is_tried = candidate.spec.digest in self.verdicts(space.definition)
        return best if record and (is_tried or (record.latency_us or 0) < bar) else candidate

    def choose(self, program: Program, spaces: Mapping[Definition, Space], guess: Guess) -> Choice:
        if (chosen := self.network_choice(program, spaces)) is not None:
            return chosen
        best = {d: next(self.preferences(spaces[d], guess)) for d in program.weights}
        choice = Choice.of(program, best)
        tracks = untuned_tracks(CostModel.on(self.target), program, choice.candidates)
        return choice._replace(tracks=tracks)

    def add_choice(self, program: Program, choice: Choice, times_us: Sequence[float]) -> None:
        taken = taken_alternatives(program, choice.candidates)
        record = NetworkRecord(
            program.key,
            self.target.name,
            toolchain(),
            tuple(candidate.schedule for candidate in choice.candidates),
            tuple(candidate.spec.digest for candidate in choice.candidates),
            tuple(round(time, 2) for time in times_us),
            choice.flags,
            tuple(sorted(number for each in taken for number in each.calls)),
            choice.tracks,
        )
        self.log.append(record)

    def wide_nodes(self, program: Program) -> dict[str, str]:
        """The nodes that earlier runs kept in fp32 for their samples, each with the cause."""
        known = self.log.wide_nodes.get(program.key, {})
        nodes = {node for call in program.calls for node in call.nodes}
        return {node: cause for node, cause in known.items() if node in nodes}

    def add_widened(self, program: Program, nodes: Mapping[str, str]) -> None:
        """`program` is the network as it was before they were widened."""
        record = PrecisionRecord(program.key, tuple(sorted(nodes.items())))
        if nodes and record not in self.log.own_precisions:
            self.log.append(record)


@lru_cache(maxsize=4096)
def _measures(definition: Definition) -> list[float]:
    """Where a task lies among others, in doublings of its sizes and of its work."""
    y = definition.outputs[0]
    inputs = sorted((highest(x.size) for x in definition.inputs if not x.constant), reverse=True)
    reductions = sum(len(stage.reductions) for stage in definition.stages)
    sizes = (
        highest(y.size),
        highest(y.shape[-1]) if y.shape else 1,
        max(definition.flops / max(highest(y.size), 1), 16),
        *(inputs[:1] or [1]),
    )
    kind = dtypes.ITEMSIZE[y.dtype], 3 * min(reductions, 3)
    return [*(math.log2(max(size, 1)) for size in sizes), *kind]


_space = lru_cache(maxsize=64)(Space)


def is_current(record: Record) -> bool:
    """Whether today's generator is known to print that very kernel from its schedule."""
    return not is_own(record.schedule) and any(
        _space(record.definition, target, chained=chained).candidate(record.schedule).spec.digest
        == record.kernel
        for target in TARGETS.values()
        if target.name == record.gpu
        for chained in (True, False)
    )
