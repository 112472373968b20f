"""The climb, on made-up landscapes whose best point no single knob leads to."""

from random import Random

import numpy as np
import pytest

import ansorlite as al
from ansorlite.cost_model import climbing
from ansorlite.cost_model.examples import COLUMNS
from ansorlite.frontend.operators.windows import conv
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.sketches.space import Space


class Landscape:
    def __init__(self, cost):
        self.cost = cost

    def costs(self, rows):
        return self.cost(**dict(zip(COLUMNS, np.stack(rows).T, strict=True)))


@pytest.fixture(autouse=True)
def without_luck(monkeypatch):
    monkeypatch.setattr(climbing, "_DRAWS", 0)


def test_it_follows_a_valley_of_tiles_with_one_area():
    def cost(block_rows, block_columns, **_):
        return 20 + 99 * (block_rows * block_columns != 4096) + np.log2(block_rows)

    space = Space(al.tasks.matmul(1024, 1024, 1024).definition, TARGETS["h100"])
    start = space.candidate(Schedule.of("contract", {"block_m": 128, "block_n": 32}))
    best = climbing.hill_climb(space, Landscape(cost), Random(0), [start])[0].candidate.schedule
    assert (best.knobs["block_m"], best.knobs["block_n"]) == (16, 256)


def test_a_sketch_that_starts_a_little_behind_is_climbed_too():
    def cost(lines, copies, **_):
        return np.where(lines, 10, np.where(copies == 4, 5, 12 - copies / 2))

    x, w = al.define.placeholder((1, 20, 20, 64)), al.define.placeholder((64, 1, 5, 5))
    y = conv(x.transpose(0, 3, 1, 2), w, pads=[2] * 4, group=64).transpose(0, 2, 3, 1)
    space = Space(al.tasks.define([x, w], y).definition, TARGETS["h100"])
    assert space.sketches == ("window", "reduce")
    start = space.candidate(Schedule.of("reduce", {"copies": 1}))
    best = climbing.hill_climb(space, Landscape(cost), Random(0), [start])[0].candidate.schedule
    assert (best.sketch, best.knobs["copies"]) == ("reduce", 4)
