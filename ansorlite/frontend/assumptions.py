"""What one pass of the importer assumes of the sizes, and how it asks for another pass."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from ansorlite.frontend.cases import Case
from ansorlite.frontend.hidden import Hidden
from ansorlite.frontend.source import Range, symbol_names
from ansorlite.ir.extents import Sizes
from ansorlite.ir.index import Ix, Symbol, evaluate, symbols_in, with_symbols
from ansorlite.ir.tensor import Tensor

#: Is told the difference of two sizes that the graph compares, and whether they must be equal.
Watcher = Callable[[Case, Ix, bool], None]


class Reimport(Exception):
    """The import must begin again, once for each of these cases."""

    def __init__(self, *cases: Case) -> None:
        self.cases: Sequence[Case] = [own for case in cases if (own := case.simplified())]


class StartOver(Exception):
    """A finding outdates the cases so far, so the import must begin again from all sizes."""


@dataclass
class Findings:
    """What passes leave for those after them."""

    #: The names of the integers that a node needs as sizes, and that have a bound.
    bounded: set[str] = field(default_factory=set)
    #: Those that have none, each with whether it is sure to be a size.
    unbounded: dict[str, bool] = field(default_factory=dict)
    #: Whether an If on data computes both branches, and the first outputs of those that cannot.
    selects: bool = False
    unselectable: set[str] = field(default_factory=set)
    #: The range of each count that one way through the graph needs wider than another.
    widened: dict[str, Range] = field(default_factory=dict)
    #: The outputs of each Loop that must be padded. See `padding.py`.
    padded: set[tuple[str, ...]] = field(default_factory=set)


@dataclass
class Assumptions:
    case: Case
    #: The value of each input that is a flag.
    flags: Mapping[Tensor, Ix] = field(default_factory=dict)
    #: The network's symbols in the user's samples, if there are any.
    sample: Sizes | None = None
    watch: Watcher = lambda *_: None
    #: The user's, which may name a tensor that is a size.
    ranges: Mapping[str, Range] = field(default_factory=dict)
    #: All passes share the next four: the sizes that data decide, by name, and numbers for loops.
    counts: dict[str, Symbol] = field(default_factory=dict)
    serial: Iterator[int] = field(default_factory=itertools.count)
    hidden: Hidden = field(default_factory=Hidden)
    findings: Findings = field(default_factory=Findings)
    #: The outputs of the node that is being lowered.
    node: Sequence[str] = ()
    is_in_loop: bool = False
    #: While the body of a loop is lowered for all steps at once: the sizes that data decide in it.
    step_sizes: dict[Symbol, Tensor] | None = None
    #: Whether stages of those sizes are then stored, at their bounds.
    pads_steps: bool = False
    #: For a minimum and one of its operands, what is 0 or more where they are equal.
    minima: dict[tuple[Ix, Ix], Ix] = field(default_factory=dict)
    #: The places of the true elements of each mask, by its formula.
    selections: dict[object, Tensor] = field(default_factory=dict)
    #: Where each place of a concatenation comes from, by the sizes of its parts. See `ragged.py`.
    joins: dict[tuple[Ix, ...], tuple[Tensor, Tensor]] = field(default_factory=dict)
    #: The symbol of each tensor that this pass has taken as a size.
    counted: dict[Tensor, Symbol] = field(default_factory=dict)
    _uses: Counter[str] = field(default_factory=Counter)

    def count_symbol(self, name: str, ends: Range) -> Symbol:
        """The symbol for the next size that data decide at a node. It joins the case."""
        self._uses[name] += 1
        key = name if self._uses[name] == 1 else f"{name} {self._uses[name]}"
        if key not in self.counts:
            taken = [symbol.name for symbol in (*self.case.values, *self.counts.values())]
            word = symbol_names([*taken, f"{key} size"])[f"{key} size"]
            self.counts[key] = Symbol(word, *self.findings.widened.get(key, ends))
        symbol = self.counts[key]
        if (both := (min(symbol.low, ends[0]), max(symbol.high, ends[1]))) != symbol.bounds:
            self.findings.widened[key] = both
            raise StartOver
        if symbol not in self.case.values:
            self.case = self.case.with_count(symbol)
        return symbol

    def demand(self, index: Ix) -> None:
        """Assume that an index is 0 or more. A narrower range may be needed to go on."""
        self.case = self.case.given(index)
        self.settle()

    def demand_zero(self, index: Ix) -> None:
        """Demands for multiples come in runs, one for each level, so they are settled later."""
        self.case = self.case.given(index, -index)
        if self.case.solve(index):
            self.settle()

    def settle(self) -> None:
        """Begin again if the facts so far give simpler symbols."""
        if self.case.facts and (
            (simpler := self.case.simplified()) is None or simpler.origins != self.case.origins
        ):
            raise Reimport(self.case)

    def differs_in_sample(self, a: Ix, b: Ix) -> bool:
        gap, sample = with_symbols(a - b, self.case.origins), self.sample or {}
        return (
            bool(sample)
            and all(s.name in sample for s in symbols_in(gap))
            and evaluate(gap, sample) != 0
        )


#: Without one, what is not the same for every size in range is refused.
ASSUMED: ContextVar[Assumptions | None] = ContextVar("assumed", default=None)
