"""An analytical estimate of latency: what the search knows before it has measured anything.

The constants were fitted to timings on an H100. The estimate only has to rank schedules roughly:
the learnt model corrects it as soon as measurements arrive.
"""

from __future__ import annotations

import math

from ansorlite.cost_model.features import Features
from ansorlite.plan.target import Target

# Microseconds.
_LAUNCH = 1.25
_UNHIDDEN_LAUNCH = 0.35
_PROGRAM = 0.22
_ROUND_TRIP = 0.4
_STEP = 0.03
_GATHER = 2.3
_TRANSFER = 0.35
# What one multiprocessor gets through in a microsecond.
_CACHE_BYTES = 110e3
_OPERATIONS = 380e3
_SCALAR_READS = 8e3
# Shares of the tensor cores' peak, with a full warp group and without one.
_WIDE = 0.74
_NARROW = 0.26
# Slowdowns: without a second program to fill the gaps, and for each stage too few.
_ALONE = 0.04
_SHALLOW = 0.3
_MOST_ACCUMULATED = 140.0  # Elements in a thread before it runs out of registers.
_MOST_HELD = 48.0


def estimate_us(found: Features, target: Target) -> float:
    """The busiest multiprocessor's time: its throughput, or its chain of waits, or memory's."""
    queued = max(math.ceil(found.load), 1)
    partials = found.block_rows * found.block_columns * 4 * (found.parts > 1)

    peak = target.tensor_tflops * 1e6 / target.multiprocessors
    wide = found.product_rows >= 64 and found.warps >= 4
    efficiency = (_WIDE if wide else _NARROW) * min(found.product_columns / 128 + 0.25, 1.0)
    busy = min(found.resident_warps / 4, 1.0)
    arithmetic = found.plain_operations / _OPERATIONS + found.scalar_reads / _SCALAR_READS
    compute = (found.tensor_flops / (peak * efficiency) + arithmetic) / busy
    traffic = (found.sector_bytes + found.written_bytes + 2 * partials) / _CACHE_BYTES
    throughput = queued * (max(compute, traffic) + 0.25 * min(compute, traffic))

    waits = _PROGRAM + found.steps * (_STEP + _ROUND_TRIP / min(found.stages, 4))
    waits += _TRANSFER * (found.windows > 0)
    if found.parts > 1:
        waits += _GATHER + found.parts * partials / _CACHE_BYTES
    touched = found.programs * (found.read_bytes + found.written_bytes)
    memory = min(found.data_bytes + found.weight_bytes, touched) / (target.bandwidth * 1e3)

    room = _MOST_ACCUMULATED / found.products if found.products else _MOST_HELD
    slowdown: float = max(found.elements_per_thread / room, 1.0) ** 0.7
    slowdown *= 1 + _ALONE * (found.occupancy == 1)
    if found.products and found.steps > 2:
        slowdown *= 1 + _SHALLOW * max(3 - found.stages, 0) ** 2
    launch = _LAUNCH + _UNHIDDEN_LAUNCH * (not found.overlap)
    return launch + slowdown * math.hypot(throughput, found.waves * waits, memory)
