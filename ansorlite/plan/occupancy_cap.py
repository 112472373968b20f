"""The occupancy cap (stored as `spaced`), which spreads programs evenly over multiprocessors.

A launch that starts early finds room first on the few multiprocessors that the kernel ahead has
left idle, and its programs pile up there. Shared memory that they ask for and never use stops that.
"""

from __future__ import annotations

from ansorlite.plan.target import Target

_RESERVED = 1024  # Bytes of shared memory that the driver adds to each program's.
_GRAIN = 128


def crowding_out(share: int, target: Target) -> int:
    """The least shared memory with which no more than `share` programs fit on a multiprocessor."""
    each = (target.shared_memory + _RESERVED) // (share + 1) - _RESERVED
    return (each // _GRAIN + 1) * _GRAIN


def padded_bytes(programs: int, occupancy: int, target: Target) -> int:
    """The shared memory that caps a launch of which `occupancy` programs fit; 0 if no need."""
    share = max(-(-programs // target.multiprocessors), 1)
    return crowding_out(share, target) if occupancy > share else 0
