"""Moving a result into and out of the larger tensor that a kernel stores it in."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ansorlite.ir.definition import Placement


@dataclass(frozen=True)
class Places:
    #: Of the result, and of what it is stored in.
    shape: tuple[int, ...]
    whole_shape: tuple[int, ...]
    part: Placement | None = None
    #: Each element's place, if the result is scattered.
    flat: torch.Tensor | None = None

    @property
    def is_whole(self) -> bool:
        return self.part is None and self.flat is None

    def put(self, whole: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Write the result into `whole`, and return that."""
        if self.flat is None:
            self.take(whole).copy_(values)
        else:
            kept = self.flat < whole.numel()
            whole.view(-1)[self.flat[kept]] = values[kept].to(whole.dtype)
        return whole

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """The result as `whole` holds it. An element that was dropped is any number."""
        if self.flat is not None:
            return whole.view(-1)[self.flat.clamp(max=whole.numel() - 1)]
        whole, part = whole.view(self.whole_shape), self.part
        return whole.narrow(part.dim, part.start, self.shape[part.dim]) if part else whole
