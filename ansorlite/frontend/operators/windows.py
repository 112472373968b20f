"""Convolution and pooling, over any number of spatial dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.operators.shapes import at_or, static
from ansorlite.frontend.registry import lowers
from ansorlite.ir import scalars
from ansorlite.ir.expr import Expr, all_of, apply, const, inside, less, position
from ansorlite.ir.index import Ix, product
from ansorlite.ir.tensor import Tensor, compute, reduce_over, sum_over

Sizes = Sequence[int]


@dataclass(frozen=True)
class Slide:
    """How a window moves along one dimension."""

    stride: int
    dilation: int
    before: int
    padded: int
    positions: int
    #: Whether the last window reaches past the padding.
    overhangs: bool

    def tap(self, place: Ix, tap: Ix) -> Ix:
        return place * self.stride + tap * self.dilation - self.before


def _padding(auto_pad: str, pads: Sizes | None, count: int) -> Sizes:
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Error(f"{auto_pad!r} is not a kind of padding")
    return pads if pads and auto_pad == "NOTSET" else [0] * 2 * count


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def slides(
    x: Tensor,
    kernel: Sizes,
    strides: Sizes | None,
    dilations: Sizes | None,
    pads: Sizes | None,
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[Slide]:
    count, found = len(kernel), []
    amounts = _padding(auto_pad, pads, count)
    for extent, taps, stride, dilation, before, after in zip(
        static(x)[2:],
        kernel,
        strides or [1] * count,
        dilations or [1] * count,
        amounts[:count],
        amounts[count:],
        strict=True,
    ):
        reach = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            total = max((-(-extent // stride) - 1) * stride + reach - extent, 0)
            before, after = _halves(total, auto_pad)
        room = extent + before + after - reach
        if room < 0 and not ceil_mode:
            raise Error(f"a window of {reach} does not fit in {room + reach} elements")
        if ceil_mode and auto_pad == "VALID" and room % stride:
            raise Unsupported("ceil_mode with VALID padding has no agreed size")
        positions = room // stride + 1
        # Ceil mode adds a window that overhangs, unless it would start in the padding.
        if ceil_mode and auto_pad == "NOTSET":
            positions = -(-room // stride) + 1
            positions -= (positions - 1) * stride >= extent + before
        overhangs = (positions - 1) * stride > room
        found.append(Slide(stride, dilation, before, room + reach, positions, overhangs))
    return found


def _taps(window: Sequence[Slide], place: Sequence[Ix], tap: Sequence[Ix]) -> list[Ix]:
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
    filters, depth, *kernel = static(w)
    if (
        x.shape[1] != depth * group
        or filters % group
        or (bias is not None and bias.shape != (filters,))
    ):
        raise Error(f"{w!r} and its bias do not fit {x!r} in {group} groups")
    window = slides(x, kernel, strides, dilations, pads, auto_pad)

    def element(n: Ix, f: Ix, *place: Ix) -> Expr:
        def term(c: Ix, *tap: Ix) -> Expr:
            channel = f // (filters // group) * depth + c
            return at_or(x, [n, channel, *_taps(window, place, tap)], 0) * w[(f, c, *tap)]

        total = sum_over([depth, *kernel], term)
        return total if bias is None else total + bias[f]

    return compute([x.shape[0], filters, *(slide.positions for slide in window)], element)


@lowers("ConvTranspose")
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
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    """Each result meets only the taps of its own phase, so no product is spent on zeros."""
    channels, share, *kernel = static(w)
    count, depth = len(kernel), channels // group
    if x.shape[1] != depth * group or (bias is not None and bias.shape != (share * group,)):
        raise Error(f"{w!r} and its bias do not fit {x!r} in {group} groups")
    amounts, spreads = _padding(auto_pad, pads, count), []
    for extent, taps, stride, dilation, extra, before, after in zip(
        static(x)[2:],
        kernel,
        strides or [1] * count,
        dilations or [1] * count,
        output_padding or [0] * count,
        amounts[:count],
        amounts[count:],
        strict=True,
    ):
        full = (extent - 1) * stride + (taps - 1) * dilation + 1 + extra
        if auto_pad.startswith("SAME"):
            if full < extent * stride:
                raise Unsupported("SAME padding has no agreed size for a kernel below its stride")
            before, after = _halves(full - extent * stride, auto_pad)
        spreads.append(_Spread(stride, dilation, before, taps, full - before - after))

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


@dataclass(frozen=True)
class _Spread:
    """How a transposed convolution spreads its inputs along one dimension."""

    stride: int
    dilation: int
    before: int
    taps: int
    positions: int

    @property
    def steps(self) -> int:
        return -(-self.taps // self.stride) if self.dilation == 1 else self.taps

    def meeting(self, place: Ix, step: Ix) -> tuple[Ix, Ix, Expr]:
        """The input and the tap that a result meets at one step, and whether it does."""
        moved = place + self.before
        if self.dilation == 1:
            tap = moved % self.stride + step * self.stride
            return moved // self.stride - step, tap, less(tap, self.taps)
        moved -= step * self.dilation
        return moved // self.stride, step, less(moved % self.stride, 1)


def _pooled(x: Tensor, window: Sequence[Slide], element: Callable[..., Expr]) -> Tensor:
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
) -> Tensor:
    window = slides(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    lowest = const(scalars.identity("max", x.dtype), x.dtype)

    def element(n: Ix, c: Ix, *place: Ix) -> Expr:
        return reduce_over(
            "max", kernel_shape, lambda *tap: at_or(x, [n, c, *_taps(window, place, tap)], lowest)
        )

    return _pooled(x, window, element)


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

    if count_include_pad and any(slide.overhangs and slide.dilation > 1 for slide in window):
        # onnxruntime leaves such taps out of the count, and ONNX's own evaluator does not.
        raise Unsupported("a dilated window that overhangs has no agreed size in count_include_pad")

    def counted(slide: Slide, extent: Ix, place: Ix, taps: int) -> Expr:
        """The taps of one dimension that count. Padding may; an overhang never does."""
        shift, limit = (slide.before, slide.padded) if count_include_pad else (0, extent)
        hits = (inside([slide.tap(place, tap) + shift], [limit]) for tap in range(taps))
        return sum((apply("where", hit, 1, 0) for hit in hits), position(0))

    def element(n: Ix, c: Ix, *place: Ix) -> Expr:
        total = sum_over(kernel_shape, lambda *tap: at_or(x, [n, c, *_taps(window, place, tap)], 0))
        counts: Any = map(counted, window, x.shape[2:], place, kernel_shape)
        return total / product(counts)

    return _pooled(x, window, element)
