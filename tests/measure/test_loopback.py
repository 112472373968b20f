"""Tuning opens no connection that leaves the machine."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import ansorlite as al
from ansorlite.measure import cluster

# In a network namespace of its own, where nothing but loopback exists. Ray is imported first, as
# a user's script might, so that our settings come too late for it to read them by itself.
SCRIPT = """
import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # Brings loopback up.
import ray, ansorlite
assert ansorlite.tune_network("tiny", trials=0, precision="fp16", device="cpu").report.error < 1e-2
assert not ray.is_initialized()
"""


def test_tuning_connects_to_loopback_alone(tmp_path):
    tools = all(map(shutil.which, ["strace", "unshare"]))
    if not tools or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("needs strace, and the right to make a network namespace")
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,sendto",
        "-o",
        tmp_path / "trace",
    ]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "RAY_"))
    }
    subprocess.run(
        ["unshare", "-n", *trace, sys.executable, "-c", SCRIPT], check=True, env=environment
    )
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    assert addresses
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_ray_is_not_started_if_it_cannot_be_kept_on_loopback(monkeypatch):
    with cluster._environment(cluster._LOOPBACK):
        import ray
        from ray._private.node import Node
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    monkeypatch.delattr(Node, "start_api_server")
    with pytest.raises(al.Error, match="cannot be kept on the loopback"), cluster.ray_session():
        pass


def test_each_session_has_a_token_of_its_own_and_needs_no_home(monkeypatch):
    monkeypatch.setenv("HOME", "/dev/null/home")
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setattr(cluster, "cores", lambda: 1)
    tokens = set()
    for _ in range(2):
        with cluster.ray_session() as ray:
            tokens.add(ray.get(ray.remote(lambda: os.environ["RAY_AUTH_TOKEN"]).remote()))
    assert len(tokens) == 2 and "RAY_AUTH_TOKEN" not in os.environ
