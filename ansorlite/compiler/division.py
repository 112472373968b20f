"""Dividing a network between its own kernels and onnxruntime, by running it on sample inputs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError

from ansorlite.compiler import verify
from ansorlite.compiler.building import model_for, specialiser
from ansorlite.compiler.composite import OpenModel
from ansorlite.compiler.machine import Machine
from ansorlite.compiler.model import Model
from ansorlite.compiler.network import Network, Unranged
from ansorlite.compiler.report import joined
from ansorlite.compiler.shared import SharedModel, is_numeric
from ansorlite.errors import Error, Unsupported
from ansorlite.frontend import source
from ansorlite.frontend.folding import Undecided
from ansorlite.frontend.importer import wanted_outputs
from ansorlite.frontend.partition import Cut, Partition
from ansorlite.frontend.scope import Refused
from ansorlite.ir import dtypes
from ansorlite.plan.log import Log
from ansorlite.runtime.archive import Shared
from ansorlite.runtime.foreign import OURS, Foreign, Part


@dataclass(frozen=True)
class _Piece:
    """One of our parts: with open dimensions, and with the samples' sizes."""

    open: Network
    sampled: Network
    depends_on_values: bool


@dataclass
class Division:
    """A network that has nothing to hand over has no parts."""

    network: Network
    parts: list[_Piece | Foreign] = field(default_factory=list)
    coverage: list[Part] = field(default_factory=list)

    @property
    def tunable(self) -> list[Network]:
        pieces = (part for part in self.parts if isinstance(part, _Piece))
        found = [piece.sampled for piece in pieces if not piece.depends_on_values]
        return found if self.parts else [self.network]

    def model(self, machine: Machine, log: Log, made: Sequence[Model]) -> Model:
        """`made` has a model for each of `tunable`."""
        if not self.parts:
            return made[0]
        network, following = self.network, iter(made)

        def runner(piece: _Piece) -> Model:
            first = None if piece.depends_on_values else next(following)
            first = first or model_for(piece.sampled, machine, log)
            later = specialiser(piece.open.sized, machine, log)
            sizes = tuple(port.dims for port in piece.sampled.ports)
            return OpenModel(piece.open.types, first.outputs, later, {sizes: first})

        inputs = {name: network.types.get(name) for name in source.input_names(network.model)}
        outputs = tuple(wanted_outputs(network.model, network.outputs))
        runners = [part if isinstance(part, Foreign) else runner(part) for part in self.parts]
        model = SharedModel(Shared(inputs, outputs, tuple(self.coverage)), runners)
        if reports := [part.report for part in made if part.report]:
            model.report = joined(reports)
        return model


def divide(network: Network, machine: Machine) -> Division:
    if network.providers is None:
        return Division(network)
    wanted = wanted_outputs(network.model, network.outputs)
    partition = Partition(network.model, wanted, network.operators)
    is_numeric_only = len(network.ports) == len(source.input_names(network.model))
    if not partition.causes and is_numeric_only and _is_accepted(network):
        return Division(network)
    division, values, cuts = Division(network), _samples(network), list[Cut]()
    while cut := partition.following(cuts):
        given = {name: values[name] for name in cut.inputs}
        nodes = tuple(node.name for node in cut.nodes)
        if cut.is_foreign:
            part = _foreign(partition, cut, given, network.providers)
            values |= part.run(given)
            handed = (node for node in cut.nodes if node.key in partition.causes)
            causes = tuple(f"{node}: {partition.causes[node.key]}" for node in handed)
            division.parts.append(part)
            division.coverage.append(Part(part.engine, nodes, causes))
        else:
            try:
                piece, results = _ours(network, partition, cut, given, machine)
            except Refused as refused:
                if refused.nodes.keys() <= partition.causes.keys():
                    raise
                partition.causes = {**refused.nodes, **partition.causes}
                continue
            values |= results
            division.parts.append(piece)
            division.coverage.append(Part(OURS, nodes))
        cuts.append(cut)
    if missing := [name for name in wanted if name not in values]:
        raise Error(f"no node computes the outputs {missing}")
    if causes := tuple(cause for part in division.coverage for cause in part.causes):
        warnings.warn("\n  ".join(["onnxruntime runs these:", *causes]), stacklevel=3)
    return division


def _is_accepted(network: Network) -> bool:
    try:
        _ = network.is_open or network.program
    except (Undecided, Unranged):
        pass
    except Refused:
        return False
    return True


def _samples(network: Network) -> dict[str, Any]:
    """Integers are ones, which suit most tables and masks."""
    if network.given is not None:
        return dict(network.given)
    if others := [x for x in source.input_names(network.model) if x not in network.types]:
        raise Error(f"no samples can be made up for the inputs {others}; give sample inputs")
    random, samples = np.random.default_rng(network.seed), {}
    for name, shape in network.sample_shapes.items():
        dtype = network.types[name]
        values = random.standard_normal(shape) if dtype in dtypes.FLOATS else np.ones(shape)
        samples[name] = np.asarray(values).astype(dtypes.to_numpy(dtype))
    return samples


def _foreign(
    partition: Partition, cut: Cut, given: Mapping[str, Any], providers: tuple[str, ...]
) -> Foreign:
    nodes = tuple(node.name for node in cut.nodes)
    try:
        file = partition.model_of(cut, given).SerializeToString()
    except (EncodeError, ValueError) as error:
        raise Unsupported(f"the weights of {list(nodes[:8])} are too large to hand over") from error
    return Foreign(file, providers, tuple(cut.inputs), tuple(cut.outputs), nodes)


def _ours(
    whole: Network, partition: Partition, cut: Cut, given: Mapping[str, Any], machine: Machine
) -> tuple[_Piece, Mapping[str, Any]]:
    """The part, and its outputs for the samples."""
    if others := [name for name, value in given.items() if not is_numeric(value)]:
        refused = Refused(f"{others} are not tensors of numbers")
        readers = (node for node in cut.nodes if not set(others).isdisjoint(node.reads))
        refused.nodes = {node.key: str(refused) for node in readers}
        raise refused
    file = partition.model_of(cut, given)
    ports = source.ports(file)
    opened = replace(
        whole, model=file, path=None, ports=ports, ranges={}, outputs=None, given=None, seen=None
    )
    sampled = replace(opened.sized({name: x.shape for name, x in given.items()}), given=given)
    try:
        _ = sampled.program
    except Undecided:
        piece = _Piece(opened, sampled, depends_on_values=True)
    else:
        piece = _Piece(opened, sampled, depends_on_values=False)
        if not whole.operators:
            try:  # Far quicker than untuned kernels, let alone the interpreter.
                return piece, verify.by_onnxruntime(file, cut.outputs, given)
            except Error:
                pass
    return piece, model_for(sampled, machine, None).run(given)
