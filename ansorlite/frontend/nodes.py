"""The nodes of an ONNX graph, with their attributes and weights decoded."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from ansorlite.errors import Error
from ansorlite.frontend.folding import Array
from ansorlite.frontend.large_weights import held_array
from ansorlite.frontend.limits import check_folded
from ansorlite.frontend.source import weight_names
from ansorlite.ir.tensor import Tensor, constant


@dataclass(frozen=True)
class Node:
    #: With its domain in front, unless that is the standard one.
    operator: str
    name: str
    inputs: tuple[str, ...]
    #: Those that nothing reads are "".
    outputs: tuple[str, ...]
    proto: onnx.NodeProto

    @property
    def domain(self) -> str:
        return self.operator.rpartition(".")[0]

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(self.proto.output)

    @property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: _attribute(attribute) for attribute in self.proto.attribute}

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The node's inputs, and the values that its subgraphs take from outside."""
        return (*filter(None, self.inputs), *captured_names(self.proto))

    def __str__(self) -> str:
        return f"{self.operator} node {self.name!r}"


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(o.domain): o.version for o in sorted(imports, key=lambda o: o.version)}


def live_nodes(protos: Sequence[onnx.NodeProto], wanted: Sequence[str]) -> list[Node]:
    live, nodes = set(wanted), []
    for proto in reversed(protos):
        if not live.isdisjoint(proto.output):
            operator = ".".join(filter(None, (_domain(proto.domain), proto.op_type)))
            outputs = tuple(name if name in live else "" for name in proto.output)
            name = proto.name or next(filter(None, proto.output))
            nodes.append(Node(operator, name, tuple(proto.input), outputs, proto))
            live.update(nodes[-1].reads)
    return nodes[::-1]


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def captured_names(node: onnx.NodeProto) -> Iterator[str]:
    for graph in subgraphs(node):
        own = {"", *weight_names(graph), *(x.name for x in graph.input)}
        for inner in graph.node:
            yield from (name for name in (*inner.input, *captured_names(inner)) if name not in own)
            own.update(inner.output)
        yield from (y.name for y in graph.output if y.name not in own)


def weight(proto: onnx.TensorProto | onnx.SparseTensorProto) -> Tensor:
    stored = proto if isinstance(proto, onnx.TensorProto) else proto.values
    try:
        values = _array(stored)
        if isinstance(proto, onnx.SparseTensorProto):
            values = _dense(values, _array(proto.indices), tuple(proto.dims))
    except (ValueError, TypeError, LookupError) as error:
        raise Error(f"cannot read the weight {stored.name!r}: {error}") from error
    return constant(values)


def _array(proto: onnx.TensorProto) -> Array:
    if (array := held_array(proto)) is not None:
        return array
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raise Error(f"weight {proto.name!r} is in an external file: pass the model by its path")
    return numpy_helper.to_array(proto)


def _dense(values: Array, indices: Array, shape: tuple[int, ...]) -> Array:
    check_folded(math.prod(shape))
    flat = np.zeros(math.prod(shape), values.dtype)
    coordinates, extents = (indices.T, shape) if indices.ndim == 2 else ([indices], flat.shape)
    flat[np.ravel_multi_index(tuple(coordinates), extents)] = values
    return flat.reshape(shape)


def _attribute(proto: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(proto)
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return weight(value)
    if proto.type == onnx.AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
