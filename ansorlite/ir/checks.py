"""Bounds checks on indices that come from data. A kernel reports each check that fails."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ansorlite.ir.expr import TRUE, Expr
from ansorlite.ir.index import Ix, bounds
from ansorlite.ir.node import Visit, rewriter


@dataclass(frozen=True, eq=False)
class BoundsCheck(Expr):
    """The value of `condition`. Where that is false, the run has met an index outside its table.

    A check changes no result, so a task's key leaves it out.
    """

    condition: Expr
    #: Indices, each with its extent. Outside those the formula is padding, and nothing is reported.
    domain: tuple[tuple[Ix, Ix], ...]
    #: Tells the checks of one kernel apart.
    number: int

    @property
    def dtype(self) -> str:
        return "bool"

    def rebuild(self, visit: Visit) -> Any:
        domain = ((visit(index), visit(extent)) for index, extent in self.domain)
        return _bounds_check(visit(self.condition), domain, self.number)


def bounds_check(condition: Expr, domain: Iterable[tuple[Ix, Ix]] = ()) -> Expr:
    """A check for every position of the condition's axes that also lies in `domain`."""
    own = ((axis.index, axis.extent) for axis in condition.free)
    return _bounds_check(condition, [*own, *domain], 0)


def only_if_not_empty(body: Expr, shape: Iterable[Ix]) -> Expr:
    """An axis of at most one position is written as 0, so the checks must be told of its extent."""
    if not (own := [(0, extent) for extent in shape if bounds(extent) == (0, 1)]):
        return body

    def rule(node: Any, visit: Visit) -> Any:
        if isinstance(node, BoundsCheck):
            return _bounds_check(visit(node.condition), [*node.domain, *own], node.number)
        return None

    checked: Expr = rewriter(rule)(body)
    return checked


def _bounds_check(condition: Expr, domain: Iterable[tuple[Ix, Ix]], number: int) -> Expr:
    if condition is TRUE:
        return TRUE
    return BoundsCheck(condition, tuple(sorted(set(domain), key=str)), number)
