"""Calls with their right answers, which an export's example program runs and compares."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
import torch

from ansorlite.c_export.episodes import ADVICE, Episode
from ansorlite.compiler.importing import in_phases
from ansorlite.errors import Error
from ansorlite.ir import dtypes
from ansorlite.ir.graph import Call, Program
from ansorlite.measure.samples import network_inputs
from ansorlite.measure.simulation import simulate
from ansorlite.plan.plan import Plan
from ansorlite.runtime.archive import Package
from ansorlite.runtime.executables import Executable
from ansorlite.runtime.index_faults import IndexFault
from ansorlite.runtime.sizes import sizes_for
from ansorlite.runtime.tensors import Array

Run = Callable[[Mapping[str, Array]], dict[str, Array]]
#: The inputs and outputs of a call.
Stored = tuple[Mapping[str, Array], Mapping[str, Array]]


class _Change(NamedTuple):
    """What is done to made-up inputs."""

    shift: float = 0.0
    #: One in so many floats is kept, and the others are 0.
    sparsity: int = 1
    scale: float = 1.0
    #: What every integer becomes, if they are changed.
    integer: int | None = None

    def apply(self, x: Array) -> Array:
        if x.dtype.name not in dtypes.FLOATS:
            return x if self.integer is None else np.full_like(x, self.integer)
        is_kept = np.arange(x.size).reshape(x.shape) % self.sparsity == 0
        return np.asarray(np.where(is_kept, x * self.scale + self.shift, 0), x.dtype)


#: Made-up inputs may hold a bad index, exceed the bound on a size that data decide, select nothing,
#: or miss a branch. Each of these is then tried in turn, until all kernels have run.
_CHANGES = (
    *(_Change(), _Change(), _Change(integer=0)),
    *(_Change(shift) for shift in (1.0, -1.0, 0.5, -0.5, 4.0, -4.0)),
    *(_Change(scale=scale) for scale in (4.0, 16.0)),
    *(_Change(sparsity=n) for n in (4, 64, 1024)),
    _Change(integer=1),
)


class _Reference:
    """Runs a plan's formulas, and notes the kernels that would have run."""

    def __init__(self, program: Program, where: torch.device) -> None:
        self._program, self._where = program, where
        self.running: set[str] = set()
        #: Those whose faults would show. After an empty selection, any upstream of it could hide.
        self.tested: set[str] = set()

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        calls, counted = list[Call](), dict[str, int]()
        outputs = in_phases(self._program, inputs, partial(self._run_phase, calls), counted)
        written = {y for call in calls for y in call.outputs}
        empty = [
            symbol.name
            for symbol, buffer in self._program.size_rules.counts
            if buffer in written and symbol.high > 1 and counted[symbol.name] == 0
        ]
        fuller = sizes_for(self._program, inputs) | counted | dict.fromkeys(empty, 1)
        self.running.update(call.label for call in calls)
        self.tested.update(call.label for call in calls if not (empty and call.runs_at(fuller)))
        return outputs

    def _run_phase(
        self, calls: list[Call], phase: Program, inputs: Mapping[str, Array]
    ) -> dict[str, Array]:
        sizes = sizes_for(phase, inputs)
        calls += (call for call in phase.calls if call.runs_at(sizes))
        simulation = simulate(phase, inputs, self._where)
        if simulation.bad_lookups:
            raise IndexFault(f"{simulation.bad_lookups[0]} was given an index outside its table")
        return simulation.outputs


def _choose_calls(
    executable: Executable, package: Package, episodes: Sequence[Episode]
) -> tuple[list[tuple[int, Stored]], set[str]]:
    """Each call with its place in its episode, and the kernels that they test."""
    is_checked = package.checked_on is not None
    program, machine = _program_of(package.plan), executable.machine
    has_counts = bool(package.plan.size_rules.counts)
    calls, reached = list[tuple[int, Stored]](), set[str]()
    #: Episodes that may be stored only if others test some of their kernels.
    pending: list[tuple[list[Stored], set[str], set[str]]] = []
    for attempt, change in enumerate(_CHANGES):
        failed = []
        for episode in episodes:
            if attempt and calls and (is_checked or reached >= package.binaries.keys()):
                break
            reference = _Reference(program, machine.device.where)
            run = executable.run_once if is_checked and machine.has_gpu else reference
            running, tested = reference.running, reference.tested
            try:
                made = list(_calls(package, episode, run, attempt, change))
            except Error as error:
                if not (has_counts or isinstance(error, IndexFault)):
                    raise
                failed.append(episode)
                continue
            if running - tested and not is_checked:
                pending.append((made, running, running - tested))
            elif not (attempt and calls and running <= reached):
                calls += enumerate(made)
                reached |= running
        episodes = episodes if has_counts else failed
    for made, running, untested in pending:
        if untested <= reached and not running <= reached:
            calls += enumerate(made)
            reached |= running
    if not calls and not is_checked:
        cause = ", whose made-up inputs select nothing" * bool(pending)
        raise Error(f"no GPU has checked its kernels, nor can stored calls{cause}: {ADVICE}")
    return calls, reached


def write_answers(
    file: BinaryIO, executable: Executable, package: Package, episodes: Sequence[Episode]
) -> tuple[int, set[str]]:
    """Write them as `template/net_example.c` describes. Gives their count and what they reach."""
    read = {name for _, name in package.plan.size_rules.readings}
    calls, reached = _choose_calls(executable, package, episodes)
    for number, (inputs, outputs) in calls:
        file.write(struct.pack("<q", number == 0))
        stored = [(x, int(x.item()) if name in read else 0) for name, x in inputs.items()]
        for x, value in stored + [(y.astype(np.float64), 0) for y in outputs.values()]:
            file.write(struct.pack(f"<{x.ndim + 2}q", *x.shape, value, x.nbytes) + x.tobytes())
    return len(calls), reached


def _calls(
    package: Package, episode: Episode, run: Run, first_seed: int, change: _Change
) -> Iterator[Stored]:
    plan, state = package.plan, dict[str, Array]()
    for seed, sizes in enumerate(episode, first_seed):
        drawn = {name: change.apply(x) for name, x in network_inputs(plan.at(sizes), seed).items()}
        inputs = plan.size_rules.with_readings(drawn, sizes)
        zeros = {pair.input: np.zeros_like(inputs.pop(pair.input)) for pair in package.state}
        state = state or zeros
        outputs = run(inputs | state)
        for pair in package.state:
            if (present := outputs.pop(pair.output)).size:
                state[pair.input] = present
        ranks = {name: len(plan.buffers[y].shape) for name, y in plan.outputs.items()}
        yield inputs, {name: np.array(y, ndmin=ranks[name]) for name, y in outputs.items()}


def _program_of(plan: Plan) -> Program:
    """Each call is labelled with its kernel's digest."""
    calls = tuple(
        Call(x.definition, x.inputs, x.outputs, x.spec.digest, bucket=x.bucket, lookups=x.lookups)
        for x in plan.launches
    )
    parts = plan.inputs, plan.outputs, plan.buffers, plan.constants, calls
    return Program(*parts, caches=plan.caches, size_rules=plan.size_rules)
