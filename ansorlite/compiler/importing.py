"""The first two passes: importing a network as a graph of stages, and fusing it into a program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ansorlite.compiler.network import Network
from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.folding import Undecided
from ansorlite.frontend.importer import Importer, import_graph
from ansorlite.frontend.segments import QUESTION
from ansorlite.ir.graph import Graph, Program
from ansorlite.ir.size_text import size_text
from ansorlite.measure.reference import StepHook
from ansorlite.measure.samples import network_inputs
from ansorlite.measure.simulation import Shake, Simulation, simulate
from ansorlite.runtime.sizes import symbol_sizes
from ansorlite.runtime.tensors import Array
from ansorlite.tasks.extract import extract


class Unranged(Unsupported):
    """The network compiles for one size at a time, but not for its ranges."""


@dataclass(frozen=True)
class Fused:
    """A network that is one program."""

    network: Network
    graph: Graph
    program: Program

    def with_options(self, **options: Any) -> Fused:
        """Fused again, with another precision or other nodes kept in fp32."""
        network = replace(self.network, **options)
        return Fused(network, self.graph, fuse(network, self.graph))

    def program_after(self, answers: tuple[Array, ...]) -> Program:
        return self.program

    @cached_property
    def samples(self) -> Mapping[str, Array]:
        """The user's inputs, or else valid ones: indices within their tables, masks of ones."""
        network, program = self.network, self.program
        if network.given is not None:
            return network.given
        declared = {name: program.buffers[b].shape for name, b in program.inputs.items()}
        sizes = symbol_sizes(declared, network.sample_shapes)
        return network_inputs(program.at(sizes), network.seed)


@dataclass(frozen=True)
class Segments:
    """A network whose shapes or branches depend on its inputs' values: a program for each segment
    between two such values."""

    network: Network
    importer: Importer
    #: What kept it from being one program.
    cause: Undecided

    def with_options(self, **options: Any) -> Segments:
        return replace(self, network=replace(self.network, **options))

    def program_after(self, answers: tuple[Array, ...]) -> Program:
        return fuse(self.network, self.importer.graph(answers))

    @property
    def samples(self) -> Mapping[str, Array]:
        if self.network.given is None:
            raise Error("shapes or branches depend on the inputs' values; give sample inputs")
        return self.network.given


Imported = Fused | Segments


def import_network(network: Network) -> Imported:
    """Raises `Unranged` if only its ranges stand in the way."""
    given = network.model, network.ports, network.outputs
    try:
        graph = import_graph(*given, network.ranges, network.operators)
        fused = Fused(network, graph, fuse(network, graph))
    except Error as error:
        if network.has_ranges:
            # If fixed sizes fail too, the ranges are not to blame.
            import_network(network.with_all_sizes())
            raise Unranged(f"one set of kernels cannot serve the ranges: {error}") from error
        if not isinstance(error, Undecided):
            raise
        return Segments(network, Importer(*given, None, network.operators), error)
    for pair in network.state:
        y = graph.outputs[pair.output]
        pair.check_output(y.dtype, [x if isinstance(x, int) else size_text(x) for x in y.shape])
    return fused


def import_whole(network: Network) -> Fused:
    """Import a network as one program, which tuning needs, or raise why it cannot be."""
    imported = import_network(network)
    if isinstance(imported, Segments):
        raise imported.cause
    return imported


def fuse(network: Network, graph: Graph) -> Program:
    state = {pair.output: pair.input for pair in network.state}
    return extract(graph, network.precision, network.keep_fp32, network.widened, state)


def simulate_samples(
    imported: Imported,
    where: torch.device,
    real: torch.dtype = torch.float32,
    at_step: StepHook | None = None,
    shake: Shake | None = None,
) -> Simulation:
    """The network on its samples, by its formulas alone."""
    whole, known = Simulation(), dict(imported.samples)
    answers: tuple[Array, ...] = ()
    while True:
        part = simulate(imported.program_after(answers), known, where, real, at_step, shake)
        whole = Simulation(
            part.outputs,
            part.unfit | whole.unfit,
            whole.definitions | part.definitions,
            whole.bad_lookups + part.bad_lookups,
        )
        if QUESTION not in part.outputs:
            return whole
        known |= part.outputs
        answers += (part.outputs[QUESTION],)
