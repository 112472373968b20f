"""The name by which profiles, reports and logs show a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import highest, parenthesize
from ansorlite.ir.tensor import Tensor

_UNREMARKABLE = {"Constant", "Identity", "Reshape", "Transpose", "Flatten", "Expand", "Cast"}


def label_of(graph: Graph, group: Sequence[Tensor], definition: Definition) -> str:
    """The notable operators among a kernel's stages, its result's shape and its longest sum."""
    origins = (graph.origins.get(stage, ("Copy",))[0] for stage in group)
    operators = list(dict.fromkeys(origins))
    notable = [name for name in operators if name not in _UNREMARKABLE] or operators
    if len(notable) > 4:
        heavy = (s for s in group if s.reductions and s in graph.origins)
        kept = {notable[-1], *(graph.origins[stage][0] for stage in heavy)}
        notable = [name for name in notable if name in kept]
    shape = "x".join(parenthesize(extent) for extent in definition.outputs[0].shape if extent != 1)
    lengths = [highest(r.extent) for stage in definition.stages for r in stage.reductions]
    return f"{'+'.join(notable)} {shape or 1}" + (f" over {max(lengths)}" if lengths else "")
