import os
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
from typer.testing import CliRunner

import ansorlite as al
from ansorlite.cli.main import app
from ansorlite.compiler.database import Database
from ansorlite.cost_model.trained import Trained
from ansorlite.plan.kernel import toolchain
from ansorlite.plan.launching import PLAIN
from ansorlite.plan.log import Log, line_of, read
from ansorlite.plan.records import NetworkRecord, Record
from ansorlite.plan.schedule import Schedule
from ansorlite.plan.target import TARGETS
from ansorlite.sketches.space import Space

DEFINITION, SCHEDULE = al.tasks.matmul(64, 64, 64).definition, Schedule.of("contract", {})
WHERE = TARGETS["h100"].name, "triton-3"


def trial(kernel, time):
    return Record(DEFINITION, SCHEDULE, *WHERE, kernel, "ok", (time,))


OLD = [
    *(trial(kernel, time) for kernel, time in zip("abcde", (1.0, 2.0, 3.0, 4.0, 5.0), strict=True)),
    NetworkRecord("net", *WHERE, (SCHEDULE,), ("d",), (9.0,), (PLAIN,)),
]
NEW = [
    replace(trial("a", 1.0), outcome="wrong", times_us=()),
    replace(trial("f", 1.0), outcome="too_large", times_us=()),
    replace(trial("c", 7.0), gpu="[red]another card"),
    NetworkRecord("net", *WHERE, (SCHEDULE,), ("e",), (9.5,), (PLAIN,)),
]


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").write_text("".join(map(line_of, OLD)))
    (tmp_path / "new").write_text("".join(map(line_of, OLD[:2] + NEW)))
    return lambda line: CliRunner().invoke(app, ["log", *line.split()], catch_exceptions=False)


@pytest.mark.parametrize("name", ["both", "both.gz", "both.xz"])
def test_merging_keeps_each_record_once_and_in_order(log, tmp_path, name):
    log(f"merge old new -o {name}")
    assert list(read(tmp_path / name)) == OLD[2:] + OLD[:2] + NEW
    if "." in name:
        with pytest.raises(al.Error, match="is compressed"):
            Log(name).check_writable()
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
        with pytest.raises(al.Error, match="cannot read the log"):
            Log(name)


def test_pruning_keeps_the_fastest_the_chosen_and_the_failures(log, tmp_path):
    log("prune old new --keep 1 -o best")
    assert list(read(tmp_path / "best")) == [OLD[4], *OLD[:2], *NEW]


@pytest.mark.parametrize("command", ["merge", "prune --keep 1"])
def test_a_rewritten_log_gives_the_same_first_choice(log, tmp_path, command):
    space, random = Space(DEFINITION, TARGETS["h100"], chained=True), Random(0)
    candidates = [space.sample(random) for _ in range(4)]
    for number in range(60):
        records = []
        for candidate in random.choices(candidates, k=8):
            gpu = TARGETS[random.choice(["h100", "h100", "h200"])].name
            kernel = random.choice([candidate.spec.digest] * 3 + [f"old {candidate.spec.digest}"])
            outcome = random.choice(["ok", "ok", "ok", "crash", "timeout"])
            times = (random.uniform(1, 9),) * (outcome == "ok")
            facts = gpu, toolchain(), kernel, outcome, times
            records.append(Record(DEFINITION, candidate.schedule, *facts))
        (tmp_path / "in").write_text("".join(map(line_of, records)))
        log(f"{command} in -o {number}")
        before, after = Log("in"), Log(str(number))
        failures = {
            k: v
            for k, v in Database(space.target, before).verdicts(DEFINITION).items()
            if v != "ok"
        }
        assert failures.items() <= Database(space.target, after).verdicts(DEFINITION).items()
        picks = [
            next((c.spec.digest for c, _ in Database(space.target, x).valid_records(space)), None)
            for x in (before, after)
        ]
        assert picks[0] == picks[1]


def test_a_log_can_come_through_a_pipe():
    source, sink = os.pipe()
    with open(sink, "w") as file:
        file.write("".join(map(line_of, OLD)))
    with open(source):
        assert list(read(Path(f"/dev/fd/{source}"))) == OLD


def test_showing_gives_the_best_time_that_still_stands(log):
    rows = [line.split() for line in log("show old new").stdout.splitlines()[3:-1]]
    assert sorted(row[-3:] for row in rows)[::-1] == [
        ["7", "2", "2.00"],
        ["2", "0", "9.00"],
        ["1", "0", "7.00"],
    ]
    assert "[red]another" in rows[2]


def test_training_writes_a_model(log):
    assert "trained on 7 trials" in log("train old new -o own.ubj").stdout
    assert Trained.load("own.ubj").architectures == [90]


@pytest.mark.parametrize(
    ("line", "message"),
    [("prune old -o old", "old exists"), ("merge old gone -o out", "cannot read")],
)
def test_a_command_that_fails_changes_no_file(log, tmp_path, line, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(al.Error, match=message):
        log(line)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
