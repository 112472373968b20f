"""Values that grow by the same amount in each step of a loop in the plan, as a decoder's tokens do.

They are carried at their final size, and a step masks what lies past their present one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ansorlite.frontend.assumptions import Assumptions
from ansorlite.frontend.folding import Undecided
from ansorlite.frontend.late_values import size_from
from ansorlite.frontend.vectorizing import Steps
from ansorlite.ir.expr import apply, const, inside
from ansorlite.ir.index import Ix, Shape
from ansorlite.ir.tensor import Tensor, compute

#: From the number of a step and the states to whether to go on, the next states and the rest.
Step = Callable[..., list[Tensor]]

_CHANGES = "a value that a loop carries changes its shape, and not by the same amount in each step"


def resized(x: Tensor, shape: Sequence[Ix]) -> Tensor:
    """Its leading corner, with zeros wherever it has no element."""
    if x.shape == tuple(shape):
        return x
    zero = const(0, x.dtype)
    return compute(shape, lambda *i: apply("where", inside(i, x.shape), x[i], zero))


@dataclass(frozen=True)
class Growth:
    #: For each state: its first shape, and what each step adds to each dimension.
    shapes: Sequence[Shape]
    amounts: Sequence[Sequence[Ix]]

    @staticmethod
    def between(before: Sequence[Tensor], after: Sequence[Tensor]) -> Growth | None:
        """From the states on both sides of the first step. None if none grows."""
        pairs = list(zip(before, after, strict=True))
        if any(x.rank != y.rank for x, y in pairs):
            raise Undecided(_CHANGES)
        gaps = ([b - a for a, b in zip(x.shape, y.shape, strict=True)] for x, y in pairs)
        amounts = [[n if isinstance(n, int) and n > 0 else 0 for n in own] for own in gaps]
        return Growth([x.shape for x in before], amounts) if any(map(any, amounts)) else None

    def after(self, steps: Ix) -> list[Shape]:
        return [
            tuple(n + more * steps for n, more in zip(shape, own, strict=True))
            for shape, own in zip(self.shapes, self.amounts, strict=True)
        ]

    def at(self, steps: Ix, states: Sequence[Tensor]) -> list[Tensor]:
        """The states, padded or cut to their shapes after that many steps."""
        return list(map(resized, states, self.after(steps)))

    def padded_step(self, assumed: Assumptions, step: Step, most: int) -> Step:
        """A step on states that are padded for `most` steps."""

        def padded(number: Tensor, *states: Tensor) -> list[Tensor]:
            steps = Steps(assumed, 1, pads=True)
            with steps.lowering():
                taken = size_from(number, most - 1, "the step")
                more, *results = step(number, *self.at(taken, states))
            grown, collected = results[: len(states)], results[len(states) :]
            is_even = [y.shape for y in grown] == self.after(taken + 1)
            if not is_even or steps.varies(more.shape, *(y.shape for y in collected)):
                raise Undecided(_CHANGES)
            more, *results = map(steps.only_step, (more, *results))
            return [more, *self.at(most, results[: len(states)]), *results[len(states) :]]

        return padded
