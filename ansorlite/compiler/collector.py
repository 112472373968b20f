"""Sparing passes that make many small objects from Python's garbage collector."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30
_FEW = 10_000  # Python 3.12 freezes a few hundred objects of its own.
_lock, _freezing = threading.Lock(), threading.Lock()


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Each one walks all of torch's objects. Young garbage is still collected."""
    if not _lock.acquire(blocking=False):  # An outer pass, or another thread's, has seen to it.
        yield
        return
    usual = gc.get_threshold()
    try:
        gc.set_threshold(*usual[:2], _NEVER)
        yield
    finally:
        gc.set_threshold(*usual)
        _lock.release()


@contextmanager
def sparing_older_objects() -> Iterator[None]:
    """For long work: full collections go on, but pass over every object that is there now."""
    # If the program freezes objects itself, thawing would undo that. Counting walks them all, so
    # the lock is then kept, and they are never counted again.
    if not _freezing.acquire(blocking=False) or gc.get_freeze_count() > _FEW:
        yield
        return
    try:
        gc.freeze()
        yield
    finally:
        gc.unfreeze()
        _freezing.release()
