"""Temporary files that nobody sees half of, and that do not outlast a killed process for long.

Whoever uses one holds a lock on it. The lock ends with its process, so a free one marks litter.
"""

from __future__ import annotations

import errno
import fcntl
import glob
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ansorlite.errors import Error

PARTIAL = f".{'[0-9a-f]' * 32}.partial"
_SCRATCH = "ansorlite-run-"
_DESCRIPTORS = "/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/"
_LONGEST_PREFIX = 200  # In bytes, so that a partial file's name stays within the usual 255.


@contextmanager
def replacing(path: Path, *, tidy: bool = True) -> Iterator[BinaryIO]:
    """Write a file. The old one stays as it was unless the new one is written to its end.

    A symbolic link is followed, and the file keeps its mode and, where allowed, its owner. A device
    or a pipe is written to, not replaced.
    """
    old = _writable_status(path)
    if is_stream(path):
        with tempfile.TemporaryFile() as file:  # Writers may seek.
            yield file
            file.seek(0)
            with path.open("ab") as stream:
                shutil.copyfileobj(file, stream)
        return
    path = Path(os.path.realpath(path))
    if tidy:
        sweep(path.parent, glob.escape(_partial_prefix(path)) + PARTIAL)
    with _partial(path, old) as partial:
        with partial.open("wb") as file:
            if old is not None:
                _inherit(file.fileno(), old)
            yield file
        try:
            partial.replace(path)
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EPERM):
                raise
            shutil.copyfile(partial, path)  # A mount point, or another's file in a sticky folder.


def check_writable(path: Path) -> None:
    """Raise the OSError that `replacing` would, and leave nothing behind."""
    old = _writable_status(path)
    if not is_stream(path):
        with _partial(Path(os.path.realpath(path)), old) as partial:
            partial.write_bytes(b"\0")  # A full disk still takes empty files.


def is_stream(path: Path) -> bool:
    """Whether it is a device, a pipe or one of this process's descriptors."""
    is_descriptor = os.path.abspath(path).startswith(_DESCRIPTORS)
    return path.exists() and not path.is_dir() and (is_descriptor or not path.is_file())


def _writable_status(path: Path) -> os.stat_result | None:
    """The status of the file that is there now. It is an error if that may not be written."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not os.access(path, os.W_OK, effective_ids=True):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return status


def _partial_prefix(path: Path) -> str:
    return "." + os.fsdecode(os.fsencode(path.name)[:_LONGEST_PREFIX])


def _partial(path: Path, old: os.stat_result | None) -> AbstractContextManager[Path]:
    """An empty file beside the path. It is private until it is given the old file's mode."""

    def create() -> Path:
        made = path.with_name(f"{_partial_prefix(path)}.{uuid.uuid4().hex}.partial")
        made.touch(0o666 if old is None else 0o600, exist_ok=False)
        return made

    return _create_locked(create)


def _inherit(handle: int, old: os.stat_result) -> None:
    for user, group in (-1, old.st_gid), (old.st_uid, -1):
        with suppress(OSError):  # Only root may give a file away.
            os.fchown(handle, user, group)
    with suppress(OSError):  # Some file systems have no modes.
        os.fchmod(handle, stat.S_IMODE(old.st_mode))


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Processes that lock the same folder take turns, where its file system has locks."""
    with ExitStack() as stack:
        with suppress(OSError):
            fcntl.flock(stack.enter_context(_open(folder.resolve())), fcntl.LOCK_EX)
        yield


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[str]:
    """A temporary folder. Those that killed runs left beside it are removed."""

    def create() -> Path:
        try:
            sweep(Path(parent or tempfile.gettempdir()), _SCRATCH + "?" * 8)
            return Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=parent))
        except OSError as error:
            raise Error(f"cannot make a temporary folder; set TMPDIR: {error}") from error

    with _create_locked(create) as folder:
        yield os.fspath(folder)


def sweep(folder: Path, pattern: str) -> None:
    """Remove what matches, is this user's, and is held by no process."""
    for path in folder.glob(pattern):
        with suppress(OSError), _open(path) as handle:
            if os.fstat(handle).st_uid == os.getuid():
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(path)


@contextmanager
def _create_locked(create: Callable[[], Path]) -> Iterator[Path]:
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
def _open(path: Path) -> Iterator[int]:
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
