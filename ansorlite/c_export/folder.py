"""Writing an export's folder: the engine's source under the model's name, its plan and its data."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib import resources
from pathlib import Path

from ansorlite.c_export.answers import Episodes, write_answers
from ansorlite.c_export.blobs import Blob, write_weights
from ansorlite.c_export.layout import Layout
from ansorlite.c_export.tables import FIRST_LINE, Tables
from ansorlite.errors import Error, quantity
from ansorlite.runtime.archive import KERNEL_REVISION, Package
from ansorlite.runtime.executables import Executable, Partitioned, Planned
from ansorlite.runtime.files import replacing
from ansorlite.runtime.foreign import OURS
from ansorlite.runtime.state import StatePair

_TEMPLATE = resources.files(__package__) / "template"
_NAME = re.compile(r"[A-Za-z]\w{0,63}", re.ASCII)
#: An exported header of such a name would hide the system's, or the name is the engine's own.
_TAKEN = re.compile(r"std\w+|string|strings|dlfcn|inttypes|features|alloca|cuda|out_of", re.I)


def export(
    executable: Executable, state: Sequence[StatePair], folder: Path, name: str | None
) -> None:
    if name is None:
        name = re.sub(r"\W", "_", folder.resolve().name, flags=re.ASCII)
        name = name if _is_usable(name) else "model"
    elif not isinstance(name, str) or not _is_usable(name):
        raise Error(f"the name must be a C identifier that no system header has, not {name!r}")
    planned, package = _exportable(executable)
    package = replace(package, state=tuple(state))
    try:
        _write(planned, package, folder, name)
    except OSError as error:
        raise Error(f"cannot export the model to {folder}: {error.strerror or error}") from error


def _is_usable(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not _TAKEN.fullmatch(name)


def _exportable(executable: Executable) -> tuple[Planned, Package]:
    if not isinstance(executable, Planned):
        others = [part for part in executable.coverage if part.engine != OURS]
        if isinstance(executable, Partitioned) and others:
            nodes = [node for part in others for node in part.nodes]
            raise Error(f"it cannot be exported, since {others[0].engine} runs {nodes[:8]}")
        raise Error(f"only a model of one plan can be exported, but this one is {executable}")
    plan = executable.package.plan
    for launch in plan.launches:
        if call := launch.spec.library:
            raise Error(
                f"it cannot be exported, since {call.name} runs {list(launch.nodes)}; "
                "compile it without vendor"
            )
    if plan.target.interpreted:
        raise Error("it has no machine code to export; compile it on a GPU, or with a target")
    if executable.package.revision < KERNEL_REVISION:
        raise Error("its kernels are outdated; load it on its GPU, and export it there")
    return executable, executable.contents()


def _write(planned: Planned, package: Package, folder: Path, name: str) -> None:
    def renamed(text: str) -> str:
        return re.sub(
            r"\b(net(?=[_.])|NET(?=_))", lambda x: name if x[0] == "net" else name.upper(), text
        )

    sources = sorted(file.name for file in _TEMPLATE.iterdir())
    made = *sources, "net_plan.h", "net.kernels", "net.weights", "net.answers"
    paths = {file: folder / renamed(file) for file in made}
    plan = paths["net_plan.h"]
    is_ours = plan.is_file() and plan.read_bytes().startswith(FIRST_LINE.encode())
    if not is_ours and (taken := [path for path in paths.values() if path.exists()]):
        raise Error(f"{taken[0]} is not from an earlier export of {name!r}; use another folder")
    episodes = Episodes(package).choose()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:  # No file is replaced until all are written.
        files = {file: stack.enter_context(replacing(path)) for file, path in paths.items()}
        reached = write_answers(files["net.answers"], planned, package, episodes)
        vouched_for = reached if package.checked_on is None else package.binaries
        kernels, weights = (Blob(renamed(x), files[x]) for x in ("net.kernels", "net.weights"))
        cubins = {d: kernels.add(b.cubin) for d, b in package.binaries.items() if d in vouched_for}
        layout = Layout(package)
        needed = {launch.spec.digest for part in layout.parts for launch in part.launches}
        if left_out := len(needed - cubins.keys()):
            warnings.warn(
                f"the export lacks {quantity(left_out, 'kernel')} that no GPU has checked and no "
                "stored call reaches, and refuses sizes that need one; export it on its GPU",
                stacklevel=4,
            )
        tables = Tables(package, layout, write_weights(package.plan, weights), cubins)
        text = tables.source(renamed("net_records.h"), renamed("net_info"), kernels, weights)
        files["net_plan.h"].write(text.encode())
        counts = len(layout.inputs), len(layout.outputs), layout.most_dims
        values = dict(zip(("INPUTS", "OUTPUTS", "MOST_DIMS", "NAME"), (*counts, name), strict=True))
        for source in sources:
            text = renamed((_TEMPLATE / source).read_text())
            files[source].write(re.sub(r"@(\w+)@", lambda x: str(values[x[1]]), text).encode())
