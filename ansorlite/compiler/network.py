"""A user's network with its options: its file, its sizes, and inputs to try it on."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx
import torch

from ansorlite.errors import Error, expect
from ansorlite.frontend import files, modules, source
from ansorlite.frontend.dimension_names import resolve_names
from ansorlite.frontend.functions import Operators
from ansorlite.frontend.importer import Importer, refusals_of, wanted_outputs
from ansorlite.frontend.large_weights import embed_weights
from ansorlite.frontend.nodes import Node, live_nodes, subgraphs
from ansorlite.frontend.noise import with_hashed_noise
from ansorlite.frontend.state_pairs import find_pairs
from ansorlite.frontend.variants import import_variants, with_kept_state
from ansorlite.ir import dtypes
from ansorlite.ir.extents import Sizes, modest_size
from ansorlite.ir.index import Symbol, lone_atom
from ansorlite.ir.variants import Variants
from ansorlite.runtime import calling
from ansorlite.runtime.state import StateDim, StatePair
from ansorlite.runtime.tensors import Array, concrete, to_numpy
from ansorlite.tasks import networks
from ansorlite.tasks.magnitudes import narrow_ahead

_CPU = torch.device("cpu")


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
    keep_fp32: frozenset[str] = frozenset()
    #: Of the inputs that are generated.
    seed: int = 0
    operators: Operators = field(default_factory=dict)
    #: Of onnxruntime, if it may run what is not supported.
    providers: tuple[str, ...] | None = None
    #: The shapes of real inputs, if any have been seen.
    seen: Mapping[str, Sequence[int]] | None = None
    #: Whether `given` is from the user, and not a built-in network's example.
    has_own_samples: bool = False
    #: What the module that it was exported from gives for `given`.
    expected: Mapping[str, Array] | None = None
    #: The nodes whose values fp16 could not hold on some samples, each with the cause.
    widened: Mapping[str, str] = field(default_factory=dict)
    #: Those that the user's samples or log have shown so far. Its copies for other sizes share it.
    known_wide: dict[str, str] = field(default_factory=dict)
    state: tuple[StatePair, ...] = ()
    #: The large weights of `model`, which lie outside it and last only while they are held.
    weights: Sequence[Array] = ()

    @property
    def types(self) -> dict[str, str]:
        return {port.name: port.dtype for port in self.ports}

    @property
    def is_open(self) -> bool:
        """Whether a dimension has neither a size nor a range."""
        return not all(source.has_range(d, self.ranges) for d in source.open_dimensions(self.ports))

    @property
    def has_ranges(self) -> bool:
        return not self.is_open and bool(source.open_dimensions(self.ports))

    def with_open_sizes(self, shapes: Mapping[str, Sequence[int]]) -> Network:
        """A copy in which dimensions without a range take their sizes from `shapes`."""
        sizes = source.sizes_from(self.ports, shapes, self.ranges)
        ranges = {name: (size, size) for name, size in sizes.items() if "+" not in name}
        ranges |= self.ranges
        fixed = {name: size for name, size in sizes.items() if not source.varies(name, ranges)}
        ports = source.with_sizes(self.ports, fixed)
        return replace(self._given_if(shapes), ports=ports, ranges=ranges, seen=shapes)

    def with_kept_state(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
    ) -> dict[str, Array]:
        """The file's outputs as a model gives them: a state for which it gives nothing stays."""
        empty = (x for x in self.state if x.output in outputs and not outputs[x.output].size)
        return {**outputs, **{x.output: inputs[x.input] for x in empty if inputs[x.input].size}}

    def with_all_sizes(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Network:
        """A copy in which every dimension is fixed, by `shapes` or else by the samples."""
        if shapes is None and not self.has_ranges:
            return self
        sizes = source.sizes_from(self.ports, shapes or self.sample_shapes, self.ranges)
        ports = source.with_sizes(self.ports, sizes)
        return replace(self._given_if(shapes or {}), ports=ports, seen=shapes or self.seen)

    @cached_property
    def imported(self) -> Variants | Error:
        """Its graphs, or why it has none."""
        try:
            importer = Importer(
                self.model, self.ports, self.outputs, self.ranges, self.operators, draws=True
            )
            sample = None
            if self.given is not None:
                sample = {s.name: int(self.given[x].item()) for s, x in importer.readings.items()}
                for name, shape in importer.shapes.items():
                    dims = zip(map(lone_atom, shape), self.given[name].shape, strict=True)
                    sample |= {dim.name: size for dim, size in dims if isinstance(dim, Symbol)}
            variants = import_variants(importer, sample)
        except Error as error:
            return error
        return with_kept_state(variants, {pair.output: pair.input for pair in self.state})

    @property
    def sample_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those that were seen, or else modest ones that the file can take."""
        if self.seen is not None:
            return {name: tuple(shape) for name, shape in self.seen.items()}
        if self.has_ranges and isinstance(variants := self.imported, Variants):
            sizes = modest_sizes(variants)
            return {name: concrete(shape, sizes) for name, shape in variants.shapes.items()}
        modest = {name: (modest_size(*ends),) * 2 for name, ends in self.ranges.items()}
        shapes = source.symbolic_shapes(self.ports, modest)
        return {name: concrete(shape, {}) for name, shape in shapes.items()}

    def _given_if(self, shapes: Mapping[str, Sequence[int]]) -> Network:
        """This network, with its samples dropped unless they have the given shapes."""
        if self.seen is None or all(tuple(self.seen[x]) == tuple(shapes[x]) for x in shapes):
            return self
        return replace(self, given=None, has_own_samples=False, expected=None)


def modest_sizes(variants: Variants) -> Sizes:
    """Sizes that are quick to run, and that the guards allow."""
    modest = {symbol.name: modest_size(*symbol.bounds) for symbol in variants.symbols}
    return variants.rules.nearest(variants.symbols, modest) or modest


def open_network(
    network: Any,
    inputs: Any = None,
    shapes: Mapping[str, Any] | None = None,
    precision: str | None = None,
    outputs: Sequence[str] | None = None,
    keep_fp32: Sequence[str] | None = None,
    operators: Operators | None = None,
    providers: tuple[str, ...] | None = None,
    state: str | Mapping[str, str] | None = None,
) -> Network:
    """A string that is no file's path may be the name of a built-in network."""
    dtypes.checked_precision(precision)
    has_own_samples, expected = inputs is not None, None
    if isinstance(module := network, torch.nn.Module):
        inputs, by_position = modules.named_inputs(module, inputs)
        network = modules.to_onnx(module, inputs, by_position)
        expected = modules.results_of(module, inputs, by_position)
    expect("inputs", inputs, Mapping | None, "a dict of arrays by name")
    expect("shapes", shapes, Mapping | None, "a dict by the names of dimensions or inputs")
    expect("outputs", outputs, list | tuple | None, "a list of names")
    if isinstance(network, str) and not os.path.isfile(network):
        if network in networks.NETWORKS:
            network, inputs, shapes = _built_in(network, inputs, dict(shapes or {}))
        elif not os.path.exists(network):
            names = ", ".join(networks.NETWORKS)
            raise Error(f"{network!r} is neither a file nor a built-in network ({names})")
    file = files.open_file(network)
    model, path = file.model, file.path
    expect("operators", operators, Mapping | None, "a dict of functions by the operators' names")
    for name, function in (operators := dict(operators or {})).items():
        if not callable(function):
            raise Error(f"the operator {name!r} must be a function, not {type(function).__name__}")
    # A module that drops values was most likely left in training mode by mistake.
    if (hashed := with_hashed_noise(model, drops=expected is None)) is not model:
        model, path, expected = embed_weights(hashed), None, None  # A module drew other numbers.
    if providers is None:
        refusals_of(model, outputs, operators).check()
    narrow_ahead(file.weights, precision)
    ports = source.ports(model, skipping=providers is not None)
    ports, ranges = source.apply_shapes(ports, shapes or {}, source.names_to_bound(model.graph))
    pairs = {} if state is None else find_pairs(model, ports, wanted_outputs(model, outputs), state)
    tensors = {}
    if inputs is not None:
        starts = (
            pair for pair in _describe_state(pairs, ports, ranges) if pair.input not in inputs
        )
        inputs = {**inputs, **{p.input: to_numpy(p.start(inputs, _CPU)) for p in starts}}
        calling.check_names(source.input_names(model), inputs)
        types = {port.name: port.dtype for port in ports}
        tensors = calling.tensors_for(types, {name: inputs[name] for name in types})
    seen = {name: x.shape for name, x in tensors.items()}
    ports, ranges = resolve_names(
        ports,
        ranges,
        seen,
        pairs.values(),
        lambda tried, ends: Importer(model, tried, outputs, ends, operators),
    )
    ports = source.with_single_sizes(ports, ranges)
    opened = Network(model, path, ports, ranges, precision, outputs)
    opened = replace(opened, operators=operators, providers=providers, weights=file.weights)
    if keep_fp32 is not None:
        opened = replace(opened, keep_fp32=_kept_nodes(model, keep_fp32))
    if inputs is not None:
        given = {**inputs, **{name: to_numpy(x) for name, x in tensors.items()}}
        opened = opened.with_open_sizes(seen)
        opened = replace(opened, given=given, has_own_samples=has_own_samples, expected=expected)
    return replace(opened, state=_describe_state(pairs, opened.ports, opened.ranges))


def _describe_state(
    pairs: Mapping[str, str], ports: Sequence[source.Port], ranges: Mapping[str, source.Range]
) -> tuple[StatePair, ...]:
    by_name, held = {port.name: port for port in ports}, set(pairs.values())
    callers = [port for port in reversed(ports) if port.name not in held]
    places = {dim: (port.name, axis) for port in callers for axis, dim in enumerate(port.dims)}

    def describe(dim: int | str) -> StateDim:
        if isinstance(dim, int):
            return StateDim(dim)
        return StateDim(None, places.get(dim), ranges[dim][1] if dim in ranges else None)

    return tuple(
        StatePair(output, name, by_name[name].dtype, tuple(map(describe, by_name[name].dims)))
        for output, name in pairs.items()
    )


def _kept_nodes(model: onnx.ModelProto, names: Sequence[str]) -> frozenset[str]:
    """The nodes that `keep_fp32` names, and each convolution that one may be folded into."""
    expect("keep_fp32", names, list | tuple, "a list of the names of nodes")
    nodes = live_nodes(model.graph.node, [y.name for y in model.graph.output])
    nodes += [inner for node in nodes for inner in _in_branches(node)]
    known = [node.name for node in nodes]
    if unknown := [name for name in names if name not in known]:
        near = difflib.get_close_matches(str(unknown[0]), known) or known[:3]
        raise Error(f"keep_fp32 has {unknown}, but the nodes have names such as {near}")
    norms = (n for n in nodes if n.operator == "BatchNormalization" and n.name in names)
    fed = {x for norm in norms for x in norm.inputs[:1]}
    hosts = (n.name for n in nodes if n.operator == "Conv" and n.outputs[0] in fed)
    inside = (x.name for node in nodes if node.name in names for x in _in_branches(node))
    return frozenset([*names, *hosts, *inside])


def _in_branches(node: Node) -> Iterator[Node]:
    for graph in subgraphs(node.proto) if node.operator == "If" else ():
        for inner in live_nodes(graph.node, [y.name for y in graph.output]):
            yield from (inner, *_in_branches(inner))


def _built_in(
    name: str, inputs: Mapping[str, Any] | None, shapes: dict[str, Any]
) -> tuple[bytes, Mapping[str, Any], dict[str, Any]]:
    """A built-in network's file and samples. Its dimensions are `batch` and maybe `sequence`."""
    first = getattr(next(iter(inputs.values())), "shape", ()) if inputs else ()
    sizes = dict(zip(networks.dimensions(name), first, strict=False))
    ranges = {d: source.as_range(d, shapes[d]) for d in networks.dimensions(name) if d in shapes}
    for dimension, (low, high) in ranges.items():
        if not high:
            raise Error(f"the {dimension} of a built-in network is a positive size, not 0")
        sizes[dimension] = modest_size(low, high)
        if low == high:
            del shapes[dimension]
    example = networks.example(name, **sizes)
    open_ = [d if d in shapes else None for d in networks.dimensions(name)]
    return example.to_onnx(dimensions=open_), inputs or example.inputs, shapes
