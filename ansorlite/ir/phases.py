"""Cutting a program where the host must look at a result: a size, or whether a loop goes on.

Each phase is an ordinary program or plan. What an earlier one left is among its inputs, and a size
that a kernel computed is one of its readings.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ansorlite.errors import Error, Unsupported
from ansorlite.ir.extents import Bucket
from ansorlite.ir.graph import Buffer
from ansorlite.ir.index import Symbol, symbols_in
from ansorlite.ir.size_rules import HIDDEN, Loop, SizeRules

Value = TypeVar("Value")


class Step(Protocol):
    """A call or a launch."""

    @property
    def inputs(self) -> tuple[str, ...]: ...
    @property
    def outputs(self) -> tuple[str, ...]: ...
    @property
    def bucket(self) -> Bucket: ...


class Network(Protocol):
    """A program or a plan."""

    @property
    def inputs(self) -> Mapping[str, str]: ...
    @property
    def outputs(self) -> Mapping[str, str]: ...
    @property
    def buffers(self) -> Mapping[str, Buffer]: ...
    @property
    def size_rules(self) -> SizeRules: ...


@dataclass(frozen=True)
class Phase:
    #: The numbers of its steps.
    steps: tuple[int, ...]
    #: The `inputs`, `outputs`, `buffers` and `size_rules` of a network that has only those steps.
    #: Its outputs are named by their buffers.
    fields: Mapping[str, Any]
    #: The sizes that it computes, each with its buffer.
    counts: tuple[tuple[Symbol, str], ...]
    loop: Loop = ()


def ancestors(steps: Sequence[Step], buffers: Iterable[str]) -> set[str]:
    """These buffers, and all from which they are computed. Steps come after those they read."""
    found = set(buffers)
    for step in reversed(steps):
        if not found.isdisjoint(step.outputs):
            found.update(step.inputs)
    return found


def _body(steps: Sequence[Step], loop: Loop) -> set[str]:
    """The buffers that each pass of a loop writes."""
    changing, afters = {before for before, _ in loop}, {after for _, after in loop}
    needed, body = ancestors(steps, afters), set(afters)
    for step in steps:
        if not changing.isdisjoint(step.inputs) and not needed.isdisjoint(step.outputs):
            changing.update(step.outputs)
            body.update(step.outputs)
    return body


def _turns(network: Network, steps: Sequence[Step]) -> dict[str | Symbol, tuple[int, int]]:
    """For each buffer and computed size: how many waits come before it, and its loop or else -1."""
    rules, counts = network.size_rules, dict(network.size_rules.counts)
    #: What must be written in one phase goes by one name. A loop's is its number.
    group: dict[Any, Any] = {}
    for number, loop in enumerate(rules.loops):
        group |= dict.fromkeys(_body(steps, loop), number)
    for step in steps:
        group |= dict.fromkeys(step.outputs, group.get(step.outputs[0], step.outputs[0]))
    needs: dict[Any, set[Any]] = defaultdict(set, {s: {x} for s, x in counts.items()})
    for number, loop in enumerate(rules.loops):
        needs[number].update(before for before, _ in loop)
    for step in steps:
        shapes = (network.buffers[name].shape for name in step.outputs)
        sizes = counts.keys() & symbols_in(*(value for _, value in step.bucket), *shapes)
        needs[group[step.outputs[0]]].update(step.inputs, sizes)
    edges = {node: {group.get(x, x) for x in own} - {node} for node, own in needs.items()}
    # A buffer that is written in pieces may be read between them, so there can be cycles.
    waits: dict[Any, int] = defaultdict(int)
    while raised := [node for node, own in edges.items() if _postpone(waits, node, own, counts)]:
        if max(map(waits.__getitem__, raised)) > len(counts) + len(rules.loops):
            raise Unsupported("a size or a loop depends on a buffer that is written after it")
    turns = {name: (waits[x], x if isinstance(x, int) else -1) for name, x in group.items()}
    return turns | {symbol: (waits[symbol], -1) for symbol in counts}


def _postpone(waits: dict[Any, int], node: Any, needs: set[Any], counts: Container[Any]) -> bool:
    """Put a node after what it needs. Gives whether that moved it."""
    least = max((waits[x] + isinstance(x, int) for x in needs), default=0) + (node in counts)
    is_moved, waits[node] = least > waits[node], least
    return is_moved


def phases_of(network: Network, steps: Sequence[Step]) -> list[Phase]:
    """In the order in which they run. The last knows every size, so it checks every guard."""
    rules, turns = network.size_rules, _turns(network, steps)
    members: dict[tuple[int, int], list[int]] = {turns[symbol]: [] for symbol, _ in rules.counts}
    for number, step in enumerate(steps):
        if rules.seed not in step.outputs:  # The host gives it.
            members.setdefault(turns[step.outputs[0]], []).append(number)
    carried = {name for loop in rules.loops for pair in loop for name in pair}
    kept = {*network.outputs.values(), *(name for _, name in rules.counts), *carried}
    for turn, numbers in members.items():
        kept.update(x for n in numbers for x in steps[n].inputs if turns.get(x, turn) != turn)
    if any(turns.get(name, (0, -1))[1] >= 0 for name in kept - carried):
        raise Unsupported("a loop shares a buffer with what lies outside it")
    phases = []
    for turn, numbers in sorted(members.items()):
        written = dict.fromkeys(name for n in numbers for name in steps[n].outputs)
        read = (x for n in numbers for x in steps[n].inputs if x in turns and x not in written)
        known = [symbol for symbol, _ in rules.counts if turns[symbol] <= turn]
        unknown = {symbol for symbol, _ in rules.counts}.difference(known)
        given = [*dict.fromkeys(read), *map(_buffer_of, known)]
        fields: dict[str, Any] = {
            "inputs": {**network.inputs, **{HIDDEN + name: name for name in given}},
            "outputs": {name: name for name in written if name in kept},
            "buffers": {
                **network.buffers,
                **dict.fromkeys(map(_buffer_of, known), Buffer((), "int64")),
            },
            "size_rules": SizeRules(
                tuple(guard for guard in rules.guards if unknown.isdisjoint(symbols_in(guard))),
                (*rules.readings, *((symbol, HIDDEN + _buffer_of(symbol)) for symbol in known)),
            ),
        }
        used = {
            *written,
            *(x for n in numbers for x in steps[n].inputs),
            *fields["inputs"].values(),
        }
        fields["buffers"] = {name: x for name, x in fields["buffers"].items() if name in used}
        counts = tuple((symbol, name) for symbol, name in rules.counts if name in written)
        loop = rules.loops[turn[1]] if turn[1] >= 0 else ()
        phases.append(Phase(tuple(numbers), fields, counts, loop))
    return phases


def _buffer_of(symbol: Symbol) -> str:
    return f"size_{symbol.name}"


def run_phases(
    network: Network,
    phases: Sequence[Phase],
    inputs: Mapping[str, Any],
    run_phase: Callable[[int, Mapping[str, Any], Mapping[str, int]], Mapping[str, Any]],
    number: Callable[[int], Any],
    seed: int,
    counted: dict[str, int] | None = None,
) -> dict[str, Any]:
    """The network's outputs. `number` makes an int64 array of no dimensions on the host.

    `run_phase` gets a phase's number, its inputs, and a value for each of some outputs to keep if
    no step writes it, as none does on another branch. The computed sizes are left in `counted`.
    """
    rules = network.size_rules
    values = {buffer: inputs[name] for name, buffer in network.inputs.items()}
    values |= {} if rules.seed is None else {rules.seed: number(seed)}
    unless_written, counted = rules.unless_written, {} if counted is None else counted

    def run(place: int, phase: Phase) -> None:
        given = {name: values[buffer] for name, buffer in phase.fields["inputs"].items()}
        presets = {y: unless_written[y] for y in phase.fields["outputs"] if y in unless_written}
        values.update(run_phase(place, given, presets))

    for place, phase in enumerate(phases):
        if not phase.loop:
            run(place, phase)
        while phase.loop and values[phase.loop[0][0]].item():
            run(place, phase)
            values |= {before: values[after] for before, after in phase.loop}
        for before, after in phase.loop:
            values[after] = values[before]
        for symbol, name in phase.counts:
            if not symbol.low <= (size := int(values[name].item())) <= symbol.high:
                raise Error(
                    f"on these inputs the size {symbol.name!r} is {size}, outside its range of "
                    f"{symbol.low} to {symbol.high}; give it a wider one, or other (sample) inputs"
                )
            values[_buffer_of(symbol)], counted[symbol.name] = number(size), size
    results = {name: values[buffer] for name, buffer in network.outputs.items()}
    for name, count in rules.ranks:
        shape = results[name].shape
        results[name] = results[name].reshape(shape[len(shape) - counted[count] :])
    return results
