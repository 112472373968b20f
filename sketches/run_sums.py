"""Outputs that hold statistics of runs of a product's columns, which its epilogue sums."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ansorlite.ir.definition import Definition, inliner
from ansorlite.ir.expr import TRUE, Load, Reduce
from ansorlite.ir.index import Axis, highest
from ansorlite.ir.node import Visit, rewriter, substitute
from ansorlite.ir.structure import contraction, outermost_reductions, weights_of
from ansorlite.ir.summaries import RUN_LENGTHS
from ansorlite.ir.tensor import Tensor
from ansorlite.sketches.nest import RunSum


def run_store(definition: Definition, output: Tensor, axes: Sequence[Axis]) -> list[Any] | None:
    """The fields of the output's `Store`, if it is of that kind in a nest of these axes."""
    main = definition.outputs[0]
    if definition.symbols or definition.apart or definition.scatters or tuple(axes) != main.axes:
        return None
    if not output.rank or output.shape[:-1] != main.shape[:-1] or output.rank != main.rank:
        return None
    run, rest = divmod(highest(main.shape[-1]), max(highest(output.shape[-1]), 1))
    if rest or run not in RUN_LENGTHS:
        return None
    totals, column = outermost_reductions(definition.formulas[0]), axes[-1]
    products = [total for total in totals if column in total.free]
    if not products or not all(
        contraction(x) and weights_of(x) and x.free & weights_of(x)[0].free == {column}
        for x in products
    ):
        return None
    runs, inline = Axis("runs", output.shape[-1]), inliner(definition.stages)

    def over_columns(node: Any, _: Visit) -> Any:
        if not isinstance(node, Reduce):
            return None
        if node.op != "sum" or [axis.extent for axis in node.axes] != [run]:
            return node
        at = {runs: column.index // run, node.axes[0]: column.index % run}
        return RunSum(substitute(node.body, at), run)

    row = [axis.index for axis in axes[:-1]]
    value = rewriter(over_columns)(inline(output.at([*row, runs.index])))
    if runs in value.free or not set(outermost_reductions(value)) <= set(totals):
        return None
    return [Load(output, (*row, column.index // run)), value, TRUE]
