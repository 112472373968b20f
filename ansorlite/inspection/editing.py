"""Putting a kernel that a user has edited into a network."""

from __future__ import annotations

import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ansorlite.compiler.assembly import build_package
from ansorlite.errors import Error, WrongAnswer
from ansorlite.inspection.exporting import read_exported
from ansorlite.ir.definition import Definition
from ansorlite.ir.extents import sizes_to_check
from ansorlite.measure.bench import Bench
from ansorlite.measure.checking import HANG_SECONDS
from ansorlite.measure.guard_bands import guarded_memory
from ansorlite.measure.isolation import call_isolated
from ansorlite.measure.oracle import Oracle
from ansorlite.measure.repeats import find_race
from ansorlite.measure.samples import network_inputs
from ansorlite.measure.tolerances import relative_error, tolerance_of
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.plan import Launch
from ansorlite.runtime.archive import Package
from ansorlite.runtime.build import build
from ansorlite.runtime.device import Device
from ansorlite.runtime.executables import Planned
from ansorlite.runtime.tensors import pack_weight, wait_until_written


def with_kernel(planned: Planned, number: int, path: Path) -> tuple[Planned, float | None]:
    """Replace launch `number` by the file's kernel. On a GPU, also time that kernel alone."""
    package, machine = planned.package, planned.machine
    plan, launches = package.plan, package.plan.launches
    if type(number) is not int or number not in range(len(launches)):
        raise Error(f"the launches are numbered 0 to {len(launches) - 1}, not {number!r}")
    old = launches[number]
    spec = read_exported(path, old)
    schedule = old.schedule if spec == old.spec else old.schedule.changed(edited=True)
    new = replace(old, schedule=schedule, spec=spec)
    changed = replace(plan, launches=(*launches[:number], new, *launches[number + 1 :]))
    try:
        binary = _build_edit(spec, package)
        known = {**package.binaries, spec.digest: binary} if package.binaries else {}
        binaries = {x.spec.digest: b for x in changed.launches if (b := known.get(x.spec.digest))}
        checked_on = package.checked_on if machine.has_gpu else None
        build = None if binaries else partial(build_package, changed, machine)
        result = Planned(Package(changed, binaries, checked_on, package.revision), machine, build)
        arguments = new.definition, spec, binary
        latency_us = call_isolated(
            machine.device, _check_and_time, *arguments, seconds=HANG_SECONDS
        )
        if machine.has_gpu:
            _check_in_network(planned, result, new)
        return result, latency_us
    except Error as error:
        raise type(error)(f"the kernel in {path} is refused: {error}") from error


def _build_edit(spec: KernelSpec, package: Package) -> Binary | None:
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
    for sizes in sizes_to_check(definition):
        oracle = Oracle(definition, device.where, sizes)
        before, inputs = (list(map(pack_weight, oracle.inputs, spec.packings)) for _ in range(2))
        outputs, scratch, guard_bands = guarded_memory(spec, oracle.poisoned_outputs(), device)
        run = device.bind(
            spec, binary, [*map(wait_until_written, inputs), *outputs], oracle.sizes, scratch
        )
        try:
            run()
            complaint = oracle.complaint(outputs)
        except (Error, torch.AcceleratorError):
            raise
        except Exception as error:  # The interpreter runs the user's Python.
            raise Error(f"{type(error).__name__}: {error}") from error
        if complaint:
            raise WrongAnswer(complaint)
        if not all(map(torch.equal, inputs, before)):
            raise WrongAnswer("it writes to an input")
        if not guard_bands.are_intact:
            raise WrongAnswer("it writes outside its tensors")
        if scratch.arrivals.any():
            raise WrongAnswer("it does not set its arrival counters back to 0")


def _check_and_time(
    device: Device, definition: Definition, spec: KernelSpec, binary: Binary | None
) -> float | None:
    _check(definition, spec, binary, device)
    if device.where.type != "cuda" or binary is None:
        return None
    if race := find_race(definition, spec, binary, device):
        raise WrongAnswer(race)
    result = Bench(definition, device).measure(spec, binary, None, thorough=True)
    if result.outcome != "ok":
        raise WrongAnswer(result.message)
    return statistics.median(result.times_us)


def _check_in_network(old: Planned, new: Planned, launch: Launch) -> None:
    """Check an edited kernel inside the network, where it overlaps with others (PDL)."""
    plan = old.package.plan
    rules = plan.size_rules
    sizes = next(filter(launch.runs_at, rules.probes(plan.symbols)), rules.highest(plan.symbols))
    samples = rules.with_readings(network_inputs(plan.at(sizes)), sizes)
    limit = 2 * tolerance_of(x.definition for x in plan.launches)
    if (error := relative_error(new.run_once(samples), old.run_once(samples))) > limit:
        raise WrongAnswer(f"it is right alone, but changes the network's outputs by {error:.2g}")
