"""The range that the graph itself gives to a value, as a Clip or a sum of sigmoids does."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ansorlite.ir import dtypes, scalars
from ansorlite.ir.checks import BoundsCheck
from ansorlite.ir.expr import Apply, Const, Expr, Load, NotNegative, Position, Reduce
from ansorlite.ir.index import bounds, highest, symbols_in
from ansorlite.ir.node import Visit, rewriter, substitute
from ansorlite.ir.size_tables import grid_of, tabulate
from ansorlite.ir.tensor import Tensor, topological

Interval = tuple[float, float]

_ANY = -math.inf, math.inf
_RISING = "exp", "exp2", "tanh", "atan", "floor", "ceil", "round", "sqrt", "log1p", "log"
#: A longer list is no list of sizes, and a larger weight is taken to hold any values.
_MOST_SIZES, _MOST_SEARCHED = 64, 1 << 16


def range_of(tensor: Tensor) -> tuple[int, int] | None:
    """The lowest and highest values that an integer tensor can have, if they can be shown."""
    stages = topological([tensor], stop=lambda x: x.value is not None)
    if (table := _at_every_size(tensor, stages)) is not None:
        return int(table.min()), int(table.max())
    known: dict[Tensor, Interval] = {}
    with np.errstate(all="ignore"):
        for stage in stages:
            known[stage] = _of_stage(stage, known)
    low, high = known[tensor]
    return (int(low), int(high)) if math.isfinite(high - low) else None


def _at_every_size(tensor: Tensor, stages: Sequence[Tensor]) -> np.ndarray[Any, Any] | None:
    """The values of one number that follows from a few ranged sizes alone."""
    is_list = all(isinstance(x.size, int) and x.size <= _MOST_SIZES for x in stages)
    if not is_list or tensor.size != 1 or any(x.body is None and x.value is None for x in stages):
        return None
    if (grid := grid_of(symbols_in(*(x.body for x in stages)))) is None:
        return None

    def rule(node: Any, visit: Visit) -> Any:
        match node:
            case Const(number, dtype):
                return np.array(number).astype(dtypes.in_registers(dtype))
            case Position(index) | NotNegative(index):
                values = tabulate(index, grid)
                return values if isinstance(node, Position) else values >= 0
            case Load(x, at) if all(isinstance(i, int) for i in at):
                if x.value is not None:
                    return np.take(x.value, highest(node.offset), mode="clip")
                return visit(x.at(at))
            case Apply(op, operands, dtype):
                return scalars.compute(op, list(map(visit, operands)), dtype)
            case Reduce(op, axes, body) if isinstance(node.extent, int):
                places = np.ndindex(*(axis.bounds[1] + 1 for axis in axes))
                terms = (visit(substitute(body, dict(zip(axes, at, strict=True)))) for at in places)
                return reduce(scalars.OPERATIONS[scalars.COMBINERS[op]], terms)
        raise LookupError

    try:
        return np.asarray(rewriter(rule)(Load(tensor, (0,) * tensor.rank)))
    except LookupError:
        return None


def _of_stage(stage: Tensor, known: Mapping[Tensor, Interval]) -> Interval:
    if stage.dtype == "bool":
        return 0, 1
    if stage.value is not None and 0 < stage.value.size <= _MOST_SEARCHED:
        return _hull(stage.value.astype(float).ravel())
    if stage.body is None or stage.value is not None:
        return _ANY

    def rule(node: Expr, visit: Visit) -> Interval:
        match node:
            case Const(value):
                return _hull([value])
            case _ if node.dtype == "bool":
                return 0, 1
            case Position(index):
                return bounds(index)
            case Load(tensor):
                return known[tensor]
            case Reduce("sum", _, body):
                return _of_operation("mul", [visit(body), bounds(node.extent)])
            case Reduce("max" | "min", _, body):
                return tuple(visit(body))
            case Apply("cast", (value,), dtype) if dtype in dtypes.INTEGERS:
                low, high = np.trunc(visit(value))
                least, most = dtypes.limits(dtype)
                return (low, high) if least <= low and high <= most else _ANY
            case Apply("where", (BoundsCheck(), found, _)):  # Otherwise the run fails.
                return tuple(visit(found))
            case Apply(op, operands):
                return _of_operation(op, list(map(visit, operands)))
        return _ANY

    found: Interval = rewriter(rule)(stage.body)
    return found


def _hull(values: Any) -> Interval:
    low, high = float(np.min(values)), float(np.max(values))
    return _ANY if math.isnan(low) else (low, high)


def _of_operation(op: str, operands: Sequence[Interval]) -> Interval:
    a, b = np.array(operands[0], float), np.array(operands[-1], float)
    match op:
        case "cast":
            return operands[0]
        case "where":
            return _hull(operands[1:])
        case "add" | "sub":
            return _hull(a + b if op == "add" else a - b[::-1])
        case "neg":
            return _hull(-a)
        case "abs":
            return max(a[0], -a[1], 0), abs(a).max()
        case "mul":
            return _hull(np.nan_to_num(np.outer(a, b), posinf=math.inf, neginf=-math.inf))
        case "div" | "idiv" if b[0] > 0:
            quotients = _of_operation("mul", [operands[0], _hull(1 / b)])
            return quotients if op == "div" else (np.floor(quotients[0]), np.ceil(quotients[1]))
        case "rem" if b[0] > 0:
            return -b[1] if a[0] < 0 else 0, b[1]
        case "max" | "min":
            return _hull(np.maximum(a, b) if op == "max" else np.minimum(a, b))
        case _ if op in _RISING:
            return _hull(scalars.compute(op, [a], "float64"))
    return _ANY
