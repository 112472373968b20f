"""Occupancy caps: an even share of the programs fits on a multiprocessor, and no more."""

import pytest
import torch

import ansorlite as al
from ansorlite.plan.occupancy_cap import padded_bytes
from ansorlite.plan.target import TARGETS
from support.graphs import by_onnxruntime, model_of, normal, relative_error

H100 = TARGETS["h100"]
X = {"x": normal(200, 64)}
NETWORK = model_of("a = MatMul(x, w); y = LogSoftmax(a)", X, weights={"w": normal(64, 4096) / 8})


@pytest.mark.parametrize("share", range(1, 32))
def test_exactly_an_even_share_fits_in_hoppers_228_kib(share):
    for programs in 132 * (share - 1) + 1, 132 * share:
        each = padded_bytes(programs, 32, H100) + 1024
        assert share * each <= 228 * 1024 < (share + 1) * each
        assert (share + 1) * (each - 128) <= 228 * 1024


def test_a_kernel_that_cannot_pile_up_keeps_its_l1_cache():
    assert padded_bytes(132, 1, H100) == padded_bytes(133, 2, H100) == 0
    assert padded_bytes(1_000_000, 32, H100) == 0


def test_an_untuned_network_is_spaced_and_stays_so_when_saved(device, tmp_path):
    target = "h100" if device == "cpu" else None
    al.compile(NETWORK, precision="fp16", device=device, target=target).save(tmp_path / "m.ansor")
    model = al.load(tmp_path / "m.ansor", device=device)
    assert {launch.flags.spaced for launch in model.executable.package.plan.launches} == {True}
    assert relative_error(model.run(X)["y"], by_onnxruntime(NETWORK, X)["y"]) < 5e-3


@pytest.mark.gpu
def test_the_driver_agrees_on_how_many_programs_fit():
    from cuda.bindings import driver

    from ansorlite.runtime.driver import call
    from ansorlite.runtime.gpu import gpu

    card = gpu(torch.cuda.current_device())
    model = al.compile(model_of("y = Neg(x)", {"x": normal(4096)}))
    (binary,) = model.executable.package.binaries.values()
    function, fitting = card.function(binary), driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
    assert function.occupancy > 2
    for share in range(1, function.occupancy):
        size = padded_bytes(share * card.target.multiprocessors, function.occupancy, card.target)
        with card.current():
            assert call(fitting, function.handle, binary.threads, size) == share
