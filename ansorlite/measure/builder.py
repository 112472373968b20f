"""The actor that compiles. It imports no torch, so it starts quickly."""

from __future__ import annotations

import os

from ansorlite.plan.kernel import Binary, KernelSpec
from ansorlite.runtime.build import BuildError, build


class Builder:
    def __init__(self, scratch_folder: str, cache_settings: dict[str, str]) -> None:
        """Triton's own cache goes to a folder that is thrown away: ours keeps what matters."""
        os.environ |= {
            "TRITON_CACHE_DIR": scratch_folder,
            "TRITON_STORE_BINARY_ONLY": "1",
            "TRITON_DISABLE_LINE_INFO": "1",
            **cache_settings,
        }
        os.nice(15)  # The search and the measuring actor come first.

    def start(self) -> None:
        import triton  # noqa: F401

    def build(self, spec: KernelSpec, arch: int) -> Binary | str:
        """The binary, or the compiler's complaint."""
        try:
            return build(spec, arch)
        except BuildError as error:
            return str(error)
