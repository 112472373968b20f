"""Flags through which kernels report an index outside its table.

They lie in the host's pinned memory. A clean run never writes them, and reading them needs no wait.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ansorlite.errors import Error
from ansorlite.plan.plan import Launch
from ansorlite.runtime.tensors import host_zeros


class IndexFault(Error):
    """A run met an index outside its table."""


class IndexFaults:
    def __init__(self, launches: Iterable[Launch], where: torch.device) -> None:
        self._starts, self._nodes = flag_layout(launches)
        self._flags = host_zeros(self, len(self._nodes), torch.int32, where)
        self._bytes, self._clean = self._flags.numpy().view("u1").data, bytes(self._flags.nbytes)

    def flags_of(self, launch: Launch) -> torch.Tensor | None:
        nodes = suspects(launch)
        return self._flags[self._starts[nodes] :][: len(nodes)] if nodes else None

    def check(self, *, earlier: bool = False) -> None:
        """Raise what kernels have reported since the last check."""
        if self._bytes == self._clean:
            return
        flags = zip(self._nodes, self._flags.tolist(), strict=True)
        nodes = " and ".join(dict.fromkeys(node for node, flag in flags if flag))
        if self._flags.is_pinned() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()  # Or the rest of that run would report it again.
        self._flags.zero_()
        cause = f"{nodes} was given an index outside its table"
        if earlier:
            cause = f"in an earlier call, {cause}, so that call's results are not valid"
        raise IndexFault(cause)


def flag_layout(launches: Iterable[Launch]) -> tuple[dict[tuple[str, ...], int], list[str]]:
    """The first flag of the launches with the same `suspects`, and the node behind each flag."""
    starts: dict[tuple[str, ...], int] = {}
    names: list[str] = []
    for launch in launches:
        if (nodes := suspects(launch)) and nodes not in starts:
            starts[nodes] = len(names)
            names += [*nodes, *[""] * (-len(nodes) % 4)]  # Pointers are 16-byte aligned.
    return starts, names


def suspects(launch: Launch) -> tuple[str, ...]:
    """The node that each of a kernel's index-fault flags stands for."""
    count = launch.spec.fault_flags
    return launch.lookups[:count] + ("the kernel",) * (count - len(launch.lookups))
