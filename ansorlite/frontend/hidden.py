"""The outputs and inputs by which a graph speaks to the host in the middle of a run."""

from __future__ import annotations

from dataclasses import dataclass, field

from ansorlite.ir.graph import Graph
from ansorlite.ir.index import Ix, Symbol
from ansorlite.ir.size_rules import HIDDEN, Loop, SizeRules
from ansorlite.ir.tensor import Tensor, compute, placeholder


@dataclass
class Hidden:
    """A hidden input has the name of the hidden output whose buffer it reads.

    Since it has no formula, neither fusion nor folding crosses from the one to the other.
    """

    outputs: dict[str, Tensor] = field(default_factory=dict)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    counts: list[tuple[Symbol, str]] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    seed: str | None = None
    totals: list[tuple[Ix, Ix, Ix]] = field(default_factory=list)

    def add(self, name: str, tensor: Tensor) -> str:
        self.outputs[HIDDEN + name] = compute(tensor.shape, lambda *i: tensor[i])
        return HIDDEN + name

    def read(self, name: str) -> Tensor:
        return self.inputs.setdefault(
            name, placeholder(self.outputs[name].shape, self.outputs[name].dtype)
        )

    def added_to(self, graph: Graph) -> Graph:
        counts, loops, totals = tuple(self.counts), tuple(self.loops), tuple(self.totals)
        rules = SizeRules(counts=counts, loops=loops, seed=self.seed, totals=totals)
        ends = {**graph.inputs, **self.inputs}, {**self.outputs, **graph.outputs}
        return Graph(*ends, graph.origins, rules)
