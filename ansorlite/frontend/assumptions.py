"""What one pass of the importer assumes of the sizes, and how it asks for another pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from ansorlite.frontend.cases import Case, solve
from ansorlite.ir.extents import Sizes
from ansorlite.ir.index import Ix, evaluate, with_symbols
from ansorlite.ir.tensor import Tensor

#: Is told the difference of two sizes that the graph compares, and whether they must be equal.
Watcher = Callable[[Case, Ix, bool], None]


class Reimport(Exception):
    """The import must begin again, once for each of these cases."""

    def __init__(self, *cases: Case) -> None:
        self.cases: Sequence[Case] = [own for case in cases if (own := case.simplified())]


@dataclass
class Assumptions:
    case: Case
    #: The value of each input that is a flag.
    flags: Mapping[Tensor, Ix] = field(default_factory=dict)
    #: The network's symbols in the user's samples, if there are any.
    sample: Sizes | None = None
    watch: Watcher = lambda *_: None

    def demand(self, index: Ix) -> None:
        """Assume that an index is 0 or more. A narrower range may be needed to go on."""
        self.case = self.case.given(index)
        self.settle()

    def demand_zero(self, index: Ix) -> None:
        """Demands for multiples come in runs, one for each level, so they are settled later."""
        self.case = self.case.given(index, -index)
        if solve(index, self.case.origins):
            self.settle()

    def settle(self) -> None:
        """Begin again if the facts so far give simpler symbols."""
        if self.case.facts and (
            (simpler := self.case.simplified()) is None or simpler.origins != self.case.origins
        ):
            raise Reimport(self.case)

    def differs_in_sample(self, a: Ix, b: Ix) -> bool:
        if self.sample is None:
            return False
        return evaluate(with_symbols(a - b, self.case.origins), self.sample) != 0


#: Without one, what is not the same for every size in range is refused.
ASSUMED: ContextVar[Assumptions | None] = ContextVar("assumed", default=None)
