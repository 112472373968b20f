"""Convolution and pooling, over any number of spatial dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.demands import demand_at_most, demand_equal, demand_shape
from ansorlite.frontend.folding import extents, integers
from ansorlite.frontend.operators.few_filters import conv_by_taps
from ansorlite.frontend.operators.shapes import at_or, reshaped, shape_from
from ansorlite.frontend.operators.stem import stem_conv
from ansorlite.frontend.operators.subpixel import subpixel_conv, upsampled_and_rest
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import is_equal, is_less, larger, simplest
from ansorlite.ir import dtypes, scalars
from ansorlite.ir.define import equal, isnan
from ansorlite.ir.expr import Expr, Load, all_of, apply, as_index, const, inside, less, position
from ansorlite.ir.index import Ix, Shape, ceil_div, flatten, highest, indicator, product, unflatten
from ansorlite.ir.size_text import size_text
from ansorlite.ir.tensor import Tensor, compute, materialize, placeholder, reduce_over, sum_over

Sizes = Sequence[int]

_MOST_TESTED = 32  # Taps of one dimension that an average tests one by one, to count them.
#: With this many channels, and elements to gather, a copy of an input pays for its launch.
_MANY_CHANNELS, _MANY_TERMS = 32, 1 << 19


@dataclass(frozen=True)
class Slide:
    """How a window moves along one dimension."""

    stride: int
    dilation: int
    before: Ix
    padded: Ix
    positions: Ix
    #: How far the last window reaches past the padding.
    overhang: Ix

    def tap(self, place: Ix, tap: Ix) -> Ix:
        return place * self.stride + tap * self.dilation - self.before


def _padding(auto_pad: str, pads: Sizes | None, count: int) -> Sequence[Ix]:
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Error(f"{auto_pad!r} is not a kind of padding")
    return pads if pads and auto_pad == "NOTSET" else [0] * 2 * count


def _halves(total: Ix, auto_pad: str) -> tuple[Ix, Ix]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return simplest(before), simplest(total - before)


def slides(
    x: Tensor,
    kernel: Sequence[Ix],
    strides: Sizes | None,
    dilations: Sizes | None,
    pads: Sizes | None,
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[Slide]:
    count, found = len(kernel), []
    amounts = _padding(auto_pad, pads, count)
    for extent, taps, stride, dilation, before, after in zip(
        x.shape[2:],
        kernel,
        strides or [1] * count,
        dilations or [1] * count,
        amounts[:count],
        amounts[count:],
        strict=True,
    ):
        reach = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            total = larger((ceil_div(extent, stride) - 1) * stride + reach - extent, 0)
            before, after = _halves(total, auto_pad)
        room = simplest(extent + before + after - reach)
        if not ceil_mode and not demand_at_most(0, room):
            raise Error(f"a window of {reach} does not fit in {room + reach} elements")
        if ceil_mode and auto_pad == "VALID" and not is_equal(room % stride, 0):
            raise Unsupported("ceil_mode with VALID padding has no agreed size")
        positions = room // stride + 1
        # Ceil mode adds a window that overhangs, unless it would start in the padding.
        if ceil_mode and auto_pad == "NOTSET":
            positions = ceil_div(room, stride) + 1
            if is_less(reach - after, stride):  # Otherwise none can start there.
                positions -= indicator((positions - 1) * stride - extent - before)
        (positions,) = shape_from([positions])
        overhang = simplest((positions - 1) * stride - room)
        found.append(Slide(stride, dilation, before, room + reach, positions, overhang))
    return found


def taps_at(window: Sequence[Slide], place: Sequence[Ix], tap: Sequence[Ix]) -> list[Ix]:
    return [slide.tap(p, t) for slide, p, t in zip(window, place, tap, strict=True)]


@lowers("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    filters, depth, *kernel = w.shape
    if (
        not demand_equal(x.shape[1], depth * group)
        or not demand_equal(filters % group, 0)
        or (bias is not None and not demand_shape(bias.shape, [filters]))
    ):
        raise Error(f"{w!r} and its bias do not fit {x!r} in {group} groups")
    if kernel_shape and not all(isinstance(n, int) for n in kernel):
        demand_shape(kernel, kernel_shape)
    window = slides(x, kernel, strides, dilations, pads, auto_pad)
    if group == 1 and all(slide.dilation == 1 for slide in window):
        steps = [slide.stride for slide in window]
        if set(steps) == {1} and (halves := upsampled_and_rest(x, w)):
            upsampled, rest = halves
            same: dict[str, Any] = {"auto_pad": auto_pad, "pads": pads}
            # Fusion stores the first term, if it cannot take both.
            result: Tensor = conv(*rest, **same) + conv(*upsampled, bias, **same)
            return result
        if (cheaper := _rearranged_conv(x, w, bias, window)) is not None:
            return cheaper
    pixel = _stored_if_scattered(x, w) if group == 1 else x.__getitem__

    def element(n: Ix, f: Ix, *place: Ix) -> Expr:
        def term(c: Ix, *tap: Ix) -> Expr:
            channel = f // (filters // group) * depth + c
            at = (n, channel, *taps_at(window, place, tap))
            return apply("where", inside(at, x.shape), pixel(at), 0) * w[(f, c, *tap)]

        total = sum_over([depth, *kernel], term)
        return total if bias is None else total + bias[f]

    return compute([x.shape[0], filters, *(slide.positions for slide in window)], element)


def _rearranged_conv(
    x: Tensor, w: Tensor, bias: Tensor | None, window: Sequence[Slide]
) -> Tensor | None:
    """An undilated convolution in one group, in another form if one suits a GPU better."""
    steps, positions = [slide.stride for slide in window], [slide.positions for slide in window]
    ends = [slide.before for slide in window], positions
    if set(steps) == {1}:
        if (found := subpixel_conv(x, w, bias, *ends)) is not None:
            return found
        shape = [x.shape[0], w.shape[0], *positions]
        if (found := conv_by_taps(x, w, bias, partial(taps_at, window), shape)) is not None:
            return found
    return stem_conv(x, w, bias, steps, *ends)


def _stored_if_scattered(x: Tensor, w: Tensor) -> Callable[[Shape], Expr]:
    """How a convolution reads `x`. A large channels-first input is first copied.

    The copy is stored channels-last and in the model's precision, so tensor cores can stream it.
    """
    filters, channels, *kernel = map(highest, w.shape)
    is_wide = min(filters, channels) >= _MANY_CHANNELS and not channels % 8
    if x.body is not None or x.constant or x.has_symbols or x.dtype not in dtypes.FLOATS:
        return x.__getitem__
    if not is_wide or math.prod(kernel) < 2 or highest(x.size) * math.prod(kernel) < _MANY_TERMS:
        return x.__getitem__
    return partial(Load, compute(x.shape, lambda *i: x[i]))  # Indexing would inline the view.


@lowers("ConvTranspose", since=11)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    output_padding: Sizes | None = None,
    output_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    """Each result meets only the taps of its own phase, so no product is spent on zeros."""
    channels, share, *kernel = w.shape
    count, depth = len(kernel), channels // group
    if not demand_equal(x.shape[1], depth * group) or (
        bias is not None and not demand_shape(bias.shape, [share * group])
    ):
        raise Error(f"{w!r} and its bias do not fit {x!r} in {group} groups")
    amounts, spreads = _padding(auto_pad, pads, count), []
    for extent, wanted, taps, stride, dilation, extra, before, after in zip(
        x.shape[2:],
        output_shape[-count:] if output_shape else [-1] * count,
        kernel,
        strides or [1] * count,
        dilations or [1] * count,
        output_padding or [0] * count,
        amounts[:count],
        amounts[count:],
        strict=True,
    ):
        full = (extent - 1) * stride + (taps - 1) * dilation + 1 + extra
        if wanted >= 0:
            if not demand_at_most(wanted - full, stride - 1):
                raise Error(
                    f"an input of {size_text(extent)} cannot give an output of {size_text(wanted)}"
                )
            before = _halves(larger(full - wanted, 0), auto_pad)[0]
            after = full - wanted - before
        elif auto_pad.startswith("SAME"):
            if is_less(full, extent * stride):
                raise Unsupported("SAME padding has no agreed size for a kernel below its stride")
            before, after = _halves(full - extent * stride, auto_pad)
        spreads.append(
            _Spread(stride, dilation, before, taps, *shape_from([full - before - after]))
        )

    def element(n: Ix, f: Ix, *place: Ix) -> Expr:
        def term(c: Ix, *step: Ix) -> Expr:
            channel = f // share * depth + c
            found = [
                spread.meeting(p, s) for spread, p, s in zip(spreads, place, step, strict=True)
            ]
            sources, taps, meets = zip(*found, strict=True)
            value = apply("where", all_of(meets), at_or(x, [n, channel, *sources], 0), 0)
            return value * at_or(w, [channel, f % share, *taps], 0)

        total = sum_over([depth, *(spread.steps for spread in spreads)], term)
        return total if bias is None else total + bias[f]

    return compute([x.shape[0], share * group, *(spread.positions for spread in spreads)], element)


@lowers("ConvTranspose", passing_to=conv_transpose)
def early_conv_transpose(x: Tensor, w: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor:
    """Before opset 11, the specification and the runtimes cut an odd element from opposite ends."""
    y = conv_transpose(x, w, bias, **window)
    if "output_shape" in window or window.get("auto_pad", "").startswith("SAME"):
        uncut: dict[str, Any] = {"auto_pad": "VALID", "output_shape": None}
        spans = zip(conv_transpose(x, w, **window | uncut).shape, y.shape, strict=True)
        if any(is_less(size, full) and not is_equal((full - size) % 2, 0) for full, size in spans):
            raise Unsupported("uneven padding has no agreed side before opset 11")
    return y


@dataclass(frozen=True)
class _Spread:
    """How a transposed convolution spreads its inputs along one dimension."""

    stride: int
    dilation: int
    before: Ix
    taps: Ix
    positions: Ix

    @property
    def steps(self) -> Ix:
        return ceil_div(self.taps, self.stride) if self.dilation == 1 else self.taps

    def meeting(self, place: Ix, step: Ix) -> tuple[Ix, Ix, Expr]:
        """The input and the tap that a result meets at one step, and whether it does."""
        moved = place + self.before
        if self.dilation == 1:
            tap = moved % self.stride + step * self.stride
            return moved // self.stride - step, tap, less(tap, self.taps)
        moved -= step * self.dilation
        return moved // self.stride, step, less(moved % self.stride, 1)


@lowers("Col2Im", since=18)
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    sizes, kernel = (
        shape_from(extents(image_shape, "the image's shape")),
        integers(block_shape, "the block's"),
    )
    image = placeholder([x.shape[0], x.shape[1] // product(kernel), *sizes])
    window = slides(image, kernel, strides, dilations, pads, "NOTSET")
    blocks = reshaped(x, [*image.shape[:2], *kernel, *(slide.positions for slide in window)])

    def term(n: Ix, c: Ix, place: Sizes, tap: Sizes) -> Expr:
        spans = [
            (p + s.before - t * s.dilation, s.stride)
            for s, p, t in zip(window, place, tap, strict=True)
        ]
        meets = all_of([less(start % stride, 1) for start, stride in spans])
        value = at_or(blocks, [n, c, *tap, *(start // stride for start, stride in spans)], 0)
        return apply("where", meets, value, 0)

    return compute(image.shape, lambda n, c, *i: sum_over(kernel, lambda *tap: term(n, c, i, tap)))


def _pool_windows(x: Tensor, window: Sequence[Slide], element: Callable[..., Expr]) -> Tensor:
    return compute([*x.shape[:2], *(slide.positions for slide in window)], element)


@lowers("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    storage_order: int = 0,
    strides: Sizes | None = None,
    wanted: Sequence[bool] = (True,),
) -> Tensor | tuple[Tensor, Tensor]:
    window = slides(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    x = materialize(x) if any(wanted[1:]) else x  # Both passes must see the very same numbers.
    lowest = const(scalars.identity("max", x.dtype), x.dtype)

    def element(n: Ix, c: Ix, *place: Ix) -> Expr:
        return reduce_over(
            "max", kernel_shape, lambda *tap: at_or(x, [n, c, *taps_at(window, place, tap)], lowest)
        )

    def first_peak(n: Ix, c: Ix, *place: Ix) -> Expr:
        """The place in its image of the window's first maximum."""

        def term(*tap: Ix) -> Expr:
            at = taps_at(window, place, tap)
            hit = equal(x[(n, c, *at)], peaks[(n, c, *place)]) | isnan(x[(n, c, *at)])
            return apply("where", inside(at, image) & hit, flatten(at, image), product(image))

        return reduce_over("min", kernel_shape, term)

    def index(n: Ix, c: Ix, *place: Ix) -> Expr:
        at = as_index(places[(n, c, *place)], product(image))
        at = flatten(unflatten(at, image)[::-1], image[::-1]) if storage_order else at
        return position((n * x.shape[1] + c) * product(image) + at)

    image, peaks = x.shape[2:], _pool_windows(x, window, element)
    if not any(wanted[1:]):
        return peaks
    peaks = materialize(peaks)
    places = materialize(_pool_windows(x, window, first_peak))
    return peaks, _pool_windows(x, window, index)


@lowers("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes | None = None,
    p: int = 2,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    window = slides(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)

    def element(n: Ix, c: Ix, *place: Ix) -> Expr:
        return sum_over(
            kernel_shape, lambda *tap: abs(at_or(x, [n, c, *taps_at(window, place, tap)], 0)) ** p
        ) ** (1 / p)

    return _pool_windows(x, window, element)


def _clamp_count(count: Ix, most: int) -> Expr:
    """A count held between 0 and `most`. It is a constant where its bounds decide."""
    return apply("where", less(0, count), apply("where", less(count, most), count, most), 0)


@lowers("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    window = slides(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)

    if count_include_pad and any(
        slide.dilation > 1 and is_less(0, slide.overhang) for slide in window
    ):
        # onnxruntime leaves such taps out of the count, and ONNX's own evaluator does not.
        raise Unsupported("a dilated window that overhangs has no agreed size in count_include_pad")

    def count_taps(slide: Slide, extent: Ix, place: Ix, taps: int) -> Expr:
        """The taps of one dimension that count. Padding may; an overhang never does."""
        shift, limit = (slide.before, slide.padded) if count_include_pad else (0, extent)
        if taps > _MOST_TESTED:
            start = slide.tap(place, 0) + shift
            below_limit, below_zero = (
                _clamp_count(ceil_div(edge - start, slide.dilation), taps) for edge in (limit, 0)
            )
            return below_limit - below_zero
        hits = (inside([slide.tap(place, tap) + shift], [limit]) for tap in range(taps))
        return sum((apply("where", hit, 1, 0) for hit in hits), position(0))

    def element(n: Ix, c: Ix, *place: Ix) -> Expr:
        total = _window_sum(x, window, kernel_shape, n, c, *place)
        counts: Any = map(count_taps, window, x.shape[2:], place, kernel_shape)
        return total / product(counts)

    return _pool_windows(x, window, element)


def _window_sum(x: Tensor, window: Sequence[Slide], taps: Sizes, n: Ix, c: Ix, *place: Ix) -> Expr:
    return sum_over(taps, lambda *tap: at_or(x, [n, c, *taps_at(window, place, tap)], 0))


def whole_window_means(x: Tensor, *, kernel_shape: Sizes, **options: Any) -> Tensor:
    """Taps that overhang count as zeros too, as in onnxruntime's quantized pool."""
    strides, dilations, pads = map(options.get, ("strides", "dilations", "pads"))
    window = slides(x, kernel_shape, strides, dilations, pads, options.get("auto_pad", "NOTSET"), 1)

    def element(n: Ix, c: Ix, *place: Ix) -> Expr:
        total = _window_sum(x, window, kernel_shape, n, c, *place)
        return total / product(kernel_shape)

    return _pool_windows(x, window, element)
