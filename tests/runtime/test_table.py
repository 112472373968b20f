"""Sizes and addresses that kernels load, so that one CUDA graph serves many calls."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.ir.graph import Program
from ansorlite.ir.size_rules import SizeRules
from ansorlite.plan.dispatch import shrunk_grid
from ansorlite.runtime.build import compile_with_triton
from ansorlite.runtime.engine import Engine
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space
from ansorlite.tasks.task import define
from support.building import model_from, plan_of, program_of, runnable
from support.graphs import model_of, normal

W, V = normal(64, 64) / 8, normal(64, 64, seed=1) / 8
CHAIN = model_of(
    "a = MatMul(x, w); b = MatMul(a, v); y = MatMul(b, w)", {"x": ["n", 64]}, "y", {"w": W, "v": V}
)


def model_with(program, device, **knobs):
    machine = machine_for(device, "h100" if device == "cpu" else None)
    spaces = [Space(call.definition, machine.target, chained=True) for call in program.calls]
    chosen = [x.candidate(x.candidate().schedule.changed(**knobs)) for x in spaces]
    plan = plan_of(program, machine.target, chosen)
    return runnable(plan, machine), plan


def test_a_size_that_was_never_seen_is_not_recorded(device, monkeypatch):
    model, recorded = al.compile(CHAIN, shapes={"n": (0, 40)}, device=device), []
    record = Engine._record
    monkeypatch.setattr(Engine, "_record", lambda *a: recorded.append(a[1]) or record(*a))
    xs = [torch.from_numpy(normal(n, 64, seed=n)).to(device) for n in (5, 40, 0, 1, 17, 17, 33)]
    for x, y in zip(xs, [model(x) for x in xs], strict=True):
        np.testing.assert_allclose(y.cpu(), x.cpu().numpy() @ W @ V @ W, atol=1e-4)
    assert len(recorded) == 1


def test_rows_that_an_earlier_call_left_reach_no_result(device):
    program = program_of(CHAIN, shapes={"n": (1, 200)}, precision="fp16")
    model, plan = model_with(program, device, descriptors="all")
    windows = [a.window for x in plan.launches for a in x.spec.arguments if a.window]
    assert {window.may_overrun for window in windows if window.rows is None} == {True}
    for rows in 200, 3, 130, 70:
        model(np.full((200, 64), np.nan, np.float32))
        x = normal(rows, 64)
        np.testing.assert_allclose(model(x), x @ W @ V @ W, atol=2e-2)


def test_a_descriptor_whose_rows_are_summed_ends_where_its_tensor_does(device):
    body = "a = MatMul(x, w); t = Transpose(a); y = MatMul(t, a)"
    file = model_of(body, {"x": ["n", 64]}, "y", {"w": W})
    program = program_of(file, shapes={"n": (1, 200)}, precision="fp16")
    model, plan = model_with(program, device, descriptors="all")
    last = [a.window for a in plan.launches[-1].spec.arguments if a.window]
    assert {window.may_overrun for window in last if window.rows is None} == {False}
    for rows in 3, 130, 70, 71, 72, 73, 74:
        model(np.full((200, 64), np.nan, np.float32))
        a = (x := normal(rows, 64)) @ W
        np.testing.assert_allclose(model(x), a.T @ a, atol=0.1)


def test_a_loaded_address_keeps_its_wide_loads():
    machine = machine_for("cpu", "h100")
    program = program_of(model_of("y = Neg(x)", {"x": ["n", 1024]}), shapes={"n": (0, 4096)})
    space = Space(program.calls[-1].definition, machine.target, chained=True)
    spec = (
        plan_of(program, machine.target, [space.candidate()] * len(program.calls)).launches[-1].spec
    )
    assert [a.role for a in spec.arguments] == ["address", "address", "stored_size"]
    ptx = compile_with_triton(spec, 90).asm["ptx"]
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx


def test_a_grid_holds_every_tile_and_not_many_more():
    for top in 1, 1000, 1025, 4099, 10**7:
        for needed in {min(n, top) for n in (0, 1, 255, 256, 257, 1024, 1025, 70_000, top)}:
            assert needed <= shrunk_grid(needed, top, 1024) <= min(top, max(4 * needed + 3, 1024))


def test_sizes_far_below_the_top_of_a_large_bucket(device):
    x = al.define.placeholder([al.define.symbol("n", 0, 1 << 22), 8], "float32")
    task = define([x], al.define.compute(x.shape, lambda i, j: x[i, j] + 1))
    model, _ = model_with(Program.of(task.definition), device)
    for rows in (3, 0, 1000) if device == "cpu" else (3, 1 << 22, 0, 70_000, 300_001, 5, 1 << 20):
        x = torch.randn(rows, 8, device=device)
        assert torch.equal(model(x), x + 1)


def test_a_kernel_that_loads_addresses_runs_alone_and_can_be_edited(device, tmp_path):
    model, x = al.compile(CHAIN, shapes={"n": (1, 16)}, device=device), normal(5, 64)
    kernel, path = model.kernels[0], tmp_path / "k.py"
    assert "x_address" in kernel.source
    np.testing.assert_allclose(kernel(x, W), x @ W, atol=1e-5)
    kernel.export(path)
    path.write_text(path.read_text().replace("def kernel(", "# Edited.\ndef kernel(", 1))
    np.testing.assert_allclose(model.with_kernel(0, path)(x), x @ W @ V @ W, atol=1e-4)
    check = (
        f"import runpy, torch; k = runpy.run_path({str(path)!r}); x, w = k['sample_inputs']();"
        "torch.testing.assert_close(k['run'](x[:3], w), x[:3] @ w)"
    )
    environment = os.environ | {"TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}
    subprocess.run([sys.executable, "-c", check], env=environment, check=True)


def test_a_guard_is_checked_at_each_call():
    model = al.compile(CHAIN, shapes={"n": (1, 8)}, device="cpu")
    package, machine = model.executable.package, model.executable.machine
    (n,) = package.plan.symbols
    plan = replace(package.plan, size_rules=SizeRules(guards=(-(n.index % 2),)))
    guarded = model_from(replace(package, plan=plan), machine)
    assert guarded(torch.ones(4, 64)).shape == (4, 64)
    with pytest.raises(al.Error, match="3"):
        guarded(torch.ones(3, 64))


@pytest.mark.gpu
def test_the_callers_graphs_keep_their_own_sizes_and_addresses():
    model = al.compile(CHAIN, shapes={"n": (1, 40)})
    xs = [torch.randn(n, 64, device="cuda") for n in (5, 33, 9)]
    expected, graphs = [model(x) for x in xs], [torch.cuda.CUDAGraph() for _ in xs]
    captured = []
    for x, graph in zip(xs, graphs, strict=True):
        with torch.cuda.graph(graph):
            captured.append(model(x))
    for n in 0, 2, 1, 0:
        captured[n].zero_()
        first = model.run({"x": xs[2]}, out={"y": captured[2]})["y"].clone()
        graphs[n].replay()
        assert torch.equal(captured[n], expected[n]) and torch.equal(first, expected[2])
