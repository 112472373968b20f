"""Printing where things are: parameters, indices, pointers, masks and loops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ansorlite.ir.expr import FALSE, Expr, Loaded, conjuncts, less
from ansorlite.ir.index import (
    Atom,
    Axis,
    Div,
    Index,
    Ix,
    Mod,
    Product,
    Symbol,
    affine,
    bounds,
    constant_part,
    signed_sum,
    terms,
)
from ansorlite.ir.node import Node
from ansorlite.ir.tensor import Tensor
from ansorlite.sketches.blocks import (
    Lane,
    Read,
    lanes_of,
)
from ansorlite.sketches.lowering import Lowered, lane_of
from ansorlite.sketches.printer.parameters import Parameters
from ansorlite.sketches.printer.scopes import Scopes, Value
from ansorlite.sketches.tma import TmaCopy


def shape_of(lanes: tuple[Lane, ...]) -> str:
    return str([lane.extent for lane in lanes])


def index_type_of(members: Sequence[Lowered]) -> str:
    reach = (
        abs(node.offset) + sum(abs(c) * atom.bounds[1] for atom, c in node.terms)
        for lowered in members
        for node in lowered.nodes
        if isinstance(node, Index)
    )
    return "int64" if max(reach, default=0) >= 2**31 else "int32"


class Share(NamedTuple):
    """Where one sibling's programs, arrival counters and partial results start."""

    program: Ix = 0
    counter: int = 0
    partial: int = 0


class AddressPrinter:
    def __init__(
        self, lowered: Lowered, scopes: Scopes, parameters: Parameters, share: Share
    ) -> None:
        self.lowered, self.nest, self.nodes = lowered, lowered.nest, lowered.nodes
        self.scopes, self.parameters, self.share = scopes, parameters, share
        self.writes, self.index_type = lowered.partials + lowered.writes, parameters.index_type
        self.uses = Counter(part for node in self.nodes for part in node.parts)
        self.uses.update(write.value for write in self.writes)
        self.scratch = [write.place.tensor for write in lowered.partials]
        self.tile_numbers = dict(lowered.grid.values())
        self.tile_of = {lane_of(tile): number for tile, (number, _) in lowered.grid.items()}

    def value(self, node: Expr) -> Value:
        """Indices and masks may be made from values."""
        raise NotImplementedError

    @contextmanager
    def _loop(self, step: Axis, stop: Ix | None = None, first: Ix = 0) -> Iterator[None]:
        name, end = self.scopes.name(step.name), self.index(step.extent).text
        if stop is not None:
            fits = less(step.extent, stop) is FALSE
            end = self.index(stop).text if fits else f"tl.minimum({self.index(stop).text}, {end})"
        span = end if first == 0 else f"{self.index(first).text}, {end}"
        with self.scopes.loop(f"for {name} in range({span}):", step):
            self.scopes.known[step] = self._widened_index(name)
            yield

    def _filling(self, value: Value, lanes: tuple[Lane, ...]) -> Value:
        """A value with all of these dimensions at their full size."""
        if value.lanes == lanes:
            return value
        text = f"tl.broadcast_to({value.over(lanes).text}, {shape_of(lanes)})"
        return Value(text, lanes, value.dtype)

    def _pointer(self, tensor: Tensor) -> str:
        if tensor not in self.scratch:
            return self.parameters.pointer(tensor)
        start = self.parameters.scratch("partials", "float32")
        before = sum(t.size for t in self.scratch[: self.scratch.index(tensor)])
        before += self.share.partial
        return f"{start} + {self.index(before).tight}" if before else start

    # Indices.

    def _once(self, node: Node, make: Callable[[], Any], purpose: str = "") -> Any:
        """Compute something in the outermost scope that can, unless it is known there."""
        key = (node, purpose) if purpose else node
        with self.scopes.at(self.scopes.home(node)):
            if key not in self.scopes.known:
                self.scopes.known[key] = make()
            return self.scopes.known[key]

    def _widened_index(self, text: str, lanes: tuple[Lane, ...] = ()) -> Value:
        return Value(text if self.index_type == "int32" else f"tl.cast({text}, tl.int64)", lanes)

    def index(self, index: Ix) -> Value:
        """Terms on the same lanes are added up before they are broadcast."""
        steps, lanes = terms(index), lanes_of(index)
        groups: dict[tuple[Lane, ...], list[tuple[str, int]]] = {}
        for lane in lanes:
            number = self.tile_of.get(lane)
            if number and lane in steps and steps.get(number) == steps[lane] * lane.extent:
                del steps[number]
                groups[lane,] = [(self._positions(lane, number).text, steps.pop(lane))]
        for atom, coefficient in steps.items():
            value: Value = self._once(atom, lambda atom=atom: self._atom(atom))  # type: ignore[misc]
            groups.setdefault(value.lanes, []).append((value.text, coefficient))
        pieces: list[tuple[str, int]] = []
        for own, group in sorted(groups.items(), key=lambda item: [lane.rank for lane in item[0]]):
            if len(group) == 1 or own in ((), lanes):
                pieces += [(Value(text, own).over(lanes).text, c) for text, c in group]
            else:
                pieces.append((Value(signed_sum(group), own, loose=True).over(lanes).text, 1))
        text = signed_sum(pieces, constant_part(index))
        return Value(text, lanes, self.index_type, loose=" " in text or text[0] == "-")

    def _positions(self, lane: Lane, number: Axis) -> Value:
        def make() -> Value:
            start = self.index(number.index * lane.extent).text
            return self.scopes.assign(lane.name, Value(f"{start} + tl.arange(0, {lane.extent})"))

        result: Value = self._once(number, make, "positions")
        return result

    def _atom(self, atom: Atom) -> Value:
        assign = self.scopes.assign
        match atom:
            case Lane(name, extent):
                number = self.tile_of.get(atom)
                role = f"{name}_lane" if number is not None and number.extent != 1 else name
                return assign(role, self._widened_index(f"tl.arange(0, {extent})", (atom,)))
            case Axis() if atom in self.tile_numbers:
                return assign(atom.name, self.index(self.tile_numbers[atom]))
            case Axis(name):
                dimension = (self.lowered.program, self.lowered.part).index(atom)
                text = f"tl.program_id({dimension})"
                if dimension == 0 and self.share.program != 0:
                    text += f" - {self.index(self.share.program).tight}"
                return assign(name, self._widened_index(text))
            case Symbol():
                return Value(self.parameters.size(atom))
            case Product(factors):
                lanes = lanes_of(atom)
                texts = (self.index(factor.index).over(lanes).tight for factor in factors)
                return (
                    Value(" * ".join(texts), lanes)
                    if not lanes
                    else assign("product", Value(" * ".join(texts), lanes))
                )
            case Div(operand, divisor) | Mod(operand, divisor):
                a, b = self.index(operand), self.index(divisor)
                sign, word = ("//", "div") if isinstance(atom, Div) else ("%", "mod")
                lanes = lanes_of(*a.lanes, *b.lanes)  # Each step of a loop may have its own size.
                value = Value(f"{a.over(lanes).tight} {sign} {b.over(lanes).tight}", lanes)
                if not lanes and atom.free <= {self.lowered.program}:
                    return Value(f"({value.text})")
                stem = a.text.split("_")[0] if a.text.isidentifier() else "index"
                return assign(f"{stem}_{word}{divisor if isinstance(divisor, int) else ''}", value)
            case Loaded(loaded, extent):
                given, end = self.value(loaded), self.index(extent - 1)
                lanes = lanes_of(*given.lanes, *end.lanes)
                given, last = given.over(lanes), end.over(lanes).text
                last = last if bounds(extent)[0] else f"tl.maximum({last}, 0)"
                text = f"tl.minimum(tl.maximum({given.text}, 0), {last}).to(tl.{self.index_type})"
                return assign("index", Value(text, lanes))
        raise AssertionError(atom)

    def _address(self, read: Read, lanes: tuple[Lane, ...]) -> str:
        """Pointers over all the lanes. What does not change in this loop is added up before it."""
        depth = self.scopes.depth
        first = self._first_pointers(read, lambda atom: 0 < depth == self.scopes.home(atom))
        return self._filling(self._offset_by(*first), lanes).text

    def _first_pointers(self, read: Read, moves: Callable[[Atom], bool]) -> tuple[Value, Ix]:
        """Pointers that a loop does not change, and the offset that is left to add to them."""
        moving = affine({atom: c for atom, c in terms(read.offset).items() if moves(atom)})
        fixed, start = read.offset - moving, Value(self._pointer(read.tensor))
        if moving == 0 or not isinstance(fixed, Index):
            return start, read.offset
        role = f"{read.tensor.name}_ptrs"
        first = self._once(
            fixed, lambda: self.scopes.assign(role, self._offset_by(start, fixed)), role
        )
        return first, moving

    def _offset_by(self, base: Value, offset: Ix) -> Value:
        if offset == 0:
            return base
        step, both = self.index(offset), lanes_of(offset, *base.lanes)
        return Value(f"{base.over(both).text} + {step.over(both).tight}", both, loose=True)

    def _copied_in(self, transfer: TmaCopy) -> Value:
        lanes = lanes_of(transfer)
        text = f"{self.parameters.descriptor(transfer)}.load({self._corner(transfer)})"
        if len(transfer.corner) > 2:
            text += f".reshape({shape_of(transfer.lanes)})"
        return Value(text + ".T" * (transfer.lanes != lanes), lanes, transfer.dtype)

    def _corner(self, transfer: TmaCopy) -> str:
        texts = [self.index(start).text for start in transfer.corner]
        if self.index_type != "int32":
            texts = [f"tl.cast({text}, tl.int32)" for text in texts]
        return f"[{', '.join(texts)}]"

    def _mask(self, mask: Expr, lanes: tuple[Lane, ...]) -> str:
        groups: dict[tuple[Lane, ...], list[Value]] = {}
        for condition in conjuncts(mask):
            value = self.value(condition)
            groups.setdefault(value.lanes, []).append(value)
        joined = []
        for own, group in groups.items():
            both = Value(" & ".join(value.tight for value in group), own, "bool", loose=True)
            joined.append((group[0] if len(group) == 1 else both).over(lanes))
        return joined[0].text if len(joined) == 1 else " & ".join(value.tight for value in joined)
