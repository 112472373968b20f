"""From schedules to a plan, and on to a package whose kernels all compile, fit and answer right."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace

from ansorlite.compiler.database import Choice, Database, taken_alternatives
from ansorlite.compiler.substitutes import first_working
from ansorlite.errors import WrongAnswer
from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Call, Program
from ansorlite.measure.checking import check_kernel
from ansorlite.measure.isolation import warm_up
from ansorlite.measure.repeats import MOST_SECONDS
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.launching import LaunchFlags
from ansorlite.plan.plan import Launch, Plan
from ansorlite.plan.target import Target
from ansorlite.runtime.archive import Package
from ansorlite.runtime.build import BuildError, build_all
from ansorlite.runtime.machine import Machine
from ansorlite.sketches.rounding import Rounding, roundings_of
from ansorlite.sketches.space import Candidate, Space

_RUNNERS_UP = 6
#: Updating this many nodes of a graph takes the host as long as writing the table of addresses.
_FEW_NODES = 3

#: How a kernel is printed for one call: its tf32 rounding, and the tensors that move.
Variant = tuple[Rounding, frozenset[str]]


def plan_of(program: Program, target: Target, choice: Choice) -> Plan:
    calls = program.calls_with(taken_alternatives(program, choice.candidates))
    libraries = {place for place, n in enumerate(calls) if choice.candidates[n].schedule.is_library}
    variants = _variants(program, list(calls.values()), libraries)
    launches = (
        _launch(call, choice.candidates[n].for_call(*variant), choice.flags[n])
        for (n, call), variant in zip(calls.items(), variants, strict=True)
    )
    unused = _buffers_of(program.calls + program.offered_calls) - _buffers_of(calls.values())
    unused -= set(program.inputs.values())
    buffers = {name: x for name, x in program.buffers.items() if name not in unused}
    constants = {name: x for name, x in program.constants.items() if name not in unused}
    ends = program.inputs, program.outputs
    plan = Plan(target, *ends, buffers, constants, tuple(launches), choice.tracks)
    return replace(plan, caches=program.caches, size_rules=program.size_rules)


def _buffers_of(calls: Iterable[Call]) -> set[str]:
    return {name for call in calls for name in call.inputs + call.outputs}


def _launch(call: Call, candidate: Candidate, flags: LaunchFlags) -> Launch:
    kernel = call.definition, candidate.schedule, candidate.spec
    buffers, names = (call.inputs, call.outputs), (call.label, call.nodes)
    return Launch(*kernel, *buffers, *names, call.bucket, flags, call.lookups)


def _variants(
    network: Program | Plan, calls: Sequence[Call] | Sequence[Launch], libraries: set[int]
) -> list[Variant]:
    """Kernels load the addresses of the caller's tensors, unless only a few kernels use those."""
    ends = {*network.inputs.values(), *network.outputs.values()}

    def moving(call: Call | Launch) -> frozenset[str]:
        tensors = call.definition.inputs + call.definition.outputs
        buffers = call.inputs + call.outputs
        return frozenset(x.name for x, name in zip(tensors, buffers, strict=True) if name in ends)

    indirect = list(map(moving, calls))
    is_worth_it = any(call.bucket for call in calls) or sum(map(bool, indirect)) > _FEW_NODES
    if libraries or not is_worth_it:
        indirect = [frozenset()] * len(calls)
    roundings = roundings_of(calls, set(network.outputs.values()), libraries)
    return list(zip(roundings, indirect, strict=True))


def _variants_in(plan: Plan) -> list[Variant]:
    return _variants(
        plan, plan.launches, {n for n, x in enumerate(plan.launches) if x.spec.library}
    )


def with_kernels(plan: Plan, change: Callable[[Launch], Candidate | None]) -> Plan:
    def change_launch(launch: Launch, variant: Variant) -> Launch:
        if (other := change(launch)) is None:
            return launch
        return replace(launch, schedule=other.schedule, spec=other.for_call(*variant).spec)

    return replace(plan, launches=tuple(map(change_launch, plan.launches, _variants_in(plan))))


def build_package(
    plan: Plan,
    machine: Machine,
    database: Database | None = None,
    binaries: Mapping[str, Binary] | None = None,
    *,
    checked: Container[str] = (),
    complaints: Mapping[str, str] = {},
    chained: bool = True,
    seconds: float = float("inf"),
) -> Package:
    """Build what `binaries` lacks and, on a GPU, check every kernel but those that are `checked`.

    One of `binaries` that the log vouches for is only run again and again, which for all kernels
    together takes about `seconds` at most. A kernel that fails is replaced, with a warning, as
    is one that an earlier check has `complaints` about.
    """
    if plan.target.interpreted:
        return Package(plan, {})
    database, given = database or Database(plan.target), dict(binaries or {})
    distinct = {launch.spec.digest: launch for launch in plan.launches}
    if any(digest not in checked for digest in distinct):
        warm_up(machine.device)
    missing = (launch.spec for digest, launch in distinct.items() if digest not in given)
    built = given | build_all(missing, plan.target.arch)
    each = min(seconds / max(len(distinct), 1), MOST_SECONDS)

    def complaint(definition: Definition, spec: KernelSpec) -> str | None:
        if spec.digest in complaints:  # A race need not show again.
            return complaints[spec.digest]
        if spec.digest not in built:
            built.update(build_all([spec], plan.target.arch))
        if isinstance(binary := built[spec.digest], BuildError):
            return str(binary)
        if (verdict := database.verdicts(definition).get(spec.digest)) in ("wrong", "crash"):
            return f"the log has it as {verdict!r}"
        if (misfit := binary.misfit(plan.target)) or spec.digest in checked or not machine.has_gpu:
            return misfit
        is_right = verdict == "ok" and spec.digest in given
        return check_kernel(
            machine.device, definition, spec, binary, is_right=is_right, seconds=each
        )

    def substitute(launch: Launch, variant: Variant, cause: str) -> Candidate:
        def works(candidate: Candidate) -> bool:
            spec = candidate.for_call(*variant).spec
            return spec != launch.spec and not complaint(launch.definition, spec)

        problem = f"the kernel for {launch.label or 'the task'} cannot be used: {cause}"
        space = Space(launch.definition, plan.target, chained=chained)
        found = first_working(
            space, itertools.islice(database.preferences(space), _RUNNERS_UP), works
        )
        if found is None:
            raise WrongAnswer(f"{problem}; nor can any other schedule that was tried")
        warnings.warn(f"{problem}; another schedule takes its place", stacklevel=3)
        return found

    variants = {x.spec.digest: v for x, v in zip(plan.launches, _variants_in(plan), strict=True)}
    substitutes = {
        digest: substitute(launch, variants[digest], cause)
        for digest, launch in distinct.items()
        if (cause := complaint(launch.definition, launch.spec))
    }
    plan = with_kernels(plan, lambda launch: substitutes.get(launch.spec.digest))
    used = {launch.spec.digest for launch in plan.launches}
    kept = {d: b for d, b in built.items() if d in used and isinstance(b, Binary)}
    return Package(plan, kept, plan.target.name if machine.has_gpu else None)
