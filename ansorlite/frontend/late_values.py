"""Sizes that kernels compute, and loops, inside one plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ansorlite.errors import Error
from ansorlite.frontend.assumptions import ASSUMED, Assumptions
from ansorlite.frontend.demands import with_shape
from ansorlite.frontend.folding import Undecided, extents, is_known, is_true, value_of
from ansorlite.frontend.registry import TensorList
from ansorlite.frontend.sizes import as_extent, is_always_equal, larger, sizes_in, static_sizes
from ansorlite.frontend.source import Range
from ansorlite.frontend.value_ranges import range_of
from ansorlite.ir import dtypes
from ansorlite.ir.checks import bounds_check
from ansorlite.ir.expr import Expr, Load, apply
from ansorlite.ir.index import Ix, Symbol, highest, symbols_in
from ansorlite.ir.node import Visit, rewriter
from ansorlite.ir.tensor import Tensor, compute, topological

#: From the values that a loop carries to their next ones. The first says whether to go on.
Step = Callable[[Sequence[Tensor]], Sequence[Tensor]]

#: A run waits for each, and a kernel may take them all as sizes.
MOST_COUNTS = 256
#: Stands for the bound of a size in a loop's step that the graph gives none. Nothing is that large.
UNBOUNDED = 1 << 24
#: A higher bound from the graph is too loose to reserve memory for.
_HIGHEST_DERIVED = 1 << 16
_MOST_IN_SHAPE = 8


def planning() -> Assumptions | None:
    """The import under way, if it can leave sizes and loops to the plan."""
    assumed = ASSUMED.get()
    return None if assumed is None or assumed.is_in_loop else assumed


def can_count() -> bool:
    """Whether data may decide a size here."""
    assumed = ASSUMED.get()
    return assumed is not None and (not assumed.is_in_loop or assumed.step_sizes is not None)


def is_ragged(size: Ix) -> bool:
    """Whether data decide it anew in each step of a loop, so that no tensor of it is stored."""
    if (assumed := ASSUMED.get()) is None or assumed.pads_steps:
        return False
    return any(symbol in (assumed.step_sizes or ()) for symbol in symbols_in(size))


@contextmanager
def inside_loop() -> Iterator[None]:
    """The body of a loop in the plan is one phase, so the host reads none of its sizes."""
    assumed = planning()
    assert assumed is not None
    assumed.is_in_loop = True
    try:
        yield
    finally:
        assumed.is_in_loop = False


def size_from(
    value: Tensor, most: Ix, what: str, keep: Sequence[Tensor] = (), *, is_named: bool = True
) -> Ix:
    """One integer from 0 to `most` as a size. If data decide it, the plan reads it as it runs.

    `is_named` says that it is the size of the node's result, which the user may have bounded.
    """
    if not is_known(value) and (found := sizes_in(value)):
        return found[0]
    if is_known(value) or not can_count() or (assumed := ASSUMED.get()) is None:
        return int(value_of(value, what, keep).item())
    if assumed.step_sizes is not None:
        formula = _formula_of(value := value.astype("int64"))
        same = (s for s, x in assumed.step_sizes.items() if _formula_of(x) is formula)
        symbol = next(same, None) or Symbol(f"_size{next(assumed.serial)}", 0, highest(most))
        assumed.step_sizes.setdefault(symbol, value)
        return symbol.index
    names = assumed.node if is_named else [f"{assumed.node[0]} inner"]
    return counted(assumed, value, (0, highest(most)), names)


def _formula_of(value: Tensor) -> Expr:
    """One integer without the stages on its way, so that two slices of equal ends have one size."""

    def rule(node: Any, visit: Visit) -> Any:
        match node:
            case Load(x, at) if x.size == 1 and is_few_integers(x) and x.body is not None:
                return None if x.kept or x.reductions else visit(x.at([0] * len(at)))
        return None

    formula: Expr = rewriter(rule)(value[[0] * value.rank])
    return formula


def derived_range(value: Tensor) -> Range | None:
    """The range that the graph gives to an integer, if a size can have it."""
    ends = range_of(value)
    return ends if ends and ends[0] >= 0 and ends[1] <= _HIGHEST_DERIVED else None


def needs_bound(assumed: Assumptions, cause: str, name: str, *, is_size: bool) -> Undecided:
    """The error for a tensor that has no bound. `is_size` says that it cannot be negative."""
    assumed.findings.unbounded.setdefault(name, is_size)
    doubt = "" if is_size else "if that is a size, "
    return Undecided(f"{cause}; {doubt}bound it in shapes: {{{name!r}: (0, 4096)}}")


def computed_size(value: Tensor, what: str) -> Ix:
    """A size of a node's result that has no natural bound: the graph or the user must give one."""
    if (found := sizes_in(value)) is not None:
        return as_extent(larger(found[0], 0))
    assumed = planning()
    assert assumed is not None
    value = Tensor.operate("max", value, 0)
    if (ends := derived_range(value) or assumed.ranges.get(assumed.node[0])) is None:
        raise needs_bound(assumed, f"data decide {what}", assumed.node[0], is_size=True)
    return size_from(value, ends[1], what)


def shape_in(given: Tensor, what: str) -> list[Ix]:
    """A list of sizes. In a loop's step data may decide some, and a negative one fails the run."""
    assumed = ASSUMED.get()
    if assumed is None or assumed.step_sizes is None or given.rank != 1 or is_known(given):
        return extents(given, what)

    def size(place: int) -> Ix:
        value = compute([], lambda: given[place])
        if found := sizes_in(value):
            return found[0]
        name = assumed.node[0]
        ends = derived_range(Tensor.operate("max", value, 0)) or assumed.ranges.get(name)
        if ends is None and assumed.pads_steps:
            raise needs_bound(assumed, f"data decide {what}", name, is_size=True)
        most = UNBOUNDED if ends is None else ends[1]
        fits = bounds_check((value[()] >= 0) & (value[()] <= most))
        return size_from(compute([], lambda: apply("where", fits, value[()], 0)), most, what)

    return list(map(size, range(static_sizes(given.shape)[0])))


def counted(assumed: Assumptions, value: Tensor, ends: Range, names: Sequence[str]) -> Ix:
    """A symbol for a value. A range that the user gave to one of `names` bounds it further."""
    if value.size != 1:
        raise Error(f"one number is needed, not {value!r}")
    if (known := assumed.counted.get(value)) is not None and known.high >= ends[1]:
        return assumed.case.values[known]
    for low, high in (assumed.ranges[name] for name in names if name in assumed.ranges):
        ends = max(ends[0], min(low, ends[1])), min(ends[1], high)
    symbol = assumed.counted[value] = assumed.count_symbol(next(filter(None, names)), ends)
    if len(assumed.counts) > MOST_COUNTS:
        raise Undecided(f"a plan can have at most {MOST_COUNTS} sizes that depend on data")
    hidden = assumed.hidden
    hidden.counts.append((symbol, hidden.add(f"size {symbol.name}", value.astype("int64"))))
    return assumed.case.values[symbol]


def is_few_integers(x: Tensor) -> bool:
    return x.dtype in dtypes.INTEGERS and isinstance(x.size, int) and 0 < x.size <= _MOST_IN_SHAPE


def integers_of(x: Tensor) -> list[Tensor]:
    flat = x.reshape([x.size])
    return (
        [x] if x.size == 1 else [compute([], lambda n=n: flat[n]) for n in range(highest(x.size))]
    )


def derived_ranges(x: Tensor) -> Range | None:
    """The range that the graph gives to those of a few integers that are not yet sizes."""
    found = [derived_range(each) for each in integers_of(x) if sizes_in(each) is None]
    ends = [end for pair in found for end in pair or ()]
    return (min(ends), max(ends)) if ends and all(found) else None


def unbounded_source(tensor: Tensor, names: dict[Tensor, str]) -> str | None:
    """The name of the first integers through which data reach a tensor of sizes.

    A single one is preferred, and then one that is computed.
    """

    def is_sizes(x: Tensor) -> bool:
        return x.dtype in dtypes.INTEGERS and highest(x.size) <= 64

    stages = topological([tensor], stop=lambda x: x is not tensor and not is_sizes(x))
    few = (x for x in stages if is_few_integers(x) and x in names and sizes_in(x) is None)
    found = sorted(few, key=lambda x: 0 if x.size == 1 else 1 if x.sources else 2)
    return names[found[0]] if found else None


def repeat(
    initial: Sequence[Tensor], step: Step, keep: Sequence[Tensor] = (), *, is_constant: bool = False
) -> Sequence[Tensor]:
    """The values after as many steps as begin with the first of them true."""
    if is_constant or (assumed := planning()) is None:
        while is_true(initial[0], [*initial, *keep]):
            initial = step(initial)
        return initial
    hidden, number = assumed.hidden, next(assumed.serial)
    before = [hidden.add(f"before {number}.{n}", x) for n, x in enumerate(initial)]
    with inside_loop():
        results = step(list(map(hidden.read, before)))
    after = []
    for n, (x, y) in enumerate(zip(initial, results, strict=True)):
        if isinstance(x, TensorList) or x.dtype != y.dtype or not has_same_shape(x, y):
            raise Undecided("a value that a loop carries changes its shape from step to step")
        after.append(hidden.add(f"after {number}.{n}", with_shape(y, x.shape)))
    hidden.loops.append(tuple(zip(before, after, strict=True)))
    return list(map(hidden.read, after))


def has_same_shape(x: Tensor, y: Tensor) -> bool:
    return x.rank == y.rank and all(map(is_always_equal, x.shape, y.shape))
