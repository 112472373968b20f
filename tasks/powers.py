"""Which values are squares of activations, or higher powers, and so need more range than fp16's.

An activation of 256 fits in fp16, but its square does not. Formulas alone decide, so every
spelling of a norm is treated alike.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from ansorlite.ir import dtypes
from ansorlite.ir.expr import Apply, Const, Expr, Load, Reduce
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import constant_part
from ansorlite.ir.node import walk
from ansorlite.ir.quantization import is_dynamic_range
from ansorlite.ir.structure import loads_in
from ansorlite.ir.tensor import Tensor

#: Results that stay small however large the operand is. An `exp` is that of a softmax or a sigmoid.
_SATURATING = {"exp", "exp2", "erf", "tanh", "sin", "cos", "asin", "acos", "atan"}
_SAME_RANGE = {"cast", "neg", "abs", "floor", "ceil", "round", "rem"}
_SMALL = 32  # Numbers up to this count as bounded.
_HIGHEST_DEGREE = 1 << 20


@dataclass(frozen=True)
class Power:
    """A value grows like `base ** degree`. Activations have degree 1, and bounded values 0."""

    degree: float
    #: Stands for an activation. Numbers and weights have none.
    base: Hashable = None
    #: Whether it is a product of any two activations, or a sum or a root of such products.
    is_product: bool = False
    #: "max" or "min", if it has just been clipped on that one side.
    clipped_by: str | None = None

    @property
    def is_square(self) -> bool:
        """Whether this is a square or a higher power, or the reciprocal of one."""
        return abs(self.degree) > 1


_BOUNDED, _WEIGHT = Power(0), Power(1)


class Powers:
    """The `Power` of each tensor of a graph."""

    def __init__(self, graph: Graph) -> None:
        #: The tensors that depend on no input.
        self.weights: set[Tensor] = set()
        self._powers: dict[Tensor, Power] = {}
        scales: set[Tensor] = set()  # A dynamic scale undoes a division, and is no activation.
        for tensor in graph.tensors:
            power = _WEIGHT if tensor.body is None else self.of(tensor.body)
            is_input = tensor.body is None and not tensor.constant
            given = set(tensor.sources) - self.weights
            if not is_input and not given:
                self.weights.add(tensor)
                power = replace(power, base=None)
            elif not is_input and (is_dynamic_range(tensor) or given <= scales):
                scales.add(tensor)
                power = replace(power, base=None)
            elif power.base is None:
                power = replace(power, base=tensor)
            self._powers[tensor] = power

    def __getitem__(self, tensor: Tensor) -> Power:
        return self._powers[tensor]

    def of(self, formula: Expr) -> Power:
        """The power of a formula that reads the graph's tensors."""
        found: dict[Expr, Power] = {}
        for node in walk(formula, stop=lambda node: not isinstance(node, Apply | Reduce)):
            if isinstance(node, Expr):
                found[node] = self._step(node, found)
        return found[formula]

    def _step(self, node: Expr, found: dict[Expr, Power]) -> Power:
        if node.dtype in ("bool", "int64"):  # Masks, positions and counts.
            return _BOUNDED
        match node:
            case Const(value):
                return _BOUNDED if abs(value) <= _SMALL else _WEIGHT
            case Load(tensor, indices):
                power, start = self[tensor], tuple(map(constant_part, indices))
                # Slices of one tensor, such as a gate and its values, are separate activations.
                is_slice = power.base is not None and any(start)
                return replace(power, base=(tensor, start)) if is_slice else power
            case Reduce(op, _, body):
                loads, power = loads_in(body), found[body]
                if op == "prod":
                    return _raise_to(power, 2)
                if len(loads) < 2 or power.base is None:
                    return power
                has_weights = any(load.tensor in self.weights for load in loads)
                degree = power.degree if power.is_square else 1
                return Power(degree, node, power.is_product and not has_weights)
            case Apply(_, operands):
                return _result(node, [found[operand] for operand in operands])
        return _BOUNDED


def _result(node: Apply, powers: Sequence[Power]) -> Power:
    """The power of an operation's result, from those of its operands."""
    first = powers[0]
    match node.op, node.operands:
        case "mul", (a, b):
            return _raise_to(first, 2) if a is b else _product(first, powers[1], node)
        case "div", _:
            return _product(first, _raise_to(powers[1], -1), node)
        case "sqrt", _:
            return _raise_to(first, 0.5)
        case "pow", (_, exponent):
            return _raise_to(first, exponent.value if isinstance(exponent, Const) else 2)
        case ("max" | "min") as op, _ if _BOUNDED in powers:
            other = powers[1] if first == _BOUNDED else first
            is_bounded = other.clipped_by not in (None, op)
            return Power(0, node) if is_bounded else replace(other, clipped_by=op)
        case "add" | "sub" | "max" | "min" | "where", _:
            either = reduce(lambda a, b: _larger(a, b, node), powers[-2:])
            return replace(either, clipped_by=None)
        case "cast", _ if node.dtype == "float16":  # The file itself says that it fits.
            return Power(min(abs(first.degree), 1), first.base)
        case op, _ if op in _SAME_RANGE:
            keeps_edge = op == "cast" and node.dtype in dtypes.FLOATS
            return first if keeps_edge else replace(first, clipped_by=None)
    return Power(int(node.op not in _SATURATING), None if first.base is None else node)


def _raise_to(power: Power, exponent: float) -> Power:
    degree = max(-_HIGHEST_DEGREE, min(power.degree * exponent, _HIGHEST_DEGREE))
    if power.base is None and abs(degree) <= 1:
        return Power(abs(power.degree) and 1)
    return Power(degree, power.base, power.is_product or abs(exponent) > 1)


def _product(a: Power, b: Power, node: Expr) -> Power:
    if a.base is None or b.base is None:
        varying, factor = (b, a) if a.base is None else (a, b)
        degree = factor.degree if factor.is_square else varying.degree or factor.degree
        return Power(degree, varying.base, varying.is_product)
    if not (a.degree and b.degree):
        other = a if a.degree else b
        return replace(other, clipped_by=None) if other.degree else Power(0, node)
    if a.degree * b.degree < 0:  # A quotient, as a normalised value is, is an activation again.
        return Power(max(a.degree + b.degree, 1), node, (a if a.degree > 0 else b).is_product)
    if a.base == b.base:
        return Power(a.degree + b.degree, a.base, True)
    return Power(max(a.degree, b.degree, key=abs), node, True)


def _larger(a: Power, b: Power, node: Expr) -> Power:
    """The power of a sum of two values, or of a choice between them."""
    if a.base is None or b.base is None:
        varying, other = (b, a) if a.base is None else (a, b)
        return replace(varying, degree=max(varying.degree, other.degree, key=abs))
    if bool(a.degree) != bool(b.degree):
        return a if a.degree else b
    base = a.base if a.base == b.base else node
    return Power(max(a.degree, b.degree), base, a.is_product and b.is_product)
