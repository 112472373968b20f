"""The parts of the benchmarks that need no GPU."""

import json
import os
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from types import SimpleNamespace

import pytest
import torch

import ansorlite as al
from ansorlite.plan.target import TARGETS
from ansorlite.tasks import networks
from benchmarks import budgets, corpus, curves, harness, peers, search, together
from benchmarks.networks import earlier_peer, roofline
from support import stand_ins
from support.building import program_of
from support.graphs import ints, model_of, normal


def test_the_roofline_counts_each_weight_once_and_no_table():
    weights = {"table": normal(1000, 64), "w": normal(64, 32)}
    file = model_of("e = Gather(table, i); y = MatMul(e, w)", {"i": ints(1, 2, 3)}, weights=weights)
    found = roofline(program_of(file, precision="fp16"), TARGETS["h100"])
    assert found["flops"] == 2 * 3 * 64 * 32
    assert found["bytes"] == 3 * 8 + 64 * 32 * 2 + 3 * 32 * 4


def test_a_provider_writes_into_the_tensor_that_it_is_bound_to():
    example, output = networks.example("tiny"), torch.zeros(1, 10)
    peers.on_provider(example.to_onnx(), example.inputs, output, "CPUExecutionProvider", {})()
    torch.testing.assert_close(output, example.module(*example.inputs.values()))


def test_inductor_compiles_a_candidate_before_it_takes_its_turn(monkeypatch):
    from torch._inductor import config
    from torch._inductor.runtime.benchmarking import benchmarker

    events = []

    @contextmanager
    def turn():
        events.append("turn")
        yield
        events.append("end")

    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda run, rep: events.append(rep))
    monkeypatch.setattr(torch, "compile", lambda module, mode: module)
    with config.patch(freezing=False):
        peers.compiled(partial(torch.nn.ReLU(), torch.ones(1)), "max-autotune", turn)
    benchmarker.benchmark_gpu(lambda: events.append("first call"), rep="timing")
    assert events == ["first call", "turn", "timing", "end"]


def test_the_search_study_resumes_and_measures_no_kernel_twice(ray, monkeypatch, tmp_path):
    stand_ins.pretend_to_have_a_gpu(monkeypatch)
    task = al.tasks.softmax(16, 300)
    monkeypatch.setattr(corpus, "held_out_tasks", lambda: [task])
    arms = {name: search.Arm(4 + 6 * (name == "reference"), seeds=2) for name in search.ARMS}
    monkeypatch.setattr(search, "ARMS", arms)
    for names in ["trained"], []:
        search.main([*names, "--folder", str(tmp_path), "--device", "cpu"])
    runs = {name: log.trials[task.key] for name, log in search.logs_in(tmp_path).items()}
    assert {name: len(run) for name, run in runs.items()} == {
        f"{name}-{seed}": arm.trials for name, arm in arms.items() for seed in range(2)
    }
    results, records = json.loads((tmp_path / "results.json").read_text()), [*chain(*runs.values())]
    assert sum(rate["trials"] for rate in results["rates"]) == len({r.kernel for r in records})
    best = min(filter(None, (record.latency_us for record in records)))
    assert results["tasks"][task.name]["best"] == pytest.approx(best, abs=1e-3)
    ends = curves.of_searches(search.logs_in(tmp_path), "cold")[1]["cold"][:, -1]
    for seed, end in enumerate(ends):
        assert end * best == pytest.approx(min(r.latency_us or 1e9 for r in runs[f"cold-{seed}"]))


def test_searches_are_compared_only_on_tasks_that_both_have_finished(monkeypatch):
    def log(**times):
        made = {key: [SimpleNamespace(latency_us=t) for t in own] for key, own in times.items()}
        return SimpleNamespace(trials=defaultdict(list, made))

    monkeypatch.setattr(search, "ARMS", dict.fromkeys(search.ARMS, search.Arm(2, seeds=1)))
    logs = {
        "reference-0": log(a=[None, 2.0]),
        "trained-0": log(a=[4.0, 3.0], b=[1.0, 1.0], c=[1.0, 1.0]),
        "cold-0": log(a=[8.0, None], b=[50.0]),
    }
    count, found = curves.of_searches(logs, "cold")
    assert count == 1 and found["trained"][0] == pytest.approx([2, 1.5])
    assert found["cold"][0] == pytest.approx([4, 4])
    assert curves.of_searches(logs, "random") == (0, {})


def test_a_replay_spends_each_recorded_trial_once_and_ends_at_the_best():
    tasks = [replace(al.tasks.softmax(8, n), weight=n) for n in (2, 3)]
    times = {tasks[0].key: [4.0, None, 1.0], tasks[1].key: [5.0] * 20 + [2.0]}
    log = SimpleNamespace(
        trials={key: [SimpleNamespace(latency_us=t) for t in own] for key, own in times.items()}
    )
    for runs in curves.of_schedulers(tasks, log).values():
        assert set(runs[:, 3:].flat) == {(2 * 1 + 3 * 5) / 8, 1} and (runs[:, 23:] == 1).all()
        assert 3 < curves.trials_to_come_within(runs, 0.05) <= 24


def test_the_study_of_budgets_resumes_and_times_each_model_at_its_own_sizes(monkeypatch, tmp_path):
    stand_ins.pretend_everything(monkeypatch)
    example = networks.Example(torch.nn.Linear(16, 16).eval(), {"x": torch.randn(2, 16)})
    runs = {
        "none": budgets.Arm([], {"batch": (1, 4)}),
        "one": budgets.Arm([1], {"batch": 1}),
        "three": budgets.Arm([1, 100], {"batch": 3}),
        "more": budgets.Arm([2], {"batch": 1}, after="one"),
    }
    study = budgets.Study(lambda: example, runs, [{"batch": 1}, {"batch": 3}])
    tune, sittings = al.tune_network, []

    def briefly(file, seconds, **settings):
        sittings.append(seconds)
        return tune(file, trials=4, device="cpu", **settings)

    def timed(models, inputs):
        return {name: {"us": 3 if name == "none" else 2} for name in models}

    monkeypatch.setattr(budgets, "STUDIES", {"row": study})
    monkeypatch.setattr(budgets, "time_models", timed)
    monkeypatch.setattr(al, "tune_network", briefly)
    monkeypatch.setattr(al, "compile", partial(al.compile, device="cpu"))
    monkeypatch.setattr(harness, "_card", lambda: "pretended")
    arguments = ["--results", str(tmp_path / "r.json"), "--log", str(tmp_path / "log.jsonl")]
    budgets.main([*arguments, "--seconds", "90"])
    assert sittings == [1, 1]
    budgets.main(arguments)
    assert sittings == [1, 1, 100, 2]
    one, more = ((tmp_path / f"log-row-{name}.jsonl").read_text() for name in ("one", "more"))
    assert more.startswith(one) and len(more) > len(one) > 0
    times = json.loads((tmp_path / "r.json").read_text())["row"]["times"]
    assert {size: {n: x["of_best"] for n, x in row.items()} for size, row in times.items()} == {
        "1": {"none": 1.5, "one": 1, "more": 1},
        "3": {"none": 1.5, "three": 1},
    }
    assert all(0 < x["error"] < 3e-3 for row in times.values() for x in row.values())
    with pytest.raises(SystemExit, match="beyond its tolerance"):
        budgets.relative_errors({"wrong": lambda x: x}, example, [normal(2, 16)])


def row_named(name, turn):
    with turn():
        if name == "dies":
            os._exit(1)
    return name.upper


def test_a_row_that_dies_with_the_lock_costs_only_itself():
    rows = dict(together.measure_rows(row_named, ["dies", "a", "b"], jobs=2))
    assert rows == {"dies": None, "a": "A", "b": "B"}


def test_the_search_study_averages_ratios_and_hides_no_failure():
    first = {"best": 2, "default": [8], "no trials": [None], "short": [2, 4]}
    second = {"best": 10, "default": [10], "no trials": [10], "short": [10, 80]}
    found = search.losses({"first": first, "second": second})
    assert found == {"default": 2, "no trials": float("inf"), "short": 2}


def test_an_earlier_peer_is_taken_only_from_the_same_card_and_torch(monkeypatch, tmp_path):
    times = {"eager": {"us": 9}, "compiled": {"us": 7}}
    row = {"card": "H100", "versions": {"torch": torch.__version__}, "times": times}
    (path := tmp_path / "r.json").write_text(json.dumps({"a": row, "b": row | {"card": "H200"}}))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    assert earlier_peer(path, "a") == {"compiled": {"us": 7, "beside_eager_us": 9}}
    assert earlier_peer(path, "c") == earlier_peer(None, "a") == {}
    with pytest.raises(SystemExit, match="another card"):
        earlier_peer(path, "b")
