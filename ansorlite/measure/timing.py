"""Timing on the GPU, with events around replays of a CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ansorlite.runtime.device import Run

_HEAD_START_CYCLES = 150_000


def time_us(
    runs: Sequence[Run], rounds: int, repeats: int = 1, before: Run | None = None
) -> list[list[float]]:
    """For each run, its time in each round. Runs take turns, so that drift hits all alike.

    `before` precedes each timing. By default it keeps the GPU busy while the host queues the work.
    """
    marks = []
    for _ in range(rounds):
        for run in runs:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            if before is None:
                torch.cuda._sleep(_HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
            else:
                before()
            start.record()
            for _ in range(repeats):
                run()
            end.record()
            marks.append((start, end))
    torch.cuda.synchronize()
    times = [1000 * start.elapsed_time(end) / repeats for start, end in marks]
    return [times[first :: len(runs)] for first in range(len(runs))]
