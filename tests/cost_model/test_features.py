from random import Random

import numpy as np
import pytest

import ansorlite as al
from ansorlite.cost_model.examples import describe
from ansorlite.cost_model.features import features
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.runtime.build import build
from ansorlite.sketches.space import Space
from support import zoo


def test_a_matmuls_work_is_what_one_counts_by_hand():
    knobs = {"block_m": 128, "block_n": 64, "block_k": 32, "split": 2, "stages": 3, "warps": 4}
    space = Space(al.tasks.matmul(200, 512, 1024).definition, TARGETS["h100"])
    found = features(space.candidate(Schedule.of("contract", knobs)).nest)
    assert (found.programs, found.steps) == (2 * 8 * 2, 16)
    assert found.tensor_flops == 2 * 128 * 64 * 512
    assert found.read_bytes == 2 * (128 + 64) * 512
    assert found.shared_bytes == 3 * 2 * (128 + 64) * 32
    assert found.useful == 200 / 256


@pytest.mark.parametrize(
    ("block_m", "block_n", "warps", "split"), [(64, 32, 4, 1), (128, 128, 8, 1), (64, 256, 4, 4)]
)
def test_register_pressure_is_near_what_the_assembler_gives(block_m, block_n, warps, split):
    knobs = {"block_m": block_m, "block_n": block_n, "warps": warps, "split": split, "block_k": 32}
    space = Space(al.tasks.matmul(256, 256, 2048).definition, TARGETS["h100"])
    candidate = space.candidate(Schedule.of("contract", knobs))
    found, binary = features(candidate.nest), build(candidate.spec, 90)
    assert min(found.registers, 255) == pytest.approx(binary.registers, rel=0.35)
    assert (found.register_share > 0.8) == (binary.registers > 200)


@pytest.mark.parametrize("name", zoo.NAMES)
def test_every_schedule_has_finite_features_and_a_legal_launch(name):
    space, random = Space(zoo.build(name)[0].definition, TARGETS["a100"], chained=True), Random(0)
    for nest in (space.sample(random).nest for _ in range(40)):
        assert np.isfinite(describe(nest)).all()
        assert nest.warps in (1, 2, 4, 8, 16, 32)


def test_odd_numbers_of_copies_still_get_a_power_of_two_of_warps():
    task, random = al.tasks.conv2d(32, 28, 28, 128, 128, 3, padding=1, groups=128), Random(0)
    space = Space(task.definition, TARGETS["h100"])
    knobs = {"block_m": 8, "block_n": 128, "block_r": 1, "unroll_r": True, "copies": 7}
    assert space.candidate(Schedule.of("reduce", knobs), random).options["warps"] == (4, 8, 16)
