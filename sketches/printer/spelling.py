"""How Triton spells types, numbers and scalar operations."""

from __future__ import annotations

import math

import numpy as np

from ansorlite.ir import dtypes, scalars
from ansorlite.ir.expr import Const

_NATIVE = ("exp", "exp2", "log", "sqrt", "erf", "floor", "ceil", "abs", "where")
FUNCTIONS = {
    **{op: f"tl.{op}" for op in _NATIVE},
    **{op: f"libdevice.{op}" for op in ("pow", "expm1", "log1p", "tanh", *scalars.TRIGONOMETRY)},
    "round": "libdevice.rint",
}

#: Correctly rounded, and slower.
EXACT = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn"}

#: Functions that a kernel's source defines if it uses them. `tl.max` would drop a NaN.
HELPERS = {
    "maximum": "(a, b):\n    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "(a, b):\n    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "multiply": "(a, b):\n    return a * b",
    "one_plus_tanh": "(x):\n    return 2.0 / (1.0 + tl.exp2(x * -2.88539))",
    # A minimax fit of log2(erfc(a)) / a, which leaves erfc an absolute error below 1e-7.
    "one_plus_erf": """(x):
    a = tl.abs(x)
    p = ((-4.5358312e-05 * a + 0.00044550543) * a - 0.0014894349) * a - 0.0007746401
    p = (((p * a + 0.02825369) * a - 0.14848162) * a - 0.9184164) * a - 1.6279086
    tail = tl.exp2(p * a)
    return tl.where(x < 0, tail, 2.0 - tail)""",
    # Tensor cores would cut the low bits off, and that bias compounds from layer to layer.
    "round_to_tf32": """(x):
    nearest = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(tl.abs(x) < 3.4e38, nearest.to(tl.float32, bitcast=True), x)""",
    # It computes nothing, but Triton waits for a product whose result is used. See `hazards.py`.
    "wait_for": """(x):
    # Or the next step could overwrite the registers from which the tensor cores still read.
    return tl.inline_asm_elementwise("", "=f,0", [x], tl.float32, True, 1)""",
}
COMBINERS = {"max": "maximum", "min": "minimum", "prod": "multiply"}

PREFETCH = (
    'tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", '
    "[{}], tl.int32, False, 1)"
)


def type_name(dtype: str) -> str:
    return "tl.int1" if dtype == "bool" else f"tl.{dtype}"


def literal(number: Const) -> str:
    value = number.value
    if number.dtype not in dtypes.FLOATS:
        return repr(value)
    if not math.isfinite(value):
        return f'float("{value}")'
    is_ordinary = number.dtype != "float64" and 1e-37 < abs(value) < 1e38
    return str(np.float32(value)) if is_ordinary else repr(value)


def is_plain(number: Const) -> bool:
    """Whether Triton gives the bare literal the right type wherever it stands."""
    magnitude = abs(number.value)
    in_range = magnitude == 0 or not math.isfinite(magnitude) or 1e-37 < magnitude < 3.4028235e38
    return dtypes.in_registers(number.dtype) == "float32" and in_range


def function(op: str, dtype: str) -> str:
    """The function for an operation on operands of that type."""
    if op == "rem":
        return "libdevice.fmod"
    if op in ("max", "min"):
        return COMBINERS[op] if dtype in dtypes.FLOATS else f"tl.{COMBINERS[op]}"
    return FUNCTIONS[op]
