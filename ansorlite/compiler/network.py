"""A user's network with its options: the program that it becomes, and inputs to try it on."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx
import torch

from ansorlite.compiler import calling
from ansorlite.errors import Error, expect
from ansorlite.frontend import source
from ansorlite.frontend.importer import check_operators, import_graph
from ansorlite.frontend.nodes import needed
from ansorlite.ir import dtypes
from ansorlite.ir.graph import Graph, Program
from ansorlite.measure.samples import network_inputs
from ansorlite.runtime.tensors import Array, to_numpy
from ansorlite.tasks import modules, networks
from ansorlite.tasks.extract import extract


@dataclass(frozen=True)
class Network:
    model: onnx.ModelProto
    #: The file, if there is one: weights of over 2 GB can be passed on in no other way.
    path: str | None
    ports: Sequence[source.Port]
    ranges: Mapping[str, source.Range]
    precision: str | None
    outputs: Sequence[str] | None
    given: Mapping[str, Array] | None = None
    #: If not None, the program is the stretch of a run that follows these values.
    answers: tuple[Array, ...] | None = None
    keep_fp32: frozenset[str] = frozenset()
    #: Of the inputs that are generated.
    seed: int = 0

    @property
    def types(self) -> dict[str, str]:
        return {port.name: port.dtype for port in self.ports}

    @property
    def is_open(self) -> bool:
        return bool(source.open_dimensions(self.ports))

    def sized(self, shapes: Mapping[str, Sequence[int]]) -> Network:
        sizes = source.sizes_from(self.ports, shapes, self.ranges)
        return replace(self, ports=source.with_sizes(self.ports, sizes))

    @cached_property
    def program(self) -> Program:
        return self.extracted(import_graph(self.model, self.ports, self.outputs, self.answers))

    def extracted(self, graph: Graph) -> Program:
        return extract(graph, self.precision, self.keep_fp32)

    @cached_property
    def samples(self) -> Mapping[str, Array]:
        """The user's inputs, or else valid ones: indices within their tables, masks of ones."""
        if self.given is not None:
            return self.given
        return network_inputs(self.program, self.seed)


def open_network(
    network: source.Source | torch.nn.Module,
    inputs: Any = None,
    shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    outputs: Sequence[str] | None = None,
    keep_fp32: Sequence[str] | None = None,
) -> Network:
    """A string that is no file's path may be the name of a built-in network."""
    dtypes.checked_precision(precision)
    if isinstance(network, torch.nn.Module):
        inputs, by_position = modules.named_inputs(network, inputs)
        network = modules.to_onnx(network, inputs, by_position)
    expect("inputs", inputs, Mapping | None, "a dict of arrays by name")
    expect("shapes", shapes, Mapping | None, "a dict by the names of dimensions or inputs")
    expect("outputs", outputs, list | tuple | None, "a list of names")
    if isinstance(network, str) and not os.path.isfile(network):
        if network in networks.NETWORKS:
            network, inputs, shapes = _built_in(network, inputs, dict(shapes or {}))
        elif not os.path.exists(network):
            names = ", ".join(networks.NETWORKS)
            raise Error(f"{network!r} is neither a file nor a built-in network ({names})")
    model = source.read(network)
    path = os.fspath(network) if isinstance(network, str | os.PathLike) else None
    check_operators(model, outputs)
    opened = Network(
        model, path, *source.apply_shapes(source.ports(model), shapes or {}), precision, outputs
    )
    if keep_fp32 is not None:
        opened = replace(opened, keep_fp32=_kept_nodes(model, keep_fp32))
    if inputs is None:
        return opened
    given = {name: to_numpy(x) for name, x in calling.tensors_for(opened.types, inputs).items()}
    return replace(opened.sized({name: x.shape for name, x in given.items()}), given=given)


def _kept_nodes(model: onnx.ModelProto, names: Sequence[str]) -> frozenset[str]:
    """With a batch norm goes the convolution that it may be folded into."""
    expect("keep_fp32", names, list | tuple, "a list of the names of nodes")
    nodes = needed(model.graph.node, [y.name for y in model.graph.output])
    known = [node.name for node in nodes]
    if unknown := [name for name in names if name not in known]:
        near = difflib.get_close_matches(str(unknown[0]), known) or known[:3]
        raise Error(f"keep_fp32 has {unknown}, but the nodes have names such as {near}")
    norms = (n for n in nodes if n.operator == "BatchNormalization" and n.name in names)
    fed = {x for norm in norms for x in norm.inputs[:1]}
    hosts = (n.name for n in nodes if n.operator == "Conv" and n.outputs[0] in fed)
    return frozenset([*names, *hosts])


def _built_in(
    name: str, inputs: Mapping[str, Any] | None, shapes: dict[str, Any]
) -> tuple[bytes, Mapping[str, Any], dict[str, Any]]:
    batch = shapes.pop("batch", len(next(iter(inputs.values()))) if inputs else 1)
    if not isinstance(batch, int) or batch < 1:
        raise Error(f"the batch of a built-in network is one positive size, not {batch!r}")
    example = networks.example(name, batch)
    return example.to_onnx(), inputs or example.inputs, shapes
