"""Reading an ONNX file, and the weights that lie beside it."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import EncodeError

from ansorlite.errors import Error
from ansorlite.frontend import large_weights
from ansorlite.frontend.encodings import POINTER, is_text, parse_model
from ansorlite.frontend.large_weights import Array
from ansorlite.frontend.limits import check_structure
from ansorlite.frontend.node_order import in_order
from ansorlite.frontend.source import input_names

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | ModelFile"

_HEAD_BYTES = 1 << 16
#: The fields of an attribute that hold one message, and not a list of them.
_SINGLE_FIELDS = "t", "g", "sparse_tensor", "tp"
_CHUNK_BYTES = 1 << 25  # What one thread reads at a time.


class _Place(NamedTuple):
    path: Path
    start: int
    length: int


class ModelFile:
    """An ONNX model, parsed once. Its external weights are read once, when first needed.

    They are copied and not mapped, so the files may change or go while a model is in use.
    """

    def __init__(self, source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> None:
        self._file = Path(source) if isinstance(source, str | os.PathLike) else None
        self._label = "the model" if self._file is None else str(source)
        if isinstance(source, onnx.ModelProto):
            self._parsed = source
        elif isinstance(source, bytes):
            self._parsed = parse_model(source, self._label)
        elif self._file is not None:
            self._parsed = parse_model(read_bytes(self._file), self._label)
        else:
            raise Error(f"a network is a path, bytes or a ModelProto, not {type(source).__name__}")
        #: Its path if onnxruntime can open it too, which it cannot if it is text or a pipe.
        self.path = _binary_path(source)
        #: The arrays that `model` refers to (see `large_weights`). Keep them while it is used.
        self.weights: list[Array] = []
        entries = (x for tensor in self._external_tensors for x in tensor.external_data)
        names = {x.value for x in entries if x.key == "location" and "\0" not in x.value}
        self.weight_files = [self._file.parent / n for n in sorted(names)] if self._file else []

    @property
    def inputs(self) -> list[str]:
        return input_names(self._parsed)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """With its weights read, its structure checked and its functions inlined."""
        model = self._with_weights
        if not model.graph.output:
            raise Error(
                f"{self._label} is not an ONNX model with outputs; it may be empty or cut short"
            )
        if not model.opset_import:
            raise Error(f"{self._label} names no opset; it may be cut short")
        check_structure(model)
        model = in_order(model)
        # What is not inlined is expanded when it is lowered. The inliner drops default attributes,
        # and takes no model of over 2 GB.
        if model.functions and not any(function.attribute_proto for function in model.functions):
            with contextlib.suppress(
                onnx.checker.ValidationError, EncodeError, ValueError, RuntimeError
            ):
                return onnx.inliner.inline_local_functions(model)
        return model

    @cached_property
    def digest(self) -> str:
        """A hash of the graph and the weights, wherever those are stored, without the metadata."""
        model, total = _copy(self._with_weights), hashlib.sha256()
        with ThreadPoolExecutor() as threads:
            hashes = []
            for tensor in _tensors(model):
                array = large_weights.held_array(tensor)
                content = tensor.raw_data if array is None else array.ravel().view(np.uint8).data
                if content:
                    hashes.append(threads.submit(hashlib.sha256, content))
                    large_weights.forget_content(tensor)
            for each in hashes:
                total.update(each.result().digest())
        for part in model.graph, *model.functions, *model.opset_import:
            total.update(hashlib.sha256(part.SerializeToString(deterministic=True)).digest())
        return total.hexdigest()

    @property
    def _external_tensors(self) -> list[onnx.TensorProto]:
        """The tensors that lie in other files and have not been read yet."""
        external = filter(_is_external, _tensors(self._parsed)) if self._file else ()
        return [tensor for tensor in external if large_weights.held_array(tensor) is None]

    @cached_property
    def _with_weights(self) -> onnx.ModelProto:
        """Large weights are held apart only where onnxruntime can be given the path instead."""
        if self._file is None:
            return self._parsed
        if self.path is not None:
            self._hold_apart(self._file)
        for tensor in self._external_tensors:
            content = read_bytes(*_place_of(tensor, self._file))
            large_weights.forget_content(tensor)
            tensor.raw_data = content
        return self._parsed

    def _hold_apart(self, file: Path) -> None:
        external = []
        for tensor in self._parsed.graph.initializer:
            if not _is_external(tensor):
                if large_weights.is_large(tensor, len(content := tensor.raw_data)):
                    self.weights.append(large_weights.hold_apart(tensor, content))
            elif large_weights.is_large(tensor, (place := _place_of(tensor, file)).length):
                external.append((tensor, place))
        contents = _read_places([place for _, place in external])
        for (tensor, _), read in zip(external, contents, strict=True):
            self.weights.append(large_weights.hold_apart(tensor, read))
        self._parsed = _copy(self._parsed)  # A message keeps the memory of fields that it has lost.


def open_file(source: Source) -> ModelFile:
    return source if isinstance(source, ModelFile) else ModelFile(source)


def _binary_path(source: object) -> str | None:
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return None
    with open(source, "rb") as file:
        return None if is_text(file.read(_HEAD_BYTES)) else os.fspath(source)


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            if file.peek(len(POINTER)).startswith(POINTER):
                raise Error(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
            yield file
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def read_bytes(path: Path, start: int = 0, length: int | None = None) -> bytes:
    with _reading(path) as file:
        if start:
            file.seek(start)
        return file.read(length)


def _read_places(places: Sequence[_Place]) -> list[Array]:
    """Each one's bytes. Threads read them, since fresh memory fills faster on several cores."""

    def read_into(chunk: Array, path: Path, start: int) -> None:
        with _reading(path) as file:
            file.seek(start)
            if file.readinto(chunk.data) < len(chunk):
                raise Error(f"{path} was cut short while it was being read")

    contents = [np.empty(place.length, np.uint8) for place in places]
    with ThreadPoolExecutor() as threads:
        reads = [
            threads.submit(read_into, content[at : at + _CHUNK_BYTES], path, start + at)
            for content, (path, start, length) in zip(contents, places, strict=True)
            for at in range(0, length, _CHUNK_BYTES)
        ]
        for each in reads:
            each.result()
    return contents


def _is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def _place_of(tensor: onnx.TensorProto, model: Path) -> _Place:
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
    with _reading(path) as file:
        start, length = (int(number or 0) for number in numbers)
        size = file.seek(0, os.SEEK_END)
    if start + length > size:
        raise Error(f"{path} is cut short: it has {size:,} bytes of {start + length:,}")
    return _Place(path, start, length or size - start)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    def in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        for node in graph.node:
            yield from in_attributes(node.attribute)

    def in_attributes(attributes: Sequence[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
        for attribute in attributes:
            for field, value in attribute.ListFields():
                if field.message_type is not None:
                    for message in [value] if field.name in _SINGLE_FIELDS else value:
                        yield from in_message(message)

    def in_message(message: object) -> Iterator[onnx.TensorProto]:
        if isinstance(message, onnx.TensorProto):
            yield message
        elif isinstance(message, onnx.SparseTensorProto):
            yield from (message.values, message.indices)
        elif isinstance(message, onnx.GraphProto):
            yield from in_graph(message)

    yield from in_graph(model.graph)
    for function in model.functions:
        yield from in_attributes(function.attribute_proto)
        for node in function.node:
            yield from in_attributes(node.attribute)
