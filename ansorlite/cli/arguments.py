"""The options that commands share, how their text is read, and the exit statuses."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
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
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE",
        help="An .npz file of inputs by name, the only input as x.npy, or one of several as "
        "name=x.npy. May be repeated.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=SIZE",
        help="A dimension or an input, as batch=8, batch=1:64 or input=8x3x224x224. "
        "May be repeated.",
    ),
]
Precision = Annotated[
    str | None, typer.Option(help="fp32, tf32, fp16 or bf16; else the file's types.")
]
KeepFp32 = Annotated[
    list[str] | None,
    typer.Option(
        "--keep-fp32", metavar="NODE", help="An ONNX node to keep in fp32; may be repeated."
    ),
]
Fallback = Annotated[
    bool, typer.Option("--fallback", help="Let onnxruntime run the nodes that are not supported.")
]
Providers = Annotated[
    list[str] | None,
    typer.Option(
        "--provider", metavar="NAME", help="For --fallback: CPU, CUDA or TensorRT. May be repeated."
    ),
]
Vendor = Annotated[
    bool, typer.Option("--vendor", help="Use cuBLAS or cuDNN where tuning finds them faster.")
]
Log = Annotated[
    Path | None, typer.Option("--log", "--log-file", help="The tuning log, in JSON Lines.")
]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Where to save the result.")]
Device = Annotated[str | None, typer.Option(help="cuda, cuda:N or cpu; the GPU if there is one.")]
Target = Annotated[str | None, typer.Option(help="The GPU to build for when none is present.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_SIZE = re.compile(r"([0-9]{1,18})(?::([0-9]{1,18}))?")
_WORDS = {"true": True, "false": False}


class Exit(IntEnum):
    """Exit statuses. A malformed command line gives 2."""

    ERROR = 1
    WRONG = 3
    #: The signal's number is added to it.
    SIGNALLED = 128


def read_inputs(
    given: Sequence[str] | None, names: Callable[[], Sequence[str]] | None = None
) -> dict[str, Any] | None:
    """`names` gives the network's inputs, and is asked only about an .npy file without a name."""
    if not given:
        return None
    arrays: dict[str, Any] = {}
    for text in given:
        name, path = _named(text)
        found = _loaded(path)
        if not isinstance(found, dict):
            found = {name or _input_for(Path(path), names() if names else None): found}
        elif name:
            raise Error(f"{path} names its own arrays; give it without '{name}='")
        if twice := arrays.keys() & found.keys():
            raise Error(f"--inputs gives {sorted(twice)} twice")
        arrays |= found
    return arrays


def _named(text: str) -> tuple[str, str]:
    """The name in front of an input's file, if there is one, and the file."""
    return ("", text) if os.path.exists(text) else text.rpartition("=")[::2]


def _loaded(path: str) -> Any:
    import numpy as np

    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # A damaged header or archive fails in many ways.
        raise Error(
            f"cannot read {path} as an .npz file or an .npy file of numbers; "
            "write it with numpy.savez or numpy.save"
        ) from error


def _input_for(path: Path, names: Sequence[str] | None) -> str:
    if names is None or path.stem in names:
        return path.stem
    if len(names) != 1:
        raise Error(f"say which of the inputs {list(names)} is in {path}, as --inputs NAME={path}")
    return names[0]


def input_names(network: str) -> Callable[[], list[str]]:
    def names() -> list[str]:
        from ansorlite.compiler.network import open_network

        return list(open_network(network, providers=()).types)

    return names


def read_shapes(settings: list[str] | None) -> dict[str, Any]:
    """A size is a number, and a range a tuple; a whole shape is a list of those."""
    shapes: dict[str, Any] = {}
    for setting in settings or ():
        name, _, value = setting.rpartition("=")
        found = [_SIZE.fullmatch(size) for size in re.split("[x,]", value)]
        sizes = [(int(m[1]), int(m[2])) if m[2] else int(m[1]) for m in found if m]
        if not name or len(sizes) < len(found):
            raise Error(f"--shape takes batch=8, batch=1:64 or input=8x3x224x224, not {setting!r}")
        shapes[name] = sizes[0] if len(sizes) == 1 else sizes
    return shapes


def read_arguments(settings: list[str] | None) -> dict[str, Any]:
    """Of a catalogue operator: sizes, and true or false."""
    words = [s for s in settings or () if s.rpartition("=")[2].lower() in _WORDS]
    flags = {name: _WORDS[word.lower()] for name, _, word in (s.rpartition("=") for s in words)}
    sizes = read_shapes([setting for setting in settings or () if setting not in words])
    for name, size in sizes.items():
        if not isinstance(size, int) or not (size or name == "padding"):
            raise Error(f"an operator takes one positive size for each name, not {name}={size}")
    return sizes | flags


def model_path(network: str) -> Path:
    """Where a network's model goes unless the user says otherwise."""
    return Path(f"{Path(network).stem}.ansor")


def check_folder(path: Path | None) -> None:
    """Fail before the work, not after it."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise Error(f"cannot write {path}: it is a folder, or its folder does not exist")


def check_outputs(
    written: Iterable[Path | None], read: Iterable[str | Path | None], inputs: Sequence[str] | None
) -> None:
    """Each can be written, and would replace no other of them and no file that the command uses."""
    used = [*filter(None, read), *(_named(text)[1] for text in inputs or ())]
    files = (x for x in used if isinstance(x, Path) or os.path.exists(x))  # Not built-in names.
    taken = set(map(os.path.realpath, files))
    for path in filter(None, written):
        check_folder(path)
        if (place := os.path.realpath(path)) in taken:
            raise Error(f"this would overwrite {path}, which the command uses; name another file")
        taken.add(place)


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    from ansorlite.runtime.files import replacing

    try:
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """An .npy file, or else an .npz. `np.savez` takes names as keywords, which not all can be."""
    import numpy as np

    if path.suffix == ".npy":
        (array,) = arrays.values()
        with writing(path) as file:
            np.lib.format.write_array(file, array)
        return
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
