"""Random inputs that are valid for a definition: indices in range, masks of zeros and ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import Apply, Const, Loaded, Reduce
from ansorlite.ir.extents import Sizes
from ansorlite.ir.graph import Program
from ansorlite.ir.index import bounds, evaluate, highest
from ansorlite.ir.node import walk
from ansorlite.ir.structure import factors, loads_in
from ansorlite.ir.tensor import Tensor
from ansorlite.measure.integer_uses import Use, integer_uses
from ansorlite.measure.quantized_samples import draw_quantized
from ansorlite.measure.tails import make_tails_count
from ansorlite.plan.plan import Plan
from ansorlite.runtime.tensors import Array, concrete, torch_type

#: A number of this size or more stands for infinity, as in a mask.
MASK_VALUES = 1e30
#: Positions start between half of this and this, where fp16 no longer holds every whole number.
_FAR_POSITIONS = 4096


def index_limits(definition: Definition, sizes: Sizes | None = None) -> dict[Tensor, int]:
    """Map each input that indices are made from to the size of their smallest table."""
    limits: dict[Tensor, int] = {}
    for node in walk(*definition.formulas):
        if isinstance(node, Loaded):
            for load in loads_in(node.value):
                size = max(evaluate(node.extent, sizes) if sizes else bounds(node.extent)[0], 1)
                limits[load.tensor] = min(limits.get(load.tensor, size), size)
    return limits


def network_inputs(
    network: Program | Plan,
    seed: int = 0,
    *,
    with_caches: bool = True,
    normal: tuple[float, float] = (0.0, 1.0),
) -> dict[str, Array]:
    """Valid inputs, with symbols at their highest.

    Floats have the mean and standard deviation of `normal`, and indices lie within their tables.
    """
    limits: dict[str, int] = {}
    for call in network.calls if isinstance(network, Program) else network.launches:
        if set(call.inputs).isdisjoint(network.inputs.values()):
            continue
        for x, limit in index_limits(call.definition).items():
            buffer = call.inputs[call.definition.inputs.index(x)]
            limits[buffer] = min(limits.get(buffer, limit), limit)
    random, samples, uses = np.random.default_rng(seed), {}, integer_uses(network)
    left_out = {cache.input for cache in network.caches.values() if not with_caches}
    for name, buffer in network.inputs.items():
        if buffer in left_out:
            continue
        dtype = network.buffers[buffer].dtype
        shape = [highest(extent) for extent in network.buffers[buffer].shape]
        values: Any
        if dtype in dtypes.FLOATS:
            values = random.normal(*normal, shape)
        elif buffer in limits:
            values = random.integers(min(limits[buffer], int(dtypes.limits(dtype)[1])), size=shape)
        else:
            values = _plain_integers(shape, dtype, uses[buffer], random)
        samples[name] = np.asarray(values).astype(dtypes.to_numpy(dtype))
    return samples


def _plain_integers(
    shape: list[int], dtype: str, uses: set[Use], random: np.random.Generator
) -> Array:
    """Positions count up along each row, and bytes of data are random. The rest are ones.

    Ones suit masks and lengths, but would hide any fault in an angle or in the layout of an image.
    """
    length = shape[-1] if shape else 1
    if Use.ANGLE in uses and length <= dtypes.limits(dtype)[1] // 2:
        steps = np.arange(length).reshape(shape[-1:])
        if uses == {Use.ANGLE}:
            top = min(_FAR_POSITIONS, int(dtypes.limits(dtype)[1]) // 2)
            return steps + random.integers(top // 2, top, [*shape[:-1], 1][: len(shape)])
        if length > 1:  # They may also say what a mask hides, or where a cache is written.
            return np.broadcast_to(steps, shape)
    if Use.OPERAND in uses and dtypes.ITEMSIZE[dtype] == 1:
        low, high = map(int, dtypes.limits(dtype))
        return random.integers(low, high + 1, shape)
    return np.ones(shape)


def _scales(definition: Definition) -> dict[Tensor, float]:
    """Shrink one operand of each long product, so that sums and biases are of like size."""
    scales: dict[Tensor, float] = {}
    for node in walk(*definition.formulas):
        if isinstance(node, Reduce) and node.op == "sum":
            parts = [loads_in(part) for part in factors(node.body) if loads_in(part)]
            if len(parts) > 1 and all(len(loads) == 1 for loads in parts):
                tensors = [loads[0].tensor for loads in parts]
                chosen = next((tensor for tensor in tensors if tensor.constant), tensors[-1])
                share = 1 / tensors.count(chosen)
                scales[chosen] = max(highest(node.extent), 1) ** (-0.5 * share)
    return scales


def float_masks(definition: Definition) -> set[Tensor]:
    """The inputs that are multiplied by a mask's value. Any but zeros and ones would overflow."""
    masks = set[Tensor]()
    for node in walk(*definition.formulas):
        match node:
            case Apply("mul", (mask, Const(factor)) | (Const(factor), mask)):
                if abs(factor) >= MASK_VALUES:
                    masks.update(load.tensor for load in loads_in(mask))
    return {x for x in masks if x.dtype in dtypes.FLOATS}


def spreads(definition: Definition, sizes: Sizes | None = None) -> list[float]:
    """Each input's standard deviation if it is of floats, or its upper bound if of integers."""
    limits, scales = index_limits(definition, sizes), _scales(definition)
    # Beside floats, integers that index nothing are masks. On their own they are numbers.
    plain = 2 if any(y.dtype in dtypes.FLOATS for y in definition.outputs) else 12
    return [
        scales.get(x, 1.0)
        if x.dtype in dtypes.FLOATS
        else min(limits.get(x, plain), int(dtypes.limits(x.dtype)[1]) + 1)
        for x in definition.inputs
    ]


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
    samples, widths = [], spreads(definition, sizes)
    for x, spread in zip(definition.inputs, widths, strict=True):
        shape = concrete(x.shape, sizes)
        if x.dtype in dtypes.FLOATS:
            values = torch.randn(shape, generator=generator, device=where)
            (values.abs_().add_(0.5) if positive else values).mul_(spread)
        else:
            values = torch.randint(int(spread), shape, generator=generator, device=where)
        samples.append(values)
    make_tails_count(definition, samples, widths, sizes, positive)
    draw_quantized(definition, samples, index_limits(definition), generator)
    masks = float_masks(definition)
    for x, values in zip(definition.inputs, samples, strict=True):
        if x in masks:
            values.bernoulli_(0.5, generator=generator)
    return [v.to(torch_type(x.dtype)) for v, x in zip(samples, definition.inputs, strict=True)]
