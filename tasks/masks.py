"""Long attention reads a padding mask as a stored additive bias.

Otherwise each thread compares 64-bit words at every step of its loop over the keys.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import lru_cache

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition, canonical, inliner, redirect_loads
from ansorlite.ir.expr import Expr, Load, Loaded, Reduce
from ansorlite.ir.graph import Call
from ansorlite.ir.index import Shape, highest
from ansorlite.ir.node import walk
from ansorlite.ir.structure import loads_in, outermost_reductions, softmax_average, span
from ansorlite.ir.tensor import Tensor, placeholder

#: With fewer scores or keys, the mask's own launch costs more than it saves.
_MANY_SCORES, _MANY_KEYS = 1 << 23, 256


def with_stored_masks(
    calls: Sequence[Call], state: Container[str], add_buffer: Callable[[Shape, str], Tensor]
) -> list[Call]:
    """The layers that have one mask share its call. `state` has the buffers that are updated."""
    biases: dict[tuple[Definition, tuple[str, ...]], str] = {}
    found = []
    for call in calls:
        if call.lookups or (parts := _mask_and_rest(call.definition)) is None:
            found.append(call)
            continue
        (mask, read), (rest, kept) = parts
        inputs = tuple(call.inputs[slot] for slot in read)
        if any(name in state for name in inputs):
            found.append(call)
            continue
        if (mask, inputs) not in biases:
            (y,) = mask.outputs
            biases[mask, inputs] = name = add_buffer(y.shape, y.dtype).name
            found.append(Call(mask, inputs, (name,), f"Mask {'x'.join(map(str, y.shape))}"))
        others = (call.inputs[slot] for slot in kept)
        found.append(replace(call, definition=rest, inputs=(*others, biases[mask, inputs])))
    return found


@lru_cache(maxsize=256)
def _mask_and_rest(definition: Definition) -> list[tuple[Definition, list[int]]] | None:
    """The mask's definition, and the attention's with that as its last input.

    Each comes with the numbers of the original's inputs that it reads.
    """
    totals = filter(softmax_average, outermost_reductions(*definition.formulas))
    if definition.earlier or not any(highest(total.extent) >= _MANY_KEYS for total in totals):
        return None
    if max(highest(stage.size) for stage in definition.stages) < _MANY_SCORES:
        return None
    inline = inliner(definition.stages)
    masks = (x for x in reversed(definition.stages) if _is_mask(inline(x.body)))
    if (stage := next(masks, None)) is None:
        return None
    formula = inline(stage.body)
    axes = tuple(axis for axis in stage.axes if axis in formula.free)
    shape, sources = tuple(axis.extent for axis in axes), {x.tensor for x in loads_in(formula)}
    read = [slot for slot, x in enumerate(definition.inputs) if x in sources]
    stored = Tensor("y", shape, stage.dtype, axes, formula)
    mask = canonical([definition.inputs[slot] for slot in read], [stored], definition.precision)

    bias, copies = placeholder(shape, stage.dtype), {x: x for x in definition.inputs}
    for each in definition.stages:
        own = Load(bias, tuple(axis.index for axis in axes))
        copies[each] = replace(
            each, body=own if each is stage else redirect_loads(each.body, copies)
        )
    rest = definition.of_copies([*definition.inputs, bias], copies)
    used = {x for each in rest.stages for x in each.sources}
    kept = [slot for slot, x in enumerate(rest.inputs[:-1]) if x in used]
    inputs = [*(definition.inputs[slot] for slot in kept), bias]
    return [(mask, read), (definition.of_copies(inputs, copies), kept)]


def _is_mask(formula: Expr) -> bool:
    """Whether it makes floats from 64-bit integers alone, and few different ones."""
    loads = loads_in(formula)
    return (
        formula.dtype in dtypes.FLOATS
        and {(load.dtype, load.tensor.constant) for load in loads} == {("int64", False)}
        and not any(isinstance(node, Loaded | Reduce) for node in walk(formula))
        and 1 < span(formula.free) <= max(highest(load.tensor.size) for load in loads)
    )
