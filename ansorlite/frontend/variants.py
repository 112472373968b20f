"""Importing a graph once for each way in which its flags and sizes can lead through it.

An operator that needs an answer which differs between sizes splits the case in two, and the import
begins again for each half. A half in which the file itself is not valid becomes a guard.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ansorlite.errors import Error
from ansorlite.frontend.assumptions import Reimport, StartOver, Watcher
from ansorlite.frontend.cases import Case, decide, plainest
from ansorlite.frontend.folding import Undecided
from ansorlite.frontend.importer import Importer, copy_of
from ansorlite.frontend.limits import TooLarge
from ansorlite.frontend.scope import shows_invalid_file
from ansorlite.frontend.source import Range
from ansorlite.ir.extents import Sizes, modest_size
from ansorlite.ir.graph import Graph
from ansorlite.ir.index import (
    Ix,
    Symbol,
    bounds,
    highest,
    indicator,
    product,
    symbols_in,
    with_symbols,
)
from ansorlite.ir.size_rules import HIDDEN, SizeRules, satisfy
from ansorlite.ir.tensor import compute
from ansorlite.ir.variants import Variant, Variants

#: Each has its own kernels.
MOST_VARIANTS = 8
_MOST_PASSES = 64
#: Stands in for a bound that is missing, for a few sizes. What the graph demands must halve it.
_LOOSE, _MOST_LOOSE = 1 << 18, 4

Found = list[tuple[Case, Graph]]


class _TooManyWays(Undecided):
    """There are more than `MOST_VARIANTS` cases."""


def import_variants(importer: Importer, sample: Sizes | None = None) -> Variants:
    """`sample` has the sizes of the user's own inputs, which a guard should not refuse."""
    found = _explore_with_bounds(importer, sample)
    cases = [case for case, _ in found]
    final = _network_symbols(importer, cases)
    conditions = [_essential([with_symbols(c, final) for c in case.conditions]) for case in cases]
    guards = [c for c in conditions[0] if all(c in others for others in conditions)]
    branches = [tuple(c for c in own if c not in guards) for own in conditions]
    taken = sum(product(map(indicator, own)) for own in branches)
    if decide(taken - 1, tuple(guards)) is not True:
        guards.append(taken - 1)
    variants = tuple(
        Variant(graph, {s: with_symbols(x, final) for s, x in case.origins.items()}, own)
        for (case, graph), own in zip(found, branches, strict=True)
    )
    asked = symbols_in(*guards, *branches)
    readings = [
        (s, x) for s, x in importer.readings.items() if s in asked or s not in importer.flags
    ]
    inner = [graph.size_rules for _, graph in found]
    rules = SizeRules(
        tuple(guards),
        tuple(readings),
        tuple(branches) if len(found) > 1 else (),
        tuple(dict.fromkeys(count for each in inner for count in each.counts)),
        tuple(loop for each in inner for loop in each.loops),
        inner[0].seed,
        totals=tuple(dict.fromkeys(total for variant in variants for total in _totals(variant))),
    )
    shapes = {
        name: tuple(with_symbols(extent, final) for extent in shape)
        for name, shape in importer.shapes.items()
    }
    return _with_one_rank(Variants(variants, shapes, rules))


def _totals(variant: Variant) -> Iterator[tuple[Ix, Ix, Ix]]:
    outer = partial(with_symbols, values=variant.origins)
    for total, past, new in variant.graph.size_rules.totals:
        yield outer(total), outer(past), outer(new)


def _with_one_rank(variants: Variants) -> Variants:
    """An output whose rank differs, as that of a squeezed batch does, gets its rank as a count."""
    each, rules = variants.each, variants.rules
    for number, name in enumerate(each[0].graph.outputs):
        ranks = {x.graph.outputs[name].rank for x in each} if not name.startswith(HIDDEN) else {0}
        if len(ranks) == 1:
            continue
        count, hidden = Symbol(f"_rank{number}", min(ranks), max(ranks)), f"{HIDDEN}rank {name}"
        each = tuple(_with_rank(variant, name, max(ranks), hidden) for variant in each)
        counts, ranked = (*rules.counts, (count, hidden)), (*rules.ranks, (name, count.name))
        rules = replace(rules, counts=counts, ranks=ranked)
    return replace(variants, each=each, rules=rules)


def _with_rank(variant: Variant, name: str, rank: int, hidden: str) -> Variant:
    graph = variant.graph
    y = graph.outputs[name]
    padded = y if y.rank == rank else y.reshape([*[1] * (rank - y.rank), *y.shape])
    own = compute([], lambda: y.rank)
    origins = {
        **graph.origins,
        **{x: graph.origins[y] for x in (padded, own) if y in graph.origins},
    }
    outputs = {**graph.outputs, name: padded, hidden: own}
    return replace(variant, graph=replace(graph, outputs=outputs, origins=origins))


def _explore_with_bounds(importer: Importer, sample: Sizes | None) -> Found:
    """A size that has no bound may get one from what follows it.

    So it is for a mask of the longest length that meets a padded batch, and for an output's range.
    """
    loose: dict[str, Range] = {}
    refusals: list[Error] = []
    while True:
        try:
            found = _explore_or_select(importer, sample, loose)
            break
        except Error as error:
            refusals.append(error)
        lacking = importer.findings.unbounded.items()
        new = {name: (0, _LOOSE) for name, is_size in lacking if is_size or importer.output_ranges}
        if new.keys() <= loose.keys() or len(loose := loose | new) > _MOST_LOOSE:
            raise refusals[0]
    if not loose:
        return found
    highs = dict.fromkeys(loose, 0)
    for (key, symbol), (case, _) in itertools.product(importer.counts.items(), found):
        if (name := key if key in loose else key.rpartition(" ")[0]) in loose:
            highs[name] = max(highs[name], highest(case.values.get(symbol, 0)))
    if max(highs.values()) > _LOOSE // 2:
        raise refusals[0]
    return _explore_or_select(importer, sample, {name: (0, n) for name, n in highs.items()})


def _explore_or_select(
    importer: Importer, sample: Sizes | None, bounds: Mapping[str, Range]
) -> Found:
    """If data lead through the graph in too many ways, each If on data computes both branches."""
    importer.start_over(bounds, selects=False)
    try:
        return explore(importer, sample)
    except _TooManyWays:
        if not importer.counts:
            raise
    importer.start_over(bounds, selects=True)
    return explore(importer, sample)


def explore(
    importer: Importer, sample: Sizes | None = None, watch: Watcher = lambda *_: None
) -> Found:
    """Each case in which the file is valid, with its graph."""
    while True:
        try:
            return list(_cases(importer, sample, watch))
        except StartOver:
            importer.counts.clear()


def _cases(
    importer: Importer, sample: Sizes | None, watch: Watcher
) -> Iterator[tuple[Case, Graph]]:
    pending, count = [Case.of(importer.symbols)], 0
    failures: list[Error] = []
    is_split = False
    for _ in range(_MOST_PASSES):
        case = pending.pop()
        try:
            found = importer.graph_in(case, sample, watch)
        except Reimport as again:
            pending += reversed(again.cases)
            is_split |= len(again.cases) > 1
            if len(pending) > MOST_VARIANTS and importer.counts and not importer.findings.selects:
                break
        except Error as error:
            if isinstance(error, TooLarge):
                raise
            if not is_split or not _is_invalid(importer, case):
                raise _as_undecided(importer, case, error) from None
            failures.append(error)
        else:
            if (count := count + 1) + bool(pending) > MOST_VARIANTS:
                break
            yield found
        if not pending:
            if count:
                return
            raise failures[0] if failures else Error("no sizes in range suit all of the graph")
    raise _TooManyWays(
        f"flags, sizes and data lead through the graph in more than {MOST_VARIANTS} ways"
    )


def _as_undecided(importer: Importer, case: Case, error: Error) -> Error:
    """What fails for some values of flags or data may still run for those that it is given."""
    is_flagged = any(isinstance(case.values[flag], int) for flag in importer.flags)
    return Undecided(str(error)) if is_flagged or importer.counts else error


def _is_invalid(importer: Importer, case: Case) -> bool:
    """Whether the file is at fault, and not the ranges: it fails at single sizes of the case."""
    symbols = list(case.values)
    modest = {symbol.name: modest_size(*symbol.bounds) for symbol in symbols}
    if (sizes := satisfy(case.conditions, symbols, modest)) is None:
        return False
    try:
        importer.graph_in(Case({symbol: sizes[symbol.name] for symbol in symbols}, {}))
    except Reimport:
        pass
    except Error as error:
        return shows_invalid_file(error)
    return False


def _network_symbols(importer: Importer, cases: Sequence[Case]) -> dict[Symbol, Ix]:
    """What all cases agree on: a narrower range for a dimension, or its value from others."""
    narrower: dict[Symbol, Ix] = {}
    derived: dict[Symbol, Ix] = {}
    for symbol in (symbol for symbol in importer.symbols if symbol not in importer.readings):
        lows, highs = zip(*(bounds(case.values[symbol]) for case in cases), strict=True)
        ends = max(min(lows), symbol.low), min(max(highs), symbol.high)
        narrower[symbol] = Symbol(symbol.name, *ends).index
        first, *others = (with_symbols(case.values[symbol], case.origins) for case in cases)
        is_free = {symbol, *importer.readings, *importer.counts.values()}.isdisjoint(
            symbols_in(first)
        )
        if is_free and all(other == first for other in others):
            derived[symbol] = first
    return narrower | {symbol: with_symbols(value, narrower) for symbol, value in derived.items()}


def _essential(conditions: Sequence[Ix]) -> list[Ix]:
    return [c for c in dict.fromkeys(map(plainest, conditions)) if decide(c, ()) is not True]


def with_kept_state(variants: Variants, state: dict[str, str]) -> Variants:
    """Where one branch gives an empty tensor for a state, as a stand-in, the state stays."""

    def keep(variant: Variant) -> Variant:
        graph = variant.graph
        empty = (name for name in state if graph.outputs[name].size == 0)
        kept = {name: copy_of(graph.inputs[state[name]]) for name in empty}
        return replace(variant, graph=replace(graph, outputs={**graph.outputs, **kept}))

    if len(variants.each) == 1:
        return variants
    return replace(variants, each=tuple(map(keep, variants.each)))
