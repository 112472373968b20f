"""The schedules that a definition can have on a target: its sketches, and their knobs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random
from weakref import WeakValueDictionary

from ansorlite.errors import Error, expect
from ansorlite.ir.definition import Definition
from ansorlite.ir.structure import span
from ansorlite.plan.kernel import KernelSpec
from ansorlite.plan.schedule import Answer, Schedule
from ansorlite.plan.target import Target
from ansorlite.sketches.choices import Choices
from ansorlite.sketches.lowering import lower
from ansorlite.sketches.nest import Nest
from ansorlite.sketches.normalise import initial_nest
from ansorlite.sketches.printer import print_kernel
from ansorlite.sketches.rounding import Rounding
from ansorlite.sketches.rules.chain import contract_chain, first_product
from ansorlite.sketches.rules.contract import main_product
from ansorlite.sketches.rules.expand import expand_each_tap, expanded_channels
from ansorlite.sketches.rules.flash_attention import stream_softmax, streamed_form
from ansorlite.sketches.rules.groups import narrow_groups, share_groups
from ansorlite.sketches.rules.launch import launch
from ansorlite.sketches.rules.map import map_elements
from ansorlite.sketches.rules.moments import has_moments, share_block
from ansorlite.sketches.rules.pair import pair_products
from ansorlite.sketches.rules.patch import contract_patches, has_patches
from ansorlite.sketches.rules.persist import persist
from ansorlite.sketches.rules.pieces import contract_stretched, cut_depths
from ansorlite.sketches.rules.recurrence import (
    contract_gates,
    launch_steps,
    one_step,
    recurrent_sketches,
)
from ansorlite.sketches.rules.reduce import reduce_blocks
from ansorlite.sketches.rules.reuse import has_wide_window, reuse_loads, slide_window
from ansorlite.sketches.rules.split_k import split_reduction
from ansorlite.sketches.rules.stream_weights import stream_weights
from ansorlite.sketches.rules.summaries import contract_summarised, summaries
from ansorlite.sketches.rules.transfers import choose_transfers
from ansorlite.sketches.vendor import library_kernels

Rule = Callable[[Nest, Choices], Nest]
#: A user's rule makes a sketch of its own, and gives None for a task that it does not suit.
OwnRule = Callable[[Nest, Choices], Nest | None]
_OWN = "rule:"

#: A sketch is a sequence of rules.
SKETCHES: dict[str, tuple[Rule, ...]] = {
    "map": (map_elements, launch),
    "reduce": (map_elements, stream_weights, reduce_blocks, reuse_loads, split_reduction, launch),
    "window": (slide_window, launch),
    "contract": (
        contract_stretched,
        cut_depths,
        pair_products,
        reduce_blocks,
        split_reduction,
        persist,
        choose_transfers,
        launch,
    ),
    "patch": (contract_patches, reduce_blocks, split_reduction, persist, choose_transfers, launch),
    "summaries": (contract_summarised, persist, choose_transfers, launch),
    "chain": (contract_chain, cut_depths, reduce_blocks, persist, choose_transfers, launch),
    "expand": (expand_each_tap, launch),
    "moments": (share_block, launch),
    "groups": (share_groups, reduce_blocks, choose_transfers, launch),
    "stream": (stream_softmax, cut_depths, reduce_blocks, choose_transfers, launch),
    "step_contract": (one_step, contract_gates, launch_steps),
    "step_reduce": (one_step, map_elements, stream_weights, reduce_blocks, launch_steps),
}

_OF_THE_LAUNCH = "warps", "stages", "overlap", "prefetch", "early_loads", "rounding", "indirect"
_SKINNY = 8  # With a side this short, a dot is mostly padding, and plain sums may win.


def sketches_for(nest: Nest) -> tuple[str, ...]:
    """The sketches that suit a nest, the default first."""
    if nest.definition.earlier:
        return recurrent_sketches(nest)
    if not nest.outermost:
        return ("map",)
    if nest.run > 1:
        return ("contract",)
    if summaries(nest):
        return ("summaries",)
    if first_product(nest) is not None:  # Fusion makes these two only where they pay.
        return ("chain",) if nest.chained else ("chain", "contract")
    if expanded_channels(nest):
        return ("expand",) if nest.chained else ("expand", "reduce")
    if has_moments(nest):
        return "moments", "reduce"
    if streamed := streamed_form(nest.outermost, nest.axes):
        return ("stream",) if streamed.queries or nest.definition.symbols else ("stream", "reduce")
    if product := main_product(nest.outermost, nest.axes):
        total, rows, columns = product
        skinny = min(span(rows), span(columns), span(total.axes)) <= _SKINNY
        own = ("groups",) * bool(narrow_groups(nest)) + ("patch",) * has_patches(nest)
        return *own, "contract", *["reduce"] * skinny
    return ("window", "reduce") if has_wide_window(nest) else ("reduce",)


def built_in(nest: Nest, choose: Choices, *, split: bool = True) -> Nest:
    """The default sketch, up to its launch settings. `split` lets programs share a reduction."""
    for rule in SKETCHES[sketches_for(nest)[0]][:-1]:
        if split or rule is not split_reduction:
            nest = rule(nest, choose)
    return nest


def is_own(schedule: Schedule) -> bool:
    """Whether a user's rule made it."""
    return schedule.sketch.startswith(_OWN)


def by_sketch(rules: Sequence[OwnRule]) -> dict[str, OwnRule]:
    expect("rules", rules, list | tuple, "a list of functions")
    if not all(callable(rule) and getattr(rule, "__name__", "").isidentifier() for rule in rules):
        raise Error("each rule must be a function with a name, by which logs will know it")
    if len(named := {_OWN + rule.__name__: rule for rule in rules}) < len(rules):
        raise Error("two rules have the same name")
    return named


def warn_of_missing_rule(schedule: Schedule) -> None:
    warnings.warn(
        f"the rule {schedule.sketch.removeprefix(_OWN)!r} made some of these schedules, but is "
        "not among the rules given; built-in ones take their place",
        stacklevel=2,
    )


@dataclass(frozen=True, eq=False)
class Candidate:
    """A schedule with a legal answer for every knob that it has, and the nest that it gives."""

    schedule: Schedule
    options: Mapping[str, tuple[Answer, ...]]
    nest: Nest

    @cached_property
    def spec(self) -> KernelSpec:
        return print_kernel(*map(lower, [self.nest, *map(self._follow, self.nest.siblings)]))

    def _follow(self, sibling: Nest) -> Nest:
        """A sibling gets the nearest legal answers to the first output's, and its launch."""
        suited, sketch = sketches_for(sibling), self.schedule.sketch
        choose = Choices(self.schedule.knobs if sketch in suited else {})
        for rule in SKETCHES[sketch if sketch in suited else suited[0]][:-1]:
            sibling = rule(sibling, choose)
        return sibling.but(**{name: getattr(self.nest, name) for name in _OF_THE_LAUNCH})

    @property
    def source(self) -> str:
        return self.spec.source

    def for_call(self, rounding: Rounding, indirect: frozenset[str] = frozenset()) -> Candidate:
        """This candidate for one call, with that call's tf32 rounding and moving tensors."""
        key = rounding, indirect
        if key == (self.nest.rounding, self.nest.indirect) or self.schedule.is_library:
            return self
        if key not in self._variants:
            nest = self.nest.but(rounding=rounding, indirect=indirect)
            self._variants[key] = Candidate(self.schedule, self.options, nest)
        return self._variants[key]

    @cached_property
    def _variants(self) -> dict[object, Candidate]:
        return {}

    def alternatives(self, knob: str) -> list[Answer]:
        """A knob's other values: the two beside it if they are ordered, or else all."""
        options, answer = self.options[knob], self.schedule.knobs[knob]
        place = options.index(answer)
        near = options[max(place - 1, 0) : place + 2] if type(answer) is int else options
        return [option for option in near if option != answer]

    def neighbours(self, knobs: Iterable[str] | None = None) -> list[Schedule]:
        """The schedules that differ from this one in one knob: of `knobs`, or by default any."""
        return [
            self.schedule.changed(**{knob: value})
            for knob in (self.options if knobs is None else knobs)
            if knob in self.options
            for value in self.alternatives(knob)
        ]


@dataclass(frozen=True, eq=False)
class _Library(Candidate):
    """A vendor baseline: a cuBLAS or cuDNN call. It has no knobs, and the task's default nest."""

    made: KernelSpec

    @cached_property
    def spec(self) -> KernelSpec:
        return self.made


class Space:
    def __init__(
        self,
        definition: Definition,
        target: Target,
        *,
        chained: bool = False,
        rules: Sequence[OwnRule] = (),
    ) -> None:
        """`chained` says that the kernel will run inside a network."""
        self.definition, self.target, self.rules = definition, target, rules
        self._start = initial_nest(definition, target, chained)
        is_ordinary = not definition.earlier and self._start.run == 1
        self._own = {
            sketch: rule
            for sketch, rule in by_sketch(rules).items()
            if is_ordinary and rule(self._start, Choices({})) is not None
        }
        self.sketches = (*sketches_for(self._start), *self._own)
        #: A candidate that anyone still holds need not be printed again.
        self._held = WeakValueDictionary[Schedule, Candidate]()

    @cached_property
    def libraries(self) -> dict[str, Candidate]:
        """What cuBLAS and cuDNN offer. No search draws these."""
        specs = () if self.definition.earlier else library_kernels(self._start).items()
        return {n: _Library(Schedule(n), {}, self.candidate().nest, spec) for n, spec in specs}

    def lacks_rule(self, schedule: Schedule) -> bool:
        return is_own(schedule) and schedule.sketch not in self._own

    def defaults(self) -> list[Candidate]:
        """The default schedule, and that of each of the user's rules."""
        return [self.candidate(), *(self.candidate(Schedule(sketch)) for sketch in self._own)]

    def candidate(
        self, schedule: Schedule | None = None, random: Random | None = None
    ) -> Candidate:
        """The nearest legal schedule. Knobs without an answer are drawn, or take their defaults."""
        expect("schedule", schedule, Schedule | None, "a candidate's schedule")
        if schedule and schedule.is_library and schedule.sketch in self.libraries:
            return self.libraries[schedule.sketch]
        if schedule and random is None and (held := self._held.get(schedule)):
            return held
        if schedule and self.lacks_rule(schedule):
            warn_of_missing_rule(schedule)
            schedule = None
        sketch = schedule.sketch if schedule else None
        if sketch not in self.sketches:
            sketch = random.choice(self.sketches) if random else self.sketches[0]
        choose, nest = Choices(schedule.knobs if schedule else {}, random), self._start
        if sketch in self._own:
            nest = _by_own_rule(self._own[sketch], nest, choose)
        for rule in SKETCHES.get(str(sketch), (reduce_blocks, launch)):
            nest = rule(nest, choose)
        made = Candidate(Schedule.of(str(sketch), choose.answers), choose.options, nest)
        return self._held.setdefault(made.schedule, made)

    def sample(self, random: Random) -> Candidate:
        return self.candidate(None, random)


def _by_own_rule(rule: OwnRule, start: Nest, choose: Choices) -> Nest:
    """A rule may decline under some answers. Those then get the built-in sketch."""
    nest = rule(start, choose) or built_in(start, choose)
    if not isinstance(nest, Nest) or len(nest.tiles) < 2:
        raise Error(f"the rule {rule.__name__} must give None, or a nest with rows and columns")
    return nest
