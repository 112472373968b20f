"""A whole network, before and after it is cut into definitions."""

from __future__ import annotations

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ansorlite.ir.definition import Definition
from ansorlite.ir.extents import Bucket, Sizes, own_sizes
from ansorlite.ir.index import Ix, Shape, Symbol, evaluate, symbols_in
from ansorlite.ir.size_rules import NO_RULES, SizeRules
from ansorlite.ir.tensor import Tensor, topological


@dataclass(frozen=True)
class Graph:
    """Stages between named inputs and outputs."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    #: The operator and the name of the node that each stage comes from.
    origins: Mapping[Tensor, tuple[str, str]] = field(default_factory=dict)
    size_rules: SizeRules = NO_RULES

    @cached_property
    def tensors(self) -> list[Tensor]:
        return topological(self.outputs.values(), stop=lambda tensor: False)

    @cached_property
    def readers(self) -> dict[Tensor, list[Tensor]]:
        readers: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in self.tensors}
        for stage in self.tensors:
            for source in stage.sources:
                readers[source].append(stage)
        return readers


@dataclass(frozen=True)
class Buffer:
    """A stored tensor: contiguous, in row-major order."""

    shape: Shape
    dtype: str

    def at(self, sizes: Sizes) -> Buffer:
        return Buffer(tuple(evaluate(extent, sizes) for extent in self.shape), self.dtype)


def symbols_of(inputs: Iterable[Buffer], rules: SizeRules) -> tuple[Symbol, ...]:
    return symbols_in(*(buffer.shape for buffer in inputs), rules.readings, rules.counts)


@dataclass(frozen=True)
class Cache:
    """An input that is updated in place to become an output. Both are named by their buffers.

    No kernel touches those two, which give the file's shapes and type. Kernels use a third buffer,
    of a fixed shape and the model's precision. Before a run its leading corner holds the input,
    and afterwards the output. What lies outside that corner is never read, and may be anything.
    """

    input: str
    output: str


@dataclass(frozen=True)
class Call:
    """One use of a definition, on named buffers."""

    definition: Definition
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: The operators that were fused into it.
    label: str = ""
    #: The names of their ONNX nodes.
    nodes: tuple[str, ...] = ()
    #: If it has one, it runs only at the sizes in it. Other calls do its work at the others.
    bucket: Bucket = ()
    #: The node behind each of its bounds checks, as error messages name it.
    lookups: tuple[str, ...] = ()
    #: The producer and the consumer whose work it does, if a prologue fusion made it. It reads the
    #: producer's inputs and then the consumer's others.
    parts: tuple[Call, ...] = ()

    def runs_at(self, sizes: Sizes) -> bool:
        return own_sizes(self.bucket, sizes) is not None

    def with_values(self, value_of: Callable[[Ix], Ix]) -> Call:
        """This call, with another value for each symbol of its bucket, and of its parts'."""
        bucket = tuple((symbol, value_of(value)) for symbol, value in self.bucket)
        parts = tuple(part.with_values(value_of) for part in self.parts)
        return replace(self, bucket=bucket, parts=parts)

    def unfused(self) -> list[Call]:
        """Calls that do its work in turn, and store each operand that it only rounds."""
        if not self.parts:
            return [self]
        producer, consumer = self.parts
        count, slot = len(producer.inputs), consumer.inputs.index(producer.outputs[0])
        operand, others = f"{self.outputs[0]} operand", self.inputs[count:]
        first = replace(producer, inputs=self.inputs[:count], outputs=(operand,))
        inputs = (*others[:slot], operand, *others[slot:])
        return [*first.unfused(), *replace(consumer, inputs=inputs, outputs=self.outputs).unfused()]


def readers_and_writers(calls: Iterable[Call]) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """The calls' numbers for any buffer. One that reads it twice is listed twice."""
    readers, writers = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for number, call in enumerate(calls):
        for name in call.inputs:
            readers[name].append(number)
        for name in call.outputs:
            writers[name].append(number)
    return readers, writers


@dataclass(frozen=True, eq=False)
class Alternative:
    """Calls that can do the work of some of a program's, fused or laid out in another way."""

    #: By the number of the call whose place each takes.
    calls: Mapping[int, Call]
    #: The numbers of the calls that are then not launched.
    dropped: frozenset[int] = frozenset()
    #: Whether each tile does the work of those again, which pays only if they are very short.
    repeats_work: bool = False

    @cached_property
    def numbers(self) -> frozenset[int]:
        return self.dropped.union(self.calls)


@dataclass(frozen=True)
class Program:
    """Calls in the order they run. `inputs` and `outputs` map the user's names to buffers."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    buffers: Mapping[str, Buffer]
    constants: Mapping[str, np.ndarray[Any, Any]]
    calls: tuple[Call, ...]
    #: Only tuning takes them, and no two that have a call in common.
    alternatives: tuple[Alternative, ...] = ()
    #: Why each of these ONNX nodes stays in fp32 although 16 bits were asked for, by its name.
    widened: Mapping[str, str] = field(default_factory=dict)
    #: By the buffer that holds each.
    caches: Mapping[str, Cache] = field(default_factory=dict)
    size_rules: SizeRules = NO_RULES

    @cached_property
    def weights(self) -> Counter[Definition]:
        """How often each distinct definition is called, in order of first use."""
        return Counter(call.definition for call in self.calls)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The dimensions of its inputs that have a range, and the values read from its inputs."""
        return symbols_of((self.buffers[x] for x in self.inputs.values()), self.size_rules)

    @cached_property
    def highest_sizes(self) -> dict[str, int]:
        """The highest sizes that its guards allow."""
        return self.size_rules.highest(self.symbols)

    @cached_property
    def probes(self) -> list[dict[str, int]]:
        """Sizes that its guards allow, spread over the ranges and over every branch."""
        return self.size_rules.probes(self.symbols)

    def at(self, sizes: Sizes) -> Program:
        """The calls that run at these sizes, on buffers of those sizes."""
        if not self.symbols and not self.size_rules.has_phases:
            return self
        running = (call for call in self.calls if call.runs_at(sizes))
        return replace(
            self,
            buffers={name: buffer.at(sizes) for name, buffer in self.buffers.items()},
            calls=tuple(call.with_values(partial(evaluate, sizes=sizes)) for call in running),
            size_rules=NO_RULES,
        )

    @cached_property
    def offered_calls(self) -> tuple[Call, ...]:
        """Those of all its alternatives."""
        return tuple(call for each in self.alternatives for call in each.calls.values())

    def calls_with(self, taken: Iterable[Alternative]) -> dict[int, Call]:
        """The calls that run if those alternatives are taken, by their numbers."""
        calls = dict(enumerate(self.calls))
        for each in taken:
            calls = {n: each.calls.get(n, x) for n, x in calls.items() if n not in each.dropped}
        return calls

    def mix_at(self, sizes: Sizes) -> Counter[str]:
        """How often each task is called at these sizes, by its key."""
        return Counter(call.definition.key for call in self.calls if call.runs_at(sizes))

    @property
    def task_keys(self) -> set[str]:
        """The keys of every definition that the program may call."""
        return {call.definition.key for call in self.calls + self.offered_calls}

    @cached_property
    def key(self) -> str:
        """A digest of the structure, shapes and precision; the values of weights play no part."""
        calls = [
            (c.definition.key, c.inputs, c.outputs, *(f"{s.fields}={v}" for s, v in c.bucket))
            for c in self.calls
        ]
        return hashlib.sha256(json.dumps(calls).encode()).hexdigest()[:20]

    @staticmethod
    def of(definition: Definition) -> Program:
        """The program that calls one definition on its caller's tensors."""
        inputs = tuple(x.name for x in definition.inputs)
        outputs = tuple(y.name for y in definition.outputs)
        buffers = {t.name: Buffer(t.shape, t.dtype) for t in definition.inputs + definition.stored}
        call = Call(definition, inputs, outputs)
        return Program({x: x for x in inputs}, {y: y for y in outputs}, buffers, {}, (call,))
