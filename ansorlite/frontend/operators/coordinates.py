"""Resize's coordinates as formulas, for sizes on which they depend and that have a range."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ansorlite.errors import Error
from ansorlite.ir.define import equal, where
from ansorlite.ir.expr import Arithmetic, Expr, apply, as_expr, cast, const, less, position
from ansorlite.ir.index import Index, Ix, larger_of


def _in_type(dtype: str) -> Callable[[Any], Any]:
    """Numbers whose every operation is rounded to a type, whatever a compiler would fuse."""

    class Number(Arithmetic):
        def __init__(self, value: Any) -> None:
            if isinstance(value, Arithmetic) and not isinstance(value, Expr):
                value = vars(value)["value"]
            exact = as_expr(value) if isinstance(value, Expr | Index) else const(value, "float64")
            self.value = cast(cast(exact, dtype), "float64")

        @classmethod
        def operate(cls, op: str, *operands: Any) -> Any:
            return cls(apply(op, *(cls(operand).value for operand in operands)))

    return Number


def coordinate(
    place: Ix,
    given: Ix,
    size: Ix,
    scale: float | Expr | None,
    mode: str,
    crop: Sequence[float | Expr],
    dtype: str,
) -> Expr:
    """Where a result lies in the input, as a float64 that arithmetic in `dtype` gives.

    Without a scale, it is the ratio of the sizes.
    """
    real, exact = _in_type(dtype), _in_type("float64")
    factor = real(exact(larger_of(size, 1)) / larger_of(given, 1) if scale is None else scale)
    at, last, gaps = real(position(place)), given - 1, larger_of(size - 1, 1)
    alone = None
    match mode:
        case "half_pixel":
            at = (at + 0.5) / factor - 0.5
        case "half_pixel_symmetric":
            offset = real(given) / 2 * (1 - real(size) / (factor * larger_of(given, 1)))
            at = real(exact(offset) + (exact(at) + 0.5) / factor - 0.5)
        case "pytorch_half_pixel":
            at, alone = (at + 0.5) / factor - 0.5, at
        case "tf_half_pixel_for_nn":
            at = real(where(equal(factor.value, 1), at.value, ((at + 0.5) / factor).value))
        case "asymmetric":
            at = at / factor
        case "align_corners":
            at = at * last / gaps
        case "tf_crop_and_resize":
            start, end = map(real, crop)
            at, alone = start * last + at * (end - start) * last / gaps, (start + end) / 2 * last
        case _:
            raise Error(f"{mode!r} is not a way to transform coordinates")
    return apply("where", less(1, size), at.value, (at if alone is None else alone).value)
