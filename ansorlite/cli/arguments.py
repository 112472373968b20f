"""The options that commands share, and how their text is read."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from ansorlite.errors import Error

Network = Annotated[
    str,
    typer.Argument(
        help="An ONNX file, or a built-in network: tiny, resnet18, resnet50, mobilenet_v2, bert, "
        "gpt2, vit_b_16."
    ),
]
Inputs = Annotated[Path | None, typer.Option(help="Inputs by name, in an .npz file.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="A dimension or an input, as batch=8 or input=8x3x224x224."),
]
Precision = Annotated[
    str | None, typer.Option(help="fp32, tf32, fp16 or bf16; else the file's types.")
]
Log = Annotated[Path | None, typer.Option(help="The tuning log, in JSON Lines.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Where to save the result.")]
Device = Annotated[str | None, typer.Option(help="cuda, cuda:N or cpu; the GPU if there is one.")]
Target = Annotated[str | None, typer.Option(help="The GPU to build for when none is present.")]


def read_inputs(path: Path | None) -> dict[str, Any] | None:
    import numpy as np

    if path is None:
        return None
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise Error(f"cannot read {path} as an .npz file of arrays: {error}") from error


def read_shapes(settings: list[str] | None) -> dict[str, Any]:
    shapes: dict[str, Any] = {}
    for setting in settings or ():
        name, _, value = setting.rpartition("=")
        sizes = value.replace(",", "x").split("x")
        if not name or not all(size.isdecimal() for size in sizes):
            raise Error(f"--shape takes batch=8 or input=8x3x224x224, not {setting!r}")
        shapes[name] = int(value) if len(sizes) == 1 else [int(size) for size in sizes]
    return shapes


def check_folder(path: Path | None) -> None:
    """Fail before the work, not after it."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise Error(f"cannot write {path}: it is a folder, or its folder does not exist")


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    from ansorlite.runtime.files import replacing

    try:
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """An .npz file. `np.savez` takes names as keywords, which not every output's name can be."""
    import numpy as np

    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
