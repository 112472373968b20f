"""A user's rule, cost model, policy, callback and workload. None can be imported by a worker."""

import json
from random import Random

import numpy as np
import pytest
import torch

import ansorlite as al
from ansorlite.compiler.rebuilding import print_for
from ansorlite.measure.bench import Bench, Measurement
from ansorlite.plan.kernel import toolchain
from ansorlite.plan.log import Log
from ansorlite.plan.records import Record
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.runtime import interpreter
from ansorlite.runtime.build import build
from ansorlite.runtime.machine import open_device
from ansorlite.sketches.space import Space
from ansorlite.tasks.workloads import WORKLOADS
from support import stand_ins
from support.graphs import by_onnxruntime, model_of, normal, relative_error
from support.triangular import skip_zero_blocks, triangular_product

H100, OWN = TARGETS["h100"], "rule:skip_zero_blocks"


def space_of(task):
    return al.space_of(task, rules=[skip_zero_blocks])


@pytest.fixture
def pretending(monkeypatch):
    def measure(self, definition, spec, binary, cold, thorough):
        return Measurement("ok", (stand_ins.made_up_us(spec),) * 3)

    stand_ins.pretend_everything(monkeypatch, measure=measure)


def test_the_rule_is_right_for_any_knobs_and_compiles():
    task, random = triangular_product(150, 40), Random(0)
    space, bench = space_of(task), Bench(task.definition, open_device("cpu"))
    for _ in range(8):
        spec = space.candidate(Schedule(OWN), random).spec
        assert bench.check(spec, None) is None, spec.source
    large = space_of(triangular_product(4096, 4096)).candidate(Schedule(OWN))
    assert build(large.spec, 90).misfit(H100) is None
    for other in al.tasks.matmul(64, 64, 64), al.tasks.softmax(4, 64):
        assert OWN not in space_of(other).sketches


def test_the_rule_reads_about_half_of_what_the_built_in_sketch_does(monkeypatch):
    task, loads, load = triangular_product(512, 16), [], interpreter._Memory.load
    monkeypatch.setattr(
        interpreter._Memory, "load", lambda *a, **k: loads.append(1) or load(*a, **k)
    )
    bench, counts = Bench(task.definition, open_device("cpu")), []
    for sketch in "contract", OWN:
        schedule = Schedule.of(sketch, {"block_m": 64, "block_k": 64, "split": 1})
        assert bench.check(space_of(task).candidate(schedule).spec, None) is None
        counts.append(len(loads))
        loads.clear()
    assert counts == [2 * 8 * 8, 2 * sum(range(1, 9))]


@pytest.mark.gpu
def test_the_rules_kernels_are_checked_and_timed_on_the_gpu(ray):
    kernel = al.auto_schedule(triangular_product(1024, 1024), 8, rules=[skip_zero_blocks])
    assert any(trial.latency_us for trial in kernel.history if trial.schedule.startswith(OWN))
    a, b = (torch.randn(1024, 1024, device="cuda").half() / 8 for _ in range(2))
    torch.testing.assert_close(
        kernel(a, b).float(), a.tril().float() @ b.float(), rtol=1e-2, atol=1e-2
    )


def test_changing_a_rule_changes_what_runs_and_voids_the_old_time(pretending, tmp_path):
    task, options = al.tasks.softmax(64, 64), {"log": tmp_path / "log.jsonl", "device": "cpu"}

    def version(moment):
        def wait_for_it(nest, choose):
            return al.rules.built_in(nest, choose).but(overlap=moment)

        return wait_for_it

    def own_trials(moment, trials):
        al.auto_schedule(task, trials, rules=[version(moment)], **options)
        records = Log(options["log"]).trials[task.key]
        return [record for record in records if record.schedule.sketch == "rule:wait_for_it"]

    (old,) = own_trials("first", 2)
    row = json.loads(options["log"].read_text().splitlines()[0])
    planted = row | old.to_json() | {"outcome": "ok", "times_us": [0.1, 0.2, 0.5]}
    options["log"].write_text(json.dumps(planted) + "\n")
    same = al.auto_schedule(task, 0, rules=[version("first")], **options)
    changed = al.auto_schedule(task, 0, rules=[version("late")], **options)
    assert same.schedule == changed.schedule == str(old.schedule)
    assert same.source != changed.source
    assert same.latency_us > 2  # Timed again, and not taken from the log.
    assert changed.latency_us is None
    _, new = own_trials("late", 2)
    assert new.schedule == old.schedule
    assert new.kernel != old.kernel


def test_a_network_takes_a_rule_and_what_lacks_the_rule_says_so(pretending, tmp_path):
    x, log = {"x": normal(32, 64)}, tmp_path / "log.jsonl"
    file = model_of("y = MatMul(x, w)", x, weights={"w": normal(64, 32)})
    options = {"log": log, "device": "cpu", "precision": "fp16"}

    def reversing(nest, choose):
        return al.rules.built_in(nest, choose).but(backwards=True)

    (task,) = al.extract_tasks(file, precision="fp16")
    own = Space(task.definition, H100, chained=True, rules=[reversing]).candidate(
        Schedule.of("rule:reversing", {"block_m": 16})
    )
    facts = H100.name, toolchain(), own.spec.digest, "ok", (0.1,)
    Log(log).append(Record(task.definition, own.schedule, *facts))
    model = al.tune_network(file, trials=0, rules=[reversing], **options)
    assert model.sources == [own.spec.source]
    with pytest.warns(UserWarning, match="the rule 'reversing' made some"):
        without = al.compile(file, **options)
    assert without.sources != model.sources
    assert relative_error(without.run(x)["y"], by_onnxruntime(file, x)["y"]) < 5e-3
    model.save(tmp_path / "net.ansor")
    assert al.load(tmp_path / "net.ansor", device="cpu").sources == model.sources
    with pytest.warns(UserWarning, match="the rule 'reversing' made some"):
        (moved,) = print_for(model.executable.package.plan, TARGETS["a100"]).launches
    assert Bench(task.definition, open_device("cpu")).check(moved.spec, None) is None


def test_a_policy_a_cost_model_and_a_callback_steer_and_see_the_run(ray, monkeypatch, tmp_path):
    stand_ins.pretend_to_have_a_gpu(monkeypatch)

    def reversing(nest, choose):
        return al.rules.built_in(nest, choose).but(backwards=True)

    log, told, observed, taught = tmp_path / "log.jsonl", [], {}, []

    class FewStages:
        def predict(self, features):
            return features["stages"] + 1

        def fit(self, features, latencies_us):
            taught.append((len(features["warps"]), len(latencies_us)))

    class BestOfForty:
        def __init__(self, space, predict):
            self.space, self.predict, self.random = space, predict, Random(0)

        def propose(self, count):
            drawn = [self.space.sample(self.random) for _ in range(40)]
            return [drawn[number] for number in np.argsort(self.predict(drawn))[:count]]

        def observe(self, candidate, latency_us):
            observed[str(candidate.schedule)] = latency_us

    def on_trial(trial):
        told.append(trial)
        assert len(log.read_text().splitlines()) == len(told)

    own = {
        "cost_model": FewStages(),
        "policy": BestOfForty,
        "on_trial": on_trial,
        "rules": [reversing],
    }
    task = al.tasks.matmul(128, 32, 256)
    kernel = al.auto_schedule(task, 8, log=log, device="cpu", trials_per_round=2, **own)
    assert told == kernel.history
    assert observed == {trial.schedule: trial.latency_us for trial in told}
    defaults = Space(task.definition, H100, rules=[reversing]).defaults()
    steered = {*observed} - {str(candidate.schedule) for candidate in defaults}
    assert len(steered) == 6
    assert all("stages" not in s or "stages=1" in s or "stages=2" in s for s in steered)
    assert taught
    assert all(rows == times >= 6 for rows, times in taught)


class Negative:
    def predict(self, features):
        return -features["warps"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": skip_zero_blocks}, "rules must be a list"),
        ({"rules": [lambda nest, choose: nest]}, "a function with a name"),
        ({"rules": [skip_zero_blocks] * 2}, "the same name"),
        ({"cost_model": object()}, "cost_model must be a path, or have"),
        ({"cost_model": Negative()}, "one positive time for each"),
        ({"policy": lambda space, predict: None}, "a policy needs the methods"),
        ({"on_trial": 3}, "on_trial must be a function"),
        ({"build_timeout": 0}, "build_timeout must be a positive number"),
        ({"workspace_mb": float("nan")}, "workspace_mb must be"),
        ({"trials_per_round": 0}, "trials_per_round must be"),
    ],
)
def test_what_cannot_be_used_is_refused(pretending, options, message):
    with pytest.raises(al.Error, match=message):
        al.auto_schedule(al.tasks.softmax(4, 8), device="cpu", **options)


def test_a_log_rebuilds_a_registered_workload_by_its_name(tmp_path):
    def version(factor):
        @al.tasks.register
        def scaled(shape, dtype="float32"):
            x = al.define.placeholder(shape, dtype)
            return al.tasks.define([x], x * factor)

        return scaled

    log = Log(tmp_path / "log.jsonl")
    tasks = [version(2)((4, 8)), al.tasks.softmax(al.define.symbol("n", 1, 9), 8)]
    for task in tasks:
        facts = "a card", "triton-3", "k", "ok", (1.0,)
        log.append(Record(task.definition, Schedule("map"), *facts, workload=task.workload))
    assert al.logged_tasks(log.path) == tasks
    changed = version(3)((4, 8))
    with pytest.warns(UserWarning, match=r"scaled\(shape=\[4, 8\]\) has changed"):
        assert al.logged_tasks(log.path)[0] == changed
    del WORKLOADS["scaled"]
    assert al.logged_tasks(log.path)[0].key == tasks[0].key

    def matmul():
        pass

    with pytest.raises(al.Error, match="already has a workload named 'matmul'"):
        al.tasks.register(matmul)
