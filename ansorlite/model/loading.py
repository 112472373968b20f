"""Opening a saved model. The generator is imported only if kernels must be checked or rebuilt."""

from __future__ import annotations

import os
from pathlib import Path

from ansorlite.errors import expect
from ansorlite.model.model import Model
from ansorlite.runtime import archive
from ansorlite.runtime.archive import Package, Partitioning
from ansorlite.runtime.executables import Executable, Partitioned, Planned
from ansorlite.runtime.foreign import Foreign, resolve_providers
from ansorlite.runtime.machine import Machine, machine_for
from ansorlite.runtime.shortage import memory_for

_BYTES = bytes | bytearray | memoryview


def load(path: str | os.PathLike[str] | bytes, *, device: str | None = None) -> Model:
    """Open a saved model, from its file or its bytes. It holds code, so open only what you trust.

    Kernels that were never checked on this GPU are checked now.
    """
    source = path_or_bytes_of("path", path)
    with memory_for(f"load {(name := archive.name_of(source))}"):
        stored = archive.load(source)
        executable = _executable(stored, machine_for(device, None), name)
        return Model(executable, state=stored.state, header=stored.header)


def path_or_bytes_of(argument: str, value: str | os.PathLike[str] | bytes) -> Path | bytes:
    expect(argument, value, str | os.PathLike | _BYTES, "a path, or the bytes of a model")
    return bytes(value) if isinstance(value, _BYTES) else Path(value)


def _executable(stored: Package | Partitioning, machine: Machine, path: str) -> Executable:
    if isinstance(stored, Partitioning):
        for part in stored.parts:
            if isinstance(part, Foreign):
                resolve_providers(part.providers)
        parts = (
            p if isinstance(p, Foreign) else _executable(p, machine, path) for p in stored.parts
        )
        return Partitioned(stored, list(parts), machine)
    if machine.has_gpu and not stored.is_checked_for(machine.target):
        from ansorlite.compiler.rebuilding import rebuild_for

        stored = rebuild_for(machine, stored, path)
    return Planned(stored, machine)
