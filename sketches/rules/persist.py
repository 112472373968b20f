"""The persistence rule: a few long-lived programs take the tiles in turn.

The next tile's loads then overlap this one's epilogue, and what all tiles share is loaded once.
"""

from __future__ import annotations

from ansorlite.sketches.choices import Choices
from ansorlite.sketches.nest import Nest


def persist(nest: Nest, choose: Choices) -> Nest:
    count = nest.target.multiprocessors
    if nest.target.interpreted or nest.parts > 1 or nest.definition.apart:
        return nest
    sweeps = (nest.sweeps[total] for total in nest.outermost)
    if len({sweep.tile.steps > 1 for sweep in sweeps if sweep.product_block}) > 1:
        return nest  # Triton 3.6 cannot flatten a loop beside a product of one step.
    options = [0, *(each for each in (1, 2, 3, 4) if nest.programs > each * count)]
    return nest.but(persistent=count * choose.among("persistent", options))
