"""Quantized files, as onnxruntime's own tools write them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper, version_converter
from onnxruntime import quantization

_OPSET = 21  # The first with 4-bit types.


class _Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
    """One row of the batch at a time, since calibration holds every activation at once."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        rows = zip(*inputs.values(), strict=True)
        self._left = [{name: x[None] for name, x in zip(inputs, row, strict=True)} for row in rows]

    def get_next(self) -> dict[str, Any] | None:
        return self._left.pop() if self._left else None


def quantize_everything(source: Path, target: Path, inputs: Mapping[str, Any]) -> None:
    """The static quantizer's defaults, with a scale for each channel of a weight."""
    quantization.quantize_static(source, target, _Samples(inputs), per_channel=True)


def quantize_linear_layers(source: Path, target: Path, inputs: Mapping[str, Any]) -> None:
    """Symmetric int8 for both operands of each product with weights, as is usual for GPUs."""
    graph = onnx.load(source).graph
    weights = {weight.name for weight in graph.initializer}
    layers = [x.name for x in graph.node if x.op_type == "MatMul" and x.input[1] in weights]
    quantization.quantize_static(
        source,
        target,
        _Samples(inputs),
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=layers,
        per_channel=True,
        extra_options={
            "ActivationSymmetric": True,
            "OpTypesToExcludeOutputQuantization": ["MatMul"],
        },
    )


def int8_to_float8(source: Path, target: Path) -> None:
    """A file with symmetric int8 pairs of Q and DQ, in float8_e4m3fn over the same ranges."""
    model = _at_opset(onnx.load(source))
    weights = {weight.name: weight for weight in model.graph.initializer}
    pairs = [x for x in model.graph.node if x.op_type in ("QuantizeLinear", "DequantizeLinear")]
    stretch = np.float32(448 / 128)
    for name in {name for node in pairs for name in node.input if name in weights}:
        values = numpy_helper.to_array(weights[name])
        is_scale = values.dtype != np.int8
        values = (
            values / stretch if is_scale else (values * stretch).astype(ml_dtypes.float8_e4m3fn)
        )
        weights[name].CopyFrom(numpy_helper.from_array(np.asarray(values), name))
    del model.graph.value_info[:]
    onnx.save(model, target)


def quantize_dynamically(source: Path, target: Path) -> None:
    """With the options of the Hub's `_quantized` files."""
    quantization.quantize_dynamic(source, target, per_channel=True, reduce_range=True)


def quantize_to_4_bits(source: Path, target: Path) -> None:
    """Symmetric blocks of 32, for the products and the embedding."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = _at_opset(onnx.load(source, load_external_data=False))
    onnx.load_external_data_for_model(model, str(source.parent))
    quantizer = MatMulNBitsQuantizer(
        model, block_size=32, is_symmetric=True, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(target), use_external_data_format=True)


def _at_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    converted = version_converter.convert_version(model, _OPSET)
    converted.ir_version = max(converted.ir_version, 10)
    return converted
