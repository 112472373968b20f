"""The whole network against its reference: wrong answers are refused, and honest ones never."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.compiler import pipeline
from ansorlite.errors import WrongAnswer
from ansorlite.frontend import modules
from ansorlite.sketches.printer import spelling
from support.graphs import by_onnxruntime, ints, model_of, normal, relative_error
from support.stand_ins import pretend_everything

X = {"x": normal(6, 16)}
W = {"a": normal(16, 16), "b": normal(16, 16, seed=1)}
LAYERS = "h = MatMul(x, a); r = Relu(h); y = MatMul(r, b)"
WRONG_RELU = {"Relu": lambda x: al.define.maximum(x, 0.1)}


def test_compile_refuses_a_wrong_network_when_it_has_samples(device):
    file = model_of(LAYERS, X, weights=W)
    with pytest.raises(WrongAnswer, match=r"differs from onnxruntime.*Relu node 'r'"):
        al.compile(file, inputs=X, operators=WRONG_RELU, device=device)


@pytest.mark.gpu
def test_on_a_gpu_it_needs_no_samples():
    with pytest.raises(WrongAnswer, match="Relu node 'r'"):
        al.compile(model_of(LAYERS, X, weights=W), operators=WRONG_RELU)


def test_a_network_too_large_to_interpret_is_compared_by_its_formulas(monkeypatch):
    monkeypatch.setattr(pipeline, "suits_interpreter", lambda *_: False)
    monkeypatch.delattr("ansorlite.runtime.interpreter.interpret")
    file = model_of(LAYERS, X, weights=W)
    al.compile(file, inputs=X, device="cpu")
    with pytest.raises(WrongAnswer, match="Relu node 'r'"):
        al.compile(file, inputs=X, operators=WRONG_RELU, device="cpu")


def test_tuning_refuses_it_before_any_trial(monkeypatch):
    pretend_everything(monkeypatch)
    trials = []
    with pytest.raises(WrongAnswer, match="Relu node 'r'"):
        al.tune_network(
            model_of(LAYERS, X, weights=W),
            trials=50,
            operators=WRONG_RELU,
            device="cpu",
            on_trial=trials.append,
        )
    assert not trials


def test_a_file_whose_sizes_depend_on_data_is_compared_too(device):
    file = model_of("r = Relu(x); y = NonZero(r)", X)
    al.compile(file, inputs=X, device=device)
    with pytest.raises(WrongAnswer, match="Relu node 'r'"):
        al.compile(file, inputs=X, operators=WRONG_RELU, device=device)


def test_a_file_that_onnxruntime_cannot_run_has_another_reference(device):
    half = {name: x.astype(ml_dtypes.bfloat16) for name, x in (X | W).items()}
    x = {"x": half.pop("x")}
    file = model_of(LAYERS, x, weights=half)
    with pytest.raises(Exception, match=r"(?i)not.implemented|bfloat|type"):
        by_onnxruntime(file, x)
    al.compile(file, inputs=x, device=device)
    with pytest.raises(WrongAnswer, match=r"node-by-node reference.*Relu node 'r'"):
        al.compile(file, inputs=x, operators={"Relu": lambda x: -x}, device=device)


def test_a_module_is_its_own_reference(monkeypatch):
    class Doubling(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    tripling = model_of("output = Mul(x, three)", X, "output", {"three": np.float32(3)})
    monkeypatch.setattr(modules, "to_onnx", lambda *_: tripling)
    with pytest.raises(WrongAnswer, match=r"differs from the module.*exporter"):
        al.compile(Doubling(), inputs=torch.from_numpy(X["x"]), device="cpu")


def test_a_precision_that_is_too_narrow_is_refused(device):
    x = {"x": 1000 + normal(6, 16) / 10}
    file = model_of(
        "h = MatMul(x, a); k = MatMul(x, b); y = Sub(h, k)",
        x,
        weights={"a": W["a"], "b": W["a"] + np.float32(1e-4) * W["b"]},
    )
    with pytest.raises(WrongAnswer, match="as rounding builds up; use the precision fp32"):
        al.compile(file, inputs=x, precision="fp16", device=device)


def quantized_layers(count):
    step = (
        "m# = MatMul(IN, a); q# = QuantizeLinear(m#, scale, zero);"
        "OUT = DequantizeLinear(q#, scale, zero)"
    )
    steps = (
        step.replace("IN", f"x{n}").replace("OUT", f"x{n + 1}").replace("#", str(n))
        for n in range(count)
    )
    rotation = np.linalg.qr(normal(16, 16))[0].astype(np.float32)
    weights = {"a": rotation, "scale": np.float32(0.3), "zero": np.int8(0)}
    x = {"x0": normal(64, 16)}
    return model_of(";".join(steps), x, f"x{count}", weights), x


NEAR_TIES = {"a": np.repeat(normal(16, 1), 16, 1) + np.float32(1e-4) * W["a"], "three": ints(3)}


@pytest.mark.parametrize(
    ("file", "x", "precision"),
    [
        (*quantized_layers(12), "fp16"),
        (model_of("h = MatMul(x, a); y = ArgMax<axis=1>(h)", X, weights=NEAR_TIES), X, "fp16"),
        (model_of("h = MatMul(x, a); v, y = TopK(h, three)", X, weights=NEAR_TIES), X, "bf16"),
        (
            model_of(
                "h = MatMul(x, a); m = ReduceMean<axes=[1]>(h); k = Greater(h, m); y = NonZero(k)",
                X,
                weights=NEAR_TIES,
            ),
            X,
            "fp16",
        ),
        (
            model_of(
                "h = Tanh(x); k = Mul(h, big); y = Sin(k)",
                X,
                weights=W | {"big": np.float32(1e4)},
            ),
            X,
            None,
        ),
    ],
    ids=["quantized", "argmax", "top-k", "threshold", "ill-conditioned"],
)
def test_a_difference_that_steps_or_conditioning_magnify_is_no_fault(file, x, precision, device):
    (got,) = al.compile(file, inputs=x, precision=precision, device=device).run(x).values()
    (wanted,) = by_onnxruntime(file, x).values()
    if device == "cpu":  # Or this would prove nothing.
        assert got.shape != wanted.shape or relative_error(got, wanted) > (
            1e-2 if precision else 1e-4
        )


def test_among_steps_a_wrong_operator_is_still_found():
    file, x = quantized_layers(3)
    shifted = {"DequantizeLinear": lambda q, scale, zero: (q.astype("float32") + 1) * scale}
    with pytest.raises(WrongAnswer, match="DequantizeLinear node 'x1'"):
        al.compile(file, inputs=x, operators=shifted, precision="fp16", device="cpu")


def test_among_steps_a_wrong_kernel_is_still_found(monkeypatch):
    monkeypatch.setitem(spelling.FUNCTIONS, "round", "tl.floor")
    file, x = quantized_layers(3)
    with pytest.raises(WrongAnswer, match=r"the kernel for .* is wrong on the samples"):
        al.compile(file, inputs=x, device="cpu")


LARGE, SMALL = {"x": X["x"] * np.float32(1e4)}, {"x": X["x"] * np.float32(1e-7)}


@pytest.mark.parametrize(
    "x", [LARGE, {"x": X["x"] * np.float32(1e5)}, SMALL], ids=["result", "input", "tiny"]
)
def test_what_fp16_cannot_hold_on_the_samples_stays_wide(x, device):
    file = model_of(LAYERS, x, weights=W)
    got = al.compile(file, inputs=x, precision="fp16", device=device).run(x)["y"]
    wanted = by_onnxruntime(file, x)["y"]
    assert np.linalg.norm(got - wanted) < 2e-3 * np.linalg.norm(wanted)


def test_samples_that_fit_widen_nothing():
    file = model_of(LAYERS, X, weights=W)
    keys = [
        [task.key for task in al.extract_tasks(file, inputs=x, precision="fp16")]
        for x in (None, X, LARGE)
    ]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("measures", [True, False])
def test_the_report_names_wide_nodes_and_the_log_brings_them_back(measures, monkeypatch, tmp_path):
    pretend_everything(monkeypatch)
    monkeypatch.setattr("ansorlite.runtime.machine.Machine.has_gpu", measures)
    file, options = (
        model_of(LAYERS, X, weights=W),
        {"precision": "fp16", "device": "cpu", "log": tmp_path / "log"},
    )
    tuned = al.tune_network(file, inputs=LARGE, trials=6, **options)
    assert set(tuned.report.kept_fp32) >= {"r", "y"} and "65504" in tuned.report.kept_fp32["r"]
    assert tuned.report.error < 2e-3
    first = json.loads(options["log"].read_text().splitlines()[0])
    assert (first["kind"], list(first["fp32"])) == ("precision", ["r"])
    assert al.tune_network(file, trials=0, **options).report.kept_fp32 == tuned.report.kept_fp32
    assert options["log"].read_text().count('"precision","network"') == 1
    monkeypatch.undo()
    again = al.compile(file, **options)
    assert relative_error(again.run(LARGE)["y"], by_onnxruntime(file, LARGE)["y"]) < 2e-3
    assert not measures or again.sources == tuned.sources


def test_measurements_outlive_a_late_failure_without_a_log(monkeypatch, tmp_path):
    def fail(*_):
        raise al.Error("late")

    pretend_everything(monkeypatch)
    monkeypatch.setattr("ansorlite.search.jobs.NetworkJob.compare", fail)
    monkeypatch.chdir(tmp_path)
    trials = []
    with (
        pytest.raises(al.Error, match="late"),
        pytest.warns(UserWarning, match="measurements are kept in"),
    ):
        al.tune_network(
            model_of(LAYERS, X, weights=W), trials=6, device="cpu", on_trial=trials.append
        )
    (log,) = tmp_path.glob("measurements-*.jsonl")
    assert len(al.logged_trials(log)["task"]) == len(trials) > 0
