"""Opening a saved model."""

from __future__ import annotations

import os
import warnings
from dataclasses import replace
from pathlib import Path

from ansorlite.compiler.assembly import assemble, retargeted
from ansorlite.compiler.machine import Machine, machine_for
from ansorlite.compiler.model import Model
from ansorlite.compiler.shared import SharedModel
from ansorlite.errors import expect
from ansorlite.plan.library import library_version
from ansorlite.runtime import archive
from ansorlite.runtime.archive import Package, Shared
from ansorlite.runtime.foreign import Foreign, installed


def load(path: str | os.PathLike[str], *, device: str | None = None) -> Model:
    """Open a saved model. It holds code, so open only files that you trust.

    Kernels that were never checked on this GPU are checked now.
    """
    expect("path", path, str | os.PathLike, "a path")
    return _model(archive.load(Path(path)), machine_for(device, None), Path(path))


def _model(package: Package | Shared, machine: Machine, path: Path) -> Model:
    if isinstance(package, Shared):
        for part in package.parts:
            if isinstance(part, Foreign):
                installed(part.providers)
        parts = [p if isinstance(p, Foreign) else _model(p, machine, path) for p in package.parts]
        return SharedModel(package, parts)
    plan = package.plan
    calls = filter(None, (launch.spec.library for launch in plan.launches))
    is_checked = all(call.version == library_version() for call in calls)
    if machine.has_gpu and not (is_checked and package.checked_on == machine.target.name):
        binaries = package.binaries
        if plan.target.interpreted or plan.target.arch != machine.target.arch:
            warnings.warn(
                f"{path} was built for {plan.target.name}; rebuilding it for {machine.target.name}",
                stacklevel=3,
            )
            plan, binaries = retargeted(plan, machine.target), {}
        package = assemble(replace(plan, target=machine.target), machine, binaries=binaries)
    return Model(package, machine)
