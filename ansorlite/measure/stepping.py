"""Running a plan one launch at a time, to read back all that its kernels store."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ansorlite.ir.extents import own_sizes
from ansorlite.runtime.archive import Package
from ansorlite.runtime.device import Device, Scratch
from ansorlite.runtime.tensors import (
    Array,
    concrete,
    corner,
    from_numpy,
    pack_weight,
    ready,
    torch_type,
    wait_until_written,
)


def run_one_by_one(
    package: Package, device: Device, inputs: Mapping[str, Array]
) -> dict[str, torch.Tensor]:
    """Every buffer after a run in which none is reused and nothing overlaps, on the CPU.

    The plan is for one set of sizes.
    """
    plan, where = package.plan, device.where
    given = {plan.inputs[name]: x for name, x in inputs.items()} | dict(plan.constants)
    buffers = {name: from_numpy(x) for name, x in given.items()}

    def zeros(name: str) -> torch.Tensor:
        buffer = plan.buffers[name]
        return torch.zeros(concrete(buffer.shape, {}), dtype=torch_type(buffer.dtype))

    for holder, cache in plan.caches.items():
        buffers[holder] = zeros(holder)
        corner(buffers[holder], buffers[cache.input].shape).copy_(buffers[cache.input])
    for launch in plan.launches:
        buffers |= {name: zeros(name) for name in launch.outputs if name not in buffers}
        operands = [
            wait_until_written(pack_weight(ready(buffers[name], where), packing))
            for name, packing in zip(launch.inputs, launch.spec.packings, strict=True)
        ]
        results = [wait_until_written(ready(buffers[name], where)) for name in launch.outputs]
        binary = package.binaries.get(launch.spec.digest)
        sizes = own_sizes(launch.bucket, {}) or {}
        run = device.bind(launch.spec, binary, operands + results, sizes, Scratch(where))
        run()
        buffers.update(zip(launch.outputs, (y.cpu() for y in results), strict=True))
    for holder, cache in plan.caches.items():
        present = buffers[cache.output] = zeros(cache.output)
        present.copy_(corner(buffers[holder], present.shape))
    return buffers
