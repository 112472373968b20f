"""From source to machine code, with a cache on disk. Needs no GPU, and does not import torch."""

from __future__ import annotations

import errno
import json
import linecache
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from ansorlite.errors import Error
from ansorlite.plan.kernel import ENTRY, Argument, Binary, KernelSpec, toolchain
from ansorlite.runtime import cache
from ansorlite.runtime.cores import cores
from ansorlite.runtime.hazards import (
    adds_to_unset_register,
    may_race,
    overwrites_operands,
    shares_an_address,
)

#: The interpreter patches Triton's language module, so nothing else may use it meanwhile.
TRITON_LOCK = threading.RLock()

_SHORT_TYPES = {
    "bool": "u8",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
}
_SHORT_KINDS = {"float": "fp", "uint": "u", "int": "i"}
_LEAST_FREE_BYTES = 1 << 20


class BuildError(Error):
    """Triton could not compile a kernel."""


class CompilerKilled(BuildError):
    """A signal ended one of the compiler's programs."""


def jit_function(source: str, name: str) -> Any:
    """Define a kernel. Triton reads a function's text back, so `linecache` is given it."""
    path = f"<ansorlite kernel {name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    namespace: dict[str, Any] = {"__name__": f"ansorlite_kernel_{name}"}
    exec(compile(source, path, "exec"), namespace)
    return namespace[ENTRY]


def _signature(argument: Argument) -> str:
    if argument.role == "address":
        return "*i64"
    kind = argument.dtype.rstrip("0123456789")
    short = _SHORT_TYPES.get(argument.dtype) or argument.dtype.replace(kind, _SHORT_KINDS[kind])
    if argument.window is not None:
        return f"tensordesc<{short}{list(argument.window.block)}>"
    return short if argument.role == "size" else f"*{short}"


def compile_with_triton(spec: KernelSpec, arch: int) -> Any:
    """Triton's own result, with every stage's text in `.asm`."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = {argument.name: _signature(argument) for argument in spec.arguments}
    aligned = {
        (number,): [["tt.divisibility", 16]]
        for number, argument in enumerate(spec.arguments)
        if signature[argument.name][0] == "*" and argument.role not in ("address", "stored_size")
    }
    try:
        cache.ensure_triton_cache()
        source = ASTSource(jit_function(spec.source, spec.digest), signature, {}, aligned)
        # Triton's overflow checks cost time to build, and it drops them unless it is debugging.
        options = {"num_warps": spec.warps, "num_stages": spec.stages, "sanitize_overflow": False}
        return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    except Exception as error:  # Triton raises many kinds, from Python and from C++.
        raise _attribute_error(error) from error


def _attribute_error(error: Exception) -> Error:
    """What the machine did wrong is never held against a kernel."""
    for cause in _causes(error):
        if isinstance(cause, OSError) and cause.errno not in (None, errno.ENOMEM):
            return _machine_error(cause)
    if shutil.disk_usage(tempfile.gettempdir()).free < _LEAST_FREE_BYTES:
        return _machine_error(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    for cause in _causes(error):
        if isinstance(cause, subprocess.CalledProcessError) and cause.returncode < 0:
            return CompilerKilled(f"signal {-cause.returncode} ended the assembler")
        if isinstance(cause, MemoryError) or getattr(cause, "errno", None) == errno.ENOMEM:
            return BuildError("the compiler ran out of memory")
    cause = error.__cause__ or error
    return BuildError(f"{type(cause).__name__}: {str(cause).strip()[-400:]}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _machine_error(error: OSError) -> Error:
    return Error(f"this machine cannot compile: {error} (it works in {tempfile.gettempdir()})")


def _dump(cubin: bytes, what: str) -> str:
    import triton

    try:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, f"--dump-{what}", file.name]
            # For SASS it runs nvdisasm, which lies beside it.
            beside = {"NVDISASM_PATH": os.path.dirname(triton.knobs.nvidia.nvdisasm.path)}
            options: dict[str, Any] = {"capture_output": True, "text": True, "check": True}
            return str(subprocess.run(command, env=os.environ | beside, **options).stdout)
    except (OSError, subprocess.CalledProcessError) as error:
        raise _attribute_error(error) from error


def races(cubin: bytes) -> bool:
    """Whether the machine code overwrites registers that the tensor cores may still be reading."""
    return overwrites_operands(_dump(cubin, "sass"))


def _resources(cubin: bytes) -> tuple[int, int]:
    """Registers for each thread, and bytes that did not fit in them."""
    report = _dump(cubin, "resource-usage")
    found = re.search(r"REG:(\d+) STACK:(\d+)", report)
    if found is None:
        raise BuildError(f"cuobjdump gave no resource report: {report!r}")
    return int(found[1]), int(found[2])


def describe(binary: Binary) -> dict[str, Any]:
    """Everything but the code, as JSON."""
    return {name: value for name, value in asdict(binary).items() if name != "cubin"}


def restore(cubin: bytes, description: dict[str, Any]) -> Binary:
    return Binary(cubin, **{**description, "boxes": tuple(map(tuple, description["boxes"]))})


def cached_binary(spec: KernelSpec, arch: int) -> Binary | None:
    if spec.library and not spec.arguments:  # There is nothing to compile.
        return Binary(b"", arch, toolchain(), 0, 0, 0, 0)
    try:
        head, _, cubin = cache.fetch(arch, spec.digest).partition(b"\n")
        size, description = json.loads(head)
        return restore(cubin, description) if size == len(cubin) else None
    except (ValueError, TypeError, KeyError):  # Absent or damaged.
        return None


def build(spec: KernelSpec, arch: int) -> Binary:
    if binary := cached_binary(spec, arch):
        return binary
    compiled = compile_with_triton(spec, arch)
    ptx, cubin = compiled.asm["ptx"], compiled.asm["cubin"]
    if shares_an_address(ptx) and adds_to_unset_register(_dump(cubin, "sass")):
        raise BuildError("ptxas miscompiles it: a tl.dot's operand is read at an unset address")
    if may_race(ptx) and races(cubin):
        raise BuildError(
            "it races: a loop overwrites the registers of a tl.dot's left operand while the tensor "
            "cores may still read them; use the product's result in the same step"
        )
    binary = binary_of(compiled, arch)
    head = json.dumps([len(binary.cubin), describe(binary)]).encode()
    cache.store(arch, spec.digest, head + b"\n" + binary.cubin)
    return binary


def binary_of(compiled: Any, arch: int) -> Binary:
    """What launching needs, out of Triton's own result."""
    facts, cubin = compiled.metadata, compiled.asm["cubin"]
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise BuildError("the kernel needs Triton's scratch memory, which is not provided")
    boxes = tuple((box["swizzle"], *box["block_size"]) for box in facts.tensordesc_meta or ())
    needs = facts.shared, *_resources(cubin), boxes, facts.tmem_size or 0
    return Binary(cubin, arch, toolchain(), 32 * facts.num_warps, *needs)


def build_all(specs: Iterable[KernelSpec], arch: int) -> dict[str, Binary | BuildError]:
    """Build in this process, on threads, by digest."""

    def attempt(spec: KernelSpec) -> Binary | BuildError:
        try:
            return build(spec, arch)
        except BuildError as error:
            return error

    distinct = {spec.digest: spec for spec in specs}
    with TRITON_LOCK, ThreadPoolExecutor(min(cores(), 8)) as pool:
        built = dict(zip(distinct, pool.map(attempt, distinct.values()), strict=True))
        # Python 3.11's parser sometimes fails when threads share it, so failures get a turn alone.
        return {d: b if isinstance(b, Binary) else attempt(distinct[d]) for d, b in built.items()}
