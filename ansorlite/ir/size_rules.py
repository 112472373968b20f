"""What a network says of its symbols, beyond the ranges of its inputs' dimensions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ansorlite.ir import extents, serial
from ansorlite.ir.extents import Sizes
from ansorlite.ir.index import Ix, Symbol, evaluate, symbols_in
from ansorlite.ir.size_tables import tabulate

#: Begins the name of an input or output that the user never sees.
HIDDEN = "\0"
#: Seeds lie below this prime. Checks use one that never changes.
SEEDS, CHECKED_SEED = 2**31 - 1, 1

#: The buffer of each value that a loop carries, before a pass and after it. Passes are made for as
#: long as the first is true.
Loop = tuple[tuple[str, str], ...]

_POWERS = 2 ** np.arange(8, 41)
#: The changes to one size that the search for valid sizes tries, the smallest first.
_MOVES = np.outer(np.concatenate([np.arange(1, 256), _POWERS]), [-1, 1]).ravel()
_MOST_MOVES = 64


@dataclass(frozen=True)
class SizeRules:
    #: Each must be 0 or more at every call.
    guards: tuple[Ix, ...] = ()
    #: Symbols that are no dimension, each with the name of the input whose one element it is.
    readings: tuple[tuple[Symbol, str], ...] = ()
    #: For each branch, what is 0 or more where it is taken. Its calls' buckets say the same.
    branches: tuple[tuple[Ix, ...], ...] = ()
    #: Symbols that kernels compute, each with its buffer. See `phases.py`.
    counts: tuple[tuple[Symbol, str], ...] = ()
    loops: tuple[Loop, ...] = ()
    #: The buffer that holds the seed of random operators.
    seed: str | None = None
    #: Each output whose rank differs between branches, and the count that is its rank. Its buffer
    #: has the highest rank, with ones in front.
    ranks: tuple[tuple[str, str], ...] = ()
    #: Each size that attention takes as the total length, with its past and its new tokens. Data
    #: decide whether those fit, so no guard says it.
    totals: tuple[tuple[Ix, Ix, Ix], ...] = ()

    @property
    def has_phases(self) -> bool:
        """Whether the host has a part in a run, beyond launching it."""
        return bool(self.counts or self.loops or self.seed)

    @property
    def unless_written(self) -> dict[str, int]:
        """The value of each count and loop condition, by its buffer, on a branch that skips it."""
        counts = {name: symbol.low for symbol, name in self.counts}
        return counts | {loop[0][0]: 0 for loop in self.loops}

    def allows(self, sizes: Sizes) -> bool:
        return all(evaluate(guard, sizes) >= 0 for guard in self.guards)

    def nearest(self, symbols: Sequence[Symbol], sizes: Sizes) -> dict[str, int] | None:
        """These sizes if the guards allow them, or else some nearby that they do."""
        if self.allows(sizes):
            return dict(sizes)
        found = self.on_each_branch(symbols, sizes)
        return min(found, key=lambda other: _distance(sizes, other), default=None)

    def on_each_branch(self, symbols: Sequence[Symbol], sizes: Sizes) -> list[dict[str, int]]:
        """For each branch, sizes near these at which it is taken."""
        found = (satisfy((*self.guards, *own), symbols, sizes) for own in self.branches or [()])
        return [each for each in found if each is not None]

    def highest(self, symbols: Sequence[Symbol]) -> dict[str, int]:
        """The highest sizes that the guards allow."""
        top = extents.highest_sizes(symbols)
        return self.nearest(symbols, top) or top

    def probes(self, symbols: Sequence[Symbol]) -> list[dict[str, int]]:
        """Allowed sizes that are spread over the ranges and every branch, the highest first."""
        read = {symbol.name: symbol.high for symbol, _ in self.readings if symbol.high == 1}
        spread = extents.probes([symbol for symbol in symbols if symbol.name not in read])
        found = [self.highest(symbols)]
        for sizes in spread:
            found += self.on_each_branch(symbols, {s.name: (sizes | read)[s.name] for s in symbols})
        return list({tuple(sizes.items()): sizes for sizes in found}.values())

    def with_readings(self, inputs: Mapping[str, Any], sizes: Sizes) -> dict[str, Any]:
        """These arrays, changed so that each reading finds its value in `sizes`."""
        read = {name: np.full_like(inputs[name], sizes[s.name]) for s, name in self.readings}
        return {**inputs, **read}

    def to_json(self) -> dict[str, Any]:
        read, counted = (tuple(s for s, _ in each) for each in (self.readings, self.counts))
        inputs = [name for _, name in self.readings]
        data: dict[str, Any] = {
            "table": serial.encode([], self.guards, read, self.branches),
            "inputs": inputs,
        }
        data |= {"totals": serial.encode([], *self.totals)} if self.totals else {}
        phases: dict[str, Any] = {
            "counts": serial.encode([], *counted),
            "buffers": [x for _, x in self.counts],
        }
        phases |= {"ranks": self.ranks} if self.ranks else {}
        more = {"phases": phases | {"loops": self.loops, "seed": self.seed}}
        return data | more if self.has_phases else data

    @staticmethod
    def from_json(data: dict[str, Any]) -> SizeRules:
        guards, read, branches = serial.decode(data["table"])
        rules = SizeRules(guards, tuple(zip(read, map(str, data["inputs"]), strict=True)), branches)
        if "totals" in data:
            rules = replace(rules, totals=tuple(serial.decode(data["totals"])))
        if (phases := data.get("phases")) is None:
            return rules
        counted = zip(serial.decode(phases["counts"]), map(str, phases["buffers"]), strict=True)
        loops = (tuple((str(a), str(b)) for a, b in loop) for loop in phases["loops"])
        rules = replace(rules, ranks=tuple((str(y), str(n)) for y, n in phases.get("ranks", ())))
        return replace(rules, counts=tuple(counted), loops=tuple(loops), seed=phases["seed"])


NO_RULES = SizeRules()


def satisfy(
    conditions: Sequence[Ix], symbols: Sequence[Symbol], start: Sizes
) -> dict[str, int] | None:
    """Sizes near `start` at which no condition is negative, found by changing one at a time."""
    sizes, used = dict(start), {symbol.name for symbol in symbols_in(*conditions)}

    def shortfall(at: Mapping[str, Any]) -> Any:
        return sum(np.maximum(-tabulate(condition, at), 0) for condition in conditions)

    for _ in range(_MOST_MOVES):
        if not (left := shortfall(sizes)):
            return sizes
        moves = []
        for symbol in (symbol for symbol in symbols if symbol.name in used):
            values = np.clip(sizes[symbol.name] + _MOVES, symbol.low, symbol.high)
            missing = shortfall(sizes | {symbol.name: values})
            moved = sizes | {symbol.name: int(values[missing.argmin()])}
            moves.append((missing.min(), _distance(start, moved), moved))
        if not moves or (best := min(moves, key=lambda move: move[:2]))[0] >= left:
            break
        sizes = best[2]
    return None


def _distance(a: Sizes, b: Sizes) -> float:
    return sum(abs(a[name] - b[name]) / (a[name] + 1) for name in a)
