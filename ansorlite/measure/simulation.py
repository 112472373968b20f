"""A whole program, evaluated call by call with the kernels' reference and with no kernel.

It rounds where the kernels would, so it shows what a precision does before anything is compiled.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.extents import specialize
from ansorlite.ir.graph import Program
from ansorlite.measure.reference import StepHook, evaluate, places_of
from ansorlite.measure.samples import MASK_VALUES
from ansorlite.runtime.sizes import sizes_for
from ansorlite.runtime.tensors import (
    Array,
    concrete,
    corner,
    from_numpy,
    nearest_tf32,
    to_numpy,
    torch_type,
)

_HIGHEST_FP16 = dtypes.limits("float16")[1]
#: A relative L2 error of four roundings. Only values below fp16's normal range lose so much.
_MOST_LOST = 2**-9

#: Changes a float input of a task as the task reads it.
Shake = Callable[[Definition, torch.Tensor], torch.Tensor]


@dataclass
class Simulation:
    outputs: dict[str, Array] = field(default_factory=dict)
    #: By their names, the nodes whose values fp16 could not hold, and why. Those were not rounded.
    unfit: dict[str, str] = field(default_factory=dict)
    definitions: set[Definition] = field(default_factory=set)
    #: The nodes that were given an index outside their tables.
    bad_lookups: list[str] = field(default_factory=list)


def simulate(
    program: Program,
    inputs: Mapping[str, Array],
    where: torch.device,
    real: torch.dtype = torch.float32,
    at_step: StepHook | None = None,
    shake: Shake | None = None,
) -> Simulation:
    """Arithmetic is in the type `real`. With float64, nothing is rounded but what a cast rounds."""
    program = program.at(sizes_for(program, inputs))
    found, rounds = Simulation(), real == torch.float32
    buffers = {
        buffer: from_numpy(inputs[name]).to(where) for name, buffer in program.inputs.items()
    }
    ends = *program.outputs.values(), *program.caches
    calls = [part for call in program.calls for part in call.unfused()]
    reads = Counter([*ends, *(x for call in calls for x in call.inputs)])

    def narrow(value: torch.Tensor, dtype: str, what: str, nodes: tuple[str, ...]) -> torch.Tensor:
        if not rounds or value.dtype != torch.float32 or dtype not in (*dtypes.HALVES, "tf32"):
            return value
        if dtype == "float16" and nodes and (cause := _misfit(value)):
            found.unfit = dict.fromkeys(nodes, f"{what} {cause}") | found.unfit
            return value
        return nearest_tf32(value) if dtype == "tf32" else value.to(torch_type(dtype))

    def zeros(buffer: str, like: torch.Tensor) -> torch.Tensor:
        """Wide, so that it can hold what was too large to round."""
        shape, dtype = concrete(program.buffers[buffer].shape, {}), program.buffers[buffer].dtype
        held = real if dtypes.in_registers(dtype) == "float32" else like.dtype
        return like.new_zeros(shape, dtype=held)

    for name, cache in program.caches.items():
        past = buffers[cache.input]
        whole = buffers[name] = zeros(name, past)
        corner(whole, past.shape).copy_(narrow(past, program.buffers[name].dtype, "", ()))
    for call in calls:
        found.definitions.add(definition := specialize(call.definition, call.bucket))
        operands, given = definition.operands, []
        blamed = call.nodes if definition.apart else call.nodes[-1:]
        for x, name in zip(definition.inputs, call.inputs, strict=True):
            value = buffers[name] if name in buffers else from_numpy(program.constants[name])
            value = value.to(where).reshape(concrete(x.shape, {}))
            if shake and value.is_floating_point() and name in buffers:
                value = shake(definition, value)
            # A buffer of that very type was rounded when it was stored, unless it was unfit then.
            kind = operands.get(x, "") if operands.get(x) != x.dtype else ""
            given.append(narrow(value, kind, "an operand", blamed))
        failed: set[int] = set()
        results = evaluate(definition, given, {}, where, real, at_step, failed)
        found.bad_lookups += (node for n, node in enumerate(call.lookups) if n in failed)
        homes = zip(call.outputs, places_of(definition, given, {}, where), strict=True)
        for y, result, (name, places) in zip(definition.outputs, results, homes, strict=True):
            if name not in program.outputs.values():
                result = narrow(result, y.dtype, "its result", blamed)
            if not places.is_whole:
                result = places.put(
                    buffers[name] if name in buffers else zeros(name, result), result
                )
            buffers[name] = result
        reads.subtract(call.inputs)
        buffers = {name: value for name, value in buffers.items() if reads[name]}
    for name, cache in program.caches.items():
        shape = concrete(program.buffers[cache.output].shape, {})
        buffers[cache.output] = corner(buffers[name], shape)
    for name, buffer in program.outputs.items():
        declared = program.buffers[buffer]
        value = buffers[buffer].reshape(concrete(declared.shape, {}))
        found.outputs[name] = to_numpy(value.to(torch_type(declared.dtype)))
    return found


def _misfit(value: torch.Tensor) -> str | None:
    """Why fp16 cannot hold these values, if it cannot. What is not finite stays as it is."""
    finite = value.nan_to_num(0.0, 0.0, 0.0)
    if not finite.numel() or not (largest := float(finite.abs().max())):
        return None
    if largest > 0.99 * _HIGHEST_FP16:  # The kernels' own rounding may add a little.
        reach = "holds a mask's lowest value" if largest > MASK_VALUES else f"reaches {largest:.3g}"
        return f"{reach} on the samples, and fp16 ends at {_HIGHEST_FP16:.0f}"
    lost = ((finite.half() - finite) / largest).norm() / (finite / largest).norm()
    return (
        f"is at most {largest:.3g} on the samples, too small for fp16"
        if lost > _MOST_LOST
        else None
    )
