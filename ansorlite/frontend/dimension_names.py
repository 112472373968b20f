"""What a dimension with a name such as `past + 1` stands for. Names are hints; the graph decides.

An exporter that traces a decoder's step names the mask's length `past + 1`, although it covers all
the new tokens, and others call it `total`. Such a dimension is left free, and the graph is imported
only as far as the first node that compares it with other dimensions.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ansorlite.errors import Error
from ansorlite.frontend import source
from ansorlite.frontend.cases import Case
from ansorlite.frontend.importer import Importer
from ansorlite.frontend.source import Port, Range
from ansorlite.frontend.variants import explore
from ansorlite.ir.index import Ix, Symbol, with_symbols

#: Prepares the graph's import for these inputs and ranges.
Import = Callable[[Sequence[Port], Mapping[str, Range]], Importer]

_ANY_SIZE = 1, 64


@dataclass
class _Found(Exception):
    name: str
    meaning: str


def resolve_names(
    inputs: Sequence[Port],
    ranges: Mapping[str, Range],
    samples: Mapping[str, Sequence[int]],
    state: Collection[str],
    prepare: Import,
) -> tuple[list[Port], dict[str, Range]]:
    """The inputs, with each dimension that follows from others renamed to say how.

    Those are sums without a range, and the batch of an input in `state` if it is named apart.
    """
    inputs, ranges = list(inputs), dict(ranges)
    seen = {
        dim: size
        for port in inputs
        for dim, size in zip(port.dims, samples.get(port.name, ()), strict=False)
        if isinstance(dim, str)
    }
    # Branches may disagree, as on whether a mask covers a past that one of them ignores.
    is_free = not state and any(source.is_number(p) and p.dtype == "bool" for p in inputs)
    settled: set[str] = set()
    while ranges:
        choices = _unsettled(inputs, ranges, seen, state, is_free)
        if not (choices := {x: names for x, names in choices.items() if x not in settled}):
            break
        obvious = (
            _Found(x, names[0]) for x, names in choices.items() if "+" in x and not names[1:]
        )
        found = next(obvious, None) or _ask_graph(inputs, ranges, seen, choices, prepare)
        if found is None:
            break
        settled |= {found.name, found.meaning} - ranges.keys()
        if is_free and source.varies(found.meaning, ranges):
            ranges[found.name] = (
                0,
                source.size_of_sum(found.meaning, _highest(inputs, ranges, seen)),
            )
            continue
        ranges.pop(found.name, None)
        inputs = [
            Port(p.name, p.dtype, tuple(found.meaning if d == found.name else d for d in p.dims))
            for p in inputs
        ]
        if found.name in seen:
            seen[found.meaning] = seen[found.name]
    return inputs, ranges | _totals(inputs, ranges, seen)


def _totals(
    inputs: Sequence[Port], ranges: Mapping[str, Range], seen: Mapping[str, int]
) -> dict[str, Range]:
    """A range for a `total` beside a `past` that has one, where the graph ties it to nothing.

    So it is with GroupQueryAttention, which takes the mask's length as a number.
    """
    dims = source.open_dimensions(inputs)
    highs = {dim: ranges[dim][1] for dim in dims if dim in ranges}
    if not (pasts := [dim for dim in highs if "past" in dim and source.varies(dim, ranges)]):
        return {}
    others = (high for dim, high in highs.items() if dim not in pasts)
    most = max(highs[dim] for dim in pasts) + max(others, default=1)
    open_ = (dim for dim in dims if "total" in dim and not source.has_range(dim, ranges))
    return {dim: (1, most) for dim in open_ if seen.get(dim, 1) <= most}


def _highest(
    inputs: Sequence[Port], ranges: Mapping[str, Range], seen: Mapping[str, int]
) -> dict[str, int]:
    dims = source.open_dimensions(inputs)
    return {d: ranges[d][1] if d in ranges else seen.get(d, _ANY_SIZE[1]) for d in dims}


def _unsettled(
    inputs: Sequence[Port],
    ranges: Mapping[str, Range],
    seen: Mapping[str, int],
    state: Collection[str],
    is_free: bool,
) -> dict[str, list[str]]:
    """The dimensions in doubt, each with the names that it might as well have."""
    dims = source.open_dimensions(inputs)
    sums = [dim for dim in dims if "+" in dim and _parts(dim) <= set(dims)]
    ranged = [dim for dim in dims if dim in ranges and dim not in sums]
    pairs = [" + ".join(pair) for pair in itertools.combinations(ranged, 2)]
    given = set(source.open_dimensions([port for port in inputs if port.name not in state]))
    choices = {}
    for dim in (dim for dim in dims if dim not in ranges):
        if dim in sums:
            choices[dim] = _meanings(dim, inputs, ranges, {} if is_free else seen)
        elif not any(dim in _parts(name) for name in sums):
            names = [*pairs, *(f"{name} + 1" for name in ranged), *ranged * (dim not in given)]
            choices[dim] = [
                x for x in names if not seen or source.size_of_sum(x, seen) == seen[dim]
            ]
    for port in (port for port in inputs if port.name in state):
        if len(own := set(source.open_dimensions([port])) - given) > 1:  # Only one grows.
            choices |= {dim: [name for name in ranged if name in given] for dim in sorted(own)}
    return {dim: names for dim, names in choices.items() if names and names != [dim]}


def _parts(name: str) -> set[str]:
    return {part for part in source.summands(name) if isinstance(part, str)}


def _meanings(
    name: str, inputs: Sequence[Port], ranges: Mapping[str, Range], seen: Mapping[str, int]
) -> list[str]:
    """The name, and then others with a dimension for its number, as far as the samples allow."""
    owners = [port for port in inputs if name in port.dims]
    words = [part for part in source.summands(name) if isinstance(part, str)]
    names = [name]
    if len(words) < len(source.summands(name)):
        taken = {*words, *(dim for port in owners for dim in port.dims)}  # Such as its batch.
        free = (d for d in source.open_dimensions(inputs) if d not in taken and "+" not in d)
        names += [" + ".join([*words, dim]) for dim in free]
    if not seen.keys() >= set(source.open_dimensions(inputs)):  # There are no samples.
        return names
    if fitting := [each for each in names if source.size_of_sum(each, seen) == seen[name]]:
        return fitting
    place = owners[0].dims.index(name)
    if not any(source.varies(word, ranges) for word in words):
        return [f"{owners[0].name}[{place}]"]  # No sum at all: it takes the sample's size.
    sums = ", ".join(f"{each} is {source.size_of_sum(each, seen)}" for each in names)
    raise Error(
        f"dimension {place} of {owners[0].name!r} is {seen[name]} in the sample, but {sums}; "
        f"if it is no such sum, give {name!r} a size or a range of its own in shapes"
    )


def _ask_graph(
    inputs: Sequence[Port],
    ranges: Mapping[str, Range],
    seen: Mapping[str, int],
    choices: Mapping[str, Sequence[str]],
    prepare: Import,
) -> _Found | None:
    """The first of these meanings that the graph bears out."""
    highs = _highest(inputs, ranges, seen)
    lone = (dim for dim in highs if "+" not in dim or not _parts(dim) <= highs.keys())
    ends = {dim: (seen[dim],) * 2 if dim in seen else _ANY_SIZE for dim in lone} | dict(ranges)
    ends |= {dim: (1, 2 * sum(highs.values())) for dim in choices if dim not in ranges}
    words = source.symbol_names(ends)
    sizes = {name: Symbol(words[name], *ends[name]).index for name in ends}

    def watch(case: Case, difference: Ix, must_equal: bool) -> None:
        for name, meanings in choices.items():
            for meaning in meanings:
                value = sum(x if isinstance(x, int) else sizes[x] for x in source.summands(meaning))
                gap = with_symbols(sizes[name] - value, case.values)
                # A bound is weak evidence, unless it is a sum that is expected.
                is_sum = "+" in name or ("+" in meaning and not isinstance(value, int))
                if difference in (gap, -gap) and (must_equal or is_sum):
                    raise _Found(name, meaning)

    try:
        with suppress(Error):
            explore(prepare(inputs, ends), watch=watch)
    except _Found as found:
        return found
    return None
