"""Putting a kernel that a user has edited into a network."""

from __future__ import annotations

import statistics
from dataclasses import replace
from pathlib import Path

import torch

from ansorlite.compiler import verify
from ansorlite.compiler.exporting import imported
from ansorlite.compiler.machine import Machine
from ansorlite.errors import Error, WrongAnswer
from ansorlite.ir.definition import Definition
from ansorlite.ir.extents import probes, sizes_to_check
from ansorlite.measure.bench import Bench
from ansorlite.measure.fences import Fences
from ansorlite.measure.oracle import Oracle
from ansorlite.measure.samples import network_inputs
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.plan import If, Launch
from ansorlite.runtime.archive import Package
from ansorlite.runtime.build import build
from ansorlite.runtime.device import Device, Scratch
from ansorlite.runtime.engine import Engine
from ansorlite.runtime.tensors import from_numpy, packed, ready, settled, to_numpy


def with_kernel(
    package: Package, machine: Machine, number: int, path: Path
) -> tuple[Package, float | None]:
    """The package with the file's kernel as launch `number`, and on a GPU its time alone."""
    plan = package.plan
    if any(isinstance(step, If) for step in plan.steps):
        raise Error("the kernels of a model that branches cannot be replaced")
    if type(number) is not int or number not in range(len(plan.launches)):
        raise Error(f"the launches are numbered 0 to {len(plan.launches) - 1}, not {number!r}")
    old = plan.launches[number]
    spec = imported(path, old)
    schedule = old.schedule if spec == old.spec else old.schedule.changed(edited=True)
    new = replace(old, schedule=schedule, spec=spec)
    changed = replace(plan, steps=(*plan.steps[:number], new, *plan.steps[number + 1 :]))
    try:
        binary = _built(spec, package)
        known = {**package.binaries, spec.digest: binary} if package.binaries else {}
        binaries = {x.spec.digest: b for x in changed.launches if (b := known.get(x.spec.digest))}
        result = Package(changed, binaries, package.checked_on if machine.has_gpu else None)
        _check(new.definition, spec, binary, machine.device)
        if not machine.has_gpu:
            return result, None
        assert binary is not None
        _check_in_network(package, result, new, machine.device)
        return result, _time_alone(new, binary, machine.device)
    except Error as error:
        raise type(error)(f"the kernel in {path} is refused: {error}") from error


def _built(spec: KernelSpec, package: Package) -> Binary | None:
    target = package.plan.target
    if spec.overlapped and not target.has_dependent_launch:
        raise Error(f"OVERLAP is not available on {target.name}")
    if target.interpreted:
        return None
    binary = build(spec, target.arch)
    if misfit := binary.misfit(target):
        raise Error(f"it {misfit}")
    return binary


def _check(definition: Definition, spec: KernelSpec, binary: Binary | None, device: Device) -> None:
    """An edit can do what no generated kernel does: write an input, or leave a counter set."""
    for sizes in sizes_to_check(definition.symbols):
        oracle, scratch = Oracle(definition, device.where, sizes), Scratch(device.where)
        before, inputs = (list(map(packed, oracle.inputs, spec.packings)) for _ in range(2))
        scratch.make_room(spec)
        fences = Fences()
        scratch.partials, scratch.arrivals, *outputs = map(
            fences.around, (scratch.partials, scratch.arrivals, *oracle.poisoned())
        )
        run = device.bind(spec, binary, [*map(settled, inputs), *outputs], oracle.sizes, scratch)
        try:
            run()
            complaint = oracle.complaint(outputs)
        except Error:
            raise
        except Exception as error:  # The interpreter runs the user's Python, and a GPU can fault.
            raise Error(f"{type(error).__name__}: {error}") from error
        if complaint:
            raise WrongAnswer(complaint)
        if not all(map(torch.equal, inputs, before)):
            raise WrongAnswer("it writes to an input")
        if not fences.are_whole:
            raise WrongAnswer("it writes outside its tensors")
        if scratch.arrivals.any():
            raise WrongAnswer("it does not set its arrival counters back to 0")


def _check_in_network(old: Package, new: Package, launch: Launch, device: Device) -> None:
    """Only here does it overlap with other kernels."""
    sizes = next(filter(launch.runs_at, probes(old.plan.symbols)), None)
    samples = network_inputs(old.plan.at(sizes))
    inputs = {name: ready(from_numpy(x), device.where) for name, x in samples.items()}
    expected, got = (
        {
            name: to_numpy(y)
            for name, y in Engine(p.plan, device, p.binaries).run(inputs, {}).items()
        }
        for p in (old, new)
    )
    limit = 2 * verify.tolerance_of(x.definition for x in old.plan.launches)
    if (error := verify.relative_error(got, expected)) > limit:
        raise WrongAnswer(f"it is right alone, but changes the network's outputs by {error:.2g}")


def _time_alone(launch: Launch, binary: Binary, device: Device) -> float:
    with torch.cuda.device(device.where):
        result = Bench(launch.definition, device).measure(launch.spec, binary, None, thorough=True)
    if result.outcome != "ok":
        raise WrongAnswer(result.message)
    return statistics.median(result.times_us)
