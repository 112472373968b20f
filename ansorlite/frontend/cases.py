"""A case: the sizes for which a graph is imported, written so that its formulas are simplest.

A fact about sizes becomes a change of symbols where it can: a narrower range, `32 * n` for a
multiple of 32, or `past + new` for a dimension that must equal that.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

import numpy as np

from ansorlite.ir.expr import NotNegative, not_negative
from ansorlite.ir.index import (
    Ix,
    Symbol,
    bounds,
    constant_part,
    highest,
    symbols_in,
    terms,
    with_symbols,
)
from ansorlite.ir.size_tables import Table, grid_of, tabulate


@dataclass(frozen=True)
class Case:
    #: Each of the network's symbols in terms of the case's own, and the other way round.
    values: Mapping[Symbol, Ix]
    origins: Mapping[Symbol, Ix]
    #: What else is known of its own symbols: each of these is 0 or more.
    facts: tuple[Ix, ...] = ()
    #: The network's symbols that kernels compute, in the order in which they become known.
    counts: tuple[Symbol, ...] = ()

    @staticmethod
    def of(symbols: Sequence[Symbol]) -> Case:
        """All sizes in range."""
        same = {symbol: symbol.index for symbol in symbols}
        return Case(same, {s: value for s, value in same.items() if not isinstance(value, int)})

    def with_count(self, symbol: Symbol) -> Case:
        more = Case.of([symbol])
        both = {**self.values, **more.values}, {**self.origins, **more.origins}
        return Case(*both, self.facts, (*self.counts, symbol))

    def given(self, *facts: Ix) -> Case:
        return replace(self, facts=tuple(dict.fromkeys([*self.facts, *map(plainest, facts)])))

    def simplified(self) -> Case | None:
        """The same sizes, with as few facts as possible. None if there are no such sizes."""
        case = self
        while True:
            case = replace(case, facts=tuple(f for f in case.facts if decide(f, ()) is not True))
            for number, fact in enumerate(case.facts):
                if decide(fact, case.facts[:number]) is False:
                    return None
            if (simpler := case._without_a_symbol() or case._with_a_narrower_symbol()) is None:
                return case
            case = simpler

    @property
    def conditions(self) -> list[Ix]:
        """Indices of the network's symbols, none of which is negative exactly at its sizes."""
        found: list[Ix] = []
        for symbol, value in self.values.items():
            if symbol in symbols_in(outer := with_symbols(value, self.origins)):
                (step,) = terms(value).values()
                found.append(-((symbol.index - constant_part(value)) % step))
            else:
                found += [symbol.index - outer, outer - symbol.index]
        for own, origin in self.origins.items():
            found += [origin - own.low, own.high - origin]
        return found + [with_symbols(fact, self.origins) for fact in self.facts]

    def _replacing(self, old: Symbol, value: Ix, new: Mapping[Symbol, Ix]) -> Case:
        """`new` has the origin of a symbol that takes the old one's place, if one does."""
        origins: dict[Symbol, Ix] = {}
        for symbol, origin in self.origins.items():
            origins |= new if symbol is old else {symbol: origin}
        values = {s: with_symbols(own, {old: value}) for s, own in self.values.items()}
        facts = (with_symbols(fact, {old: value}) for fact in self.facts)
        return Case(values, origins, (), self.counts).given(
            *facts, value - old.low, old.high - value
        )

    def solve(self, zero: Ix) -> tuple[Symbol, Ix] | None:
        """The last symbol that `zero == 0` gives as a sum of others known by then, and that sum."""
        for symbol in reversed(list(self.origins)):
            if abs(weight := terms(zero).get(symbol, 0)) == 1:
                value = symbol.index - zero * weight
                is_sum = all(c > 0 for c in terms(value).values())
                is_early = self._turn(value) <= self._turn(symbol.index)
                if is_sum and is_early and symbol not in symbols_in(value):
                    return symbol, value
        return None

    def _turn(self, index: Ix) -> int:
        """How many counts a run has read when it knows an index."""
        used = symbols_in(*(self.origins.get(own, 0) for own in symbols_in(index)))
        return max((n for n, count in enumerate(self.counts, 1) if count in used), default=0)

    def _without_a_symbol(self) -> Case | None:
        for fact in self.facts:
            if -fact in self.facts and (found := self.solve(fact)):
                return self._replacing(*found, {})
        return None

    def _with_a_narrower_symbol(self) -> Case | None:
        for symbol, origin in self.origins.items():
            low, high, step = _possible_values(symbol, self.facts)
            if (low, high, step) == (symbol.low, symbol.high, 1):
                continue
            if low >= high:  # If there is no value at all, a fact comes out as false.
                return self._replacing(symbol, low, {})
            name, rest = symbol.name if step == 1 else f"{symbol.name}_over_{step}", low % step
            while step > 1 and any(name == other.name for other in self.origins):
                name += "_"
            new = Symbol(name, low // step, high // step)
            return self._replacing(symbol, new.index * step + rest, {new: (origin - rest) // step})
        return None


def plainest(fact: Ix) -> Ix:
    """An index that is negative at the same sizes, with a division undone if it can be."""
    condition = not_negative(fact)
    return condition.index if isinstance(condition, NotNegative) else -(highest(fact) < 0)


def _is_affine(index: Ix) -> bool:
    return all(isinstance(atom, Symbol) for atom in terms(index))


def _allowed(facts: Sequence[Ix], grid: Mapping[str, Table]) -> Table:
    """Where on a grid those facts hold that speak of its symbols alone."""
    own = (fact for fact in facts if all(symbol.name in grid for symbol in symbols_in(fact)))
    return reduce(np.logical_and, (tabulate(fact, grid) >= 0 for fact in own), np.array(True))


@lru_cache(maxsize=4096)
def decide(index: Ix, facts: tuple[Ix, ...]) -> bool | None:
    """Whether `index >= 0` at all the sizes that the facts allow, at none, or else None."""
    for known in 0, *facts:
        if bounds(index - known)[0] >= 0:
            return True
        if highest(index + known) < 0:
            return False
    symbols = symbols_in(index)
    related = [fact for fact in facts if set(symbols_in(fact)) <= set(symbols)]
    if (_is_affine(index) and not related) or (grid := grid_of(symbols)) is None:
        return None
    holds, allowed = tabulate(index, grid) >= 0, _allowed(related, grid)
    return False if not (holds & allowed).any() else None if (~holds & allowed).any() else True


def _possible_values(symbol: Symbol, facts: Sequence[Ix]) -> tuple[int, int, int]:
    """The lowest and the highest that the facts leave, and the step between them."""
    low, high = symbol.bounds
    possible = None
    for fact in (fact for fact in facts if symbol in symbols_in(fact)):
        if _is_affine(fact):
            weight = terms(fact)[symbol]
            limit = highest(fact - symbol.index * weight) // abs(weight)
            low, high = (max(low, -limit), high) if weight > 0 else (low, min(high, limit))
        elif (grid := grid_of(symbols := symbols_in(fact))) is not None:
            others = tuple(dim for dim, other in enumerate(symbols) if other is not symbol)
            own = _allowed(facts, grid).any(others)
            possible = own if possible is None else possible & own
    if possible is None:
        return low, high, 1
    values = np.flatnonzero(possible) + symbol.low
    if not len(values := values[(low <= values) & (values <= high)]):
        return low, low, 1
    return int(values[0]), int(values[-1]), int(np.gcd.reduce(values - values[0])) or 1
