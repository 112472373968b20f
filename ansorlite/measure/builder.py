"""The actor that compiles. It imports no torch, so it starts quickly."""

from __future__ import annotations

import os
import tempfile
import time

from ansorlite.errors import Error
from ansorlite.plan.kernel import Binary, KernelSpec, toolchain
from ansorlite.runtime import cache
from ansorlite.runtime.build import BuildError, build


class Builder:
    def __init__(self, wanted: str, scratch_folder: str | None, settings: dict[str, str]) -> None:
        """Triton's own cache goes to folders that are thrown away: ours keeps what matters."""
        self._wanted, self._scratch_folder = wanted, scratch_folder
        os.environ |= {"TRITON_STORE_BINARY_ONLY": "1", "TRITON_DISABLE_LINE_INFO": "1", **settings}
        self._busy_seconds = 0.0
        os.nice(15)  # The search and the measuring actor come first.

    def start(self) -> None:
        import triton  # noqa: F401

        if self._scratch_folder is not None:  # A session that the user started may span machines.
            os.makedirs(self._scratch_folder, exist_ok=True)
        cache.settings()  # Bad ones must stop the worker, and not count against a kernel.
        if toolchain() != self._wanted:
            raise Error(f"the worker has {toolchain()}, but tuning is for {self._wanted}")

    def build(self, spec: KernelSpec, arch: int) -> Binary | str | OSError:
        """The binary, or the compiler's complaint, or what is wrong with this machine."""
        began = time.monotonic()
        try:
            with tempfile.TemporaryDirectory(dir=self._scratch_folder) as folder:
                os.environ["TRITON_CACHE_DIR"] = folder
                return build(spec, arch)
        except BuildError as error:
            return str(error)
        except OSError as error:
            return error
        finally:
            self._busy_seconds += time.monotonic() - began

    def busy_seconds(self) -> float:
        return self._busy_seconds
