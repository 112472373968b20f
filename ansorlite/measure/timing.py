"""Timing on the GPU, with events around replays of a CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ansorlite.runtime.device import Work

_HEAD_START_CYCLES = 200_000  # About 100 us.
_LONGEST_HEAD_START = 128 * _HEAD_START_CYCLES
_MOST_US, _FEWEST_ROUNDS = 1e6, 3


def affordable_rounds(wanted: int, round_us: float) -> int:
    """Work so long that its rounds would take over a second gets fewer, but at least three."""
    return min(wanted, max(int(_MOST_US / round_us), _FEWEST_ROUNDS))


def time_us(
    runs: Sequence[Work], rounds: int, repeats: int = 1, before: Work | None = None
) -> list[list[float]]:
    """The GPU time of each piece of work in each round. They take turns, to share any drift.

    `before` precedes each timing, and is not counted.
    """
    marks = [_record_events(run, repeats, before) for _ in range(rounds) for run in runs]
    torch.cuda.synchronize()
    times = [1000 * start.elapsed_time(end) / repeats for start, end in marks]
    return [times[first :: len(runs)] for first in range(len(runs))]


def paced_us(runs: Sequence[Work], rounds: int, repeats: int) -> list[list[float]]:
    """Like `time_us`, but the host gets no head start, so its launch overhead counts too."""
    times: list[list[float]] = [[] for _ in runs]
    for run, own in list(zip(runs, times, strict=True)) * rounds:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        run()
        start.record()
        for _ in range(repeats):
            run()
        end.record()
        end.synchronize()
        own.append(1000 * start.elapsed_time(end) / repeats)
    return times


def _record_events(
    run: Work, repeats: int, before: Work | None
) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    """The GPU spins while the host queues the work, or it would time the host's pauses too.

    With every core compiling, those are long. So a timing counts only if the GPU had not reached
    its start when the host was done, and is otherwise taken again with a longer head start.
    """
    cycles = _HEAD_START_CYCLES
    while True:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(cycles)
        if before is not None:
            before()
        start.record()
        for _ in range(repeats):
            run()
        end.record()
        if not start.query() or cycles >= _LONGEST_HEAD_START:
            return start, end
        cycles *= 2
