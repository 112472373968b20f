"""Exported kernels stand alone, and edited ones go back only if they are right."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.compiler.assembly import build_package
from ansorlite.ir.graph import Program
from ansorlite.measure.samples import sample_inputs
from ansorlite.runtime.archive import Package
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space
from support import zoo
from support.building import model_from, plan_of, program_of, spaces_of
from support.graphs import model_of, normal, relative_error

X, U, V = normal(40, 256), normal(256, 48) / 16, normal(48, 24) / 7
EXPECTED = np.abs(X @ U) @ V

#: Runs each file with Triton alone. Its own interpreter knows no launch hints.
ALONE = """
import runpy, sys, torch
sys.modules["ansorlite"] = None
for path in sys.argv[1:]:
    file = runpy.run_path(path)
    file["run"](*file["sample_inputs"]())
    result = file["run"](*(x.to(file["DEVICE"]) for x in torch.load(path + ".in")))
    torch.save(result.cpu(), path + ".out")
"""


def cases():
    x, product = al.define.placeholder((50,)), al.tasks.matmul(64, 32, 256)
    yield product, torch.matmul, {"split": 2}, "arrivals_ptr"
    yield product, torch.matmul, {"descriptors": "all", "split": 1}, "_blocks.store"
    yield al.tasks.define([x], x > 0), lambda x: x > 0, {}, "uint8"
    yield *zoo.build("embedding_norm"), {}, "int64"
    yield *zoo.build("symbolic_matmul"), {}, "GRID = lambda"
    yield (
        al.tasks.conv2d(1, 6, 6, 16, 16, 3),
        lambda x, w: torch.conv2d(x.permute(0, 3, 1, 2), w).permute(0, 2, 3, 1),
        {},
        "is packed as",
    )


def test_exported_files_run_without_ansorlite(device, tmp_path, monkeypatch):
    machine, expected = machine_for(device, None), {}
    for number, (task, oracle, knobs, sign) in enumerate(cases()):
        space, path = Space(task.definition, machine.target), tmp_path / f"k{number}.py"
        chosen = space.candidate(space.candidate().schedule.changed(**knobs))
        plan = plan_of(Program.of(task.definition), machine.target, [chosen])
        al.Kernel(Package(plan, {}), machine).export(path)
        assert sign in path.read_text()
        sizes = {symbol.name: symbol.high - 3 for symbol in task.definition.symbols}
        inputs = sample_inputs(task.definition, sizes, torch.device("cpu"))
        torch.save(inputs, f"{path}.in")
        expected[path] = oracle(*(x.double() if x.is_floating_point() else x for x in inputs))
    monkeypatch.setenv("TRITON_INTERPRET", str(int(device == "cpu")))
    subprocess.run([sys.executable, "-c", ALONE, *expected], check=True, cwd=tmp_path)
    for path, wanted in expected.items():
        assert relative_error(torch.load(f"{path}.out"), wanted) < 2e-3


@pytest.fixture
def model(device):
    body = "a = MatMul(x, u); b = Abs(a); y = MatMul(b, v)"
    file = model_of(body, {"x": X}, "y", {"u": U, "v": V})
    file.graph.node[0].name = "coding: utf-7\nraise SystemExit\r'''\u2028"
    program, machine = program_of(file, precision="fp16"), machine_for(device, None)
    knobs = {"split": 2, "overlap": "late", "block_k": 64, "block_m": 32, "block_n": 64}
    spaces = spaces_of(program, machine.target).values()
    chosen = [space.candidate(space.candidate().schedule.changed(**knobs)) for space in spaces]
    return model_from(build_package(plan_of(program, machine.target, chosen), machine), machine)


def edited(model, path, pattern, replacement):
    model.kernels[0].export(path)
    text, count = re.subn(pattern, replacement, path.read_text(), count=1)
    assert count
    path.write_text(text)
    return path


def test_an_unchanged_file_gives_the_same_kernel_back(model, tmp_path):
    model.kernels[0].export(path := tmp_path / "k.py")
    assert callable(runpy.run_path(str(path))["benchmark"])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert (
        model.with_kernel(0, path).executable.package.plan.launches
        == model.executable.package.plan.launches
    )


def test_a_right_edit_is_what_then_runs_and_is_saved(model, device, tmp_path):
    path = edited(model, tmp_path / "k.py", r"tl\.abs\(", "tl.abs(0.125 - 0.125 + ")
    path.write_text(re.sub(r"NUM_WARPS = \d+", "NUM_WARPS = 1", path.read_text()))
    changed = model.with_kernel(0, path)
    assert (changed.kernels[0].latency_us is None) == (device == "cpu")
    changed.save(tmp_path / "net.ansor")
    loaded = al.load(tmp_path / "net.ansor", device=device)
    kernel = loaded.kernels[0]
    assert ("0.125 - 0.125 + " in kernel.source, "0.125 - 0.125 + " in model.sources[0]) == (
        True,
        False,
    )
    assert "edited=True" in kernel.schedule
    assert kernel._binary.threads == 32
    assert relative_error(loaded(X), EXPECTED) < 2e-3
    assert relative_error(kernel(X, U.astype(np.float16)), np.abs(X @ U)) < 2e-3


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"tl\.abs\(", "tl.abs(0.05 + ", "elements of output 0 are wrong"),
        (r"GRID = \(2,", "GRID = (1,", "elements of output 0 are wrong"),
        (r"(tl\.store\(y_ptr.*), mask=.*", r"\1)", "outside its tensors|wrong"),
        (r"(tl\.store\(y_ptr.*)", r"\1\n    tl.store(w_ptr + 48 * 256 - 1, 9.0)", "input|wrong"),
        (r"tl\.store\(arrivals_ptr.*", "pass", "arrival counters"),
        (r"tl\.extra\.cuda\.gdc_wait\(\)", "pass", "must call gdc_wait"),
        (r"tl\.abs\(", "tl.absolute(", "absolute"),
        (r"tl\.abs\(", "tl.abs((", "not valid Python"),
        (r"kernel\(x_ptr, w_ptr", "kernel(w_ptr, x_ptr", "just these parameters"),
        (r"NUM_WARPS = \d+", "NUM_WARPS = 3", "NUM_WARPS must be"),
        (r"GRID = .*", "GRID = (print(), 2)", "GRID must be"),
        (r"# ---- Settings", "#", "not an exported kernel"),
    ],
)
def test_a_wrong_edit_is_refused(model, pattern, replacement, message, tmp_path):
    with pytest.raises(al.Error, match=message):
        model.with_kernel(0, edited(model, tmp_path / "k.py", pattern, replacement))


def test_a_file_goes_only_where_it_fits(model, tmp_path):
    model.kernels[0].export(path := tmp_path / "k.py")
    for call, message in (
        (lambda: model.with_kernel(1, path), "FITS must be as exported from this kernel"),
        (lambda: model.with_kernel(2, path), "numbered 0 to 1"),
        (lambda: model.with_kernel(0, tmp_path / "none.py"), "cannot read"),
        (lambda: model.kernels[0].export(tmp_path / "no" / "k.py"), "cannot export"),
    ):
        with pytest.raises(al.Error, match=message):
            call()
