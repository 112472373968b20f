"""Resize. Where each result looks, and with which weights, follows from the sizes alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.folding import Array, extents, value_of
from ansorlite.frontend.operators.shapes import replaced
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import fixed
from ansorlite.ir import dtypes
from ansorlite.ir.define import where
from ansorlite.ir.expr import Expr, cast, const
from ansorlite.ir.index import Ix
from ansorlite.ir.tensor import Tensor, balanced, compute, constant, sum_over

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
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
    #: The scale is their ratio, which is kept apart so that whole coordinates come out whole.
    above: float
    below: float

    def coordinates(self, mode: str, crop: Sequence[float]) -> Array:
        places, last, gaps = np.arange(self.size, dtype=float), self.given - 1, self.size - 1
        centred = (places + 0.5) * self.below / self.above - 0.5
        match mode:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return centred + (self.given - self.size * self.below / self.above) / 2
            case "pytorch_half_pixel":
                return centred if gaps else places
            case "tf_half_pixel_for_nn":
                return centred + 0.5
            case "asymmetric":
                return places * self.below / self.above
            case "align_corners":
                return places * last / max(gaps, 1)
            case "tf_crop_and_resize":
                start, end = crop
                along = (
                    places * (end - start) * last / gaps
                    if gaps
                    else places + (end - start) * last / 2
                )
                return start * last + along
        raise Error(f"{mode!r} is not a way to transform coordinates")


def _axes(
    x: Tensor, dims: Sequence[int], scales: Sequence[float], sizes: Sequence[int], policy: str
) -> list[_Axis]:
    given = fixed(x.shape[dim] for dim in dims)
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(set(dims)):
        raise Error(f"either scales or sizes are needed, one for each of the axes {list(dims)}")
    if scales:
        sizes = [math.floor(n * scale) for n, scale in zip(given, scales, strict=True)]
        if sizes != np.floor(np.multiply(given, scales, dtype=np.float32)).tolist():
            raise Unsupported(
                f"the scales {scales} give no agreed size for {given}: give the sizes"
            )
        return list(map(_Axis, dims, given, sizes, scales, [1] * len(dims)))
    if policy == "stretch":
        return list(map(_Axis, dims, given, sizes, sizes, given))
    pick = {"not_larger": min, "not_smaller": max}[policy]
    above, below = pick(zip(sizes, given, strict=True), key=lambda pair: pair[0] / pair[1])
    return [
        _Axis(d, n, int(n * above / below + 0.5), above, below)
        for d, n in zip(dims, given, strict=True)
    ]


def _without_idle_symbols(
    x: Tensor, dims: list[int], scales: list[float], sizes: list[Ix]
) -> tuple[list[int], list[float], list[Ix]]:
    """Leave out each dimension that has a range and keeps its size, as a batch does."""
    same = [scale == 1 for scale in scales] or [x.shape[d] == sizes[n] for n, d in enumerate(dims)]
    keep = [isinstance(x.shape[d], int) or not idle for d, idle in zip(dims, same, strict=True)]
    return list(compress(dims, keep)), list(compress(scales, keep)), list(compress(sizes, keep))


def _picked(x: Tensor, dim: int, sources: Array) -> Tensor:
    """Whole repeats, the usual case, are index arithmetic."""
    count, table = len(sources), constant(sources.astype(np.int64))
    repeats = max(count // max(fixed([x.shape[dim]])[0], 1), 1)
    is_regular = np.array_equal(sources, np.arange(count) // repeats)
    shape = [*x.shape[:dim], count, *x.shape[dim + 1 :]]
    return compute(
        shape, lambda *i: x[replaced(i, dim, i[dim] // repeats if is_regular else table[i[dim]])]
    )


def _blended(x: Tensor, dim: int, firsts: Array, weights: Array) -> Tensor:
    """Each result is a weighted run of neighbours, and those past an edge repeat it."""
    count, taps = weights.shape
    starts = constant(firsts.astype(np.int64))
    table = constant(weights.ravel().astype(dtypes.in_registers(x.dtype)))

    def element(*i: Ix) -> Expr:
        def term(tap: Ix) -> Expr:
            return x[replaced(i, dim, starts[i[dim]] + tap)] * table[i[dim] * taps + tap]

        if taps > _MOST_WRITTEN_OUT:
            return sum_over(taps, term)
        return balanced(lambda a, b: a + b, [term(tap) for tap in range(taps)])

    return compute([*x.shape[:dim], count, *x.shape[dim + 1 :]], element)


def _numbers(given: Tensor | None, what: str) -> list[float]:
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
    if mode != "nearest" and x.dtype not in dtypes.FLOATS:
        raise Unsupported("interpolated integers have no agreed rounding")
    dims = [x.dim(axis) for axis in axes or range(x.rank)]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    window = _numbers(roi, "the region") if crops else []
    factors, wanted = _numbers(scales, "the scales"), extents(sizes, "the sizes")
    if (
        not crops
        and keep_aspect_ratio_policy == "stretch"
        and len(factors) + len(wanted) == len(dims)
    ):
        dims, factors, wanted = _without_idle_symbols(x, dims, factors, wanted)
    y, outside = x, {}
    for number, axis in enumerate(_axes(x, dims, factors, fixed(wanted), keep_aspect_ratio_policy)):
        at = axis.coordinates(coordinate_transformation_mode, window[number :: len(dims)])
        if (axis.above == axis.below and not crops) or np.array_equal(at, np.arange(axis.given)):
            continue
        if crops and (beyond := (at < 0) | (at > axis.given - 1)).any():
            outside[axis.dim] = constant(beyond)
        if mode == "nearest":
            y = _picked(y, axis.dim, _ROUNDINGS[nearest_mode](at).clip(0, axis.given - 1))
            continue
        squeeze = min(axis.above / axis.below, 1) if antialias and axis.size else 1
        reach = math.ceil({"linear": 1, "cubic": 2}[mode] / squeeze)
        taps = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
        distance = np.abs(taps - at[:, None]) * squeeze
        weights = np.maximum(1 - distance, 0)
        if mode == "cubic":
            weights = np.select([distance <= 1, distance < 2], cubic(distance, cubic_coeff_a))
        if exclude_outside:
            weights *= (taps >= 0) & (taps < axis.given)
        totals = weights.sum(1, keepdims=True)
        y = _blended(y, axis.dim, taps[:, 0], weights / np.where(totals == 0, 1, totals))

    def element(*i: Ix) -> Expr:
        value = cast(y[i], x.dtype)
        for dim, flags in outside.items():
            value = where(flags[i[dim]], const(extrapolation_value, x.dtype), value)
        return value

    return compute(y.shape, element)


@lowers("Resize", "Upsample")
def resize_by_scales(x: Tensor, scales: Tensor | list[float], *, mode: str = "nearest") -> Tensor:
    """Before opset 11, coordinates are asymmetric, and an axis that shrinks rounds them up."""
    factors = np.array(_numbers(scales, "the scales") if isinstance(scales, Tensor) else scales)
    for rounding, part in ("floor", np.maximum(factors, 1)), ("ceil", np.minimum(factors, 1)):
        x = resize(
            x,
            None,
            constant(part),
            mode=mode,
            nearest_mode=rounding,
            coordinate_transformation_mode="asymmetric",
        )
    return x
