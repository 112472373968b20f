"""What one candidate may cost."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from ansorlite.errors import Error
from ansorlite.ir import dtypes
from ansorlite.ir.index import highest
from ansorlite.plan.kernel import KernelSpec

_NAMES = "build_timeout", "run_timeout", "compiler_mb", "workspace_mb"
_CITED = re.compile(rf"\(({'|'.join(_NAMES)}) is (\d+(?:\.\d+)?(?:e[+-]\d+)?)\)$")
_MOST = 1e9


@dataclass(frozen=True)
class Limits:
    build_timeout: float = 20.0
    run_timeout: float = 10.0
    #: What a compiler may allocate for one kernel.
    compiler_mb: float = 8192
    #: The GPU memory that a kernel may use beside its tensors.
    workspace_mb: float = 256
    #: How long a cluster may be without a GPU, or without a core.
    unstaffed_seconds: float = 120.0

    def __post_init__(self) -> None:
        for name in _NAMES:
            value, may_be_zero = getattr(self, name), name == "workspace_mb"
            if not isinstance(value, int | float) or not (
                value > 0 or (may_be_zero and value == 0)
            ):
                wanted = "a positive number" + " or zero" * may_be_zero
                raise Error(f"{name} must be {wanted}, not {value!r}")

    @property
    def compiler_bytes(self) -> int:
        return math.ceil(min(self.compiler_mb, _MOST) * 1e6)

    def citation(self, name: str) -> str:
        """The end of the message of a failure that this limit caused."""
        return f"({name} is {getattr(self, name):g})"

    def have_risen(self, message: str) -> bool:
        """Whether the failure was due to a lower limit than this one, and so no longer stands."""
        found = _CITED.search(message)
        return found is not None and float(f"{getattr(self, found[1]):g}") > float(found[2])

    def relax(self) -> Limits:
        """These limits raised to at least the defaults, except on what the result may use."""
        usual = Limits()
        changes = {name: max(getattr(self, name), getattr(usual, name)) for name in _NAMES[:3]}
        return replace(self, **changes)

    def excess(self, spec: KernelSpec) -> str | None:
        """Why the kernel's workspace is too large, if it is."""
        needed = highest(spec.grid[0]) * spec.partial_bytes / 1e6
        if spec.library and spec.arguments:
            needed += math.prod(spec.library.shape) * dtypes.ITEMSIZE[spec.library.dtype] / 1e6
        if needed > self.workspace_mb:
            return f"needs {needed:.3g} MB of workspace {self.citation('workspace_mb')}"
        return None
