"""Recurrences: stages whose first dimension is a step, and which read their own earlier steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ansorlite.ir.expr import Expr, apply, less
from ansorlite.ir.index import Ix
from ansorlite.ir.tensor import Tensor, compute, materialize


@dataclass(frozen=True, eq=False, repr=False)
class Earlier(Tensor):
    """Stands for a state of the recurrence that reads it, so that the graph has no cycle."""

    #: Orders the states. One with the number 0 is stored in the network's precision.
    number: int = 0


def recur(
    count: Ix,
    initial: Sequence[Tensor],
    step: Callable[..., Sequence[Tensor]],
    *,
    narrows_first: bool = True,
) -> list[Tensor]:
    """Each state at the start and after each of `count` steps. All states have one shape.

    `step(*states)` gives the next states. It is called once, with a leading dimension in which
    position `s` has the states before step `s`, counted from 1. It must keep that dimension in
    front, mix no positions of it, and materialize nothing.

    States are stored in their own type, but for the first if it is only a product's operand.
    """
    shape = (count + 1, *initial[0].shape)
    if count == 0:
        return [x.reshape(shape) for x in initial]
    earlier = (
        Earlier("earlier", shape, x.dtype, kept=True, number=n)
        for n, x in enumerate(initial, not narrows_first)
    )
    after = step(*(compute(shape, lambda s, *i, x=x: x[(s - 1, *i)]) for x in earlier))

    def element(state: Ix, s: Ix, *i: Ix) -> Expr:
        pairs = zip(initial, after, strict=True)
        *others, value = (apply("where", less(s, 1), x[i], y[(s, *i)]) for x, y in pairs)
        for number in reversed(range(len(others))):
            value = apply("where", less(state, number + 1), others[number], value)
        return value

    every = materialize(compute([len(initial), *shape], element))
    return [materialize(compute(shape, lambda *i, n=n: every[(n, *i)])) for n in range(len(after))]


def step_stages(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The stages inside the steps of recurrences, which only those can compute.

    One that is `kept` is the recurrence itself: all its states, stacked. Sources come first.
    """
    found: set[Tensor] = set()
    for stage in tensors:
        if any(isinstance(x, Earlier) or (x in found and not x.kept) for x in stage.sources):
            found.add(stage)
    return found
