"""What an ONNX file means, by other implementations: onnxruntime, and ONNX's own evaluator."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ansorlite.errors import Error
from ansorlite.ir import dtypes
from ansorlite.runtime import foreign
from ansorlite.runtime.cores import cores
from ansorlite.runtime.tensors import Array

_SMALL = 64  # Elements. Such integers are shapes, axes and counts.


def by_onnxruntime(
    model: str | onnx.ModelProto, names: Sequence[str], inputs: Mapping[str, Array]
) -> dict[str, Array]:
    """Nothing is optimised, so asking for more outputs does not change how any is computed."""
    onnxruntime = foreign.onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, min(cores(), 8)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        file = model if isinstance(model, str) else model.SerializeToString()
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        return dict(zip(names, session.run(names, dict(inputs)), strict=True))
    except Exception as error:  # Its errors have no common base.
        raise Error(f"onnxruntime cannot run the file: {_first_line(error)}") from error


def by_evaluator(
    model: onnx.ModelProto, names: Sequence[str], inputs: Mapping[str, Array]
) -> dict[str, Array]:
    from onnx.reference import ReferenceEvaluator

    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            results = ReferenceEvaluator(model).run(list(names), dict(inputs))
        return dict(zip(names, map(np.asarray, results), strict=True))
    except Exception as error:  # It raises whatever NumPy does.
        raise Error(f"ONNX's evaluator cannot run the file: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def isolate_node(
    whole: onnx.ModelProto, node: onnx.NodeProto, values: Mapping[str, Array]
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A file of that one node, and its inputs. `values` are all that the node reads.

    16-bit floats become fp32, for which onnxruntime has every operator.
    """
    model = onnx.ModelProto(ir_version=max(whole.ir_version, 4))
    model.opset_import.extend(whole.opset_import)
    model.functions.extend(whole.functions)
    model.graph.name = "node"
    model.graph.node.append(node)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
    inputs = {}
    for name, value in values.items():
        if value.dtype.name not in dtypes.FLOATS and value.size <= _SMALL:
            model.graph.initializer.append(numpy_helper.from_array(value, name))
            continue
        x = inputs[name] = value.astype(np.float32) if value.dtype.name in dtypes.HALVES else value
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, x.shape))
    return model, inputs


def opinions_on(model: onnx.ModelProto, inputs: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
    """The outputs by each implementation that can run the file, onnxruntime's first."""
    names = [y.name for y in model.graph.output]
    for oracle in by_onnxruntime, by_evaluator:
        try:
            yield oracle(model, names, inputs)
        except Error:
            continue
