"""Operators that are defined by others: in the file itself, or in the installed onnx package."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.nodes import Node, opsets_of, subgraphs
from ansorlite.ir import dtypes
from ansorlite.ir.tensor import Tensor

#: Lowered through the definitions that ONNX gives them.
EXPANDED = frozenset(
    {
        "BlackmanWindow", "CenterCropPad", "GeGLU",
        "HammingWindow", "HannWindow", "LinearAttention",
        "NegativeLogLikelihoodLoss", "Pack", "RotaryEmbedding", "SoftmaxCrossEntropyLoss",
        "SwiGLU", "Unpack", "ai.onnx.preview.FlexAttention",
    }
)  # fmt: skip

#: A user's own lowerings, by operator: see `registry.Lowering`.
Operators = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Library:
    """What the operators of a graph mean."""

    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    operators: Operators = field(default_factory=dict)
    #: The file's functions that are being expanded.
    open: tuple[tuple[str, str, str], ...] = ()

    @staticmethod
    def of(model: onnx.ModelProto, operators: Operators | None = None) -> Library:
        functions = {_key(f): f for f in model.functions}
        return Library(opsets_of(model.opset_import), functions, operators or {})

    def opset(self, node: Node) -> int:
        return self.opsets.get(node.domain, 1 if node.domain else 0)

    def local(self, node: Node) -> onnx.FunctionProto | None:
        """The file's own function that the node calls, with the node's attributes filled in."""
        if (key := (node.proto.domain, node.proto.op_type, node.proto.overload)) in self.open:
            raise Unsupported("the function calls itself")
        if key not in self.functions or node.operator in self.operators:
            return None
        function = copy.deepcopy(self.functions[key])
        _bind(
            function.node, {a.name: a for a in (*function.attribute_proto, *node.proto.attribute)}
        )
        return function

    def inside(self, function: onnx.FunctionProto) -> Library:
        opsets = {**self.opsets, **opsets_of(function.opset_import)}
        entered = [_key(function)] if _key(function) in self.functions else []
        return replace(self, opsets=opsets, open=(*self.open, *entered))


def _key(function: onnx.FunctionProto) -> tuple[str, str, str]:
    return function.domain, function.name, function.overload


def schema_of(node: Node, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(node.proto.op_type, opset, node.domain)
    except onnx.defs.SchemaError:
        return None


def body_of(node: Node, opset: int, inputs: Sequence[Tensor | None]) -> onnx.FunctionProto:
    """The node's definition, for its own attributes and the types of its inputs."""
    schema: Any = schema_of(node, opset)  # Its stubs lack the functions.
    fixed = schema.function_opset_versions
    varying = schema.context_dependent_function_opset_versions
    versions = sorted({*fixed, *varying})
    version = max((v for v in versions if v <= opset), default=versions[0])
    if version in varying:
        types = [_type_of(x).SerializeToString() for x in inputs]
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                version, node.proto.SerializeToString(), types
            )
        except Exception as error:  # Those from C++ have no common base.
            raise Error(f"its inputs or attributes are not valid ({error})") from error
    else:
        text = schema.get_function_with_opset_version(version)
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise Unsupported("ONNX has no definition for these inputs and attributes")
    defaults = {n: a.default_value for n, a in schema.attributes.items() if a.default_value.type}
    _bind(function.node, defaults | {a.name: a for a in node.proto.attribute})
    return function


def _type_of(x: Tensor | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    element = onnx.helper.np_dtype_to_tensor_dtype(dtypes.to_numpy(x.dtype))
    return onnx.helper.make_tensor_type_proto(
        element, [e if isinstance(e, int) else str(e) for e in x.shape]
    )


def _bind(nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    """Give each attribute that refers to one of the caller's its value, or else drop it."""
    for node in nodes:
        for graph in subgraphs(node):
            _bind(graph.node, given)
        for attribute in [a for a in node.attribute if a.ref_attr_name]:
            name = attribute.name
            if attribute.ref_attr_name in given:
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
