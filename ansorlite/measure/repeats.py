"""The net for races: a kernel or a network must give the same bits in hundreds of runs."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from functools import cache

import torch

from ansorlite.ir.definition import Definition
from ansorlite.ir.extents import highest_sizes
from ansorlite.measure.samples import sample_inputs
from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.runtime.device import Device, Scratch, Work
from ansorlite.runtime.tensors import concrete, pack_weight, torch_type, wait_until_written

RUNS = 256
#: Work so long that its runs would take more than this gets fewer of them.
MOST_SECONDS = 1.0
_BATCH = 8  # Runs between two looks at the clock.
_BY_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def count_varying(
    run: Callable[[], object],
    outputs: Sequence[torch.Tensor],
    runs: int = RUNS,
    seconds: float = MOST_SECONDS,
) -> int:
    """How many further runs leave other bits in the outputs than a first one does."""
    run()
    bits = [y.view(_BY_WIDTH[y.itemsize]) for y in outputs]
    firsts, deadline = [y.clone() for y in bits], time.monotonic() + seconds
    count = 0
    for start in range(0, runs if bits else 0, _BATCH):
        verdicts = []
        for _ in range(min(_BATCH, runs - start)):
            run()
            verdicts += [(y != first).any() for y, first in zip(bits, firsts, strict=True)]
        count += int(torch.stack(verdicts).view(-1, len(bits)).any(1).sum())
        if time.monotonic() > deadline:
            break
    return count


def bind_to_samples(
    definition: Definition, spec: KernelSpec, binary: Binary | None, device: Device
) -> tuple[Work, list[torch.Tensor]]:
    """A launch of the kernel on random inputs of the highest sizes, and its outputs."""
    sizes, where = highest_sizes(definition.symbols), device.where
    pairs = zip(sample_inputs(definition, sizes, where), spec.packings, strict=True)
    inputs = [
        wait_until_written(pack_weight(x, packing)) if packing else wait_until_written(x)
        for x, packing in pairs
    ]
    outputs = [
        torch.zeros(concrete(y.shape, sizes), dtype=torch_type(y.dtype), device=where)
        for y in definition.stored
    ]
    return device.bind(spec, binary, inputs + outputs, sizes, Scratch(where)), outputs


def find_race(
    definition: Definition,
    spec: KernelSpec,
    binary: Binary | None,
    device: Device,
    seconds: float = MOST_SECONDS,
) -> str | None:
    """A complaint if the kernel's results vary. The interpreter cannot show a race."""
    if device.where.type != "cuda":
        return None
    run, outputs = bind_to_samples(definition, spec, binary, device)
    count = count_varying(under_contention(run, device), outputs, seconds=seconds)
    return f"it races: {count} runs on the same inputs gave other bits" if count else None


def under_contention(run: Work, device: Device) -> Work:
    """Every other run has a product beside it. Busy tensor cores bring rare races out."""
    stream, matrix = _competing_load(device.where)
    turns = itertools.cycle((False, True))

    def run_contended() -> None:
        if next(turns):
            with torch.cuda.stream(stream):
                torch.mm(matrix, matrix)
        run()

    return run_contended


@cache
def _competing_load(where: torch.device) -> tuple[torch.cuda.Stream, torch.Tensor]:
    matrix = torch.ones(2048, 2048, dtype=torch.float16, device=where)
    return torch.cuda.Stream(where), matrix
