"""The steps of a loop in the plan whose sizes data decide, as in a greedy suppression or decoder.

Each tensor of such a size is held at its bound. A state's true lengths are carried beside it.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ansorlite.frontend.assumptions import Assumptions
from ansorlite.frontend.folding import Undecided
from ansorlite.frontend.growing import Step, resized
from ansorlite.frontend.late_values import size_from
from ansorlite.frontend.sizes import is_always_equal, tensor_of_sizes
from ansorlite.frontend.vectorizing import Rows, Steps
from ansorlite.ir.checks import bounds_check
from ansorlite.ir.expr import all_of, not_negative
from ansorlite.ir.index import Ix, highest
from ansorlite.ir.tensor import Tensor, compute, placeholder

#: The number of a state, and one of its dimensions.
Place = tuple[int, int]

_MOST_TRIES = 8


@dataclass(frozen=True)
class Padding:
    assumed: Assumptions
    step: Step
    #: The places that share each length, with its bound.
    bounds: dict[tuple[Place, ...], int] = field(default_factory=dict)
    #: The dimension that varies in each such result that is collected, counted from the first.
    ragged: dict[int, int] = field(default_factory=dict)

    @staticmethod
    def find(
        assumed: Assumptions, step: Step, states: Sequence[Tensor], most_steps: Callable[[], Ix]
    ) -> Padding:
        """Lower the step until no more dimensions vary, and their bounds hold for all steps."""
        padding, gains = Padding(assumed, step), dict[Place, int]()
        for _ in range(_MOST_TRIES):
            unknown = (placeholder(x.shape, x.dtype) for x in padding.padded(states))
            steps, before, (_, *after) = padding._lower(placeholder([], "int64"), list(unknown))
            known = {place: n for places, n in padding.bounds.items() for place in places}
            changes = defaultdict[tuple[Ix, Ix], list[Place]](list)
            for n, (x, y) in enumerate(zip(before, after, strict=False)):
                if x.rank != y.rank:
                    raise Undecided("a value that a loop carries changes its rank")
                for dim, pair in enumerate(zip(x.shape, y.shape, strict=True)):
                    if (n, dim) in known or not is_always_equal(*pair):
                        changes[pair].append((n, dim))
            bounds = {}
            for (old, new), places in changes.items():
                bound = known.get(places[0], max(highest(old), highest(new), 2))
                if (gain := highest(new) - bound) > gains.get(places[0], 0):
                    gains |= dict.fromkeys(places, gain)
                    bound += gain * highest(most_steps())
                bounds[tuple(places)] = bound
            if bounds == padding.bounds:
                return replace(padding, ragged=_ragged(steps, after[len(before) :]))
            padding = replace(padding, bounds=bounds)
        raise Undecided("a value that a loop carries grows by more in each step")

    def padded(self, states: Sequence[Tensor]) -> list[Tensor]:
        """The states at their bounds, and then the lengths."""
        lengths = (tensor_of_sizes([n], []) for n in self._lengths(states))
        return [*self._with_lengths(states, list(self.bounds.values())), *lengths]

    def unpadded(self, carried: Sequence[Tensor]) -> list[Tensor]:
        count = len(carried) - len(self.bounds)
        pairs = zip(carried[count:], self.bounds.values(), strict=True)
        lengths = [size_from(x, bound, "a length", is_named=False) for x, bound in pairs]
        return self._with_lengths(carried[:count], lengths)

    def padded_step(self, number: Tensor, *carried: Tensor) -> list[Tensor]:
        """The lengths of what is ragged come last."""
        steps, before, (more, *results) = self._lower(number, carried)
        states, collected = self.padded(results[: len(before)]), results[len(before) :]
        lengths = (tensor_of_sizes([collected[n].shape[dim]], []) for n, dim in self.ragged.items())
        return list(map(steps.only_step, (more, *states, *collected, *lengths)))

    def rows_of(self, stacks: Sequence[Tensor]) -> list[Rows]:
        """What the padded steps gave, each with its lengths if it is ragged."""
        count = len(stacks) - len(self.ragged)
        rows = list(map(Rows, stacks[:count]))
        for (n, dim), lengths in zip(self.ragged.items(), stacks[count:], strict=True):
            rows[n] = Rows(compute(stacks[n].shape, lambda *i, y=stacks[n]: y[i]), dim, lengths)
        return rows

    def _lower(
        self, number: Tensor, carried: Sequence[Tensor]
    ) -> tuple[Steps, list[Tensor], list[Tensor]]:
        """The states and the results of one step. A run checks what it demands of its sizes."""
        steps = Steps(assumed := self.assumed, 1, pads=True)
        with steps.lowering():
            more, *results = self.step(number, *(before := self.unpadded(carried)))
            demands = list(filter(steps.varies, assumed.case.facts))
            others = tuple(fact for fact in assumed.case.facts if fact not in demands)
            assumed.case = replace(assumed.case, facts=others)
        demands += map(operator.sub, self.bounds.values(), self._lengths(results))
        fits = compute([], lambda: bounds_check(all_of(list(map(not_negative, demands)))))
        return steps, before, [more & fits, *results]

    def _lengths(self, states: Sequence[Tensor]) -> list[Ix]:
        return [states[n].shape[dim] for (n, dim), *_ in self.bounds]

    def _with_lengths(self, states: Sequence[Tensor], lengths: Sequence[Ix]) -> list[Tensor]:
        shapes = [list(x.shape) for x in states]
        for places, length in zip(self.bounds, lengths, strict=True):
            for n, dim in places:
                shapes[n][dim] = length
        return list(map(resized, states, shapes))


def _ragged(steps: Steps, collected: Sequence[Tensor]) -> dict[int, int]:
    shapes = enumerate(y.shape for y in collected)
    places = [(n, dim) for n, own in shapes for dim, size in enumerate(own) if steps.varies(size)]
    if len(found := dict(places)) < len(places):
        raise Undecided("what a loop collects changes in several dimensions from step to step")
    return found
