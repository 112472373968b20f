"""The options that commands share, how their text is read, and the exit statuses."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any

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
State = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OUTPUT=INPUT",
        help="An output that is the next call's input; may be repeated. Or `auto`.",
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
Output = Annotated[
    str | None,
    typer.Option("--output", "-o", metavar="PATH", help="Where to save it: a file, or folder/."),
]
Device = Annotated[str | None, typer.Option(help="cuda, cuda:N or cpu; the GPU if there is one.")]
Target = Annotated[str | None, typer.Option(help="The GPU to build for when none is present.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _entry_pattern(separator: str, size: str) -> re.Pattern[str]:
    sizes = rf"[\[(]?\s*{size}(?:\s*[xX×,]\s*{size})*(?:,?\s*[\])])?"
    return re.compile(rf"\s*('?)(?P<name>.+?)\1\s*{separator}\s*(?P<sizes>{sizes})\s*(?:,|$)")


_ENTRY = _entry_pattern("=", "[0-9]{1,18}(?::[0-9]{1,18})?")
#: It has no ranges, so every colon but the last belongs to the name, as in `input:0:1x3`.
_TRTEXEC_ENTRY = _entry_pattern(":", "[0-9]{1,18}")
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
        name, path = _split_name(text)
        found = _load_arrays(path)
        if not isinstance(found, dict):
            found = {name or _input_for(Path(path), names() if names else None): found}
        elif name:
            raise Error(f"{path} names its own arrays; give it without '{name}='")
        if twice := arrays.keys() & found.keys():
            raise Error(f"--inputs gives {sorted(twice)} twice")
        arrays |= found
    return arrays


def _split_name(text: str) -> tuple[str, str]:
    """The name in front of an input's file, if there is one, and the file."""
    return ("", text) if os.path.exists(text) else text.rpartition("=")[::2]


def _load_arrays(path: str) -> Any:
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


def input_files(given: Sequence[str] | None) -> list[Path]:
    return [Path(_split_name(text)[1]) for text in given or ()]


def read_shapes(settings: Sequence[str] | None) -> dict[str, Any]:
    """A size is a number, and a range a tuple; a whole shape is a list of those."""
    shapes: dict[str, Any] = {}
    for name, text in (pair for setting in settings or () for pair in _shape_entries(setting)):
        found = re.findall(r"([0-9]+)(?::([0-9]+))?", text)
        sizes = [(int(low), int(high)) if high else int(low) for low, high in found]
        value = sizes[0] if len(sizes) == 1 else sizes
        if shapes.setdefault(name, value) != value:
            raise Error(f"--shape gives {name!r} twice, as {shapes[name]} and as {value}")
    return shapes


def _shape_entries(setting: str) -> Iterator[tuple[str, str]]:
    """Each name with its sizes, from `a=1x3,b=2` or from trtexec's `a:1x3,'b:0':2`."""
    pattern, start = _ENTRY if "=" in setting else _TRTEXEC_ENTRY, 0
    while True:
        if not (entry := pattern.match(setting, start)):
            raise Error(f"--shape takes batch=8, batch=1:64 or input=8x3x224x224, not {setting!r}")
        yield entry["name"], entry["sizes"]
        if (start := entry.end()) == len(setting):
            return


def read_arguments(settings: list[str] | None) -> dict[str, Any]:
    """A catalogue operator's arguments from the command line: sizes, and true or false."""
    words = [s for s in settings or () if s.rpartition("=")[2].lower() in _WORDS]
    flags = {name: _WORDS[word.lower()] for name, _, word in (s.rpartition("=") for s in words)}
    sizes = read_shapes([setting for setting in settings or () if setting not in words])
    for name, size in sizes.items():
        if not isinstance(size, int) or not (size or name == "padding"):
            raise Error(f"an operator takes one positive size for each name, not {name}={size}")
    return sizes | flags


def read_state(given: list[str] | None) -> str | dict[str, str] | None:
    if not given or given == ["auto"]:
        return "auto" if given else None
    if malformed := [text for text in given if "=" not in text]:
        raise typer.BadParameter(f"--state takes OUTPUT=INPUT, or auto alone, not {malformed[0]!r}")
    return {y.strip(): x.strip() for y, _, x in (text.partition("=") for text in given)}
