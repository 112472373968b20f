"""The closing message of an fp32 run estimates what a narrower precision would gain."""

from dataclasses import replace

import ansorlite as al
from ansorlite.cost_model.precision_gains import precision_gains
from ansorlite.plan.target import TARGETS


def gains(times):
    return precision_gains(times, dict.fromkeys(times, 1), TARGETS["h200"])


def test_a_large_product_gains_about_what_was_measured_for_it():
    product = al.tasks.matmul(6144, 1024, 4096, dtype="float32").definition
    found = gains({product: product.flops / 88e6})  # At 353 TFLOP/s in tf32, and 688 in fp16.
    assert 0.6 * 353 / 88 < found["tf32"] < 353 / 88
    assert 0.6 * 688 / 88 < found["fp16"] < 688 / 88


def test_a_launch_gains_nothing_and_other_precisions_get_no_advice():
    product = al.tasks.matmul(16, 16, 16, dtype="float32").definition
    assert gains({product: 2.0}) == {"tf32": 1.0, "fp16": 1.0}
    assert gains({replace(product, precision="tf32"): 9.0}) == {}
    assert gains({al.tasks.matmul(64, 64, 64).definition: 9.0}) == {}
