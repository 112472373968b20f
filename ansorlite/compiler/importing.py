"""The first two passes: importing a network as a graph of stages, and fusing it into a program."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ansorlite.compiler.collector import without_full_collections
from ansorlite.compiler.network import Network, modest_sizes
from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.folding import Undecided
from ansorlite.frontend.importer import Importer
from ansorlite.frontend.scope import shows_invalid_file
from ansorlite.frontend.segments import QUESTION
from ansorlite.frontend.wavefronts import with_wavefronts
from ansorlite.ir.extents import Sizes
from ansorlite.ir.graph import Graph, Program
from ansorlite.ir.index import highest, product, symbols_in
from ansorlite.ir.phases import phases_of, run_phases
from ansorlite.ir.size_rules import CHECKED_SEED
from ansorlite.ir.size_text import size_text
from ansorlite.ir.variants import Variant, Variants
from ansorlite.measure.reference import StepHook
from ansorlite.measure.samples import network_inputs
from ansorlite.measure.simulation import Shake, Simulation, simulate
from ansorlite.runtime.shortage import release_cached_memory
from ansorlite.runtime.sizes import sizes_for, symbol_sizes
from ansorlite.runtime.tensors import Array, filled
from ansorlite.tasks.branches import extract_branches
from ansorlite.tasks.extract import extract_variants

#: Elements of a tensor whose size data decide. Memory is reserved for its highest size.
_MOST_RESERVED = 1 << 28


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
    #: The mean and standard deviation of their floats.
    normal: tuple[float, float] = (0.0, 1.0)
    #: The value of their vectors of integers that index nothing, such as lengths.
    length: int = 1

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
        made_up = network_inputs(program.at(sizes), network.seed, normal=self.normal)
        plain = (
            k for k, x in made_up.items() if x.dtype.kind == "i" and x.ndim < 2 and (x == 1).all()
        )
        made_up |= {name: np.full_like(made_up[name], self.length) for name in plain}
        return program.size_rules.with_readings(made_up, sizes)

    def on_other_branches(self) -> list[Fused]:
        """A copy with made-up samples for each branch that its own samples do not take."""
        if not (rules := self.program.size_rules).branches:
            return []
        own = sizes_for(self.program, self.samples)
        network = replace(self.network, given=None, has_own_samples=False, expected=None)
        found = rules.on_each_branch(self.program.symbols, own)
        counted = {symbol.name: own[symbol.name] for symbol, _ in rules.counts}  # Data decide.
        return [replace(self, network=network, sizes=x) for x in found if {**x, **counted} != own]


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
            try:  # If fixed sizes fail too, the ranges are not to blame.
                import_network(network.with_all_sizes())
            except Error as other:
                # Sizes that were made up may just not suit the file.
                if network.seen or shows_invalid_file(error) or not shows_invalid_file(other):
                    raise other from None
            raise Unranged(f"one set of kernels cannot serve the ranges: {error}") from error
        # Branches that cannot be merged can still be compiled one at a time.
        has_symbols = isinstance(variants, Variants) and variants.symbols
        if not isinstance(error, Unsupported if has_symbols else Undecided):
            raise
        given = network.model, network.ports, network.outputs
        return Segments(network, Importer(*given, None, network.operators, draws=True), error)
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
    pairs = () if variants.rules.has_phases else network.state  # A phase keeps nothing in place.
    graphs, state = [x.graph for x in variants.each], {pair.output: pair.input for pair in pairs}
    if network.precision in ("fp16", "bf16") and not (network.keep_fp32 or network.widened):
        graphs = list(map(with_wavefronts, graphs))
    options = network.precision, network.keep_fp32, network.widened
    program = extract_branches(variants, extract_variants(graphs, *options, state))
    counted = {symbol for symbol, _ in variants.rules.counts}
    for buffer in program.buffers.values() if counted else ():
        sizes = counted.intersection(symbols_in(buffer.shape))
        if sizes and highest(product(buffer.shape)) > _MOST_RESERVED:
            raise Undecided(
                f"a tensor whose size data decide could have over {_MOST_RESERVED:,} elements; "
                "give the output of the node that decides it a range in shapes, such as (0, 1000)"
            )
    return program


def fuse(network: Network, graph: Graph) -> Program:
    shapes = {name: x.shape for name, x in graph.inputs.items()}
    return fuse_variants(network, Variants((Variant(graph, {}),), shapes, graph.size_rules))


def simulate_samples(
    imported: Imported,
    where: torch.device,
    real: torch.dtype = torch.float32,
    at_step: StepHook | None = None,
    shake: Shake | None = None,
) -> Simulation:
    """The network on its samples, by its formulas alone."""
    known, parts = dict(imported.samples), list[Simulation]()
    answers: tuple[Array, ...] = ()

    def run(program: Program, inputs: Mapping[str, Array]) -> dict[str, Array]:
        parts.append(simulate(program, inputs, where, real, at_step, shake))
        return parts[-1].outputs

    while QUESTION in (outputs := in_phases(imported.program_after(answers), known, run)):
        known |= outputs
        answers += (outputs[QUESTION],)
    release_cached_memory(where)  # Kernels are checked in processes of their own.
    return Simulation(
        outputs,
        {node: cause for part in reversed(parts) for node, cause in part.unfit.items()},
        set().union(*(part.definitions for part in parts)),
        [node for part in parts for node in part.bad_lookups],
    )


def in_phases(
    program: Program,
    inputs: Mapping[str, Array],
    run: Callable[[Program, Mapping[str, Array]], dict[str, Array]],
    counted: dict[str, int] | None = None,
) -> dict[str, Array]:
    """A program's outputs, by a function that runs only those without phases.

    The sizes that data decide are left in `counted`.
    """
    if not program.size_rules.has_phases:
        return run(program, inputs)
    phases = phases_of(program, program.calls)

    def run_phase(number: int, given: Mapping[str, Array], presets: Mapping[str, int]) -> Any:
        calls = tuple(program.calls[n] for n in phases[number].steps)
        own = replace(program, calls=calls, **phases[number].fields)
        sized = own.at(sizes_for(own, given))
        written = {name for call in sized.calls for name in call.outputs}
        others = {
            y: filled(x, presets.get(y, 0))
            for y, x in sized.buffers.items()
            if y in own.outputs and y not in written
        }
        return others | run(
            replace(own, outputs={y: y for y in own.outputs if y in written}), given
        )

    return run_phases(program, phases, inputs, run_phase, np.array, CHECKED_SEED, counted)
