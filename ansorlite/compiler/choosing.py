"""Which schedule each call gets, going by a log."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Program
from ansorlite.plan.kernel import toolchain
from ansorlite.plan.log import Log
from ansorlite.plan.records import NetworkRecord, Record
from ansorlite.plan.target import TARGETS, Target
from ansorlite.sketches.space import Candidate, Space, is_own, warn_of_missing_rule

#: If this many of a task's best records describe kernels that are no longer generated, all do.
_STALE_LIMIT = 16

Guess = Callable[[Space], Candidate]


class Choice(NamedTuple):
    #: One for each call. A candidate for the call's fusion takes over its producer as well.
    candidates: tuple[Candidate, ...]
    tracks: int = 1
    #: The numbers of the calls whose launches are spaced.
    spaced: frozenset[int] = frozenset()

    @staticmethod
    def of(program: Program, best: Mapping[Definition, Candidate]) -> Choice:
        """What does best where nothing has been timed inside the network."""
        candidates = tuple(best[call.definition] for call in program.calls)
        return Choice(candidates, spaced=frozenset(range(len(candidates))))


def is_local(record: Record | NetworkRecord, target: Target) -> bool:
    return (record.gpu, record.toolchain) == (target.name, toolchain())


def counts(record: Record, log: Log, target: Target) -> bool:
    """Whether it is a result for this GPU, toolchain and state of the cache, and not a hint."""
    return is_local(record, target) and (record.flushed == log.flushed or record.outcome != "ok")


def by_speed(log: Log, space: Space) -> list[Record]:
    """Generated kernels that worked, those whose times count first; a later verdict overrules."""
    latest = {
        (r.gpu, r.toolchain, r.kernel, counts(r, log, space.target)): r
        for r in log.trials.get(space.definition.key, ())
        if not r.schedule.is_library
    }
    working = [(not key[-1], r) for key, r in latest.items() if r.outcome == "ok"]
    ordered = [r for _, r in sorted(working, key=lambda pair: (pair[0], pair[1].latency_us))]
    if ordered and space.lacks_rule(ordered[0].schedule):
        warn_of_missing_rule(ordered[0].schedule)
    return [record for record in ordered if not space.lacks_rule(record.schedule)]


def measured(log: Log, space: Space) -> Iterator[tuple[Candidate, Record]]:
    """From the fastest down, the records whose times count: same source, GPU and toolchain."""
    stale = 0
    for record in by_speed(log, space):
        if not counts(record, log, space.target) or stale == _STALE_LIMIT:
            return
        candidate = space.candidate(record.schedule)
        if candidate.spec.digest == record.kernel:
            yield candidate, record
        elif candidate.schedule == record.schedule:  # Else it may be from a wider space.
            stale += not is_own(record.schedule)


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


def verdicts(log: Log, definition: Definition, target: Target) -> dict[str, str]:
    """The latest outcome of each kernel that was tried on this GPU and toolchain."""
    records = log.trials.get(definition.key, ())
    return {record.kernel: record.outcome for record in records if is_local(record, target)}


def rivals(log: Log, space: Space) -> list[tuple[Candidate, Record]]:
    """The libraries that may compete and have had their trial, each with its latest record."""
    records = log.trials.get(space.definition.key, ()) if log.vendor else ()
    latest = {
        r.kernel: r for r in records if r.schedule.is_library and counts(r, log, space.target)
    }
    offered = space.libraries.values() if latest else ()
    return [(c, latest[c.spec.digest]) for c in offered if c.spec.digest in latest]


def preferences(log: Log, space: Space, guess: Guess | None = None) -> Iterator[Candidate]:
    """Measured kernels from the fastest down, hints from other records, a guess, the default."""
    known = verdicts(log, space.definition, space.target)
    hints = (space.candidate(record.schedule) for record in by_speed(log, space)[:4])
    fastest = (candidate for candidate, _ in measured(log, space))
    for candidate in itertools.chain(fastest, hints, map(guess, [space]) if guess else ()):
        if known.get(candidate.spec.digest, "ok") == "ok":
            yield candidate
    yield space.candidate()


def network_choice(
    log: Log, program: Program, spaces: Mapping[Definition, Space], target: Target
) -> Choice | None:
    """What was chosen inside this network: the latest choice here, or else another GPU's."""
    records = [r for r in log.networks.get(program.key, ()) if len(r.kernels) == len(program.calls)]
    local = [record for record in records if is_local(record, target)]
    has_trials = any(next(measured(log, space), None) for space in spaces.values())
    if local:
        record = local[-1]
    elif records and not has_trials:
        record = min(records, key=lambda r: (r.gpu != target.name, statistics.median(r.times_us)))
    else:
        return None
    definitions = [
        (program.fusions[n].call if n in record.fused and n in program.fusions else call).definition
        for n, call in enumerate(program.calls)
    ]
    rules = next((space.rules for space in spaces.values()), ())
    fused = {d: Space(d, target, chained=True, rules=rules) for d in {*definitions} - {*spaces}}
    pairs, every = list(zip(definitions, record.schedules, strict=True)), {**spaces, **fused}
    candidates = {pair: every[pair[0]].candidate(pair[1]) for pair in set(pairs)}
    chosen = tuple(candidates[pair] for pair in pairs)
    is_same = tuple(candidate.spec.digest for candidate in chosen) == record.kernels
    choice = Choice(chosen, record.tracks, frozenset(record.spaced))
    return choice if is_same or not has_trials else None


def choose(
    log: Log, program: Program, spaces: Mapping[Definition, Space], target: Target, guess: Guess
) -> Choice:
    if (chosen := network_choice(log, program, spaces, target)) is not None:
        return chosen
    best = {d: next(preferences(log, spaces[d], guess)) for d in program.weights}
    return Choice.of(program, best)


def fused_calls(program: Program, candidates: Sequence[Candidate]) -> tuple[int, ...]:
    return tuple(
        number
        for number, fusion in program.fusions.items()
        if candidates[number].nest.definition == fusion.call.definition
    )


def record_of(
    program: Program, target: Target, choice: Choice, times_us: Sequence[float]
) -> NetworkRecord:
    return NetworkRecord(
        program.key,
        target.name,
        toolchain(),
        tuple(candidate.schedule for candidate in choice.candidates),
        tuple(candidate.spec.digest for candidate in choice.candidates),
        tuple(round(time, 2) for time in times_us),
        fused_calls(program, choice.candidates),
        choice.tracks,
        tuple(sorted(choice.spaced)),
    )
