"""Reading an ONNX file, and the weights that lie beside it."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx.inliner
from google.protobuf.message import EncodeError

from ansorlite.errors import Error
from ansorlite.frontend.encodings import POINTER, is_text, parse_model
from ansorlite.frontend.limits import check_structure
from ansorlite.frontend.source import input_names

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class Outline:
    """What a model says of itself, without its external weights being read."""

    inputs: list[str]
    weight_files: list[Path]


def read(source: Source) -> onnx.ModelProto:
    label = str(source) if isinstance(source, str | os.PathLike) else "the model"
    if isinstance(source, onnx.ModelProto):
        model = source
    elif isinstance(source, bytes):
        model = parse_model(source, label)
    elif isinstance(source, str | os.PathLike):
        model = parse_model(read_bytes(Path(source)), label)
        for tensor in filter(_is_external, _tensors(model)):
            tensor.raw_data = _external_bytes(tensor, Path(source))
            _forget_location(tensor)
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


def outline(source: str | bytes) -> Outline:
    model = _parse_without_external_data(source)
    entries = (x for tensor in filter(_is_external, _tensors(model)) for x in tensor.external_data)
    names = {x.value for x in entries if x.key == "location" and "\0" not in x.value}
    paths = [Path(source).parent / n for n in sorted(names)] if isinstance(source, str) else []
    return Outline(input_names(model), paths)


def digest(source: str | bytes) -> str:
    """A hash of the graph and the weights, wherever those are stored, without the metadata."""
    model, total = _parse_without_external_data(source), hashlib.sha256()
    for tensor in _tensors(model):
        if _is_external(tensor) and isinstance(source, str):
            content = _external_bytes(tensor, Path(source))
        else:
            content = tensor.raw_data
        if content:
            total.update(hashlib.sha256(content).digest())
            tensor.ClearField("raw_data")
            _forget_location(tensor)
    for part in model.graph, *model.functions, *model.opset_import:
        total.update(hashlib.sha256(part.SerializeToString(deterministic=True)).digest())
    return total.hexdigest()


def binary_path(source: object) -> str | None:
    """The model's path if onnxruntime can open it too, which it cannot if it is text or a pipe."""
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return None
    with open(source, "rb") as file:
        return None if is_text(file.read(_HEAD_BYTES)) else os.fspath(source)


def _parse_without_external_data(source: str | bytes) -> onnx.ModelProto:
    if isinstance(source, bytes):
        return parse_model(source, "the model")
    return parse_model(read_bytes(Path(source)), source)


def read_bytes(path: Path, start: int = 0, length: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            if file.peek(len(POINTER)).startswith(POINTER):
                raise Error(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
            if length is not None and start + length > (size := path.stat().st_size):
                raise Error(f"{path} is cut short: it has {size:,} bytes of {start + length:,}")
            if start:
                file.seek(start)
            return file.read(length)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def _forget_location(tensor: onnx.TensorProto) -> None:
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _external_bytes(tensor: onnx.TensorProto, model: Path) -> bytes:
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
    return read_bytes(path, int(start or 0), int(length) if length else None)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    def in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        for node in graph.node:
            yield from in_attributes(node.attribute)

    def in_attributes(attributes: Sequence[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
        for attribute in attributes:
            yield from (attribute.t, *attribute.tensors)
            for sparse in attribute.sparse_tensor, *attribute.sparse_tensors:
                yield from (sparse.values, sparse.indices)
            for graph in attribute.g, *attribute.graphs:
                yield from in_graph(graph)

    yield from in_graph(model.graph)
    for function in model.functions:
        yield from in_attributes(function.attribute_proto)
        for node in function.node:
            yield from in_attributes(node.attribute)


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
