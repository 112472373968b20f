"""Graph branches: independent launches run side by side, as parallel paths of a CUDA graph.

Logs, saved models and profiles call a branch a *track*. The launches on one track run in order.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

MOST_TRACKS = 4


@dataclass(frozen=True)
class Slot:
    """Where a launch runs. Launches are named by their numbers."""

    track: int
    #: Those on other tracks that it waits for.
    after: tuple[int, ...]
    #: All below this number have ended before it touches a buffer.
    ended: int


def checked_tracks(stored: Any) -> int:
    if stored not in range(1, MOST_TRACKS + 1):
        raise ValueError(f"{stored!r} is not a number of tracks")
    return int(stored)


def assign(launches: Iterable[tuple[Sequence[str], Sequence[str]]], tracks: int) -> list[Slot]:
    """A slot for each pair of inputs and outputs. No run may write an element of a buffer twice.

    Neighbours with the same buffers, as the buckets of one call, stay on one track.
    """
    writers: dict[str, list[int]] = defaultdict(list)
    members: list[list[int]] = [[] for _ in range(tracks)]
    slots: list[Slot] = []
    # Once a launch has ended, so have this many on each track.
    clocks: list[list[int]] = []

    def known_after(numbers: Iterable[int]) -> list[int]:
        ticks = zip([0] * tracks, *(clocks[number] for number in numbers), strict=True)
        return [max(each) for each in ticks]

    previous = None
    for number, (inputs, outputs) in enumerate(launches):
        needed = {writer for name in inputs for writer in writers[name]}
        known = known_after(needed)
        idle = [t for t in range(tracks) if known[t] == len(members[t])]
        continued = [t for t in idle if needed.intersection(members[t][-1:])]
        track = (continued or idle or sorted(range(tracks), key=lambda t: members[t][-1]))[0]
        if (inputs, outputs) == previous:
            track = slots[-1].track
        previous = inputs, outputs
        before, after = members[track][-1:], list[int]()
        for writer in sorted(needed, reverse=True):
            other = slots[writer].track
            if known_after(before + after)[other] < clocks[writer][other]:
                after.append(writer)
        clock = known_after(before + after)
        running = (own[n] for own, n in zip(members, clock, strict=True) if n < len(own))
        slots.append(Slot(track, tuple(after), min(running, default=number)))
        members[track].append(number)
        clock[track] += 1
        clocks.append(clock)
        for name in outputs:
            writers[name].append(number)
    return slots


def critical_path(slots: Sequence[Slot], times: Sequence[float], wait: float) -> float:
    """When the last launch ends, if one that waits for another track starts `wait` later."""
    ends, tails = list[float](), defaultdict[int, float](float)
    for slot, time in zip(slots, times, strict=True):
        start = max([tails[slot.track], *(ends[other] for other in slot.after)])
        ends.append(start + wait * bool(slot.after) + time)
        tails[slot.track] = ends[-1]
    return max(ends, default=0.0)


def slots_among(slots: Sequence[Slot], running: Sequence[int]) -> list[Slot]:
    """The slots of the launches that run, numbered anew. They inherit the waits of the others."""
    places = {number: place for place, number in enumerate(running)}
    tails: dict[int, int] = {}
    # For each launch, the running ones whose end is its end: at most one on each track.
    ends: list[dict[int, int]] = []
    kept = []
    for number, slot in enumerate(slots):
        before = (*slot.after, tails[slot.track]) if slot.track in tails else slot.after
        waits = dict(sorted(pair for other in before for pair in ends[other].items()))
        if number in places:
            after = tuple(other for track, other in waits.items() if track != slot.track)
            kept.append(Slot(slot.track, after, bisect_left(running, slot.ended)))
            waits = {slot.track: places[number]}
        tails[slot.track] = number
        ends.append(waits)
    return kept
