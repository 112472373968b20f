"""Memory that runs out, on the host or on a GPU, is an error that the caller can catch as ours."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ansorlite.errors import Error

#: torch raises a plain RuntimeError for the host's memory, and for the driver's own allocations.
_WORDS = "can't allocate memory", "out of memory", "bad_alloc"
_WORTH_RELEASING = 1 << 30


class OutOfMemory(Error):
    """The host or the GPU has too little free memory."""


def raise_if_out_of_memory(error: BaseException, purpose: str) -> None:
    """`purpose` completes "there is not enough memory to"."""
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if is_typed or any(words in str(error) for words in _WORDS):
        detail = str(error).partition("\n")[0][:200]
        text = f"there is not enough memory to {purpose}"
        raise OutOfMemory(f"{text}: {detail}" if detail else text) from error


def release_cached_memory(where: torch.device) -> None:
    """torch keeps what large temporaries took, and no other process can have it meanwhile."""
    if where.type == "cuda" and torch.cuda.memory_reserved(where) > _WORTH_RELEASING:
        torch.cuda.empty_cache()


@contextmanager
def memory_for(purpose: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error, purpose)
        raise
