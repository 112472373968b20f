"""Resize. Where each result looks, and with which weights, follows from the sizes alone.

A file holds 1/3 as a float32 that is a little too large, so exact arithmetic on it would put pixel
3 at 2.9999999. Whatever is rounded to a whole number (a size, a nearest pixel, the edge of a crop)
is therefore computed in single precision, step for step as onnxruntime does.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import compress
from typing import Any, TypeAlias

import numpy as np

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.demands import demand_at_most
from ansorlite.frontend.folding import Array, is_known, value_of
from ansorlite.frontend.late_values import (
    computed_size,
    derived_range,
    is_ragged,
    planning,
    shape_in,
    size_from,
)
from ansorlite.frontend.limits import check_folded
from ansorlite.frontend.operators.coordinates import coordinate
from ansorlite.frontend.operators.shapes import at_or, with_index
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import (
    SizeDependent,
    as_extent,
    is_equal,
    is_nonzero,
    known_sign,
    real_at,
    sizes_in,
    static_sizes,
)
from ansorlite.ir import dtypes
from ansorlite.ir.define import equal, maximum, minimum, where
from ansorlite.ir.expr import Const, Expr, apply, cast, const, inside, position
from ansorlite.ir.index import Ix, highest, indicator, larger_of, symbols_in
from ansorlite.ir.size_text import dimension_names, shape_text
from ansorlite.ir.tensor import (
    Tensor,
    compute,
    constant,
    elementwise,
    fold_by_halves,
    materialize,
    sum_over,
)

#: NumPy's float32 or float64.
Real: TypeAlias = Any
#: Each is known, or else a formula of sizes or data.
Numbers: TypeAlias = Sequence[float | Expr]

_TIE = np.float32(1e-6)  # A coordinate this near to a half lies between two pixels.
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.floor(at) + (at - np.floor(at) - 0.5 > _TIE),
    "round_prefer_ceil": lambda at: np.floor(at) + (at - np.floor(at) - 0.5 >= -_TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
#: Stands for the rule before opset 11: an axis that grows rounds down, and one that shrinks up.
_BY_DIRECTION = ""
#: At one scale, these give each result the same coordinate whatever the sizes.
_BY_SCALE_ALONE = "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric"
_MOST_WRITTEN_OUT = 4  # Taps along one axis; more become a reduction.


def cubic(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys' kernel, for a distance up to 1 and for one from 1 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * a


@dataclass(frozen=True)
class _Axis:
    dim: int
    given: int
    size: int
    scale: float

    def coordinates(self, mode: str, crop: Sequence[float], real: Real = np.float64) -> Array:
        """Where each result lies in the input, by arithmetic in the type `real`."""
        places: Array = np.arange(self.size, dtype=real)
        scale: float = real(self.scale)
        last, gaps = self.given - 1, self.size - 1
        match mode:
            case "half_pixel":
                return (places + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                offset = self.given / 2 * (1 - self.size / (scale * self.given))
                return np.asarray(offset + (places.astype(float) + 0.5) / scale - 0.5, real)
            case "pytorch_half_pixel":
                return (places + 0.5) / scale - 0.5 if gaps else places
            case "tf_half_pixel_for_nn":
                return (places + 0.5) / scale
            case "asymmetric":
                return places / scale
            case "align_corners":
                return np.asarray(places * last / max(gaps, 1))
            case "tf_crop_and_resize":
                ends: list[float] = list(map(real, crop))
                start, end = ends
                if not gaps:
                    return places + (start + end) / 2 * last
                return start * last + places * (end - start) * last / gaps
        raise Error(f"{mode!r} is not a way to transform coordinates")


def _precision(scale: float) -> Real:
    """A whole scale has no error to round away, and its axis may be too long for a float32."""
    return np.float64 if scale.is_integer() else np.float32


def _scaled_length(length: int, scale: float) -> float:
    real = _precision(scale)
    return float(real(length) * real(scale))


@dataclass(frozen=True)
class _Change:
    """What happens to one dimension. Without a scale, the ratio of its sizes varies."""

    dim: int
    given: Ix
    size: Ix
    scale: float | None
    #: The scale that varies, if it is not that ratio.
    varying_scale: Expr | None = None

    def as_table(self, mode: str, excludes: bool) -> _Axis | None:
        """An axis whose tables serve every size, if there is one."""
        if self.scale is None:
            return None
        is_alone = mode == "pytorch_half_pixel" and not known_sign(self.size - 2)
        is_fixed = isinstance(self.given, int) and isinstance(self.size, int)
        if not is_fixed and (mode not in _BY_SCALE_ALONE or excludes or is_alone):
            return None
        return _Axis(self.dim, highest(self.given), highest(self.size), self.scale)


def _scaled_size(length: Ix, scale: float) -> Ix:
    if isinstance(length, int):
        return math.floor(_scaled_length(length, scale))
    if scale.is_integer():
        return length * int(scale)
    found = sizes_in(compute([], lambda: cast(cast(position(length), "float32") * scale, "int64")))
    if found is None:
        raise SizeDependent(f"no formula gives {dimension_names(length)} times {scale}")
    return as_extent(found[0])


def _scaled_by(dim: int, length: Ix, scale: float | Expr) -> _Change:
    """Other sizes, or data, may decide the scale."""
    if not isinstance(scale, Expr):
        return _Change(dim, length, _scaled_size(length, scale), scale)
    size = compute([], lambda: cast(cast(position(length), "float32") * scale, "int64"))
    return _Change(dim, length, computed_size(size, "the size of the result"), None, scale)


def _ratio(size: Ix, given: Ix) -> float | None:
    if isinstance(size, int) and isinstance(given, int):
        return size / given if given else 1.0
    ratio = Fraction(highest(size), highest(given) or 1)
    return float(ratio) if size * ratio.denominator == given * ratio.numerator else None


def _changes(
    x: Tensor, dims: Sequence[int], scales: Numbers, sizes: Sequence[Ix], policy: str
) -> list[_Change]:
    given = [x.shape[dim] for dim in dims]
    if not dims:
        return []
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(set(dims)):
        raise Error(f"either scales or sizes are needed, one for each of the axes {list(dims)}")
    if not all(isinstance(scale, Expr) or 0 < scale < math.inf for scale in scales):
        raise Error(f"the scales must be positive, not {list(scales)}")
    for size, n in zip(sizes, given, strict=False):
        if not demand_at_most(0, size) or not demand_at_most(indicator(size - 1), n):
            raise Error(f"the sizes {shape_text(given)} cannot be resized to {shape_text(sizes)}")
    if scales:
        changes = list(map(_scaled_by, dims, given, scales))
    elif policy == "stretch":
        changes = list(map(_Change, dims, given, map(as_extent, sizes), map(_ratio, sizes, given)))
    elif symbols_in(*given, *sizes):
        return _keeping_aspect(dims, given, sizes, policy)
    else:
        lengths = static_sizes(given)
        ratios = (m / n if n else 1.0 for m, n in zip(static_sizes(sizes), lengths, strict=True))
        scale = {"not_larger": min, "not_smaller": max}[policy](ratios)
        sizes = [int(_scaled_length(n, scale) + 0.5) for n in lengths]
        changes = list(map(_Change, dims, given, sizes, [scale] * len(dims)))
    # Each axis gets a table of its coordinates.
    tables = [highest(change.size) for change in changes if not is_ragged(change.size)]
    check_folded(max(tables, default=0), max(map(highest, given)))
    return changes


def _keeping_aspect(
    dims: Sequence[int], given: Sequence[Ix], sizes: Sequence[Ix], policy: str
) -> list[_Change]:
    """One scale for all dimensions, where it varies. A kernel computes the sizes that it gives."""

    def real(size: Ix) -> Expr:
        return cast(position(size), "float64")

    ratios = [real(m) / real(larger_of(n, 1)) for m, n in zip(sizes, given, strict=True)]
    scale = fold_by_halves({"not_larger": minimum, "not_smaller": maximum}[policy], ratios)

    def change(dim: int, length: Ix) -> _Change:
        scaled = cast(cast(scale, "float32"), "float64") * real(length)
        size = compute([], lambda: cast(cast(cast(scaled, "float32"), "float64") + 0.5, "int64"))
        if (ends := derived_range(size)) is None:
            raise SizeDependent(f"the result has no modest bound for all {dimension_names(*given)}")
        return _Change(dim, length, size_from(size, ends[1], "the size"), None, scale)

    return list(map(change, dims, given))


def _without_idle_symbols(
    x: Tensor, dims: list[int], scales: Numbers, sizes: list[Ix]
) -> tuple[list[int], Numbers, list[Ix]]:
    """Leave out each dimension that has a range and keeps its size, as a batch does."""
    same = [scale == 1 for scale in scales] or [x.shape[d] == sizes[n] for n, d in enumerate(dims)]
    keep = [isinstance(x.shape[d], int) or not idle for d, idle in zip(dims, same, strict=True)]
    return list(compress(dims, keep)), list(compress(scales, keep)), list(compress(sizes, keep))


def _with_size(x: Tensor, change: _Change) -> list[Ix]:
    return [*x.shape[: change.dim], change.size, *x.shape[change.dim + 1 :]]


def _pick(x: Tensor, change: _Change, table: Tensor) -> Tensor:
    """Whole repeats, the usual case, are index arithmetic."""
    dim, count = change.dim, highest(change.size)
    repeats = max(count // max(highest(change.given), 1), 1)
    is_regular = table.value is not None and np.array_equal(
        table.value, np.arange(count) // repeats
    )
    is_regular = is_regular and bool(known_sign(change.given * repeats - change.size))
    return compute(
        _with_size(x, change),
        lambda *i: x[with_index(i, dim, i[dim] // repeats if is_regular else table[i[dim]])],
    )


def _blend(x: Tensor, change: _Change, starts: Tensor, table: Tensor, taps: Ix) -> Tensor:
    """Each result is a weighted run of neighbours, and those past an edge repeat it."""
    dim = change.dim

    def element(*i: Ix) -> Expr:
        def term(tap: Ix) -> Expr:
            return x[with_index(i, dim, starts[i[dim]] + tap)] * table[i[dim] * taps + tap]

        if not isinstance(taps, int) or taps > _MOST_WRITTEN_OUT:
            return sum_over(taps, term)
        return fold_by_halves(lambda a, b: a + b, [term(tap) for tap in range(taps)])

    return compute(_with_size(x, change), element)


@dataclass(frozen=True)
class _Method:
    """How every axis is resized."""

    mode: str
    transform: str
    nearest_mode: str
    antialias: bool
    excludes: bool
    cubic_a: float

    @property
    def crops(self) -> bool:
        return self.transform == "tf_crop_and_resize"

    @property
    def radius(self) -> int:
        return {"linear": 1, "cubic": 2}[self.mode]

    def rounding(self, scale: float | None) -> str:
        return self.nearest_mode or ("ceil" if (scale or 1) < 1 else "floor")

    def by_table(
        self, x: Tensor, change: _Change, axis: _Axis, crop: Sequence[float]
    ) -> tuple[Tensor, Tensor | None]:
        """The resized tensor, and which of its places lie outside the input, if any do."""
        at = axis.coordinates(self.transform, crop)
        at = np.where(abs(at - at.round()) < 1e-9, at.round(), at)  # Whole ones stay whole.
        real = np.float32 if self.crops else _precision(axis.scale)
        rounded = axis.coordinates(self.transform, crop, real)
        if change.size == change.given and np.array_equal(at, np.arange(axis.given)):
            return x, None
        beyond = (rounded < 0) | (rounded > axis.given - 1)
        outside = constant(beyond) if self.crops and beyond.any() else None
        if self.mode == "nearest":
            sources = _ROUNDINGS[self.rounding(axis.scale)](rounded).clip(0, axis.given - 1)
            return _pick(x, change, constant(sources.astype(np.int64))), outside
        squeeze = min(axis.scale, 1) if self.antialias and axis.size else 1
        reach = math.ceil(self.radius / squeeze)
        taps = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
        distance = np.abs(taps - at[:, None]) * squeeze
        weights = np.maximum(1 - distance, 0)
        if self.mode == "cubic":
            weights = np.select([distance <= 1, distance < 2], cubic(distance, self.cubic_a))
        if self.excludes:
            weights *= (taps >= 0) & (taps < axis.given)
        totals = weights.sum(1, keepdims=True)
        shares = (weights / np.where(totals == 0, 1, totals)).ravel()
        tables = taps[:, 0].astype(np.int64), shares.astype(dtypes.in_registers(x.dtype))
        return _blend(x, change, constant(tables[0]), constant(tables[1]), 2 * reach), outside

    def by_formula(self, x: Tensor, change: _Change, crop: Numbers) -> tuple[Tensor, Tensor | None]:
        """The same, with tables that small kernels compute at each run.

        If each step of a loop has a size of its own, the tables stay formulas.
        """
        given, size, scale = change.given, change.size, change.scale

        def store(table: Tensor) -> Tensor:
            return table if is_ragged(size) else materialize(table)

        def coordinates(dtype: str) -> Tensor:
            own = scale if change.varying_scale is None else change.varying_scale
            how = given, size, own, self.transform, crop, dtype
            return store(compute([size], lambda p: coordinate(p, *how)))

        is_whole = scale is not None and scale.is_integer() and not self.crops
        rounded = coordinates("float64" if is_whole else "float32")
        outside = (rounded < 0) | (rounded > given - 1) if self.crops else None
        if self.mode == "nearest":
            sources = elementwise(partial(_rounded, self.rounding(scale)), rounded)
            if self.nearest_mode == _BY_DIRECTION and (varying := change.varying_scale) is not None:
                upwards = elementwise(partial(_rounded, "ceil"), rounded)
                sources = elementwise(partial(where, varying < 1), upwards, sources)
            return _pick(x, change, store(sources)), outside
        at, squeeze = coordinates("float64"), const(1, "float64")
        reach: Ix = self.radius
        if self.antialias and scale is not None:
            squeeze, reach = const(min(scale, 1), "float64"), math.ceil(reach / min(scale, 1))
        elif self.antialias and (change.varying_scale is not None or is_ragged(size - given)):
            raise SizeDependent("antialiasing needs one scale, or else sizes that it stretches to")
        elif self.antialias:
            ratio = cast(position(larger_of(size, 1)), "float64") / larger_of(given, 1)
            squeeze = minimum(ratio, 1)
            reach = larger_of((given * reach - 1) // larger_of(size, 1) + 1, reach)
        starts = store(elementwise(lambda v: _rounded("floor", v) + (1 - reach), at))

        def weight(p: Ix, k: Ix) -> Expr:
            tap = starts[p] + k
            distance = abs(cast(tap, "float64") - at[p]) * squeeze
            value: Expr = maximum(1 - distance, 0)
            if self.mode == "cubic":
                near, far = cubic(distance, self.cubic_a)
                value = where(distance <= 1, near, where(distance < 2, far, 0))
            return apply("where", (tap >= 0) & (tap < given), value, 0) if self.excludes else value

        weights = compute([size, 2 * reach], weight)
        shares = elementwise(
            lambda w, n: w / where(equal(n, 0), 1, n), weights, weights.sum(1, True)
        )
        table = store(shares.astype(dtypes.in_registers(x.dtype))).reshape([weights.size])
        return _blend(x, change, starts, table, 2 * reach), outside


def _rounded(how: str, at: Expr) -> Expr:
    """`_ROUNDINGS`, as a formula."""
    if how in ("floor", "ceil"):
        return cast(apply(how, at), "int64")
    over, tie = at - apply("floor", at) - 0.5, float(_TIE)
    is_up = {"round_prefer_floor": over > tie, "round_prefer_ceil": over >= -tie}[how]
    return _rounded("floor", at) + cast(is_up, "int64")


def _numbers(given: Tensor | None, what: str) -> Numbers:
    if given is not None and given.size != 0 and not is_known(given) and planning():
        reals = (real_at(given, place) for place in range(*static_sizes(given.shape)))
        return [float(real.value) if isinstance(real, Const) else real for real in reals]
    return [] if given is None else [float(number) for number in value_of(given, what).flat]


@lowers("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """Interpolated bytes are truncated, as in onnxruntime, whose quantizer writes such nodes."""
    is_truncated = mode == "linear" and not antialias and x.dtype in dtypes.BYTES
    if mode != "nearest" and x.dtype not in dtypes.FLOATS and not is_truncated:
        raise Unsupported("interpolated integers have no agreed rounding")
    dims = [x.dim(axis) for axis in axes or range(x.rank)]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    window = _numbers(roi, "the region") if crops else []
    factors, wanted = (
        _numbers(scales, "the scales"),
        [] if sizes is None else shape_in(sizes, "the sizes"),
    )
    if (
        not crops
        and keep_aspect_ratio_policy == "stretch"
        and len(factors) + len(wanted) == len(dims)
    ):
        dims, factors, wanted = _without_idle_symbols(x, dims, factors, wanted)
    changes = _changes(x, dims, factors, wanted, keep_aspect_ratio_policy)
    # Equal sizes leave the input as it is, as in onnxruntime and PyTorch, even if a scale is not 1.
    is_varying = any(isinstance(factor, Expr) for factor in factors)
    is_same = operator.eq if wanted or is_varying else is_equal
    may_stay = not crops and not any(known_sign(is_nonzero(c.size - c.given) - 1) for c in changes)
    if may_stay and all(is_same(change.size, change.given) for change in changes):
        return x
    how = coordinate_transformation_mode, nearest_mode, bool(antialias), bool(exclude_outside)
    method, y, outside = _Method(mode, *how, cubic_coeff_a), x, dict[int, Tensor]()
    y = y.astype("float32") if is_truncated else y
    for number, change in enumerate(changes):
        if change.scale == 1 and not crops:
            continue
        axis, crop = change.as_table(method.transform, method.excludes), window[number :: len(dims)]
        known = [end for end in crop if not isinstance(end, Expr)]
        y, flags = (
            method.by_formula(y, change, crop)
            if axis is None or len(known) < len(crop)
            else method.by_table(y, change, axis, known)
        )
        outside |= {} if flags is None else {change.dim: flags}

    def element(*i: Ix) -> Expr:
        value = cast(y[i], x.dtype)
        for dim, flags in outside.items():
            value = where(flags[i[dim]], const(extrapolation_value, x.dtype), value)
        if may_stay and is_varying:
            stays = inside([change.size - change.given for change in changes], [1] * len(changes))
            return apply("where", stays, at_or(x, i, const(0, x.dtype)), value)
        return value

    return compute(y.shape, element)


@lowers("Resize", "Upsample")
def resize_by_scales(x: Tensor, scales: Tensor | list[float], *, mode: str = "nearest") -> Tensor:
    """Before opset 11, coordinates are asymmetric."""
    return resize(
        x,
        None,
        scales if isinstance(scales, Tensor) else constant(np.array(scales)),
        mode=mode,
        nearest_mode=_BY_DIRECTION,
        coordinate_transformation_mode="asymmetric",
    )
