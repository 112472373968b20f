"""How many CPU cores this process can keep busy."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: For cgroup v2 and v1: the controller's name, and the files that hold its quota and its period.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def cores() -> int:
    """The cores in its affinity mask, or a container's CPU quota, rounded up, if that is less."""
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def _quotas() -> Iterator[int]:
    """The CPU quotas, in cores, of this process's cgroup and of each above it.

    A container sees its own cgroup as the root.
    """
    groups = _groups()
    for controller, names in _QUOTA_FILES.items():
        group = PurePosixPath(groups.get(controller, "").lstrip("/"))
        for level in group, *group.parents:
            with suppress(OSError, ValueError):  # No such controller here, or a quota of "max".
                text = " ".join((_MOUNT / controller / level / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield -(-quota // period)


def _groups() -> dict[str, str]:
    """The path of this process's cgroup, by controller."""
    try:
        rows = [line.split(":", 2) for line in _MEMBERSHIPS.read_text().splitlines()]
    except OSError:
        return {}
    return {name: path for _, controllers, path in rows for name in controllers.split(",")}
