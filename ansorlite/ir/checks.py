"""Bounds checks on indices that come from data. A kernel reports each check that fails."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ansorlite.ir.expr import TRUE, Expr
from ansorlite.ir.index import Ix
from ansorlite.ir.node import Visit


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


def _bounds_check(condition: Expr, domain: Iterable[tuple[Ix, Ix]], number: int) -> Expr:
    if condition is TRUE:
        return TRUE
    return BoundsCheck(condition, tuple(sorted(set(domain), key=str)), number)
