"""Compiled kernels on disk. Those unused for longest go when the cache outgrows its limit."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from ansorlite.errors import Error
from ansorlite.plan.kernel import toolchain
from ansorlite.runtime.files import PARTIAL, replacing, sweep

_FOLDER, _LIMIT = "ANSORLITE_CACHE", "ANSORLITE_CACHE_MB"
_DEFAULT_MEGABYTES = 1024
_TRIM_EVERY = 64  # Stores, on average: counting by digest needs no state between processes.
_DIGEST = re.compile(r"[0-9a-f]{20}")


def _folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get(_FOLDER) or Path(base) / "ansorlite")


def _megabytes() -> int:
    text = os.environ.get(_LIMIT) or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise Error(f"{_LIMIT} must be a whole number of megabytes, not {text!r}")
    return int(text)


def settings() -> dict[str, str]:
    """The environment that gives another process this cache."""
    return {_FOLDER: os.fspath(_folder()), _LIMIT: str(_megabytes())}


def _path(arch: int, digest: str) -> Path:
    return _folder() / toolchain() / f"sm_{arch}" / digest


def fetch(arch: int, digest: str) -> bytes:
    """Empty if there is no such entry."""
    path, content = _path(arch, digest), b""
    with suppress(OSError):
        content = path.read_bytes()
        os.utime(path)
    return content


def store(arch: int, digest: str, content: bytes) -> None:
    path, limit = _path(arch, digest), _megabytes() * 10**6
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
