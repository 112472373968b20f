"""How often a trial launches its kernel, on a pretended clock."""

import pytest

import ansorlite as al
from ansorlite.measure.bench import Bench
from ansorlite.runtime.machine import machine_for
from ansorlite.sketches.space import Space


@pytest.mark.parametrize(
    ("us", "stall_us", "timings", "most_launches"),
    [(100, 0, 5, 13), (100, 50_000, 5, 14), (5000, 0, 3, 9), (250_000, 0, 1, 2)],
)
def test_a_slower_kernel_is_launched_less_and_one_stall_is_not_its_time(
    us, stall_us, timings, most_launches, monkeypatch
):
    machine, launches = machine_for("cpu", None, untuned=True), []

    def time_us(runs, rounds, before=None):
        count, is_first = len(runs[0]) if isinstance(runs[0], list) else 1, not launches
        launches.append(rounds * count)
        return [[count * us + stall_us * is_first] * rounds]

    monkeypatch.setattr("ansorlite.measure.bench.time_us", time_us)
    monkeypatch.setattr(type(machine.device), "record", lambda _, runs: runs)
    definition = al.tasks.softmax(4, 8).definition
    spec = Space(definition, machine.target).candidate().spec
    result = Bench(definition, machine.device).measure(spec, None, None)
    assert (result.outcome, result.times_us) == ("ok", (us,) * timings)
    assert sum(launches) <= most_launches
