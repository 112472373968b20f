"""Fourier transforms, as products with a matrix of cosines and sines."""

from __future__ import annotations

import math

import numpy as np

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.demands import demand_at_most, guarded_read
from ansorlite.frontend.folding import extents, integers
from ansorlite.frontend.operators.products import einsum
from ansorlite.frontend.operators.shapes import at_or, move_dim, reshaped
from ansorlite.frontend.registry import lowers
from ansorlite.frontend.sizes import one_size
from ansorlite.ir import dtypes
from ansorlite.ir.expr import Expr, apply, cast, less, position
from ansorlite.ir.index import Ix, highest, larger_of
from ansorlite.ir.tensor import Tensor, compute, constant, materialize

_LONGEST = 4096  # The matrix grows with the square of the length.


def _fourier_transform(x: Tensor, length: Ix, inverse: bool, onesided: bool) -> Tensor:
    """A DFT along the last dimension but one. The last holds real and imaginary parts."""
    if highest(length) > _LONGEST:
        raise Unsupported(f"a transform is a matrix product, of at most {_LONGEST} points")
    given, parts = highest(x.shape[-2]), one_size(x.shape[-1], 2)
    if parts not in ((1, 2) if not onesided else (2,) if inverse else (1,)):
        raise Error(f"{x!r} is not the real or complex signal that this transform takes")
    if not demand_at_most(1, length):
        raise Error("a transform needs at least one point")
    how = given, parts, inverse, onesided, dtypes.in_registers(x.dtype)
    weights = _matrix(length, *how) if isinstance(length, int) else _matrix_by_formula(length, *how)
    signal = compute([*x.shape[:-2], *weights.shape[:2]], lambda *i: at_or(x, i, 0))
    return einsum(signal, weights, equation="...np,npkq->...kq")


def _matrix_by_formula(
    length: Ix, given: int, parts: int, inverse: bool, onesided: bool, dtype: str
) -> Tensor:
    """`_matrix` for a length that has a range. A kernel computes it at each run."""
    half, is_real = length // 2 + 1, onesided and inverse

    def element(n: Ix, part: Ix, k: Ix, side: Ix) -> Expr:
        turn = cast(apply("rem", position(n) * position(k), length), "float64") / length
        quarters = cast(position(part - side), "float64") / 4
        value = apply("cos", ((turn if inverse else -turn) + quarters) * (2 * math.pi))
        if is_real:
            value = apply("where", less(0, 2 * n % length), value * 2, value)
        return cast(value / length if inverse else value, dtype)

    shape = [half if is_real else length, parts, half if onesided and not inverse else length]
    return materialize(compute([*shape, 1 if is_real else 2], element))


def _matrix(
    length: int, given: int, parts: int, inverse: bool, onesided: bool, dtype: str
) -> Tensor:
    """From each point's parts to each result's."""
    half = length // 2 + 1
    used = min(given, half if onesided and inverse else length)
    turns = (
        np.outer(np.arange(used), np.arange(half if onesided and not inverse else length)) % length
    )
    roots = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length).round(15)[turns]
    roots = np.stack([roots, roots * 1j][:parts], 1) / (length if inverse else 1)
    matrix = np.stack([roots.real, roots.imag], -1)
    if onesided and inverse:
        # Each frequency stands for its mirror image too, unless it is its own.
        matrix = matrix[..., :1] * np.where(2 * np.arange(used) % length, 2, 1).reshape(-1, 1, 1, 1)
    return constant(matrix.astype(dtype))


@lowers("DFT", since=20)
def transform(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    (dim,) = [axis] if isinstance(axis, int) else integers(axis, "the axis") or [-2]
    if x.dim(dim) == x.rank - 1:
        raise Error("the last axis holds the parts of complex numbers")
    usual = 2 * x.shape[dim] - 2 if inverse and onesided else x.shape[dim]
    (points,) = extents(length, "the length") or [usual]
    y = _fourier_transform(move_dim(x, dim, -2), points, bool(inverse), bool(onesided))
    return move_dim(y, -2, dim).astype(x.dtype)


@lowers("DFT", since=17)
def transform_by_attribute(
    x: Tensor, length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return transform(x, length, axis, inverse=inverse, onesided=onesided)


@lowers("STFT", since=17)
def short_time_transform(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = x.reshape([*x.shape, 1]) if x.rank == 2 else x  # As PyTorch exports a real signal.
    (batch, samples, parts), (hop,) = x.shape, integers(step, "the step")
    (points,) = extents(length, "the frame's length") or (
        [samples] if window is None else list(window.shape)
    )
    if hop < 1 or not demand_at_most(points, samples):
        raise Error(f"no frames of {points} in steps of {hop} fit in {samples} samples")
    shape = [batch, larger_of(samples - points, 0) // hop + 1, points, parts]
    frames = compute(shape, lambda b, f, n, p: guarded_read(x, [b, f * hop + n, p]))
    frames = frames if window is None else frames * reshaped(window, [points, 1])
    return _fourier_transform(frames, points, False, bool(onesided)).astype(x.dtype)
