"""Small ONNX models from text, and onnxruntime as their oracle."""

import numpy as np
import onnx
import onnxruntime

import ansorlite as al
from ansorlite.measure.bench import Bench
from ansorlite.runtime.interpreter import Interpreter


def model_of(body, inputs, outputs="y", weights=None, opset=17):
    """`body` is in ONNX's text syntax, one node to a line or between semicolons."""
    names = ", ".join(f"float {name.strip()}" for name in outputs.split(","))
    header = f'<ir_version: 10, opset_import: ["": {opset}, "custom": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(
        f"{header} g () => ({names}) {{ {body.replace(';', chr(10))} }}"
    )
    for output in model.graph.output:
        output.ClearField("type")
    for name, value in inputs.items():
        array = value if isinstance(value, np.ndarray) else np.zeros((), np.float32)
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = array.shape if value is array else value
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
    for name, value in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def by_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    data = model if isinstance(model, bytes) else model.SerializeToString()
    session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def run(body, inputs, outputs="y", weights=None, opset=17, **options):
    model = model_of(body, inputs, outputs, weights, opset)
    return al.compile(model, **{"device": "cpu", **options}).run(inputs)


def launches_of(model):
    """Of a model that depends on values, those that its runs have needed."""
    return [launch for package in model.executable.packages for launch in package.plan.launches]


def agrees(body, inputs, outputs="y", weights=None, opset=17, expected=None, tolerance=2e-5):
    """Compare with onnxruntime, or with `expected`. Kernels must pass a GPU's check too."""
    file = model_of(body, inputs, outputs, weights, opset)
    model = al.compile(file, device="cpu")
    got = model.run(inputs)
    for name, wanted in (expected or by_onnxruntime(file, inputs)).items():
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(
                got[name], wanted, tolerance, tolerance, strict=True, err_msg=name
            )
        else:
            np.testing.assert_array_equal(got[name], wanted, strict=True, err_msg=name)
    for launch in {x.definition: x for x in launches_of(model)}.values():
        assert Bench(launch.definition, Interpreter()).check(launch.spec, None) is None, (
            launch.label
        )
    return model


def integers(low, high, *shape, dtype=np.int64, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def relative_error(got, expected):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    assert expected.std() > 1e-3, "an output that does not vary would make the check vacuous"
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)
