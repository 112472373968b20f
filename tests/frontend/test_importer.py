import numpy as np
import onnx
import pytest

import ansorlite as al
from support.graphs import by_onnxruntime, ints, model_of, normal, relative_error

X = {"x": normal(2, 6)}


def test_every_unsupported_node_is_listed_at_once():
    body = """a = custom.Mystery(x); b = Relu(a); c = Det(b); d = LeakyRelu<beta=1.0>(c); y = Det(d)
        unused = Det(x)"""
    with pytest.raises(al.Error) as refusal:
        al.compile(model_of(body, {"x": ["open", 6]}))
    assert str(refusal.value).splitlines() == [
        "cannot compile 4 nodes:",
        "  custom.Mystery node 'a': the operator is not supported",
        "  Det node 'c': the operator is not supported",
        "  LeakyRelu node 'd': the attributes ['beta'] are not supported",
        "  Det node 'y': the operator is not supported",
    ]


def test_nodes_that_cannot_be_lowered_are_listed_together():
    body = "a = Reshape(x, shape); b = MatMul(x, x); y = Add(a, b)"
    with pytest.raises(al.Error) as refusal:
        al.extract_tasks(model_of(body, X | {"shape": ints(3, 4)}))
    assert "Reshape node 'a': the shape must be known when the model is built" in str(refusal.value)
    assert "MatMul node 'b': cannot multiply [2, 6] by [2, 6]" in str(refusal.value)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ("missing.onnx", "neither a file nor a built-in network"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"", "not an ONNX model with outputs"),
        (model_of("y = Relu(x)", X).SerializeToString()[:-9], "cannot read the model as ONNX"),
        (model_of("y = Add(x, x)", X, opset=6), "the file has opset 6"),
        (model_of("y = Add(x, x)", X, opset=99), "the file has opset 99"),
        (model_of("a = Relu(y); y = Relu(a)", X), "has a cycle, through"),
        (42, "a network is a path, bytes or a ModelProto"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_an_error_that_names_the_cause(network, message):
    with pytest.raises(al.Error, match=message):
        al.compile(network)


def test_external_weights_are_read_from_beside_the_file(tmp_path):
    w, path = normal(6, 300), tmp_path / "net.onnx"
    model = model_of("y = MatMul(x, w)", X, weights={"w": w})
    onnx.save(model, path, save_as_external_data=True, location="net.onnx.data")
    assert relative_error(al.compile(path, device="cpu")(X["x"]), X["x"] @ w) < 1e-6
    (tmp_path / "net.onnx.data").unlink()
    with pytest.raises(al.Error, match=r"net\.onnx\.data"):
        al.compile(path)


def test_a_batch_norm_is_folded_into_the_convolution_before_it():
    weights = {name: normal(8, seed=seed) for seed, name in enumerate(["c", "g", "b", "m"])}
    weights |= {"w": normal(8, 4, 3, 3), "v": abs(normal(8)) + 0.1}
    inputs = {"x": normal(1, 4, 6, 6)}
    body = "a = Conv(x, w, c); y = BatchNormalization<epsilon=0.01>(a, g, b, m, v)"
    for outputs in "y", "y, a":
        file = model_of(body, inputs, outputs, weights)
        got = al.compile(file, device="cpu").run(inputs)
        for name, expected in by_onnxruntime(file, inputs).items():
            assert relative_error(got[name], expected) < 1e-6
        tasks = al.extract_tasks(file)
        assert len(tasks) == len(got)
        assert len(tasks[0].definition.inputs) == 3


def test_what_depends_on_no_input_is_computed_when_the_model_is_built():
    body = "s = Shape(x); n = ReduceProd(s); f = Reshape(x, n); e = Exp(w); y = Add(f, e)"
    file = model_of(body, X, weights={"w": normal(12)})
    model = al.compile(file, device="cpu")
    assert "exp" not in "".join(model.sources)
    assert relative_error(model(X["x"]), X["x"].ravel() + np.exp(normal(12))) < 1e-6


OPEN = model_of("y = Add(a, b)", {"a": ["s72", 3], "b": ["s43", 3]})


@pytest.mark.parametrize(
    "options",
    [
        {"shapes": {"s72": 2, "s43": 2}},
        {"shapes": {"a": ["batch", 3], "b": ["batch", 3], "batch": 2}},
        {"shapes": {"a": [2, 3], "b": [2, 3]}},
        {"inputs": {"a": normal(2, 3), "b": normal(2, 3)}},
    ],
)
def test_open_dimensions_are_settled_by_shapes_or_by_sample_inputs(options):
    (task,) = al.extract_tasks(OPEN, **options)
    assert task.definition.outputs[0].shape == (2, 3)


def test_dimensions_left_open_are_taken_from_the_inputs_of_each_run():
    model = al.compile(OPEN, shapes={"s72": (0, 4)}, device="cpu")
    for rows, others in (1, 1), (4, 4), (1, 4), (4, 1), (0, 0):
        a, b = normal(rows, 3), normal(others, 3, seed=1)
        np.testing.assert_array_equal(model(a, b), a + b)
    with pytest.raises(al.Error, match="'s72' is 5, outside its range of 0 to 4"):
        model(normal(5, 3), normal(5, 3))
    with pytest.raises(al.Error, match="open dimensions cannot be saved"):
        model.save("never.ansor")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"batch": 2}, r"unknown names in shapes: \['batch'\].*\['s43', 's72'\]"),
        ({"a": [2, 4]}, "dimension 1 of 'a' is 3 in the file"),
        ({"a": [2]}, "needs 2 entries"),
        ({"s72": -1}, "needs a size or a"),
        ({"s72": 2}, r"the sizes of \['s43'\] are not known"),
    ],
)
def test_bad_shapes_are_refused(shapes, message):
    with pytest.raises(al.Error, match=message):
        al.extract_tasks(OPEN, shapes=shapes)
