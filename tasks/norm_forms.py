"""Recognising a norm, however a file spells it, as `(x - centre) * scale * gain + bias`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.expr import Apply, Const, Expr, Load, Reduce, const
from ansorlite.ir.index import Axis, flatten
from ansorlite.ir.node import Visit, rewriter, walk
from ansorlite.ir.structure import loads_in
from ansorlite.tasks.norms import norm_rows

_ZERO = const(0, "float32")


@dataclass(frozen=True)
class NormForm:
    """`centre` and `scale` are formulas of a row, with no sums but of `x` and of its squares."""

    x: Load
    centre: Expr | None = None
    scale: Expr = const(1, "float32")  # noqa: RUF009
    #: The numbers of the inputs that multiply each column, and of the one that is then added.
    gains: tuple[int, ...] = ()
    bias: int | None = None


@lru_cache(maxsize=1024)
def norm_form(norm: Definition) -> NormForm | None:
    if norm_rows(norm) is None or norm.symbols:
        return None
    (y,), formula = norm.outputs, rewriter(_simplify)(norm.formulas[0])
    given = [x for x in norm.inputs if not x.constant]
    if len(given) != 1 or given[0].shape[-1:] != y.shape[-1:]:
        return None
    form = _form_of(formula, norm, y.axes[-1])
    if form is None or form.x.offset != flatten(y.indices, y.shape):
        return None
    row = [node for node in walk(form.centre, form.scale) if isinstance(node, Reduce)]
    terms = [_term_of(total) for total in row]
    places = {(*form.x.indices[:-1], total.axes[0].index) for total in row}
    is_plain = all(x.indices in places and x.tensor is form.x.tensor for x in loads_in(*row))
    outside = walk(form.centre, form.scale, stop=lambda node: isinstance(node, Reduce))
    is_of_sums = all(isinstance(node, Apply | Const | Reduce) for node in outside)
    return form if all(terms) and is_plain and is_of_sums else None


def with_sums(value: Expr, plain: Expr, squares: Callable[[Expr], Expr]) -> Expr:
    """A row's formula, given the sum of `x` and that of its squared distances from any centre."""

    def rule(node: Any, visit: Visit) -> Any:
        if isinstance(node, Reduce) and (term := _term_of(node)):
            return plain if term[1] is None else squares(visit(term[1]))
        return None

    result: Expr = rewriter(rule)(value)
    return result


def _term_of(total: Reduce) -> tuple[Load, Expr | None] | None:
    """What it sums: a load, or else that load's squared distance from a centre."""
    match total:
        case Reduce("sum", [_], Load() as x):
            return x, None
        case Reduce("sum", [axis], Apply("mul", (a, b))) if a is b:
            match a:
                case Load() as x:
                    return x, _ZERO
                case Apply("sub", (Load() as x, centre)) if axis not in centre.free:
                    return x, centre
    return None


def _simplify(node: Any, visit: Visit) -> Any:
    """Leave out casts between floats, and divisions by a row's length."""
    match node:
        case Apply("div", (Reduce() as total, Const(count))) if count:
            return visit(total) * const(1 / count, "float32")
        case Apply("cast", (value,), dtype) if {dtype, value.dtype} <= {"float32", *dtypes.HALVES}:
            return visit(value)
    return None


def _form_of(value: Expr, norm: Definition, column: Axis) -> NormForm | None:
    def vector(part: Expr) -> int | None:
        if isinstance(part, Load) and part.tensor.constant and part.offset == column.index:
            return norm.inputs.index(part.tensor) if part.tensor.size == column.extent else None
        return None

    match value:
        case Load(x) if not x.constant:
            return NormForm(value)
        case Apply("sub", (Load(x) as load, centre)) if not x.constant:
            return None if column in centre.free else NormForm(load, centre)
        case Apply("add" | "mul" | "div" as op, (a, b)):
            for inner, other in [(a, b)] if op == "div" else [(a, b), (b, a)]:
                if (form := _form_of(inner, norm, column)) is None or form.bias is not None:
                    continue
                if op != "add" and column not in other.free:
                    scale = form.scale * other if op == "mul" else form.scale / other
                    return replace(form, scale=scale)
                if op != "div" and (slot := vector(other)) is not None:
                    gains = (*form.gains, slot)
                    return replace(form, bias=slot) if op == "add" else replace(form, gains=gains)
    return None
