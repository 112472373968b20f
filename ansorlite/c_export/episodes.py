"""The sizes of an export's stored calls. If no GPU has checked the kernels, they reach each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from ansorlite.errors import Error
from ansorlite.ir.extents import Sizes, modest_size
from ansorlite.ir.index import Ix, Symbol, evaluate, lone_atom, symbols_in, with_symbols
from ansorlite.ir.size_rules import satisfy
from ansorlite.plan.dispatch import room_guards
from ansorlite.runtime.archive import Package
from ansorlite.runtime.tensors import concrete

_MOST_CALLS, _MOST_ELEMENTS = 256, 1 << 27
ADVICE = "save the model, load it on its GPU, and export it there"

#: The sizes of calls that follow one another, from an empty state.
Episode = Sequence[Sizes]


class Episodes:
    """Chooses the sizes of the stored calls."""

    def __init__(self, package: Package) -> None:
        plan = self._plan = package.plan
        self._is_checked, self._has_state = package.checked_on is not None, bool(package.state)
        self._guards = (*plan.size_rules.guards, *(guard for _, guard in room_guards(plan)))
        #: The shape after a call of each state that has a growing dimension, by its symbol.
        self._growing: dict[str, tuple[str, int]] = {}
        #: The symbols that stay as the first call of an episode set them.
        self._held: set[str] = set()
        for pair in package.state:
            shape = plan.buffers[plan.inputs[pair.input]].shape
            for axis, (dim, symbol) in enumerate(
                zip(pair.dims, map(lone_atom, shape), strict=True)
            ):
                if isinstance(symbol, Symbol) and dim.follows:
                    self._held.add(symbol.name)
                elif isinstance(symbol, Symbol):
                    if symbol.low > 0:
                        raise Error(
                            f"in C the state {pair.input!r} starts empty and cannot be assigned, "
                            f"so give {symbol.name!r} a range from 0"
                        )
                    self._growing[symbol.name] = plan.outputs[pair.output], axis
        #: What each mask's length must be for a call to make sense, where no guard says.
        self._totals: dict[Symbol, Ix] = {}
        # On some branches, the past or the new tokens may be a mere number.
        for total, past, new in sorted(plan.size_rules.totals, key=lambda x: -len(symbols_in(x))):
            self._tie_total(total, past, new)

    def _tie_total(self, total: Ix, past: Ix, new: Ix) -> None:
        """A cache of a fixed size is a buffer, and any mask that covers the new tokens fits it."""
        symbol, length = lone_atom(total), new if isinstance(past, int) else past + new
        if not isinstance(symbol, Symbol) or symbol in (*self._totals, *symbols_in(past, new)):
            return
        self._totals[symbol] = length
        grows = any(x.name in self._growing for x in symbols_in(past))
        self._guards += (total - length, length - total) if grows else (total - new,)

    def _with_totals(self, sizes: Sizes) -> Sizes:
        return {**sizes, **{x.name: evaluate(n, sizes) for x, n in self._totals.items()}}

    def _solve(self, conditions: Sequence[Ix], start: Sizes) -> Sizes | None:
        """Sizes that the network takes, at which no condition is negative."""
        every, symbols = [*self._guards, *conditions], self._plan.symbols
        ends = [end for x in self._totals for end in (x.index - x.low, x.high - x.index)]
        tied = satisfy([with_symbols(x, self._totals) for x in every + ends], symbols, start)
        return satisfy(every, symbols, start) if tied is None else self._with_totals(tied)

    def _steps_from(self, last: Sizes, kept: Sizes) -> list[Sizes]:
        """The calls that the network takes, among some that have the sizes `kept`."""
        return [
            sizes
            for sizes in (self._with_totals({**x, **kept}) for x in (last, *self._probes))
            if all(x.low <= sizes[x.name] <= x.high for x in self._plan.symbols)
            and all(evaluate(guard, sizes) >= 0 for guard in self._guards)
        ]

    @cached_property
    def _probes(self) -> Sequence[Sizes]:
        return self._plan.size_rules.probes(self._plan.symbols)

    def choose(self) -> list[Episode]:
        plan, symbols = self._plan, self._plan.symbols
        modest = {x.name: min(modest_size(x.low, x.high), max(x.low, 7)) for x in symbols}
        if self._is_checked:
            empty = [-x.index for x in symbols if x.name in self._growing]
            first = self._solve(empty, modest)
            return [[first]] if first is not None else []
        episodes: list[Episode] = []
        reached, tried = set[str](), set[object]()
        for launch in plan.launches:
            if launch.spec.digest in reached or launch.bucket in tried:
                continue
            tried.add(launch.bucket)
            inside = [x for s, value in launch.bucket for x in (value - s.low, s.high - value)]
            if (sizes := self._solve(inside, modest)) is not None:
                episodes.append(episode := self._leading_to(sizes))
                reached |= {x.spec.digest for s in episode for x in plan.launches if x.runs_at(s)}
        episodes = [[*x, *self._reading_state(x[-1])] for x in episodes or [[modest]]]
        ends = [plan.buffers[x].shape for x in (*plan.inputs.values(), *plan.outputs.values())]
        calls = [sizes for episode in episodes for sizes in episode]
        elements = sum(math.prod(concrete(shape, sizes)) for sizes in calls for shape in ends)
        if len(calls) > _MOST_CALLS or elements > _MOST_ELEMENTS:
            raise Error(f"no GPU has checked its kernels, and their answers are too many: {ADVICE}")
        return episodes

    def _leading_to(self, last: Sizes) -> Episode:
        """Calls that let the state grow to the sizes of the last one, by the largest steps."""
        held, goal = dict.fromkeys(self._growing, 0), {name: last[name] for name in self._growing}
        episode: list[Sizes] = []
        while held != goal:
            kept = held | {name: last[name] for name in self._held}
            steps = [
                (after, sizes)
                for sizes in self._steps_from(last, kept)
                if (after := self._after(sizes)) != held
                and all(after[name] <= goal[name] for name in goal)
            ]
            if not steps or len(episode) > _MOST_CALLS:
                sizes = self._with_totals({**last, **held})
                if episode or all(evaluate(guard, sizes) >= 0 for guard in self._guards):
                    return [*episode, sizes]
                raise Error(f"no GPU has checked its kernels, nor can stored calls: {ADVICE}")
            held, sizes = max(steps, key=lambda step: sum(step[0].values()))
            episode.append(sizes)
        return [*episode, last]

    def _reading_state(self, last: Sizes) -> Episode:
        """One more small call, if there can be one. Only it shows what the last left as state."""
        rules = self._plan.size_rules
        if not self._has_state or (self._growing and rules.counts):
            return []
        legal = self._steps_from(last, self._after(last) | {x: last[x] for x in self._held})
        flags = [symbol.name for symbol, _ in rules.readings if symbol.high == 1]
        # A flag that is not set, such as `use_cache_branch`, leaves the state unread.
        return sorted(legal, key=lambda x: (-sum(x[name] for name in flags), sum(x.values())))[:1]

    def _after(self, sizes: Sizes) -> dict[str, int]:
        shapes = {
            y: concrete(self._plan.buffers[y].shape, sizes) for y, _ in self._growing.values()
        }
        return {
            name: shapes[y][axis] if all(shapes[y]) else sizes[name]
            for name, (y, axis) in self._growing.items()
        }
