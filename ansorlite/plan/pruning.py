"""Logs as a whole: what they hold, their union, and the records that are worth keeping."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ansorlite.plan.records import AnyRecord, NetworkRecord, PrecisionRecord, Record


def _group(record: Record | NetworkRecord) -> tuple[str, str, str, str]:
    """Times can be compared within a group."""
    key = record.definition.key if isinstance(record, Record) else record.network
    return key, record.gpu, record.toolchain, record.timed


@dataclass
class Summary:
    count: int = 0
    failed: int = 0
    #: Of each kernel, or each choice for a network, by its latest record.
    times_us: dict[object, float | None] = field(default_factory=dict)

    @property
    def best_us(self) -> float | None:
        return min(filter(None, self.times_us.values()), default=None)


def summaries(records: Iterable[AnyRecord]) -> dict[tuple[str, str, str, str], Summary]:
    """Summarise records by task or network, GPU, toolchain and method of timing."""
    found: dict[tuple[str, str, str, str], Summary] = defaultdict(Summary)
    for record in records:
        if isinstance(record, PrecisionRecord):
            continue
        summary, times = found[_group(record)], record.times_us
        summary.count += 1
        summary.failed += not times
        what = record.kernel if isinstance(record, Record) else record.kernels
        summary.times_us[what] = statistics.median(times) if times else None
    return found


def distinct(records: Iterable[AnyRecord]) -> list[AnyRecord]:
    """The last copy of each, since a later record overrules."""
    return list(dict.fromkeys(reversed(list(records))))[::-1]


def _kernel(record: Record) -> tuple[str, str, str]:
    return record.gpu, record.toolchain, record.kernel


def prune_records(
    records: Sequence[AnyRecord], keep: int, is_current: Callable[[Record], bool]
) -> list[AnyRecord]:
    """Each network's precisions, last choice and kernels, each task's fastest, and every failure.

    Kernels for networks, lone ones and libraries do not compete, and stale ones push out no
    current one.
    """
    networks = {_group(r): r for r in records if isinstance(r, NetworkRecord)}
    trials = [record for record in records if isinstance(record, Record)]
    failed = {_kernel(record) for record in trials if record.outcome != "ok"}
    chosen = {(r.gpu, r.toolchain, kernel) for r in networks.values() for kernel in r.kernels}
    kept: set[AnyRecord] = {*networks.values(), *(r for r in trials if _kernel(r) in failed)}
    kept.update(r for r in records if isinstance(r, PrecisionRecord))
    groups: dict[object, list[Record]] = defaultdict(list)
    for record in {(_kernel(r), r.timed): r for r in trials if _kernel(r) not in failed}.values():
        kind = "overlap" in record.schedule.knobs, record.schedule.is_library
        groups[_group(record), kind].append(record)
    for working in groups.values():
        working.sort(key=lambda record: statistics.median(record.times_us))
        current = (record for record in working if is_current(record))
        kept.update(working[:keep], itertools.islice(current, keep))
        kept.update(record for record in working if _kernel(record) in chosen)
    return [record for record in records if record in kept]
