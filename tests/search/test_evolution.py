"""The search against a made-up landscape that the analytical estimate knows nothing of."""

import math
from random import Random

import numpy as np

import ansorlite as al
from ansorlite.cost_model.examples import describe
from ansorlite.cost_model.model import CostModel
from ansorlite.plan.target import TARGETS
from ansorlite.search.evolution import Evolution, crossover, mutate
from ansorlite.sketches.space import Space

SPACE = Space(al.tasks.matmul(1024, 1024, 1024).definition, TARGETS["h100"])
BEST = {"block_m": 32, "block_n": 128, "block_k": 32, "warps": 8, "stages": 5, "group": 4}


def landscape(candidate):
    knobs = candidate.schedule.knobs
    return 5 * (
        1 + sum(abs(math.log2(knobs.get(name, 1) / best)) for name, best in BEST.items()) / 3
    )


def search(seed, rounds, learn=True):
    model = CostModel(seed)
    evolution, tried = Evolution(SPACE, model, seed), []
    for _ in range(rounds):
        for candidate in evolution.propose(8):
            tried.append(candidate)
            evolution.observe(candidate, landscape(candidate))
        if learn:
            model.retrain()
    return tried


def test_the_search_is_seeded_starts_from_the_default_and_repeats_no_kernel():
    first, again, other = ([c.spec.digest for c in search(seed, 4)] for seed in (1, 1, 2))
    assert first == again != other
    assert first[0] == SPACE.candidate().spec.digest
    assert len(set(first)) == len(first) == 32


def test_learning_beats_both_random_search_and_evolution_on_the_estimate_alone():
    def best(candidates):
        return min(map(landscape, candidates))

    seeds = range(3)
    learnt = np.mean([best(search(seed, 12)) for seed in seeds])
    unlearnt = np.mean([best(search(seed, 12, learn=False)) for seed in seeds])
    drawn = np.mean(
        [best(SPACE.sample(random) for _ in range(96)) for random in map(Random, seeds)]
    )
    assert learnt < min(unlearnt, drawn)
    assert learnt < 1.15 * 5


def test_the_model_ranks_schedules_that_it_has_not_seen_and_learns_failures():
    random, model = Random(0), CostModel()
    candidates = [SPACE.sample(random) for _ in range(500)]
    fails = np.array([c.schedule.knobs["descriptors"] == "all" for c in candidates])
    rows, times = [describe(c.nest) for c in candidates], np.array(list(map(landscape, candidates)))
    for row, time, failed in list(zip(rows, times, fails, strict=True))[:400]:
        model.observe("task", row, None if failed else time)
    assert model.is_stale
    model.retrain()
    assert not model.is_stale
    predicted, times, fails = model.predict_us(rows[400:]), times[400:], fails[400:]
    assert np.corrcoef(predicted[~fails], times[~fails])[0, 1] > 0.75
    assert np.median(predicted[fails]) > 1.3 * np.median(predicted[~fails])


def test_a_mutant_is_near_its_parent_and_a_cross_takes_from_both():
    random = Random(0)
    first, second = SPACE.sample(random), SPACE.sample(random)
    for _ in range(30):
        changed = set(mutate(first, random).answers) - set(first.schedule.answers)
        assert 1 <= len(changed) <= 3
    children = {crossover(first.schedule, second.schedule, random) for _ in range(30)}
    assert all(
        set(c.answers) <= {*first.schedule.answers, *second.schedule.answers} for c in children
    )
    assert len(children - {first.schedule, second.schedule}) > 10
