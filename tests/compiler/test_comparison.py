"""The whole network against its reference: wrong answers are refused, and honest ones never."""

import json
import threading
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.compiler import importing, pipeline
from ansorlite.compiler.comparison import Comparison
from ansorlite.compiler.network import open_network
from ansorlite.errors import WrongAnswer
from ansorlite.frontend import modules
from ansorlite.measure.bench import Measurement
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


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_tuning_begins_without_a_slow_reference_and_still_refuses(
    is_interrupted, monkeypatch, tmp_path
):
    pretend_everything(monkeypatch)
    trials, has_begun, compute = [], threading.Event(), Comparison._compute_reference
    monkeypatch.setattr(
        Comparison, "_compute_reference", lambda self: has_begun.wait(60) and compute(self)
    )

    def on_trial(trial):
        trials.append(trial)
        has_begun.set()
        if is_interrupted:
            raise KeyboardInterrupt

    file, options = model_of(LAYERS, X, weights=W), {"operators": WRONG_RELU, "device": "cpu"}
    with pytest.raises(WrongAnswer, match="Relu node 'r'"):
        try:
            al.tune_network(file, trials=2000, log=tmp_path / "log", on_trial=on_trial, **options)
        except al.Interrupted as stop:
            _ = stop.result
    assert 0 < len(trials) < 2000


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
    rounding_down = spelling.HELPERS["clip"].replace("maximum(x,", "maximum(x - 0.5,")
    monkeypatch.setitem(spelling.HELPERS, "clip", rounding_down)
    file, x = quantized_layers(3)
    with pytest.raises(WrongAnswer, match=r"the kernel for .* is wrong on the samples"):
        al.compile(file, inputs=x, device="cpu")


def test_among_sizes_that_depend_on_data_a_wrong_kernel_is_found(monkeypatch):
    monkeypatch.setitem(spelling.FUNCTIONS, "round", "tl.floor")
    file = model_of("r = Round(x); y = NonZero(r)", X)
    with pytest.raises(WrongAnswer, match=r"the kernel for .* is wrong on the samples"):
        al.compile(file, inputs=X, device="cpu")


def test_nodes_that_are_right_alone_and_wrong_once_fused_are_found(monkeypatch):
    def negating(network, variants, fuse=importing.fuse_variants):
        program = fuse(network, variants)
        negated = {name: -w for name, w in program.constants.items()}
        return replace(program, constants=negated) if len(program.calls) > 1 else program

    monkeypatch.setattr(importing, "fuse_variants", negating)
    with pytest.raises(WrongAnswer, match="not once they are fused"):
        al.compile(model_of(LAYERS, X, weights=W), inputs=X, device="cpu")


def test_wrong_outputs_from_another_machine_are_found():
    fused = importing.import_network(open_network(file := model_of(LAYERS, X, weights=W), X))
    comparison, right = Comparison(fused, torch.device("cpu")), by_onnxruntime(file, X)
    assert comparison.check_remote(right, fused.program.weights).error < 1e-6
    with pytest.raises(WrongAnswer, match="from its own formulas too"):
        comparison.check_remote({"y": right["y"] * 1.01}, fused.program.weights)


def test_a_nan_among_the_samples_hides_no_wrong_operator():
    x = {"x": np.float32([np.nan, 1, -2, 3])}
    with pytest.raises(WrongAnswer, match="Neg node 'y'"):
        al.compile(model_of("y = Neg(x)", x), inputs=x, operators={"Neg": abs}, device="cpu")


def test_tuning_refuses_samples_with_a_bad_index_before_any_trial(monkeypatch):
    pretend_everything(monkeypatch)
    trials, i = [], {"i": ints(0, 16)}
    with pytest.raises(al.Error, match="Gather node 'y' was given an index outside"):
        file = model_of("y = Gather(a, i)", i, weights=W)
        al.tune_network(file, inputs=i, trials=50, device="cpu", on_trial=trials.append)
    assert not trials


STEPS = {"x": normal(3, 2, 4), "n": np.int32([1, 3])}
CELL = {"w": normal(1, 12, 4), "r": normal(1, 12, 4, seed=1)}
ORTHOGONAL = np.linalg.qr(W["a"])[0].astype(np.float32)


def as_float64(arrays):
    return {n: x.astype(np.float64) if x.dtype.kind == "f" else x for n, x in arrays.items()}


@pytest.mark.parametrize(
    ("body", "x", "weights", "precision"),
    [
        ('y = GRU<hidden_size=4>(x, w, r, "", n)', as_float64(STEPS), as_float64(CELL), None),
        (
            'y = RNN<hidden_size=4, activations=["ThresholdedRelu"]>(x, w, r)',
            {"x": STEPS["x"]},
            {name: w[:, :4] for name, w in CELL.items()},
            None,
        ),
        ("y = com.microsoft.QuickGelu(x)", {"x": np.float32([-8, -9, -10, -12])}, {}, None),
        (
            "h = MatMul(x, a); k = MatMul(h, b); y = Sub(k, x)",
            X,
            {"a": ORTHOGONAL, "b": ORTHOGONAL.T.copy()},
            "tf32",
        ),
        (
            "h = MatMul(x, a); r = Relu(h); y = Gemm(r, b, c)",
            {"x": X["x"][:1]},
            {
                "a": W["a"],
                "b": W["b"][:, :1].copy(),
                "c": 0.02 - np.maximum(X["x"][:1] @ W["a"], 0) @ W["b"][:, :1],
            },
            "fp16",
        ),
    ],
    ids=["no-float64", "oracle-is-wrong", "tail", "zero", "logit-near-zero"],
)
def test_a_weak_reference_or_an_output_near_zero_refuses_nothing(body, x, weights, precision):
    file = model_of(body, x, weights=weights)
    fused = importing.import_network(open_network(file, x, precision=precision))
    assert "differ by" in Comparison(fused, torch.device("cpu")).check_formulas().note


LARGE, SMALL = {"x": X["x"] * np.float32(1e4)}, {"x": X["x"] * np.float32(1e-7)}


@pytest.mark.parametrize(
    "x", [LARGE, {"x": X["x"] * np.float32(1e5)}, SMALL], ids=["result", "input", "tiny"]
)
def test_what_fp16_cannot_hold_on_the_samples_stays_wide(x, device):
    file = model_of(LAYERS, x, weights=W)
    got = al.compile(file, inputs=x, precision="fp16", device=device).run(x)["y"]
    wanted = by_onnxruntime(file, x)["y"]
    assert np.linalg.norm(got - wanted) < 2e-3 * np.linalg.norm(wanted)


def test_an_einsum_of_three_does_not_overflow_between_them(device):
    weights = {"a": 10 * W["a"], "b": W["b"] / 1000}
    file = model_of('y = Einsum<equation="ij,jk,kl->il">(x, a, b)', X, weights=weights)
    got = al.compile(file, precision="fp16", device=device).run(LARGE)["y"]
    assert relative_error(got, by_onnxruntime(file, LARGE)["y"]) < 2e-3


PARITY = "n = Shape<end=1>(k); two = Constant<value_ints=[2]>(); axis = Mod(n, two)"


@pytest.mark.parametrize(
    ("last", "warning", "fallback"),
    [
        (f"{PARITY}; y = Unsqueeze(k, axis)", "each new size", None),
        ("d = Det(m); y = Mul(k, d)", "onnxruntime runs", "onnxruntime"),
    ],
    ids=["each-size", "part"],
)
def test_what_the_samples_widened_stays_wide_at_other_sizes(last, warning, fallback):
    weights = {"a": W["a"], "b": W["b"] / 1e5}
    x = {"x": 2 * LARGE["x"][:3], "m": np.eye(2, dtype=np.float32)}
    file = model_of(f"{LAYERS.replace('y =', 'k =')}; {last}", x, weights=weights)
    file.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    options = {"shapes": {"n": (1, 4)}, "precision": "fp16", "fallback": fallback}
    with pytest.warns(UserWarning, match=warning):
        model = al.compile(file, inputs=x, device="cpu", **options)
    other = x | {"x": 2 * LARGE["x"][:4]}
    assert relative_error(model.run(other)["y"], by_onnxruntime(file, other)["y"]) < 5e-3


def test_samples_that_fit_widen_nothing():
    file = model_of(LAYERS, X, weights=W)
    keys = [
        [task.key for task in al.extract_tasks(file, inputs=x, precision="fp16")]
        for x in (None, X, LARGE)
    ]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("measures", [True, False])
def test_the_report_names_wide_nodes_and_the_log_brings_them_back(measures, monkeypatch, tmp_path):
    pretend_everything(monkeypatch, measure=lambda *_: Measurement("ok", (1.0,) * 3))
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
    resumed = al.tune_network(file, trials=0, **options)  # It may log another choice.
    assert resumed.report.kept_fp32 == tuned.report.kept_fp32
    assert options["log"].read_text().count('"precision","network"') == 1
    monkeypatch.undo()
    again = al.compile(file, **options)
    assert relative_error(again.run(LARGE)["y"], by_onnxruntime(file, LARGE)["y"]) < 2e-3
    assert not measures or again.sources == resumed.sources


def test_each_log_keeps_the_wide_nodes_of_each_network(monkeypatch, tmp_path):
    pretend_everything(monkeypatch)
    file = model_of(LAYERS, X, weights=W)
    twin = model_of(LAYERS.replace("r =", "q =").replace("(r,", "(q,"), X, weights=W)
    options = {"precision": "fp16", "device": "cpu", "trials": 0}
    first, second = tmp_path / "first", tmp_path / "second"
    al.tune_network(file, inputs=LARGE, log=first, **options)
    al.tune_network(file, log=second, load_log=first, **options)
    al.tune_network(twin, inputs=LARGE, log=second, **options)
    assert "r" in al.tune_network(file, log=second, **options).report.kept_fp32
    assert "q" in al.tune_network(twin, log=second, **options).report.kept_fp32


def test_measurements_outlive_a_late_failure_without_a_log(monkeypatch, tmp_path):
    def fail(*_, **__):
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
