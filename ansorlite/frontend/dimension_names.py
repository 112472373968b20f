"""What a dimension with a name such as `past + 1` stands for. Names are hints; the graph decides.

An exporter that traces a decoder's step names the mask's length `past + 1`, although it covers all
the new tokens. So the number in such a name may stand for a dimension of another input.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

from ansorlite.errors import Error
from ansorlite.frontend import source
from ansorlite.frontend.folding import Undecided
from ansorlite.frontend.scope import Refused
from ansorlite.frontend.source import Port, Range
from ansorlite.ir.extents import modest_size

#: Imports the graph for these inputs and ranges, or raises.
Import = Callable[[Sequence[Port], Mapping[str, Range]], object]
#: A name for each dimension that is named as a sum.
Reading = Mapping[str, str]

_MOST_READINGS = 8  # Each costs an import.
_ANY_SIZE = 1, 64


def resolve_sums(
    inputs: Sequence[Port],
    ranges: Mapping[str, Range],
    samples: Mapping[str, Sequence[int]],
    attempt: Import,
) -> tuple[list[Port], dict[str, Range]]:
    """The inputs, with each sum renamed to one that the samples' shapes and the graph agree with.

    A name stays if they allow it. A sum keeps a range of its own unless the graph refuses that.
    """
    dims = source.open_dimensions(inputs)
    seen = {
        dim: size
        for port in inputs
        for dim, size in zip(port.dims, samples.get(port.name, ()), strict=False)
        if isinstance(dim, str)
    }
    sums = [dim for dim in dims if "+" in dim and _parts(dim) <= set(dims)]
    known = {dim: (size, size) for dim, size in seen.items() if dim not in sums} | dict(ranges)
    ranged = [dim for dim in sums if dim in ranges and source.varies(dim, ranges)]
    sums = [dim for dim in sums if dim not in ranges]
    if (
        ranged
        and all(source.has_range(d, known) for d in dims)
        and _refusals(attempt, inputs, known)
    ):
        sums += ranged
    if not (sums and ranges):
        return list(inputs), dict(ranges)
    others = {name: ends for name, ends in ranges.items() if name not in sums}
    choices = [_meanings(name, inputs, others, seen) for name in sums]
    readings = (dict(zip(sums, names, strict=True)) for names in itertools.product(*choices))
    sizes = _trial_sizes(dims, sums, others, seen)
    trials: dict[tuple[Port, ...], Reading] = {}
    for reading in itertools.islice(readings, _MOST_READINGS):
        totals = {
            old: source.size_of_sum(new, sizes) if "+" in new else seen[old]
            for old, new in reading.items()
        }
        trials.setdefault(tuple(source.with_sizes(inputs, sizes | totals)), reading)
    chosen = trials[_best_trial(list(trials), attempt)]
    renamed = [
        Port(p.name, p.dtype, tuple(chosen.get(d, d) if isinstance(d, str) else d for d in p.dims))
        for p in inputs
    ]
    return renamed, others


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


def _trial_sizes(
    dims: Sequence[str], sums: Sequence[str], ranges: Mapping[str, Range], seen: Mapping[str, int]
) -> dict[str, int]:
    """Sizes that tell readings apart: each differs from the others if its range lets it.

    A sum's parts are at least 1, since a sum of 1 would broadcast against anything.
    """
    ends = {
        dim: ranges.get(dim, (seen[dim],) * 2 if dim in seen else _ANY_SIZE)
        for dim in dims
        if dim not in sums
    }
    parts = [part for name in sums for part in source.summands(name)]
    sizes, taken = {}, {part for part in parts if isinstance(part, int)}
    for dim in sorted(ends, key=lambda dim: ends[dim][1] - ends[dim][0]):
        low, high = ends[dim]
        modest = modest_size(low, high)
        nearby = itertools.chain(range(modest, high + 1), range(modest, max(low - 1, 0), -1))
        sizes[dim] = max(next((n for n in nearby if n not in taken), modest), int(dim in parts))
        taken.add(sizes[dim])
    return sizes


def _best_trial(trials: Sequence[tuple[Port, ...]], attempt: Import) -> tuple[Port, ...]:
    """The first that imports. If some nodes are refused in any case, the one that adds fewest."""
    best, *others = trials
    refused = _refusals(attempt, best, {}) if others else set()
    for trial in others:
        if refused and (own := _refusals(attempt, trial, {})) < refused:
            best, refused = trial, own
    return best


def _refusals(
    attempt: Import, inputs: Sequence[Port], ranges: Mapping[str, Range]
) -> set[tuple[str, ...]]:
    """The nodes that cannot be imported, by their outputs. No outputs stand for the whole graph."""
    try:
        attempt(inputs, ranges)
    except Undecided:
        pass
    except Refused as error:
        return set(error.nodes)
    except Error:
        return {()}
    return set()
