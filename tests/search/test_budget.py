"""`seconds` on a pretended clock, which only compiling, measuring and checking advance."""

import warnings
from collections import Counter, defaultdict

import numpy as np
import pytest

import ansorlite as al
from ansorlite.compiler.database import Database
from ansorlite.compiler.importing import import_whole
from ansorlite.compiler.network import open_network
from ansorlite.measure.bench import Measurement
from ansorlite.plan.target import TARGETS
from ansorlite.search.budget import Budget
from ansorlite.search.evolution import Evolution
from ansorlite.search.in_network import NetworkTuner
from ansorlite.search.run import Run
from ansorlite.search.settings import Settings
from support import stand_ins
from support.graphs import model_of, normal

WIDTHS = 256, 512, 8, 9, 10, 11, 12
#: Its first product is called three times, and the rest are tiny.
NETWORK = model_of(
    "a = MatMul(x, w); b = MatMul(a, w); h0 = MatMul(b, w);"
    + ";".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(len(WIDTHS) - 1)),
    {"x": [16, 256]},
    f"h{len(WIDTHS) - 1}",
    {"w": normal(256, 256) / 16}
    | {f"w{n}": normal(*WIDTHS[n : n + 2]) / WIDTHS[n] ** 0.5 for n in range(len(WIDTHS) - 1)},
)


@pytest.fixture
def clock(monkeypatch):
    now = Counter()

    def taking(seconds, function):
        def timed(*given, **more):
            now["seconds"] += seconds
            return function(*given, **more)

        return timed

    def measure(self, definition, spec, *_):
        return Measurement("ok", (stand_ins.made_up_us(spec) * (1 + definition.flops / 1e5),) * 3)

    times = taking(0.2, stand_ins.PretendGpuWorker.time_networks)
    stand_ins.pretend_everything(monkeypatch, measure=taking(0.02, measure), time_networks=times)
    builder = stand_ins.PretendBuilder
    monkeypatch.setattr(builder, "build", taking(0.4, builder.build))
    monkeypatch.setattr(builder, "call", taking(0.2, builder.call))
    monkeypatch.setattr(
        "ansorlite.compiler.assembly.check_kernel", taking(0.1, lambda *_, **__: None)
    )
    monkeypatch.setattr("ansorlite.search.environment.cores", lambda: 1)
    monkeypatch.setattr(
        "ansorlite.search.jobs.NetworkJob.compare", taking(2, lambda *_, **__: None)
    )
    monkeypatch.setattr(Run, "elapsed", property(lambda _: now["seconds"]))
    return now


@pytest.mark.parametrize("seconds", [16, 60])
def test_the_time_is_kept_and_spent_on_the_tasks_that_matter(seconds, clock):
    stages = {}

    def note(status):
        stages.setdefault(status.stage, status.trials)

    with warnings.catch_warnings(action="error", category=UserWarning):
        report = al.tune_network(NETWORK, seconds=seconds, device="cpu", progress=note).report
    assert 0.9 * seconds <= clock["seconds"] <= 1.1 * seconds
    trials = {task.weight * (task.after_us or 0): task.trials for task in report.tasks}
    if seconds == 60:
        assert trials[max(trials)] >= 3 * trials[min(trials)] > 0
        assert len(report.history) > 1.3 * stages["choosing inside the network"]


def test_with_few_trials_for_each_task_its_rounds_double(clock, monkeypatch):
    rounds, propose = defaultdict(list), Evolution.propose

    def noted(self, count):
        rounds[self].append(count)
        return propose(self, count)

    monkeypatch.setattr(Evolution, "propose", noted)
    al.tune_network(NETWORK, trials=56, device="cpu")
    assert max(rounds.values(), key=len)[:4] == [2, 2, 4, 8]


def test_no_contest_begins_once_the_time_is_up(clock, monkeypatch):
    contest, timed, after = NetworkTuner._contest_whole, NetworkTuner.times, []

    def delayed(self, with_tracks):
        """As if the machine had been busy with something else."""
        clock["seconds"] = max(clock["seconds"], 58)
        after.append("delay")
        contest(self, with_tracks)

    def noted(self, versions, rounds, *until):
        after.extend([rounds] * bool(after))
        return timed(self, versions, rounds, *until)

    monkeypatch.setattr(NetworkTuner, "_contest_whole", delayed)
    monkeypatch.setattr(NetworkTuner, "times", noted)
    assert al.tune_network(NETWORK, seconds=60, device="cpu").report.after_us
    assert after == ["delay", 21]


def test_too_short_a_time_is_said_at_the_start_and_buys_one_kernel_for_each_task(clock):
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="too short"):
        al.tune_network(NETWORK, seconds=2, device="cpu")
    assert not clock["seconds"]
    with pytest.warns(
        UserWarning, match=r"2 s is too short: .* each of 7 tasks will take about \d+ s"
    ):
        model = al.tune_network(NETWORK, seconds=2, device="cpu")
    assert not model.report.history and len(model.executable.package.binaries) >= 7
    assert clock["seconds"] < 12


def test_without_a_gpu_it_is_kept_too(clock, monkeypatch):
    monkeypatch.setattr("ansorlite.runtime.machine.Machine.has_gpu", False)

    def check_sample(*_):
        clock["seconds"] += 0.3

    monkeypatch.setattr("ansorlite.measure.bench.Bench.check_sample", check_sample)
    report = al.tune_network(NETWORK, seconds=13, device="cpu").report
    assert clock["seconds"] <= 14.3 and all(task.trials for task in report.tasks)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_the_checks_of_a_large_quantized_network_are_counted(is_quantized):
    steps = "q = QuantizeLinear(x, s); a = DequantizeLinear(q, s)" if is_quantized else "a = Abs(x)"
    file = model_of(f"{steps}; y = Relu(a)", {"x": [1 << 28]}, weights={"s": np.float32(0.1)})
    program = import_whole(open_network(file)).program
    run = Run(Settings(seconds=20), Database(TARGETS["h100"]))
    with warnings.catch_warnings(record=True, action="always") as said:
        Budget(run, [program], tasks=1, cores=16, checkers=1).warn_if_short([program])
    assert ["20 s is too short" in str(x.message) for x in said] == [True] * is_quantized
