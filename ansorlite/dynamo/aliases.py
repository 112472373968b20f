"""Arguments that share memory which a graph writes.

Dynamo does not guard how arguments overlap, and AOTAutograd takes only overlaps of one type. So
they are found at each call, and given to the trace as one flat tensor of which each is a view.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ansorlite.errors import Unsupported


@dataclass(frozen=True)
class _View:
    """An argument by its position. Its layout counts real numbers, also if it is complex."""

    position: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_complex: bool
    is_conjugate: bool


@dataclass(frozen=True)
class Overlap:
    views: tuple[_View, ...]
    end: int

    def memory(self, arguments: Sequence[Any]) -> Tensor:
        """The storage up to the views' end. Functionalization would lose an offset into it."""
        first = real_view(arguments[self.views[0].position].detach())
        return first.as_strided([self.end], [1], 0)

    def views_of(self, memory: Tensor) -> dict[int, Tensor]:
        made = {}
        for view in self.views:
            x = memory.as_strided(view.shape, view.strides, view.offset)
            x = torch.view_as_complex(x) if view.is_complex else x
            made[view.position] = x.conj() if view.is_conjugate else x
        return made


def real_view(x: Tensor) -> Tensor:
    """What a tensor's memory holds: a complex one as pairs, without its pending conjugation."""
    return torch.view_as_real(x.conj() if x.is_conj() else x) if x.is_complex() else x


def span(x: Tensor) -> int:
    """How many elements of its storage a tensor covers, from its first to its last."""
    if x.is_contiguous() or not x.numel():
        return x.numel()
    return 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))


def overlaps(tensors: Mapping[int, Tensor], written: Collection[int]) -> tuple[Overlap, ...]:
    """For each storage in which a written tensor overlaps another, all the tensors in it."""
    groups: list[list[int]] = []
    reached = 0
    for start, position in sorted((x.data_ptr(), n) for n, x in tensors.items() if x.numel()):
        if start >= reached:
            groups.append([])
        groups[-1].append(position)
        reached = max(reached, start + span(tensors[position]) * tensors[position].itemsize)
    shared = (g for g in groups if len(g) > 1 and any(n in written for n in g))
    storages = dict.fromkeys(frozenset(_storage(tensors[n]) for n in group) for group in shared)
    return tuple(
        _overlap({n: x for n, x in tensors.items() if _storage(x) in own}) for own in storages
    )


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _overlap(tensors: Mapping[int, Tensor]) -> Overlap:
    reals = {position: real_view(x) for position, x in tensors.items()}
    kinds = {(_storage(x), x.dtype) for x in reals.values()}
    if len(kinds) > 1 or any(x.is_neg() for x in reals.values()):
        raise Unsupported(
            "the graph writes to memory that another of its inputs reads as another type, or "
            "through another storage"
        )
    views = tuple(
        _View(n, x.shape, x.stride(), int(x.storage_offset()), z.is_complex(), z.is_conj())
        for (n, x), z in zip(reals.items(), tensors.values(), strict=True)
    )
    end = max(view.offset + span(reals[view.position]) for view in views)
    return Overlap(views, end)
