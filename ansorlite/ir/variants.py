"""A network as several graphs, each for some of its sizes and flags."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ansorlite.ir.graph import Graph
from ansorlite.ir.index import Ix, Shape, Symbol, symbols_in
from ansorlite.ir.size_rules import SizeRules


@dataclass(frozen=True)
class Variant:
    """A graph over symbols of its own, whose ranges may be narrower than the network's."""

    graph: Graph
    #: The value of each of those, in terms of the network's symbols.
    origins: Mapping[Symbol, Ix]
    #: It serves the calls that the guards allow and at which none of these is negative.
    conditions: tuple[Ix, ...] = ()


@dataclass(frozen=True)
class Variants:
    """Exactly one serves each call that the rules allow."""

    each: tuple[Variant, ...]
    #: Of the inputs, in terms of the network's symbols.
    shapes: Mapping[str, Shape]
    rules: SizeRules

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return symbols_in(*self.shapes.values(), self.rules.readings, self.rules.counts)
