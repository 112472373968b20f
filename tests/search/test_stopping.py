"""A run that is killed or stopped, as a process of its own with its own Ray."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

import ansorlite as al
from ansorlite.plan.log import read
from support.graphs import by_onnxruntime, model_of, normal, relative_error
from support.processes import python_path, working_in

X = {"x": normal(32, 64)}
FILE = model_of("a = MatMul(x, w); y = Relu(a)", X, weights={"w": normal(64, 64)})
SCRIPT = """
import sys, pytest
from ansorlite.cli import main
from ansorlite.search.run import Run
from support import stand_ins

stand_ins.pretend_to_have_a_gpu(pytest.MonkeyPatch())
note = Run.add_trial
Run.add_trial = lambda self, *given: (note(self, *given), print("trial", file=sys.stderr))
main.main()
"""


def stopped(folder, scratch, number):
    """Send the signal after three trials: SIGKILL to the driver, any other to its whole group."""
    line = "tune net.onnx --precision fp16 --device cpu --seconds 600 --log log.jsonl --json"
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, *line.split()],
        cwd=folder,
        env=os.environ | {"TMPDIR": scratch, "PYTHONPATH": python_path()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            said = ""
            while said.count("trial\n") < 3:
                said += (more := process.stderr.readline())
                assert more, said
            (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
            began = time.monotonic()
            said += process.stderr.read()
            process.wait(60)
            print(f"{number!r} took {time.monotonic() - began:.1f} s")
            result = process.stdout.read()
        finally:
            process.kill()
    while left := working_in(folder):
        assert time.monotonic() - began < 60, left
        time.sleep(0.1)
    assert "Traceback" not in said
    return process.returncode, said.count("trial\n"), result


def test_a_killed_run_resumes_and_a_stopped_one_saves_its_best(tmp_path):
    onnx.save(FILE, tmp_path / "net.onnx")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        status, reported, _ = stopped(tmp_path, scratch, signal.SIGKILL)
        before = list(read(tmp_path / "log.jsonl"))
        assert status == -signal.SIGKILL
        assert len(before) >= reported >= 3
        assert list(Path(scratch).glob("ansorlite-run-*"))

        status, _, result = stopped(tmp_path, scratch, signal.SIGTERM)
        assert status == 128 + signal.SIGTERM
        assert not list(Path(scratch).iterdir())
    records, result = list(read(tmp_path / "log.jsonl")), json.loads(result)
    assert records[: len(before)] == before
    assert len({record.kernel for record in records}) == len(records) >= len(before) + 3
    assert {record.outcome for record in records} == {"ok"}
    assert result["interrupted"]
    best, (network,) = min(records, key=lambda record: record.latency_us), result["networks"]
    assert network["tasks"][0]["after_us"] == best.latency_us
    assert (network["after_us"], network["error"]) == (None, None)
    model = al.load(tmp_path / "net.ansor", device="cpu")
    assert set(model.executable.package.binaries) == {best.kernel}
    assert relative_error(model.run(X)["y"], by_onnxruntime(FILE, X)["y"]) < 5e-3
