"""What an ONNX file declares, for the signature of a model that is compiled only when it is run."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from ansorlite.compiler.network import Network
from ansorlite.frontend.source import input_names
from ansorlite.runtime.signature import Header, TensorType


def header_of(network: Network) -> Header:
    ranges = {name: (low, high) for name, (low, high) in network.ranges.items() if low < high}

    def tensor_type(dtype: str | None, dims: Sequence[int | str | None] | None) -> TensorType:
        own = {name: ends for name, ends in ranges.items() if name in (dims or ())}
        return TensorType(dtype, None if dims is None else tuple(dims), own)

    def declared(kind: onnx.TypeProto.Tensor) -> TensorType:
        dims = [
            x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
            for x in kind.shape.dim
        ]
        return tensor_type(_numeric_type(kind), dims if kind.HasField("shape") else None)

    model, graph, given = network.model, network.model.graph, input_names(network.model)
    inputs = {x.name: declared(x.type.tensor_type) for x in graph.input if x.name in given}
    others = (x for x in (*graph.input, *graph.output) if not _numeric_type(x.type.tensor_type))
    return Header(
        inputs | {port.name: tensor_type(port.dtype, port.dims) for port in network.ports},
        {y.name: declared(y.type.tensor_type) for y in graph.output},
        ranges,
        {entry.key: entry.value for entry in model.metadata_props},
        {
            "producer_name": model.producer_name,
            "graph_name": graph.name,
            "domain": model.domain,
            "description": model.doc_string,
            "graph_description": graph.doc_string,
            "version": model.model_version,
        },
        {x.name: text for x in others if (text := _type_text(x.type))},
    )


def _numeric_type(kind: onnx.TypeProto.Tensor) -> str | None:
    if kind.elem_type not in onnx.helper.get_all_tensor_dtypes():
        return None
    name = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    return None if name == "object" else name


def _type_text(kind: onnx.TypeProto) -> str:
    """As onnxruntime spells it, such as "seq(map(int64,tensor(float)))"."""

    def element(number: int) -> str:
        types = onnx.TensorProto.DataType
        return str(types.Name(number if number in types.values() else 0)).lower()

    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element(kind.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_type_text(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_type_text(kind.map_type.value_type)})"
    return ""
