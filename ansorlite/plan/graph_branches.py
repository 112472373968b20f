"""Graph branches: independent launches run side by side, as parallel paths of a CUDA graph.

Logs, saved models and profiles call a branch a *track*. The launches on one track run in order.
"""

from __future__ import annotations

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
    """A slot for each pair of inputs and outputs. No element of a buffer may be written twice."""
    writers: dict[str, list[int]] = defaultdict(list)
    members: list[list[int]] = [[] for _ in range(tracks)]
    slots: list[Slot] = []
    # Once a launch has ended, so have this many on each track.
    clocks: list[list[int]] = []

    def known_after(numbers: Iterable[int]) -> list[int]:
        ticks = zip([0] * tracks, *(clocks[number] for number in numbers), strict=True)
        return [max(each) for each in ticks]

    for number, (inputs, outputs) in enumerate(launches):
        needed = {writer for name in inputs for writer in writers[name]}
        known = known_after(needed)
        idle = [t for t in range(tracks) if known[t] == len(members[t])]
        continued = [t for t in idle if needed.intersection(members[t][-1:])]
        track = (continued or idle or sorted(range(tracks), key=lambda t: members[t][-1]))[0]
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
