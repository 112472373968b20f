"""Compiling on many cores gives what one core does, and says how far it has come."""

import os
from dataclasses import replace

import pytest

import ansorlite as al
from ansorlite.compiler import parallel
from ansorlite.compiler.database import Database
from ansorlite.ir.graph import Program
from ansorlite.runtime.machine import machine_for
from ansorlite.runtime.processes import process_pool
from ansorlite.sketches.space import Space
from support.building import plan_of
from support.graphs import model_of, normal

FILE = model_of("a = MatMul(x, w); y = Softmax(a)", {"x": [8, 32]}, weights={"w": normal(32, 16)})


def test_other_processes_choose_and_compile_the_same_kernels(monkeypatch, tmp_path):
    options, steps = {"precision": "fp16", "device": "cpu", "target": "h100"}, []
    alone = al.compile(FILE, **options)
    monkeypatch.setenv("ANSORLITE_CACHE", str(tmp_path))
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    monkeypatch.setattr(parallel, "_FOR_A_COMPILER", 1)
    monkeypatch.delattr("ansorlite.compiler.pipeline.first_choice")
    monkeypatch.delattr("ansorlite.runtime.build.compile_with_triton")
    model = al.compile(FILE, progress=lambda s: steps.append((s.stage, s.done, s.total)), **options)
    assert model.sources == alone.sources
    assert steps[-2:] == [("choosing schedules", 1, 2), ("choosing schedules", 2, 2)]
    assert len(model.executable.contents().binaries) == 2
    assert steps[-1][0] == "choosing schedules"  # The listener is not called after `compile`.


def test_a_kernel_that_fails_in_a_pool_is_replaced_without_a_second_chance():
    machine, task = machine_for("cpu", "h100"), al.tasks.softmax(4, 24, dtype="float32")
    space = Space(task.definition, machine.target, chained=True)
    plan = plan_of(Program.of(task.definition), machine.target, [space.candidate()])
    (launch,) = plan.launches
    source = launch.spec.source.replace("exp_value / ", "exp_value * 2 / ")
    plan = replace(plan, launches=(replace(launch, spec=replace(launch.spec, source=source)),))
    with parallel.Ahead(machine, Database(machine.target), lambda *_: None) as ahead:
        ahead._checkers = ahead.enter_context(process_pool(os.getpid, 1))
        parallel.build(plan.launches[0].spec, machine.target.arch)
        with pytest.warns(UserWarning, match="elements of output 0 are wrong"):
            assert ahead.package(plan).plan.launches[0].spec == space.candidate().spec
