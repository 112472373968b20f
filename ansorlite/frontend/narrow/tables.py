"""Values that are computed when the model is built, and that kernels then load."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ansorlite.frontend.folding import Array, loaded_constant, value_of
from ansorlite.ir.expr import Expr, Loaded
from ansorlite.ir.index import Atom, Axis, Ix, Mod, flatten, highest
from ansorlite.ir.node import replace_nodes, substitute, walk
from ansorlite.ir.tensor import Tensor, compute


def stage_over(value: Expr, axes: Sequence[Axis]) -> Tensor:
    """The value as a tensor, with a dimension for each of these axes."""
    shape = [axis.extent for axis in axes]
    return compute(shape, lambda *i: substitute(value, dict(zip(axes, i, strict=True))))


def table_over(value: Expr, axes: Sequence[Axis]) -> Expr:
    """A known value, read from a table with a dimension for each of these axes."""
    return loaded_constant(value_of(stage_over(value, axes)))[[axis.index for axis in axes]]


class Table(NamedTuple):
    """A known value's smallest table: `entry` over `axes`, which is read at `indices`.

    It has no entry for each place where a value repeats, as in a transposed convolution.
    """

    entry: Expr
    axes: list[Axis]
    indices: list[Ix]

    @staticmethod
    def of(value: Expr) -> Table:
        nodes = walk(value, stop=lambda node: isinstance(node, Loaded | Mod))
        plain = [x for x in nodes if isinstance(x, Axis) and x in value.free]
        picks: dict[Atom, Axis] = {}
        for x in (x for x in nodes if isinstance(x, Loaded | Mod) and x.free <= value.free):
            if isinstance(x, Loaded) or x.free.isdisjoint(plain):
                extent = x.extent if isinstance(x, Loaded) else x.divisor
                picks[x] = Axis(f"pick{len(picks)}", extent)
        entry = replace_nodes(value, {x: axis.index for x, axis in picks.items()})
        rest = [x for x in walk(entry) if isinstance(x, Axis) and x in entry.free & value.free]
        rest.sort(key=lambda axis: highest(axis.extent))  # Channels come last.
        return Table(entry, [*picks.values(), *rest], [x.index for x in (*picks, *rest)])

    @property
    def values(self) -> Array:
        return value_of(stage_over(self.entry, self.axes))

    def load(self) -> Expr:
        """In fp32 if it is of floats, and flat, since a matrix would be narrowed like a weight."""
        values = self.values.reshape(-1)
        table = loaded_constant(values.astype(np.float32) if values.dtype.kind == "f" else values)
        return table[flatten(self.indices, [axis.extent for axis in self.axes])]
