"""Calls with their right answers, which an export's example program runs and compares.

If no GPU has checked the kernels, the calls reach every one of them.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import BinaryIO

import numpy as np

from ansorlite.compiler.importing import in_phases
from ansorlite.errors import Error
from ansorlite.ir import dtypes
from ansorlite.ir.extents import Sizes, modest_size
from ansorlite.ir.graph import Call, Program
from ansorlite.ir.index import Symbol, evaluate, lone_atom
from ansorlite.ir.size_rules import satisfy
from ansorlite.measure.samples import network_inputs
from ansorlite.measure.simulation import simulate
from ansorlite.plan.dispatch import room_guards
from ansorlite.plan.plan import Plan
from ansorlite.runtime.archive import Package
from ansorlite.runtime.executables import Executable
from ansorlite.runtime.sizes import sizes_for
from ansorlite.runtime.tensors import Array, concrete

_MOST_CALLS, _MOST_ELEMENTS = 256, 1 << 27
#: Where data decide what runs, float inputs are shifted by each in turn until all has run.
_SHIFTS = 0.0, 0.0, 1.0, -1.0, 0.5, -0.5, 4.0, -4.0
_ADVICE = "save the model, load it on its GPU, and export it there"

#: The sizes of calls that follow one another, from an empty state.
Episode = Sequence[Sizes]
Run = Callable[[Mapping[str, Array]], dict[str, Array]]


class Episodes:
    """Chooses the sizes of the stored calls."""

    def __init__(self, package: Package) -> None:
        plan = self._plan = package.plan
        self._is_checked, self._has_state = package.checked_on is not None, bool(package.state)
        self._guards = (*plan.size_rules.guards, *(guard for _, guard in room_guards(plan)))
        #: The shape after a call of each state that has a growing dimension, by its symbol.
        self._growing: dict[str, tuple[str, int]] = {}
        #: The symbols that stay as the first call of an episode set them.
        self._held: set[str] = set()
        for pair in package.state:
            shape = plan.buffers[plan.inputs[pair.input]].shape
            for axis, (dim, symbol) in enumerate(
                zip(pair.dims, map(lone_atom, shape), strict=True)
            ):
                if isinstance(symbol, Symbol) and dim.follows:
                    self._held.add(symbol.name)
                elif isinstance(symbol, Symbol):
                    if symbol.low > 0:
                        raise Error(
                            f"in C the state {pair.input!r} starts empty and cannot be assigned, "
                            f"so give {symbol.name!r} a range from 0"
                        )
                    self._growing[symbol.name] = plan.outputs[pair.output], axis

    def choose(self) -> list[Episode]:
        plan, symbols = self._plan, self._plan.symbols
        modest = {x.name: min(modest_size(x.low, x.high), max(x.low, 7)) for x in symbols}
        if self._is_checked:
            empty = [-x.index for x in symbols if x.name in self._growing]
            first = satisfy([*self._guards, *empty], symbols, modest)
            return [[first]] if first is not None else []
        episodes: list[Episode] = []
        reached, tried = set[str](), set[object]()
        for launch in plan.launches:
            if launch.spec.digest in reached or launch.bucket in tried:
                continue
            tried.add(launch.bucket)
            inside = [x for s, value in launch.bucket for x in (value - s.low, s.high - value)]
            if (sizes := satisfy([*self._guards, *inside], symbols, modest)) is not None:
                episodes.append(episode := self._leading_to(sizes))
                reached |= {x.spec.digest for s in episode for x in plan.launches if x.runs_at(s)}
        episodes = [[*x, *self._reading_state(x[-1])] for x in episodes or [[modest]]]
        ends = [plan.buffers[x].shape for x in (*plan.inputs.values(), *plan.outputs.values())]
        calls = [sizes for episode in episodes for sizes in episode]
        elements = sum(math.prod(concrete(shape, sizes)) for sizes in calls for shape in ends)
        if len(calls) > _MOST_CALLS or elements > _MOST_ELEMENTS:
            raise Error(
                f"no GPU has checked its kernels, and their answers are too many: {_ADVICE}"
            )
        return episodes

    def _leading_to(self, last: Sizes) -> Episode:
        """Calls that let the state grow to the sizes of the last one, by the largest steps."""
        held, goal = dict.fromkeys(self._growing, 0), {name: last[name] for name in self._growing}
        probes = self._plan.size_rules.probes(self._plan.symbols) if goal != held else []
        episode: list[Sizes] = []
        while held != goal:
            kept = held | {name: last[name] for name in self._held}
            steps = [
                (after, sizes)
                for sizes in ({**probe, **kept} for probe in (last, *probes))
                if all(evaluate(guard, sizes) >= 0 for guard in self._guards)
                and (after := self._after(sizes)) != held
                and all(after[name] <= goal[name] for name in goal)
            ]
            if not steps or len(episode) > _MOST_CALLS:
                if episode or all(evaluate(guard, {**last, **held}) >= 0 for guard in self._guards):
                    return [*episode, {**last, **held}]
                raise Error(f"no GPU has checked its kernels, nor can stored calls: {_ADVICE}")
            held, sizes = max(steps, key=lambda step: sum(step[0].values()))
            episode.append(sizes)
        return [*episode, last]

    def _reading_state(self, last: Sizes) -> Episode:
        """One more small call, if there can be one. Only it shows what the last left as state."""
        rules, symbols = self._plan.size_rules, self._plan.symbols
        if not self._has_state or (self._growing and rules.counts):
            return []
        kept = self._after(last) | {name: last[name] for name in self._held}
        legal = [
            sizes
            for sizes in ({**probe, **kept} for probe in (last, *rules.probes(symbols)))
            if all(x.low <= sizes[x.name] <= x.high for x in symbols)
            and all(evaluate(guard, sizes) >= 0 for guard in self._guards)
        ]
        flags = [symbol.name for symbol, _ in rules.readings if symbol.high == 1]
        # A flag that is not set, such as `use_cache_branch`, leaves the state unread.
        return sorted(legal, key=lambda x: (-sum(x[name] for name in flags), sum(x.values())))[:1]

    def _after(self, sizes: Sizes) -> dict[str, int]:
        shapes = {
            y: concrete(self._plan.buffers[y].shape, sizes) for y, _ in self._growing.values()
        }
        return {
            name: shapes[y][axis] if all(shapes[y]) else sizes[name]
            for name, (y, axis) in self._growing.items()
        }


def write_answers(
    file: BinaryIO, executable: Executable, package: Package, episodes: Sequence[Episode]
) -> tuple[int, set[str]]:
    """Write them as `template/net_example.c` describes. Gives their count and what they reach."""
    read, reached = {name for _, name in package.plan.size_rules.readings}, set[str]()
    running, calls = set[str](), list[tuple[int, tuple[Mapping[str, Array], ...]]]()

    def by_reference(program: Program, inputs: Mapping[str, Array]) -> dict[str, Array]:
        sizes = sizes_for(program, inputs)
        running.update(call.label for call in program.calls if call.runs_at(sizes))
        return simulate(program, inputs, executable.machine.device.where).outputs

    is_checked = package.checked_on is not None
    run: Run = partial(in_phases, _program_of(package.plan), run=by_reference)
    if is_checked and executable.machine.has_gpu:
        run = executable.run_once
    shifts = _SHIFTS if package.plan.size_rules.counts else (0.0,)
    for (attempt, shift), episode in itertools.product(enumerate(shifts), episodes):
        if attempt and calls and (is_checked or reached >= package.binaries.keys()):
            break
        running.clear()
        try:
            made = list(_calls(package, episode, run, attempt, shift))
            if not (attempt and calls and running <= reached):
                calls += enumerate(made)
            reached |= running
        except Error:  # Made-up inputs may exceed the bound on a size that data decide.
            if not package.plan.size_rules.counts:
                raise
    if not calls and not is_checked:
        raise Error(f"no GPU has checked its kernels, nor can stored calls: {_ADVICE}")
    for number, (inputs, outputs) in calls:
        file.write(struct.pack("<q", number == 0))
        stored = [(x, int(x.item()) if name in read else 0) for name, x in inputs.items()]
        for x, value in stored + [(y.astype(np.float64), 0) for y in outputs.values()]:
            file.write(struct.pack(f"<{x.ndim + 2}q", *x.shape, value, x.nbytes) + x.tobytes())
    return len(calls), reached


def _calls(
    package: Package, episode: Episode, run: Run, first_seed: int, shift: float
) -> Iterator[tuple[Mapping[str, Array], Mapping[str, Array]]]:
    """The inputs and outputs of each call."""
    plan, state = package.plan, dict[str, Array]()
    for seed, sizes in enumerate(episode, first_seed):
        inputs = plan.size_rules.with_readings(network_inputs(plan.at(sizes), seed), sizes)
        floats = {name: x for name, x in inputs.items() if x.dtype.name in dtypes.FLOATS}
        inputs |= {name: np.asarray(x + shift, x.dtype) for name, x in floats.items()}
        zeros = {pair.input: np.zeros_like(inputs.pop(pair.input)) for pair in package.state}
        state = state or zeros
        outputs = run(inputs | state)
        for pair in package.state:
            if (present := outputs.pop(pair.output)).size:
                state[pair.input] = present
        yield inputs, outputs


def _program_of(plan: Plan) -> Program:
    """Each call is labelled with its kernel's digest."""
    calls = tuple(
        Call(x.definition, x.inputs, x.outputs, x.spec.digest, bucket=x.bucket, lookups=x.lookups)
        for x in plan.launches
    )
    parts = plan.inputs, plan.outputs, plan.buffers, plan.constants, calls
    return Program(*parts, caches=plan.caches, size_rules=plan.size_rules)
