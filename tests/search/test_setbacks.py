"""Runs in which trials, tasks or the user do not go along. The workers are pretended."""

import os
import signal

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.errors import WrongAnswer
from ansorlite.measure.bench import Measurement
from ansorlite.plan.log import Log, read
from ansorlite.plan.records import NetworkRecord
from support import stand_ins
from support.graphs import by_onnxruntime, model_of, normal, relative_error

X = {"x": normal(32, 64)}
FILE = model_of("a = MatMul(x, w); y = Softmax(a)", X, weights={"w": normal(64, 64) / 8})


@pytest.fixture
def pretending(monkeypatch, tmp_path):
    """Gives a run's options, for a runner that differs in some methods."""

    def options(**methods):
        stand_ins.pretend_everything(monkeypatch, **methods)
        return {"device": "cpu", "log": tmp_path / "log.jsonl"}

    return options


def test_a_task_that_cannot_be_set_up_keeps_a_checked_kernel_and_the_rest_are_tuned(pretending):
    product, softmax = al.extract_tasks(FILE, precision="fp16")

    def prepare(self, definition):
        if definition.key == softmax.key:
            raise torch.OutOfMemoryError("CUDA out of memory")

    options = pretending(prepare=prepare)
    with pytest.warns(UserWarning, match="Softmax.* cannot be tuned.*out of memory"):
        report = al.tune_network(
            FILE, trials=4, trials_per_round=1, precision="fp16", **options
        ).report
    assert {trial.task for trial in report.history} == {product.name}
    assert softmax.key not in Log(options["log"]).trials
    assert report.tasks[1].after_us is None
    assert report.error < 5e-3


def test_without_memory_for_any_check_only_a_network_goes_on(pretending, monkeypatch):
    def prepare(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    options, devices = pretending(prepare=prepare), []
    monkeypatch.setattr("ansorlite.measure.oracle.Oracle.__init__", prepare)
    is_first = property(lambda self: devices.append(self.device) or self.device is devices[0])
    monkeypatch.setattr("ansorlite.runtime.machine.Machine.has_gpu", is_first)
    with pytest.warns(UserWarning, match="cannot be tuned|too little free memory"):
        model = al.tune_network(FILE, trials=2, precision="fp16", **options)
    assert (model.executable.package.checked_on, model.report.error < 5e-3) == (None, True)
    devices.clear()
    with pytest.raises(al.Error, match="too little free memory"), pytest.warns(UserWarning):
        al.auto_schedule(al.tasks.softmax(4, 8), 1, **options)


def test_if_every_trial_fails_the_default_is_checked_and_kept(pretending):
    task, options = al.tasks.softmax(16, 2000), pretending()
    with pytest.warns(
        UserWarning, match=r"all 1 trials of softmax.*1 timeout.*its default schedule"
    ):
        kernel = al.auto_schedule(task, 1, build_timeout=1e-6, **options)
    first, second = Log(options["log"]).trials[task.key]
    assert (first.outcome, second.outcome, first.kernel) == ("timeout", "ok", second.kernel)
    assert kernel.latency_us == second.latency_us


def test_if_no_kernel_is_right_the_run_says_so_and_tries_none_twice(pretending):
    options = pretending(measure=lambda *_: Measurement("wrong", message="all of it"))
    x = al.define.placeholder((64,))
    with pytest.raises(WrongAnswer, match=r"all 2 trials of custom failed \(2 wrong.*all of it"):
        al.auto_schedule(al.tasks.define([x], x + 2), 2, **options)
    kernels = [record.kernel for record in read(options["log"])]
    assert len(set(kernels)) == len(kernels) >= 2


def test_a_limit_on_workspace_holds_until_it_is_raised_and_times_have_a_spread(pretending):
    def measure(self, definition, spec, binary, cold, thorough):
        middle = (10 if spec.partial_bytes else 20) + thorough
        return Measurement("ok", tuple(middle + step for step in (-9, -1, 0, 3, 50)))

    task, options = al.tasks.matmul(16, 16, 2048), pretending(measure=measure)
    with pytest.warns(UserWarning, match="1 too_large.*split=1"):
        tight = al.auto_schedule(task, 1, workspace_mb=0, **options)
    refused = {t.schedule for t in tight.history if t.message.endswith("(workspace_mb is 0)")}
    assert refused
    assert "partials" not in tight.source
    loose = al.auto_schedule(task, 1, **options)
    assert loose.schedule in refused
    assert (loose.latency_us, loose.spread_us) == (11, 2)
    assert "partials" not in al.auto_schedule(task, 0, workspace_mb=0, **options).source


def test_ctrl_c_inside_the_network_keeps_what_was_chosen_there(pretending):
    finals, contests = [], []

    def time_networks(self, versions, binaries, rounds):
        finals.extend([versions] * (rounds > 3))
        return stand_ins.PretendGpuWorker.time_networks(self, versions, binaries, rounds)

    options = pretending(time_networks=time_networks) | {"precision": "fp16"}

    def progress(status):
        if len(finals) == 2:  # So the first has been decided.
            contests.append(status)
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(al.Interrupted) as caught:
        al.tune_network(FILE, trials=16, trials_per_round=3, progress=progress, **options)
    model = caught.value.result
    assert (caught.value.signal, len(contests)) == (signal.SIGINT, 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert (model.report.error, model.report.error_note) == (None, "the run was interrupted")
    assert relative_error(model.run(X)["y"], by_onnxruntime(FILE, X)["y"]) < 5e-3
    assert isinstance(list(read(options["log"]))[-1], NetworkRecord)
    assert al.compile(FILE, **options).sources == model.sources


def test_without_a_gpu_a_stopped_run_has_a_result_too(pretending, monkeypatch):
    pretending()
    monkeypatch.setattr("ansorlite.runtime.machine.Machine.has_gpu", False)

    def stop(trial):
        raise KeyboardInterrupt

    with pytest.raises(al.Interrupted) as caught:
        al.auto_schedule(al.tasks.softmax(4, 8), 0, device="cpu", on_trial=stop)
    kernel = caught.value.result
    assert kernel.latency_us is None
    np.testing.assert_allclose(kernel(np.ones((4, 8), np.float16)), 1 / 8)
