"""Writing an export's folder: the engine's source under the model's name, its plan and its data."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from ansorlite.c_export import sources
from ansorlite.c_export.answers import write_answers
from ansorlite.c_export.blobs import Blob, write_weights
from ansorlite.c_export.episodes import Episodes
from ansorlite.c_export.layout import Layout
from ansorlite.c_export.tables import FIRST_LINE, Tables
from ansorlite.compiler.assembly import build_package
from ansorlite.compiler.rebuilding import renew_kernels
from ansorlite.errors import Error, quantity
from ansorlite.measure.tolerances import tolerance_of
from ansorlite.runtime.archive import KERNEL_REVISION, Package, is_saved_model
from ansorlite.runtime.executables import Executable, Planned
from ansorlite.runtime.files import replacing
from ansorlite.runtime.foreign import OURS
from ansorlite.runtime.state import StatePair

#: Users add their own targets to it, and it is the same for every model of a name.
_BUILD_FILE = "CMakeLists.txt"


def export(
    executable: Executable, state: Sequence[StatePair], folder: Path, name: str | None
) -> None:
    name = sources.name_for(folder, name)
    package = replace(package_of(executable), state=tuple(state))
    try:
        _write(executable, package, folder, name)
    except OSError as error:
        raise Error(f"cannot export the model to {folder}: {error.strerror or error}") from error


def package_of(executable: Executable) -> Package:
    """What it would be saved as, with machine code for every kernel and none that is outdated."""
    is_planned = isinstance(executable, Planned)
    if others := [part for part in executable.coverage if part.engine != OURS]:
        nodes = [node for part in others for node in part.nodes]
        advice = "; compile it without vendor" * is_planned
        raise Error(f"it cannot be exported, since {others[0].engine} runs {nodes[:8]}{advice}")
    try:
        package = executable.contents()
    except Error as error:
        raise Error(f"it cannot be exported: {error}") from error
    if not isinstance(package, Package):
        raise Error("it cannot be exported, since it has an input that is no tensor of numbers")
    if package.plan.target.interpreted:
        raise Error("it has no machine code to export; compile it on a GPU, or with a target")
    if is_outdated := package.revision < KERNEL_REVISION:
        with warnings.catch_warnings(action="ignore"):  # Its advice is for a model on a GPU.
            package = renew_kernels(package, "the model")
    if is_outdated or any(x.spec.digest not in package.binaries for x in package.plan.launches):
        return build_package(package.plan, executable.machine, binaries=package.binaries)
    return package


def _write(executable: Executable, package: Package, folder: Path, name: str) -> None:
    renamed = partial(sources.rename, name=name)
    made = *sources.FILES, "net_plan.h", "net.kernels", "net.weights", "net.answers"
    paths = {file: folder / renamed(file) for file in made}
    plan = paths["net_plan.h"]
    is_ours = plan.is_file() and plan.read_bytes().startswith(FIRST_LINE.encode())
    if taken := [x for x in paths.values() if x.exists() and (not is_ours or is_saved_model(x))]:
        raise Error(f"{taken[0]} is not from an earlier export of {name!r}; use another folder")
    if paths[_BUILD_FILE].exists():
        del paths[_BUILD_FILE]
    episodes = Episodes(package).choose()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:  # No file is replaced until all are written.
        files = {file: stack.enter_context(replacing(path)) for file, path in paths.items()}
        calls, reached = write_answers(files["net.answers"], executable, package, episodes)
        vouched_for = reached if package.checked_on is None else package.binaries
        kernels, weights = (Blob(renamed(x), files[x]) for x in ("net.kernels", "net.weights"))
        cubins = {d: kernels.add(b.cubin) for d, b in package.binaries.items() if d in vouched_for}
        layout = Layout(package)
        needed = {launch.spec.digest for part in layout.parts for launch in part.launches}
        if left_out := len(needed - cubins.keys()):
            warnings.warn(
                f"the export lacks {quantity(left_out, 'kernel')} that no GPU has checked and no "
                "stored call reaches, and refuses calls that need one; export it on its GPU",
                stacklevel=4,
            )
        tables = Tables(package, layout, write_weights(package.plan, weights), cubins)
        text = tables.source(renamed("net_records.h"), renamed("net_info"), kernels, weights)
        files["net_plan.h"].write(text.encode())
        values = {
            "NAME": name,
            "INPUTS": len(layout.inputs),
            "OUTPUTS": len(layout.outputs),
            "MOST_DIMS": layout.most_dims,
            "CALLS": calls,
            "TOLERANCE": tolerance_of(launch.definition for launch in package.plan.launches),
        }
        for file in files.keys() & sources.FILES:
            files[file].write(sources.source_of(file, name, values).encode())
