"""Signatures, and a model in the place of onnxruntime's or behind HTTP."""

import http.client
import io
import json
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import ansorlite as al
from support.graphs import by_onnxruntime, model_of, normal

ROOT = Path(__file__).parents[2]
FILE = model_of(
    "y = MatMul(x, w); both = Concat<axis=0>(y, y); top = ArgMax<axis=1, keepdims=0>(y)",
    {"x": ["rows", 8]},
    "both, top",
    {"w": normal(8, 4)},
)
FILE = onnx.shape_inference.infer_shapes(FILE)
FILE.producer_name, FILE.model_version, FILE.graph.doc_string = "an exporter", 3, "a graph"
onnx.helper.set_model_props(FILE, {"names": "{0: 'cat', 1: 'dog'}"})
X = normal(3, 8)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("deploying") / "net.ansor"
    al.compile(FILE, shapes={"rows": (1, 6)}, device="cpu").save(path)
    return path


def test_a_signature_has_types_shapes_and_ranges_also_from_bytes(saved):
    signature = al.load(saved.read_bytes(), device="cpu").signature
    x, both = signature.inputs["x"], signature.outputs["both"]
    assert (x.dtype, x.shape, x.ranges) == ("float32", ("rows", 8), {"rows": (1, 6)})
    assert (both.shape, both.ranges) == (("rows * 2", 4), {"rows * 2": (2, 12)})
    assert str(signature).splitlines()[2:] == ["output 'top': int64[rows]", "rows: 1 to 6"]


def test_state_is_listed_apart():
    file = model_of("y = Neg(m); next_m = Add(m, x)", {"x": [2], "m": [2]}, "y, next_m")
    found = al.compile(file, state="auto", device="cpu").signature
    assert [list(x) for x in (found.inputs, found.outputs, found.state)] == [["x"], ["y"], ["m"]]


@pytest.mark.filterwarnings("ignore:onnxruntime runs")
def test_a_partitioned_model_has_a_signature_after_loading(tmp_path):
    file = model_of("t = Neg(x); y = Det(t)", {"x": [3, 2, 2]})
    al.compile(file, fallback="onnxruntime", device="cpu").save(tmp_path / "m")
    found = al.load(tmp_path / "m", device="cpu").signature
    assert str(found) == "input 'x': float32[3, 2, 2]\noutput 'y': float32[?]"


@pytest.mark.parametrize("content", [b"", FILE.SerializeToString(), b"PK\3\4 cut short"])
def test_other_bytes_are_refused(content):
    with pytest.raises(al.Error, match="the content given is not a saved model"):
        al.load(content, device="cpu")


@pytest.mark.parametrize("source", ["saved", "saved bytes", "onnx", "onnx bytes"])
def test_an_inference_session_answers_as_onnxruntime_does(source, saved, tmp_path):
    onnx.save(FILE, file := tmp_path / "net.onnx")
    path = saved if "saved" in source else file
    given = path.read_bytes() if "bytes" in source else str(path)
    usual = onnxruntime.SessionOptions(), ["CPUExecutionProvider"]
    ours = al.InferenceSession(given, *usual, device="cpu")
    theirs = onnxruntime.InferenceSession(file, *usual)
    for ends in "get_inputs", "get_outputs":
        for a, b in zip(getattr(ours, ends)(), getattr(theirs, ends)(), strict=True):
            assert (a.name, a.type, len(a.shape)) == (b.name, b.type, len(b.shape))
    assert ours.get_inputs()[0].shape == ["rows", 8]
    for field, value in ours.get_modelmeta()._asdict().items():
        assert value == getattr(theirs.get_modelmeta(), field)
    ours.set_providers(["CPUExecutionProvider"])
    value = onnxruntime.OrtValue.ortvalue_from_numpy(X)
    for names, x in (None, X), (["top", "both"], X.tolist()), ({"top"}, value), ([], X[:1]):
        for a, b in zip(ours.run(names, {"x": x}), theirs.run(names, {"x": x}), strict=True):
            np.testing.assert_allclose(a, b, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    "dims", [("batch size", "2 x"), ("批次", "长度"), ("a.b", "a-b"), ("", "")]
)
def test_a_saved_model_names_its_dimensions_as_the_file_does(dims, tmp_path):
    file = model_of("y = Softmax(x); i = NonZero(x)", {"x": ["n", "k"]}, "y, i")
    file = onnx.shape_inference.infer_shapes(file)
    for value in file.graph.input[0], file.graph.output[0]:
        for dim, name in zip(value.type.tensor_type.shape.dim, dims, strict=True):
            dim.CopyFrom(type(dim)(dim_param=name or None))
    ranges = dict(zip(dims, [(1, 4), (1, 9)], strict=True))
    model = al.compile(file, shapes=ranges if all(dims) else {"x": [(1, 4), (1, 9)]}, device="cpu")
    model.save(path := tmp_path / "net.ansor")
    ours, theirs = al.InferenceSession(path), onnxruntime.InferenceSession(file.SerializeToString())
    assert [x.shape for x in ours.get_inputs()] == [x.shape for x in theirs.get_inputs()]
    assert ours.get_outputs()[0].shape == theirs.get_outputs()[0].shape
    if all(dims):
        assert ours.get_outputs()[1].shape == theirs.get_outputs()[1].shape
        assert ours.model.signature.inputs["x"].ranges == ranges


def test_a_fed_shape_that_does_not_fit_is_an_invalid_argument():
    file = model_of("y = Reshape(x, s)", {"x": [6], "s": np.int64([2, 3])})
    session = al.InferenceSession(file.SerializeToString(), device="cpu")
    with pytest.raises(InvalidArgument, match="Reshape"):
        session.run(None, {"x": normal(6), "s": np.int64([5, 1])})


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (["y"], {"x": X}, r"the outputs are \['both', 'top'\]"),
        ("top", {"x": X}, "a list of names"),
        (None, {}, r"the inputs are \['x'\]"),
        (None, {"x": [[1], [1, 2]]}, "no array of float32"),
        (None, {"x": X.astype(float)}, "must have the type float32"),
    ],
)
def test_an_inference_session_refuses_what_onnxruntime_would(saved, names, feed, message):
    with pytest.raises(al.Error, match=message) as caught:
        al.InferenceSession(saved, device="cpu").run(names, feed)
    assert isinstance(caught.value, InvalidArgument) and isinstance(caught.value, ValueError)


@pytest.mark.filterwarnings("ignore:onnxruntime runs")
@pytest.mark.parametrize(
    ("graph", "feeds"),
    [
        (
            "(float[?, 2, 2] x) => (float[?] y) { t = Neg(x) y = Det(t) }",
            [{"x": normal(3, 2, 2)}, {"x": normal(1, 2, 2), "absent": None}],
        ),
        (
            "(float[n, n] x) => (float[n, n] y) { y = Neg(x) }",
            [{"x": normal(2, 2)}, {"x": normal(2, 3)}, {"x": normal(3, 3)}],
        ),
        ("(float[] x) => (float[] y) { y = Neg(x) }", [{"x": X}, {"x": X[0]}, {"x": X[:2]}]),
        (
            """(float[n, 2] x) => (seq(map(int64, float)) y) {
                t = Neg(x) y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 7]>(t) }""",
            [{"x": normal(2, 2)}],
        ),
        (
            "(string[2] s, float[3, 8] x) => (string[2] t, float[3, 8] y) "
            "{ t = Identity(s) y = Neg(x) }",
            [{"s": ["a", "b"], "x": X}],
        ),
        (
            "(optional(float) x) => (bool y) { y = OptionalHasElement(x) }",
            [{}, {"x": np.array(1, np.float32)}],
        ),
        ("(float[3, 8] x) => (seq(float[1, 8]) y) { y = SplitToSequence(x) }", [{"x": X}]),
    ],
)
def test_an_inference_session_needs_no_more_than_onnxruntime(graph, feeds, tmp_path):
    header = '<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 3]> g '
    file = onnx.parser.parse_model(header + graph).SerializeToString()
    ours = al.InferenceSession(bytearray(file), device="cpu")
    theirs = onnxruntime.InferenceSession(file)

    def described(session):
        return [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]

    assert described(ours) == described(theirs)
    for feed in feeds:
        np.testing.assert_equal(ours.run(None, feed), theirs.run(None, feed))
    if "string" in graph or "Sequence" in graph:
        ours.model.save(tmp_path / "net.ansor")
        assert described(al.InferenceSession(tmp_path / "net.ansor")) == described(theirs)


@pytest.mark.filterwarnings("ignore:onnxruntime runs")
def test_a_client_that_was_written_for_onnxruntime(monkeypatch):
    magika = pytest.importorskip("magika")
    content = (ROOT / "examples" / "serve.py").read_bytes()
    wanted = magika.Magika().identify_bytes(content)
    monkeypatch.setattr(onnxruntime, "InferenceSession", al.InferenceSession)
    client = magika.Magika()
    got = client.identify_bytes(content)
    assert client._onnx_session.model.sources
    assert got.output.label == wanted.output.label == "python"
    assert got.score == pytest.approx(wanted.score, abs=1e-4)


def test_the_example_serves_a_model_on_loopback(saved):
    pytest.importorskip("flask")
    from werkzeug.serving import make_server

    app = runpy.run_path(str(ROOT / "examples" / "serve.py"))["create_app"](al.load(saved), 2)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def ask(path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
        connection.request("GET" if body is None else "POST", path, body)
        with connection.getresponse() as answer:
            return answer.status, answer.read()

    def run(x):
        np.savez(body := io.BytesIO(), x=x)
        return ask("/run", body.getvalue())

    try:
        assert json.loads(ask("/signature")[1])["inputs"]["x"]["shape"] == ["rows", 8]
        np.savez_compressed(packed := io.BytesIO(), x=X)
        for damaged in b"no arrays", packed.getvalue()[:60] + bytes(20) + packed.getvalue()[80:]:
            assert ask("/run", damaged)[0] == 400
        assert b"outside its range" in run(normal(7, 8))[1]
        xs = [normal(rows, 8) for rows in range(1, 7)]
        with ThreadPoolExecutor(4) as threads:
            for x, (status, body) in zip(xs, threads.map(run, xs), strict=True):
                wanted = by_onnxruntime(FILE, {"x": x})["both"]
                assert status == 200
                np.testing.assert_allclose(np.load(io.BytesIO(body))["both"], wanted, 1e-5, 1e-5)
    finally:
        server.shutdown()
