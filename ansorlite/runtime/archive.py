"""A saved model: a zip file with the plan as JSON, its weights as safetensors, and its cubins."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ansorlite.errors import Error
from ansorlite.ir import dtypes, serial
from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Buffer
from ansorlite.plan.kernel import Argument, Binary, KernelSpec, Packing, Window
from ansorlite.plan.plan import If, Launch, Plan, Step
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import Target
from ansorlite.plan.tracks import checked_tracks
from ansorlite.runtime.build import describe, restore
from ansorlite.runtime.files import replacing
from ansorlite.runtime.tensors import concrete

FORMAT = 1
_MANIFEST, _WEIGHTS = "manifest.json", "weights.safetensors"


@dataclass(frozen=True)
class Package:
    plan: Plan
    #: By the digests of the plan's kernels. A plan for the interpreter has none.
    binaries: Mapping[str, Binary]
    #: The name of the GPU on which every one of these binaries gave right answers.
    checked_on: str | None = None


def save(package: Package, path: Path) -> None:
    plan = package.plan
    manifest = {
        "ansorlite": FORMAT,
        "target": asdict(plan.target),
        "checked_on": package.checked_on,
        "inputs": dict(plan.inputs),
        "outputs": dict(plan.outputs),
        "buffers": {name: buffer.dtype for name, buffer in plan.buffers.items()},
        "shapes": serial.encode([], *(buffer.shape for buffer in plan.buffers.values())),
        "definitions": {x.definition.key: x.definition.as_json for x in plan.launches},
        "kernels": {x.spec.digest: _spec_to_json(x.spec) for x in plan.launches},
        "binaries": {digest: describe(binary) for digest, binary in package.binaries.items()},
        "steps": [_step_to_json(step) for step in plan.steps],
        "tracks": plan.tracks,
    }
    weights = {name: value.reshape(-1).view(np.uint8) for name, value in plan.constants.items()}
    try:
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_MANIFEST, json.dumps(manifest), zipfile.ZIP_DEFLATED)
            archive.writestr(_WEIGHTS, safetensors.numpy.save(weights))
            for digest, binary in package.binaries.items():
                archive.writestr(f"{digest}.cubin", binary.cubin, zipfile.ZIP_DEFLATED)
    except OSError as error:
        raise Error(f"cannot save the model as {path}: {error.strerror}") from error


def load(path: Path) -> Package:
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["ansorlite"] > FORMAT:
                raise Error(
                    f"{path} has format {manifest['ansorlite']}, and this version of ansorlite "
                    f"reads up to {FORMAT}: upgrade it"
                )
            return _package(manifest, archive)
    except OSError as error:
        raise Error(f"cannot read the model {path}: {error.strerror}") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        safetensors.SafetensorError,
        LookupError,
        ValueError,
        TypeError,
    ) as error:
        raise Error(f"{path} is not a saved model, or is damaged: {error}") from error


def _package(manifest: dict[str, Any], archive: zipfile.ZipFile) -> Package:
    types, shapes = manifest["buffers"], serial.decode(manifest["shapes"])
    buffers = {
        n: Buffer(shape, dtypes.checked(types[n])) for n, shape in zip(types, shapes, strict=True)
    }
    constants = {
        name: raw.view(dtypes.to_numpy(types[name])).reshape(concrete(buffers[name].shape, {}))
        for name, raw in safetensors.numpy.load(archive.read(_WEIGHTS)).items()
    }
    definitions = {key: Definition.from_json(d) for key, d in manifest["definitions"].items()}
    specs = {digest: _spec_from_json(spec) for digest, spec in manifest["kernels"].items()}

    def step(data: dict[str, Any]) -> Step:
        if "if" in data:
            return If(data["if"], tuple(map(step, data["then"])), tuple(map(step, data["else"])))
        return Launch(
            definitions[data["definition"]],
            Schedule.from_json(data),
            specs[data["kernel"]],
            tuple(data["inputs"]),
            tuple(data["outputs"]),
            str(data["label"]),
            tuple(map(str, data.get("nodes", ()))),
            tuple(serial.decode(data["bucket"])) if "bucket" in data else (),
        )

    steps = tuple(map(step, manifest["steps"]))
    target, ends = Target(**manifest["target"]), (manifest["inputs"], manifest["outputs"])
    plan = Plan(target, *ends, buffers, constants, steps, checked_tracks(manifest.get("tracks", 1)))
    binaries = {
        specs[digest].digest: restore(archive.read(f"{digest}.cubin"), description)
        for digest, description in manifest["binaries"].items()
    }
    return Package(plan, binaries, manifest["checked_on"])


def _step_to_json(step: Step) -> dict[str, Any]:
    if isinstance(step, If):
        then, otherwise = (list(map(_step_to_json, arm)) for arm in (step.then, step.otherwise))
        return {"if": step.condition, "then": then, "else": otherwise}
    return {
        "definition": step.definition.key,
        **step.schedule.to_json(),
        "kernel": step.spec.digest,
        "inputs": step.inputs,
        "outputs": step.outputs,
        "label": step.label,
        "nodes": step.nodes,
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
    }


def _spec_from_json(data: dict[str, Any]) -> KernelSpec:
    def frozen(kind: Any, fields: dict[str, Any] | None) -> Any:
        return fields and kind(
            **{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        )

    arguments = (Argument(**a | {"window": frozen(Window, a["window"])}) for a in data["arguments"])
    decoded: dict[str, Any] = {
        "arguments": tuple(arguments),
        "grid": tuple(serial.decode(data["grid"])),
        "packings": tuple(frozen(Packing, packing) for packing in data["packings"]),
    }
    return KernelSpec(**data | decoded)
