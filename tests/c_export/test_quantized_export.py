"""Quantized models run in C, and give the Python model's bits."""

from contextlib import closing

import pytest

import ansorlite as al
from support import quantized
from support.c_client import Client, StandIn, build_driver


@pytest.mark.parametrize(
    "make",
    [
        lambda: quantized.requantized_product(20, 32, 64),
        lambda: quantized.requantized_product(20, 32, 64, quantized.FP8, (0, 0)),
        lambda: quantized.packed_product(1, 32, 256),
    ],
)
def test_narrow_types_are_exported(make, device, tmp_path):
    file, inputs = make()
    model = al.compile(file, device=device, target="h100" if device == "cpu" else None)
    model.export(folder := tmp_path / "export", name="m")
    driver = build_driver(tmp_path / "driver.so") if device == "cpu" else None
    stand_in = driver and StandIn(driver, model.contents())
    with closing(Client(folder, "m", driver)) as client:
        assert client.run(inputs)["y"].tobytes() == model(inputs["x"]).tobytes()
    assert not (stand_in and stand_in.errors)
