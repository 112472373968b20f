"""All steps of a counted loop at once.

The body is lowered once, with a symbol for the step's number and one for each size that data decide
in a step. Its stages then gain a leading dimension. If it carries states, they become a recurrence.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ansorlite.errors import Error
from ansorlite.frontend.assumptions import Assumptions, Reimport
from ansorlite.frontend.folding import Undecided
from ansorlite.frontend.late_values import size_from
from ansorlite.frontend.limits import MOST_ELEMENTS, TooLarge
from ansorlite.frontend.sizes import tensor_of_sizes
from ansorlite.ir import scalars
from ansorlite.ir.checks import BoundsCheck, bounds_check
from ansorlite.ir.expr import (
    Expr,
    Load,
    Loaded,
    Reduce,
    all_of,
    apply,
    as_index,
    cast,
    const,
    less,
    position,
    reduction,
)
from ansorlite.ir.index import Axis, Div, Ix, Mod, Symbol, highest, larger_of, symbols_in
from ansorlite.ir.node import Visit, rewriter
from ansorlite.ir.recurrence import Earlier, recur
from ansorlite.ir.tensor import Tensor, compute, materialize, placeholder, topological

#: Elements of one stage over all steps. A loop may be there to save memory.
_MOST_STORED = 1 << 28
#: A reduction with no higher bound runs over all of that, which saves a wait for its longest.
_SHORT = 256
_MOST_STAGES = 48  # In the one kernel of a recurrence.


class NotAtOnce(Undecided):
    """The steps of a loop must be taken one by one."""


@dataclass(frozen=True)
class Rows:
    """What each step gave, along a first dimension."""

    #: If one dimension varies, it has its bound here: read such a tensor only by its formula.
    tensor: Tensor
    #: That dimension of a step's tensor, and its size in each step.
    dim: int = 0
    lengths: Tensor | None = None


class Steps:
    def __init__(self, assumed: Assumptions, count: Ix, *, pads: bool = False) -> None:
        """If it `pads`, a stage whose size varies is one of its bound. Otherwise it is inlined."""
        self._assumed, self.count, self._pads = assumed, count, pads
        self.symbol = Symbol(f"_step{next(assumed.serial)}", 0, max(highest(count) - 1, 1))
        self.number = tensor_of_sizes([self.symbol.index], [])
        #: Each size that data decide in a step, with its value.
        self.sizes: dict[Symbol, Tensor] = {}
        #: What stands for each stage that differs between steps; None for one that does not.
        self._lifted: dict[Tensor, Tensor | None] = {}
        self._bounds: dict[Ix, Ix] = {}

    @contextmanager
    def lowering(self) -> Iterator[None]:
        """Raises `NotAtOnce` if the body needs to know more of a step than that it is taken."""
        assumed = self._assumed
        before, watch, was_in_loop = assumed.case, assumed.watch, assumed.is_in_loop
        inside = assumed.case = before.given(self.count - 1 - self.symbol.index)
        assumed.step_sizes, assumed.watch, assumed.is_in_loop = self.sizes, lambda *_: None, True
        selections = assumed.selections
        assumed.pads_steps, assumed.selections = self._pads, dict(selections)
        try:
            yield
            demands = [fact for fact in assumed.case.facts if fact not in inside.facts]
            if self.varies(*demands):
                raise NotAtOnce("a step demands something of its own sizes")
            before = before.given(*demands)
        except TooLarge:
            raise
        except Reimport:
            raise NotAtOnce("what a step of the loop does depends on its sizes") from None
        except Error as error:
            raise NotAtOnce(str(error)) from error
        finally:
            assumed.case, assumed.watch, assumed.selections = before, watch, selections
            assumed.step_sizes, assumed.is_in_loop, assumed.pads_steps = None, was_in_loop, False

    def varies(self, *nodes: Any) -> bool:
        return any(x is self.symbol or x in self.sizes for x in symbols_in(*nodes))

    def rows(self, y: Tensor) -> Rows:
        if (lifted := self._lift(y)) is None:
            lifted = compute([self.count, *y.shape], lambda _, *i: y[i])
        match [dim for dim, extent in enumerate(y.shape) if self.varies(extent)]:
            case []:
                return Rows(lifted)
            case [dim]:
                return Rows(lifted, dim, self._in_each_step(y.shape[dim]))
        raise NotAtOnce("several dimensions of a result differ between steps")

    def only_step(self, y: Tensor) -> Tensor:
        """The result of the one step that there is, padded to its bounds."""
        lifted = self._lift(y)
        return y if lifted is None else compute(lifted.shape[1:], lambda *i: lifted[(0, *i)])

    def last_states(
        self, initial: Sequence[Tensor], before: Sequence[Tensor], after: Sequence[Tensor]
    ) -> list[Tensor]:
        """Take the steps as a recurrence. The body made `after` from the placeholders `before`."""
        stages = _stages_reading(before, after)
        if len({x.shape for x in (*initial, *after)}) > 1 or any(
            x.dtype != y.dtype for x, y in zip(initial, after, strict=True)
        ):
            raise NotAtOnce("the states differ in shape")
        is_large = sum(not x.is_view for x in stages) > _MOST_STAGES or _nests_reductions(stages)
        if is_large or any(x.kept or self.varies(x.shape) for x in stages):
            raise NotAtOnce("a step is more than one kernel")
        if not set(before) <= {x for stage in stages for x in stage.sources}:
            raise NotAtOnce("a state is never read")
        if _stages_reading(before, list(self.sizes.values())):
            raise NotAtOnce("a size depends on a state")

        def step(*states: Tensor) -> list[Tensor]:
            inner = dict(zip(before, states, strict=True))
            for stage in stages:
                inner[stage] = self._with_steps(stage, inner)
            if not all(y in inner for y in after):
                raise NotAtOnce("a state does not follow from the states")
            return [inner[y] for y in after]

        for source in {x for stage in stages for x in stage.sources}.difference(stages, before):
            lifted = self._lift(source)
            if lifted is not None and not lifted.is_view and not self.varies(source.shape):
                self._lifted[source] = materialize(lifted)  # It is computed for all steps first.
        histories = recur(self.count, initial, step, narrows_first=False)
        for shift, tensors in enumerate((before, after)):
            for x, history in zip(tensors, histories, strict=True):
                self._lifted[x] = compute(
                    [self.count, *x.shape], lambda t, *i, h=history, n=shift: h[(t + n, *i)]
                )
        return [compute(x.shape[1:], lambda *i, x=x: x[(self.count, *i)]) for x in histories]

    def _lift(self, tensor: Tensor) -> Tensor | None:
        def is_done(x: Tensor) -> bool:
            return x in self._lifted or x.age < self.number.age

        for stage in topological([tensor], stop=is_done):
            if isinstance(stage, Earlier):
                raise NotAtOnce("a step has a recurrence of its own")
            if not is_done(stage):
                differs = any(self._lifted.get(x) is not None for x in stage.sources)
                differs = differs or self.varies(stage.shape, stage.body)
                self._lifted[stage] = self._with_steps(stage) if differs else None
        return self._lifted.get(tensor)

    def _with_steps(self, stage: Tensor, inner: Mapping[Tensor, Tensor] | None = None) -> Tensor:
        """The stage for all steps. Those in `inner` are inside a recurrence, where it lies too."""
        shift = int(inner is not None)
        shape = [self.count + shift, *(highest(n) if self.varies(n) else n for n in stage.shape)]

        def element(t: Ix, *i: Ix) -> Any:
            return self._rewriter(t - shift, dict(zip(stage.axes, i, strict=True)), inner or {})(
                stage.body
            )

        sizes = [*(x.size for x in stage.sources), *(total.extent for total in stage.reductions)]
        if stage.reductions and max(map(highest, sizes)) > MOST_ELEMENTS:
            raise NotAtOnce("a step reduces a tensor of too loose a bound")
        lifted = replace(compute(shape, element), dtype=stage.dtype, kept=stage.kept)
        if stage.kept if self._is_inlined(stage) else highest(lifted.size) > _MOST_STORED:
            raise NotAtOnce("a stage cannot be stored for all steps")
        return lifted

    def _is_inlined(self, stage: Tensor) -> bool:
        return not self._pads and self.varies(stage.shape)

    def _rewriter(self, step: Ix, axes: dict[Axis, Ix], inner: Mapping[Tensor, Tensor]) -> Visit:
        def rule(node: Any, visit: Visit) -> Any:
            match node:
                case Symbol() if node in self.sizes:
                    value = self.rows(self.sizes[node].reshape([])).tensor
                    return as_index(value[step], node.high + 1)
                case Symbol():
                    return step if node is self.symbol else node
                case Axis():
                    return axes.get(node, node)
                case Div(x, by) | Mod(x, by) if self.varies(by):  # A step may be empty.
                    return type(node)(x, larger_of(by, 1)).rebuild(visit)
                case Loaded(value, extent) if self.varies(extent):  # Checks need its bound.
                    last = position(visit(extent) - 1)
                    return as_index(
                        apply("min", cast(visit(value), "int64"), last), highest(extent)
                    )
                case Load(x, indices) if x in inner:
                    return inner[x][(step + 1, *map(visit, indices))]
                case Load(x, indices) if (lifted := self._lift(x)) is not None:
                    at = (step, *map(visit, indices))
                    return lifted.at(at) if self._is_inlined(x) else lifted[at]
                case BoundsCheck(condition, domain):
                    own = [(step, self.count)]
                    for index, extent in domain:  # An extent there cannot come from data.
                        ends = (index, extent - 1 - index) if self.varies(extent) else (index,)
                        limit = highest(extent) if self.varies(extent) else extent
                        own += [(visit(end), limit) for end in ends]
                    return bounds_check(visit(condition), own)
                case Reduce(op, over, body) if self.varies(node.extent):
                    padded = [Axis(f"{x.name}p", self._bound(x.extent)) for x in over]
                    axes.update((x, y.index) for x, y in zip(over, padded, strict=True))
                    live = all_of([less(axes[x], visit(x.extent)) for x in over])
                    nothing = const(scalars.identity(op, node.dtype), node.dtype)
                    return reduction(op, padded, apply("where", live, visit(body), nothing))
            return None

        return rewriter(rule)

    def _in_each_step(self, extent: Ix) -> Tensor:
        def element(step: Ix) -> Expr:
            return position(self._rewriter(step, {}, {})(extent))

        return materialize(compute([self.count], element))

    def _bound(self, extent: Ix) -> Ix:
        """The most that an extent is in any step."""
        if not self.varies(extent):
            return extent
        if self._pads or highest(extent) <= _SHORT:
            return highest(extent)
        if extent not in self._bounds:
            longest = Tensor.operate("max", self._in_each_step(extent).max(), 0)
            self._bounds[extent] = size_from(longest, extent, "the longest", is_named=False)
        return self._bounds[extent]


def _stages_reading(sources: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """The stages between these, sources first."""
    found, oldest = dict.fromkeys(sources), min(x.age for x in sources)
    for stage in topological(results, stop=lambda x: x.age < oldest):
        if any(x in found for x in stage.sources):
            found[stage] = None
    return list(found)[len(sources) :]


def _nests_reductions(stages: Sequence[Tensor]) -> bool:
    """Whether one reduces what another has reduced, which one kernel would compute many times."""
    reduced: set[Tensor] = set()
    for stage in stages:
        is_after = not reduced.isdisjoint(stage.sources)
        if is_after and stage.reductions:
            return True
        if is_after or stage.reductions:
            reduced.add(stage)
    return False


#: From the number of a step and the states to the next states, and then what is collected.
Step = Callable[..., Sequence[Tensor]]


def steps_at_once(
    assumed: Assumptions, count: Ix, initial: Sequence[Tensor], step: Step, *, if_ragged: bool
) -> tuple[list[Tensor], list[Rows]]:
    """The last states, and what the steps gave. Raises `NotAtOnce` if that cannot be had.

    `if_ragged` has it raised too, unless data decide a size in a step.
    """
    steps = Steps(assumed, count)
    before = [placeholder(x.shape, x.dtype) for x in initial]
    with steps.lowering():
        results = step(steps.number, *before)
    if if_ragged and not steps.sizes:
        raise NotAtOnce("the steps are few")
    last = steps.last_states(initial, before, results[: len(before)]) if before else []
    return last, list(map(steps.rows, results[len(before) :]))
