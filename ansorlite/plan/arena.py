"""Placing blocks in one arena, so that those which are never live together share bytes."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

_MOST_LIVE = 600  # Placing each block among its conflicts takes quadratic time.


class Block(NamedTuple):
    size: int
    #: The first and the last step at which it is live.
    first: int
    last: int


def assign_offsets(blocks: Mapping[str, Block]) -> dict[str, int]:
    """Each block's offset. The largest go first, so that small ones cannot split their room."""
    conflicts: dict[str, list[str]] = {}
    live: list[str] = []
    for name in sorted(blocks, key=lambda name: blocks[name].first):
        conflicts[name] = [other for other in live if blocks[other].last >= blocks[name].first]
        for other in conflicts[name]:
            conflicts[other].append(name)
        if len(live := [*conflicts[name], name]) > _MOST_LIVE:
            return _by_size(blocks)
    offsets: dict[str, int] = {}
    for name in sorted(conflicts, key=lambda name: -blocks[name].size):
        place = 0
        for start, other in sorted((offsets[r], r) for r in conflicts[name] if r in offsets):
            if start - place >= blocks[name].size:
                break
            place = max(place, start + blocks[other].size)
        offsets[name] = place
    return offsets


def _by_size(blocks: Mapping[str, Block]) -> dict[str, int]:
    """A block takes the place of a dead one of its own size, or else a new place."""
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    offsets, end = {}, 0
    for name, (size, first, last) in sorted(blocks.items(), key=lambda item: item[1].first):
        if taken[size] and taken[size][0][0] < first:
            offsets[name] = heapq.heappop(taken[size])[1]
        else:
            offsets[name], end = end, end + size
        heapq.heappush(taken[size], (last, offsets[name]))
    return offsets
