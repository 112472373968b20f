"""Which schedule each call gets, going by a log."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Mapping

from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Program
from ansorlite.plan.kernel import toolchain
from ansorlite.plan.records import Log, NetworkRecord, Record
from ansorlite.plan.target import Target
from ansorlite.sketches.space import Candidate, Space

#: If this many of a task's best records describe kernels that are no longer generated, all do.
_STALE_LIMIT = 16


def is_local(record: Record | NetworkRecord, target: Target) -> bool:
    return (record.gpu, record.toolchain) == (target.name, toolchain())


def by_speed(log: Log, space: Space) -> list[Record]:
    """The kernels that worked, those of this GPU and toolchain first; a later verdict overrules."""
    latest = {(r.gpu, r.toolchain, r.kernel): r for r in log.trials.get(space.definition.key, ())}
    working = [record for record in latest.values() if record.outcome == "ok"]
    return sorted(working, key=lambda r: (not is_local(r, space.target), r.latency_us))


def measured(log: Log, space: Space) -> Iterator[tuple[Candidate, Record]]:
    """From the fastest down, the records whose times count: same source, GPU and toolchain."""
    stale = 0
    for record in by_speed(log, space):
        if not is_local(record, space.target) or stale == _STALE_LIMIT:
            return
        candidate = space.candidate(record.schedule)
        if candidate.spec.digest == record.kernel:
            yield candidate, record
        elif candidate.schedule == record.schedule:  # Else it may be from a wider space.
            stale += 1


def verdicts(log: Log, definition: Definition, target: Target) -> dict[str, str]:
    """The latest outcome of each kernel that was tried on this GPU and toolchain."""
    records = log.trials.get(definition.key, ())
    return {record.kernel: record.outcome for record in records if is_local(record, target)}


def preferences(log: Log, space: Space) -> Iterator[Candidate]:
    """Measured kernels from the fastest down, then hints from other records, then the default."""
    known = verdicts(log, space.definition, space.target)
    hints = (space.candidate(record.schedule) for record in by_speed(log, space)[:4])
    fastest = (candidate for candidate, _ in measured(log, space))
    for candidate in itertools.chain(fastest, hints):
        if known.get(candidate.spec.digest, "ok") == "ok":
            yield candidate
    yield space.candidate()


def network_choice(
    log: Log, program: Program, spaces: Mapping[Definition, Space], target: Target
) -> list[Candidate] | None:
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
    pairs = list(zip((call.definition for call in program.calls), record.schedules, strict=True))
    candidates = {pair: spaces[pair[0]].candidate(pair[1]) for pair in set(pairs)}
    chosen = [candidates[pair] for pair in pairs]
    is_current = tuple(candidate.spec.digest for candidate in chosen) == record.kernels
    return chosen if is_current or not has_trials else None


def choose(
    log: Log, program: Program, spaces: Mapping[Definition, Space], target: Target
) -> list[Candidate]:
    if (chosen := network_choice(log, program, spaces, target)) is not None:
        return chosen
    best = {definition: next(preferences(log, space)) for definition, space in spaces.items()}
    return [best[call.definition] for call in program.calls]
