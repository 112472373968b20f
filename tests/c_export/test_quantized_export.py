"""Quantized models run in C, where the exported example checks their answers."""

import pytest
from c_export.test_export import run_example

import ansorlite as al
from support import quantized
from support.c_client import StandIn, build_driver


@pytest.mark.parametrize(
    "make",
    [
        lambda: quantized.requantized_product(20, 32, 64),
        lambda: quantized.requantized_product(20, 32, 64, quantized.FP8, (0, 0)),
        lambda: quantized.quantized_attention(16, 32),
        lambda: quantized.packed_product(1, 32, 256),
    ],
)
def test_narrow_types_are_exported(make, device, tmp_path):
    file, _ = make()
    model = al.compile(file, device=device, target="h100" if device == "cpu" else None)
    model.export(folder := tmp_path / "export", name="m")
    driver = build_driver(tmp_path / "driver.so") if device == "cpu" else None
    stand_in = driver and StandIn(driver, model.contents())
    assert run_example(folder, stand_in, driver) == 0
    assert not (stand_in and stand_in.errors)
