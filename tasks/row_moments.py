"""Products that store the moments of their rows for a norm, and those that finish it from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition, canonical
from ansorlite.ir.expr import TRUE, Expr, Load, Reduce, apply, cast, const, inside
from ansorlite.ir.index import Axis, Ix, Shape, constant_part, flatten, highest, terms, unflatten
from ansorlite.ir.node import Visit, free, rewriter
from ansorlite.ir.structure import (
    factors,
    loads_in,
    loads_of,
    multiply,
    outermost_reductions,
    weights_of,
)
from ansorlite.ir.summaries import MOST_RUNS, RUN_LENGTHS
from ansorlite.ir.tensor import Tensor, compute, placeholder, sum_over
from ansorlite.tasks.norm_forms import NormForm, with_sums

#: A tile spans whole runs, so a result must have this many squares of that side to fill a GPU.
_FEWEST_TILES = 96
#: A row whose variance is below this share of its mean's square is constant in 16 bits.
_CONSTANT_ROW = 2.0**-20


@dataclass(frozen=True)
class View:
    """A product's input `slot`, a weight, as that product reads it, with the terms last."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def _is_plain_product(definition: Definition, dtype: str) -> bool:
    """Whether it only multiplies stored values by weights, both in that 16-bit type."""
    totals = outermost_reductions(*definition.formulas)
    return (
        len(definition.outputs) == 1
        and not definition.earlier
        and dtype in dtypes.HALVES
        and set(definition.operands.values()) == {dtype}
        and all(len(weights_of(total)) == 1 for total in totals)
        and all([type(x) for x in factors(t.body) if x.free] == [Load, Load] for t in totals)
    )


@lru_cache(maxsize=1024)
def run_length(producer: Definition) -> int | None:
    """How many columns share a mean, if it is a product with its columns as the last dimension."""
    y = producer.outputs[0]
    if not _is_plain_product(producer, y.dtype) or producer.part or producer.scatters:
        return None
    totals = outermost_reductions(*producer.formulas)
    if any(x.free & weights_of(x)[0].free != {y.axes[-1]} for x in totals):
        return None
    length, size = highest(y.shape[-1]), highest(y.size)
    fitting = [run for run in RUN_LENGTHS if length % run == 0 and length <= run * MOST_RUNS]
    suited = [run for run in fitting if size >= _FEWEST_TILES * run * run] or fitting[-1:]
    return next(iter(suited), None)


@lru_cache(maxsize=1024)
def can_finish(reader: Definition, slot: int, dtype: str) -> bool:
    """Whether it is a product that reads that input in its epilogue, or sums over its rows."""
    x, (formula, *places) = reader.inputs[slot], reader.formulas
    if places or x.dtype != dtype or not _is_plain_product(reader, dtype):
        return False

    def is_along_rows(total: Reduce, load: Load) -> bool:
        (weight,), (axis, *others) = loads_in(*weights_of(total)), total.axes
        return (
            not others
            and (load.indices[-1], x.shape[-1]) == (axis.index, axis.extent)
            and all(axis not in free(index) for index in load.indices[:-1])
            and inside(weight.indices, weight.tensor.shape) is TRUE
            and all(isinstance(a, Axis) and n > 0 for a, n in terms(weight.offset).items())
        )

    totals = outermost_reductions(formula)
    return all(inside(load.indices, x.shape) is TRUE for load in loads_of(x, formula)) and all(
        is_along_rows(total, load) for total in totals for load in loads_of(x, total)
    )


@lru_cache(maxsize=256)
def with_moments(producer: Definition, run: int, keeps_result: bool) -> Definition:
    """It takes the gain too, and also gives `x * gain` and each run's mean and deviation."""
    (y,) = producer.outputs
    assert y.body is not None
    x = replace(y, dtype=y.body.dtype)
    gain = placeholder(y.shape[-1:], "float32", constant=True)
    runs = (*y.shape[:-1], y.shape[-1] // run)

    def mean_of(i: Shape, term: Callable[[Expr], Expr]) -> Expr:
        def element(r: Ix) -> Expr:
            return term(cast(Load(x, (*i[:-1], i[-1] * run + r)), "float32"))

        return sum_over([run], element) * (1 / run)

    def deviation(*i: Ix) -> Expr:
        mean = Load(means, i)
        return apply("sqrt", apply("max", mean_of(i, lambda v: v * v) - mean * mean, 0))

    scaled = replace(compute(y.shape, lambda *i: Load(x, i) * gain[i[-1]]), dtype=y.dtype)
    means = compute(runs, lambda *i: mean_of(i, lambda v: v))
    kept = [replace(compute(y.shape, lambda *i: Load(x, i)), dtype=y.dtype)] * keeps_result
    outputs = [*kept, scaled, means, compute(runs, deviation)]
    return canonical([*producer.inputs, gain], outputs, producer.precision)


@lru_cache(maxsize=256)
def with_norm(
    reader: Definition, slot: int, form: NormForm, run: int
) -> tuple[Definition, list[tuple[str, View | None]]]:
    """The reader of what `with_moments` stores, and the vector that each further input is.

    That is one of the norm's own, or else its product with a weight.
    """
    x, y, needs = form.x.tensor, reader.inputs[slot], dict[tuple[str, View | None], Tensor]()
    scaled, runs = placeholder(x.shape, x.dtype), (*x.shape[:-1], x.shape[-1] // run)
    means, deviations = placeholder(runs), placeholder(runs)
    centres, scales = _row_stages(form, means, deviations)

    def vector(role: str, at: Shape, view: View | None = None) -> Expr:
        shape = view.shape[:-1] if view else [1] if role == "largest" else x.shape[-1:]
        return needs.setdefault((role, view), placeholder(shape, constant=True))[at]

    def finish(row: Shape, value: Expr, at: Shape, view: View | None = None) -> Expr:
        if centres is not None:
            value -= Load(centres, row) * vector("gain", at, view)
        value *= Load(scales, row) * vector("largest", (0,))
        return value if form.bias is None else value + vector("bias", at, view)

    def rule(node: Any, _: Visit) -> Any:
        if not isinstance(node, Load | Reduce) or not loads_of(y, node):
            return None
        (load,) = loads_of(y, node)
        row = unflatten(flatten(load.indices[:-1], y.shape[:-1]), x.shape[:-1])
        stored = Load(scaled, (*row, load.indices[-1]))
        if isinstance(node, Load):
            return finish(row, stored, load.indices[-1:])
        (weight,) = loads_in(*weights_of(node))
        steps, start = terms(weight.offset), constant_part(weight.offset)
        columns = sorted(weight.free & node.free, key=lambda axis: (-steps[axis], axis.name))
        shape, strides = zip(
            *((highest(a.extent), steps[a]) for a in (*columns, *node.axes)), strict=True
        )
        view = View(reader.inputs.index(weight.tensor), shape, strides, start)
        total = Reduce("sum", node.axes, stored * weight)
        value = finish(row, total, tuple(axis.index for axis in columns), view)
        return multiply([value, *(x for x in factors(node.body) if not x.free)], value.dtype)

    result = replace(reader.outputs[0], body=rewriter(rule)(reader.formulas[0]))
    given = [each for each in reader.inputs if each is not y]
    inputs = [*given, scaled, means, deviations, *needs.values()]
    return canonical(inputs, [result], reader.precision, reader.part), list(needs)


def _row_stages(form: NormForm, means: Tensor, deviations: Tensor) -> tuple[Tensor | None, Tensor]:
    """Each row's centre and scale, from the moments of its runs."""
    *rows, count = means.shape
    length = form.x.tensor.shape[-1]
    sums = compute(rows, lambda *i: sum_over([count], lambda j: means[(*i, j)]) * (length // count))

    @cache
    def squares_about(centre: Expr) -> Expr:
        def term(j: Ix) -> Expr:
            deviation, distance = deviations[(*row, j)], means[(*row, j)] - centre
            return deviation * deviation + distance * distance

        return Load(replace(sums, body=sum_over([count], term) * (length // count)), row)

    row = sums.indices
    scale = with_sums(form.scale, Load(sums, row), squares_about)
    if form.centre is None:
        return None, replace(sums, body=scale)
    centre = with_sums(form.centre, Load(sums, row), squares_about)
    is_constant = squares_about(centre) < centre * centre * (_CONSTANT_ROW * highest(length))
    scale = apply("where", is_constant, const(0, "float32"), scale)
    return replace(sums, body=centre), replace(sums, body=scale)
