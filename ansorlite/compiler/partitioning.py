"""Partitioning a network between its own kernels and onnxruntime, by running it on samples."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from google.protobuf.message import EncodeError

from ansorlite.compiler.importing import Imported, Unranged, import_network, simulate_samples
from ansorlite.compiler.network import Network
from ansorlite.compiler.pipeline import Pipeline
from ansorlite.errors import Error, Unsupported
from ansorlite.frontend import source
from ansorlite.frontend.importer import wanted_outputs
from ansorlite.frontend.partition import Cut, Partition
from ansorlite.frontend.scope import Refused
from ansorlite.ir import dtypes
from ansorlite.measure.onnx_oracles import by_onnxruntime
from ansorlite.runtime.archive import Partitioning
from ansorlite.runtime.calling import is_numeric
from ansorlite.runtime.executables import Executable, Partitioned
from ansorlite.runtime.foreign import OURS, Foreign, Part


@dataclass(frozen=True)
class OwnPart:
    """One of our parts: with open dimensions, and imported at the samples' sizes."""

    open: Network
    sampled: Imported


@dataclass
class Parts:
    network: Network
    parts: list[OwnPart | Foreign] = field(default_factory=list)
    coverage: list[Part] = field(default_factory=list)

    @property
    def ours(self) -> list[OwnPart]:
        return [part for part in self.parts if isinstance(part, OwnPart)]

    def join(self, pipeline: Pipeline, tuned: Mapping[int, Executable] = {}) -> Partitioned:
        """`tuned` has some of `ours` by their numbers. The others are compiled now."""
        network, numbers = self.network, iter(range(len(self.parts)))
        pipeline.database.log.read(None)

        def compile_part(part: OwnPart) -> Executable:
            sampled = part.sampled.network
            first = tuned.get(next(numbers)) or pipeline.compile(sampled, is_one_of_many=True)
            return pipeline.specializing(part.open, (sampled.sample_shapes, first))

        inputs = {name: network.types.get(name) for name in source.input_names(network.model)}
        outputs = tuple(wanted_outputs(network.model, network.outputs))
        parts = [part if isinstance(part, Foreign) else compile_part(part) for part in self.parts]
        layout = Partitioning(inputs, outputs, tuple(self.coverage))
        return Partitioned(layout, parts, pipeline.machine)


def partition_network(network: Network) -> Parts | None:
    """Split a network between our kernels and the fallback, or None if no need."""
    if network.providers is None:
        return None
    wanted = wanted_outputs(network.model, network.outputs)
    partition = Partition(network.model, wanted, network.operators)
    is_numeric_only = len(network.ports) == len(source.input_names(network.model))
    if not partition.causes and is_numeric_only and _is_accepted(network):
        return None
    found, values, cuts = Parts(network), _samples(network), list[Cut]()
    while cut := partition.following(cuts):
        given = {name: values[name] for name in cut.inputs}
        nodes = tuple(node.name for node in cut.nodes)
        if cut.is_foreign:
            part = _foreign(partition, cut, given, network.providers)
            values |= part.run(given)
            handed = (node for node in cut.nodes if node.key in partition.causes)
            causes = tuple(f"{node}: {partition.causes[node.key]}" for node in handed)
            found.parts.append(part)
            found.coverage.append(Part(part.engine, nodes, causes))
        else:
            try:
                own, results = _ours(network, partition, cut, given)
            except Refused as refused:
                if refused.nodes.keys() <= partition.causes.keys():
                    raise
                partition.causes = {**refused.nodes, **partition.causes}
                continue
            values |= results
            found.parts.append(own)
            found.coverage.append(Part(OURS, nodes))
        cuts.append(cut)
    if missing := [name for name in wanted if name not in values]:
        raise Error(f"no node computes the outputs {missing}")
    if causes := tuple(cause for part in found.coverage for cause in part.causes):
        warnings.warn("\n  ".join(["onnxruntime runs these:", *causes]), stacklevel=3)
    return found


def _is_accepted(network: Network) -> bool:
    try:
        if not network.is_open:
            import_network(network)
    except Unranged:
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
    whole: Network, partition: Partition, cut: Cut, given: Mapping[str, Any]
) -> tuple[OwnPart, Mapping[str, Any]]:
    """The part, and its outputs for the samples."""
    if others := [name for name, value in given.items() if not is_numeric(value)]:
        refused = Refused(f"{others} are not tensors of numbers")
        readers = (node for node in cut.nodes if not set(others).isdisjoint(node.reads))
        refused.nodes = {node.key: str(refused) for node in readers}
        raise refused
    file = partition.model_of(cut, given)
    options = {"keep_fp32": whole.keep_fp32, "seed": whole.seed, "operators": whole.operators}
    opened = Network(file, None, source.ports(file), {}, whole.precision, None, **options)  # type: ignore[arg-type]
    sized = opened.with_open_sizes({name: x.shape for name, x in given.items()})
    sampled = import_network(replace(sized, given=given, has_own_samples=whole.has_own_samples))
    if not whole.operators:
        with suppress(Error):
            return OwnPart(opened, sampled), by_onnxruntime(file, cut.outputs, given)
    return OwnPart(opened, sampled), simulate_samples(sampled, torch.device("cpu")).outputs
