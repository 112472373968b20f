"""A module's nearest upsampling takes PyTorch's pixels, also where onnxruntime's are others."""

import pytest
import torch

import ansorlite as al


@pytest.mark.parametrize(
    ("shape", "how"),
    [
        ([14], {"size": 32}),
        ([14, 14], {"size": (2, 28)}),
        ([45, 16], {"scale_factor": (1.4, 1.2)}),
        ([3, 17, 4], {"scale_factor": (1, 0.6, 3)}),
    ],
)
def test_nearest_pixels_are_the_modules(shape, how):
    module = torch.nn.Upsample(**how)
    x = torch.randn(1, 2, *shape, generator=torch.Generator().manual_seed(0))
    assert torch.equal(al.compile(module, inputs=x, device="cpu")(x), module(x))
