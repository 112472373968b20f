from collections import Counter
from dataclasses import replace

import pytest

import ansorlite as al
from ansorlite.tasks.scheduler import Offer, TaskScheduler

LIGHT, HEAVY, STUCK = (al.tasks.matmul(64, 64, depth) for depth in (64, 65, 66))
HEAVY = replace(HEAVY, weight=10)


def spend(tasks, latency, rounds=60, **options):
    """Trials by task, and the network's latency in the end, for made-up learning curves."""
    scheduler, trials = TaskScheduler(tasks, **options), Counter()
    for _ in range(rounds):
        if (task := scheduler.pick()) is None:
            break
        scheduler.grant(task.key, 8)
        for _ in range(8):
            trials[task] += 1
            scheduler.observe(task.key, latency(task, trials[task]))
    return trials, sum(state.task.weight * state.best for state in scheduler.progress.values())


def improving(task, trials):
    return 10 + 100 / trials**0.5


def test_trials_follow_weight_and_beat_round_robin():
    trials, total = spend([LIGHT, HEAVY], improving)
    even, baseline = spend([LIGHT, HEAVY], improving, strategy="round-robin")
    assert even[LIGHT] == even[HEAVY]
    assert trials[HEAVY] > 3 * trials[LIGHT]
    assert total < baseline


@pytest.mark.parametrize("tasks", [[STUCK, LIGHT], [LIGHT, STUCK]])
def test_of_two_equally_fast_tasks_the_one_that_still_improves_goes_next(tasks):
    scheduler = TaskScheduler(tasks)
    for trial in range(41):
        scheduler.observe(STUCK.key, 20.0)
        scheduler.observe(LIGHT.key, 24 - trial / 10)
    assert scheduler.pick() is LIGHT


def test_early_stopping_retires_tasks_and_then_the_run():
    trials, _ = spend(
        [STUCK, LIGHT], lambda t, n: max(50 - n, 10 if t is LIGHT else 49), early_stopping=20
    )
    assert trials == {STUCK: 24, LIGHT: 64}


ROWS = al.tasks.softmax(64, 64)


@pytest.mark.parametrize(
    ("producer", "producer_us", "fused_us", "expected"),
    [(ROWS, 30, 5, "none"), (ROWS, 2, 20, 16), (ROWS, 2, 8, "many"), (LIGHT, 100, 120, 16)],
)
def test_a_fusion_gets_trials_where_launches_dominate_or_products_chain_while_it_has_hope(
    producer, producer_us, fused_us, expected
):
    times = {producer: producer_us, STUCK: 5.0, HEAVY: fused_us}
    offer = Offer((HEAVY.key,), (producer.key, STUCK.key), (ROWS.key,) * (producer is ROWS))
    trials, _ = spend(list(times), lambda task, _: times[task], optional={HEAVY.key: [offer]})
    assert ("many" if trials[HEAVY] > 100 else trials[HEAVY] or "none") == expected


def test_a_task_that_only_fails_does_not_starve_the_others():
    trials, _ = spend([STUCK, LIGHT], lambda task, n: None if task is STUCK else 5.0)
    assert trials[STUCK] == 32


def test_no_task_runs_ahead_while_others_wait_for_their_first_result():
    scheduler = TaskScheduler([LIGHT, HEAVY])
    scheduler.observe(LIGHT.key, 5.0)
    for _ in range(10):
        scheduler.grant(scheduler.pick().key, 8)
    assert scheduler.progress[HEAVY.key].granted == 40
