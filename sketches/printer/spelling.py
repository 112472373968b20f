"""How Triton spells types, numbers and scalar operations."""

from __future__ import annotations

import math

import numpy as np

from ansorlite.ir import dtypes, scalars
from ansorlite.ir.expr import Const
from ansorlite.plan.target import Target

_TRITON_NAMES = {"bool": "int1", "float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}
_NATIVE = ("exp", "exp2", "log", "sqrt", "erf", "floor", "ceil", "abs", "where")
FUNCTIONS = {
    **{op: f"tl.{op}" for op in _NATIVE},
    **{op: f"libdevice.{op}" for op in ("pow", "expm1", "log1p", "tanh", *scalars.TRIGONOMETRY)},
    "round": "libdevice.rint",
}

#: Correctly rounded, and slower.
EXACT = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn"}

#: Adding this to a float of less than 2**22 rounds it, and leaves the integer in the low bits.
ROUNDER = 1.5 * 2**23

_FLOAT8_PARAMETERS = """
    mantissa: tl.constexpr, bias: tl.constexpr, highest: tl.constexpr,
    overflow: tl.constexpr, nan: tl.constexpr"""


def _unpacker(bits: int) -> str:
    """A field is masked into the mantissa of a float, which is much cheaper than converting it."""
    lines = ["(words, zero):", "low, high = words | 0x7F800000, (words >> 16) | 0x7F800000"]
    names = [f"f{number}" for number in range(32 // bits)]
    for number, name in enumerate(names):
        half, shift = divmod(number * bits, 16)
        mask, exponent = ((1 << bits) - 1) << shift, (150 - shift) << 23
        field = f"({('low', 'high')[half]} & {exponent | mask:#x})"
        lines.append(
            f"{name} = {field}.to(tl.float32, bitcast=True) - ({2 ** (23 - shift)} + zero)"
        )
    while (half := len(names) // 2) > 0:
        names = [f"tl.join({a}, {b})" for a, b in zip(names[:half], names[half:], strict=True)]
    return "\n    ".join([*lines, f"return {names[0]}"])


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
    # x * (1 + erf(x / sqrt(2))) for 16-bit results: a shorter fit, off by at most 1.3e-6.
    "twice_gelu": """(x):
    a = tl.abs(x)
    p = (((-0.00049681874 * a + 0.007257747) * a - 0.052284047) * a - 0.45946753) * a - 1.1510402
    return a * (1.0 - tl.exp2(p * a)) + x""",
    # Tensor cores would cut the low bits off, and that bias compounds from layer to layer.
    "round_to_tf32": """(x):
    nearest = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(tl.abs(x) < 3.4e38, nearest.to(tl.float32, bitcast=True), x)""",
    # It computes nothing, but Triton waits for a product whose result is used. See `hazards.py`.
    "wait_for": """(x):
    # Or the next step could overwrite the registers from which the tensor cores still read.
    return tl.inline_asm_elementwise("", "=f,0", [x], tl.float32, True, 1)""",
    "wait_for_integers": """(x):
    # Or the next step could overwrite the registers from which the tensor cores still read.
    return tl.inline_asm_elementwise("", "=r,0", [x], tl.int32, True, 1)""",
    "clip": "(x, low, high):\n    return tl.minimum(tl.maximum(x, low), high)  # NaN gives low.",
    # The first operand only says what the instructions give, for the interpreter. ptxas drops it.
    "to_int8": """(x):
    plain = (tl.minimum(tl.maximum(x, -128.0), 127.0) + 12582912.0).to(tl.int32, bitcast=True)
    code: tl.constexpr = (
        "{ .reg .s32 a, b, c, d, high;"
        " cvt.rni.s32.f32 a, $2; cvt.rni.s32.f32 b, $3; cvt.rni.s32.f32 c, $4;"
        " cvt.rni.s32.f32 d, $5; cvt.pack.sat.s8.s32.b32 high, d, c, 0;"
        " cvt.pack.sat.s8.s32.b32 $0, b, a, high; }"
    )
    plain = plain.to(tl.int8)
    return tl.inline_asm_elementwise(code, "=r,r,f,f,f,f", [plain, x], tl.int8, True, 4)""",
    # The empty instruction hides that it is a byte, whose conversion would go to the slow unit.
    "from_int8": """(x):
    word = tl.inline_asm_elementwise("", "=r,0", [x.to(tl.int32)], tl.int32, True, 1)
    return word.to(tl.float32)""",
    "encode_float8": f"""(x,{_FLOAT8_PARAMETERS}):
    size, sign = tl.abs(x), (x.to(tl.int32, bitcast=True) >> 24) & 128
    bits = size.to(tl.int32, bitcast=True)
    nearest = bits + ((1 << (22 - mantissa)) - 1) + ((bits >> (23 - mantissa)) & 1)
    normal = (nearest >> (23 - mantissa)) - ((127 - bias) << mantissa)
    subnormal = (size + 2.0 ** (24 - bias - mantissa)).to(tl.int32, bitcast=True) & 255
    code = tl.where(size < 2.0 ** (1 - bias), subnormal, normal)
    code = tl.where(x != x, nan, tl.where(code > highest, overflow, code))
    return tl.where((code == 0) & (nan == 128), 0, code | sign).to(tl.uint8)""",
    "decode_float8": f"""(byte,{_FLOAT8_PARAMETERS}):
    code = byte.to(tl.int32)
    bits = ((code & 127) << (23 - mantissa)) | ((code & 128) << 24)
    x = bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - bias)
    x = tl.where(((code & 127) > highest) | (code == nan), float("nan"), x)
    is_infinite = ((code & 127) == overflow) & (overflow != nan)
    return tl.where(is_infinite, tl.where(code < 128, float("inf"), float("-inf")), x)""",
    **{f"unpack_{bits}_bits": _unpacker(bits) for bits in (2, 4, 8)},
}
COMBINERS = {"max": "maximum", "min": "minimum", "prod": "multiply"}

PREFETCH = (
    'tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", '
    "[{}], tl.int32, False, 1)"
)


def type_name(dtype: str) -> str:
    return f"tl.{_TRITON_NAMES.get(dtype, dtype)}"


def stored_type(dtype: str, target: Target) -> str:
    """The type that a kernel's pointer has. An 8-bit float that the GPU lacks is a byte."""
    is_emulated = dtype in dtypes.FLOAT8 and not target.has_float8(dtype)
    return "uint8" if is_emulated else dtype


def float8_arguments(dtype: str) -> str:
    """What `encode_float8` and `decode_float8` take after the value."""
    return ", ".join(map(str, dtypes.FLOAT8[dtype]))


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
