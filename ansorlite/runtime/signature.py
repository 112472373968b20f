"""The types, shapes and ranges of a model's inputs and outputs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ansorlite.ir.index import bounds, plain_word
from ansorlite.plan.plan import Plan


@dataclass(frozen=True)
class TensorType:
    #: As NumPy names it; None if it is unknown, or no tensor of numbers.
    dtype: str | None = None
    #: Each dimension's size, name, or formula in those names. None stands for what is unknown.
    shape: tuple[int | str | None, ...] | None = None
    #: The lowest and highest size of each of those names and formulas that has a range.
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    def __str__(self) -> str:
        dims = ["..."] if self.shape is None else ["?" if x is None else x for x in self.shape]
        return f"{self.dtype or '?'}[{', '.join(map(str, dims))}]"


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    #: By the inputs' names, as in `Session.state`.
    state: Mapping[str, TensorType]
    #: The lowest and highest value of each named size.
    ranges: Mapping[str, tuple[int, int]]

    def __str__(self) -> str:
        kinds = {"input": self.inputs, "output": self.outputs, "state": self.state}
        lines = [f"{kind} {name!r}: {x}" for kind, own in kinds.items() for name, x in own.items()]
        lines += (f"{name}: {low} to {high}" for name, (low, high) in self.ranges.items())
        return "\n".join(lines)


@dataclass(frozen=True)
class Header:
    """What a file says of itself. Compiled plans know their tensors better."""

    inputs: Mapping[str, TensorType] = field(default_factory=dict)
    outputs: Mapping[str, TensorType] = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    #: ONNX's `metadata_props`, where exporters leave such things as the names of classes.
    metadata: Mapping[str, str] = field(default_factory=dict)
    #: Its producer, name, version and descriptions, as onnxruntime's `ModelMetadata` names them.
    about: Mapping[str, str | int] = field(default_factory=dict)
    #: ONNX's type of each input and output that is no tensor of numbers, such as "tensor(string)".
    other_types: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Without ranges: those of a saved model are its plan's."""
        declared = {
            "inputs": {name: (x.dtype, x.shape) for name, x in self.inputs.items()},
            "outputs": {name: (y.dtype, y.shape) for name, y in self.outputs.items()},
            "about": dict(self.about),
            "other_types": dict(self.other_types),
        }
        return {"metadata": dict(self.metadata), "declared": declared}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Header:
        declared = data.get("declared", {})
        inputs, outputs = (
            {
                name: TensorType(dtype, None if shape is None else tuple(shape))
                for name, (dtype, shape) in declared.get(side, {}).items()
            }
            for side in ("inputs", "outputs")
        )
        metadata = {key: str(x) for key, x in data.get("metadata", {}).items()}
        more = (dict(declared.get(key, {})) for key in ("about", "other_types"))
        return Header(inputs, outputs, {}, metadata, *more)


def merge_types(*types: TensorType | None) -> TensorType:
    """What they say together of one tensor. A size overrules a name, and else the first counts."""
    known = [x for x in types if x is not None]
    shapes = [x.shape for x in known if x.shape is not None]
    dims = tuple(
        min(each, key=lambda x: (x is None, isinstance(x, str)))
        for each in zip(*(x for x in shapes if len(x) == len(shapes[0])), strict=True)
    )
    dtype = next((x.dtype for x in known if x.dtype), None)
    ranges = {name: ends for x in known for name, ends in x.ranges.items() if name in dims}
    return TensorType(dtype, dims if shapes else None, ranges)


def with_declared_names(built: Header, declared: Header) -> Header:
    """A plan's symbols are plain words. This gives them the names that they have in the file."""
    names = {
        word: name
        for key in built.inputs.keys() & declared.inputs.keys()
        for word, name in zip(
            built.inputs[key].shape or (), declared.inputs[key].shape or (), strict=False
        )
        if word in built.ranges and isinstance(name, str)
        if str(word).strip("_") == plain_word(name).strip("_")
    }

    def rename(formula: str) -> str:
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), formula)

    def rename_type(x: TensorType) -> TensorType:
        dims = x.shape and tuple(rename(dim) if isinstance(dim, str) else dim for dim in x.shape)
        return TensorType(x.dtype, dims, {rename(dim): ends for dim, ends in x.ranges.items()})

    return Header(
        {name: rename_type(x) for name, x in built.inputs.items()},
        {name: rename_type(y) for name, y in built.outputs.items()},
        {rename(word): ends for word, ends in built.ranges.items()},
    )


def header_of_plan(plan: Plan) -> Header:
    def types(ends: Mapping[str, str]) -> Iterator[tuple[str, TensorType]]:
        for name, buffer in ends.items():
            shape = plan.buffers[buffer].shape
            dims = tuple(x if isinstance(x, int) else str(x) for x in shape)
            ranges = {str(x): bounds(x) for x in shape if not isinstance(x, int)}
            ranges = {text: (max(low, 0), high) for text, (low, high) in ranges.items()}
            yield name, TensorType(plan.buffers[buffer].dtype, dims, ranges)

    ranges = {symbol.name: symbol.bounds for symbol in plan.symbols}
    return Header(dict(types(plan.inputs)), dict(types(plan.outputs)), ranges)
