"""Temporary files that nobody sees half of, and that do not outlast a killed process for long.

Whoever uses one holds a lock on it. The lock ends with its process, so a free one marks litter.
"""

from __future__ import annotations

import errno
import fcntl
import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ansorlite.errors import Error

PARTIAL = f".{'[0-9a-f]' * 32}.partial"
_SCRATCH = "ansorlite-run-"


@contextmanager
def replacing(path: Path, *, tidy: bool = True) -> Iterator[BinaryIO]:
    """The old file stays as it was unless the new one is written to its end."""
    if not path.name:
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if tidy:
        sweep(path.parent, f".{glob.escape(path.name)}{PARTIAL}")

    def create() -> Path:
        (made := path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")).touch()
        return made

    with _held(create) as partial:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[str]:
    """A temporary folder. Those that killed runs left beside it are removed."""

    def create() -> Path:
        try:
            sweep(Path(parent or tempfile.gettempdir()), _SCRATCH + "?" * 8)
            return Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=parent))
        except OSError as error:
            raise Error(f"cannot make a temporary folder; set TMPDIR: {error}") from error

    with _held(create) as folder:
        yield os.fspath(folder)


def sweep(folder: Path, pattern: str) -> None:
    """Remove what matches, is this user's, and is held by no process."""
    for path in folder.glob(pattern):
        with suppress(OSError), _opened(path) as handle:
            if os.fstat(handle).st_uid == os.getuid():
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(path)


@contextmanager
def _held(create: Callable[[], Path]) -> Iterator[Path]:
    while True:  # Another process may sweep it away before it is locked.
        path = create()
        try:
            handle = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            with suppress(OSError):  # Where there are no locks, nothing is swept either.
                fcntl.flock(handle, fcntl.LOCK_SH)
            if path.exists():
                yield path
                return
        finally:
            _remove(path)
            os.close(handle)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    handle = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield handle
    finally:
        os.close(handle)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
