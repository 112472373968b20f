"""What a model with open dimensions compiles when it meets new shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from weakref import WeakValueDictionary

from ansorlite.compiler.network import Network
from ansorlite.errors import Error
from ansorlite.frontend import source
from ansorlite.ir.index import Shape
from ansorlite.ir.size_rules import SizeRules, satisfy
from ansorlite.runtime.executables import Executable, Shapes
from ansorlite.runtime.sizes import symbol_sizes


class Specializer:
    """A dimension is compiled for its one size until it changes, and from then on for ranges."""

    def __init__(self, network: Network, compile_one: Callable[[Network], Executable]) -> None:
        self._network, self._compile = network, compile_one
        self._made: WeakValueDictionary[object, Executable] = WeakValueDictionary()
        #: What each network with ranges takes. None if it cannot be imported for them.
        self._takes: dict[object, tuple[Mapping[str, Shape], SizeRules] | None] = {}
        self._first: dict[str, int] = {}
        self._changed: set[str] = set()

    def __call__(self, shapes: Shapes) -> Executable:
        chosen = next(each for each in self._choices(shapes) if self._serves(each, shapes))
        known = self._made.get(key := _key(chosen))
        return self._made.setdefault(key, known or self._compile(chosen))

    def _choices(self, shapes: Shapes) -> Iterator[Network]:
        """From the most general to one that has no ranges."""
        network = self._network
        if network.is_open:
            sizes = source.sizes_from(network.ports, shapes, network.ranges)
            derived = [x for x in sizes if source.has_range(x, network.ranges) or _is_sum(x, sizes)]
            sizes = {x: n for x, n in sizes.items() if x not in derived}
            self._changed |= {x for x, n in sizes.items() if self._first.setdefault(x, n) != n}
            if self._changed:
                ranges = {x: _octave(n) if x in self._changed else (n, n) for x, n in sizes.items()}
                yield replace(network, ranges={**ranges, **network.ranges}).with_open_sizes(shapes)
            yield network.with_open_sizes(shapes)
        yield network.with_all_sizes(shapes)

    def _serves(self, network: Network, shapes: Shapes) -> bool:
        if not network.has_ranges:
            return True
        if (key := _key(network)) not in self._takes:
            found = network.imported
            self._takes[key] = None if isinstance(found, Error) else (found.shapes, found.rules)
        if (takes := self._takes[key]) is None:
            return False
        declared, rules = takes
        try:
            sizes = symbol_sizes(declared, shapes)
        except Error:
            return False
        read = [symbol for symbol, _ in (*rules.readings, *rules.counts)]
        return satisfy(rules.guards, read, sizes | {s.name: s.low for s in read}) is not None


def _is_sum(name: str, sizes: Mapping[str, int]) -> bool:
    """Whether a dimension is the sum of others, as its name says."""
    parts = source.summands(name)
    is_known = len(parts) > 1 and all(isinstance(part, int) or part in sizes for part in parts)
    return is_known and source.size_of_sum(name, sizes) == sizes[name]


def _key(network: Network) -> object:
    dims = source.open_dimensions(network.ports)
    return tuple(network.ports), tuple(map(network.ranges.get, dims))


def _octave(size: int) -> source.Range:
    """Memory is reserved for the top of a range, so it ends at the next power of two.

    0 and 1 stay alone: a graph may squeeze or broadcast such a dimension.
    """
    high = max(1 << (size - 1).bit_length(), 4)
    return (size, size) if size < 2 else (2 if high == 4 else high // 2 + 1, high)
