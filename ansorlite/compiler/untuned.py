"""The schedule of a task that nobody has measured: the cost model's first choice."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from random import Random

from ansorlite.compiler.substitutes import first_working
from ansorlite.cost_model.climbing import hill_climb
from ansorlite.cost_model.examples import describe
from ansorlite.cost_model.model import CostModel
from ansorlite.cost_model.trained import shipped_model
from ansorlite.ir.definition import Definition, canonical
from ansorlite.ir.graph import Program
from ansorlite.ir.quantization import fields_in
from ansorlite.ir.tensor import placeholder
from ansorlite.plan.graph_branches import MOST_TRACKS, assign, critical_path
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import Target
from ansorlite.runtime.build import build_all, compile_with_triton
from ansorlite.sketches.space import Candidate, Space

_HARMLESS_BYTES = 64  # Of spills for each thread: a few addresses, and not a loop's operands.
#: Of a launch, this much can hide beside another; a longer one fills the GPU by itself. One that
#: joins branches loses its overlap. What is hidden must be that share of the network.
_MOST_HIDDEN_US, _JOIN_US, _LEAST_HIDDEN = 4.0, 2.0, 0.05


def first_choice(model: CostModel, space: Space, near: Iterable[Schedule] = ()) -> Candidate:
    """The analytical estimate alone is too rough to overrule the rules' defaults.

    `near` are the best schedules of similar tasks.
    """
    return next(_by_promise(model, space, near))


def _by_promise(model: CostModel, space: Space, near: Iterable[Schedule]) -> Iterator[Candidate]:
    """The first choice, and then all that a hill climb has seen, the best first."""
    # It has seen no step wait for another, and no weight being unpacked.
    if not model.is_trained or space.definition.earlier or _unpacks_weights(space.definition):
        yield space.candidate()
    random, starts = Random(space.definition.key), map(space.candidate, near)
    yield from (x.candidate for x in hill_climb(space, model, random, starts))


def _unpacks_weights(definition: Definition) -> bool:
    return any(fields_in(stage.reductions) for stage in definition.stages)


def leading_schedules(
    definition: Definition, target: Target, chained: bool, near: Iterable[Schedule], count: int
) -> list[Schedule]:
    """The first choice of the target's own cost model, and its runners-up."""
    found = _by_promise(CostModel.on(target), Space(definition, target, chained=chained), near)
    return [candidate.schedule for candidate in itertools.islice(found, count)]


def untuned_schedule(
    definition: Definition, target: Target, near: Iterable[Schedule], builds: bool
) -> Schedule:
    """A kernel's first choice inside a network. If it `builds`, the kernel cache gets that."""
    space = Space(definition, target, chained=True)
    guess = first_choice(CostModel.on(target), space, near)
    return (unless_it_spills(guess, space) if builds else guess).schedule


def untuned_tracks(model: CostModel, program: Program, candidates: Sequence[Candidate]) -> int:
    """As many graph branches as it can use, if they are predicted to pay, as for a detector.

    A network with ranges is judged at a middling size. A decoder has no such size, and gets one.
    """
    if program.symbols and not program.caches:
        probes = sorted(program.probes, key=lambda x: math.prod(x.values()))
        sizes = probes[len(probes) // 2]
        pairs = zip(program.calls, candidates, strict=True)
        candidates, program = [x for call, x in pairs if call.runs_at(sizes)], program.at(sizes)
    if not (model.is_trained and candidates) or program.highest_sizes:
        return 1
    distinct = list(dict.fromkeys(candidates))
    predicted = model.predict_us([describe(candidate.nest) for candidate in distinct])
    time_of = dict(zip(distinct, predicted.tolist(), strict=True))
    times = [time_of[candidate] for candidate in candidates]
    hideable = [min(time, _MOST_HIDDEN_US) for time in times]
    slots = assign(((call.inputs, call.outputs) for call in program.calls), MOST_TRACKS)
    hidden = sum(hideable) - critical_path(slots, hideable, _JOIN_US)
    return 1 + max(slot.track for slot in slots) if hidden > _LEAST_HIDDEN * sum(times) else 1


def load_compiler() -> None:
    """What a new process needs before its first `untuned_schedule`, and takes a second to load."""
    import triton  # noqa: F401

    shipped_model()


def warm_up_compiler(target: Target) -> None:
    """Also get Triton's first build behind it, which takes most of a second more than others."""
    load_compiler()
    x = placeholder([16], "float32")
    compile_with_triton(Space(canonical([x], [x + 1]), target).candidate().spec, target.arch)


def unless_it_spills(
    guess: Candidate,
    space: Space,
    build: Callable[[list[KernelSpec]], Mapping[str, object]] | None = None,
) -> Candidate:
    """The guess, or the default schedule if the guess spills registers or does not fit.

    Spills slow a kernel manyfold, and only the compiler knows of them. If neither fits, this gives
    a schedule that does.

    `build` gives binaries by digest. Without it, this process compiles.
    """
    build = build or partial(build_all, arch=space.target.arch)

    def spilled_bytes(candidate: Candidate) -> float:
        built = build([candidate.spec]).get(candidate.spec.digest)
        if not isinstance(built, Binary) or built.misfit(space.target):
            return math.inf
        return built.spilled_bytes

    if (amount := spilled_bytes(guess)) <= _HARMLESS_BYTES:
        return guess
    if amount < (of_default := spilled_bytes(default := space.candidate())):
        return guess
    if math.isfinite(of_default):
        return default
    return first_working(space, (), lambda x: math.isfinite(spilled_bytes(x))) or default
