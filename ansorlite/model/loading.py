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


def load(path: str | os.PathLike[str], *, device: str | None = None) -> Model:
    """Open a saved model. It holds code, so open only files that you trust.

    Kernels that were never checked on this GPU are checked now.
    """
    expect("path", path, str | os.PathLike, "a path")
    with memory_for(f"load {path}"):
        stored = archive.load(Path(path))
        return Model(_executable(stored, machine_for(device, None), Path(path)), state=stored.state)


def _executable(stored: Package | Partitioning, machine: Machine, path: Path) -> Executable:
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

        stored = rebuild_for(machine, stored, str(path))
    return Planned(stored, machine)
