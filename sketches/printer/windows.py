"""Printing a sliding window over an image whose sizes are symbols.

Finding a pixel then takes divisions at run time, and each tap several comparisons with sizes. In a
small product that is as much work as the sum. So the divisions share a reciprocal, and the
comparisons are made once, ahead of the loop and of the PDL wait.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from functools import cached_property, partial
from typing import TypeGuard

from ansorlite.ir.expr import TRUE, Expr, NotNegative, all_of, conjuncts, not_negative
from ansorlite.ir.index import Atom, Axis, Div, Ix, Mod, bounds, ceiling, highest
from ansorlite.ir.node import Node, free, replace_nodes, walk
from ansorlite.sketches.blocks import Lane, Loop, Read, lanes_of
from ansorlite.sketches.printer.scopes import Value
from ansorlite.sketches.printer.values import ValuePrinter

_FEWEST_CONDITIONS = 3
_MOST_BITS = 16  # Half of a word: a pipelined loop also shifts for some steps past its end.
_FRACTION_BITS = 30  # Of a reciprocal. A quotient is exact if operand times divisor fits in them.

#: The conditions on one lane, by the digit of a loop's step that moves them: a tap's row, say.
Edges = dict[Atom, list[NotNegative]]


class WindowPrinter(ValuePrinter):
    @cached_property
    def _loop_steps(self) -> set[Axis]:
        return {node.step for node in self.nodes if isinstance(node, Loop)}

    @cached_property
    def _looping_reads(self) -> list[Read]:
        return [x for x in self.nodes if _is_direct(x) and len(x.free & self._loop_steps) == 1]

    @cached_property
    def _divisions(self) -> list[Div | Mod]:
        """Those of a block by a size, which loops or masks need and no loop changes."""
        if not self.nest.definition.symbols or self.index_type != "int32":
            return []
        masks = (node.mask for node in self.nodes if _is_direct(node))
        return [
            node
            for node in walk(*self._looping_reads, *masks)
            if isinstance(node, Div | Mod) and not isinstance(node.divisor, int)
            if lanes_of(node) and not free(node.divisor) and self._is_outside_loops(node)
        ]

    def _locate_pixels(self) -> None:
        """Print what windows need of the sizes alone, and where their loops begin to read."""
        for division in self._divisions:
            self.index(division.index)
        for read in self._looping_reads if self._divisions else ():
            if all(map(self._is_outside_loops, read.free - self._loop_steps)):
                self._first_pointers(read, lambda atom: not self._is_outside_loops(atom))
                for edges in self._edges_in(read.mask):
                    self._outside_bits(edges)

    def _is_outside_loops(self, node: Node) -> bool:
        fixed = self.lowered.program, self.lowered.part, *self.tile_numbers
        return all(isinstance(axis, Lane) or axis in fixed for axis in node.free)

    def _atom(self, atom: Atom) -> Value:
        """One reciprocal serves all the lanes, where a division takes twenty instructions."""
        if not isinstance(atom, Div | Mod) or atom not in self._divisions or not _is_small(atom):
            return super()._atom(atom)
        operand, divisor = self.index(atom.operand), self.index(atom.divisor).tight
        if isinstance(atom, Mod):
            quotient = Div(atom.operand, atom.divisor)
            whole = self._once(quotient, partial(self._quotient, quotient))
            rest = Value(f"{operand.text} - {whole.text} * {divisor}", operand.lanes)
            return self.scopes.assign("remainder", rest)
        return self._quotient(atom)

    def _quotient(self, division: Div) -> Value:
        def reciprocal() -> Value:
            text = f"{2**_FRACTION_BITS - 1} // {self.index(division.divisor).tight} + 1"
            return self.scopes.assign("reciprocal", Value(f"tl.cast({text}, tl.uint32)"))

        assert isinstance(division.divisor, Node)
        factor = self._once(division.divisor, reciprocal, "reciprocal").text
        operand = self.index(division.operand)
        wide = f"{operand.tight}.to(tl.uint32).to(tl.uint64)"
        text = f"({wide} * {factor} >> {_FRACTION_BITS}).to(tl.int32)"
        return self.scopes.assign("quotient", Value(text, operand.lanes))

    def _mask(self, mask: Expr, lanes: tuple[Lane, ...]) -> str:
        """A window's conditions become one test of bits."""
        tests, rest = [], conjuncts(mask)
        for edges in self._edges_in(mask):
            bits = self._outside_bits(edges)
            shifts = (self.index(digit.index + first) for digit, first in _first_bits(edges))
            tap = " | ".join(f"1 << {shift.tight}" for shift in shifts)
            test = Value(f"({bits.text} & ({tap})) == 0", bits.lanes, "bool", loose=True)
            tests.append(test.over(lanes).tight)
            rest = [x for x in rest if not _follows(x, edges)]
        if not tests:
            return super()._mask(mask, lanes)
        return " & ".join([*tests, f"({super()._mask(all_of(rest), lanes)})"] if rest else tests)

    def _edges_in(self, mask: Expr) -> list[Edges]:
        by_lane: dict[tuple[Lane, ...], Edges] = defaultdict(lambda: defaultdict(list))
        for condition in conjuncts(mask) if self._divisions else ():
            if not isinstance(condition, NotNegative) or _has_reads(condition):
                continue
            parts = walk(condition, stop=self._is_digit)
            digits = [x for x in parts if isinstance(x, Atom) and self._is_digit(x)]
            if len(digits) == len(lanes := lanes_of(condition)) == 1:
                by_lane[lanes][digits[0]].append(condition)
        return [
            edges
            for edges in by_lane.values()
            if sum(map(len, edges.values())) >= _FEWEST_CONDITIONS
            if sum(highest(digit.index) + 1 for digit in edges) <= _MOST_BITS
        ]

    def _is_digit(self, node: Node) -> bool:
        """Whether it is a number that follows from a loop's step, and is the same on all lanes."""
        own = node.free - {self.lowered.part}
        return isinstance(node, Axis | Div | Mod) and bool(own) and own <= self._loop_steps

    def _outside_bits(self, edges: Edges) -> Value:
        """For each lane, a bit for each value of each digit, set if that leaves the image."""
        tests = {
            1 << first + value: _open_conditions(edges[digit], digit, value)
            for digit, first in _first_bits(edges)
            for value in range(highest(digit.index) + 1)
        }
        tests = {bit: test for bit, test in tests.items() if test is not TRUE}
        lanes = lanes_of(*tests.values())
        with self.scopes.at(max(map(self.scopes.home, tests.values()), default=0)):
            if (key := tuple(tests.items())) not in self.scopes.known:
                bits = [f"tl.where({self._mask(x, lanes)}, 0, {bit})" for bit, x in tests.items()]
                every = Value(" | ".join(bits) or "0", lanes)
                self.scopes.known[key] = self.scopes.assign("outside", every)
            result: Value = self.scopes.known[key]
            return result


def _first_bits(edges: Edges) -> list[tuple[Atom, int]]:
    counts = [highest(digit.index) + 1 for digit in edges]
    return [(digit, sum(counts[:number])) for number, digit in enumerate(edges)]


def _open_conditions(conditions: list[NotNegative], digit: Atom, value: int) -> Expr:
    """Those that may fail at this value of the digit."""
    indices = (replace_nodes(x.index, {digit: value}) for x in conditions)
    return all_of([not_negative(index) for index in indices if highest(ceiling(-index)) > 0])


def _follows(condition: Expr, edges: Edges) -> bool:
    """Whether it is one of the edges, or says that `row * width + column` is not negative."""
    if not isinstance(condition, NotNegative):
        return False
    every = [(digit, edge.index) for digit, own in edges.items() for edge in own]
    for (digit, row), (_, column) in itertools.product(every, repeat=2):
        rest = condition.index - column
        width = replace_nodes(rest, {digit: 1}) - replace_nodes(rest, {digit: 0})
        if not free(width) and bounds(width)[0] >= 0 and row * width + column == condition.index:
            return True
    return False


def _is_small(division: Div | Mod) -> bool:
    least, most = bounds(division.divisor)
    return least > 0 and highest(division.operand) * most < 2**_FRACTION_BITS


def _has_reads(*roots: Node | Ix) -> bool:
    return any(isinstance(node, Read) for node in walk(*roots))


def _is_direct(node: Node) -> TypeGuard[Read]:
    """Whether it reads at a place that depends on no tensor."""
    return isinstance(node, Read) and not _has_reads(node.offset, node.mask)
