"""Constant folding: stages that depend on no input are evaluated with NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ansorlite.errors import Unsupported
from ansorlite.frontend.assumptions import ASSUMED
from ansorlite.frontend.limits import check_folded
from ansorlite.frontend.sizes import (
    is_equal,
    is_list_of_sizes,
    sizes_in,
    static_sizes,
    tensor_of_sizes,
)
from ansorlite.ir import dtypes, scalars
from ansorlite.ir.checks import BoundsCheck
from ansorlite.ir.expr import Apply, Const, Load, Loaded, NotNegative, Position, Reduce
from ansorlite.ir.index import Axis, Div, Index, Ix, Mod, Product, flatten, highest, on_arrays
from ansorlite.ir.node import Visit, rewriter
from ansorlite.ir.quantization import without_float_casts
from ansorlite.ir.size_text import dimension_names
from ansorlite.ir.structure import span
from ansorlite.ir.tensor import Tensor, constant, topological

Array = np.ndarray[Any, Any]

#: Up to this many elements are folded even when the result is larger than what it came from.
SMALL = 1 << 16


class Undecided(Unsupported):
    """An operator needs a value that only a run can give."""

    tensor: Tensor | None = None


#: Gives such values, while a network is imported for one run. See `segments.py`.
ASK: ContextVar[Callable[[Tensor, Sequence[Tensor]], Array] | None] = ContextVar(
    "ask", default=None
)

_known: WeakKeyDictionary[Tensor, bool] = WeakKeyDictionary()


def is_known(tensor: Tensor) -> bool:
    for stage in topological([tensor], stop=lambda t: t in _known or t.value is not None):
        if stage not in _known:
            _known[stage] = stage.value is not None or (
                stage.body is not None
                and all(_known[source] for source in stage.sources)
                and not stage.has_symbols
            )
    return _known[tensor]


def value_of(tensor: Tensor, what: str = "this input", keep: Sequence[Tensor] = ()) -> Array:
    """A tensor's elements. If they depend on inputs, `keep` has what the caller goes on to use."""
    if tensor.size == 0:
        return np.zeros(static_sizes(tensor.shape), dtypes.to_numpy(tensor.dtype))
    if not is_known(tensor):
        if (ask := ASK.get()) is None:
            cause = _what_decides(tensor)
            error = Undecided(
                f"{what} must be known when the model is built, but depends on {cause}"
            )
            error.tensor = tensor
            raise error
        return ask(tensor, keep)
    if (whole := _reshaped_weight(tensor)) is not None:
        return whole
    values: dict[Tensor, Array] = {}
    for stage in _cone(tensor):
        values[stage] = _evaluate(stage, values) if stage.value is None else stage.value
    return values[tensor]


def _reshaped_weight(tensor: Tensor) -> Array | None:
    """The elements of a stage that only reshapes a weight, which need no copy."""
    if tensor.value is None and isinstance(load := tensor.body, Load):
        is_in_order = load.offset == flatten(tensor.indices, tensor.shape)
        if load.tensor.value is not None and is_in_order and load.tensor.size == tensor.size:
            return load.tensor.value.reshape(static_sizes(tensor.shape))
    return None


def _what_decides(tensor: Tensor) -> str:
    """What keeps a tensor from being known: an input's values, or else ranged dimensions."""
    stages = list(topological([tensor], stop=lambda t: t.value is not None))
    if any(stage.body is None and stage.value is None for stage in stages):
        return "an input"
    return f"the size of {dimension_names(*((stage.shape, stage.body) for stage in stages))}"


def integers(given: Tensor | list[int] | None, what: str) -> list[int]:
    """Axes or sizes, which newer opsets give as an input and older ones as an attribute."""
    if isinstance(given, Tensor):
        return [int(number) for number in value_of(given, what).flat]
    return list(given or ())


def extents(given: Tensor | Sequence[Ix] | None, what: str) -> list[Ix]:
    """Sizes from an input or an attribute, which may be expressions of ranged dimensions."""
    if not isinstance(given, Tensor):
        return list(given or ())
    found = None if is_known(given) else sizes_in(given)
    return list(integers(given, what)) if found is None else found


def is_true(condition: Tensor, keep: Sequence[Tensor] = ()) -> bool:
    """A condition. If flags or sizes decide it, the graph is imported once for each answer."""
    if not is_known(condition) and ASSUMED.get():
        match sizes_in(condition, with_flags=True):
            case [value]:
                return not is_equal(value, 0)
    return bool(value_of(condition, "the condition", keep).item())


def fold_constant(tensor: Tensor) -> Tensor:
    """A constant in the stage's place, if it can be had without growing or copying weights."""
    if tensor.body is None or tensor.value is not None or is_list_of_sizes(tensor):
        return tensor
    if is_quantized_weight(tensor) or not all(map(_is_at_hand, tensor.sources)):
        return tensor
    if tensor.is_view and any(map(is_quantized_weight, tensor.sources)):
        return tensor
    if any(stage.has_symbols for stage in (tensor, *tensor.sources)):
        sizes = sizes_in(tensor)
        return (
            tensor
            if sizes is None
            else tensor_of_sizes(sizes, static_sizes(tensor.shape), tensor.dtype)
        )
    work = span(_axes(tensor))
    given = sum(highest(source.size) for source in tensor.sources)
    if work > SMALL and (tensor.is_view or work > given):
        return tensor
    if tensor.is_view and (given > SMALL or not tensor.sources):
        return tensor
    return constant(value_of(tensor))


def loaded_constant(value: Array) -> Tensor:
    """A constant that keeps its type and is loaded, so that no task depends on its value."""
    return Tensor("w", value.shape, value.dtype.name, constant=True, value=value, kept=True)


def is_quantized_weight(tensor: Tensor) -> bool:
    """Whether it dequantizes a known matrix. It is not folded, since kernels read it narrow."""
    if tensor.body is None or sum(extent != 1 for extent in tensor.shape) < 2:
        return False
    match without_float_casts(tensor.body):
        case Apply("dequantize"):
            return is_known(tensor)
        case Load(source) if not tensor.is_view:
            return is_quantized_weight(source)
    return False


def _is_at_hand(tensor: Tensor) -> bool:
    is_formula = tensor.body is not None and not tensor.sources
    return tensor.value is not None or is_formula or is_quantized_weight(tensor)


def _cone(tensor: Tensor) -> list[Tensor]:
    return topological([tensor], stop=lambda t: t.value is not None)


def _axes(stage: Tensor) -> list[Axis]:
    return [*stage.axes, *(axis for total in stage.reductions for axis in total.axes)]


def _evaluate(stage: Tensor, values: dict[Tensor, Array]) -> Array:
    """Every axis, reduced or not, is one dimension of a broadcast grid."""
    axes = _axes(stage)
    shape = [highest(axis.extent) for axis in axes]
    check_folded(math.prod(filter(None, shape)), sum(highest(x.size) for x in stage.sources))
    grid = dict(zip(axes, np.indices(shape, sparse=True), strict=True))

    def rule(node: Any, visit: Visit) -> Any:
        match node:
            case Axis():
                return grid[node]
            case Index() | Div() | Mod() | Product():
                return on_arrays(node, visit)
            case Loaded(value, extent):
                return np.clip(visit(value), 0, highest(extent) - 1)
            case Const(number, dtype):
                return np.array(number).astype(dtypes.in_registers(dtype))
            case Position(index):
                return visit(index)
            case BoundsCheck(condition):
                return visit(condition)
            case NotNegative(index):
                return visit(index) >= 0
            case Load(tensor) if tensor.size == 0:  # Only ever under a false condition.
                return np.zeros((), dtypes.in_registers(tensor.dtype))
            case Load(tensor):
                taken = np.take(values[tensor].reshape(-1), visit(node.offset), mode="clip")
                return np.asarray(taken).astype(dtypes.in_registers(tensor.dtype))
            case Apply(op, operands, dtype):
                return scalars.compute(op, [visit(operand) for operand in operands], dtype)
            case Reduce(op, over, body):
                ufunc: Any = scalars.OPERATIONS[scalars.COMBINERS[op]]
                full = np.broadcast_arrays(visit(body), *(grid[axis] for axis in over))[0]
                return ufunc.reduce(full, tuple(map(axes.index, over)), keepdims=True)
        raise AssertionError(node)

    dtype = dtypes.to_numpy(stage.dtype)
    outer = shape[: stage.rank]
    if 0 in outer:
        return np.zeros(outer, dtype)
    with np.errstate(all="ignore"):
        padded = outer + [1] * (len(axes) - stage.rank)
        return np.broadcast_to(rewriter(rule)(stage.body), padded).reshape(outer).astype(dtype)
