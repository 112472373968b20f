"""Products with weights: what their operands are, and which are left to their readers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache

from ansorlite.ir.definition import Definition, inliner, redirect_loads
from ansorlite.ir.expr import Apply, Load
from ansorlite.ir.index import Ix, highest, product
from ansorlite.ir.structure import factors, outermost_reductions, pairing, span, weights_of
from ansorlite.ir.tensor import Tensor


@lru_cache(maxsize=4096)
def plain_operand(definition: Definition) -> int | None:
    """The input that all its reductions multiply by weights, if they read no element twice."""
    found = set()
    for total in (total for stage in definition.stages for total in stage.reductions):
        others = [x for x in factors(total.body) if x.free and x not in weights_of(total)]
        match others:
            case [Load(x) as load] if (
                weights_of(total)
                and x in definition.inputs
                and (span(load.free) <= highest(x.size))
            ):
                found.add(x)
            case _:
                return None
    return definition.inputs.index(found.pop()) if len(found) == 1 else None


def product_rows(definition: Definition) -> Ix | None:
    """How many rows it multiplies by weights, if it does."""
    for total in (total for stage in definition.stages for total in stage.reductions):
        if weights := weights_of(total):
            return product(axis.extent for axis in total.free - weights[0].free)
    return None


@lru_cache(maxsize=1024)
def added_bias(definition: Definition, bare: Definition) -> int | None:
    """The input that a definition adds to what `bare` computes, if that is all their difference."""
    if len(definition.inputs) != len(bare.inputs) + 1 or definition.precision != bare.precision:
        return None
    match definition.formulas:
        case [Apply("add", (Load(bias), total) | (total, Load(bias)))] if bias.constant:
            others = [x for x in definition.inputs if x is not bias]
            pairs = [
                *zip(bare.inputs, others, strict=True),
                (bare.outputs[0], definition.outputs[0]),
            ]
            kinds = ({(x.shape, x.dtype, x.constant) for x in pair} for pair in pairs)
            is_same = redirect_loads(bare.formulas[0], dict(pairs)) is total
            if is_same and all(len(own) == 1 for own in kinds):
                return definition.inputs.index(bias)
    return None


def left_to_readers(
    groups: Mapping[Tensor, Sequence[Tensor]], needed: Container[Tensor], pieces: Container[Tensor]
) -> set[Tensor]:
    """Stored products whose readers can compute them instead, with no element computed twice.

    That is so for a rotary embedding, whose elements come in pairs, and for the `pieces` of caches
    that are slices of one product. `groups` has each stored stage with all that is fused into it.
    """
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for root, group in groups.items():
        for source in {source for stage in group for source in stage.sources}:
            readers[source].append(root)
    busy = {root for root, group in groups.items() if any(stage.reductions for stage in group)}
    left = set()
    for root, group in groups.items():
        totals, own = [total for stage in group for total in stage.reductions], readers[root]
        if root in needed or len(totals) != 1 or not weights_of(totals[0]):
            continue
        if not busy.isdisjoint(own) or sum(highest(x.size) for x in own) > highest(root.size):
            continue
        formulas = [inliner([*group, *groups[x]])(x.body) for x in own]
        paired = [pairing(formula, x.axes) for formula, x in zip(formulas, own, strict=True)]
        fits = all(
            pair or len(outermost_reductions(formula)) == 1
            for formula, pair in zip(formulas, paired, strict=True)
        )
        if fits and (any(paired) or any(x in pieces for x in own)):
            left.add(root)
            busy.update(own)
    return left
