"""Keeping in fp32 the results that fp16 cannot hold on a network's samples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import torch

from ansorlite.compiler.importing import Fused, Segments, simulate_samples
from ansorlite.ir.graph import Program
from ansorlite.measure.simulation import Simulation
from ansorlite.tasks.memo import cache_by_identity

Either = TypeVar("Either", Fused, Segments)


def widen(imported: Either, nodes: Mapping[str, str]) -> Either:
    """Keep more nodes in fp32. `nodes` maps each one's name to the cause."""
    known = imported.network.widened
    if nodes.keys() <= known.keys():
        return imported
    return imported.with_options(widened={**nodes, **known})


@cache_by_identity
def simulation_of(imported: Fused | Segments, where: torch.device) -> Simulation:
    """The one that shows that all fits is also compared with the reference, so it is kept."""
    return simulate_samples(imported, where)


def widen_for_samples(imported: Either, where: torch.device) -> Either:
    """Widen until all fits. That changes fusion, and so may store other results than before."""
    if isinstance(imported, Fused) and not _has_fp16(imported.program):
        return imported
    while True:
        wider = widen(imported, simulation_of(imported, where).unfit)
        if wider is imported:
            return imported
        imported = wider


def _has_fp16(program: Program) -> bool:
    is_stored = any(buffer.dtype == "float16" for buffer in program.buffers.values())
    return is_stored or any(definition.precision == "fp16" for definition in program.weights)
