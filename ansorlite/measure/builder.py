"""The actor that compiles. It imports no torch, so it starts quickly."""

from __future__ import annotations

import os
import re
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ansorlite.errors import Error
from ansorlite.measure.limits import Limits
from ansorlite.measure.pool import Failure
from ansorlite.plan.kernel import Binary, KernelSpec, toolchain
from ansorlite.runtime import cache, files
from ansorlite.runtime.build import BuildError, CompilerKilled, build

_NO_MEMORY = re.compile(r"MemoryError|bad_alloc|[Mm]emory allocation failure|out of memory")


class Builder:
    def __init__(self, wanted: str, scratch_folder: str | None, settings: dict[str, str]) -> None:
        """Triton's own cache goes to folders that are thrown away: ours keeps what matters."""
        self._wanted, self._scratch_folder = wanted, scratch_folder
        os.environ |= {"TRITON_DISABLE_LINE_INFO": "1", **settings}
        self._busy_seconds = 0.0
        os.nice(5)  # The search and the measuring actor come first. More starves it on a busy host.

    def start(self) -> None:
        import triton  # noqa: F401

        if self._scratch_folder is not None and not os.path.isdir(self._scratch_folder):
            self._scratch_folder = None  # A session that the user started may span machines.
        cache.settings()  # Bad ones must stop the worker, and not count against a kernel.
        if toolchain() != self._wanted:
            raise Error(f"the worker has {toolchain()}, but tuning is for {self._wanted}")

    def build(self, spec: KernelSpec, arch: int, limits: Limits) -> Binary | Failure | Exception:
        """The binary, or what is wrong with the kernel, or what is wrong with this machine."""
        began = time.monotonic()
        try:
            with self._own_folder(), _at_most(limits.compiler_bytes):
                return build(spec, arch)
        except CompilerKilled as error:
            return Failure("crash", str(error), is_sure=False)
        except (BuildError, MemoryError) as error:
            if _NO_MEMORY.search(repr(error)):
                cause = f"the compiler ran out of memory {limits.citation('compiler_mb')}"
                return Failure("too_large", cause, is_sure=False)
            return Failure("compile_error", str(error))
        except (OSError, Error) as error:
            return error
        finally:
            self._busy_seconds += time.monotonic() - began

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        with self._own_folder():
            return function(*arguments)

    @contextmanager
    def _own_folder(self) -> Iterator[None]:
        """Send temporary files, Triton's too, to our own folder: a killed compiler leaves them."""
        with ExitStack() as stack:
            folder = stack.enter_context(files.scratch_folder(self._scratch_folder))
            stack.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
            os.environ["TRITON_CACHE_DIR"] = tempfile.tempdir = folder
            yield

    def busy_seconds(self) -> float:
        return self._busy_seconds


@contextmanager
def _at_most(more_bytes: int) -> Iterator[None]:
    """Limit what this process can allocate from now on. The assembler inherits the limit."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limit = min([held + more_bytes, *(each for each in before if each != resource.RLIM_INFINITY)])
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
