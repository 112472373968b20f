"""Resize. Where each result looks, and with which weights, follows from the sizes alone.

A file holds 1/3 as a float32 that is a little too large, so exact arithmetic on it would put pixel
3 at 2.9999999. Whatever is rounded to a whole number (a size, a nearest pixel, the edge of a crop)
is therefore computed in single precision, step for step as onnxruntime does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, TypeAlias

import numpy as np

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.folding import Array, extents, value_of
from ansorlite.frontend.limits import check_folded
from ansorlite.frontend.operators.shapes import with_index
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import static_sizes
from ansorlite.ir import dtypes
from ansorlite.ir.define import where
from ansorlite.ir.expr import Expr, cast, const
from ansorlite.ir.index import Ix
from ansorlite.ir.size_text import shape_text
from ansorlite.ir.tensor import Tensor, compute, constant, fold_by_halves, sum_over

#: NumPy's float32 or float64.
Real: TypeAlias = Any

_TIE = np.float32(1e-6)  # A coordinate this near to a half lies between two pixels.
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.floor(at) + (at - np.floor(at) - 0.5 > _TIE),
    "round_prefer_ceil": lambda at: np.floor(at) + (at - np.floor(at) - 0.5 >= -_TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
#: Stands for the rule before opset 11: an axis that grows rounds down, and one that shrinks up.
_BY_DIRECTION = ""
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


def _axes(
    x: Tensor, dims: Sequence[int], scales: Sequence[float], sizes: Sequence[int], policy: str
) -> list[_Axis]:
    given = static_sizes(x.shape[dim] for dim in dims)
    if not dims:
        return []
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(set(dims)):
        raise Error(f"either scales or sizes are needed, one for each of the axes {list(dims)}")
    if not all(0 < scale < math.inf for scale in scales):
        raise Error(f"the scales must be positive, not {list(scales)}")
    if any(size < 0 or (size and not n) for size, n in zip(sizes, given, strict=False)):
        raise Error(f"the sizes {shape_text(given)} cannot be resized to {shape_text(sizes)}")
    if scales:
        sizes = [
            math.floor(_scaled_length(n, scale)) for n, scale in zip(given, scales, strict=True)
        ]
    else:
        scales = [size / n if n else 1.0 for size, n in zip(sizes, given, strict=True)]
        if policy != "stretch":
            scale = {"not_larger": min, "not_smaller": max}[policy](scales)
            scales, sizes = (
                [scale] * len(dims),
                [int(_scaled_length(n, scale) + 0.5) for n in given],
            )
    check_folded(max(sizes), max(given))  # Each axis gets a table of its coordinates.
    return list(map(_Axis, dims, given, sizes, scales))


def _without_idle_symbols(
    x: Tensor, dims: list[int], scales: list[float], sizes: list[Ix]
) -> tuple[list[int], list[float], list[Ix]]:
    """Leave out each dimension that has a range and keeps its size, as a batch does."""
    same = [scale == 1 for scale in scales] or [x.shape[d] == sizes[n] for n, d in enumerate(dims)]
    keep = [isinstance(x.shape[d], int) or not idle for d, idle in zip(dims, same, strict=True)]
    return list(compress(dims, keep)), list(compress(scales, keep)), list(compress(sizes, keep))


def _pick(x: Tensor, dim: int, sources: Array) -> Tensor:
    """Whole repeats, the usual case, are index arithmetic."""
    count, table = len(sources), constant(sources.astype(np.int64))
    repeats = max(count // max(static_sizes([x.shape[dim]])[0], 1), 1)
    is_regular = np.array_equal(sources, np.arange(count) // repeats)
    shape = [*x.shape[:dim], count, *x.shape[dim + 1 :]]
    return compute(
        shape, lambda *i: x[with_index(i, dim, i[dim] // repeats if is_regular else table[i[dim]])]
    )


def _blend(x: Tensor, dim: int, firsts: Array, weights: Array) -> Tensor:
    """Each result is a weighted run of neighbours, and those past an edge repeat it."""
    count, taps = weights.shape
    starts = constant(firsts.astype(np.int64))
    table = constant(weights.ravel().astype(dtypes.in_registers(x.dtype)))

    def element(*i: Ix) -> Expr:
        def term(tap: Ix) -> Expr:
            return x[with_index(i, dim, starts[i[dim]] + tap)] * table[i[dim] * taps + tap]

        if taps > _MOST_WRITTEN_OUT:
            return sum_over(taps, term)
        return fold_by_halves(lambda a, b: a + b, [term(tap) for tap in range(taps)])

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
    resized = _axes(x, dims, factors, static_sizes(wanted), keep_aspect_ratio_policy)
    if not crops and all(axis.size == axis.given for axis in resized):
        return x  # As in onnxruntime and PyTorch, even if a scale is not 1.
    y, outside = x, {}
    for number, axis in enumerate(resized):
        if axis.scale == 1 and not crops:
            continue
        transform = coordinate_transformation_mode, window[number :: len(dims)]
        at = axis.coordinates(*transform)
        at = np.where(abs(at - at.round()) < 1e-9, at.round(), at)  # Whole ones stay whole.
        rounded = axis.coordinates(*transform, np.float32 if crops else _precision(axis.scale))
        if np.array_equal(at, np.arange(axis.given)):
            continue
        if crops and (beyond := (rounded < 0) | (rounded > axis.given - 1)).any():
            outside[axis.dim] = constant(beyond)
        if mode == "nearest":
            rounding = nearest_mode or ("ceil" if axis.scale < 1 else "floor")
            y = _pick(y, axis.dim, _ROUNDINGS[rounding](rounded).clip(0, axis.given - 1))
            continue
        squeeze = min(axis.scale, 1) if antialias and axis.size else 1
        reach = math.ceil({"linear": 1, "cubic": 2}[mode] / squeeze)
        taps = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
        distance = np.abs(taps - at[:, None]) * squeeze
        weights = np.maximum(1 - distance, 0)
        if mode == "cubic":
            weights = np.select([distance <= 1, distance < 2], cubic(distance, cubic_coeff_a))
        if exclude_outside:
            weights *= (taps >= 0) & (taps < axis.given)
        totals = weights.sum(1, keepdims=True)
        y = _blend(y, axis.dim, taps[:, 0], weights / np.where(totals == 0, 1, totals))

    def element(*i: Ix) -> Expr:
        value = cast(y[i], x.dtype)
        for dim, flags in outside.items():
            value = where(flags[i[dim]], const(extrapolation_value, x.dtype), value)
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
