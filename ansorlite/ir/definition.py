"""A definition: what one kernel computes, in a canonical form that is free of names."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from ansorlite.errors import Error
from ansorlite.ir import dtypes, serial
from ansorlite.ir.expr import Apply, Expr, Load, Reduce
from ansorlite.ir.formula import formula
from ansorlite.ir.index import Axis, Symbol, highest, symbols_in
from ansorlite.ir.node import Visit, rewriter, walk
from ansorlite.ir.structure import (
    contraction,
    factors,
    is_integer_product,
    is_narrow_weight,
    loads_in,
    outermost_reductions,
)
from ansorlite.ir.tensor import Tensor, topological


@dataclass(frozen=True)
class Placement:
    """An output lies in a larger tensor, which has `extent` along `dim`, from `start` on."""

    dim: int
    start: int
    extent: int


@dataclass(frozen=True)
class Scatter:
    """An output is spread over a flat tensor of `size` elements, whose others stay as they are."""

    #: A stage of the output's shape, with each element's place. Places past the end are dropped.
    places: Tensor
    size: int


@dataclass(frozen=True, eq=False)
class Definition:
    """A small graph of stages. Only inputs and outputs are stored; other stages never round."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    #: Sets the type of tensor-core operands. None leaves each product in its own type.
    precision: str | None = None
    #: Where the only output goes, if it is a piece of a concatenation.
    part: Placement | None = None
    #: By the output's number.
    scatters: Mapping[int, Scatter] = field(default_factory=dict)
    #: Whether each output has programs of its own, and only the launch is shared.
    apart: bool = False
    #: In a recurrence, what stands for each output in the formulas. The first dimension of the
    #: outputs is then a step, and a step reads only those before it.
    earlier: tuple[Tensor, ...] = ()

    @cached_property
    def stored(self) -> tuple[Tensor, ...]:
        """The tensors that the outputs are written into."""
        if self.part is None:
            return tuple(
                Tensor(y.name, (self.scatters[n].size,), y.dtype) if n in self.scatters else y
                for n, y in enumerate(self.outputs)
            )
        (y,), dim = self.outputs, self.part.dim
        return (Tensor(y.name, (*y.shape[:dim], self.part.extent, *y.shape[dim + 1 :]), y.dtype),)

    @property
    def roots(self) -> tuple[Tensor, ...]:
        """The outputs, and then the places of those that are scattered."""
        return (*self.outputs, *(scatter.places for scatter in self.scatters.values()))

    @cached_property
    def stages(self) -> tuple[Tensor, ...]:
        order = topological(self.roots, stop=lambda tensor: False)
        return tuple(tensor for tensor in order if tensor.body is not None)

    @cached_property
    def formulas(self) -> tuple[Expr, ...]:
        """Each root's element in terms of the inputs alone."""
        whole = inliner(self.stages)
        return tuple(whole(root.body) for root in self.roots)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        tensors = self.inputs + self.stages
        return symbols_in(*((tensor.shape, tensor.body) for tensor in tensors))

    @cached_property
    def as_json(self) -> dict[str, Any]:
        return self._encode(with_checks=True)

    def _encode(self, *, with_checks: bool) -> dict[str, Any]:
        tensors = self.inputs + self.earlier + self.stages
        outputs = [tensors.index(output) for output in self.outputs]
        table = serial.encode(tensors, with_checks=with_checks)
        data = {**table, "outputs": outputs, "precision": self.precision}
        if self.scatters:
            spread = self.scatters.items()
            data["scatters"] = [[n, tensors.index(x.places), x.size] for n, x in spread]
        if self.apart:
            data["apart"] = True
        if self.earlier:
            data["earlier"] = [tensors.index(x) for x in self.earlier]
        return data if self.part is None else data | {"part": list(astuple(self.part))}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Definition:
        tensors = serial.decode(data)
        earlier = tuple(tensors[number] for number in data.get("earlier", ()))
        inputs = tuple(x for x in tensors if x.body is None and x not in earlier)
        outputs = tuple(tensors[number] for number in data["outputs"])
        part = Placement(*map(int, data["part"])) if "part" in data else None
        scatters = {int(n): Scatter(tensors[at], int(x)) for n, at, x in data.get("scatters", ())}
        precision = dtypes.checked_precision(data["precision"])
        return Definition(inputs, outputs, precision, part, scatters, "apart" in data, earlier)

    def of_copies(self, inputs: Sequence[Tensor], copies: Mapping[Tensor, Tensor]) -> Definition:
        """This definition, with `copies` for its roots. Those read the given inputs."""
        scatters = {n: Scatter(copies[x.places], x.size) for n, x in self.scatters.items()}
        outputs = [copies[y] for y in self.outputs]
        stored, earlier = (self.precision, self.part, scatters), [copies[x] for x in self.earlier]
        return canonical(inputs, outputs, *stored, apart=self.apart, earlier=earlier)

    @property
    def unplaced(self) -> Definition:
        """This definition, with each output stored in a tensor of its own."""
        return replace(self, part=None, scatters={})

    @cached_property
    def _text(self) -> str:
        return json.dumps(self.as_json, sort_keys=True)

    @cached_property
    def key(self) -> str:
        text = json.dumps(self._encode(with_checks=False), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:20]

    @cached_property
    def flops(self) -> int:
        """Arithmetic operations, with symbols at their highest."""

        def in_sum(total: Reduce) -> int:
            if is_integer_product(total) or any(map(is_narrow_weight, factors(total.body))):
                return 2 * highest(total.extent)
            inner = outermost_reductions(total.body)
            once = sum(in_sum(x) for x in inner if x.free.isdisjoint(total.axes))
            return once + highest(total.extent) * (1 + count(total.body) - once)

        def count(body: Expr | None) -> int:
            nodes = walk(body, stop=lambda node: isinstance(node, Reduce))
            inner = (in_sum(node) for node in nodes if type(node) is Reduce)
            own = [n for n in nodes if isinstance(n, Apply) and n.dtype in dtypes.FLOATS]
            return sum(inner) + sum(node.op not in ("where", "cast") for node in own)

        return sum(highest(stage.size) * count(stage.body) for stage in self.stages)

    def operand_type(self, dtype: str) -> str:
        """The type in which a product of that nominal type goes to the tensor cores."""
        if dtype == "int32":
            return "int8"
        if self.precision is None or dtype == "float64" or dtype in dtypes.FLOAT8:
            return dtype
        return "tf32" if self.precision == "tf32" else dtypes.PRECISIONS[self.precision]

    @cached_property
    def operands(self) -> dict[Tensor, str]:
        """The inputs that go to the tensor cores, each with the type in which it does.

        A softmax's mask is not among them, nor is what narrow weights are made from.
        """
        found: dict[Tensor, str] = {}
        for total in walk(*self.formulas):
            if isinstance(total, Reduce) and contraction(total):
                plain = (part for part in factors(total.body) if not outermost_reductions(part))
                loads = loads_in(*(part for part in plain if not is_narrow_weight(part)))
                found |= {load.tensor: self.operand_type(total.dtype) for load in loads}
        return found

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Definition) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_text, (self._text,)

    def __str__(self) -> str:
        return "\n".join(self.header)

    @property
    def header(self) -> list[str]:
        """The lines that open a kernel's source. Its digest covers them, so they are frozen."""

        def declaration(x: Tensor) -> str:
            return f"{x.name}: {x.dtype}[{', '.join(map(str, x.shape))}]"

        lines = list(map(declaration, self.inputs + self.outputs))
        for stage in self.stages:
            assert stage.body is not None
            lines.append(f"{stage.name}[{', '.join(map(str, stage.axes))}] = {formula(stage.body)}")
        lines += [f"{symbol} is from {symbol.low} to {symbol.high}." for symbol in self.symbols]
        if part := self.part:
            whole = declaration(self.stored[0])
            lines.append(f"It is stored in {whole}, from {part.start} on i{part.dim}.")
        for number, scatter in self.scatters.items():
            whole = declaration(self.stored[number])
            lines.append(f"{scatter.places.name} has the places in {whole} that are written.")
        return lines


@lru_cache(maxsize=1024)
def _from_text(text: str) -> Definition:
    """Workers are sent the same definitions again and again."""
    return Definition.from_json(json.loads(text))


def canonical(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    precision: str | None = None,
    part: Placement | None = None,
    scatters: Mapping[int, Scatter] = {},
    *,
    apart: bool = False,
    earlier: Sequence[Tensor] = (),
) -> Definition:
    """Cut a definition out of a graph, and name its tensors and axes by their positions."""
    if not outputs or len(set(inputs)) < len(inputs) or len(set(outputs)) < len(outputs):
        raise Error("a definition needs at least one output, and lists each tensor once")
    counts: Counter[str] = Counter()

    def name(role: str) -> str:
        counts[role] += 1
        return role if counts[role] == 1 else f"{role}{counts[role]}"

    renamed = {
        x: Tensor(name("w" if x.constant else "x"), x.shape, x.dtype, constant=x.constant)
        for x in inputs
    }
    for number, x in enumerate(earlier):  # Each has the name of its output.
        renamed[x] = Tensor(f"y{number + 1}" if number else "y", x.shape, x.dtype)
    roots = [*outputs, *(scatter.places for scatter in scatters.values())]
    for stage in topological(roots, stop=lambda tensor: tensor in renamed):
        if stage in renamed and stage not in outputs:
            continue
        if stage.body is None or stage in renamed:
            raise Error(f"{stage!r} must be either listed as an input or computed from the inputs")
        axes = tuple(Axis(f"i{dim}", extent) for dim, extent in enumerate(stage.shape))
        body = _renamer(renamed, lambda: name("r"))(stage.at([axis.index for axis in axes]))
        role = name("y" if stage in outputs else "t")
        renamed[stage] = Tensor(role, stage.shape, stage.dtype, axes, body)
    return Definition(
        tuple(renamed[x] for x in inputs),
        tuple(renamed[y] for y in outputs),
        dtypes.checked_precision(precision),
        part,
        {n: Scatter(renamed[x.places], x.size) for n, x in scatters.items()},
        apart,
        tuple(renamed[x] for x in earlier),
    )


def _renamer(tensors: dict[Tensor, Tensor], axis_name: Callable[[], str]) -> Visit:
    axes: dict[Axis, Axis] = {}

    def rule(node: Any, visit: Visit) -> Any:
        if isinstance(node, Load):
            return Load(tensors[node.tensor], tuple(map(visit, node.indices)))
        if isinstance(node, Reduce):
            axes.update((a, Axis(axis_name(), a.extent)) for a in node.axes if a not in axes)
            return Reduce(node.op, tuple(axes[a] for a in node.axes), visit(node.body))
        return axes.get(node)

    return rewriter(rule)


def inliner(stages: Iterable[Tensor]) -> Visit:
    """A rewrite that replaces reads of these stages by their formulas."""
    chosen = set(stages)

    def rule(node: Any, visit: Visit) -> Any:
        if isinstance(node, Load) and node.tensor in chosen:
            return visit(node.tensor.at([visit(index) for index in node.indices]))
        return None

    return rewriter(rule)


def redirect_loads(body: Expr | None, copies: Mapping[Tensor, Tensor]) -> Any:
    """Rewrite a formula so that it reads each tensor's entry in `copies`."""

    def rule(node: Any, visit: Visit) -> Any:
        if isinstance(node, Load):
            return Load(copies[node.tensor], tuple(map(visit, node.indices)))
        return None

    return rewriter(rule)(body)
