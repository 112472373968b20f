"""A saved model: a zip file with the plan as JSON, its weights as safetensors, and its cubins."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ansorlite.errors import Error
from ansorlite.ir import dtypes, serial
from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Buffer, Cache
from ansorlite.ir.size_rules import SizeRules
from ansorlite.plan.descriptor import TmaDescriptor
from ansorlite.plan.graph_branches import checked_tracks
from ansorlite.plan.kernel import Argument, Binary, KernelSpec, Packing
from ansorlite.plan.launching import LaunchFlags
from ansorlite.plan.library import LibraryCall, View, library_version
from ansorlite.plan.plan import Launch, Plan
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import Target
from ansorlite.runtime.build import describe, restore
from ansorlite.runtime.files import replacing
from ansorlite.runtime.foreign import Foreign, Part
from ansorlite.runtime.signature import Header
from ansorlite.runtime.state import StatePair, pair_from_json
from ansorlite.runtime.tensors import concrete
from ansorlite.runtime.weight_file import read_weights, write_weights

FORMAT = 2
#: Rises when earlier kernels turn out to be unsafe. On a GPU, older ones are then printed anew.
KERNEL_REVISION = 1
_MANIFEST, _WEIGHTS = "manifest.json", "weights.safetensors"
_FOREIGN, _FOREIGN_FIELDS = "part.onnx", ("providers", "inputs", "outputs", "nodes")


@dataclass(frozen=True)
class Package:
    plan: Plan
    #: By the digests of the plan's kernels. A plan for the interpreter has none.
    binaries: Mapping[str, Binary]
    #: The name of the GPU on which every one of these binaries gave right answers.
    checked_on: str | None = None
    #: The `KERNEL_REVISION` of the generator that printed its kernels.
    revision: int = KERNEL_REVISION
    state: tuple[StatePair, ...] = ()
    header: Header = field(default_factory=Header)

    def is_checked_for(self, target: Target) -> bool:
        """Whether it can run on that GPU as it is."""
        calls = filter(None, (launch.spec.library for launch in self.plan.launches))
        is_current = all(call.version == library_version() for call in calls)
        return is_current and self.checked_on == target.name and self.revision >= KERNEL_REVISION


@dataclass(frozen=True)
class Partitioning:
    """A network in parts, some of which onnxruntime runs."""

    #: The type of each; None if only onnxruntime can read it.
    inputs: Mapping[str, str | None]
    outputs: tuple[str, ...]
    coverage: tuple[Part, ...]
    parts: tuple[Package | Partitioning | Foreign, ...] = ()
    state: tuple[StatePair, ...] = ()
    header: Header = field(default_factory=Header)


@dataclass(frozen=True)
class Origin:
    """What a command made a model from. A later command reads it before replacing the file."""

    #: The digest of the network's graph and weights.
    network: str
    #: Whether its schedules came from tuning or from a log.
    tuned: bool


def origin_of(path: Path) -> Origin | None:
    """The origin that a saved model states, or None for any other file."""
    if not path.is_file():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
        origin = manifest["origin"]
        if manifest["ansorlite"] <= FORMAT:
            return Origin(origin["network"], origin["tuned"] is not False)
    except Exception:  # Zip and JSON each fail in many ways of their own.
        pass
    return None


def save(stored: Package | Partitioning, path: Path, origin: Origin | None = None) -> None:
    try:
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            manifest = {"ansorlite": FORMAT, **_write(stored, archive, "")}
            manifest["state"] = list(map(asdict, stored.state))
            manifest |= stored.header.to_json()
            if origin is not None:
                manifest["origin"] = asdict(origin)
            archive.writestr(_MANIFEST, json.dumps(manifest), zipfile.ZIP_DEFLATED)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Error(f"cannot save the model as {path}: {cause}") from error


def _write(
    stored: Package | Partitioning | Foreign, archive: zipfile.ZipFile, folder: str
) -> dict[str, Any]:
    """Writes its files, and gives its manifest."""
    if isinstance(stored, Partitioning):
        parts = [_write(part, archive, f"{folder}{n}/") for n, part in enumerate(stored.parts)]
        ends = {"inputs": dict(stored.inputs), "outputs": stored.outputs}
        return ends | {"coverage": list(map(asdict, stored.coverage)), "parts": parts}
    if isinstance(stored, Foreign):
        archive.writestr(folder + _FOREIGN, stored.file)
        return {name: getattr(stored, name) for name in _FOREIGN_FIELDS}
    with archive.open(folder + _WEIGHTS, "w", force_zip64=True) as file:
        write_weights(file, stored.plan.constants)
    for digest, binary in stored.binaries.items():
        archive.writestr(f"{folder}{digest}.cubin", binary.cubin, zipfile.ZIP_DEFLATED)
    return _manifest(stored)


def _manifest(package: Package) -> dict[str, Any]:
    plan = package.plan
    return {
        "target": asdict(plan.target),
        "checked_on": package.checked_on,
        "kernel_revision": package.revision,
        "inputs": dict(plan.inputs),
        "outputs": dict(plan.outputs),
        "buffers": {name: buffer.dtype for name, buffer in plan.buffers.items()},
        "shapes": serial.encode([], *(buffer.shape for buffer in plan.buffers.values())),
        "definitions": {x.definition.key: x.definition.as_json for x in plan.launches},
        "kernels": {x.spec.digest: _spec_to_json(x.spec) for x in plan.launches},
        "binaries": {digest: describe(binary) for digest, binary in package.binaries.items()},
        "steps": [_step_to_json(step) for step in plan.launches],
        "tracks": plan.tracks,
        "caches": {name: asdict(cache) for name, cache in plan.caches.items()},
        "size_rules": plan.size_rules.to_json(),
    }


def name_of(source: Path | bytes) -> str:
    return str(source) if isinstance(source, Path) else "the content given"


def is_saved_model(source: Path | bytes) -> bool:
    """Whether it begins as a zip file does, which no ONNX file can."""
    try:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            return file.read(4) == b"PK\3\4"
    except (OSError, ValueError):
        return False


def load(source: Path | bytes) -> Package | Partitioning:
    path = name_of(source)
    try:
        with zipfile.ZipFile(source if isinstance(source, Path) else io.BytesIO(source)) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["ansorlite"] <= FORMAT:
                state = tuple(map(pair_from_json, manifest.get("state", ())))
                header = Header.from_json(manifest)
                return replace(_read(manifest, archive, ""), state=state, header=header)
    except OSError as error:
        raise Error(f"cannot read the model {path}: {error.strerror or error}") from error
    except MemoryError:
        raise
    except Exception as error:  # Zip, JSON and safetensors each fail in many ways of their own.
        advice = "; compile or tune an ONNX file first" * path.lower().endswith(".onnx")
        raise Error(f"{path} is not a saved model, or is damaged: {error}{advice}") from error
    raise Error(
        f"{path} has format {manifest['ansorlite']}, and this version of ansorlite "
        f"reads up to {FORMAT}: upgrade it"
    )


def _read(
    manifest: dict[str, Any], archive: zipfile.ZipFile, folder: str
) -> Package | Partitioning:
    if "parts" not in manifest:
        return _package(manifest, archive, folder)

    def part(data: dict[str, Any], home: str) -> Package | Partitioning | Foreign:
        if "providers" not in data:
            return _read(data, archive, home)
        return Foreign(archive.read(home + _FOREIGN), *(tuple(data[n]) for n in _FOREIGN_FIELDS))

    parts = tuple(part(data, f"{folder}{n}/") for n, data in enumerate(manifest["parts"]))
    coverage = tuple(_from_fields(Part, fields) for fields in manifest["coverage"])
    return Partitioning(dict(manifest["inputs"]), tuple(manifest["outputs"]), coverage, parts)


def _from_fields(kind: Any, fields: dict[str, Any] | None) -> Any:
    return fields and kind(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})


def _package(manifest: dict[str, Any], archive: zipfile.ZipFile, folder: str) -> Package:
    types, shapes = manifest["buffers"], serial.decode(manifest["shapes"])
    buffers = {
        n: Buffer(shape, dtypes.check_dtype(types[n]))
        for n, shape in zip(types, shapes, strict=True)
    }
    with archive.open(entry := archive.getinfo(folder + _WEIGHTS)) as file:
        weights = read_weights(file, entry.file_size)
    constants = {
        name: raw.view(dtypes.to_numpy(types[name])).reshape(concrete(buffers[name].shape, {}))
        for name, raw in weights.items()
    }
    definitions = {key: Definition.from_json(d) for key, d in manifest["definitions"].items()}
    specs = {digest: _spec_from_json(spec) for digest, spec in manifest["kernels"].items()}

    def step(data: dict[str, Any]) -> Launch:
        return Launch(
            definitions[data["definition"]],
            Schedule.from_json(data),
            specs[data["kernel"]],
            tuple(data["inputs"]),
            tuple(data["outputs"]),
            str(data["label"]),
            tuple(map(str, data.get("nodes", ()))),
            tuple(serial.decode(data["bucket"])) if "bucket" in data else (),
            LaunchFlags(*(bool(data.get(name)) for name in LaunchFlags._fields)),
            tuple(map(str, data.get("lookups", ()))),
        )

    steps = tuple(map(step, manifest["steps"]))
    target, ends = Target(**manifest["target"]), (manifest["inputs"], manifest["outputs"])
    plan = Plan(target, *ends, buffers, constants, steps, checked_tracks(manifest.get("tracks", 1)))
    if "caches" in manifest:
        caches = {name: Cache(**ends) for name, ends in manifest["caches"].items()}
        plan = replace(plan, caches=caches, size_rules=SizeRules.from_json(manifest["size_rules"]))
    used = (name for x in plan.launches for name in x.inputs + x.outputs)
    if unknown := {*plan.inputs.values(), *plan.outputs.values(), *used} - buffers.keys():
        raise Error(f"it has no buffer named {unknown.pop()!r}")
    binaries = {
        specs[digest].digest: restore(archive.read(f"{folder}{digest}.cubin"), description)
        for digest, description in manifest["binaries"].items()
    }
    return Package(plan, binaries, manifest["checked_on"], int(manifest.get("kernel_revision", 0)))


def _step_to_json(step: Launch) -> dict[str, Any]:
    return {
        "definition": step.definition.key,
        **step.schedule.to_json(),
        "kernel": step.spec.digest,
        "inputs": step.inputs,
        "outputs": step.outputs,
        "label": step.label,
        "nodes": step.nodes,
        **step.flags._asdict(),
        "lookups": step.lookups,
        **({"bucket": serial.encode([], *step.bucket)} if step.bucket else {}),
    }


def _spec_to_json(spec: KernelSpec) -> dict[str, Any]:
    return {
        "source": spec.source,
        "arguments": [asdict(argument) for argument in spec.arguments],
        "grid": serial.encode([], *spec.grid),
        "warps": spec.warps,
        "stages": spec.stages,
        "packings": [packing and asdict(packing) for packing in spec.packings],
        "partial_bytes": spec.partial_bytes,
        "overlapped": spec.overlapped,
        **({"library": asdict(spec.library)} if spec.library else {}),
    }


def _spec_from_json(data: dict[str, Any]) -> KernelSpec:
    arguments = (
        Argument(**a | {"window": _from_fields(TmaDescriptor, a["window"])})
        for a in data["arguments"]
    )
    decoded: dict[str, Any] = {
        "arguments": tuple(arguments),
        "grid": tuple(serial.decode(data["grid"])),
        "packings": tuple(_from_fields(Packing, packing) for packing in data["packings"]),
    }
    if call := data.get("library"):
        views = [_from_fields(View, view) for view in call["operands"]]
        decoded["library"] = _from_fields(LibraryCall, call | {"operands": views})
    return KernelSpec(**data | decoded)
