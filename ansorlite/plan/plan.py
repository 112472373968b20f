"""A plan: a tree of steps on named buffers, and where each buffer lives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Buffer
from ansorlite.ir.index import highest, product
from ansorlite.plan.kernel import KernelSpec
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import Target

ALIGNMENT = 256


@dataclass(frozen=True)
class Launch:
    """Run a kernel. Its definition and schedule are kept so that it can be printed again."""

    definition: Definition
    schedule: Schedule
    spec: KernelSpec
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    label: str = ""


@dataclass(frozen=True)
class If:
    """Run one of two branches, by a buffer that holds one bool. Both write the same results."""

    condition: str
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


Step: TypeAlias = "Launch | If"


def in_order(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step of the tree, each branch after its condition."""
    for step in steps:
        yield step
        if isinstance(step, If):
            yield from in_order(step.then + step.otherwise)


def capacity(buffer: Buffer) -> int:
    """The bytes that a buffer needs when its symbols are at their highest."""
    size = highest(product(buffer.shape)) * dtypes.ITEMSIZE[buffer.dtype]
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Plan:
    target: Target
    #: From the user's names to buffers, in the user's order.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    buffers: Mapping[str, Buffer]
    constants: Mapping[str, np.ndarray[Any, Any]]
    steps: tuple[Step, ...]

    @cached_property
    def launches(self) -> list[Launch]:
        return [step for step in in_order(self.steps) if isinstance(step, Launch)]

    @cached_property
    def offsets(self) -> dict[str, int]:
        """Each buffer's place in one arena. Buffers that are never live together share bytes.

        An overlapped kernel touches no buffer until all before it have ended, so it needs no care.
        """
        first: dict[str, int] = dict.fromkeys(self.inputs.values(), 0)
        last: dict[str, float] = {}
        for time, step in enumerate(in_order(self.steps)):
            for name in (step.condition,) if isinstance(step, If) else step.inputs + step.outputs:
                if name not in self.constants:
                    first.setdefault(name, time)
                    last[name] = time
        # Inputs outlive the run, so that it can be replayed for timing.
        last |= dict.fromkeys([*self.inputs.values(), *self.outputs.values()], float("inf"))
        offsets: dict[str, int] = {}
        live: list[tuple[int, int, str]] = []
        for name in sorted(first, key=first.__getitem__):
            live = sorted(block for block in live if last[block[2]] >= first[name])
            size, place = capacity(self.buffers[name]), 0
            for start, end, _ in live:
                if start - place >= size:
                    break
                place = max(place, end)
            offsets[name] = place
            live.append((place, place + size, name))
        return offsets

    @property
    def arena_bytes(self) -> int:
        ends = (place + capacity(self.buffers[name]) for name, place in self.offsets.items())
        return max(ends, default=0)
