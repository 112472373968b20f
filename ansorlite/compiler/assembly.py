"""From schedules to a package whose kernels all compile, fit and, on a GPU, answer right."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random

import torch

from ansorlite.compiler.choosing import fused_calls, preferences, verdicts
from ansorlite.compiler.machine import Machine
from ansorlite.errors import Error, WrongAnswer
from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Call, Program
from ansorlite.measure.bench import Bench
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.log import Log
from ansorlite.plan.plan import If, Launch, Plan, Step
from ansorlite.plan.target import Target
from ansorlite.runtime.archive import Package
from ansorlite.runtime.build import BuildError, build_all
from ansorlite.sketches.space import Candidate, Space

_SUBSTITUTES = 12


class NoRoomToCheck(Error):
    """The GPU's memory cannot hold a kernel's right answers."""


def spaces_of(program: Program, target: Target) -> dict[Definition, Space]:
    return {definition: Space(definition, target, chained=True) for definition in program.weights}


def plan_of(
    program: Program,
    target: Target,
    chosen: Sequence[Candidate],
    tracks: int = 1,
    spaced: Container[int] = (),
) -> Plan:
    calls = dict(enumerate(program.calls))
    for number in fused_calls(program, chosen):
        fusion = program.fusions[number]
        nodes = dict.fromkeys(calls.pop(fusion.producer).nodes + calls[number].nodes)
        calls[number] = replace(fusion.call, nodes=tuple(nodes))
    steps = tuple(_launch(call, chosen[n], n in spaced) for n, call in calls.items())
    ends = program.inputs, program.outputs
    return Plan(target, *ends, program.buffers, program.constants, steps, tracks)


def _launch(call: Call, candidate: Candidate, spaced: bool) -> Launch:
    kernel = call.definition, candidate.schedule, candidate.spec
    return Launch(*kernel, call.inputs, call.outputs, call.label, call.nodes, call.bucket, spaced)


def with_kernels(plan: Plan, change: Callable[[Launch], Candidate | None]) -> Plan:
    def changed(step: Step) -> Step:
        if isinstance(step, If):
            then, otherwise = (tuple(map(changed, arm)) for arm in (step.then, step.otherwise))
            return If(step.condition, then, otherwise)
        other = change(step)
        return step if other is None else replace(step, schedule=other.schedule, spec=other.spec)

    return replace(plan, steps=tuple(map(changed, plan.steps)))


def retargeted(plan: Plan, target: Target) -> Plan:
    """The plan printed again for another GPU, with the nearest schedules that are legal there."""
    candidates = {
        (definition, schedule): Space(definition, target, chained=True).candidate(
            None if plan.target.interpreted else schedule
        )
        for definition, schedule in {(x.definition, x.schedule) for x in plan.launches}
    }
    printed = with_kernels(plan, lambda launch: candidates[launch.definition, launch.schedule])
    return replace(printed, target=target)


def assemble(
    plan: Plan,
    machine: Machine,
    log: Log | None = None,
    binaries: Mapping[str, Binary] | None = None,
    *,
    chained: bool = True,
) -> Package:
    """Build what `binaries` lacks. On a GPU, check all but those of them that the log vouches for.

    A kernel that fails is replaced, with a warning.
    """
    if plan.target.interpreted:
        return Package(plan, {})
    known, given = log or Log(), dict(binaries or {})
    missing = (x.spec for x in plan.launches if x.spec.digest not in given)
    built = given | build_all(missing, plan.target.arch)
    substitutes: dict[str, Candidate] = {}

    def complaint(definition: Definition, spec: KernelSpec) -> str | None:
        if spec.digest not in built:
            built.update(build_all([spec], plan.target.arch))
        binary = built[spec.digest]
        if isinstance(binary, BuildError):
            return str(binary)
        verdict = verdicts(known, definition, plan.target).get(spec.digest)
        if verdict in ("wrong", "crash"):
            return f"the log has it as {verdict!r}"
        is_vouched = verdict == "ok" and spec.digest in given
        if (misfit := binary.misfit(plan.target)) or is_vouched or not machine.has_gpu:
            return misfit
        try:
            return Bench(definition, machine.device).check(spec, binary)
        except torch.OutOfMemoryError as error:
            shapes = ", ".join(str(list(y.shape)) for y in definition.outputs)
            raise NoRoomToCheck(
                f"the GPU has too little free memory to check the kernel that computes {shapes}; "
                "that takes about three times the size that its tensors would have in fp32"
            ) from error

    for launch in {launch.spec.digest: launch for launch in plan.launches}.values():
        if cause := complaint(launch.definition, launch.spec):
            problem = f"the kernel for {launch.label or 'the task'} cannot be used: {cause}"
            others = _others(known, Space(launch.definition, plan.target, chained=chained))
            working = (c for c in others if not complaint(launch.definition, c.spec))
            if (substitute := next(working, None)) is None:
                raise WrongAnswer(f"{problem}; nor can {_SUBSTITUTES} other schedules")
            warnings.warn(f"{problem}; another schedule takes its place", stacklevel=2)
            substitutes[launch.spec.digest] = substitute
    plan = with_kernels(plan, lambda launch: substitutes.get(launch.spec.digest))
    used = {launch.spec.digest for launch in plan.launches}
    kept = {d: b for d, b in built.items() if d in used and isinstance(b, Binary)}
    return Package(plan, kept, plan.target.name if machine.has_gpu else None)


def _others(log: Log, space: Space) -> Iterator[Candidate]:
    random = Random(0)
    drawn = (space.sample(random) for _ in itertools.count())
    preferred = itertools.islice(preferences(log, space), _SUBSTITUTES // 2)
    return itertools.islice(itertools.chain(preferred, drawn), _SUBSTITUTES)
