"""Placing blocks in one arena, so that those which are never live together share bytes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Block(NamedTuple):
    size: int
    #: The first and the last step at which it is live.
    first: int
    last: int


def placed(blocks: Mapping[str, Block]) -> dict[str, int]:
    """Each block's offset. The largest go first, so that small ones cannot split their room."""
    rivals: dict[str, list[str]] = {}
    live: list[str] = []
    for name in sorted(blocks, key=lambda name: blocks[name].first):
        rivals[name] = [other for other in live if blocks[other].last >= blocks[name].first]
        for other in rivals[name]:
            rivals[other].append(name)
        live = [*rivals[name], name]
    offsets: dict[str, int] = {}
    for name in sorted(rivals, key=lambda name: -blocks[name].size):
        place = 0
        for start, other in sorted((offsets[r], r) for r in rivals[name] if r in offsets):
            if start - place >= blocks[name].size:
                break
            place = max(place, start + blocks[other].size)
        offsets[name] = place
    return offsets
