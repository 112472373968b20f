"""Operators that read an image at coordinates which come from data."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.demands import demand_equal, demand_shape
from ansorlite.frontend.folding import extents, is_known, value_of
from ansorlite.frontend.late_values import planning, repeat
from ansorlite.frontend.operators.products import einsum
from ansorlite.frontend.operators.reductions import per_channel
from ansorlite.frontend.operators.resizing import cubic
from ansorlite.frontend.operators.shapes import reshaped, shape_from
from ansorlite.frontend.operators.windows import Sizes, slides, taps_at
from ansorlite.frontend.registry import lowers
from ansorlite.ir import dtypes, scalars
from ansorlite.ir.checks import bounds_check
from ansorlite.ir.define import maximum, minimum, where
from ansorlite.ir.expr import Expr, Operand, all_of, apply, cast, const, position
from ansorlite.ir.index import Ix, larger_of, product, unflatten
from ansorlite.ir.size_text import shape_text
from ansorlite.ir.tensor import (
    Tensor,
    compute,
    elementwise,
    fold_by_halves,
    materialize,
    reduce_over,
)

#: A neighbour along one axis, and its weight.
Tap = tuple[Expr, Expr]

_FAR = 2.0**30  # Coordinates are held within this, so that they fit an integer.
_MOST_TAPS = 64
_MOST_SAMPLES = 1024  # Along one side of a region's bin.
#: Along one side of a bin in each pass, where data decide how many there are.
_SAMPLES_AT_ONCE = 4


def _taps(at: Expr, mode: str = "linear") -> list[Tap]:
    low = apply("round" if mode == "nearest" else "floor", at)
    first, rest = cast(where(low > -_FAR, minimum(low, _FAR), -_FAR), "int32"), at - low
    if mode == "nearest":
        return [(first, const(1, at.dtype))]
    if mode == "linear":
        return [(first, 1 - rest), (first + 1, rest)]
    distances = rest + 1, rest, 1 - rest, 2 - rest
    return [(first + (n - 1), cubic(d, -0.75)[n in (0, 3)]) for n, d in enumerate(distances)]


def _terms(
    x: Tensor, image: Sequence[Ix | Expr], taps: Sequence[Sequence[Tap]], zeros: bool
) -> list[Expr]:
    """Each neighbour times its weight. Past an edge lie zeros, or else the edge again."""
    terms = []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        value = x[(*image, *places)]
        if zeros:
            spans = zip(places, x.shape[2:], strict=True)
            value = where(all_of([(p >= 0) & (p < extent) for p, extent in spans]), value, 0)
        terms.append(value * reduce(operator.mul, weights))
    return terms


def _reflect(place: Expr, extent: Ix, on_centres: bool) -> Expr:
    """Mirrors stand on the centres of the outermost pixels, or else on their outer edges."""
    period = larger_of(2 * extent - 2 * on_centres, 1)
    turn = apply("rem", apply("rem", place, period) + period, period)
    return apply("where", turn < extent, turn, (period - (not on_centres)) - turn)


@lowers("GridSample", since=16)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode, sizes = mode.removeprefix("bi"), x.shape[2:]
    if grid.rank != x.rank or not demand_shape(
        (grid.shape[0], grid.shape[-1]), (x.shape[0], len(sizes))
    ):
        raise Error(f"the grid {grid!r} does not fit {x!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise Error(f"{padding_mode!r} is not a kind of padding")
    if {"nearest": 1, "linear": 2, "cubic": 4}[mode] ** len(sizes) > _MOST_TAPS:
        raise Unsupported(f"a sample can have at most {_MOST_TAPS} neighbours")
    if mode != "nearest" and x.dtype not in dtypes.FLOATS:
        raise Unsupported("interpolated integers have no agreed rounding")
    grid = materialize(grid)

    def element(n: Ix, c: Ix, *place: Ix) -> Expr:
        taps = []
        for dim, extent in enumerate(sizes):
            unit = grid[(n, *place, len(sizes) - 1 - dim)] + 1
            own = _taps(unit / 2 * (extent - 1) if align_corners else (unit * extent - 1) / 2, mode)
            if padding_mode == "reflection":
                own = [(_reflect(p, extent, bool(align_corners)), weight) for p, weight in own]
            taps.append([(p, const(1, x.dtype)) for p, _ in own] if mode == "nearest" else own)
        return cast(
            fold_by_halves(operator.add, _terms(x, [n, c], taps, padding_mode == "zeros")), x.dtype
        )

    return compute([*x.shape[:2], *grid.shape[1:-1]], element)


@lowers("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    batch, _, *image = shape_from(extents(size, "the size"))
    if not demand_shape(theta.shape, (batch, len(image), len(image) + 1)):
        raise Error(f"the matrices {theta!r} do not fit the size {shape_text([batch, *image])}")

    def unit(place: Ix, extent: Ix) -> Expr:
        """From -1 to 1."""
        twice = cast(position(2 * place + (not align_corners)), dtypes.in_registers(theta.dtype))
        return twice / larger_of(extent - bool(align_corners), 1) - 1

    def element(n: Ix, *i: Ix) -> Expr:
        units = list(map(unit, i, image))[::-1]
        terms = [theta[n, i[-1], k] * along for k, along in enumerate(units)]
        return cast(reduce(operator.add, terms) + theta[n, i[-1], len(image)], theta.dtype)

    return compute([batch, *image, len(image)], element)


def _roi_align(default_mode: str) -> Callable[..., Tensor]:
    def lowering(
        x: Tensor,
        rois: Tensor,
        images: Tensor,
        *,
        coordinate_transformation_mode: str = default_mode,
        mode: str = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1.0,
    ) -> Tensor:
        shift = {"half_pixel": 0.5, "output_half_pixel": 0.0}[coordinate_transformation_mode]
        if x.rank != 4 or not demand_shape(rois.shape, (*images.shape, 4)):
            raise Error(f"the regions {rois!r} and {images!r} do not fit {x!r}")
        edges = rois.astype(dtypes.in_registers(rois.dtype)) * spatial_scale - shift
        sides = [
            _Side.of(edges, 1, output_height, not shift, sampling_ratio),
            _Side.of(edges, 0, output_width, not shift, sampling_ratio),
        ]
        return _pooled_regions(x, images, sides, {"avg": "sum", "max": "max"}[mode])

    return lowering


lowers("RoiAlign", since=10)(_roi_align("output_half_pixel"))
lowers("RoiAlign", since=16)(_roi_align("half_pixel"))


@dataclass(frozen=True)
class _Side:
    """How each region is cut along one axis: into bins, and each bin into samples."""

    starts: Tensor
    widths: Tensor
    samples: Tensor
    bins: int

    @staticmethod
    def of(edges: Tensor, column: int, bins: int, at_least_one: bool, samples: int) -> _Side:
        starts, ends = (
            compute(edges.shape[:1], lambda r, c=c: edges[r, c]) for c in (column, column + 2)
        )
        widths = (maximum(ends - starts, 1) if at_least_one else ends - starts) / bins
        if samples > 0:
            return _Side(
                materialize(starts), materialize(widths), compute([], lambda: float(samples)), bins
            )
        counts = materialize(elementwise(lambda w: maximum(apply("ceil", w), 0), widths))
        return _Side(materialize(starts), materialize(widths), counts, bins)

    def most_samples(self) -> int:
        """Where the run must tell, it is rounded up, so that few values need kernels."""
        most = maximum(self.samples.max(), 1)
        if self.samples.rank:
            most = elementwise(
                lambda n: apply("exp2", apply("ceil", apply("log", n) * 1.4427)), most
            )
        count = float(value_of(most, "the number of samples", [self.samples]))
        if not count <= _MOST_SAMPLES:
            raise Unsupported(f"a bin can have at most {_MOST_SAMPLES} samples along a side")
        return round(count)

    def count_blocks(self) -> Tensor:
        """How many passes the most samples take. A region that has too many fails the run."""
        most = maximum(self.samples.max(), 1)
        allowed = elementwise(lambda n: where(bounds_check(n <= _MOST_SAMPLES), n, 1), most)
        blocks = elementwise(lambda n: apply("ceil", n / _SAMPLES_AT_ONCE), allowed)
        return materialize(blocks.astype("int64"))


def _pooled_regions(x: Tensor, images: Tensor, sides: Sequence[_Side], op: str) -> Tensor:
    shape = [images.shape[0], x.shape[1], *(side.bins for side in sides)]
    join = operator.add if op == "sum" else maximum

    def sample(i: Sequence[Ix], numbers: Sequence[Expr]) -> Expr:
        r, c, *place = i
        taps, within, exists = [], [], []
        for side, extent, p, k in zip(sides, x.shape[2:], place, numbers, strict=True):
            width, count = side.widths[r], side.samples.broadcast_at([r])
            at = side.starts[r] + position(p) * width + (k + 0.5) * width / count
            taps.append(_taps(minimum(maximum(at, 0), extent - 1)))
            within.append((at >= -1) & (at <= extent))
            exists.append(k < count)
        terms = _terms(x, [images[r], c], taps, False)
        value = where(all_of(within), fold_by_halves(join, terms), 0)
        return apply("where", all_of(exists), value, scalars.identity(op, value.dtype))

    def block(i: Sequence[Ix], firsts: Sequence[Operand], counts: Sequence[int]) -> Expr:
        return reduce_over(
            op, counts, lambda *k: sample(i, list(map(operator.add, map(position, k), firsts)))
        )

    def result(i: Sequence[Ix], total: Expr) -> Expr:
        count = reduce(operator.mul, (side.samples.broadcast_at(i[:1]) for side in sides))
        total = where(count > 0, total / count if op == "sum" else total, 0)
        known = bounds_check((images[i[0]] >= 0) & (images[i[0]] < x.shape[0]))
        return cast(where(known, total, math.nan), x.dtype)

    if not planning() or is_known(sides[0].samples):
        most = [side.most_samples() for side in sides]
        return compute(shape, lambda *i: result(i, block(i, (0, 0), most)))
    down, across = (side.count_blocks() for side in sides)

    def add_block(carried: Sequence[Tensor]) -> list[Tensor]:
        _, number, totals = carried
        firsts = [
            apply(part, number[()], maximum(across[()], 1)) * _SAMPLES_AT_ONCE
            for part in ("idiv", "rem")
        ]
        more = compute(shape, lambda *i: join(totals[i], block(i, firsts, [_SAMPLES_AT_ONCE] * 2)))
        return [number + 1 < down * across, number + 1, materialize(more.astype(totals.dtype))]

    nothing = const(scalars.identity(op, wide := dtypes.in_registers(x.dtype)), wide)
    start = add_block([down, compute([], lambda: 0), compute(shape, lambda *_: nothing)])
    totals = repeat(start, add_block)[2]
    return compute(shape, lambda *i: result(i, totals[i]))


@lowers("DeformConv", since=19)
def deformable_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    offset_group: int = 1,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    """The samples of every window are stored, and then multiplied by the weights."""
    (batch, channels, *_), (filters, depth, *kernel) = x.shape, w.shape
    demand_equal(channels, depth * group)
    window, count = slides(x, kernel, strides, dilations, pads, "NOTSET"), product(kernel)
    image = [slide.positions for slide in window]
    shifts = reshaped(materialize(offsets), [batch, offset_group, count, len(kernel), *image])
    gains = None if mask is None else reshaped(mask, [batch, offset_group, count, *image])

    def sample(n: Ix, c: Ix, tap: Ix, *place: Ix) -> Expr:
        team = c // (channels // offset_group)
        regular = taps_at(window, place, unflatten(tap, kernel))
        taps = [_taps(shifts[(n, team, tap, d, *place)] + at) for d, at in enumerate(regular)]
        value = fold_by_halves(operator.add, _terms(x, [n, c], taps, zeros=True))
        return value if gains is None else value * gains[(n, team, tap, *place)]

    samples = reshaped(
        compute([batch, channels, count, *image], sample),
        [batch, group, depth * count, product(image)],
    )
    y = einsum(
        samples, reshaped(w, [group, filters // group, depth * count]), equation="ngkp,gfk->ngfp"
    )
    y = reshaped(y, [batch, filters, *image])
    return y if bias is None else y + per_channel(bias, y)
