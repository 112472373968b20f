"""From the kernel events of a trace to each launch's part in a network's time."""

from __future__ import annotations

import itertools
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ansorlite.measure.timing import affordable_rounds, time_us
from ansorlite.plan.graph_branches import Slot
from ansorlite.plan.kernel import ENTRY
from ansorlite.runtime.device import Work

_ROUNDS, _REPEATS = 5, 5

#: The grid, and the threads of a program. All kernels have one name, so only this tells them apart.
Look = tuple[int, int, int]


class Event(NamedTuple):
    start: float
    end: float
    look: Look


@dataclass(frozen=True)
class Replay:
    """One run. Times are in microseconds from its start, and by the numbers of the launches."""

    events: Mapping[int, Event]
    #: From when all that a launch waits for had ended, to its own end.
    busy: Mapping[int, float]
    #: The same, with each moment shared evenly among the launches that were busy in it.
    shares: Mapping[int, float]
    #: To the start of the next run.
    period: float

    @property
    def idle(self) -> float:
        return self.period - sum(self.shares.values())


def record_trace(run: Work, run_us: float) -> list[dict[str, Any]]:
    """The events of runs back to back, in Chrome's format. Each takes about `run_us`."""
    runs = affordable_rounds(_ROUNDS * _REPEATS, run_us)
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        time_us([run], max(runs // _REPEATS, 1), min(runs, _REPEATS))
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder) / "trace.json"))
        return list(json.loads(path.read_text())["traceEvents"])


def replays(
    trace: Iterable[Mapping[str, Any]], looks: Sequence[Look], slots: Sequence[Slot]
) -> list[Replay]:
    """Each run that the trace holds whole, with the next one. An empty launch has no event."""
    runs: dict[object, list[Event]] = defaultdict(list)
    for x in trace:
        if x.get("cat") == "kernel" and x["name"].lower() == ENTRY:  # It writes "Kernel".
            facts, start = x["args"], float(x["ts"])
            look = facts["grid"][0], facts["grid"][1], facts["block"][0]
            runs[facts["correlation"]].append(Event(start, start + float(x["dur"]), look))
    waits, found = _waits(looks, slots), []
    # The events of one graph launch share a number. Should several launches, they follow in turn.
    size = max(len(waits), 1)
    cut = (x[n : n + size] for x in map(sorted, runs.values()) for n in range(0, len(x), size))
    for run, following in itertools.pairwise(sorted(cut)):
        zero = run[0].start
        events = [Event(start - zero, end - zero, look) for start, end, look in run]
        if len(run) == len(following) and (matched := _match_events(events, looks, waits)):
            found.append(_attribute_time(matched, waits, following[0].start - zero))
    return found


def _waits(looks: Sequence[Look], slots: Sequence[Slot]) -> dict[int, set[int]]:
    """Map each launch that has tiles to the launches that must end before it can work."""
    waits, tails = {}, dict[int, set[int]]()
    ends: list[set[int]] = []
    for number, (look, slot) in enumerate(zip(looks, slots, strict=True)):
        before = tails.get(slot.track, set()).union(*(ends[other] for other in slot.after))
        if look[0]:
            waits[number] = before
        ends.append({number} if look[0] else before)
        tails[slot.track] = ends[-1]
    return waits


def _match_events(
    events: Sequence[Event], looks: Sequence[Look], waits: Mapping[int, set[int]]
) -> dict[int, Event] | None:
    """Find each launch's trace event: a launch starts after those that it waits for.

    Where two tracks have launches that look alike, the one that could start first is tried first.
    """
    if len(events) != len(waits):
        return None
    alike: dict[Look, list[int]] = defaultdict(list)
    for number in waits:
        alike[looks[number]].append(number)
    stack: list[dict[int, Event]] = [{}]
    tried = set()
    while stack:
        if len(known := stack.pop()) == len(events):
            return known
        if (state := frozenset(known)) not in tried:
            tried.add(state)
            event = events[len(known)]
            free = [n for n in alike[event.look] if n not in known and waits[n] <= state]
            ready = {n: max((known[other].end for other in waits[n]), default=0.0) for n in free}
            stack += [known | {n: event} for n in sorted(free, key=lambda n: (-ready[n], -n))]
    return None


def _attribute_time(
    events: Mapping[int, Event], waits: Mapping[int, set[int]], period: float
) -> Replay:
    """Share out a replay's time among its kernels.

    With programmatic dependent launch (PDL) a kernel starts early and waits; that time counts as
    the earlier kernel's.
    """
    spans = {
        n: (min(max([e.start, *(events[other].end for other in waits[n])]), e.end), e.end)
        for n, e in events.items()
    }
    edges = sorted((time, is_end, n) for n in spans for is_end, time in enumerate(spans[n]))
    shares, active, last = dict.fromkeys(events, 0.0), set[int](), 0.0
    for time, is_end, number in edges:
        for other in active:
            shares[other] += (time - last) / len(active)
        (active.remove if is_end else active.add)(number)
        last = time
    return Replay(events, {n: end - start for n, (start, end) in spans.items()}, shares, period)
