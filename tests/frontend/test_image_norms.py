"""GroupNorm and InstanceNorm of images and signals."""

import io

import pytest
import torch
from torch import nn

import ansorlite as al
from support.building import program_of
from support.graphs import relative_error

pytestmark = pytest.mark.filterwarnings("ignore")
NORMS = {
    "groups": lambda: nn.GroupNorm(2, 12),
    "instances": lambda: nn.InstanceNorm2d(12, affine=True),
}


def exported(module, x, **options):
    torch.onnx.export(module, x, file := io.BytesIO(), dynamo=False, input_names=["x"], **options)
    return file.getvalue()


def seeded(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module.eval()


@pytest.mark.parametrize("norm", NORMS)
def test_a_large_mean_cancels_no_digits(norm, device):
    module = seeded(NORMS[norm]())
    x = 300 + torch.randn(2, 12, 70, 61) + torch.randn(2, 12, 70, 1)
    model = al.compile(exported(module, x), device=device)
    assert len(model.sources) == 3
    assert relative_error(model(x.numpy()), module.double()(x.double()).detach()) < 5e-5


def test_a_range_of_sizes_in_fp16(device):
    module = seeded(nn.Sequential(nn.Conv2d(3, 12, 1), NORMS["groups"](), nn.SiLU()))
    file = exported(module, torch.randn(1, 3, 9, 9), dynamic_axes={"x": {2: "h", 3: "w"}})
    model = al.compile(file, shapes={"h": (1, 40), "w": (2, 40)}, precision="fp16", device=device)
    for size in (1, 2), (9, 40):
        x = 500 * torch.randn(1, 3, *size)  # Its variance is beyond fp16.
        assert relative_error(model(x.numpy()), module(x).detach()) < 2e-3


@pytest.mark.parametrize("length", [40, 1024, 1100])
def test_a_signal_with_a_large_mean(length, device):
    module = seeded(NORMS["groups"]())
    x = 300 + torch.randn(2, 12, length) + torch.linspace(0, 5, length)
    model = al.compile(exported(module, x), device=device)
    assert len(model.sources) == (1 if length < 100 else 3)
    assert relative_error(model(x.numpy()), module.double()(x.double()).detach()) < 5e-5


def test_a_range_of_lengths(device):
    module = seeded(NORMS["groups"]())
    file = exported(module, torch.randn(1, 12, 9), dynamic_axes={"x": {2: "t"}})
    model = al.compile(file, shapes={"t": (1, 2000)}, device=device)
    for x in (torch.randn(1, 12, length) for length in (1, 128, 300)):
        assert relative_error(model(x.numpy()), module(x).detach()) < 1e-5


@pytest.mark.parametrize("side", [10, 130])
def test_convolutions_around_a_group_norm_stay_channels_last(side):
    layers = nn.Conv2d(3, 12, 3), NORMS["groups"](), nn.SiLU(), nn.Conv2d(12, 4, 3)
    file = exported(seeded(nn.Sequential(*layers)), torch.randn(1, 3, side, side + 10))
    last = program_of(file, precision="fp16").calls[-1].definition
    assert (last.inputs[0].shape, last.inputs[0].dtype) == ((1, side - 2, side + 8, 12), "float16")
