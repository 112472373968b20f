"""Merging the programs of a network's variants into one, whose calls each know when to run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ansorlite.errors import Unsupported
from ansorlite.ir.graph import Buffer, Cache, Call, Program
from ansorlite.ir.index import (
    Ix,
    Symbol,
    bounds,
    highest,
    indicator,
    larger_of,
    product,
    with_bounds,
    with_symbols,
)
from ansorlite.ir.variants import Variant, Variants

Array = np.ndarray[Any, Any]

_SAMPLED = 64  # Elements of a weight that pick out the others which may equal it.


def extract_branches(variants: Variants, extracted: Sequence[Program]) -> Program:
    """One program for all variants. They share their inputs, outputs, caches and equal weights."""
    programs = map(_in_network_symbols, extracted, variants.each)
    merged = next(programs)
    if len(variants.each) > 1:
        merger = _Merger()
        merger.add(merged)
        for program in programs:
            merger.add(program)
        merged = merger.program(variants.each)
    declared = {
        buffer: Buffer(variants.shapes[name], merged.buffers[buffer].dtype)
        for name, buffer in merged.inputs.items()
    }
    return replace(merged, buffers={**merged.buffers, **declared}, size_rules=variants.rules)


def _in_network_symbols(program: Program, variant: Variant) -> Program:
    """A variant's program, with its buffers and buckets in terms of the network's symbols."""
    if not variant.conditions and all(s.index == value for s, value in variant.origins.items()):
        return program
    outer = cache(partial(with_symbols, values=variant.origins))
    gates = tuple(
        (Symbol(f"when{number}", 0, highest(condition)), condition)
        for number, condition in enumerate(variant.conditions)
    )
    buffers = {
        name: Buffer(tuple(larger_of(outer(extent), 0) for extent in buffer.shape), buffer.dtype)
        for name, buffer in program.buffers.items()
    }
    calls = tuple(
        replace(call, bucket=(*gates, *((own, outer(value)) for own, value in call.bucket)))
        for call in program.calls
    )
    return replace(program, buffers=buffers, calls=calls)


class _Merger:
    def __init__(self) -> None:
        self._inputs: dict[str, str] = {}
        self._outputs: dict[str, str] = {}
        self._buffers: dict[str, Buffer] = {}
        self._constants: dict[str, Array] = {}
        self._alike: dict[tuple[Buffer, bytes], list[str]] = defaultdict(list)
        self._calls: list[Call] = []
        self._widened: dict[str, str] = {}
        self._caches: dict[str, Cache] | None = None
        #: Each output in each variant.
        self._results: dict[str, list[Buffer]] = defaultdict(list)

    def add(self, program: Program) -> None:
        names = {holder: holder for holder in program.caches}
        for role, shared, own in (
            ("input", self._inputs, program.inputs),
            ("result", self._outputs, program.outputs),
        ):
            for name, buffer in own.items():
                if name not in shared:
                    shared[name] = self._new_buffer(role, program.buffers[buffer])
                names[buffer] = shared[name]
        for name, buffer in program.outputs.items():
            self._results[name].append(program.buffers[buffer])
        self._add_caches(program, names)
        for name, kind in program.buffers.items():
            if name in program.constants:
                names[name] = self._weight(kind, program.constants[name])
            elif name not in names:
                names[name] = self._new_buffer("result", kind)
        for call in program.calls:
            read, written = (tuple(names[x] for x in side) for side in (call.inputs, call.outputs))
            self._calls.append(replace(call, inputs=read, outputs=written))
        self._widened |= program.widened

    def _add_caches(self, program: Program, names: Mapping[str, str]) -> None:
        caches = {
            holder: replace(cache, input=names[cache.input], output=names[cache.output])
            for holder, cache in program.caches.items()
        }
        if self._caches is None:
            self._caches = caches
            self._buffers |= {holder: program.buffers[holder] for holder in caches}
        if caches != self._caches or any(self._buffers[x] != program.buffers[x] for x in caches):
            raise Unsupported("the branches do not hold their state in the same way")

    def _new_buffer(self, role: str, buffer: Buffer) -> str:
        self._buffers[name := f"{role}{len(self._buffers)}"] = buffer
        return name

    def _weight(self, buffer: Buffer, value: Array) -> str:
        flat = value.reshape(-1)
        alike = self._alike[buffer, flat[:: len(flat) // _SAMPLED + 1].tobytes()]
        for name in alike:
            other = self._constants[name]
            bits = f"u{value.itemsize}"
            if other is value or np.array_equal(other.view(bits), value.view(bits)):
                return name
        alike.append(name := self._new_buffer("weight", buffer))
        self._constants[name] = value
        return name

    def program(self, variants: Sequence[Variant]) -> Program:
        taken = tuple(product(map(indicator, variant.conditions)) for variant in variants)
        select = cache(partial(_select, taken))
        for name, results in self._results.items():
            if len({(len(y.shape), y.dtype) for y in results}) > 1:
                raise Unsupported(f"the rank or the type of {name!r} differs between branches")
            shape = tuple(map(select, zip(*(y.shape for y in results), strict=True)))
            self._buffers[self._outputs[name]] = Buffer(shape, results[0].dtype)
        return Program(
            self._inputs,
            self._outputs,
            self._buffers,
            self._constants,
            tuple(self._calls),
            widened=self._widened,
            caches=self._caches or {},
        )


def _select(taken: Sequence[Ix], extents: Sequence[Ix]) -> Ix:
    """The extent of the variant for which `taken` is 1."""
    last = extents[-1]
    chosen = last + sum((extent - last) * on for extent, on in zip(extents, taken, strict=True))
    lows, highs = zip(*map(bounds, extents), strict=True)
    return with_bounds(chosen, min(lows), max(highs))
