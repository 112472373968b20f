"""A kernel that faults, hangs or races costs only itself."""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch

import ansorlite as al
from ansorlite.compiler.assembly import build_package
from ansorlite.ir.graph import Program
from ansorlite.measure.isolation import call_isolated
from ansorlite.runtime import archive
from ansorlite.runtime.archive import Package
from ansorlite.runtime.build import build_all
from ansorlite.runtime.machine import machine_for
from ansorlite.runtime.processes import Process, ProcessFault
from ansorlite.sketches.space import Space
from support import isolated
from support.building import model_from, plan_of


def test_a_process_serves_many_calls_and_is_replaced_after_a_fault():
    process = Process(os.getpid)
    call = partial(call_isolated, machine_for("cpu", None).device, process=process)
    first = call(isolated.process_id)
    with pytest.raises(al.Error, match="refused"):
        call(isolated.refuse)
    assert call(isolated.process_id) == first != os.getpid()
    with pytest.raises(ProcessFault, match="died"):
        call(isolated.abort)
    assert call(isolated.process_id) != first
    with pytest.raises(ProcessFault, match=r"not ended after 0\.1 s"):
        call(isolated.sleep, 20, seconds=0.1)
    assert process._running is None


def softmax_plan(machine, old, new):
    task = al.tasks.softmax(64, 100, dtype="float32")
    default = Space(task.definition, machine.target).candidate()
    plan = plan_of(Program.of(task.definition), machine.target, [default])
    (launch,) = plan.launches
    assert old in launch.spec.source
    spec = replace(launch.spec, source=launch.spec.source.replace(old, new))
    return replace(plan, launches=(replace(launch, spec=spec),))


WILD = "tl.store(y_ptr", "tl.store(y_ptr + (1 << 44)"


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["compile", "load"])
def test_a_kernel_that_faults_is_replaced_and_the_context_lives(way, tmp_path):
    machine = machine_for("cuda", None)
    plan = softmax_plan(machine, *WILD)
    with pytest.warns(UserWarning, match="it faulted"):
        if way == "compile":
            model = model_from(build_package(plan, machine), machine)
        else:
            binaries = build_all([plan.launches[0].spec], plan.target.arch)
            archive.save(Package(plan, binaries), tmp_path / "m")
            model = al.load(tmp_path / "m")
    x = torch.randn(64, 100, device="cuda")
    torch.testing.assert_close(model(x), x.softmax(-1))


@pytest.mark.gpu
def test_a_kernel_whose_bits_vary_within_the_tolerance_is_replaced():
    machine = machine_for("cuda", None)
    noise = "(1.0 + (tl.extra.cuda.globaltimer() >> 10 & 1).to(tl.float32) * 2e-7)"
    with pytest.warns(UserWarning, match="it races"):
        build_package(softmax_plan(machine, "exp_value / ", f"exp_value * {noise} / "), machine)
