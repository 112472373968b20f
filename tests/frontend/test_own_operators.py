"""ONNX operators that a user defines."""

import numpy as np
import pytest

import ansorlite as al
from support.graphs import model_of, normal

X, W = normal(8, 16), normal(16, 8, seed=1)
FILE = model_of("a = MatMul(x, w); y = custom.Snake<rate=2.0>(a)", {"x": X}, weights={"w": W})


def snake(x, *, rate=1.0):
    return x + al.define.sin(rate * x) * al.define.sin(rate * x) / rate


def test_it_is_fused_and_tuned_on_workers(ray):
    options = {"operators": {"custom.Snake": snake}, "device": "cpu"}
    model = al.tune_network(FILE, trials=2, **options)
    np.testing.assert_allclose(model(X), X @ W + np.sin(2 * X @ W) ** 2 / 2, 1e-4, 1e-4)
    assert [kernel.nodes for kernel in model.kernels] == [["a", "y"]]
    assert model.report.error < 1e-4 and "onnxruntime cannot run" in model.report.error_note


def test_it_holds_for_one_call_and_overrules_a_built_in_one():
    file = model_of("y = Relu(x)", {"x": X})
    own = al.compile(file, operators={"Relu": lambda x: -x}, device="cpu")
    np.testing.assert_array_equal(own(X), -X)
    np.testing.assert_array_equal(al.compile(file, device="cpu")(X), np.maximum(X, 0))


@pytest.mark.parametrize(
    ("operators", "message"),
    [
        (None, "Snake node 'y': the operator is not supported"),
        ({"custom.Snake": lambda x: x}, r"attributes \['rate'\] are not supported"),
        ({"custom.Snake": lambda x, rate: 3}, "Snake node 'y'"),
        ({"custom.Snake": 3}, "must be a function"),
        ([snake], "a dict of functions"),
    ],
)
def test_mistakes(operators, message):
    with pytest.raises(al.Error, match=message):
        al.extract_tasks(FILE, operators=operators)
