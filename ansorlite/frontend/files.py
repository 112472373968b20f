"""Reading an ONNX file, and the weights that lie beside it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, EncodeError

from ansorlite.errors import Error
from ansorlite.frontend.limits import check_structure

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

_POINTER = b"version https://git-lfs"
_ZIP = b"PK\x03\x04"


def read(source: Source) -> onnx.ModelProto:
    label = str(source) if isinstance(source, str | os.PathLike) else "the model"
    if isinstance(source, onnx.ModelProto):
        model = source
    elif isinstance(source, bytes):
        model = _parsed(source, label)
    elif isinstance(source, str | os.PathLike):
        model = _parsed(_content(Path(source)), label)
        for tensor in _tensors(model):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                _fetch(tensor, Path(source))
    else:
        raise Error(f"a network is a path, bytes or a ModelProto, not {type(source).__name__}")
    if not model.graph.output:
        raise Error(f"{label} is not an ONNX model with outputs; it may be empty or cut short")
    if not model.opset_import:
        raise Error(f"{label} names no opset; it may be cut short")
    check_structure(model)
    _check_order(model.graph)
    # What is not inlined is expanded when it is lowered. The inliner drops default attributes,
    # and takes no model of over 2 GB.
    if model.functions and not any(function.attribute_proto for function in model.functions):
        with contextlib.suppress(
            onnx.checker.ValidationError, EncodeError, ValueError, RuntimeError
        ):
            return onnx.inliner.inline_local_functions(model)
    return model


def _content(path: Path, start: int = 0, length: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            if file.peek(len(_POINTER)).startswith(_POINTER):
                raise Error(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
            if length is not None and start + length > (size := path.stat().st_size):
                raise Error(f"{path} is cut short: it has {size:,} bytes of {start + length:,}")
            if start:
                file.seek(start)
            return file.read(length)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _parsed(content: bytes, label: str) -> onnx.ModelProto:
    if content.startswith(_POINTER):
        raise Error(f"{label} is a Git LFS pointer; fetch the file with `git lfs pull`")
    if content.startswith(_ZIP):
        raise Error(
            f"{label} is a zip file, as a saved model or a PyTorch checkpoint is; give an ONNX file"
        )
    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise Error(f"cannot read {label} as ONNX; it may be cut short: {error}") from error


def _fetch(tensor: onnx.TensorProto, model: Path) -> None:
    """A link may lead to the folder that the model's own link leads to, as in a hub's cache."""
    facts = {entry.key: entry.value for entry in tensor.external_data}
    name, numbers = facts.get("location", ""), [facts.get(key) for key in ("offset", "length")]
    if "\0" in name or not all(number is None or number.isdecimal() for number in numbers):
        raise Error(f"the weight {tensor.name!r} has no valid place in an external file: {facts}")
    path, homes = model.parent / name, (model.parent.resolve(), model.resolve().parent)
    is_plain = not Path(name).is_absolute() and ".." not in Path(name).parts
    if not is_plain or not any(map(path.resolve().is_relative_to, homes)):
        raise Error(f"the weight {tensor.name!r} is in {name!r}, outside the model's folder")
    if not path.is_file():
        raise Error(f"the weight {tensor.name!r} is in the file {path}, which is missing")
    start, length = (number and int(number) for number in numbers)
    tensor.raw_data = _content(path, int(start or 0), int(length) if length else None)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    def in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        yield from in_nodes(graph.node)

    def in_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
        for attribute in (attribute for node in nodes for attribute in node.attribute):
            yield from (attribute.t, *attribute.tensors, *in_graph(attribute.g))

    yield from in_graph(model.graph)
    for function in model.functions:
        yield from in_nodes(function.node)


def _check_order(graph: onnx.GraphProto) -> None:
    given = {x.name for x in graph.input} | {w.name for w in graph.initializer}
    makers: dict[str, int] = {}
    for number, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in makers or name in given:
                raise Error(f"the graph defines {name!r} twice")
            makers[name] = number
    for number, node in enumerate(graph.node):
        if late := [name for name in node.input if makers.get(name, -1) >= number]:
            raise Error(
                f"{late} is read before any node computes it: "
                "the graph has a cycle, or its nodes are out of order"
            )
