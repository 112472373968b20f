import os

import pytest

from ansorlite.runtime import cores

V1, V2 = "4:memory:/\n3:cpu,cpuacct:/jobs/7\n0::/", "0::/jobs/7"


def version1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "10000000 100000\n"}, 64),
        ("0::/", {"cpu.max": "25000 100000\n"}, 1),
        (V2, {"jobs/7/cpu.max": "125000 50000\n"}, 3),
        (V2, {"jobs/7/cpu.max": "800000 100000\n", "jobs/cpu.max": "200000 100000\n"}, 2),
        (V2, {"jobs/8/cpu.max": "100000 100000\n"}, 64),
        (V1, version1("cpu", 600000), 6),  # Docker mounts the container's group as the root.
        (V1, version1("cpu", -1) | version1("cpu/jobs/7", 500000), 5),
        (V1, version1("cpu", -1), 64),
        (None, {}, 64),
    ],
)
def test_the_tightest_of_affinity_and_quotas_counts(
    memberships, files, expected, tmp_path, monkeypatch
):
    for name, text in (files | ({"cgroup": memberships} if memberships else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_MOUNT", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert cores.cores() == expected
