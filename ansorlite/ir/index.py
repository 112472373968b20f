"""Index arithmetic: affine forms over axes, symbols, div and mod, with known bounds.

Every result is simplified, and a constant result is a plain `int`. Division rounds down. The
operand of a `Div` or `Mod` is never negative, so a language that truncates computes the same.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any, TypeAlias

from ansorlite.errors import Error
from ansorlite.ir.node import Node, Visit, rewriter, walk

Bounds = tuple[int, int]

#: The most `written_steps` in the indices of one read. A longer chain is cut by storing a result.
MAX_INDEX_STEPS = 32
_MOST_SHIFTED_FACTORS = 6


class Atom(Node):
    """A term that affine arithmetic does not look into."""

    @property
    def bounds(self) -> Bounds:
        """The lowest and highest values, both included."""
        raise NotImplementedError

    @cached_property
    def text(self) -> str:
        return str(self)

    @cached_property
    def index(self) -> Ix:
        low, high = self.bounds
        return low if low == high else Index(((self, 1),), 0)


@dataclass(frozen=True, eq=False)
class Symbol(Atom):
    """An extent that is known only when a kernel is launched."""

    name: str
    low: int
    high: int

    @property
    def bounds(self) -> Bounds:
        return self.low, self.high

    def __str__(self) -> str:
        return self.name


def plain_word(name: str) -> str:
    """A dimension's name as a symbol spells it: kernels and saved models take no other words."""
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


@dataclass(frozen=True, eq=False)
class Axis(Atom):
    """A variable that runs from 0 up to its extent."""

    name: str
    extent: Ix

    @cached_property
    def bounds(self) -> Bounds:
        return 0, max(highest(self.extent) - 1, 0)

    @cached_property
    def free(self) -> frozenset[Axis]:
        return frozenset((self,))

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Div(Atom):
    operand: Index
    divisor: Ix

    @cached_property
    def bounds(self) -> Bounds:
        (low, high), (least, most) = self.operand.bounds, bounds(self.divisor)
        return max(low, 0) // max(most, 1), high // max(least, 1)

    def rebuild(self, visit: Visit) -> Any:
        return visit(self.operand) // (visit(self.divisor) or 1)  # 0 is an empty tensor's stride.

    def __str__(self) -> str:
        return f"({parenthesize(self.operand)} // {parenthesize(self.divisor)})"


@dataclass(frozen=True, eq=False)
class Mod(Atom):
    operand: Index
    divisor: Ix

    @cached_property
    def bounds(self) -> Bounds:
        return 0, max(highest(self.divisor) - 1, 0)

    def rebuild(self, visit: Visit) -> Any:
        return visit(self.operand) % (visit(self.divisor) or 1)

    def __str__(self) -> str:
        return f"({parenthesize(self.operand)} % {parenthesize(self.divisor)})"


@dataclass(frozen=True, eq=False)
class Product(Atom):
    """Atoms multiplied together, as a symbolic stride makes them."""

    factors: tuple[Atom, ...]

    @cached_property
    def bounds(self) -> Bounds:
        lows, highs = zip(*(factor.bounds for factor in self.factors), strict=True)
        return math.prod(lows), math.prod(highs)

    def rebuild(self, visit: Visit) -> Any:
        return product(_as_index(visit(factor)) for factor in self.factors)

    def __str__(self) -> str:
        return " * ".join(map(str, self.factors))


@dataclass(frozen=True, eq=False)
class Index(Node):
    """`sum(atom * coefficient) + offset`. Every atom is non-negative."""

    terms: tuple[tuple[Atom, int], ...]
    offset: int

    @cached_property
    def bounds(self) -> Bounds:
        low = high = self.offset
        for atom, coefficient in self.terms:
            least, most = atom.bounds if coefficient > 0 else atom.bounds[::-1]
            low, high = low + least * coefficient, high + most * coefficient
        least, most = _bounds_of_polynomial(self) or (low, high)
        return max(low, least), min(high, most)

    def rebuild(self, visit: Visit) -> Any:
        scaled = ((_as_index(visit(atom)), coefficient) for atom, coefficient in self.terms)
        return _weighted_sum(scaled, self.offset)

    def __add__(self, other: Ix) -> Ix:
        if isinstance(other, int) and self.terms:
            return Index(self.terms, self.offset + other)
        if not isinstance(other, int | Index):
            return _on_values("add", self, other)
        return _weighted_sum(((self, 1), (other, 1)))

    def __sub__(self, other: Ix) -> Ix:
        return self + -other

    def __rsub__(self, other: int) -> Ix:
        return -self + other

    def __neg__(self) -> Ix:
        return self * -1

    def __mul__(self, other: Ix) -> Ix:
        if isinstance(other, int):
            if other == 0 or not self.terms:
                return self.offset * other
            return Index(tuple((atom, c * other) for atom, c in self.terms), self.offset * other)
        if not isinstance(other, Index):
            return _on_values("mul", self, other)
        pairs = [(_multiply(a, b), c * d) for a, c in self.terms for b, d in other.terms]
        cross = [(self, other.offset), (other, self.offset)]
        return _weighted_sum(pairs + cross, -self.offset * other.offset)

    def __truediv__(self, other: Any) -> Any:
        return _on_values("div", self, other)

    def __lt__(self, other: Any) -> Any:
        return _on_values("lt", self, other)

    def __le__(self, other: Any) -> Any:
        return _on_values("le", self, other)

    def __gt__(self, other: Any) -> Any:
        return _on_values("lt", other, self)

    def __ge__(self, other: Any) -> Any:
        return _on_values("le", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, divisor: Ix) -> Ix:
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: Ix) -> Ix:
        return _divide(self, divisor)[1]

    def __rfloordiv__(self, dividend: int) -> Ix:
        return _divide(Index((), dividend), self)[0]

    def __rmod__(self, dividend: int) -> Ix:
        return _divide(Index((), dividend), self)[1]

    def __str__(self) -> str:
        return signed_sum([(atom.text, c) for atom, c in self.terms], self.offset)

    __repr__ = __str__


Ix: TypeAlias = "int | Index"
Shape: TypeAlias = "tuple[Ix, ...]"


def _bounds_of_polynomial(index: Index) -> Bounds | None:
    """Tighter bounds for `(h - 2) * (w - 2)` and its like, whose terms pull in opposite directions.

    It is multiplied out around the lowest value of each atom, where such terms mostly cancel.
    """
    products = [atom for atom, _ in index.terms if isinstance(atom, Product)]
    if len({c > 0 for _, c in index.terms}) == 1 or all(
        f.free for p in products for f in p.factors
    ):
        return None
    shifted: dict[tuple[Atom, ...], int] = {(): index.offset}
    for atom, coefficient in index.terms:
        factors = _factors(atom)
        if len(factors) > _MOST_SHIFTED_FACTORS:
            return None
        for rising in itertools.product((True, False), repeat=len(factors)):
            lows = (factor.bounds[0] for factor, on in zip(factors, rising, strict=True) if not on)
            key = tuple(itertools.compress(factors, rising))
            shifted[key] = shifted.get(key, 0) + coefficient * math.prod(lows)
    start = shifted.pop(())
    ends = [c * math.prod(f.bounds[1] - f.bounds[0] for f in key) for key, c in shifted.items()]
    return start + sum(end for end in ends if end < 0), start + sum(end for end in ends if end > 0)


def _on_values(op: str, *operands: Any) -> Any:
    """What is not index arithmetic makes an expression."""
    from ansorlite.ir.expr import apply

    return apply(op, *operands)


def signed_sum(terms: Iterable[tuple[str, int]], offset: int = 0) -> str:
    """Write `a * 2 - b + 1`."""
    pieces = [(name if abs(c) == 1 else f"{name} * {abs(c)}", c) for name, c in terms]
    if offset or not pieces:
        pieces.append((str(abs(offset)), offset))
    text = " ".join(f"{'-' if sign < 0 else '+'} {piece}" for piece, sign in pieces)
    return text[2:] if text[0] == "+" else "-" + text[2:]


def parenthesize(index: Ix) -> str:
    """The index as text that can stand beside any operator."""
    atom = lone_atom(index)
    return str(index) if isinstance(index, int) or isinstance(atom, Axis | Symbol) else f"({index})"


def bounds(index: Ix) -> Bounds:
    return (index, index) if isinstance(index, int) else index.bounds


def highest(index: Ix) -> int:
    return bounds(index)[1]


def terms(index: Ix) -> dict[Atom, int]:
    return {} if isinstance(index, int) else dict(index.terms)


def constant_part(index: Ix) -> int:
    return index if isinstance(index, int) else index.offset


def lone_atom(index: Ix) -> Atom | None:
    """The atom that the index consists of, if it is nothing more."""
    if isinstance(index, Index) and len(index.terms) == 1 and not index.offset:
        atom, coefficient = index.terms[0]
        return atom if coefficient == 1 else None
    return None


def product(values: Iterable[Ix]) -> Ix:
    return reduce(operator.mul, values, 1)


def ceil_div(a: Ix, b: int) -> Ix:
    return (a + (b - 1)) // b


def indicator(index: Ix) -> Ix:
    """1 where `index >= 0`, and 0 elsewhere."""
    low, high = bounds(index)
    if low >= 0 or high < 0:
        return int(low >= 0)
    period = max(high + 1, -low)
    return (index + period) // period


def larger_of(a: Ix, b: Ix) -> Ix:
    """The larger of two sizes, as a size, even if which one that is depends on their symbols."""
    low, high = bounds(a - b)
    if low >= 0 or high <= 0:
        return a if low >= 0 else b
    ends = map(max, bounds(a), bounds(b))
    return with_bounds(b + (a - b) * indicator(a - b), *ends)


def smaller_of(a: Ix, b: Ix) -> Ix:
    low, high = bounds(a - b)
    if low >= 0 or high <= 0:
        return b if low >= 0 else a
    ends = map(min, bounds(a), bounds(b))
    return with_bounds(a - (a - b) * indicator(a - b), *ends)


def with_bounds(index: Ix, low: int, high: int) -> Ix:
    """An index that is known to lie in a range, written so that its bounds show it."""
    if isinstance(index, int) or (low <= index.bounds[0] and index.bounds[1] <= high):
        return index
    return (index - low) % (high - low + 1) + low


def strides(shape: Sequence[Ix]) -> Shape:
    steps = itertools.accumulate(reversed(shape), operator.mul, initial=1)
    return tuple(steps)[-2::-1] if shape else ()


def flatten(indices: Sequence[Ix], shape: Sequence[Ix]) -> Ix:
    """The row-major position of an element."""
    return _weighted_sum((i * s, 1) for i, s in zip(indices, strides(shape), strict=True))


def unflatten(position: Ix, shape: Sequence[Ix]) -> Shape:
    """The element at a row-major position. Past the end, the first long dimension overruns."""
    first = next((dim for dim, extent in enumerate(shape) if extent != 1), 0)
    return tuple(
        0 if extent in (0, 1) or stride == 0
        else position // stride if dim == first
        else position // stride % extent
        for dim, (extent, stride) in enumerate(zip(shape, strides(shape), strict=True))
    )  # fmt: skip


def evaluate(index: Ix, sizes: Mapping[str, int]) -> int:
    """The value of an extent, given the sizes of its symbols."""
    if isinstance(index, int):
        return index
    visit = rewriter(lambda node, _: sizes[node.name] if isinstance(node, Symbol) else None)
    return int(visit(index))


def with_symbols(index: Ix, values: Mapping[Symbol, Ix]) -> Ix:
    """An index with other values for some of its symbols. A divisor is kept above 0."""

    def rule(node: Any, visit: Visit) -> Any:
        if isinstance(node, Div | Mod) and isinstance(node.divisor, Index):
            operand, divisor = visit(node.operand), larger_of(visit(node.divisor), 1)
            return operand // divisor if isinstance(node, Div) else operand % divisor
        return values.get(node)

    result: Ix = rewriter(rule)(index)
    return result


def on_arrays(node: Node, visit: Visit) -> Any:
    """A step of index arithmetic on the numbers or arrays that `visit` gives; else None."""
    match node:
        case Index(terms, offset):
            return offset + sum(visit(atom) * coefficient for atom, coefficient in terms)
        case Div(operand, divisor):
            return visit(operand) // visit(divisor)
        case Mod(operand, divisor):
            return visit(operand) % visit(divisor)
        case Product(factors):
            return math.prod(map(visit, factors))
    return None


def symbols_in(*roots: Any) -> tuple[Symbol, ...]:
    found = (node for node in walk(*roots) if isinstance(node, Symbol))
    return tuple(sorted(found, key=str))


def written_steps(*roots: Any) -> int:
    """How many divisions and loaded values indices have, if each is written out at every use.

    A shuffle uses its index twice, so a chain of shuffles doubles this with each link.
    """
    steps: dict[Node, int] = {}
    for node in walk(*roots, stop=lambda node: isinstance(node, Axis)):
        if isinstance(node, Div | Mod):
            is_step = bool(node.free)  # Arithmetic on sizes alone is no part of a chain.
        else:
            is_step = isinstance(node, Atom) and not isinstance(node, Axis | Symbol | Product)
        steps[node] = is_step + sum(steps.get(part, 0) for part in node.parts)
    return max(steps.values(), default=0)


def affine(coefficients: Mapping[Atom, int], offset: int = 0) -> Ix:
    """The simplest index with these terms."""
    kept = {atom: c for atom, c in coefficients.items() if c}
    if len(kept) > 1 and (joined := _join_digits(kept, offset)) is not None:
        return joined
    if not kept:
        return offset
    return Index(tuple(sorted(kept.items(), key=lambda t: (-abs(t[1]), t[0].text))), offset)


def _as_index(value: Atom | Ix) -> Ix:
    return value.index if isinstance(value, Atom) else value


def _weighted_sum(scaled: Iterable[tuple[Ix, int]], offset: int = 0) -> Ix:
    coefficients: dict[Atom, int] = {}
    for index, weight in scaled:
        if isinstance(index, int):
            offset += index * weight
            continue
        offset += index.offset * weight
        for atom, coefficient in index.terms:
            coefficients[atom] = coefficients.get(atom, 0) + coefficient * weight
    return affine(coefficients, offset)


def _factors(atom: Atom) -> tuple[Atom, ...]:
    return atom.factors if isinstance(atom, Product) else (atom,)


def _multiply(a: Atom, b: Atom) -> Ix:
    return Product(tuple(sorted(_factors(a) + _factors(b), key=str))).index


def _join_digits(kept: dict[Atom, int], offset: int) -> Ix | None:
    """Undo one `a -> (a // d, a % d)`, where both digits stand at their proper weights."""
    for atom, weight in kept.items():
        if not isinstance(atom, Mod):
            continue
        operand, divisor = atom.operand, atom.divisor
        if not isinstance(divisor, int):
            if (joined := _join_by_symbols(kept, offset, atom)) is not None:
                return joined
            continue
        upper = operand // divisor
        wholes = [(upper, operand)] + [
            (upper % other.divisor, operand % (divisor * other.divisor))
            for other, c in kept.items()
            if isinstance(other, Mod) and isinstance(other.divisor, int) and c == weight * divisor
        ]
        for digit, whole in wholes:
            needed = terms(digit)
            if needed and all(kept.get(a) == c * weight * divisor for a, c in needed.items()):
                rest = {a: c for a, c in kept.items() if a is not atom and a not in needed}
                rest_offset = offset - constant_part(digit) * weight * divisor
                return affine(rest, rest_offset) + whole * weight
    return None


def _join_by_symbols(kept: dict[Atom, int], offset: int, lower: Mod) -> Ix | None:
    upper, weight = Div(lower.operand, lower.divisor).index * lower.divisor, kept[lower]
    needed = terms(upper)
    if not needed or any(kept.get(atom) != c * weight for atom, c in needed.items()):
        return None
    rest = {atom: c for atom, c in kept.items() if atom is not lower and atom not in needed}
    return affine(rest, offset - constant_part(upper) * weight) + lower.operand * weight


def _split(index: Index, divisor: int) -> tuple[Ix, Ix]:
    """`index == whole * divisor + rest`, with every multiple of the divisor in `whole`."""
    whole = {atom: c // divisor for atom, c in index.terms if c % divisor == 0}
    rest = {atom: c for atom, c in index.terms if c % divisor}
    carry, remainder = divmod(index.offset, divisor)
    remaining = affine(rest, remainder)
    borrow = bounds(remaining)[0] // divisor
    return affine(whole, carry + borrow), remaining - borrow * divisor


@lru_cache(maxsize=1 << 15)
def _divide(index: Index, divisor: Ix) -> tuple[Ix, Ix]:
    """The quotient and the remainder."""
    if isinstance(divisor, Index):
        return _divide_by_symbols(index, divisor)
    if divisor <= 0:
        raise Error(f"an index cannot be divided by {divisor}")
    whole, rest = _split(index, divisor)
    if isinstance(rest, int) or highest(rest) < divisor:
        return whole, rest
    # In (g * a + b) // (g * d) with b < g, b is too small to matter.
    for common in sorted({math.gcd(c, divisor) for _, c in rest.terms} - {1}, reverse=True):
        upper, lower = _split(rest, common)
        if highest(lower) < common:
            smaller = divisor // common
            return whole + upper // smaller, upper % smaller * common + lower
    match lone_atom(rest):
        case Div(inner, int(first)):
            return whole + inner // (first * divisor), Mod(rest, divisor).index
        case Mod(inner, int(period)) if period % divisor == 0:
            return whole + inner // divisor % (period // divisor), inner % divisor
    return whole + Div(rest, divisor).index, Mod(rest, divisor).index


def _divide_by_symbols(index: Index, divisor: Index) -> tuple[Ix, Ix]:
    whole: Ix = 0
    rest: Ix = index
    unit, weight = max(divisor.terms, key=lambda term: len(_factors(term[0])))
    for atom, coefficient in index.terms:
        left = Counter(_factors(atom))
        if coefficient % weight == 0 and left >= Counter(_factors(unit)):
            others = (left - Counter(_factors(unit))).elements()
            part = product(factor.index for factor in others) * (coefficient // weight)
            if len(terms(less := rest - part * divisor)) < len(terms(rest)):
                whole, rest = whole + part, less
    if rest == 0 or (bounds(rest)[0] >= 0 and bounds(divisor - ceiling(rest))[0] > 0):
        return whole, rest
    if (scale := math.gcd(divisor.offset, *(c for _, c in divisor.terms))) > 1:
        upper, smaller = index // scale, divisor // scale
        return upper // smaller, upper % smaller * scale + index % scale
    shift = max(0, -bounds(rest)[0])
    shifted = rest + divisor * shift
    operand = shifted if isinstance(shifted, Index) else Index((), shifted)
    return whole - shift + Div(operand, divisor).index, Mod(operand, divisor).index


def ceiling(index: Ix) -> Ix:
    """An expression of symbols that the index never exceeds."""

    def most(atom: Atom) -> Ix:
        match atom:
            case Axis(_, extent) | Mod(_, extent):
                return extent - 1
            case Product(factors):
                return product(map(most, factors))
        return atom.bounds[1] if atom.free else atom.index

    scaled = ((most(a) if c > 0 else 0 if a.free else a.index, c) for a, c in terms(index).items())
    return _weighted_sum(scaled, constant_part(index))
