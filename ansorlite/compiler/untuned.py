"""The schedule of a task that nobody has measured: the cost model's first choice."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from random import Random

from ansorlite.cost_model.climbing import hill_climb
from ansorlite.cost_model.model import CostModel
from ansorlite.cost_model.trained import shipped_model
from ansorlite.ir.definition import Definition
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.plan.schedule import Answer, Schedule
from ansorlite.plan.target import Target
from ansorlite.runtime.build import build_all
from ansorlite.sketches.space import Candidate, Space

_HARMLESS_BYTES = 64  # Of spills for each thread: a few addresses, and not a loop's operands.
#: By operand type. The model knows these knobs from 16-bit products, where they are harmless.
#: With wider operands, weights in the other order are transposed at every step, and without tensor
#: cores a deep block spills.
_RULES_KNOW_BEST = {
    "tf32": ("weights_along_k",),
    "float32": ("weights_along_k", "block_k", "block_k2"),
}


def first_choice(model: CostModel, space: Space, near: Iterable[Schedule] = ()) -> Candidate:
    """The analytical estimate alone is too rough to overrule the rules' defaults.

    `near` are the best schedules of similar tasks.
    """
    if not model.is_trained or space.definition.earlier:  # It has seen no step wait for another.
        return space.candidate()
    random, starts = Random(space.definition.key), map(space.candidate, near)
    return hill_climb(space, model, random, starts, _fixed_knobs(space))[0].candidate


def untuned_schedule(
    definition: Definition, target: Target, near: Iterable[Schedule], builds: bool
) -> Schedule:
    """A kernel's first choice inside a network. If it `builds`, the kernel cache gets that."""
    space = Space(definition, target, chained=True)
    guess = first_choice(CostModel.on(target), space, near)
    return (unless_it_spills(guess, space) if builds else guess).schedule


def load_compiler() -> None:
    """What a new process needs before its first `untuned_schedule`, and takes a second to load."""
    import triton  # noqa: F401

    shipped_model()


def _fixed_knobs(space: Space) -> dict[str, Answer]:
    default = space.candidate()
    types = {space.definition.operand_type(total.dtype) for total in default.nest.sweeps}
    knobs = {knob for dtype in types for knob in _RULES_KNOW_BEST.get(dtype, ())}
    return {knob: answer for knob, answer in default.schedule.answers if knob in knobs}


def unless_it_spills(
    guess: Candidate,
    space: Space,
    build: Callable[[list[KernelSpec]], Mapping[str, object]] | None = None,
) -> Candidate:
    """The guess, or the default schedule if the guess spills registers.

    Spills slow a kernel manyfold, and only the compiler knows of them.

    `build` gives binaries by digest. Without it, this process compiles.
    """
    build = build or partial(build_all, arch=space.target.arch)

    def spilled_bytes(candidate: Candidate) -> float:
        built = build([candidate.spec]).get(candidate.spec.digest)
        return built.spilled_bytes if isinstance(built, Binary) else math.inf

    if (amount := spilled_bytes(guess)) <= _HARMLESS_BYTES:
        return guess
    return guess if amount < spilled_bytes(space.candidate()) else space.candidate()
