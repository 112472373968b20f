"""From an ONNX model with settled shapes to a graph of stages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend import operators, registry  # noqa: F401  (operators register themselves)
from ansorlite.frontend.folding import folded, is_known, value_of
from ansorlite.frontend.source import Port, dtype_of, open_dimensions
from ansorlite.ir import dtypes
from ansorlite.ir.graph import Graph
from ansorlite.ir.tensor import Tensor, compute, constant, placeholder, topological

OLDEST_OPSET = 11
_STANDARD = ("", "ai.onnx")


@dataclass(frozen=True)
class _Node:
    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    proto: onnx.NodeProto

    @property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: _attribute(attribute) for attribute in self.proto.attribute}

    def __str__(self) -> str:
        return f"{self.operator} node {self.name!r}"


def import_graph(
    model: onnx.ModelProto, inputs: Sequence[Port], outputs: Sequence[str] | None = None
) -> Graph:
    """Lower every node that the outputs need, or refuse and list all that stand in the way."""
    if missing := open_dimensions(inputs):
        raise Error(f"the sizes of {missing} are not known; give them in shapes, or sample inputs")
    wanted, opset = _wanted(model, outputs), _opset(model)
    nodes = _needed(model.graph, wanted)
    given = {p.name: placeholder([int(d) for d in p.dims], p.dtype, name=p.name) for p in inputs}
    used = {name for node in nodes for name in node.inputs} | set(wanted)
    values = given | {w.name: _weight(w) for w in model.graph.initializer if w.name in used}
    origins: dict[Tensor, tuple[str, str]] = {}
    refusals: list[str] = []
    lost: set[str] = set()
    for node in _fold_batch_norms(nodes, values, wanted):
        try:
            lowering = _lowering(node, opset)
            if lost.isdisjoint(node.inputs):
                results = _lower(node, lowering, values)
                values.update(results)
                for stage in topological(results.values(), stop=origins.__contains__):
                    origins.setdefault(stage, (node.operator, node.name))
                continue
        except Error as error:
            refusals.append(f"{node}: {error}")
        lost.update(filter(None, node.outputs))
    if refusals:
        raise _refusal(refusals)
    if undefined := [name for name in wanted if name not in values]:
        raise Error(f"no node computes the outputs {undefined}")
    declared = {y.name: y.type.tensor_type.elem_type for y in model.graph.output}
    typed = {name: _as_declared(name, values[name], declared[name]) for name in wanted}
    return Graph(given, _own_stages(typed), origins)


def check_operators(model: onnx.ModelProto, outputs: Sequence[str] | None = None) -> None:
    """Refuse what can be refused before any shape is known."""
    opset, refusals = _opset(model), []
    for node in _needed(model.graph, _wanted(model, outputs)):
        try:
            _lowering(node, opset)
        except Unsupported as error:
            refusals.append(f"{node}: {error}")
    if refusals:
        raise _refusal(refusals)


def _refusal(causes: list[str]) -> Unsupported:
    heading = f"cannot compile {len(causes)} node{'s' * (len(causes) > 1)}:"
    return Unsupported("\n  ".join([heading, *causes]))


def _opset(model: onnx.ModelProto) -> int:
    opset = max((o.version for o in model.opset_import if o.domain in _STANDARD), default=0)
    if opset < OLDEST_OPSET:
        raise Unsupported(f"the file has opset {opset}; export it with {OLDEST_OPSET} or later")
    return int(opset)


def _wanted(model: onnx.ModelProto, outputs: Sequence[str] | None) -> list[str]:
    names = [output.name for output in model.graph.output]
    if outputs is not None and (not outputs or not set(outputs) <= set(names)):
        raise Error(f"outputs must be some of {names}, not {list(outputs)}")
    return [name for name in names if outputs is None or name in outputs]


def _needed(graph: onnx.GraphProto, wanted: Sequence[str]) -> list[_Node]:
    live, nodes = set(wanted), []
    for proto in reversed(graph.node):
        if not live.isdisjoint(proto.output):
            live.update(filter(None, proto.input))
            prefix = "" if proto.domain in _STANDARD else f"{proto.domain}."
            outputs = tuple(name if name in live else "" for name in proto.output)
            name = proto.name or proto.output[0]
            nodes.append(_Node(prefix + proto.op_type, name, tuple(proto.input), outputs, proto))
    return nodes[::-1]


def _weight(proto: onnx.TensorProto) -> Tensor:
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raise Error(f"weight {proto.name!r} is in an external file: pass the model by its path")
    try:
        return constant(numpy_helper.to_array(proto))
    except (ValueError, TypeError, KeyError) as error:
        raise Error(f"cannot read the weight {proto.name!r}: {error}") from error


def _attribute(proto: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(proto)
    if isinstance(value, onnx.TensorProto):
        return _weight(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _lowering(node: _Node, opset: int) -> registry.Lowering:
    lowering = registry.find(node.operator, opset)
    if lowering is None:
        raise Unsupported("the operator is not supported")
    known = lowering.signature.parameters
    if unknown := [a.name for a in node.proto.attribute if a.name not in known]:
        raise Unsupported(f"the attributes {unknown} are not supported")
    return lowering


def _lower(
    node: _Node, lowering: registry.Lowering, values: dict[str, Tensor]
) -> dict[str, Tensor]:
    if undefined := [name for name in node.inputs if name and name not in values]:
        raise Error(f"{undefined} is read before any node computes it")
    attributes = node.attributes
    if "outputs" in lowering.signature.parameters:
        attributes["outputs"] = len(node.outputs)
    try:
        result = lowering.function(*(values.get(name) for name in node.inputs), **attributes)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise Error(f"its inputs or attributes are not valid ({error})") from error
    results = [result] if isinstance(result, Tensor) else list(result)
    if any(node.outputs[len(results) :]):
        raise Unsupported(f"only {len(results)} of its outputs can be computed")
    return {name: folded(t) for name, t in zip(node.outputs, results, strict=False) if name}


def _fold_batch_norms(
    nodes: list[_Node], values: dict[str, Tensor], wanted: Sequence[str]
) -> list[_Node]:
    """Move each batch norm into the weights of the convolution that feeds it alone."""
    uses = Counter([*wanted, *(name for node in nodes for name in node.inputs)])
    producers = {node.outputs[0]: node for node in nodes}
    replacements: dict[str, _Node | None] = {}

    def stored(name: str) -> Tensor | None:
        while name in producers and producers[name].operator == "Identity":
            name = producers[name].inputs[0]
        return values[name] if name in values and is_known(values[name]) else None

    for norm in nodes:
        if norm.operator != "BatchNormalization" or len(norm.inputs) != 5 or any(norm.outputs[1:]):
            continue
        conv, attributes = producers.get(norm.inputs[0]), norm.attributes
        if conv is None or conv.operator != "Conv" or uses[norm.inputs[0]] > 1:
            continue
        parameters = [stored(name) for name in norm.inputs[1:] + conv.inputs[1:] if name]
        known = [tensor for tensor in parameters if tensor is not None]
        if len(known) < max(len(parameters), 5) or attributes.get("training_mode"):
            continue
        gamma, beta, mean, variance, weight, *bias = (value_of(t).astype(float) for t in known)
        if any(x.shape != weight.shape[:1] for x in (gamma, beta, mean, variance, *bias)):
            continue
        gain = gamma / np.sqrt(variance + attributes.get("epsilon", 1e-5))
        scaled = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
        shift = (sum(bias) - mean) * gain + beta
        dtype = value_of(known[4]).dtype
        if max(np.abs(scaled).max(), np.abs(shift).max()) > dtypes.limits(dtype.name)[1]:
            continue
        names = f"{norm.outputs[0]}\0weight", f"{norm.outputs[0]}\0bias"
        values.update(zip(names, (constant(x.astype(dtype)) for x in (scaled, shift)), strict=True))
        inputs = (conv.inputs[0], *names)
        replacements[conv.outputs[0]] = replace(conv, inputs=inputs, outputs=norm.outputs[:1])
        replacements[norm.outputs[0]] = None
    kept = (replacements.get(node.outputs[0], node) for node in nodes)
    return [node for node in kept if node is not None]


def _as_declared(name: str, output: Tensor, element_type: int) -> Tensor:
    dtype = dtype_of(element_type) if element_type else output.dtype
    if dtype != output.dtype and not {dtype, output.dtype} <= set(dtypes.FLOATS):
        raise Error(f"output {name!r} is declared as {dtype}, but is computed as {output.dtype}")
    return output.astype(dtype)


def _own_stages(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give each output a stage of its own, even one that is an input, a weight or a repeat."""
    taken: set[Tensor] = set()
    for name, tensor in outputs.items():
        if tensor.body is None or tensor.constant or tensor in taken:
            outputs[name] = compute(tensor.shape, lambda *i, source=tensor: source[i])
        taken.add(outputs[name])
    return outputs
