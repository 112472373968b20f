"""A graph partitioned with onnxruntime: what runs where, and that the answers are its own."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import ansorlite as al
from ansorlite.measure.bench import Measurement
from support.graphs import by_onnxruntime, ints, model_of, normal
from support.stand_ins import pretend_everything

pytestmark = pytest.mark.filterwarnings("ignore:onnxruntime runs")

OURS, THEIRS = "ansorlite", "onnxruntime (CPU)"
X = {"x": normal(4, 4)}
BODY = "a = MatMul(x, w); b = com.microsoft.Inverse(a); c = Relu(a); y = Add(b, c)"
WEIGHTS = {"w": normal(4, 4, seed=1) + 3 * np.eye(4, dtype=np.float32)}
SANDWICH = model_of(BODY, X, weights=WEIGHTS)
PARTS = [(OURS, ("a", "c")), (THEIRS, ("b",)), (OURS, ("y",))]


def shared(file, **options):
    return al.compile(file, **{"fallback": "onnxruntime", "device": "cpu", **options})


def where(model):
    return [(part.engine, part.nodes) for part in model.coverage]


def assert_right(model, file, inputs):
    got, wanted = model.run(inputs), by_onnxruntime(file, inputs)
    assert list(got) == list(wanted)
    for name, y in wanted.items():
        if np.asarray(y).dtype.kind == "f":
            np.testing.assert_allclose(got[name], y, 1e-3, 1e-4, strict=True)
        else:
            np.testing.assert_array_equal(got[name], y, strict=True)


def test_it_is_never_on_by_default_and_never_silent():
    with pytest.raises(al.Error, match="Inverse node 'b'"):
        al.compile(SANDWICH, device="cpu")
    with pytest.warns(UserWarning, match="onnxruntime runs these:\n.*Inverse node 'b': the oper"):
        shared(SANDWICH)


def test_only_the_unsupported_node_is_handed_over(device):
    model = shared(SANDWICH, device=device)
    assert where(model) == PARTS
    assert any("sum(" in source for source in model.sources)
    assert_right(model, SANDWICH, {"x": normal(4, 4, seed=5)})


def test_a_supported_graph_is_an_ordinary_model():
    model = shared(model_of("y = Relu(x)", X))
    assert where(model) == [(OURS, ("y",))]
    assert len(model.kernels) == 1


@pytest.mark.parametrize(
    ("body", "outputs", "parts"),
    [
        ("y = com.microsoft.Inverse(x)", "y", [(THEIRS, ("y",))]),
        ("y = com.microsoft.Inverse(w)", "y", [(THEIRS, ("y",))]),
        ("y = com.microsoft.Inverse(x)", "x, y, w", None),
        ("", "x", None),
        (
            "a = com.microsoft.Inverse(x); s = Shape(x); t = Neg(a); y = Reshape(t, s)",
            "y, s",
            [(THEIRS, ("a",)), (OURS, ("s", "t", "y"))],
        ),
        (
            "a = Neg(x); s = SplitToSequence(a); b = SequenceAt(s, one); y = Exp(b)",
            "y",
            [(OURS, ("a",)), (THEIRS, ("s", "b")), (OURS, ("y",))],
        ),
        (
            "a = Relu(x); n = NonZero(a); f = Cast<to=8>(n); y = Cast<to=7>(f)",
            "y",
            [(OURS, ("a", "n")), (THEIRS, ("f", "y"))],
        ),
    ],
)
def test_graphs_of_every_shape(body, outputs, parts):
    file = model_of(body, X, outputs, WEIGHTS | {"one": np.int64(1)})
    model = shared(file)
    assert parts is None or where(model) == parts
    for seed in 2, 3:
        assert_right(model, file, {"x": normal(4, 4, seed=seed)})


def test_a_node_that_is_refused_only_for_its_inputs():
    x = {"x": np.arange(16, dtype=np.int32).reshape(1, 1, 4, 4)}
    body = 'a = Neg(x); b = Resize<mode="linear">(a, , , size); y = Abs(b)'
    file = model_of(body, x, weights={"size": ints(1, 1, 7, 7)})
    model = shared(file)
    assert where(model) == [(OURS, ("a",)), (THEIRS, ("b",)), (OURS, ("y",))]
    assert_right(model, file, x)


def test_text_goes_in_and_comes_out():
    words = {"x": np.array(["1.5", "-2"], object)}
    file = model_of("a = Cast<to=1>(x); b = Abs(a); y = Cast<to=8>(b)", words, "b, y")
    with pytest.raises(al.Error, match=r"\['x'\]; give sample inputs"):
        shared(file)
    model = shared(file, inputs=words)
    assert where(model) == [(THEIRS, ("a",)), (OURS, ("b",)), (THEIRS, ("y",))]
    assert_right(model, file, {"x": np.array(["7", "-0.25"], object)})


def test_other_sizes_are_compiled_when_they_come():
    body = "a = Neg(x); b = com.microsoft.Inverse(a); y = Abs(b)"
    file = model_of(body, {"x": ("n", 3, 3)})
    with pytest.raises(al.Error, match=r"sizes of \['n'\] are not known"):
        shared(file)
    model = shared(file, shapes={"n": (1, 8)})
    for n in 1, 5:
        assert_right(model, file, {"x": normal(n, 3, 3)})


def test_the_calling_convention_is_the_usual_one():
    model, wanted = shared(SANDWICH), by_onnxruntime(SANDWICH, X)["y"]
    torch.testing.assert_close(model(torch.tensor(X["x"])), torch.tensor(wanted), rtol=1e-3, atol=0)
    out = {"y": np.zeros((4, 4), np.float32)}
    assert model.run(X, out)["y"] is out["y"]
    np.testing.assert_allclose(out["y"], wanted, 1e-3)
    for inputs, out, message in [
        ({"z": X["x"]}, None, "the inputs are"),
        ({"x": X["x"].astype(float)}, None, "must have the type float32"),
        (X, {"y": np.zeros(16, np.float32)}, r"shape \[4, 4\]"),
        (X, {"z": X["x"]}, "the outputs are"),
    ]:
        with pytest.raises(al.Error, match=message):
            model.run(inputs, out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"providers": ["Abacus", "cpu"]}, r"CPU, not \['Abacus'\]"),
        ({"fallback": "torch"}, "the only fallback"),
        ({"fallback": None, "providers": ["CPU"]}, "ask for the fallback too"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(al.Error, match=message):
        shared(SANDWICH, **options)


def test_a_node_that_neither_engine_knows():
    with pytest.raises(al.Error, match=r"cannot run the nodes \['y'\]"):
        shared(model_of("y = custom.Mystery(x)", X))


def test_it_saves_and_loads(tmp_path):
    (model := shared(SANDWICH)).save(tmp_path / "m.ansor")
    al.load(tmp_path / "m.ansor", device="cpu").save(tmp_path / "again.ansor")
    loaded = al.load(tmp_path / "again.ansor", device="cpu")
    assert loaded.coverage == model.coverage
    assert_right(loaded, SANDWICH, X)


def test_our_parts_are_tuned_and_the_log_gives_them_back(monkeypatch, tmp_path):
    pretend_everything(monkeypatch, measure=lambda *_: Measurement("ok", (1.0,) * 3))
    monkeypatch.setattr("ansorlite.measure.checking.Bench.check", lambda *_: None)
    options = {"fallback": "onnxruntime", "log": tmp_path / "log.jsonl", "device": "cpu"}
    model = al.tune_network(SANDWICH, trials=24, **options)
    assert where(model) == PARTS
    assert model.report.is_partial and all(task.trials for task in model.report.tasks)
    assert sum(task.weight for task in model.report.tasks) == len(model.sources)
    assert al.compile(SANDWICH, **options).sources == model.sources
    assert_right(model, SANDWICH, X)
    whole = al.tune_network(model_of("y = com.microsoft.Inverse(x)", X), trials=4, **options)
    assert (where(whole), whole.report) == ([(THEIRS, ("y",))], None)


def test_the_commands_say_what_runs_where(tmp_path):
    onnx.save(SANDWICH, tmp_path / "net.onnx")

    def command(*words):
        line = [sys.executable, "-m", "ansorlite", *words, "net.onnx", "--fallback"]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
        return done.stdout

    listed = json.loads(command("compile", "--device", "cpu", "--provider", "CPU", "--json"))
    assert [(part["engine"], tuple(part["nodes"])) for part in listed["coverage"]] == PARTS
    table = command("tune", "--device", "cpu", "--trials", "2", "--report", "r.html")
    assert THEIRS in table and "without onnxruntime's parts" in table
    assert_right(al.load(tmp_path / "net.ansor", device="cpu"), SANDWICH, X)
