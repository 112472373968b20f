"""The tuning loop from end to end: on the GPU, without one, and with a pretended one."""

import json
import math

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.plan.log import Log
from support import stand_ins
from support.graphs import by_onnxruntime, model_of, normal, relative_error

X = {"x": normal(32, 64)}
NETWORK = model_of(
    "a = MatMul(x, w); b = Relu(a); c = MatMul(b, v); d = Relu(c); y = Softmax(d)",
    X,
    weights={"w": normal(64, 64) / 8, "v": normal(64, 64, seed=1) / 8},
)


@pytest.fixture
def measuring(device, monkeypatch, ray):
    if device == "cpu":
        stand_ins.pretend_to_have_a_gpu(monkeypatch)
    return device


@pytest.fixture
def quickly(device, monkeypatch, request):
    """The same, for tests that need no real compiler where there is no GPU."""
    if device == "cpu":
        stand_ins.pretend_everything(monkeypatch)
    else:
        request.getfixturevalue("ray")
    return device


def lines(path, kind="trial"):
    return [row for row in map(json.loads, path.read_text().splitlines()) if row["kind"] == kind]


def test_auto_schedule_logs_every_trial_and_a_second_run_repeats_none(measuring, tmp_path):
    task, log = al.tasks.matmul(64, 96, 128), tmp_path / "log.jsonl"
    first = al.auto_schedule(task, trials=12, log=log, device=measuring)
    assert len(first.history) == len(lines(log)) == 12
    second = al.auto_schedule(task, trials=9, log=log, device=measuring)
    assert len(second.history) == 9
    assert len({row["kernel"] for row in lines(log)}) == len(lines(log)) == 21
    assert second.latency_us > 0
    assert second.predicted_us is None
    if measuring == "cpu":
        assert second.latency_us == min(row["times_us"][0] for row in lines(log) if row["times_us"])
    a, b = (torch.randn(*shape, device=measuring).half() for shape in ((64, 128), (128, 96)))
    torch.testing.assert_close(second(a, b).float(), a.float() @ b.float(), rtol=2e-3, atol=1e-2)
    assert "tl.dot" in second.source


def test_a_tuned_network_is_right_and_its_log_gives_the_same_kernels_again(measuring, tmp_path):
    log, told = tmp_path / "log.jsonl", []
    options = {"precision": "fp16", "log": log, "device": measuring}
    model = al.tune_network(NETWORK, trials=40, progress=told.append, **options)
    report = model.report
    assert relative_error(model.run(X)["y"], by_onnxruntime(NETWORK, X)["y"]) < 5e-3
    assert report.measured
    assert 0 < report.error < 5e-3
    assert [task.weight for task in report.tasks] == [1, 1, 1]
    assert 29 <= len(report.history) == len(lines(log)) <= 40
    assert {"searching", "choosing inside the network"} <= {status.stage for status in told}
    assert told[-1].measured and told[-1].latency_us > 0
    assert {row["timed"] for row in lines(log, "network")} == {"in network"}
    assert al.compile(NETWORK, **options).sources == model.sources
    assert al.tune_network(NETWORK, trials=0, **options).report.history == ()
    if measuring == "cpu":
        assert report.after_us < report.before_us
        failed = {row["kernel"] for row in lines(log) if row["outcome"] == "wrong"}
        assert failed.isdisjoint(call["kernel"] for call in lines(log, "network")[0]["calls"])


def test_times_taken_with_and_without_a_flush_never_mix(quickly, tmp_path):
    task, log = al.tasks.matmul(64, 32, 64), tmp_path / "log.jsonl"
    options = {"log": log, "device": quickly}
    al.auto_schedule(task, trials=3, **options)
    assert al.auto_schedule(task, trials=0, flush_cache=True, **options).latency_us is None
    assert al.auto_schedule(task, trials=3, flush_cache=True, **options).latency_us > 0
    assert [row["timed"] for row in lines(log)] == ["alone"] * 3 + ["alone, cache flushed"] * 3
    assert lines(log)[0]["kernel"] in {row["kernel"] for row in lines(log)[3:]}


def test_fusions_and_tracks_are_taken_where_they_measure_faster(quickly, tmp_path, monkeypatch):
    monkeypatch.setattr("ansorlite.tasks.scheduler._LAUNCH_BOUND_US", math.inf)
    monkeypatch.setattr("ansorlite.tasks.scheduler._TUNED", 8)
    body = "n = LogSoftmax(x); a = MatMul(n, w); y = Relu(a); z = Concat<axis=0>(x, x)"
    file, log = model_of(body, X, "y, z", {"w": normal(64, 16)}), tmp_path / "log.jsonl"
    options = {"precision": "fp16", "log": log, "device": quickly}
    model = al.tune_network(file, trials=64, task_scheduler="round-robin", **options)
    assert any(" into " in trial.task for trial in model.report.history)
    assert model.report.error < 5e-3
    assert sum(task.weight for task in model.report.tasks) == len(model.sources)
    assert al.compile(file, **options).sources == model.sources
    if quickly == "cpu":  # The pretended times favour fewer and parallel launches.
        (record,) = lines(log, "network")
        assert (record["fused"], record["tracks"], len(model.sources)) == ([1], 2, 2)


def test_norms_are_folded_together_where_that_measures_faster(quickly, tmp_path, monkeypatch):
    monkeypatch.setattr("ansorlite.tasks.scheduler._TUNED", 8)
    body = """a = MatMul(x, w); n = LayerNormalization(a, g); b = MatMul(n, w); c = Add(b, n)
    m = LayerNormalization(c, g); y = MatMul(m, w)"""
    weights = {"w": normal(64, 64) / 8, "g": normal(64)}
    file, log = model_of(body, {"x": [32, 64]}, "y", weights), tmp_path / "log.jsonl"
    options = {"precision": "fp16", "log": log, "device": quickly}
    model = al.tune_network(file, trials=120, task_scheduler="round-robin", **options)
    assert any("with its moments" in trial.task for trial in model.report.history)
    assert model.report.error < 5e-3
    assert al.compile(file, **options).sources == model.sources
    if quickly == "cpu":
        assert (lines(log, "network")[0]["fused"], len(model.sources)) == ([0, 2, 4], 3)


def spacing(plan):
    return "".join(str(int(launch.flags.spaced)) for launch in plan.launches)


@pytest.mark.parametrize("fastest", ["111", "000", "101", "001"])
def test_launches_are_spaced_where_that_measures_faster(fastest, monkeypatch, tmp_path):
    def time_networks(self, versions, binaries, rounds):
        """Nothing is gained on the way, so the first two of "001" must change together."""
        return [[9.0 if spacing(plan) == fastest else 10.0] * rounds for plan in versions]

    stand_ins.pretend_everything(monkeypatch, time_networks=time_networks)
    log = tmp_path / "log.jsonl"
    options = {"precision": "fp16", "log": log, "device": "cpu"}
    assert (
        spacing(al.tune_network(NETWORK, trials=40, **options).executable.package.plan) == fastest
    )
    assert spacing(al.compile(NETWORK, **options).executable.package.plan) == fastest
    log.write_text(log.read_text().replace('"spaced":', '"unknown":'))  # A record may lack it.
    assert spacing(al.compile(NETWORK, **options).executable.package.plan) == "000"


def test_a_launch_is_unspaced_together_with_the_fused_one_that_follows_it(monkeypatch):
    def time_networks(self, versions, binaries, rounds):
        times = (10.0 * len(p.launches) - (spacing(p) == "001") for p in versions)
        return [[time] * rounds for time in times]

    stand_ins.pretend_everything(monkeypatch, time_networks=time_networks)
    monkeypatch.setattr("ansorlite.tasks.scheduler._LAUNCH_BOUND_US", math.inf)
    monkeypatch.setattr("ansorlite.tasks.scheduler._TUNED", 8)
    text = "q = MatMul(x, u); n = LogSoftmax(q); a = MatMul(n, w); y = Relu(a); z = Neg(x)"
    weights = {"u": normal(64, 64) / 8, "w": normal(64, 16)}
    file = model_of(text, {"x": (32, 64)}, "y, z", weights)
    options = {"task_scheduler": "round-robin", "precision": "fp16", "device": "cpu"}
    assert spacing(al.tune_network(file, trials=90, **options).executable.package.plan) == "001"


def test_a_time_counts_only_for_the_source_that_it_was_taken_on(monkeypatch, tmp_path):
    stand_ins.pretend_everything(monkeypatch)
    task, log = al.tasks.matmul(32, 32, 64), tmp_path / "log.jsonl"
    al.auto_schedule(task, trials=4, log=log, device="cpu")
    stale = [row | {"kernel": f"old{n}", "times_us": [0.1]} for n, row in enumerate(lines(log))]
    log.write_text("".join(json.dumps(row) + "\n" for row in stale))
    assert al.auto_schedule(task, trials=0, log=log, device="cpu").latency_us is None
    again = al.auto_schedule(task, trials=4, log=log, device="cpu")
    assert again.latency_us > 2
    hinted = {str(record.schedule) for record in Log(log).trials[task.key][:4]}
    assert {trial.schedule for trial in again.history} == hinted


def test_a_space_that_is_used_up_ends_the_run(monkeypatch):
    stand_ins.pretend_everything(monkeypatch)
    x = al.define.placeholder((64,))
    kernel = al.auto_schedule(al.tasks.define([x], x + 1), trials=1000, device="cpu")
    assert 1 < len(kernel.history) < 20
    np.testing.assert_array_equal(kernel(np.arange(64, dtype=np.float32)), np.arange(1, 65))


def test_without_a_gpu_times_are_predicted_and_the_log_stays_empty(ray, tmp_path):
    log = tmp_path / "log.jsonl"
    model = al.tune_network(NETWORK, precision="fp16", log=log, device="cpu", target="a100")
    report = model.report
    assert not report.measured
    assert "A100" in report.target
    assert report.after_us <= report.before_us
    assert report.error < 5e-3
    assert all(trial.latency_us is None for trial in report.history)
    kernel = al.auto_schedule(al.tasks.softmax(8, 40), log=log, device="cpu")
    assert kernel.latency_us is None
    assert kernel.predicted_us > 0
    assert log.read_text() == ""
    with pytest.warns(UserWarning, match="has no record of this network"):
        al.compile(NETWORK, log=log, device="cpu")


@pytest.mark.gpu
def test_a_model_tuned_without_the_gpu_loads_on_it(ray, tmp_path):
    al.tune_network(NETWORK, precision="fp16", device="cpu").save(tmp_path / "net.ansor")
    got = al.load(tmp_path / "net.ansor", device="cuda").run(X)
    assert relative_error(got["y"], by_onnxruntime(NETWORK, X)["y"]) < 5e-3


def test_a_network_that_overflows_its_precision_keeps_that_result_wide(ray):
    weights = {"w": normal(64, 64) * 1e4, "v": normal(64, 64)}
    file = model_of("a = MatMul(x, w); y = MatMul(a, v)", X, weights=weights)
    model = al.tune_network(file, trials=0, precision="fp16", device="cpu")
    assert "a" in model.report.kept_fp32
    assert relative_error(model.run(X)["y"], by_onnxruntime(file, X)["y"]) < 5e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": -1}, "trials must be a whole number"),
        ({"seconds": 0}, "seconds must be a positive number"),
        ({"task_scheduler": "lottery"}, "unknown task scheduler"),
        ({"target": "v100"}, "unknown target"),
        ({"precision": "int8"}, "unknown precision"),
        ({"device": "tpu"}, "unknown device"),
        ({"device": 0}, "unknown device"),
        ({"precision": ["fp16"]}, "unknown precision"),
        ({"outputs": [["y"]]}, "outputs must be some of"),
        ({"seed": None}, "seed must be a whole number"),
        ({"log": "/no/such/folder/log.jsonl"}, "cannot write to the log"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, message):
    with pytest.raises(al.Error, match=message):
        al.tune_network(NETWORK, **{"device": "cpu", **options})
