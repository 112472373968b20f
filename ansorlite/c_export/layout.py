"""Where an export keeps things: positions in its frame, and offsets in a session's memory."""

from __future__ import annotations

from ansorlite.ir.index import Ix
from ansorlite.ir.phases import phases_of
from ansorlite.plan.dispatch import Tiles, own_values
from ansorlite.plan.plan import ALIGNMENT, capacity
from ansorlite.runtime.archive import Package
from ansorlite.runtime.state import StatePair

CELL_BYTES = 8


class Layout:
    def __init__(self, package: Package) -> None:
        plan = self._plan = package.plan
        fed, kept = {p.input for p in package.state}, {p.output for p in package.state}
        #: The caller's tensors, and their buffers.
        self.inputs = {name: x for name, x in plan.inputs.items() if name not in fed}
        self.outputs = {name: y for name, y in plan.outputs.items() if name not in kept}
        ends = [*plan.inputs.values(), *plan.outputs.values()]
        self.most_dims = max([1, *(len(plan.buffers[name].shape) for name in ends)])
        self.phases = phases_of(plan, plan.launches) if plan.size_rules.has_phases else []
        #: The plan of each phase, or else the whole.
        self.parts = list(map(plan.in_phase, self.phases)) or [plan]
        holders = {(cache.input, cache.output): name for name, cache in plan.caches.items()}
        moving = [*self.inputs.values(), *self.outputs.values()]
        moving += (x for pair in map(self.ends, package.state) if pair not in holders for x in pair)
        outer = {name: position for position, name in enumerate(moving)}
        between = self._between_phases()
        #: The position of the address that kernels use for a buffer, if it has one.
        self.addresses = outer | {name: len(moving) + n for n, name in enumerate(between)}
        #: The position of the address to which each result is copied after the last phase.
        self.deliveries = {name: outer[name] for name in between if name in outer}
        self._first_formula = len(moving) + len(between)
        self.formulas: dict[Ix | Tiles, int] = {}
        for _, value in (each for launch in plan.launches for each in own_values(launch)):
            self.position(value)

        self.session_bytes = 0
        self._reserve(CELL_BYTES * (self.frame_size + 1))  # The table.
        arena = self._reserve(max(part.arena_bytes for part in self.parts))
        #: The offset of each buffer that never moves.
        self.homes = {x: arena + at for part in self.parts for x, at in part.offsets.items()}
        self.homes |= {name: self._reserve(self._capacity(name)) for name in plan.caches}
        self.scratch = {key: self._reserve(size) for key, size in self._scratch_bytes().items()}
        looped = {after for loop in plan.size_rules.loops for _, after in loop}
        #: The offset and the bytes of each buffer between phases. A loop's result has two.
        self.kept = {
            name: (
                self._reserve(self._capacity(name) * (1 + (name in looped))),
                self._capacity(name),
            )
            for name in between
        }
        #: The same for each state, and its position unless it is a cache.
        self.states: dict[StatePair, tuple[int, int, int | None]] = {}
        for pair in package.state:
            if holder := holders.get(self.ends(pair)):
                self.states[pair] = self.homes[holder], self._capacity(holder), None
            else:
                size = max(map(self._capacity, self.ends(pair)))
                self.states[pair] = self._reserve(2 * size), size, outer[self.ends(pair)[0]]

    @property
    def frame_size(self) -> int:
        return self._first_formula + len(self.formulas)

    def position(self, value: Ix | Tiles) -> int:
        """That of a formula, which is added to the frame if it is new."""
        return self.formulas.setdefault(value, self.frame_size)

    def ends(self, pair: StatePair) -> tuple[str, str]:
        return self._plan.inputs[pair.input], self._plan.outputs[pair.output]

    def _between_phases(self) -> list[str]:
        ends = (x.fields[side].values() for x in self.phases for side in ("inputs", "outputs"))
        given, buffers = set(self._plan.inputs.values()), self._plan.buffers
        return list(
            dict.fromkeys(x for own in ends for x in own if x in buffers and x not in given)
        )

    def _capacity(self, name: str) -> int:
        return capacity(self._plan.buffers[name])

    def _reserve(self, size: int) -> int:
        start = self.session_bytes
        self.session_bytes += -(-size // ALIGNMENT) * ALIGNMENT
        return start

    def _scratch_bytes(self) -> dict[tuple[int, str], int]:
        """By graph branch and role."""
        sizes: dict[tuple[int, str], int] = {}
        for part in self.parts:
            for launch, slot in zip(part.launches, part.slots, strict=True):
                tiles = launch.spec.counters
                for role, each in ("partials", launch.spec.partial_bytes), ("arrivals", 4):
                    sizes[slot.track, role] = max(sizes.get((slot.track, role), 0), tiles * each)
        return sizes
