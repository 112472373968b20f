"""Caching the results of functions of large objects, which cannot be hashed or compared."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")


def cache_by_identity(function: Callable[..., Result]) -> Callable[..., Result]:
    """Keep results for as long as the first argument lives, unless it is a writable array."""
    results: dict[Hashable, Result] = {}

    @functools.wraps(function)
    def cached(first: Any, *rest: Hashable) -> Result:
        if isinstance(first, np.ndarray) and first.flags.writeable:
            return function(first, *rest)
        if (key := (id(first), *rest)) not in results:
            results[key] = function(first, *rest)
            weakref.finalize(first, results.pop, key, None)
        return results[key]

    return cached
