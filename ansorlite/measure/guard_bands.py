"""Guard bands around buffers catch out-of-bounds writes, which a GPU lets pass unnoticed."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ansorlite.plan.kernel import KernelSpec
from ansorlite.runtime.device import Device, Scratch

_BYTES = 64 << 10  # On each side. A multiple of any alignment that could change a time.
_PATTERN = 0xA5


class GuardBands:
    def __init__(self) -> None:
        self._bands: list[torch.Tensor] = []

    def around(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of the tensor, with a known pattern before and after it."""
        size = tensor.nbytes
        if not size:
            return tensor
        whole = torch.full((size + 2 * _BYTES,), _PATTERN, dtype=torch.uint8, device=tensor.device)
        self._bands += whole[:_BYTES], whole[-_BYTES:]
        return whole[_BYTES:-_BYTES].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    @property
    def are_intact(self) -> bool:
        return not self._bands or bool((torch.cat(self._bands) == _PATTERN).all())


def guarded_memory(
    spec: KernelSpec, outputs: Sequence[torch.Tensor], device: Device
) -> tuple[list[torch.Tensor], Scratch, GuardBands]:
    """Fresh memory for all that the kernel may write: copies of `outputs`, and its scratch."""
    bands, scratch = GuardBands(), Scratch(device.where)
    scratch.make_room(spec)
    scratch.partials, scratch.arrivals = map(bands.around, (scratch.partials, scratch.arrivals))
    return list(map(bands.around, outputs)), scratch, bands


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    return not first.numel() or torch.equal(
        *(x.flatten().view(torch.uint8) for x in (first, second))
    )
