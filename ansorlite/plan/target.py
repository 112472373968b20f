"""The GPU that kernels are built for."""

from __future__ import annotations

from dataclasses import dataclass

from ansorlite.errors import Error, Unsupported
from ansorlite.ir import dtypes


@dataclass(frozen=True)
class Target:
    #: The card's name as its driver gives it; records are kept under it.
    name: str
    #: The compute capability, as in sm_90.
    arch: int
    multiprocessors: int
    #: Bytes of shared memory that one program can have.
    shared_memory: int
    l2_bytes: int
    #: Nominal peaks, for estimates only: GB/s of memory, and TFLOP/s of dense fp16 products.
    bandwidth: float
    tensor_tflops: float

    def __post_init__(self) -> None:
        if self.arch < 80:
            raise Unsupported(
                f"{self.name} is sm_{self.arch}; ansorlite needs sm_80 or later, "
                "because Triton uses no tensor cores on older GPUs"
            )

    @property
    def interpreted(self) -> bool:
        return self == INTERPRETER

    @property
    def has_dependent_launch(self) -> bool:
        return self.arch >= 90 and not self.interpreted

    @property
    def has_wgmma(self) -> bool:
        return self.arch == 90 and not self.interpreted

    @property
    def has_fast_tf32(self) -> bool:
        """Whether three products in tf32 beat one in fp32, as on the cards of data centres."""
        return _TENSOR_OPERATIONS.get(self.arch, 0) >= 2048 and not self.interpreted

    def has_float8(self, dtype: str) -> bool:
        """Whether it converts and multiplies this 8-bit float itself."""
        return self.arch >= 89 and dtype in ("float8_e4m3fn", "float8_e5m2")

    def tensor_core_type(self, dtype: str) -> str:
        """The type in which such operands are multiplied. fp16 holds any 8-bit float exactly."""
        return "float16" if dtype in dtypes.FLOAT8 and not self.has_float8(dtype) else dtype

    def tensor_core_rate(self, dtype: str) -> float:
        """The nominal TFLOP/s of its tensor cores on such operands."""
        kind = self.tensor_core_type(dtype)
        return self.tensor_tflops * 2 / (4 if kind == "tf32" else dtypes.ITEMSIZE[kind])

    @property
    def has_descriptors(self) -> bool:
        return self.arch >= 90 and not self.interpreted


_KIB, _MIB = 1 << 10, 1 << 20
TARGETS = {
    "a100": Target("NVIDIA A100-SXM4-80GB", 80, 108, 163 * _KIB, 40 * _MIB, 2039, 312),
    "a10": Target("NVIDIA A10", 86, 72, 99 * _KIB, 6 * _MIB, 600, 125),
    "l4": Target("NVIDIA L4", 89, 58, 99 * _KIB, 48 * _MIB, 300, 121),
    "rtx4090": Target("NVIDIA GeForce RTX 4090", 89, 128, 99 * _KIB, 72 * _MIB, 1008, 165),
    "h100": Target("NVIDIA H100 80GB HBM3", 90, 132, 227 * _KIB, 50 * _MIB, 3350, 989),
    "h200": Target("NVIDIA H200", 90, 132, 227 * _KIB, 60 * _MIB, 4800, 989),
    "b200": Target("NVIDIA B200", 100, 148, 227 * _KIB, 126 * _MIB, 8000, 2250),
}
DEFAULT_TARGET = "h100"

#: A step costs the interpreter the same whatever its tile, so it has room for huge ones.
INTERPRETER = Target("Triton interpreter", 90, 1, 1 << 30, 50 * _MIB, 1, 1)


#: Dense fp16 operations with fp32 sums, for each multiprocessor and clock, by architecture.
_TENSOR_OPERATIONS = {80: 2048, 86: 1024, 87: 2048, 89: 1024, 90: 4096, 100: 8192, 103: 8192}


def peaks_of(
    name: str, arch: int, multiprocessors: int, clock_khz: int, memory_khz: int, bus_bits: int
) -> tuple[float, float]:
    """A card's GB/s and TFLOP/s: its datasheet's if it is in the table, or else by its clocks."""
    if known := next((target for target in TARGETS.values() if target.name == name), None):
        return known.bandwidth, known.tensor_tflops * multiprocessors / known.multiprocessors
    # GeForce cards sum in fp32 at half the rate.
    operations = _TENSOR_OPERATIONS.get(arch, 1024) // (2 if "GeForce" in name else 1)
    return 2 * memory_khz * bus_bits / 8 / 1e6, operations * multiprocessors * clock_khz / 1e9


def named_target(name: str) -> Target:
    if str(name).lower() not in TARGETS:
        raise Error(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name.lower()]
