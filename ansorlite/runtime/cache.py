"""Compiled kernels on disk. Those unused for longest go when the cache outgrows its limit."""

from __future__ import annotations

import atexit
import hashlib
import os
import re
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from ansorlite.errors import Error
from ansorlite.plan.kernel import toolchain
from ansorlite.runtime.files import PARTIAL, replacing, scratch_folder, sweep

_FOLDER, _LIMIT = "ANSORLITE_CACHE", "ANSORLITE_CACHE_MB"
_DEFAULT_MEGABYTES = 1024
_TRIM_EVERY = 64  # Stores, on average: counting by digest needs no state between processes.
_DIGEST = re.compile(r"[0-9a-f]{20}")
_LINE_INFO = "TRITON_DISABLE_LINE_INFO"
_REDIRECTING = threading.Lock()


def _folder() -> Path:
    home = os.path.expanduser("~")  # It stays "~" for a user who has none: nothing is cached then.
    base = os.environ.get("XDG_CACHE_HOME") or Path(os.devnull if home == "~" else home, ".cache")
    return Path(os.environ.get(_FOLDER) or Path(base) / "ansorlite")


def _megabytes() -> int:
    text = os.environ.get(_LIMIT) or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise Error(f"{_LIMIT} must be a whole number of megabytes, not {text!r}")
    return int(text)


def settings() -> dict[str, str]:
    """The environment that gives another process this cache."""
    asked = {_LINE_INFO: os.environ[_LINE_INFO]} if _LINE_INFO in os.environ else {}
    return {_FOLDER: os.fspath(_folder()), _LIMIT: str(_megabytes()), **asked}


def ensure_triton_cache() -> None:
    """Triton compiles only into a cache of its own. If that is read-only, use a temporary one."""
    from triton import knobs

    with _REDIRECTING:
        try:
            os.makedirs(knobs.cache.dir, exist_ok=True)
            tempfile.TemporaryFile(dir=knobs.cache.dir).close()
        except OSError:
            atexit.register((until_exit := ExitStack()).close)
            knobs.cache.dir = until_exit.enter_context(scratch_folder())


def _triton_settings(arch: int) -> str | None:
    """A digest of Triton's knobs and environment variables that change the machine code.

    None while Triton is told to compile anew, or lets files or hooks change its stages.
    """
    from triton import knobs
    from triton._C.libtriton import get_cache_invalidating_env_vars
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend, get_ptxas

    how = knobs.compilation
    if how.always_compile or how.override or knobs.runtime.add_stages_inspection_hook:
        return None
    variables = dict(get_cache_invalidating_env_vars())
    # Workers leave line tables out, which changes no instruction. Their builds serve everyone but
    # a user who asks for the tables.
    if how.disable_line_info:
        variables.pop(_LINE_INFO, None)
    try:
        options = CUDABackend(GPUTarget("cuda", arch, 32)).parse_options({}).hash()
        assembler = get_ptxas(arch)
    except (OSError, RuntimeError, ValueError):  # The build fails too, and says why.
        return None
    others = (
        knobs.nvidia.disable_ptxas_opt,
        knobs.nvidia.mock_ptx_version,
        knobs.language.fp32_default,
        how.instrumentation_mode,
    )
    facts = sorted(variables.items()), options, assembler.path, assembler.version, others
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _path(arch: int, digest: str) -> Path | None:
    """Where a kernel is kept, unless this build must not be cached."""
    key = _triton_settings(arch)
    return None if key is None else _folder() / toolchain() / f"sm_{arch}-{key}" / digest


def fetch(arch: int, digest: str) -> bytes:
    """Empty if there is no such entry."""
    path, content = _path(arch, digest), b""
    if path is None:
        return content
    with suppress(OSError):
        content = path.read_bytes()
        os.utime(path)
    return content


def store(arch: int, digest: str, content: bytes) -> None:
    path, limit = _path(arch, digest), _megabytes() * 10**6
    if path is None:
        return
    with suppress(OSError):  # A cache that cannot be written costs only time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, tidy=False) as file:
            file.write(content)
        if int(digest, 16) % _TRIM_EVERY == 0:
            _trim(limit)


def tidy() -> None:
    """Remove the halves of entries that killed runs left."""
    with suppress(OSError):
        sweep(_folder(), f"triton-*/sm_*/.*{PARTIAL}")


def _trim(limit: int) -> None:
    entries = []
    for path in _folder().glob("triton-*/sm_*/*"):
        with suppress(FileNotFoundError):  # Another process is trimming too.
            if _DIGEST.fullmatch(path.name):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
