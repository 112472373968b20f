"""Comparing a whole network with its reference: its module, or else onnxruntime on its file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from ansorlite.compiler import discrepancies
from ansorlite.compiler.importing import Fused, Imported, simulate_samples
from ansorlite.compiler.widening import simulation_of
from ansorlite.cost_model.features import features
from ansorlite.errors import Error, WrongAnswer
from ansorlite.frontend.importer import wanted_outputs
from ansorlite.frontend.state_pairs import find_pairs
from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Program
from ansorlite.measure.onnx_oracles import by_onnxruntime
from ansorlite.measure.repeats import MOST_SECONDS, count_varying
from ansorlite.measure.tolerances import TOLERANCES, relative_error, tolerance_of
from ansorlite.runtime import calling
from ansorlite.runtime.executables import Engines, Executable, Planned
from ansorlite.runtime.index_faults import IndexFault
from ansorlite.runtime.sizes import sizes_for
from ansorlite.runtime.tensors import Array, ready
from ansorlite.sketches.space import Candidate

#: Beyond these, the interpreter would take minutes for a network.
_MOST_INTERPRETED_STEPS, _MOST_INTERPRETED_FLOPS = 5000, 2e9

ONNXRUNTIME = "onnxruntime"
_MAGNIFIED = "rounding steps or ill-conditioning magnify the error; each node agrees on its own"


@dataclass(frozen=True)
class Agreement:
    #: The largest relative L2 error of an output, or None if the kernels were not run.
    error: float | None
    reference: str
    note: str = ""


@dataclass(frozen=True)
class _Reference:
    outputs: Mapping[str, Array]
    name: str
    note: str = ""


class Comparison:
    """Each check raises `WrongAnswer`. The reference is computed on a thread meanwhile."""

    def __init__(self, imported: Imported, where: torch.device) -> None:
        self._imported, self._where, self.samples = imported, where, imported.samples
        #: The limits beyond which the formulas have been shown to differ only by rounding.
        self._explained: set[float] = set()
        thread = ThreadPoolExecutor(1, "reference")
        self._reference = thread.submit(self._compute_reference)
        thread.shutdown(wait=False)

    def _compute_reference(self) -> _Reference:
        network = self._imported.network
        names = wanted_outputs(network.model, network.outputs)
        if network.expected is not None:
            return _Reference({name: network.expected[name] for name in names}, "the module")
        try:
            outputs = by_onnxruntime(network.path or network.model, names, self.samples)
            return _Reference(network.with_kept_state(self.samples, outputs), ONNXRUNTIME)
        except Error as error:
            cpu = torch.device("cpu")
            outputs = discrepancies.node_by_node(network, self.samples, cpu, checks=False)
            return _Reference(outputs, "the node-by-node reference", str(error))

    def has_reference(self, seconds: float = 0.0) -> bool:
        """Whether a check would have no need to wait, after waiting for at most `seconds`."""
        return bool(wait([self._reference], seconds).done)

    def check_formulas(self) -> Agreement:
        """With no kernel: the import and the precision, by a simulation."""
        simulation = simulation_of(self._imported, self._where)
        if simulation.bad_lookups and self._imported.network.given is not None:
            raise IndexFault(f"{simulation.bad_lookups[0]} was given an index outside its table")
        found = self._check_outputs(simulation.outputs, simulation.definitions)
        note = (
            "the interpreter would take too long for the whole network; its formulas, rounded as "
            f"its kernels round, differ by {found.error:.1e}"
        )
        return Agreement(None, found.reference, note)

    def check_model(self, executable: Executable, seconds: float = MOST_SECONDS) -> Agreement:
        """Run it on the samples. On a GPU it must also give the same bits, for up to `seconds`."""
        try:
            got = executable.run_once(self.samples)
        except IndexFault as fault:
            if self._imported.network.given is not None:
                raise
            advice = "give sample inputs of these shapes"
            return Agreement(None, ONNXRUNTIME, f"on generated inputs, {fault}; {advice}")
        if isinstance(executable, Planned) and self._where.type == "cuda":
            _check_repeats(executable, self.samples, seconds)
        plans = (package.plan for package in executable.packages)
        found = self._check_outputs(got, [x.definition for plan in plans for x in plan.launches])
        if found.note == _MAGNIFIED:
            discrepancies.check_launches(executable, self.samples)
        return found

    def check_remote(
        self, got: Mapping[str, Array], definitions: Iterable[Definition]
    ) -> Agreement:
        """`got` comes from a GPU elsewhere, whose kernels cannot be run one at a time."""
        found = self._check_outputs(got, definitions)
        simulator = partial(simulate_samples, self._imported, self._where)
        if found.note == _MAGNIFIED and not discrepancies.agrees_up_to_rounding(got, simulator):
            raise WrongAnswer(
                f"the network differs from {found.reference} by {found.error:.2g}, and from its "
                "own formulas too, so a kernel is wrong on the samples; please report it"
            )
        return found

    def _check_outputs(
        self, got: Mapping[str, Array], definitions: Iterable[Definition]
    ) -> Agreement:
        """`got` is what these tasks gave on the samples."""
        reference, limit = self._reference.result(), tolerance_of(definitions)
        got = self._without_dead_rows(got, reference.outputs)
        if (error := relative_error(got, reference.outputs, self._state_outputs)) <= limit:
            return Agreement(error, reference.name, reference.note)
        if limit in self._explained:
            return Agreement(error, reference.name, _MAGNIFIED)
        differs = (
            f"the network differs from {reference.name} by {error:.2g} "
            f"(relative L2; the limit is {limit:g})"
        )
        try:
            self._check_meaning(reference)
        except WrongAnswer as cause:
            raise WrongAnswer(f"{differs}: {cause}") from None
        is_narrow = limit > TOLERANCES["float32"]
        if is_narrow and not discrepancies.holds_precision(self._imported, self._where, limit):
            raise WrongAnswer(f"{differs}, as rounding builds up; {self._advice()}")
        self._explained.add(limit)
        return Agreement(error, reference.name, _MAGNIFIED)

    @cached_property
    def _state_outputs(self) -> set[str]:
        """The outputs that are the next call's inputs, whoever keeps them meanwhile."""
        network = self._imported.network
        if network.state:
            return {pair.output for pair in network.state}
        with suppress(Error):
            outputs = wanted_outputs(network.model, network.outputs)
            return set(find_pairs(network.model, network.ports, outputs, "auto"))
        return set()

    def _without_dead_rows(
        self, got: Mapping[str, Array], wanted: Mapping[str, Array]
    ) -> Mapping[str, Array]:
        """onnxruntime clears a cache past its live length; an update in place leaves that alone."""
        if not isinstance(self._imported, Fused):
            return got
        program, cleared = self._imported.program, dict(got)
        in_place = {cache.output for cache in program.caches.values()}
        for name, y in got.items():
            if program.outputs[name] in in_place and y.ndim > 1 and y.shape == wanted[name].shape:
                is_live = (wanted[name] != 0).any(-1, keepdims=True)
                cleared[name] = np.where(is_live, y, wanted[name])
        return cleared

    def _check_meaning(self, reference: _Reference) -> None:
        network, wanted = self._imported.network, reference.outputs
        cause = "PyTorch's exporter has changed the meaning of one of its operators"
        if network.expected is None:
            if discrepancies.differs_by_ties(self._imported, wanted, self._where):
                return
            wanted = discrepancies.node_by_node(network, self.samples, self._where, checks=True)
            cause = "each node is right alone, but not once they are fused; please report it"
        if not discrepancies.means_the_same(self._imported, wanted, self._where):
            raise WrongAnswer(cause)

    def _advice(self) -> str:
        network = self._imported.network
        wider = {"bf16": "fp16", "fp16": "fp32", "tf32": "fp32"}.get(str(network.precision), "fp32")
        advice = f"use the precision {wider}, or `ansorlite verify` to find nodes to keep in fp32"
        return advice + ", or give sample inputs like its real ones" * (network.given is None)


def _check_repeats(planned: Planned, samples: Mapping[str, Array], seconds: float) -> None:
    device, engines = planned.machine.device, Engines(planned.machine.device)
    given = calling.tensors_for(planned.inputs, samples)
    inputs = {name: ready(x, device.where) for name, x in given.items()}
    out = planned.run(engines, inputs, {})
    run = partial(planned.run, engines, inputs, out)
    if count := count_varying(run, list(out.values()), seconds=seconds):
        raise WrongAnswer(
            f"{count} runs of the network on the same inputs gave other bits, although no kernel "
            "did so alone; please report it"
        )


def suits_interpreter(
    program: Program, candidates: Iterable[Candidate], samples: Mapping[str, Array]
) -> bool:
    """Whether the interpreter would run the network on the samples within seconds."""
    sizes = sizes_for(program, samples)
    running = [c for call, c in zip(program.calls, candidates, strict=True) if call.runs_at(sizes)]
    steps = sum(x.programs * (x.steps + 1) for x in (features(c.nest) for c in running))
    flops = sum(candidate.nest.definition.flops for candidate in running)
    return steps <= _MOST_INTERPRETED_STEPS and flops <= _MOST_INTERPRETED_FLOPS
