"""Merging the programs of a network's variants into one, whose calls each know when to run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ansorlite.errors import Unsupported
from ansorlite.ir.extents import Bucket
from ansorlite.ir.graph import Buffer, Cache, Call, Program
from ansorlite.ir.index import (
    Ix,
    Symbol,
    bounds,
    highest,
    indicator,
    larger_of,
    product,
    symbols_in,
    with_bounds,
    with_symbols,
)
from ansorlite.ir.phases import ancestors, phases_of
from ansorlite.ir.size_rules import HIDDEN
from ansorlite.ir.variants import Variant, Variants

Array = np.ndarray[Any, Any]

_SAMPLED = 64  # Elements of a weight that pick out the others which may equal it.


def extract_branches(variants: Variants, extracted: Sequence[Program]) -> Program:
    """One program for all variants. They share their inputs, outputs, caches and equal weights."""
    programs = map(_in_network_symbols, map(_without_hidden_inputs, extracted), variants.each)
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
    program = replace(merged, buffers={**merged.buffers, **declared}, size_rules=variants.rules)
    return _without_hidden_outputs(program) if variants.rules.has_phases else program


def _without_hidden_inputs(program: Program) -> Program:
    """What reads a hidden input reads the buffer of the output of that name."""
    hidden = [x for x in program.inputs if x.startswith(HIDDEN) and x in program.outputs]
    if not (names := {program.inputs[x]: program.outputs[x] for x in hidden}):
        return program
    return replace(
        program,
        inputs={name: x for name, x in program.inputs.items() if x not in names},
        buffers={name: x for name, x in program.buffers.items() if name not in names},
        calls=tuple(
            replace(c, inputs=tuple(names.get(x, x) for x in c.inputs)) for c in program.calls
        ),
    )


def _without_hidden_outputs(program: Program) -> Program:
    """Its rules name buffers in place of outputs, and its calls follow the order of its phases."""
    rules, outputs = program.size_rules, dict(program.outputs)
    rules = replace(
        rules,
        counts=tuple((symbol, outputs.pop(name)) for symbol, name in rules.counts),
        loops=tuple(tuple((outputs.pop(a), outputs.pop(b)) for a, b in x) for x in rules.loops),
        seed=rules.seed and outputs.pop(rules.seed),
    )
    program = replace(program, outputs=outputs, size_rules=rules, alternatives=())
    seeding = [call for call in program.calls if rules.seed in call.outputs]
    phases = phases_of(program, program.calls)
    return replace(program, calls=(*seeding, *(program.calls[n] for x in phases for n in x.steps)))


def _unknown_sizes(program: Program) -> dict[str, set[Symbol]]:
    """For each buffer that a size is computed from: that size, and those that come after it."""
    rules, unknown = program.size_rules, defaultdict[str, set[Symbol]](set)
    for number, (_, name) in enumerate(rules.counts):
        needed = ancestors(program.calls, [program.outputs[name]])
        for loop in reversed(rules.loops):
            carried = [program.outputs[x] for pair in loop for x in pair]
            if not needed.isdisjoint(carried):
                needed |= ancestors(program.calls, carried)
        for buffer in needed:
            unknown[buffer].update(symbol for symbol, _ in rules.counts[number:])
    return unknown


def _in_network_symbols(program: Program, variant: Variant) -> Program:
    """A variant's program, with its buffers and buckets in terms of the network's symbols."""
    if not variant.conditions and all(s.index == value for s, value in variant.origins.items()):
        return program
    outer = cache(partial(with_symbols, values=variant.origins))
    unknown = _unknown_sizes(program)

    def gates(call: Call) -> Bucket:
        later = unknown.get(call.outputs[0], set())
        decided = (c for c in variant.conditions if later.isdisjoint(symbols_in(c)))
        return tuple((Symbol(f"when{n}", 0, highest(c)), c) for n, c in enumerate(decided))

    buffers = {
        name: Buffer(tuple(larger_of(outer(extent), 0) for extent in buffer.shape), buffer.dtype)
        for name, buffer in program.buffers.items()
    }
    calls = tuple(
        replace(call, bucket=(*gates(call), *call.bucket))
        for call in (own.with_values(outer) for own in program.calls)
    )
    return replace(program, buffers=buffers, calls=calls)


class _Merger:
    def __init__(self) -> None:
        self._inputs: dict[str, str] = {}
        self._outputs: dict[str, str] = {}
        self._buffers: dict[str, Buffer] = {}
        self._constants: dict[str, Array] = {}
        self._alike: dict[tuple[Buffer, bytes], list[str]] = defaultdict(list)
        #: Each by what it does, and each result by the calls that write it.
        self._calls: dict[object, Call] = {}
        self._computed: dict[object, str] = {}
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
            if not name.startswith(HIDDEN):
                self._results[name].append(program.buffers[buffer])
        self._add_caches(program, names)
        for name, value in program.constants.items():
            names[name] = self._weight(program.buffers[name], value)
        writers: dict[str, list[Call]] = defaultdict(list)
        for call in program.calls:
            for name in call.outputs:
                writers[name] = [*writers.pop(name, ()), call]  # In the order of their last calls.
        for name in (name for name in writers if name not in names):
            # What comes before a branch on data is often the same in all variants.
            key = tuple(
                (c.definition, c.bucket, c.outputs.index(name), *(names.get(x) for x in c.inputs))
                for c in writers[name]
            )
            if key not in self._computed:
                self._computed[key] = self._new_buffer("result", program.buffers[name])
            names[name] = self._computed[key]
        for call in program.calls:
            read, written = (tuple(names[x] for x in side) for side in (call.inputs, call.outputs))
            renamed = replace(call, inputs=read, outputs=written)
            self._calls.setdefault((call.definition, read, written, call.bucket), renamed)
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
            if len({y.dtype for y in results}) > 1:
                raise Unsupported(f"the type of {name!r} differs between branches")
            shape = tuple(map(select, zip(*(y.shape for y in results), strict=True)))
            self._buffers[self._outputs[name]] = Buffer(shape, results[0].dtype)
        return Program(
            self._inputs,
            self._outputs,
            self._buffers,
            self._constants,
            tuple(self._calls.values()),
            widened=self._widened,
            caches=self._caches or {},
        )


def _select(taken: Sequence[Ix], extents: Sequence[Ix]) -> Ix:
    """The extent of the variant for which `taken` is 1."""
    last = extents[-1]
    chosen = last + sum((extent - last) * on for extent, on in zip(extents, taken, strict=True))
    lows, highs = zip(*map(bounds, extents), strict=True)
    return with_bounds(chosen, min(lows), max(highs))
