"""Weights in every encoding, and a file's own functions."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ansorlite as al
from ansorlite.ir import dtypes
from support.graphs import ints, model_of, normal

PICK = {"i": ints(3, 2, 1, 0)}


def picked(file):
    return al.compile(file, device="cpu").run(PICK)["y"][::-1]


@pytest.mark.parametrize("encoding", ["raw", "typed", "external", "constant"])
@pytest.mark.parametrize("dtype", dtypes.ALL)
def test_every_type_in_every_encoding(dtype, encoding, tmp_path):
    w = np.array([*dtypes.limits(dtype), 1, 0], dtypes.to_numpy(dtype))
    tensor = numpy_helper.from_array(w, "w")
    if encoding == "typed":
        tensor = helper.make_tensor("w", tensor.data_type, w.shape, w)
        assert not tensor.raw_data
    file = model_of("y = Gather(w, i)", PICK)
    if encoding == "constant":
        file.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        file.graph.initializer.append(tensor)
    if encoding == "external":
        onnx.save(file, file := tmp_path / "net.onnx", save_as_external_data=True, size_threshold=0)
    np.testing.assert_array_equal(picked(file), w, strict=True)


@pytest.mark.parametrize("indices", [ints(1, 6), ints(0, 1, 3, 0).reshape(2, 2)])
@pytest.mark.parametrize("in_node", [False, True])
def test_sparse_weights(indices, in_node):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [4, 2])
    file = model_of("y = Gather(w, i)", PICK)
    if in_node:
        file.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        file.graph.sparse_initializer.append(sparse)
    assert picked(file).tolist() == [[0, 5], [0, 0], [0, 0], [7, 0]]


def test_a_weight_that_is_also_listed_as_an_input_is_a_weight():
    file = model_of("y = Gather(w, i)", PICK | {"w": normal(4)}, weights={"w": normal(4)})
    np.testing.assert_array_equal(picked(file), normal(4))


def test_an_external_weight_that_lies_beyond_2_gb_in_its_file(tmp_path):
    w, offset = normal(4), 2**31 + 4096
    file = model_of("y = Gather(w, i)", PICK, weights={"w": w})
    onnx.external_data_helper.set_external_data(file.graph.initializer[0], "data", offset, w.nbytes)
    file.graph.initializer[0].ClearField("raw_data")
    with open(tmp_path / "data", "wb") as data:
        data.seek(offset)
        data.write(w.tobytes())
    (tmp_path / "net.onnx").write_bytes(file.SerializeToString())
    np.testing.assert_array_equal(picked(tmp_path / "net.onnx"), w)


def test_every_type_that_is_not_supported_is_named():
    file = model_of(
        "a = DequantizeLinear(w, s); y = Det(a)",
        {"t": np.complex64([1])},
        weights={"s": np.float32(1)},
    )
    file.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.COMPLEX128, [2], [1, 2]))
    with pytest.raises(al.Error, match=r"(?s)Det node 'y'.*input 't'.*complex64.*'w'.*complex128"):
        al.compile(file)


FUNCTIONS = """<ir_version: 10, opset_import: ["": 17, "own": 1]>
g (float[2, 3] x) => (float[] y, float[] z) {
    y = own.Outer<slope=0.5>(x)
    z = own.Inner(x, x)
}
<domain: "own", opset_import: ["": 17, "own": 1]>
Outer <slope> (a) => (b) {
    t = own.Inner<alpha: float = @slope>(a)
    b = Softmax(t)
}
<domain: "own", opset_import: ["": OPSET]>
Inner <alpha: float = 0.25> (a, low) => (b) {
    t = LeakyRelu<alpha: float = @alpha>(a)
    b = Clip(t, low)
}"""


@pytest.mark.parametrize("opset", [16, 17])
def test_local_functions_nest_and_have_defaults_and_optional_inputs(opset):
    x = normal(2, 3)
    y, z = al.compile(
        onnx.parser.parse_model(FUNCTIONS.replace("OPSET", str(opset))), device="cpu"
    )(x)
    weights = np.exp(np.maximum(x, x / 2))
    np.testing.assert_allclose(y, weights / weights.sum(1, keepdims=True), 1e-5)
    np.testing.assert_array_equal(z, np.maximum(x, x / 4))


@pytest.mark.parametrize("default", [": float = 0.25", ""])
def test_a_function_that_calls_itself_is_refused(default):
    text = FUNCTIONS.replace("OPSET", "17").replace("b = Softmax(t)", "b = own.Outer(t)")
    text = text.replace(": float = 0.25", default)
    with pytest.raises(al.Error, match="Outer"):
        al.compile(onnx.parser.parse_model(text))
