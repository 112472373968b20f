"""Making a saved model fit to run on the GPU that it is loaded on."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ansorlite.compiler.assembly import build_package, with_kernels
from ansorlite.errors import quantity
from ansorlite.ir.definition import Definition
from ansorlite.plan.plan import Launch, Plan
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import Target
from ansorlite.runtime.archive import KERNEL_REVISION, Package
from ansorlite.runtime.machine import Machine
from ansorlite.sketches.space import Candidate, Space, is_own


def rebuild_for(machine: Machine, package: Package, name: str) -> Package:
    """Print again what cannot run there or is outdated, and check what was not checked there."""
    plan, target = package.plan, machine.target
    if plan.target.interpreted or plan.target.arch != target.arch:
        has_edits = any("edited" in x.schedule.knobs for x in plan.launches)
        warnings.warn(
            f"{name} was built for {plan.target.name}; rebuilding it for {target.name}"
            + ", with generated kernels in place of the edited ones" * has_edits,
            stacklevel=4,
        )
        return build_package(print_for(plan, target), machine)
    if package.revision < KERNEL_REVISION:
        package = renew_kernels(package, name)
    checked = package.binaries if package.is_checked_for(target) else ()
    plan = replace(package.plan, target=target)
    return build_package(plan, machine, binaries=package.binaries, checked=checked)


def print_for(plan: Plan, target: Target) -> Plan:
    """The plan for another GPU, with the nearest schedules that are legal there."""
    candidate, is_plain = _printer(target), plan.target.interpreted
    printed = with_kernels(
        plan, lambda x: candidate(x.definition, None if is_plain else x.schedule)
    )
    return replace(printed, target=target)


def renew_kernels(package: Package, name: str) -> Package:
    """Print each schedule's kernel again, and keep the binaries of unchanged ones.

    Edits and users' rules cannot be printed again. They are compiled again, which refuses a race.
    """
    plan, candidate = package.plan, _printer(package.plan.target)

    def is_written(launch: Launch) -> bool:
        return is_own(launch.schedule) or "edited" in launch.schedule.knobs

    renewed = with_kernels(
        plan,
        lambda x: None if is_written(x) or x.spec.library else candidate(x.definition, x.schedule),
    )
    digests = {x.spec.digest for x in renewed.launches}
    if outdated := {x.spec.digest for x in plan.launches} - digests:
        warnings.warn(
            f"{name} has {quantity(len(outdated), 'outdated kernel')}, now replaced by safe code; "
            "save it again, and it will load at once",
            stacklevel=5,
        )
    kept = digests - {x.spec.digest for x in renewed.launches if is_written(x)}
    binaries = {digest: binary for digest, binary in package.binaries.items() if digest in kept}
    return Package(renewed, binaries, package.checked_on)


def _printer(target: Target) -> Callable[[Definition, Schedule | None], Candidate]:
    @cache
    def candidate(definition: Definition, schedule: Schedule | None) -> Candidate:
        return Space(definition, target, chained=True).candidate(schedule)

    return candidate
