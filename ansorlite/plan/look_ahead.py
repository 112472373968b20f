"""Which later launch's weight a kernel may prefetch into L2, while memory would otherwise idle."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ansorlite.ir import dtypes
from ansorlite.ir.index import highest
from ansorlite.plan.kernel import Packing
from ansorlite.plan.plan import Launch

_LEAST_BYTES, _MOST_BYTES = 256 << 10, 1 << 30


class Ahead(NamedTuple):
    """A weight, as it is packed for the launch that reads it."""

    name: str
    packing: Packing | None
    bytes: int


def prefetched_bytes(size: int) -> int:
    """How much of a weight of that size a kernel is told of."""
    return min(size, _MOST_BYTES) // 16 * 16


def weights_ahead(launches: Sequence[Launch]) -> list[Ahead | None]:
    """For each launch that looks ahead, the largest weight of the next one that has a large one."""

    def ahead_of(number: int, launch: Launch) -> Ahead | None:
        if all(argument.role != "ahead" for argument in launch.spec.arguments):
            return None
        for later in itertools.islice(launches, number + 1, None):
            if later.outputs != launch.outputs and _can_run_together(launch, later):
                largest = max(_weights(later), key=lambda weight: weight.bytes, default=None)
                if largest is not None and largest.bytes >= _LEAST_BYTES:
                    return largest
        return None

    return list(itertools.starmap(ahead_of, enumerate(launches)))


def _weights(launch: Launch) -> Iterator[Ahead]:
    inputs = launch.definition.inputs, launch.inputs, launch.spec.packings
    for x, name, packing in zip(*inputs, strict=True):
        if x.constant:
            size = packing.size if packing else highest(x.size)
            yield Ahead(name, packing, size * dtypes.ITEMSIZE[x.dtype])


def _can_run_together(first: Launch, second: Launch) -> bool:
    """False if their buckets have ranges for the same value that do not meet."""
    return not any(
        value == other_value and (own.high < other.low or other.high < own.low)
        for own, value in first.bucket
        for other, other_value in second.bucket
    )
