"""What a network does with each of its integer inputs, which decides what values suit it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from ansorlite.ir import dtypes
from ansorlite.ir.checks import BoundsCheck
from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import Apply, Load, Loaded, Reduce
from ansorlite.ir.graph import Program
from ansorlite.ir.node import Visit, rewriter, walk
from ansorlite.ir.structure import loads_in
from ansorlite.ir.tensor import Tensor
from ansorlite.plan.plan import Plan


class Use(Enum):
    #: A sine or a cosine is taken of it, as of a token's position or a diffusion step.
    ANGLE = auto()
    #: It is summed against weights, as the pixels of an image are.
    OPERAND = auto()
    OTHER = auto()


#: What a value is made of: constants alone (None), constants and one element of an integer input
#: (that input's buffer), or anything else (`_MIXED`).
Origin = str | None
_MIXED = ""


def integer_uses(network: Program | Plan) -> defaultdict[str, set[Use]]:
    """By each integer input's buffer, where its elements end up after arithmetic with constants."""
    origins: dict[str, Origin] = {
        x: x if network.buffers[x].dtype in dtypes.INTEGERS else _MIXED
        for x in (*network.inputs.values(), *network.caches)
    }
    uses = defaultdict[str, set[Use]](set)
    for call in network.calls if isinstance(network, Program) else network.launches:
        given = tuple(map(origins.get, call.inputs))
        results: Sequence[Origin] = [_MIXED if _MIXED in given else None] * len(call.outputs)
        if any(given):
            results, found = _follow(call.definition, given)
            for buffer, use in found:
                uses[buffer].add(use)
        for name, origin in zip(call.outputs, results, strict=True):
            origins[name] = origin if origins.get(name, origin) == origin else _MIXED
    return uses


@lru_cache(maxsize=256)
def _follow(
    definition: Definition, given: tuple[Origin, ...]
) -> tuple[list[Origin], set[tuple[str, Use]]]:
    """The origin of each output, given that of each input, and the uses on the way."""
    tensors: dict[Tensor, Origin] = dict(zip(definition.inputs, given, strict=True))
    uses = set[tuple[str, Use]]()

    def end_in(use: Use, origins: Sequence[Origin]) -> Origin:
        uses.update((origin, use) for origin in origins if origin)
        return None if all(origin is None for origin in origins) else _MIXED

    def rule(node: Any, visit: Visit) -> list[Origin]:
        """In a list, since a rule's None means that it has no answer."""
        match node:
            case Apply(op, operands):
                origins = [visit(operand)[0] for operand in operands]
                varying = [origin for origin in origins if origin is not None]
                if op in ("sin", "cos"):
                    return [end_in(Use.ANGLE, origins)]
                is_chosen = op == "where" and origins[0] is None and len(set(varying)) == 1
                if node.dtype != "bool" and (len(varying) == 1 or is_chosen):
                    return varying[:1]
                return [end_in(Use.OTHER, origins)]
            case BoundsCheck(condition):
                return [end_in(Use.OTHER, visit(condition))]
            case Reduce(op, _, body):
                is_product = op == "sum" and any(x.tensor.constant for x in loads_in(body))
                return [end_in(Use.OPERAND if is_product else Use.OTHER, visit(body))]
        looked_up = (x for x in walk(node) if isinstance(x, Loaded))
        by_index = end_in(Use.OTHER, [visit(x.value)[0] for x in looked_up])
        return [tensors[node.tensor] if isinstance(node, Load) and by_index is None else by_index]

    origin_of = rewriter(rule)
    for stage in definition.stages:
        (tensors[stage],) = origin_of(stage.body)
    end_in(Use.OTHER, [tensors[scatter.places] for scatter in definition.scatters.values()])
    return [tensors[y] for y in definition.outputs], uses
