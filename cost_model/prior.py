"""An analytical estimate of latency: what the search knows before it has measured anything."""

from __future__ import annotations

import math

from ansorlite.cost_model.features import Features
from ansorlite.plan.target import Target

# Microseconds, and rates for one multiprocessor in each microsecond.
_LAUNCH = 1.2
_PROGRAM = 0.7
_ROUND_TRIP = 0.55
_STEP = 0.06
_GATHER = 1.2
_CACHE_BYTES = 60e3
_OPERATIONS = 110e3
_SCALAR_READS = 25e3


def estimate_us(found: Features, target: Target) -> float:
    """The busiest multiprocessor's time: its throughput, or its chain of waits, or memory's."""
    queued = max(math.ceil(found.load), 1)
    waves = math.ceil(queued / found.occupancy)
    together = min(queued, found.occupancy)
    partials = found.block_rows * found.block_columns * 4 * (found.parts > 1)

    peak = target.tensor_tflops * 1e6 / target.multiprocessors
    wide = found.product_rows >= 16 * found.warps and found.warps >= 4
    efficiency = (0.85 if wide else 0.45) * min(found.product_columns / 128 + 0.25, 1.0)
    busy = min(together * found.warps / 4, 1.0)
    arithmetic = found.plain_operations / _OPERATIONS + found.scalar_reads / _SCALAR_READS
    compute = (found.tensor_flops / (peak * efficiency) + arithmetic) / busy
    traffic = (found.sector_bytes + found.written_bytes + 2 * partials) / _CACHE_BYTES
    throughput = queued * (max(compute, traffic) + 0.25 * min(compute, traffic))

    waits = _PROGRAM + found.steps * (_STEP + _ROUND_TRIP / max(found.stages - 0.5, 1))
    if found.parts > 1:
        waits += _GATHER + found.parts * partials / _CACHE_BYTES
    memory = (found.data_bytes + found.weight_bytes) / (target.bandwidth * 1e3)
    spills = max(found.elements_per_thread * max(found.products, 1) / 160, 1.0) ** 2
    spills *= 1 + 0.5 * (not found.products and found.elements_per_thread > 32)
    return _LAUNCH + spills * math.hypot(throughput, waves * waits, memory)
