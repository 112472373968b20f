"""Making one definition of several: one computed inside another, or some side by side."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ansorlite.ir import dtypes
from ansorlite.ir.checks import BoundsCheck
from ansorlite.ir.definition import Definition, Scatter, canonical
from ansorlite.ir.expr import Apply, Load, cast
from ansorlite.ir.index import Ix
from ansorlite.ir.node import Visit, rewriter
from ansorlite.ir.tensor import Tensor, compute, placeholder


def _copy_stages(
    definition: Definition, copies: dict[Tensor, Tensor], first_check: int, *, rounds: bool = True
) -> None:
    """Add its stages to `copies`, which has its inputs. Checks count on from `first_check`.

    Unless it `rounds`, its casts to 16-bit floats are left out.
    """

    def rule(node: Any, visit: Visit) -> Any:
        match node:
            case Load(tensor, indices):
                return Load(copies[tensor], tuple(map(visit, indices)))
            case BoundsCheck(condition, domain, number) if first_check:
                return BoundsCheck(condition, domain, first_check + number).rebuild(visit)
            case Apply("cast", (value,), dtype) if not rounds and dtype in dtypes.HALVES:
                return cast(visit(value), "float32")
        return None

    for stage in definition.stages:
        body = rewriter(rule)(stage.body)
        dtype = stage.dtype if stage in definition.outputs else body.dtype
        copies[stage] = Tensor(stage.name, stage.shape, dtype, stage.axes, body)


def _fresh(x: Tensor) -> Tensor:
    return placeholder(x.shape, x.dtype, constant=x.constant)


@lru_cache(maxsize=1024)
def inline_producer(
    producer: Definition,
    consumer: Definition,
    slot: int,
    checks: int = 0,
    rounding: str = "inner",
) -> Definition:
    """The consumer, with its input `slot` computed in place. The producer's inputs come first.

    The producer has that many bounds `checks`. `rounding` says where its values are still rounded
    to 16 bits: at its own casts ("inner"), nowhere ("none"), or only at its result ("result").
    """
    copies = {x: _fresh(x) for x in producer.inputs}
    given = list(copies.values())
    _copy_stages(producer, copies, 0, rounds=rounding == "inner")
    result = copies[producer.outputs[0]]
    assert result.body is not None
    body = result.body
    if rounding == "result" and result.dtype in dtypes.HALVES:
        body = cast(cast(body, "float32"), result.dtype)
    copies = {x: _fresh(x) for x in consumer.inputs}
    copies[consumer.inputs[slot]] = replace(result, dtype=body.dtype, body=body)
    _copy_stages(consumer, copies, checks)
    given += [copies[x] for number, x in enumerate(consumer.inputs) if number != slot]
    return consumer.of_copies(given, copies)


@lru_cache(maxsize=1024)
def side_by_side(
    members: tuple[tuple[Definition, tuple[Hashable, ...], int], ...],
) -> Definition:
    """One definition with all their outputs, each computed by programs of its own.

    A member comes with a key for each input, and its number of bounds checks. Inputs with one key
    become one, in the order in which they first appear.
    """
    inputs: dict[Hashable, Tensor] = {}
    outputs, scatters, checks = list[Tensor](), dict[int, Scatter](), 0
    for definition, keys, count in members:
        pairs: Sequence[tuple[Tensor, Hashable]] = list(zip(definition.inputs, keys, strict=True))
        copies = {x: inputs.setdefault(key, _fresh(x)) for x, key in pairs}
        _copy_stages(definition, copies, checks)
        for number, scatter in definition.scatters.items():
            scatters[len(outputs) + number] = Scatter(copies[scatter.places], scatter.size)
        outputs += (copies[y] for y in definition.outputs)
        checks += count
    precision = members[0][0].precision
    return canonical(list(inputs.values()), outputs, precision, None, scatters, apart=True)


def stack_copies(definition: Definition, inputs: Sequence[Tensor], count: int) -> Definition:
    """Compute a definition `count` times, for inputs that have gained a leading dimension."""
    copies = dict(zip(definition.inputs, inputs, strict=True))

    def element(stage: Tensor, copy: Ix, indices: Sequence[Ix]) -> Any:
        def rule(node: Any, visit: Visit) -> Any:
            if not isinstance(node, Load):
                return None
            source = copies[node.tensor]
            lead = (copy,) * (source.rank - node.tensor.rank)
            return Load(source, (*lead, *map(visit, node.indices)))

        return rewriter(rule)(stage.at(indices))

    *inner, output = definition.stages
    for stage in inner:
        copies[stage] = compute((count, *stage.shape), lambda c, *i, s=stage: element(s, c, i))
    shape = (*output.shape[:-1], count, output.shape[-1])
    wide = compute(shape, lambda *i: element(output, i[-2], (*i[:-2], i[-1])))
    stored = Tensor("y", shape, output.dtype, wide.axes, wide.body)
    return canonical(inputs, [stored], definition.precision)
