"""What `ansorlite tune` takes, and what commands print for programs. The workers are pretended."""

import inspect
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import ansorlite as al
from ansorlite.cli import arguments, main
from ansorlite.measure.bench import Measurement
from ansorlite.measure.limits import Limits
from ansorlite.plan.log import Log, read
from support import stand_ins
from support.graphs import by_onnxruntime, model_of, normal, relative_error

X, SHAPE = normal(4, 32), {"x": ["batch", 32]}
FILES = {
    "a": model_of("m = MatMul(x, w); y = Softmax(m)", SHAPE, weights={"w": normal(32, 32) / 4}),
    "b": model_of("y = MatMul(x, w)", SHAPE, weights={"w": normal(32, 32, seed=1)}),
    "c": model_of("y = MatMul(x, w)", SHAPE, weights={"w": normal(32, 32, seed=2)}),
    "two": model_of("y = Sub(p, q); z = Neg(p)", {"p": X, "q": X}, "y, z"),
}


@pytest.fixture
def ansorlite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stand_ins.pretend_everything(monkeypatch)
    for name, file in FILES.items():
        onnx.save(file, f"{name}.onnx")
    np.save("sample.npy", X)
    np.savez("sample.npz", x=X)

    def run(line, as_json=True):
        words = [*line.split(), *["--json"] * as_json]
        done = CliRunner().invoke(main.app, words, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if as_json else done.stdout

    return run


def test_several_networks_share_their_tasks_and_each_is_saved(ansorlite):
    options = "--batch-size 4 --device cpu --precision fp16 --log log.jsonl"
    result = ansorlite(f"tune a.onnx b.onnx c.onnx --trials 24 -o out {options}")
    log = Log("log.jsonl")
    kernels = [record.kernel for records in log.trials.values() for record in records]
    assert len(log.trials) == 2  # All three have the same product.
    assert len(set(kernels)) == len(kernels) == len(result["history"]) <= 24
    assert sum(map(len, log.networks.values())) == 3
    for name, row in zip("abc", result["networks"], strict=True):
        assert row["after_us"] <= row["before_us"]
        assert row["after_spread_us"] == 0
        assert row["saved"] == f"out/{name}.ansor"
        ansorlite(f"run {row['saved']} --inputs sample.npy -o y.npy --device cpu")
        assert relative_error(np.load("y.npy"), by_onnxruntime(FILES[name], {"x": X})["y"]) < 5e-3
    assert "+-0.00 us after" in ansorlite(f"tune b.onnx --trials 0 {options}", as_json=False)


def test_an_operator_is_tuned_by_name_with_tvms_flags(ansorlite, tmp_path):
    line = "tune --network attention --device cpu --shape heads=2 --shape length=32 "
    line += "--shape depth=16 --shape causal=true --batch-size 1 --n-trials 3 --early-stopping -1 "
    line += "--num-measure-per-iter 2 --build-timeout 30 --run-timeout 5 --task-scheduler gradient"
    first = ansorlite(f"{line} --log-file first.jsonl -o kernel.py")
    assert al.logged_tasks("first.jsonl") == [al.tasks.attention(1, 2, 32, 16, causal=True)]
    assert first["latency_us"] == min(filter(None, (t["latency_us"] for t in first["history"])))
    assert all(part in (tmp_path / "kernel.py").read_text() for part in ("tl.dot", "def benchmark"))
    trained = ansorlite("log train first.jsonl -o own.ubj")
    assert trained == {"saved": "own.ubj", "trials": len(first["history"])}
    before = (tmp_path / "first.jsonl").read_bytes()
    more = "--load-log first.jsonl --log-file second.jsonl --load-model own.ubj"
    assert "Measured on NVIDIA H100" in ansorlite(f"{line} {more}", as_json=False)
    assert (tmp_path / "first.jsonl").read_bytes() == before
    old, new = ({r.kernel for r in read(tmp_path / f"{n}.jsonl")} for n in ("first", "second"))
    assert new
    assert old.isdisjoint(new)
    assert ansorlite("log merge first.jsonl second.jsonl -o all")["records"] == len(old | new)
    (row,) = ansorlite("log show all")
    assert row["name"] == "attention(batch=1, heads=2, length=32, depth=16, causal=True)"


def test_inputs_come_from_npy_files_by_name(ansorlite, monkeypatch):
    monkeypatch.setattr("ansorlite.runtime.machine.Machine.has_gpu", False)
    np.save("q.npy", X * 3)
    given = "--inputs p=sample.npy --inputs q.npy"
    assert {task["weight"] for task in ansorlite(f"tasks two.onnx {given}")} == {1}
    assert ansorlite(f"compile two.onnx {given} --device cpu")["outputs"] == ["y", "z"]
    result = ansorlite(f"run two.ansor {given} -o out.npz --device cpu")
    assert result["outputs"]["z"] == {"dtype": "float32", "shape": [4, 32]}
    np.testing.assert_array_equal(np.load("out.npz")["y"], X - X * 3)
    with pytest.raises(al.Error, match=r"name an \.npz file for \['y', 'z'\]"):
        ansorlite(f"run two.ansor {given} -o out.npy --device cpu")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune matmul --shape m=8", "matmul takes m, n, k.*--shape NAME=SIZE"),
        ("tune softmax --shape rows=0 --shape columns=4", "one positive size"),
        ("tune matmul a.onnx", "tuned on its own"),
        ("tune a.onnx b.onnx -o a.onnx", "--output is a folder"),
        ("tune a.onnx --log x.jsonl -o x.jsonl", "would overwrite x.jsonl"),
        ("tune a.onnx --inputs x=sample.npy --report sample.npy", "would overwrite sample.npy"),
        ("tune a.onnx -o same --report ./same", "would overwrite same"),
        ("compile a.onnx -o a.onnx", "would overwrite a.onnx"),
        ("compile a.onnx --log x.jsonl -o x.jsonl", "would overwrite x.jsonl"),
        ("run a.ansor --inputs sample.npy -o sample.npy", "would overwrite sample.npy"),
        ("profile a.onnx --csv a.onnx", "would overwrite a.onnx"),
        ("run a.onnx", "compile or tune an ONNX file first"),
        ("verify sample.npz", "is a zip file"),
        ("tune two.onnx a.onnx", r"a\.onnx: the sizes of \['batch'\]"),
        ("tasks two.onnx --inputs sample.npy", "as --inputs NAME=sample.npy"),
        ("tasks a.onnx --inputs gone.npy", "cannot read gone.npy: No such file"),
    ],
)
def test_a_message_says_what_to_do(ansorlite, line, message):
    with pytest.raises(al.Error, match=message):
        ansorlite(line)


@pytest.mark.parametrize(
    ("line", "status"),
    [("tune", 2), ("tune gone.onnx", 1), ("tune softmax --shape rows=1 --shape columns=8", 3)],
)
def test_the_exit_status_tells_the_kind_of_failure(monkeypatch, line, status):
    def measure(self, definition, spec, binary, cold, thorough):
        return Measurement("wrong", message="pretended")

    stand_ins.pretend_everything(monkeypatch, measure=measure)
    monkeypatch.setattr("warnings.showwarning", None)
    monkeypatch.setattr(sys, "argv", ["ansorlite", *line.split(), "--trials=1", "--device=cpu"])
    with pytest.raises(SystemExit) as end:
        main.main()
    assert end.value.code == status


def test_shapes_may_have_ranges_and_flags_default_to_the_limits():
    shapes = arguments.read_shapes(["batch=1:64", "x=1:8x3x2", "n=0"])
    assert shapes == {"batch": (1, 64), "x": [(1, 8), 3, 2], "n": 0}
    for bad in "batch=1:", "batch=1:2:3", "batch=-1", "=3", "x=2xx3":
        with pytest.raises(al.Error, match="--shape takes"):
            arguments.read_shapes([bad])
    defaults = inspect.signature(main.tune).parameters
    for name in "build_timeout", "run_timeout", "compiler_mb", "workspace_mb":
        assert defaults[name].default == getattr(Limits(), name)


def test_help_has_examples_and_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "ansorlite", "tune", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "ansorlite tune matmul --shape" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported.isdisjoint({"numpy", "torch", "triton", "ray", "onnx", "xgboost"})
