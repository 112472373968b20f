"""Starting an embedded Ray that talks to nothing but loopback, or joining a user's cluster."""

from __future__ import annotations

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from ctypes import PYFUNCTYPE, c_int, c_void_p, pythonapi
from typing import Any

from ansorlite.errors import Error, expect
from ansorlite.runtime.cores import cores
from ansorlite.runtime.files import scratch_folder

_NO_STATISTICS = {"RAY_USAGE_STATS_ENABLED": "0"}
#: Ray reads these when it is imported. The first makes it use 127.0.0.1 as the node's address,
#: where it would otherwise find one by opening a socket towards a public name server.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", **_NO_STATISTICS}
#: The second keeps Ray from printing the errors of jobs that were queued behind a crash.
_QUIET = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0", "RAY_IGNORE_UNHANDLED_ERRORS": "1"}
_OBJECT_STORE_BYTES = 1 << 30
_CONNECT_SECONDS = 10
_LONGEST_PARENT = 20  # Of Ray's folder. Its sockets lie deep in there, and their paths are limited.
#: Unlike the module `signal`, these work on any thread.
_get_handler = PYFUNCTYPE(c_void_p, c_int)(("PyOS_getsig", pythonapi))
_set_handler = PYFUNCTYPE(c_void_p, c_int, c_void_p)(("PyOS_setsig", pythonapi))


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def ray_session(gpus: Sequence[int] = ()) -> Iterator[Any]:
    """The `ray` module, ready for use. A session that the user started is used as it is."""
    if is_connected():
        yield sys.modules["ray"]
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    chosen = ",".join(visible[number] if visible[0] else str(number) for number in gpus)
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    parent = os.path.abspath(parent if len(parent) <= _LONGEST_PARENT else "/tmp")
    with (
        _environment(_LOOPBACK | _QUIET),
        _own_token(),
        scratch_folder(parent) as folder,
        _group() as group,
    ):
        import ray

        try:
            cards = {"CUDA_VISIBLE_DEVICES": chosen} if gpus else {}
            with _off_the_network(), _environment(cards), _same_signals(), _spawning_in(group):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    num_cpus=cores(),
                    num_gpus=len(gpus),
                    object_store_memory=_OBJECT_STORE_BYTES,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=folder,
                )
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def connect(address: str) -> Iterator[Any]:
    """The `ray` module, connected to a running cluster. On loopback, Ray is kept there."""
    expect("address", address, str, "the host and port of a Ray cluster's head")
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal():
        raise Error(f"address must be the host and port of a Ray cluster's head, not {address!r}")
    if is_connected():
        raise Error("this process is already connected to Ray; shut that down, or give no address")
    try:  # Ray itself would keep trying for minutes.
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError, ValueError) as error:
        raise Error(f"no Ray cluster answers at {address}: {error}") from error
    is_local = host in ("localhost", "[::1]") or host.startswith("127.")
    with _environment((_LOOPBACK if is_local else _NO_STATISTICS) | _QUIET):
        import ray

        with _off_the_network() if is_local else nullcontext(), _same_signals():
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except Exception as error:  # Its errors have no common base.
                ray.shutdown()
                raise Error(f"cannot join the Ray cluster at {address}: {error}") from error
        try:
            yield ray
        finally:
            ray.shutdown()


def nodes_of(ray: Any) -> dict[str, tuple[int, int]]:
    """The cores and GPUs of each living node."""
    resources = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {
        node: (int(has.get("CPU", 0)), int(has.get("GPU", 0))) for node, has in resources.items()
    }


def on_node(actor: Any, node: str | None) -> Any:
    """The actor class, with its instances tied to a node if one is named."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if node is None:
        return actor
    return actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def _own_token() -> Iterator[None]:
    """A new authentication token for one session, so that Ray stores none in the home folder.

    Ray caches the token that it last read, so a cluster joined before or after would get the wrong
    one unless that cache is cleared.
    """
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    forget = AuthenticationTokenLoader.instance().reset_cache
    try:
        with _environment({"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
            forget()
            yield
    finally:
        forget()


@contextmanager
def _group() -> Iterator[int]:
    """A process group that ends with this process, however that ends.

    Left alone, Ray's agents outlive a killed driver by a minute. In a group of their own, its
    servers are also spared a signal that is meant to stop the run in good order.
    """
    command = ["/bin/sh", "-c", "read line; kill -KILL 0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            with suppress(ProcessLookupError):
                os.killpg(leader.pid, signal.SIGKILL)


@contextmanager
def _spawning_in(group: int) -> Iterator[None]:
    """The group does what Ray's `preexec_fn` would. With one, Python would `fork`, which hangs a
    thread that is inside OpenBLAS.
    """
    from ray._private import services

    def spawn(*arguments: Any, **options: Any) -> subprocess.Popen[Any]:
        options.update(preexec_fn=None, process_group=group)
        return subprocess.Popen(*arguments, **options)

    with _patch([(services, "ConsolePopen", spawn)]):
        yield


@contextmanager
def _same_signals() -> Iterator[None]:
    """Ray takes over SIGTERM for good, and would end the process with nothing saved."""
    from ray._private import utils

    handler = _get_handler(signal.SIGTERM)
    try:
        with _patch([(utils, "set_sigterm_handler", lambda _: None)]):
            yield
    finally:
        _set_handler(signal.SIGTERM, handler)  # Its native code has one too.


@contextmanager
def _off_the_network() -> Iterator[None]:
    """Ray's API server asks cloud metadata addresses even with the dashboard off, so skip it.

    The flag is set again here because the user may have imported Ray before we could set its
    variable. Both are private names: if either is gone, Ray must not be started.
    """
    import ray
    from ray._private import node, ray_constants

    hooks = [(node.Node, "start_api_server", lambda *_, **__: None)]
    flags = [(ray_constants, "ENABLE_RAY_CLUSTER", False)]
    changes: list[tuple[Any, str, Any]] = [*hooks, *flags]
    if not all(hasattr(owner, name) for owner, name, _ in changes):
        raise Error(
            f"Ray {ray.__version__} cannot be kept on the loopback interface; install a version "
            "that ansorlite supports, or start Ray yourself before tuning"
        )
    with _patch(changes):
        yield


@contextmanager
def _patch(changes: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    try:
        for owner, name, value in changes:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in originals:
            setattr(owner, name, value)
