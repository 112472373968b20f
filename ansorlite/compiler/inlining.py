"""A network with the branches that some inputs take written in the place of its Ifs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx

from ansorlite.compiler.network import Network
from ansorlite.frontend.large_weights import embed_weights
from ansorlite.measure.onnx_oracles import by_onnxruntime
from ansorlite.runtime.tensors import Array


def with_taken_branches(network: Network, inputs: Mapping[str, Array]) -> Network:
    """This lets onnxruntime be asked for a branch's tensors. It also says which is taken."""
    if not any(node.op_type == "If" for node in network.model.graph.node):
        return network
    model = onnx.ModelProto()
    model.CopyFrom(network.model)
    graph = embed_weights(model).graph
    while names := list(dict.fromkeys(n.input[0] for n in graph.node if n.op_type == "If")):
        count, given = len(graph.output), {y.name for y in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=x) for x in names if x not in given)
        conditions = by_onnxruntime(model, names, inputs)
        del graph.output[count:]
        flat = onnx.GraphProto()
        for node in graph.node:
            if node.op_type == "If":
                _add_branch(flat, node, bool(conditions[node.input[0]].item()))
            else:
                flat.node.append(node)
        graph.ClearField("node")
        graph.MergeFrom(flat)
    for output in graph.output:  # One branch need not have the shapes that the other declares.
        if output.type.tensor_type.HasField("shape"):
            output.type.tensor_type.ClearField("shape")
    return replace(network, model=model, path=None)


def _add_branch(graph: onnx.GraphProto, node: onnx.NodeProto, is_true: bool) -> None:
    wanted = "then_branch" if is_true else "else_branch"
    (branch,) = (attribute.g for attribute in node.attribute if attribute.name == wanted)
    graph.initializer.extend(branch.initializer)
    graph.node.extend(branch.node)
    for own, outer in zip(branch.output, node.output, strict=True):
        if outer and own.name != outer:
            graph.node.append(onnx.helper.make_node("Identity", [own.name], [outer]))
