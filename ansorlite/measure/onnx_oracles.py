"""What an ONNX file means, by other implementations: onnxruntime, and ONNX's own evaluator."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ansorlite.errors import Error, first_line
from ansorlite.ir import dtypes
from ansorlite.runtime import foreign
from ansorlite.runtime.cores import cores
from ansorlite.runtime.tensors import Array

_IR_VERSION = 10  # Every supported onnxruntime reads it.
_SMALL = 64  # Elements. Such integers are shapes, axes and counts.
#: Those of which ONNX's evaluator has no second opinion.
_OWN_INTEGER_PRODUCTS = "QGemm", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QAttention"


def by_onnxruntime(
    model: str | onnx.ModelProto, names: Sequence[str], inputs: Mapping[str, Array]
) -> dict[str, Array]:
    """Nothing is optimised, so asking for more outputs does not change how any is computed."""
    onnxruntime = foreign.onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, min(cores(), 8)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Packing copies every weight, which a single run does not repay.
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        file = model if isinstance(model, str) else model.SerializeToString()
        session = foreign.open_session(file, options, ["CPUExecutionProvider"])
        results = dict(zip(names, session.run(names, dict(inputs)), strict=True))
    except Exception as error:  # Its errors have no common base.
        raise Error(f"onnxruntime cannot run the file: {first_line(error)}") from error
    for y in session.get_outputs():  # It gives 8-bit floats as their bytes.
        if y.name in results and y.type.startswith("tensor(float8"):
            kind = "float8_" + y.type.removeprefix("tensor(float8").removesuffix(")")
            results[y.name] = results[y.name].view(dtypes.to_numpy(kind))
    return results


def by_evaluator(
    model: onnx.ModelProto, names: Sequence[str], inputs: Mapping[str, Array]
) -> dict[str, Array]:
    from onnx.reference import ReferenceEvaluator

    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            results = ReferenceEvaluator(model).run(list(names), dict(inputs))
        return dict(zip(names, map(np.asarray, results), strict=True))
    except Exception as error:  # It raises whatever NumPy does.
        raise Error(f"ONNX's evaluator cannot run the file: {first_line(error)}") from error


def isolate_node(
    whole: onnx.ModelProto, node: onnx.NodeProto, values: Mapping[str, Array]
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A file of that one node, and its inputs. `values` are all that the node reads.

    16-bit floats become fp32, for which onnxruntime has every operator.
    """
    model = onnx.ModelProto(ir_version=_IR_VERSION)
    model.opset_import.extend(_oldest_opset(node, opset) for opset in whole.opset_import)
    model.functions.extend(whole.functions)
    model.graph.name = "node"
    model.graph.node.append(node)
    if (node.domain, node.op_type) == ("com.microsoft", "QuantizeLinear"):
        # The standard one is the same, and only ONNX's evaluator gives results of 4 bits.
        model.graph.node[0].domain = ""
        del model.opset_import[:]
        model.opset_import.append(helper.make_opsetid("", 21))
    if rounds_activations(node):
        values = _make_exact(model.graph.node[0], values)
    if _has_plain_groups(node, values):  # Beside them, onnxruntime ignores the zero points.
        model.graph.node[0].input[4] = ""
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
    inputs = {}
    for name, value in values.items():
        cannot_be_fed = value.dtype.name in (*dtypes.SUB_BYTE, *dtypes.FLOAT8)
        if cannot_be_fed or (value.dtype.name not in dtypes.FLOATS and value.size <= _SMALL):
            model.graph.initializer.append(numpy_helper.from_array(value, name))
            continue
        x = inputs[name] = value.astype(np.float32) if value.dtype.name in dtypes.HALVES else value
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element, x.shape))
    return model, inputs


def rounds_activations(node: onnx.NodeProto) -> bool:
    """Whether onnxruntime quantizes the node's float input, in a way that no document defines."""
    is_relaxed = any(x.name == "accuracy_level" and x.i > 1 for x in node.attribute)
    return node.op_type == "DynamicQuantizeLSTM" or (node.op_type == "MatMulNBits" and is_relaxed)


def _has_plain_groups(node: onnx.NodeProto, values: Mapping[str, Array]) -> bool:
    """Whether it is a MatMulNBits whose `g_idx` leaves the blocks in order."""
    if node.op_type != "MatMulNBits" or not any(node.input[4:5]):
        return False
    sizes = {x.name: x.i for x in node.attribute}
    in_order = np.arange(sizes["K"]) // sizes["block_size"]
    return np.array_equal(values[node.input[4]][: sizes["K"]], in_order)


def _make_exact(node: onnx.NodeProto, values: Mapping[str, Array]) -> Mapping[str, Array]:
    """Change such a node, in place, into one that does not. The result is what it then reads."""
    if node.op_type == "MatMulNBits":
        next(x for x in node.attribute if x.name == "accuracy_level").i = 0
        return values
    given = {name: values[name] for name in node.input[:8] if name}
    for name, *parameters in zip(node.input[1:3], node.input[8::2], node.input[9::2], strict=True):
        scale, zero = (values[x].reshape(len(values[name]), 1, -1) for x in parameters)
        given[name] = ((values[name].astype(np.float32) - zero) * scale).swapaxes(1, 2).copy()
    node.op_type, node.domain = "LSTM", ""
    del node.input[8:]
    return given


def _oldest_opset(node: onnx.NodeProto, opset: onnx.OperatorSetIdProto) -> onnx.OperatorSetIdProto:
    """The oldest in which the node means the same, as onnxruntime lags behind the newest."""
    has_graphs = any(attribute.HasField("g") for attribute in node.attribute)
    if opset.domain or node.domain or has_graphs or not onnx.defs.has(node.op_type, opset.version):
        return opset
    since = onnx.defs.get_schema(node.op_type, opset.version).since_version
    return helper.make_opsetid("", min(max(since, 7), opset.version))  # It begins at 7.


class Opinion(NamedTuple):
    outputs: dict[str, Array]
    #: Whether a node that differs from it is wrong. ONNX's evaluator ignores many attributes.
    is_trusted: bool


def opinions_on(model: onnx.ModelProto, inputs: Mapping[str, Array]) -> Iterator[Opinion]:
    """The outputs of a file of one node, by each implementation that can run it."""
    names = [y.name for y in model.graph.output]
    is_trusted = not (_misleads_onnxruntime(model.graph.node[0]) or _may_saturate(model))
    try:
        yield Opinion(by_onnxruntime(model, names, inputs), is_trusted)
    except Error:
        with suppress(Error):
            yield Opinion(_by_onnxruntime_in_fp32(model, names, inputs), is_trusted)
    with suppress(Error):
        yield Opinion(by_evaluator(model, names, inputs), is_trusted=False)


def _by_onnxruntime_in_fp32(
    model: onnx.ModelProto, names: Sequence[str], inputs: Mapping[str, Array]
) -> dict[str, Array]:
    """It lacks many operators for float64."""
    narrow = onnx.ModelProto()
    narrow.CopyFrom(model)
    for port in narrow.graph.input:
        if inputs[port.name].dtype == np.float64:
            port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    given = {n: x.astype(np.float32) if x.dtype == np.float64 else x for n, x in inputs.items()}
    results = by_onnxruntime(narrow, names, given)
    return {n: y.astype(np.float64) if y.dtype == np.float32 else y for n, y in results.items()}


def _may_saturate(model: onnx.ModelProto) -> bool:
    """On a CPU without VNNI, onnxruntime adds pairs of uint8 by int8 products in 16 bits."""
    graph, operator = model.graph, model.graph.node[0].op_type
    kinds = {x.type.tensor_type.elem_type for x in graph.input}
    kinds |= {weight.data_type for weight in graph.initializer}
    has_unsigned = onnx.TensorProto.UINT8 in kinds or operator == "DynamicQuantizeMatMul"
    return operator in _OWN_INTEGER_PRODUCTS and has_unsigned and onnx.TensorProto.INT8 in kinds


def _misleads_onnxruntime(node: onnx.NodeProto) -> bool:
    """It ignores a past without a present, and takes 0 for a recurrent threshold's default."""
    if node.op_type == "MultiHeadAttention":
        return any(node.input[6:8]) and not any(node.output[1:])
    given = {attribute.name: attribute for attribute in node.attribute}
    names = given["activations"].strings if "activations" in given else ()
    return b"thresholdedrelu" in map(bytes.lower, names) and "activation_alpha" not in given
