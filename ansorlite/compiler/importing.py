"""The first two passes: importing a network as a graph of stages, and fusing it into a program."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ansorlite.compiler.collector import without_full_collections
from ansorlite.compiler.network import Network, modest_sizes
from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.folding import Undecided
from ansorlite.frontend.importer import Importer
from ansorlite.frontend.segments import QUESTION
from ansorlite.ir.extents import Sizes
from ansorlite.ir.graph import Graph, Program
from ansorlite.ir.size_text import size_text
from ansorlite.ir.variants import Variants
from ansorlite.measure.reference import StepHook
from ansorlite.measure.samples import network_inputs
from ansorlite.measure.simulation import Shake, Simulation, simulate
from ansorlite.runtime.sizes import sizes_for, symbol_sizes
from ansorlite.runtime.tensors import Array
from ansorlite.tasks.branches import extract_branches
from ansorlite.tasks.extract import extract_variants


class Unranged(Unsupported):
    """The network compiles for one size at a time, but not for its ranges."""


@dataclass(frozen=True)
class Fused:
    """A network that is one program."""

    network: Network
    variants: Variants
    program: Program
    #: Of the samples that are made up, if they are not to be the usual ones.
    sizes: Sizes | None = None

    def with_options(self, **options: Any) -> Fused:
        """Fused again, with another precision or other nodes kept in fp32."""
        network = replace(self.network, **options)
        return replace(self, network=network, program=fuse_variants(network, self.variants))

    def program_after(self, answers: tuple[Array, ...]) -> Program:
        return self.program

    @cached_property
    def samples(self) -> Mapping[str, Array]:
        """The user's inputs, or else valid ones: indices within their tables, masks of ones."""
        network, program = self.network, self.program
        if network.given is not None:
            return network.given
        sizes = self.sizes or modest_sizes(self.variants)
        if self.sizes is None and network.seen is not None:
            seen = {**sizes, **symbol_sizes(self.variants.shapes, network.seen)}
            sizes = program.size_rules.nearest(program.symbols, seen) or seen
        made_up = network_inputs(program.at(sizes), network.seed)
        return program.size_rules.with_readings(made_up, sizes)

    def on_other_branches(self) -> list[Fused]:
        """A copy with made-up samples for each branch that its own samples do not take."""
        if not (rules := self.program.size_rules).branches:
            return []
        own = sizes_for(self.program, self.samples)
        network = replace(self.network, given=None, has_own_samples=False, expected=None)
        found = rules.on_each_branch(self.program.symbols, own)
        return [replace(self, network=network, sizes=sizes) for sizes in found if sizes != own]


@dataclass(frozen=True)
class Segments:
    """A network whose shapes or branches depend on its inputs' values: a program for each segment
    between two such values."""

    network: Network
    importer: Importer
    #: What kept it from being one program.
    cause: Error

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


@without_full_collections()
def import_network(network: Network) -> Imported:
    """Raises `Unranged` if only its ranges stand in the way."""
    try:
        if isinstance(variants := network.imported, Error):
            raise variants
        fused = Fused(network, variants, fuse_variants(network, variants))
    except Error as error:
        if network.has_ranges:
            # If fixed sizes fail too, the ranges are not to blame.
            import_network(network.with_all_sizes())
            raise Unranged(f"one set of kernels cannot serve the ranges: {error}") from error
        # Branches that cannot be merged can still be compiled one at a time.
        has_flags = isinstance(variants, Variants) and variants.rules.readings
        if not isinstance(error, Unsupported if has_flags else Undecided):
            raise
        importer = Importer(network.model, network.ports, network.outputs, None, network.operators)
        return Segments(network, importer, error)
    for pair, variant in itertools.product(network.state, variants.each):
        y = variant.graph.outputs[pair.output]
        pair.check_output(y.dtype, [x if isinstance(x, int) else size_text(x) for x in y.shape])
    return fused


def import_whole(network: Network) -> Fused:
    """Import a network as one program, which tuning needs, or raise why it cannot be."""
    imported = import_network(network)
    if isinstance(imported, Segments):
        raise imported.cause
    return imported


def fuse_variants(network: Network, variants: Variants) -> Program:
    return extract_branches(variants, _fuse_each(network, [x.graph for x in variants.each]))


def fuse(network: Network, graph: Graph) -> Program:
    return _fuse_each(network, [graph])[0]


def _fuse_each(network: Network, graphs: Sequence[Graph]) -> list[Program]:
    state = {pair.output: pair.input for pair in network.state}
    return extract_variants(graphs, network.precision, network.keep_fp32, network.widened, state)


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
