"""Tensors: inputs, constants, and stages that give a formula for each element."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from ansorlite.errors import Error, expect
from ansorlite.ir import dtypes
from ansorlite.ir.checks import only_if_not_empty
from ansorlite.ir.expr import (
    Apply,
    Arithmetic,
    Const,
    Expr,
    Load,
    Loaded,
    NotNegative,
    Operand,
    Position,
    Reduce,
    apply,
    as_expr,
    as_index,
    cast,
    conjuncts,
    const,
    position,
    reduction,
)
from ansorlite.ir.index import (
    MAX_INDEX_STEPS,
    Axis,
    Index,
    Ix,
    Shape,
    bounds,
    flatten,
    highest,
    larger_of,
    product,
    symbols_in,
    unflatten,
    written_steps,
)
from ansorlite.ir.node import free, substitute, walk
from ansorlite.ir.size_text import dimension_names, shape_text

_MOST_OPERANDS = 64
_serial = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Arithmetic):
    """A stage has a `body` over its `axes`. Any other tensor is given from outside."""

    name: str
    shape: Shape
    dtype: str
    axes: tuple[Axis, ...] = ()
    body: Expr | None = None
    #: Known when the model is built, so it may be packed and fetched early.
    constant: bool = False
    value: np.ndarray[Any, Any] | None = None
    #: It is stored in its own type, whatever fusion and the precision would choose.
    kept: bool = False
    #: Orders tensors by when they were made.
    age: int = field(default_factory=itertools.count().__next__)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Ix:
        return product(self.shape)

    @property
    def indices(self) -> Shape:
        return tuple(axis.index for axis in self.axes)

    @cached_property
    def sources(self) -> tuple[Tensor, ...]:
        """The tensors that the body reads."""
        return tuple(dict.fromkeys(n.tensor for n in walk(self.body) if isinstance(n, Load)))

    @cached_property
    def has_symbols(self) -> bool:
        """Whether a symbol occurs in the tensor's shape or in its own formula."""
        return bool(symbols_in(self.shape, self.body))

    @cached_property
    def reductions(self) -> tuple[Reduce, ...]:
        return tuple(node for node in walk(self.body) if isinstance(node, Reduce))

    @cached_property
    def is_view(self) -> bool:
        """Whether reading this stage costs no more than a little index arithmetic."""
        if self.body is None or self.kept or not _is_view(self.body):
            return False
        return written_steps(self.body) <= MAX_INDEX_STEPS

    def at(self, indices: Sequence[Ix]) -> Expr:
        """The stage's formula for one element."""
        result: Expr = substitute(self.body, dict(zip(self.axes, indices, strict=True)))
        return result

    def __getitem__(self, key: Any) -> Expr:
        given = tuple(key) if isinstance(key, tuple | list) else (key,)
        if len(given) != self.rank:
            raise Error(f"{self!r} takes {self.rank} indices, not {len(given)}")
        if not all(isinstance(i, int | Index | Expr) for i in given):
            raise Error(f"{self!r} is indexed by integers, axes and elements, not by {key!r}")
        indices = tuple(
            0 if extent == 1 else as_index(i, extent) if isinstance(i, Expr) else i
            for i, extent in zip(given, self.shape, strict=True)
        )
        return self.at(indices) if self.is_view else Load(self, indices)

    def __iter__(self) -> NoReturn:
        raise Error(f"{self!r} is one tensor, and cannot be taken for a list")

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{shape_text(self.shape)}"

    @classmethod
    def operate(cls, op: str, *operands: Any) -> Any:
        return elementwise(lambda *values: apply(op, *values), *operands)

    def dim(self, axis: int) -> int:
        """A dimension's number, counted from the front."""
        if not -self.rank <= axis < self.rank:
            raise Error(f"axis {axis} is out of range for a tensor of rank {self.rank}")
        return axis % self.rank

    def astype(self, dtype: str) -> Tensor:
        return self if dtype == self.dtype else elementwise(lambda x: cast(x, dtype), self)

    def reshape(self, shape: Sequence[Ix]) -> Tensor:
        if product(shape) != self.size:
            raise Error(f"cannot reshape {shape_text(self.shape)} to {shape_text(shape)}")
        runs = _matching_runs(tuple(shape), self.shape)

        def element(*i: Ix) -> Expr:
            moved = (unflatten(flatten(i[a], shape[a]), self.shape[b]) for a, b in runs)
            return self[[index for run in moved for index in run]]

        return compute(shape, element)

    def transpose(self, *order: int) -> Tensor:
        if sorted(order) != list(range(self.rank)):
            raise Error(f"{list(order)} is not an order of {self.rank} dimensions")
        shape = [self.shape[dim] for dim in order]
        return compute(shape, lambda *i: self[[i[order.index(d)] for d in range(self.rank)]])

    def broadcast_at(self, indices: Sequence[Ix]) -> Expr:
        """The element that NumPy's broadcasting puts at these indices of a larger tensor."""
        return self[indices[len(indices) - self.rank :]]

    def reduce(
        self,
        op: str,
        axes: int | Iterable[int] | None = None,
        keepdims: bool = False,
        then: Callable[[Expr, Ix], Expr] = lambda total, count: total,
    ) -> Tensor:
        """Reduce over some dimensions, and finish each result with `then(total, count)`."""
        chosen = range(self.rank) if axes is None else [axes] if isinstance(axes, int) else axes
        dims = sorted({self.dim(axis) for axis in chosen})
        kept = [dim for dim in range(self.rank) if keepdims or dim not in dims]
        extents = [self.shape[dim] for dim in dims]

        def element(*outer: Ix) -> Expr:
            def term(*inner: Ix) -> Expr:
                at = dict(zip(kept, outer, strict=True)) | dict(zip(dims, inner, strict=True))
                return self[[at[dim] for dim in range(self.rank)]]

            return then(reduce_over(op, extents, term), product(extents))

        return compute([1 if dim in dims else self.shape[dim] for dim in kept], element)

    def sum(self, axes: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
        return self.reduce("sum", axes, keepdims)

    def max(self, axes: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
        return self.reduce("max", axes, keepdims)

    def mean(self, axes: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
        """The mean of integers is rounded towards zero. That of nothing is 0."""
        is_whole = self.dtype in dtypes.INTEGERS

        def divide(total: Expr, count: Ix) -> Expr:
            count = larger_of(count, 1)
            return cast(apply("idiv", total, count), self.dtype) if is_whole else total / count

        return (self.astype("int64") if is_whole else self).reduce("sum", axes, keepdims, divide)


def _matching_runs(first: Shape, second: Shape) -> list[tuple[slice, slice]]:
    """Cut two shapes of one size into runs of dimensions that have the same sizes in turn.

    Divisions by symbols do not always cancel, so it pays never to make them.
    """
    cuts = [(0, 0)]
    if symbols_in(first):
        ends = {product(second[:n]): n for n in range(1, len(second))}
        for n in range(1, len(first)):
            if (other := ends.get(size := product(first[:n]), 0)) > cuts[-1][1] and size != 0:
                cuts.append((n, other))
    pairs = itertools.pairwise([*cuts, (len(first), len(second))])
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairs]


def _is_view(body: Expr, paddings: int = 4) -> bool:
    match body:
        case Const() | Position() | NotNegative():
            return True
        case Load():
            return not any(isinstance(node, Loaded) for node in walk(body))
        case Apply("where", (condition, inner, Const())):
            padding = all(isinstance(part, NotNegative) for part in conjuncts(condition))
            return padding and paddings > 0 and _is_view(inner, paddings - 1)
    return False


def _checked_shape(shape: Iterable[Ix]) -> Shape:
    expect("a shape", shape, Iterable, "a list of sizes")
    extents = tuple(int(e) if isinstance(e, np.integer) else e for e in shape)
    if not all(isinstance(e, int | Index) and not free(e) and highest(e) >= 0 for e in extents):
        text = shape_text(extents)
        raise Error(f"{text} is not a shape: sizes are integers or symbols, from 0 up")
    if doubtful := [e for e in extents if bounds(e)[0] < 0]:
        raise Error(
            f"a size in {shape_text(extents)} cannot be shown to be 0 or more "
            f"for every {dimension_names(*doubtful)} in range"
        )
    return extents


def fold_by_halves(combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    """Fold by halves, which keeps a formula of many terms shallow."""
    if len(values) == 1:
        return values[0]
    middle = (len(values) + 1) // 2
    return combine(
        fold_by_halves(combine, values[:middle]), fold_by_halves(combine, values[middle:])
    )


def fresh_axes(shape: Iterable[Ix]) -> tuple[Axis, ...]:
    return tuple(Axis(f"a{next(_serial)}", extent) for extent in _checked_shape(shape))


def placeholder(
    shape: Sequence[Ix], dtype: str = "float32", *, name: str = "x", constant: bool = False
) -> Tensor:
    """An input. Mark weights as `constant`, so that kernels may have them packed."""
    return Tensor(name, _checked_shape(shape), dtypes.check_dtype(dtype), constant=constant)


def constant(value: np.ndarray[Any, Any]) -> Tensor:
    """A known tensor. One number, or integers in even steps, become a formula and need no load."""
    if value.dtype.name in dtypes.SUB_BYTE:
        return Tensor("w", value.shape, value.dtype.name, constant=True, value=value)
    dtype, axes = dtypes.check_dtype(value.dtype.name), fresh_axes(value.shape)
    body: Expr | None = None
    if value.size == 1 or (
        value.size and dtype not in dtypes.FLOATS and value.min() == value.max()
    ):
        body = const(value.flat[0], dtype)
    elif value.size and dtype == "int64" and np.abs(value.astype(float)).max() < 2**31:
        first = int(value.flat[0])
        steps = [
            int(value.take(min(1, extent - 1), dim).flat[0]) - first
            for dim, extent in enumerate(value.shape)
        ]
        grids = np.indices(value.shape, sparse=True)
        if np.array_equal(value, first + sum(g * s for g, s in zip(grids, steps, strict=True))):
            body = position(first + sum(a.index * s for a, s in zip(axes, steps, strict=True)))
    return Tensor("w", value.shape, dtype, axes, body, constant=True, value=value)


def parameter(number: int) -> Expr:
    """A known integer that is loaded, so that stages which differ only in it share a kernel."""
    return Tensor("w", (1,), "int64", constant=True, value=np.array([number], np.int64))[0]


def materialize(tensor: Tensor) -> Tensor:
    """Force a tensor to be stored, so that no reader recomputes it.

    Each pass of a scan or a sort ends with this.
    """
    if tensor.body is None or tensor.value is not None or tensor.kept:
        return tensor
    return Tensor("t", tensor.shape, tensor.dtype, tensor.axes, tensor.body, kept=True)


def few(tensors: Sequence[Tensor], merge: Callable[..., Tensor]) -> Sequence[Tensor]:
    """Merges neighbours until one kernel can take all: its parameters hold 512 addresses."""
    while len(tensors) > _MOST_OPERANDS:
        starts = range(0, len(tensors), _MOST_OPERANDS)
        tensors = [materialize(merge(*tensors[n : n + _MOST_OPERANDS])) for n in starts]
    return tensors


def _formula(element: Callable[..., Operand], axes: Sequence[Axis]) -> Expr:
    body = as_expr(element(*(axis.index for axis in axes)))
    return only_if_not_empty(body, (axis.extent for axis in axes))


def compute(shape: Sequence[Ix], element: Callable[..., Operand]) -> Tensor:
    """The tensor whose element at `i, j, ...` is `element(i, j, ...)`."""
    axes = fresh_axes(shape)
    body = _formula(element, axes)
    return Tensor("t", tuple(axis.extent for axis in axes), body.dtype, axes, body)


def reduce_over(op: str, extents: Ix | Sequence[Ix], term: Callable[..., Operand]) -> Expr:
    """The sum, product, maximum or minimum of `term(k, ...)` over all indices below `extents`."""
    axes = fresh_axes([extents] if isinstance(extents, int | Index) else extents)
    return reduction(op, axes, _formula(term, axes))


def sum_over(extents: Ix | Sequence[Ix], term: Callable[..., Operand]) -> Expr:
    return reduce_over("sum", extents, term)


def broadcast_shape(*shapes: Sequence[Ix]) -> Shape:
    result: list[Ix] = []
    for extents in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        long = set(extents) - {1}
        if len(long) > 1:
            raise Error(f"the shapes {', '.join(map(shape_text, shapes))} do not broadcast")
        result.append(long.pop() if long else 1)
    return tuple(reversed(result))


def elementwise(function: Callable[..., Operand], *operands: Tensor | Operand) -> Tensor:
    """Apply a function of scalars to tensors, which are broadcast together."""
    shape = broadcast_shape(*(x.shape for x in operands if isinstance(x, Tensor)))
    return compute(
        shape,
        lambda *i: function(*(x.broadcast_at(i) if isinstance(x, Tensor) else x for x in operands)),
    )


def topological(outputs: Iterable[Tensor], stop: Callable[[Tensor], bool]) -> list[Tensor]:
    """The outputs and all that they read, sources first. Tensors that meet `stop` are leaves."""
    order: dict[Tensor, None] = {}
    stack = [(tensor, False) for tensor in reversed(list(outputs))]
    while stack:
        tensor, entered = stack.pop()
        if entered:
            order[tensor] = None
        elif tensor not in order:
            stack.append((tensor, True))
            if not stop(tensor):
                stack.extend((source, False) for source in reversed(tensor.sources))
    return list(order)
