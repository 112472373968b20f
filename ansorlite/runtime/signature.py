"""The types, shapes and ranges of a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ansorlite.ir.index import bounds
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
