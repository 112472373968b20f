"""Fourier transforms, as products with a matrix of cosines and sines."""

from __future__ import annotations

import numpy as np

from ansorlite.errors import Error, Unsupported
from ansorlite.frontend.folding import integers
from ansorlite.frontend.operators.products import einsum
from ansorlite.frontend.operators.shapes import move_dim, static, strided_slice
from ansorlite.frontend.registry import lowers
from ansorlite.ir import dtypes
from ansorlite.ir.tensor import Tensor, compute, constant

_LONGEST = 4096  # The matrix grows with the square of the length.


def _fourier_transform(x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """A DFT along the last dimension but one. The last holds real and imaginary parts."""
    if length > _LONGEST:
        raise Unsupported(f"a transform is a matrix product, of at most {_LONGEST} points")
    *_, given, parts = static(x)
    if parts not in ((1, 2) if not onesided else (2,) if inverse else (1,)):
        raise Error(f"{x!r} is not the real or complex signal that this transform takes")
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
    weights = constant(matrix.astype(dtypes.in_registers(x.dtype)))
    signal = strided_slice(x, [0], [used], [-2])
    return einsum(signal, weights, equation="...np,npkq->...kq")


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
    given = static(x)[dim]
    (points,) = integers(length, "the length") or [2 * given - 2 if inverse and onesided else given]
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
    (batch, samples, parts), (hop,) = static(x), integers(step, "the step")
    (points,) = integers(length, "the frame's length") or (
        [samples] if window is None else static(window)
    )
    if points > samples or hop < 1:
        raise Error(f"no frames of {points} in steps of {hop} fit in {samples} samples")
    shape = [batch, (samples - points) // hop + 1, points, parts]
    frames = compute(shape, lambda b, f, n, p: x[b, f * hop + n, p])
    frames = frames if window is None else frames * window.reshape([points, 1])
    return _fourier_transform(frames, points, False, bool(onesided)).astype(x.dtype)
