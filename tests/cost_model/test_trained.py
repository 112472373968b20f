"""Models that are trained ahead of a run: the shipped one, and a user's own."""

import itertools
import json
import math
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import xgboost

import ansorlite as al
from ansorlite.cost_model import trained
from ansorlite.cost_model.examples import COLUMNS, describe, estimates, examples_of, logged_nest
from ansorlite.cost_model.model import CostModel
from ansorlite.cost_model.trained import Trained
from ansorlite.plan.log import Log, line_of, read
from ansorlite.plan.records import Record
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.search.evolution import Evolution
from ansorlite.sketches.space import Space
from benchmarks import collect, corpus, retraining
from benchmarks.cost_model import MEASUREMENTS, scores
from support import stand_ins

H100 = TARGETS["h100"]


def made_up(size, count, target=H100):
    """Records in which two warps are best, whatever the analytical estimate says."""
    space, random = Space(al.tasks.matmul(size, size, 256).definition, target), Random(size)
    for candidate in (space.sample(random) for _ in range(count)):
        where = target.name, "triton", str(candidate.schedule)
        yield Record(space.definition, candidate.schedule, *where, "ok", (candidate.nest.warps**2,))


@pytest.fixture(scope="module")
def own():
    return Trained.on(*examples_of([*made_up(128, 300), *made_up(512, 300)]))


def test_a_users_model_steers_the_search_on_a_shape_that_it_never_saw(own, ray, tmp_path):
    (path := tmp_path / "own.ubj").write_bytes(own.to_bytes())
    task = al.tasks.matmul(256, 256, 256)
    assert "warps=2" in al.auto_schedule(task, cost_model=path, device="cpu").schedule


def test_failures_are_predicted_and_get_no_trials_however_fast_they_look(tmp_path):
    def doomed(schedule):
        return schedule.knobs["descriptors"] == "none"

    records = [
        replace(record, outcome="crash", times_us=()) if doomed(record.schedule) else record
        for record in [*made_up(128, 200), *made_up(512, 200)]
    ]
    (path := tmp_path / "own.ubj").write_bytes(Trained.on(*examples_of(records)).to_bytes())
    model = CostModel(0, Trained.load(path))
    space = Space(al.tasks.matmul(256, 256, 256).definition, H100)
    draws = [space.sample(Random(seed)) for seed in range(100)]
    risks = model.risks([describe(candidate.nest) for candidate in draws])
    assert list(risks > 0.5) == [doomed(candidate.schedule) for candidate in draws]
    search = Evolution(space, model, 0)
    _, *proposed = (candidate for _ in range(20) for candidate in search.propose(8))
    assert len(proposed) == 159
    assert not any(doomed(candidate.schedule) for candidate in proposed)


def test_a_stored_model_finds_its_columns_after_features_have_changed(own, monkeypatch, tmp_path):
    (path := tmp_path / "own.ubj").write_bytes(own.to_bytes())
    rows = np.stack([example.row for example in examples_of(made_up(256, 20))[0]])
    order = [0, *range(len(COLUMNS) - 1, 0, -1)]
    monkeypatch.setattr(trained, "COLUMNS", (*(COLUMNS[n] for n in order), "new"))
    changed = np.pad(rows[:, order], [(0, 0), (0, 1)])
    np.testing.assert_array_equal(Trained.load(path).predict_logs(changed), own.predict_logs(rows))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b"", "is not a cost model"),
        (lambda b: b[: len(b) // 2], "is not a cost model, or is damaged"),
        (lambda b: b'{"ansorlite":1,"kind":"trial"}\n', "is not a cost model"),
    ],
)
def test_a_file_that_is_no_model_is_refused(own, damage, message, tmp_path):
    (path := tmp_path / "own.ubj").write_bytes(damage(own.to_bytes()))
    with pytest.raises(al.Error, match=message):
        al.auto_schedule(al.tasks.matmul(8, 8, 8), cost_model=path, device="cpu")


def test_a_model_of_a_later_format_is_refused(own, monkeypatch, tmp_path):
    (path := tmp_path / "own.ubj").write_bytes(own.to_bytes())
    monkeypatch.setattr(trained, "FORMAT", 0)
    with pytest.raises(al.Error, match="has format 1: upgrade"):
        Trained.load(path)


def test_a_model_that_is_cut_or_changed_anywhere_never_reaches_xgboost(own, monkeypatch, tmp_path):
    whole, random, path = own.to_bytes(), Random(0), tmp_path / "own.ubj"
    assert xgboost.Booster(model_file=bytearray(whole)).num_features() == len(COLUMNS)
    monkeypatch.setattr(xgboost, "Booster", lambda **_: pytest.fail("it was parsed"))
    places = random.sample(range(whole.index(b"sha256:") + 7, len(whole)), 100)
    cut = (whole[:n] for n in [*range(300), *places])
    changed = (whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in places)
    for content in itertools.chain(cut, changed):
        path.write_bytes(content)
        with pytest.raises(al.Error, match="is not a cost model, or is damaged"):
            Trained.load(path)


def test_an_architecture_that_the_shipped_model_never_saw_gets_the_estimate():
    for name, is_known in ("h200", True), ("a100", False):
        row = describe(
            Space(al.tasks.matmul(512, 512, 512).definition, TARGETS[name]).candidate().nest
        )
        (predicted,) = CostModel.on(TARGETS[name]).predict_us([row])
        assert math.isclose(predicted, math.exp(row[0]), rel_tol=1e-5) != is_known


def test_trials_on_an_unknown_gpu_teach_nothing():
    with pytest.raises(al.Error, match="no measured trial"):
        examples_of(made_up(128, 3, replace(H100, name="a card")))


def test_the_shipped_model_fits_todays_features_and_has_seen_nothing_held_out():
    records = list(read(MEASUREMENTS))
    assert corpus.held_out_keys().isdisjoint(record.definition.key for record in records)
    assert MEASUREMENTS.stat().st_size < 10**7
    sample = [example for example in examples_of(records[::60])[0] if example.latency_us]
    rows, logs = np.stack([e.row for e in sample]), np.log([e.latency_us for e in sample])
    errors = (
        np.median(abs(f(rows) - logs)) for f in (trained.shipped_model().predict_logs, estimates)
    )
    assert 3 * next(errors) < next(errors)
    assert trained.shipped_model().risks(rows).mean() < 0.01


def test_the_held_out_tasks_are_the_ones_that_were_named():
    named = json.loads(corpus.HELD_OUT.read_text())
    assert len(named) >= 20 + 2
    assert all(named[task.name] == [task.key] for task in corpus.held_out_tasks())


def test_the_training_tasks_have_narrow_groups_and_nothing_held_out():
    tasks = corpus.training_tasks(48)
    weights = [task.definition.inputs[1] for task in tasks if task.name.startswith("grouped")]
    assert len(weights) == 8 and min(w.shape[1] for w in weights) <= 4
    assert corpus.held_out_keys().isdisjoint(task.key for task in tasks)


def test_collecting_resumes_and_gives_every_task_its_trials(monkeypatch, tmp_path):
    stand_ins.pretend_everything(monkeypatch)
    monkeypatch.setattr(
        corpus, "draw_tasks", lambda _, n, *kinds: [al.tasks.softmax(64, 99 + i) for i in range(n)]
    )
    for count in "2", "3":
        collect.main(
            ["--log", str(tmp_path / "log"), "--tasks", count, "--trials", "8", "--device", "cpu"]
        )
    assert [len(trials) for trials in Log(tmp_path / "log").trials.values()] == [8, 8, 8]


def test_retraining_adds_logs_and_keeps_a_named_network_out(own, monkeypatch, tmp_path):
    old, new, banned = (list(made_up(size, 20)) for size in (64, 128, 256))
    key = banned[0].definition.key
    monkeypatch.setattr(retraining, "RESULTS", tmp_path / "nothing")
    monkeypatch.setattr(retraining, "task_keys", lambda _: {key})
    (data := tmp_path / MEASUREMENTS.name).write_text("".join(map(line_of, old)))
    (log := tmp_path / "new.jsonl").write_text("".join(map(line_of, new + banned)))
    (tmp_path / "held_out.json").write_text("{}")
    (tmp_path / "shipped.ubj").write_bytes(own.to_bytes())
    for more in ["--hold-out", "net-1"], []:
        retraining.main([str(log), "--folder", str(tmp_path), *more])
        assert set(read(data)) == {*old, *new}
    assert json.loads((tmp_path / "held_out.json").read_text()) == {"net-1": [key]}
    assert Trained.load(tmp_path / "shipped.ubj").to_bytes() != own.to_bytes()


def test_a_switch_that_a_log_does_not_name_was_off():
    space = Space(al.tasks.matmul(64, 64, 64).definition, H100)
    default = space.candidate()
    knobs = {k: x for k, x in default.schedule.answers if k != "early_loads"}
    assert default.nest.early_loads
    assert not logged_nest(space, Schedule.of("contract", knobs)).early_loads


def test_scores_of_a_perfect_and_of_a_reversed_ranking():
    times = np.arange(1.0, 33.0)
    assert scores(times * 2, times) == pytest.approx((1, 1, 1, 1))
    assert scores(-times, times) == pytest.approx((-1, 0, 32, 25))


def test_a_log_without_trials_has_no_table(tmp_path):
    (log := tmp_path / "empty.jsonl").touch()
    with pytest.raises(al.Error, match="no measured trial"):
        al.logged_trials(log)
