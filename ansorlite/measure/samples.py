"""Random inputs that are valid for a definition: indices in range, masks of zeros and ones."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition, inliner
from ansorlite.ir.expr import Loaded, Reduce
from ansorlite.ir.index import bounds, highest
from ansorlite.ir.node import walk
from ansorlite.ir.structure import factors, loads_in
from ansorlite.ir.tensor import Tensor
from ansorlite.runtime.tensors import concrete, torch_type


def index_limits(definition: Definition) -> dict[Tensor, int]:
    """For each input that indices are made from, the size of the smallest table they go into."""
    limits: dict[Tensor, int] = {}
    whole = inliner(definition.stages)
    for node in walk(*(whole(output.body) for output in definition.outputs)):
        if isinstance(node, Loaded):
            for load in loads_in(node.value):
                size = max(bounds(node.extent)[0], 1)
                limits[load.tensor] = min(limits.get(load.tensor, size), size)
    return limits


def _scales(definition: Definition) -> dict[Tensor, float]:
    """Shrink one operand of each long product, so that sums and biases are of like size."""
    scales: dict[Tensor, float] = {}
    whole = inliner(definition.stages)
    for node in walk(*(whole(output.body) for output in definition.outputs)):
        if isinstance(node, Reduce) and node.op == "sum":
            parts = [loads_in(part) for part in factors(node.body) if loads_in(part)]
            if len(parts) > 1 and all(len(loads) == 1 for loads in parts):
                tensors = [loads[0].tensor for loads in parts]
                chosen = next((tensor for tensor in tensors if tensor.constant), tensors[-1])
                share = 1 / tensors.count(chosen)
                scales[chosen] = max(highest(node.extent), 1) ** (-0.5 * share)
    return scales


def sample_inputs(
    definition: Definition,
    sizes: Mapping[str, int],
    where: torch.device,
    *,
    positive: bool = False,
    seed: int = 0,
) -> list[torch.Tensor]:
    """`positive` suits roots and logarithms."""
    generator = torch.Generator(where).manual_seed(seed)
    limits, scales = index_limits(definition), _scales(definition)
    samples = []
    # Beside floats, integers that index nothing are masks. On their own they are numbers.
    plain = 2 if any(y.dtype in dtypes.FLOATS for y in definition.outputs) else 12
    for x in definition.inputs:
        shape = concrete(x.shape, sizes)
        if x.dtype in dtypes.FLOATS:
            values = torch.randn(shape, generator=generator, device=where)
            values = (values.abs() + 0.5 if positive else values) * scales.get(x, 1.0)
        else:
            limit = min(limits.get(x, plain), int(dtypes.limits(x.dtype)[1]) + 1)
            values = torch.randint(limit, shape, generator=generator, device=where)
        samples.append(values.to(torch_type(x.dtype)))
    return samples
