"""cuBLAS and cuDNN in a tuning run."""

import json

import pytest
from typer.testing import CliRunner

import ansorlite as al
from ansorlite.cli.main import app
from ansorlite.measure.bench import Measurement
from support import stand_ins
from support.graphs import by_onnxruntime, model_of, normal, relative_error

INPUTS = {"x": normal(1, 8, 6, 6)}
BODY = "c = Conv<pads=[1,1,1,1]>(x, w); r = Relu(c); m = MatMul(r, u); y = Softmax(m)"
WEIGHTS = {"w": normal(16, 8, 3, 3) / 9, "u": normal(6, 600) / 2}
FILE = model_of(BODY, INPUTS, weights=WEIGHTS)


def engines(model):
    return {node: part.engine for part in model.coverage for node in part.nodes}


@pytest.fixture
def options(monkeypatch, tmp_path):
    """Of a run in which cuBLAS is always the fastest, and cuDNN only when it is timed alone."""

    def measure(self, definition, spec, binary, cold, thorough):
        return Measurement("ok", (1.0 if spec.library else stand_ins.made_up_us(spec),) * 3)

    def in_network_us(spec):
        name = spec.library and spec.library.name
        return {"cuBLAS": 1.0, "cuDNN": 50.0}.get(name) or stand_ins.made_up_us(spec)

    stand_ins.pretend_everything(monkeypatch, measure=measure)
    monkeypatch.setattr(stand_ins, "in_network_us", in_network_us)
    return {"device": "cpu", "log": tmp_path / "log.jsonl"}


def test_a_library_is_used_only_where_it_wins_in_the_network_and_only_if_asked_for(options):
    model = al.tune_network(FILE, trials=24, vendor=True, **options)
    assert engines(model) == {"c": "ansorlite", "r": "ansorlite", "m": "cuBLAS", "y": "ansorlite"}
    assert relative_error(model(INPUTS["x"]), by_onnxruntime(FILE, INPUTS)["y"]) < 1e-5
    tried = {task.rivals: task.schedule for task in model.report.tasks if task.rivals}
    assert tried[(("cuBLAS", 1.0),)] == "cuBLAS" and tried[(("cuDNN", 1.0),)] != "cuDNN"
    assert engines(al.compile(FILE, vendor=True, **options)) == engines(model)
    for plain in al.compile(FILE, **options), al.tune_network(FILE, trials=8, **options):
        assert set(engines(plain).values()) == {"ansorlite"}


def test_a_library_has_one_trial_which_outlives_pruning_and_teaches_no_model(options, tmp_path):
    task, log = al.tasks.matmul(32, 32, 32), options["log"]
    for _ in range(2):
        kernel = al.auto_schedule(task, 40, vendor=True, **options)
        assert (kernel.schedule, kernel.latency_us, len(kernel.history)) == ("cuBLAS", 1.0, 40)
    assert al.auto_schedule(task, 0, **options).schedule != "cuBLAS"
    CliRunner().invoke(app, f"log prune {log} --keep 1 -o {tmp_path}/few.jsonl")
    for path in log, tmp_path / "few.jsonl":
        sketches = [json.loads(line)["sketch"] for line in path.read_text().splitlines()]
        assert sketches.count("cuBLAS") == 1 < len(sketches)
    said = CliRunner().invoke(app, f"log train {log} -o {tmp_path}/model.ubj").stdout
    assert "on 80 trials" in said


def test_the_command_says_where_libraries_won(options, tmp_path):
    (tmp_path / "net.onnx").write_bytes(FILE.SerializeToString())
    line = f"tune {tmp_path}/net.onnx --vendor --trials 16 --device cpu -o {tmp_path}/net.ansor"
    rows = [row.split() for row in CliRunner().invoke(app, line).stdout.splitlines()]
    assert ["cuBLAS", "1.00", "won"] in [row[-3:] for row in rows]
    assert ["cuDNN", "1.00", "not", "chosen"] in [row[-4:] for row in rows]
    assert ["cuBLAS", "1"] in rows
    assert engines(al.load(tmp_path / "net.ansor", device="cpu"))["m"] == "cuBLAS"


def test_an_operator_that_a_library_wins_is_reported_and_not_saved(options, tmp_path):
    line = "tune matmul --shape m=32 --shape n=32 --shape k=32 --vendor --trials 4 --device cpu"
    done = CliRunner().invoke(app, f"{line} --json -o {tmp_path}/k.py")
    result = json.loads(done.stdout)
    assert (result["schedule"], result["saved"]) == ("cuBLAS", None)
    assert not (tmp_path / "k.py").exists()


@pytest.mark.filterwarnings("ignore:onnxruntime runs")
def test_three_engines_share_a_graph(options):
    file = model_of("m = MatMul(x, u); y = Det(m)", INPUTS, weights={"u": normal(6, 6)})
    model = al.tune_network(file, trials=8, vendor=True, fallback="onnxruntime", **options)
    assert [(p.engine.split()[0], *p.nodes) for p in model.coverage] == [
        ("cuBLAS", "m"),
        ("onnxruntime", "y"),
    ]


def test_libraries_need_a_gpu_to_compete_and_a_log_to_be_compiled_in(monkeypatch):
    with pytest.raises(al.Error, match="give the log"):
        al.compile(FILE, vendor=True, device="cpu")
    stand_ins.pretend_everything(monkeypatch)
    monkeypatch.setattr("ansorlite.runtime.machine.Machine.has_gpu", False)
    with pytest.warns(UserWarning, match="cannot compete without a GPU"):
        kernel = al.auto_schedule(al.tasks.matmul(32, 32, 32), 1, vendor=True, device="cpu")
    assert "@triton.jit" in kernel.source


@pytest.mark.gpu
def test_both_libraries_are_checked_and_timed_on_the_gpu(ray):
    model = al.tune_network(FILE, trials=16, vendor=True, precision="fp16")
    times = dict(rival for task in model.report.tasks for rival in task.rivals)
    assert times.keys() == {"cuBLAS", "cuDNN"} and all(times.values())
    assert model.report.error < 1e-2
