"""What an ONNX file declares, for the signature of a model that is compiled only when it is run."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from ansorlite.compiler.network import Network
from ansorlite.runtime.signature import Header, TensorType


def header_of(network: Network) -> Header:
    ranges = {name: (low, high) for name, (low, high) in network.ranges.items() if low < high}

    def tensor_type(dtype: str | None, dims: Sequence[int | str | None] | None) -> TensorType:
        own = {name: ends for name, ends in ranges.items() if name in (dims or ())}
        return TensorType(dtype, None if dims is None else tuple(dims), own)

    def declared(kind: onnx.TypeProto.Tensor) -> TensorType:
        is_known = kind.elem_type in onnx.helper.get_all_tensor_dtypes()
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name if is_known else None
        dims = [
            x.dim_value if x.HasField("dim_value") else x.dim_param or None for x in kind.shape.dim
        ]
        return tensor_type(
            None if dtype == "object" else dtype, dims if kind.HasField("shape") else None
        )

    return Header(
        {port.name: tensor_type(port.dtype, port.dims) for port in network.ports},
        {y.name: declared(y.type.tensor_type) for y in network.model.graph.output},
        ranges,
        {entry.key: entry.value for entry in network.model.metadata_props},
    )
