"""A plan: launches on named buffers, and where each buffer lives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.extents import Bucket, Sizes, bucket_at, own_sizes, specialize
from ansorlite.ir.graph import Buffer, Cache, symbols_of
from ansorlite.ir.index import Symbol, highest, product
from ansorlite.ir.phases import Phase
from ansorlite.ir.size_rules import NO_RULES, SizeRules
from ansorlite.plan.arena import Block, assign_offsets
from ansorlite.plan.graph_branches import Slot, assign
from ansorlite.plan.kernel import KernelSpec
from ansorlite.plan.launching import PLAIN, LaunchFlags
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
    #: The names of the ONNX nodes that it computes.
    nodes: tuple[str, ...] = ()
    #: If it has one, it runs only at the sizes in it. Other launches do its work at the others.
    bucket: Bucket = ()
    flags: LaunchFlags = PLAIN
    #: The node behind each of the kernel's bounds checks, as error messages name it.
    lookups: tuple[str, ...] = ()

    def runs_at(self, sizes: Sizes) -> bool:
        return own_sizes(self.bucket, sizes) is not None

    @property
    def static_definition(self) -> Definition:
        """What it computes in a plan at one set of sizes, without symbols."""
        return specialize(self.definition, self.bucket)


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
    launches: tuple[Launch, ...]
    #: The most graph branches that run side by side, if it has no caches or libraries.
    tracks: int = 1
    #: By the buffer that holds each.
    caches: Mapping[str, Cache] = field(default_factory=dict)
    size_rules: SizeRules = NO_RULES

    @property
    def calls_libraries(self) -> bool:
        return any(launch.spec.library for launch in self.launches)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The dimensions of its inputs that have a range, and the values read from its inputs."""
        return symbols_of((self.buffers[x] for x in self.inputs.values()), self.size_rules)

    def in_phase(self, phase: Phase) -> Plan:
        """The ordinary plan that runs one of its phases."""
        return replace(self, launches=tuple(self.launches[n] for n in phase.steps), **phase.fields)

    def at(self, sizes: Sizes | None = None) -> Plan:
        """The launches that run at these sizes, or else the highest, on buffers of those sizes."""
        if not self.symbols and not self.size_rules.has_phases:
            return self
        sizes = sizes or self.size_rules.highest(self.symbols)
        running = (launch for launch in self.launches if launch.runs_at(sizes))
        return replace(
            self,
            buffers={name: buffer.at(sizes) for name, buffer in self.buffers.items()},
            launches=tuple(replace(x, bucket=bucket_at(x.bucket, sizes)) for x in running),
            size_rules=NO_RULES,
        )

    @cached_property
    def slots(self) -> list[Slot]:
        """One for each launch."""
        if self.tracks == 1 or self.caches or self.calls_libraries:
            return [Slot(0, (), number) for number in range(len(self.launches))]
        return assign(((x.inputs, x.outputs) for x in self.launches), self.tracks)

    @cached_property
    def offsets(self) -> dict[str, int]:
        """Where each intermediate result lies in one arena. Those never live together share bytes.

        An overlapped kernel touches no buffer until all that it follows have ended, so it needs no
        care. Inputs and outputs are the caller's own tensors.
        """
        first: dict[str, int] = {}
        last: dict[str, int] = {}
        for time, (launch, slot) in enumerate(zip(self.launches, self.slots, strict=True)):
            for name in launch.outputs:
                first[name] = min(first.get(name, time), slot.ended)
            last |= dict.fromkeys(launch.inputs + launch.outputs, time)
        for name in (*self.outputs.values(), *self.caches):
            first.pop(name, None)
        return assign_offsets(
            {n: Block(capacity(self.buffers[n]), first[n], last[n]) for n in first}
        )

    @property
    def arena_bytes(self) -> int:
        ends = (place + capacity(self.buffers[name]) for name, place in self.offsets.items())
        return max(ends, default=0)
