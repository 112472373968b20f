"""A norm between products needs no launch, since a row's statistics commute with a product.

The product before it stores `x * gain`, and the mean and the deviation of each run of a row. One
after it takes the former as its operand, and finishes the norm in its epilogue:

    norm(x) @ W = scale * ((x * gain) @ W - centre * (gain @ W)) + bias @ W

So does one that reads the norm as its residual. No weight is copied, and the one rounding, of
`x * gain`, costs about what that of `x` would.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from ansorlite.ir.graph import Alternative, Call, readers_and_writers
from ansorlite.ir.index import Shape, highest
from ansorlite.ir.tensor import Tensor
from ansorlite.tasks.magnitudes import in_float32
from ansorlite.tasks.norm_forms import NormForm, norm_form
from ansorlite.tasks.row_moments import View, can_finish, run_length, with_moments, with_norm

Array = np.ndarray[Any, Any]

#: Gains are scaled to at most 1, so that nothing overflows. They must not then be too small.
_LEAST_GAIN = 1 / 64


@dataclass(frozen=True)
class Storage:
    """A program's weights by their buffers, and the ways to add a weight or a result."""

    constants: Mapping[str, Array]
    add_weight: Callable[[Array, str], Tensor]
    add_result: Callable[[Shape, str], Tensor]


def optional_norm_folds(
    calls: Sequence[Call], ends: Container[str], storage: Storage
) -> list[Alternative]:
    """One for each such norm, or for all of those that have products in common."""
    readers, writers = readers_and_writers(calls)
    changed, groups = dict(enumerate(calls)), list[set[int]]()
    for number, norm in enumerate(calls):
        if (form := norm_form(norm.definition)) is None or norm.outputs[0] in ends:
            continue
        (source,), (result,) = set(norm.inputs) - storage.constants.keys(), norm.outputs
        if len(writers[source]) != 1 or len(changed[writers[source][0]].outputs) > 1:
            continue
        (before,), after = writers[source], readers[result]
        run, vectors = run_length(calls[before].definition), _vectors(norm, form, storage)
        slots = {n: calls[n].inputs.index(result) for n in after}
        if (
            run is None
            or vectors is None
            or len(slots) < len(after)
            or not all(can_finish(calls[n].definition, slots[n], form.x.dtype) for n in after)
        ):
            continue
        fold = _Fold(norm, form, run, vectors, storage)
        changed[before] = fold.start_in(changed[before], source in ends or len(readers[source]) > 1)
        changed |= {n: fold.finish_in(changed[n]) for n in after}
        own = {before, number, *after}
        joined = [group for group in groups if group & own]
        groups = [*(group for group in groups if group not in joined), own.union(*joined)]
    return [
        Alternative(new, frozenset(group - new.keys()))
        for group in groups
        for new in [{n: changed[n] for n in sorted(group) if changed[n] is not calls[n]}]
    ]


def _vectors(norm: Call, form: NormForm, storage: Storage) -> dict[str, Array] | None:
    """Its `gain` over the `largest` gain, and its `bias`; None if the gains cannot be so scaled."""

    def vector(slot: int) -> Array:
        return storage.constants[norm.inputs[slot]].astype(np.float32).ravel()

    ones = np.ones(highest(form.x.tensor.shape[-1]), np.float32)
    gain = math.prod(map(vector, form.gains), start=ones)
    if not 0 < (largest := np.abs(gain).max()) < math.inf:
        return None
    found = {"gain": gain / largest, "largest": largest[None]}
    found |= {} if form.bias is None else {"bias": vector(form.bias)}
    return found if np.mean(found["gain"] ** 2) >= _LEAST_GAIN**2 else None


class _Fold:
    """The buffers of one norm, and the changes that it makes to the calls around it."""

    def __init__(
        self, norm: Call, form: NormForm, run: int, vectors: Mapping[str, Array], storage: Storage
    ) -> None:
        self._norm, self._form, self._run = norm, form, run
        self._vectors, self._storage = vectors, storage
        x = form.x.tensor
        moments = (*x.shape[:-1], x.shape[-1] // run), "float32"
        kinds = (x.shape, x.dtype), moments, moments
        self._stored = tuple(storage.add_result(*kind).name for kind in kinds)
        self._buffer_of = cache(lambda role: storage.add_weight(vectors[role], "float32").name)

    def start_in(self, call: Call, keeps_result: bool) -> Call:
        return replace(
            call,
            definition=with_moments(call.definition, self._run, keeps_result),
            inputs=(*call.inputs, self._buffer_of("gain")),
            outputs=call.outputs * keeps_result + self._stored,
            label=f"{call.label} with its moments",
            parts=(),
        )

    def finish_in(self, call: Call) -> Call:
        norm, slot = self._norm, call.inputs.index(self._norm.outputs[0])
        definition, needs = with_norm(call.definition, slot, self._form, self._run)
        added = (
            self._buffer_of(role) if weight is None else self._product(role, call, weight)
            for role, weight in needs
        )
        return replace(
            call,
            definition=definition,
            inputs=(*call.inputs[:slot], *call.inputs[slot + 1 :], *self._stored, *added),
            label=f"{norm.label.split()[0]} into {call.label}",
            nodes=tuple(dict.fromkeys(norm.nodes + call.nodes)),
            parts=(),
        )

    def _product(self, role: str, call: Call, view: View) -> str:
        """The buffer of a vector's product with one of the call's weights."""
        flat = in_float32(self._storage.constants[call.inputs[view.slot]]).reshape(-1)
        matrix = flat.as_strided(view.shape, view.strides, view.offset)
        product = matrix @ torch.from_numpy(self._vectors[role])
        return self._storage.add_weight(product.numpy(), "float32").name
