"""Cutting a model into parts that take turns: ours, and those that another engine has to run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import helper

from ansorlite.errors import Unsupported
from ansorlite.frontend.functions import Operators
from ansorlite.frontend.importer import refusals_of
from ansorlite.frontend.large_weights import embed_weights
from ansorlite.frontend.nodes import Node, live_nodes
from ansorlite.frontend.source import dtype_of, weight_names

#: A node is known by its outputs, since names may repeat.
Key = tuple[str, ...]


@dataclass(frozen=True)
class Cut:
    is_foreign: bool
    nodes: Sequence[Node]
    inputs: Sequence[str]
    outputs: Sequence[str]


class Partition:
    """Gives the parts one by one, since a node may be refused only once its shapes are known."""

    def __init__(self, model: onnx.ModelProto, wanted: Sequence[str], operators: Operators) -> None:
        self._model, self._wanted, self._types = model, wanted, _inferred_types(model)
        self._nodes, self._weights = live_nodes(model.graph.node, wanted), weight_names(model.graph)
        #: Why each node is handed over.
        self.causes: dict[Key, str] = dict(refusals_of(model, wanted, operators).nodes)
        for node in self._nodes:
            for name in (*node.reads, *filter(None, node.outputs)):
                if cause := _why_unsupported(self._types.get(name)):
                    self.causes.setdefault(node.key, f"{name!r}: {cause}")
        self._given = {x.name for x in model.graph.input} - self._weights

    def following(self, earlier: Sequence[Cut]) -> Cut | None:
        """The largest set of nodes that can run next on one engine, ours if possible."""
        known = self._given.union(*(cut.outputs for cut in earlier))
        light, done = self._light(), {node.key for cut in earlier for node in cut.nodes}
        waiting = [node for node in self._nodes if node.key in light or node.key not in done]
        for is_foreign in False, True:
            ready, taken = known | self._weights, []
            for node in waiting:
                is_mine = node.key in light or (node.key in self.causes) == is_foreign
                if is_mine and ready.issuperset(node.reads):
                    ready.update(node.outputs)
                    taken += [node] * (node.key not in light)
            rest = {node.key for node in waiting} - {node.key for node in taken} - light
            later = {name for node in self._nodes if node.key in rest for name in node.reads}
            later.update(self._wanted)
            later.update(x for node in self._lights_for(later, light) for x in node.reads)
            made = [name for node in taken for name in node.outputs if name in later]
            if not rest and not is_foreign:  # Outputs may also be weights, or follow from shapes.
                made += [name for name in self._wanted if name not in known and name not in made]
                made += [name for name in self._wanted if name in self._given and not earlier]
            if made:
                read = {name for node in taken for name in node.reads}.union(made)
                keys = {node.key for node in (*taken, *self._lights_for(read, light))}
                nodes = [node for node in self._nodes if node.key in keys]
                reads = dict.fromkeys([*(name for node in nodes for name in node.reads), *made])
                return Cut(is_foreign, nodes, [name for name in reads if name in known], made)
        return None

    def _light(self) -> set[Key]:
        """Nodes that need only weights and shapes. Each part that reads one has its own copy."""
        values, keys = set(self._weights), set()
        for node in self._nodes:
            is_light = node.operator in ("Shape", "Size") or values.issuperset(node.reads)
            if is_light and node.key not in self.causes:
                values.update(node.outputs)
                keys.add(node.key)
        return keys

    def _lights_for(self, names: Iterable[str], light: set[Key]) -> list[Node]:
        return live_nodes([node.proto for node in self._nodes if node.key in light], list(names))

    def model_of(self, cut: Cut, values: Mapping[str, Any]) -> onnx.ModelProto:
        """`values` gives the types of its inputs, whose sizes are left open."""
        source, model = self._model, onnx.ModelProto(ir_version=max(self._model.ir_version, 4))
        model.opset_import.extend(source.opset_import)
        model.functions.extend(source.functions)
        graph, used = model.graph, {x for node in cut.nodes for x in node.reads}.union(cut.outputs)
        graph.name = "part"
        graph.node.extend(node.proto for node in cut.nodes)
        graph.initializer.extend(w for w in source.graph.initializer if w.name in used)
        sparse = (w for w in source.graph.sparse_initializer if w.values.name in used)
        graph.sparse_initializer.extend(sparse)
        for name in cut.inputs:
            graph.input.append(helper.make_value_info(name, self._type_of(name, values[name])))
        declared = {y.name: y.type.tensor_type.elem_type for y in source.graph.output}
        for name in cut.outputs:
            output = graph.output.add(name=name)
            if declared.get(name):
                output.type.tensor_type.elem_type = declared[name]
        return embed_weights(model)

    def _type_of(self, name: str, value: Any) -> onnx.TypeProto:
        if isinstance(value, np.ndarray):
            element = helper.np_dtype_to_tensor_dtype(value.dtype)
            return helper.make_tensor_type_proto(element, [None] * value.ndim)
        if name not in self._types:
            raise Unsupported(f"{name!r} would pass between two parts, but its type is not known")
        return self._types[name]


def _inferred_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    with contextlib.suppress(EncodeError, ValueError, onnx.shape_inference.InferenceError):
        model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    types = {x.name: x.type for x in (*graph.input, *graph.value_info, *graph.output)}
    weights = {w.name: helper.make_tensor_type_proto(w.data_type, None) for w in graph.initializer}
    return types | weights


def _why_unsupported(kind: onnx.TypeProto | None) -> str | None:
    if kind is None or kind.WhichOneof("value") is None:
        return None
    if not kind.HasField("tensor_type"):
        return "it is not a tensor"
    try:
        dtype_of(kind.tensor_type.elem_type or onnx.TensorProto.FLOAT)
    except Unsupported as error:
        return str(error)
    return None
