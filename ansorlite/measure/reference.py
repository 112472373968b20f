"""The reference: a definition evaluated stage by stage with torch, in double precision.

It shares nothing with the sketches: no inlining, no tiles, no packed weights, no flat offsets.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import torch

from ansorlite.ir import dtypes, scalars
from ansorlite.ir.checks import BoundsCheck
from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import Apply, Const, Expr, Load, Loaded, NotNegative, Position, Reduce, const
from ansorlite.ir.index import Axis, Div, Index, Mod, Product, Symbol, on_arrays
from ansorlite.ir.node import Node, Visit, rewriter, walk
from ansorlite.ir.structure import is_integer_product, is_step
from ansorlite.ir.tensor import Tensor
from ansorlite.measure.places import Places
from ansorlite.runtime.library import ieee_products
from ansorlite.runtime.tensors import concrete, torch_type

_CHUNK = 1 << 25  # Elements in the largest temporary.
_CHUNKS_HELD = 6  # All of a stage's temporaries together have at most that many times as much.

#: Computes a step, such as a rounding: it gets the node, a function for it, and the operands.
StepHook = Callable[..., torch.Tensor]

_RENAMED = {
    "idiv": lambda a, b: torch.div(a, torch.where(b == 0, 1, b), rounding_mode="trunc"),
    "rem": lambda a, b: torch.fmod(a, b if b.is_floating_point() else torch.where(b == 0, 1, b)),
    "round_clip": lambda x, low, high: torch.fmin(torch.fmax(x, low), high).round(),
    "dequantize": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "xor": torch.logical_xor,
    "not": torch.logical_not,
}
_REDUCERS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.sum,
    "prod": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}


def evaluate(
    definition: Definition,
    inputs: Sequence[torch.Tensor],
    sizes: Mapping[str, int],
    where: torch.device,
    real: torch.dtype = torch.float64,
    at_step: StepHook | None = None,
    failed: set[int] | None = None,
    steps: Callable[[Node], bool] = is_step,
) -> list[torch.Tensor]:
    """The outputs, with floats in the type `real` and integers in 64 bits.

    `at_step` computes the nodes that `steps` picks. The numbers of the bounds checks that fail are
    added to `failed`.
    """
    values = {
        x: _indexable(given.to(where)) for x, given in zip(definition.inputs, inputs, strict=True)
    }
    hooked = (node for node in walk(*(x.body for x in definition.stages)) if steps(node))
    hooks = dict.fromkeys(hooked, at_step) if at_step else {}
    stages = [_Stage(x, values, sizes, where, real, hooks, failed) for x in definition.stages]
    if definition.earlier:
        _take_steps(definition, stages, values)
    else:
        for each in stages:
            values[each.stage] = each.fill(each.empty())
    return [values[output] for output in definition.outputs]


def _take_steps(
    definition: Definition, stages: Sequence[_Stage], values: dict[Tensor, torch.Tensor]
) -> None:
    """Evaluate a recurrence one step at a time, but for the stages that need no earlier step."""
    stepped = {*definition.earlier, *definition.outputs}
    for each in stages:
        if not stepped.isdisjoint(each.stage.sources):
            stepped.add(each.stage)
        result = each.empty()
        values[each.stage] = result.zero_() if each.stage in stepped else each.fill(result)
    values.update(zip(definition.earlier, [values[y] for y in definition.outputs], strict=True))
    for step in range(len(values[definition.outputs[0]])):
        for each in (each for each in stages if each.stage in stepped):
            each.fill(values[each.stage], step)


def places_of(
    definition: Definition,
    inputs: Sequence[torch.Tensor],
    sizes: Mapping[str, int],
    where: torch.device,
) -> list[Places]:
    """Where each output lies in the tensor that it is stored in."""
    stages = tuple(scatter.places for scatter in definition.scatters.values())
    values = evaluate(Definition(definition.inputs, stages), inputs, sizes, where)
    flat = dict(zip(definition.scatters, values, strict=True))
    pairs = enumerate(zip(definition.outputs, definition.stored, strict=True))
    return [
        Places(concrete(y.shape, sizes), concrete(whole.shape, sizes), definition.part, flat.get(n))
        for n, (y, whole) in pairs
    ]


def _indexable(given: torch.Tensor) -> torch.Tensor:
    """torch cannot index every type. Most floats are widened only as they are read."""
    if given.is_floating_point() and given.itemsize == 1:
        return given.half()
    return given if given.is_floating_point() or given.itemsize == 1 else given.long()


def _working_type(dtype: str, real: torch.dtype) -> torch.dtype:
    if dtype in dtypes.FLOATS:
        return torch.float64 if dtype == "float64" else real
    return torch.bool if dtype == "bool" else torch.int64


def _wrap_around(value: torch.Tensor, dtype: str) -> torch.Tensor:
    """Integers overflow as their own type does."""
    if dtype not in dtypes.INTEGERS or dtypes.ITEMSIZE[dtype] == 8:
        return value
    low, high = dtypes.limits(dtype)
    return (value - low) % (high - low + 1) + low


def nearest_float8(x: torch.Tensor, dtype: str) -> torch.Tensor:
    """Ties go to even. What overflows becomes infinite, or NaN in a type without infinities."""
    kind = dtypes.FLOAT8[dtype]
    exponent = (torch.frexp(x).exponent - 1).clamp(min=1 - kind.bias) - kind.mantissa_bits
    gap = ((exponent.clamp(max=127) + 127) << 23).view(torch.float32)
    nearest = (x / gap).round() * gap
    beyond = x * (math.nan if kind.overflow_code == kind.nan_code else math.inf)
    return torch.where(nearest.abs() > dtypes.limits(dtype)[1], beyond, nearest)


def _factors(value: Expr) -> list[Expr]:
    if isinstance(value, Apply) and value.op == "mul":
        return [factor for operand in value.operands for factor in _factors(operand)]
    return [value]


class _Stage:
    """Each axis of the stage, reduced or not, is one dimension of a broadcast grid."""

    def __init__(
        self,
        stage: Tensor,
        values: Mapping[Tensor, torch.Tensor],
        sizes: Mapping[str, int],
        where: torch.device,
        real: torch.dtype,
        hooks: Mapping[Node, StepHook],
        failed: set[int] | None,
    ) -> None:
        self.stage, self.values, self.sizes = stage, values, sizes
        self.where, self.real, self.hooks, self.failed = where, real, hooks, failed
        summed = (axis for total in stage.reductions for axis in total.axes)
        self.axes = list(dict.fromkeys([*stage.axes, *summed]))
        self.ranges: dict[Axis, range] = {}

    def empty(self) -> torch.Tensor:
        dtype = _working_type(self.stage.dtype, self.real)
        return torch.empty(concrete(self.stage.shape, self.sizes), dtype=dtype, device=self.where)

    def fill(self, result: torch.Tensor, step: int | None = None) -> torch.Tensor:
        """Compute all of `result`, or only that position of its first dimension."""
        extents = concrete(tuple(axis.extent for axis in self.axes), self.sizes)
        whole = dict(zip(self.axes, map(range, extents), strict=True))
        whole |= {} if step is None else {self.axes[0]: range(step, step + 1)}
        temporaries, chunks = self._temporaries, [whole] if result.numel() else []
        while chunks:
            ranges = self.ranges = chunks.pop()
            sizes = [math.prod(len(ranges[axis]) for axis in axes) for axes in temporaries]
            largest = temporaries[sizes.index(max(sizes))]
            own = [axis for axis in self.stage.axes if axis in largest and len(ranges[axis]) > 1]
            if own and max(*sizes, sum(sizes) // _CHUNKS_HELD) > _CHUNK:
                axis = max(own, key=lambda axis: len(ranges[axis]))
                half = len(ranges[axis]) // 2
                chunks += [
                    ranges | {axis: part} for part in (ranges[axis][:half], ranges[axis][half:])
                ]
            else:
                held: dict[Node, Any] = {}
                value = self._grid(rewriter(self._value, held)(self.stage.body))
                held.clear()
                place = tuple(slice(ranges[a].start, ranges[a].stop) for a in self.stage.axes)
                result[place] = value.reshape(value.shape[: self.stage.rank])
        return result

    @cached_property
    def _temporaries(self) -> list[frozenset[Axis]]:
        """The axes of each value that is held whole; einsum never forms a sum's full product."""
        found = [frozenset(self.stage.axes)]
        for total in self.stage.reductions:
            parts = _factors(total.body) if total.op == "sum" else [total.body]
            found += [node.free for node in walk(*parts)]
        return found

    def _grid(self, value: Any) -> torch.Tensor:
        tensor = torch.as_tensor(value, device=self.where)
        return tensor.reshape([1] * len(self.axes)) if tensor.ndim == 0 else tensor

    def _along(self, axis: Axis) -> torch.Tensor:
        taken = self.ranges[axis]
        shape = [len(taken) if other is axis else 1 for other in self.axes]
        return torch.arange(taken.start, taken.stop, device=self.where).reshape(shape)

    def _value(self, node: Any, visit: Visit) -> Any:
        match node:
            case Axis():
                return self._along(node)
            case Symbol(name):
                return self.sizes[name]
            case Index() | Div() | Mod() | Product():
                return on_arrays(node, visit)
            case Loaded(value, extent):
                return visit(value).clamp(0, visit(extent) - 1)
            case Const(number, dtype):
                if dtype == "uint64":  # torch has only the signed type, with the same bits.
                    number = (number + 2**63) % 2**64 - 2**63
                return self._grid(torch.tensor(number, dtype=_working_type(dtype, self.real)))
            case Position(index):
                return self._grid(visit(index))
            case BoundsCheck(condition, domain, number):
                if self.failed is not None:
                    inside = ((visit(i) >= 0) & (visit(i) < visit(extent)) for i, extent in domain)
                    if reduce(operator.and_, inside, ~visit(condition)).any():
                        self.failed.add(number)
                return visit(condition)
            case NotNegative(index):
                return self._grid(visit(index) >= 0)
            case Load(tensor, indices):
                read = self._load(self.values[tensor], [self._grid(visit(i)) for i in indices])
                return read.to(_working_type(tensor.dtype, self.real))
            case Apply(_, operands) if node in self.hooks:
                return self.hooks[node](node, partial(self._apply, node), *map(visit, operands))
            case Apply(_, operands):
                return self._apply(node, *map(visit, operands))
            case Reduce():
                return _wrap_around(self._reduce(node, visit), node.dtype)
        raise AssertionError(node)

    def _apply(self, node: Apply, *values: torch.Tensor) -> torch.Tensor:
        dtype, x = node.dtype, values[0]
        if node.op == "cast" and dtype in dtypes.FLOAT8:
            return nearest_float8(x.to(self.real), dtype)
        if node.op == "cast":
            rounded = x.to(torch_type(dtype)) if dtype in dtypes.FLOATS else x
            return _wrap_around(rounded.to(_working_type(dtype, self.real)), dtype)
        if node.op == "bits":
            exact = x.to(torch_type(dtypes.in_registers(node.operands[0].dtype)))
            return exact.view(torch_type(dtype)).to(_working_type(dtype, self.real))
        if (node.op, dtype) == ("bitwise_right_shift", "uint64"):
            sign = torch.full_like(values[1], -2) << (63 - values[1])
            return (x >> values[1]) & ~sign
        function: Any = _RENAMED.get(node.op) or getattr(torch, node.op)
        return _wrap_around(function(*values), dtype)

    def _load(self, data: torch.Tensor, indices: list[torch.Tensor]) -> torch.Tensor:
        """Indices outside the tensor are clamped: a condition discards what they give."""
        if not data.numel():
            return self._grid(data.new_zeros(()))
        clamped = (i.clamp(0, extent - 1) for i, extent in zip(indices, data.shape, strict=True))
        return self._grid(data[tuple(clamped)])

    def _reduce(self, total: Reduce, visit: Visit) -> torch.Tensor:
        dims = [self.axes.index(axis) for axis in total.axes]
        parts = [visit(factor) for factor in _factors(total.body)]
        if is_exact := is_integer_product(total):  # Double precision holds such sums exactly.
            parts = [part.double() for part in parts]
        if total.op == "sum" and len(parts) > 1 and all(p.is_floating_point() for p in parts):
            dtype = reduce(torch.promote_types, (part.dtype for part in parts))
            parts += [torch.ones_like(self._along(axis)) for axis in total.axes]
            operands = []
            for part in parts:
                long = [dim for dim, size in enumerate(part.shape) if size != 1]
                operands.append((part.to(dtype).reshape([part.shape[dim] for dim in long]), long))
            shape = list(np.broadcast_shapes(*(part.shape for part in parts)))
            kept = [dim for dim, size in enumerate(shape) if size != 1 and dim not in dims]
            with ieee_products():
                result = _einsum(operands, kept)
            result = result.long() if is_exact else result
            return result.reshape([1 if dim in dims else size for dim, size in enumerate(shape)])
        value: torch.Tensor = torch.broadcast_tensors(
            visit(total.body), *map(self._along, total.axes)
        )[0]
        if not value.numel():
            shape = [1 if dim in dims else size for dim, size in enumerate(value.shape)]
            nothing = const(scalars.identity(total.op, total.dtype), total.dtype)
            return self._grid(self._value(nothing, visit)).expand(shape)
        for dim in dims:
            value = _REDUCERS[total.op](value, dim, keepdim=True)
        return value


def _einsum(operands: list[tuple[torch.Tensor, list[int]]], kept: list[int]) -> torch.Tensor:
    """Multiply pairs, always the one with the smallest result, as einsum alone might not."""
    sizes = {d: n for tensor, dims in operands for d, n in zip(dims, tensor.shape, strict=True)}

    def left_by(a: int, b: int) -> list[int]:
        needed = {d for n, (_, dims) in enumerate(operands) if n not in (a, b) for d in dims}
        return sorted({*operands[a][1], *operands[b][1]} & needed.union(kept))

    while len(operands) > 1:
        pairs = [(a, b) for b in range(len(operands)) for a in range(b)]
        a, b = min(pairs, key=lambda pair: math.prod(sizes[d] for d in left_by(*pair)))
        dims = left_by(a, b)
        joined = torch.einsum(*operands[a], *operands[b], dims)
        operands = [each for n, each in enumerate(operands) if n not in (a, b)] + [(joined, dims)]
    return operands[0][0]
