"""The benchmarks' own networks have the published sizes, and their operators mean the vendor's."""

import pytest
import torch

import ansorlite as al
from ansorlite.tasks import catalogue
from benchmarks import detector, diffusion, operators
from support.graphs import relative_error


@pytest.mark.parametrize(
    ("make", "inputs", "output", "parameters"),
    [
        # The counts of diffusers' modules, and of YOLOv8s less the 16 bins that are a buffer here.
        (diffusion.vae_decoder, [(1, 4, 32, 32)], (1, 3, 256, 256), 49_490_199),
        (diffusion.UNet, [(2, 4, 64, 64), (2,), (2, 77, 768)], (2, 4, 64, 64), 107_431_044),
        (lambda: detector.Detector(640), [(1, 3, 640, 640)], (1, 84, 8400), 11_166_560 - 16),
    ],
)
def test_a_network_has_the_published_size(make, inputs, output, parameters):
    with torch.device("meta"):
        module = make().eval()
        assert module(*map(torch.empty, inputs)).shape == output
    assert sum(x.numel() for x in module.parameters()) == parameters


def test_group_norm_is_pytorchs(device):
    torch.manual_seed(0)
    x = (torch.randn(2, 3, 5, 96) * torch.rand(96) + torch.randn(96)).half()
    gain, bias = torch.randn(2, 96).half()
    kernel = al.auto_schedule(catalogue.group_norm(2, 3, 5, 96, 32), trials=0, device=device)
    wanted = operators.group_norm(x.double(), gain.double(), bias.double())
    assert relative_error(kernel(x.numpy(), gain.numpy(), bias.numpy()), wanted.numpy()) < 1e-3
    with pytest.raises(al.Error, match="10 channels do not fall into 4 groups"):
        catalogue.group_norm(1, 2, 2, 10, 4)
