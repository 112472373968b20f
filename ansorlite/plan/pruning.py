"""Logs as a whole: what they hold, their union, and the records that are worth keeping."""

from __future__ import annotations

import hashlib
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ansorlite.plan.records import NetworkRecord, Record

AnyRecord = Record | NetworkRecord


def _group(record: AnyRecord) -> tuple[str, str, str, str]:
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
    """By task or network, GPU, toolchain and how the times were taken."""
    found: dict[tuple[str, str, str, str], Summary] = defaultdict(Summary)
    for record in records:
        summary, times = found[_group(record)], record.times_us
        summary.count += 1
        summary.failed += not times
        what = record.kernel if isinstance(record, Record) else record.kernels
        summary.times_us[what] = statistics.median(times) if times else None
    return found


def distinct(records: Iterable[AnyRecord]) -> Iterator[AnyRecord]:
    seen: set[bytes] = set()
    for record in records:
        brief = replace(record, definition=None) if isinstance(record, Record) else record  # type: ignore[arg-type]
        digest = hashlib.sha256(repr((_group(record), brief)).encode()).digest()[:16]
        if digest not in seen:
            seen.add(digest)
            yield record


def pruned(records: Sequence[AnyRecord], keep: int) -> list[AnyRecord]:
    """Each network's last choice and its kernels, each task's fastest, and all that misbehaved."""
    networks = {_group(r): r for r in records if isinstance(r, NetworkRecord)}
    chosen = {(r.gpu, r.toolchain, kernel) for r in networks.values() for kernel in r.kernels}
    latest = {(_group(r), r.kernel): r for r in records if isinstance(r, Record)}
    kept = {id(record) for record in networks.values()}
    rivals: dict[object, list[Record]] = defaultdict(list)
    for (group, _), record in latest.items():
        if record.outcome == "ok":
            rivals[group].append(record)
        is_chosen = (record.gpu, record.toolchain, record.kernel) in chosen
        if is_chosen or record.outcome in ("wrong", "crash"):
            kept.add(id(record))
    for working in rivals.values():
        kept.update(map(id, sorted(working, key=lambda r: statistics.median(r.times_us))[:keep]))
    return [record for record in records if id(record) in kept]
