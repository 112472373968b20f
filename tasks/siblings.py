"""Horizontal fusion: calls that do not depend on one another share a launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence, Set
from functools import lru_cache

from ansorlite.ir import dtypes
from ansorlite.ir.definition import Definition
from ansorlite.ir.graph import Call
from ansorlite.ir.index import Symbol, bounds, highest
from ansorlite.tasks.composing import side_by_side
from ansorlite.tasks.products import plain_operand

_MOST_MEMBERS = 8  # Each adds its own code to the kernel.
_SMALL = 1 << 12  # Elements, for which the launch takes all the time.
#: A lookup in a table has little code, and up to this many results leave most of the GPU idle.
_MOST_LOOKUPS, SMALL_LOOKUP = 32, 1 << 18


def merge_siblings(calls: Sequence[Call], awaited: Set[Symbol | str]) -> list[Call]:
    """Products of one operand merge. So do small kernels that read the same tensors, or tables.

    A call joins an earlier one, if all that it reads has been written by then. Both must follow
    from the same of the `awaited` sizes and buffers, which come only after the host has waited.
    """
    groups: list[list[Call]] = []
    written_by: dict[str, int] = {}
    open_groups: dict[Hashable, int] = {}
    waits = defaultdict[str, frozenset[Symbol | str]](frozenset)
    for call in calls:
        own = awaited & {*call.inputs, *call.definition.symbols}
        earlier = frozenset(own).union(*(waits[name] for name in call.inputs + call.outputs))
        waits.update(dict.fromkeys(call.outputs, earlier))
        family = _family(call, written_by)
        number = open_groups.get((family, earlier), -1)
        is_ready = all(written_by.get(name, -1) < number for name in call.inputs)
        if family is None or number < 0 or not is_ready or not _may_join(groups[number], call):
            number = open_groups[family, earlier] = len(groups)
            groups.append([])
        groups[number].append(call)
        written_by |= {name: max(number, written_by.get(name, 0)) for name in call.outputs}
    return [group[0] if len(group) == 1 else _merge(group) for group in groups]


def _family(call: Call, written_by: Mapping[str, int]) -> Hashable:
    definition = call.definition
    if definition.part is not None or definition.earlier:
        return None
    if (slot := plain_operand(definition)) is not None:
        return definition.precision, call.inputs[slot]
    if _is_small_lookup(call):
        return definition.precision, "tables"
    is_large = not definition.symbols and highest(definition.outputs[0].size) > _SMALL
    if (is_large and not definition.scatters) or _has_products(definition):
        return None
    read = (name for name, x in zip(call.inputs, definition.inputs, strict=True) if not x.constant)
    return definition.precision, frozenset(written_by.get(name, name) for name in read)


def _is_small_lookup(call: Call) -> bool:
    """Whether it only takes rows of weights by indices, as each feature of a recommender does."""
    definition = call.definition
    reads_only_weights = all(x.constant or x.dtype in dtypes.INTEGERS for x in definition.inputs)
    is_small = bounds(definition.outputs[0].size)[0] <= SMALL_LOOKUP
    return bool(call.lookups) and reads_only_weights and is_small and not definition.scatters


@lru_cache(maxsize=1024)
def _has_products(definition: Definition) -> bool:
    return any(stage.reductions and len(stage.sources) > 1 for stage in definition.stages)


def _may_join(group: Sequence[Call], call: Call) -> bool:
    if _is_small_lookup(call):
        return len(group) < _MOST_LOOKUPS
    members = [x.definition for x in (*group, call)]
    is_alike = group[0].definition.outputs[0].shape == call.definition.outputs[0].shape
    is_wanted = plain_operand(call.definition) is not None or any(x.scatters for x in members)
    return len(group) < _MOST_MEMBERS and (is_wanted or is_alike)


def _merge(group: Sequence[Call]) -> Call:
    """Each member has its own copy of a weight's parameter, since it may pack it otherwise."""
    slots: dict[tuple[str, int], int] = {}
    members = []
    for number, call in enumerate(group):
        pairs = zip(call.inputs, call.definition.inputs, strict=True)
        keys = [slots.setdefault((name, number * x.constant), len(slots)) for name, x in pairs]
        members.append((call.definition, tuple(keys), len(call.lookups)))
    return Call(
        side_by_side(tuple(members)),
        tuple(name for name, _ in slots),
        tuple(name for call in group for name in call.outputs),
        " beside ".join(call.label for call in group),
        tuple(dict.fromkeys(node for call in group for node in call.nodes)),
        lookups=tuple(lookup for call in group for lookup in call.lookups),
    )
