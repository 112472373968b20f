"""What a narrower `precision` would gain an fp32 network: an estimate from its tasks' times."""

from __future__ import annotations

from collections.abc import Mapping

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.index import highest
from ansorlite.plan.target import Target

_LAUNCH_US = 2.5  # What no type takes off a kernel.
#: The shares of the nominal peaks that good kernels reach.
_OF_TENSOR_CORES, _OF_BANDWIDTH = 0.6, 0.75


def precision_gains(
    times_us: Mapping[Definition, float], calls: Mapping[Definition, int], target: Target
) -> dict[str, float]:
    """How many times as fast tf32 and fp16 would be. Empty unless its products are in full fp32.

    A task is taken to reach the roofline of the narrower type, unless it is faster already.
    """
    kinds = {kind for definition in times_us for kind in definition.operands.values()}
    if kinds != {"float32"} or any(x.precision not in (None, "fp32") for x in times_us):
        return {}

    def time_us(definition: Definition, dtype: str) -> float:
        own = times_us[definition]
        tensors = definition.inputs + definition.outputs
        size = sum(highest(x.size) * dtypes.ITEMSIZE[x.dtype] for x in tensors)
        shrunk = 0.5 if dtype == "float16" else 1.0
        if not definition.operands:
            return min(own, _LAUNCH_US + (own - _LAUNCH_US) * shrunk)
        products = definition.flops / (target.tensor_core_rate(dtype) * _OF_TENSOR_CORES * 1e6)
        memory = size * shrunk / (target.bandwidth * _OF_BANDWIDTH * 1e3)
        return min(own, _LAUNCH_US + products + memory)

    now = sum(calls[x] * time for x, time in times_us.items())
    return {
        precision: now / sum(calls[x] * time_us(x, dtype) for x in times_us)
        for precision, dtype in {"tf32": "tf32", "fp16": "float16"}.items()
    }
