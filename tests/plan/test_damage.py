"""Logs, caches and saved files under damage, a full disk, and several writers."""

import gzip
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import warnings
from contextlib import contextmanager
from dataclasses import replace
from random import Random

import pytest

import ansorlite as al
from ansorlite.plan.launching import PLAIN
from ansorlite.plan.log import Log, line_of, read
from ansorlite.plan.records import NetworkRecord, Record
from ansorlite.plan.schedule import Schedule
from ansorlite.runtime import cache, files
from support.graphs import model_of, normal

TASK, SCHEDULE = al.tasks.softmax(8, 8), Schedule.of("reduce", {"warps": 4})
TRIAL = Record(
    TASK.definition, SCHEDULE, "card", "triton-3", "k", "ok", (2.5,), "", False, TASK.workload
)
RECORDS = [
    TRIAL,
    replace(TRIAL, kernel="l", outcome="wrong", times_us=(), message='{"ansorlite":1}'),
    NetworkRecord("net", "card", "triton-3", (SCHEDULE,), ("k",), (9.5,), (PLAIN,)),
]
LINES = [line_of(record).encode() for record in RECORDS]
TEXT = b"".join(LINES)


@contextmanager
def disk_full_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "joined",
    [TEXT.rstrip() + TEXT, TEXT.rstrip() + b"\xef\xbb\xbf" + TEXT, gzip.compress(TEXT) * 2],
    ids=["no line end", "byte-order mark", "gzip"],
)
def test_two_logs_that_were_joined_read_as_both(tmp_path, joined):
    (path := tmp_path / "log").write_bytes(joined)
    assert list(read(path)) == list(read(path, {TASK.key})) == RECORDS * 2


@pytest.mark.parametrize("start", [TEXT[:5], TEXT[:200], TEXT[40 : len(LINES[0])], b"\0" * 99])
def test_a_damaged_start_costs_no_other_record(tmp_path, start):
    (path := tmp_path / "log").write_bytes(start + TEXT)
    with pytest.warns(UserWarning, match="line 1 of"):
        assert list(read(path)) == RECORDS


@pytest.mark.parametrize(
    "text",
    ['{\n  "lr": 0.1\n}\n', '{"requires": {"ansorlite": "0.1"}}\n', '{"i": [["tvm"]], "r": []}\n'],
)
def test_other_json_is_no_log(tmp_path, text):
    (path := tmp_path / "file").write_text(text)
    with pytest.raises(al.Error, match="is not a tuning log"):
        Log(path)


def with_odd_value(data, random):
    keys = list(data) if isinstance(data, dict) else range(len(data))
    key = random.choice(keys)
    if data[key] and isinstance(data[key], dict | list) and random.random() < 0.8:
        with_odd_value(data[key], random)
    else:
        data[key] = random.choice([None, True, -1, 0, 1e999, 10**30, "", "#0", "\ud800", [], {}])
    return data


def test_fuzzed_lines_are_reported_or_read_and_never_cost_a_neighbour(tmp_path):
    random, path, reported = Random(0), tmp_path / "log", 0
    for number in range(1500):
        line = bytearray(random.choice(LINES).rstrip())
        if number % 2:
            line = json.dumps(with_odd_value(json.loads(line), random)).encode()
        else:
            at = random.randrange(len(line))
            line[at : at + random.choice([0, 1, 1, 30, 9999])] = random.randbytes(
                random.randrange(3)
            )
        path.write_bytes(LINES[2] + line + b"\n" + TEXT)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            try:
                records = list(read(path))
            except al.Error as error:
                assert "upgrade it" in str(error)
                continue
        assert [records[0], *records[-3:]] == [RECORDS[2], *RECORDS]
        assert said or len(records) == 5 or not line.strip()
        assert all("skipped line" in str(warning.message) for warning in said)
        for record in records:
            json.loads(line_of(record))
        reported += bool(said)
    assert reported > 1000


def test_a_full_disk_leaves_the_log_a_saved_model_and_the_cache_as_they_were(tmp_path):
    (path := tmp_path / "log").write_bytes(TEXT)
    with disk_full_at(len(TEXT) + 100), pytest.raises(al.Error, match="cannot write to the log"):
        Log(path).append(TRIAL)
    assert path.read_bytes() == TEXT
    model = al.compile(model_of("y = Neg(x)", {"x": normal(4)}), device="cpu")
    with disk_full_at(100), pytest.raises(al.Error, match="cannot save the model"):
        model.save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], TEXT)
    with disk_full_at(100):
        cache.store(1, "a" * 20, TEXT)
    assert cache.fetch(1, "a" * 20) == b""


def write_much(path, name):
    log, content = Log(path), name.encode() * 100_000
    for number in range(150):
        log.append(replace(TRIAL, kernel=f"{name}{number}", message=name * 9000))
        cache.store(2, "0" * 20, content)
        assert cache.fetch(2, "0" * 20) in (b"a" * 100_000, b"b" * 100_000)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_processes_share_a_log_and_a_cache(tmp_path):
    fork, path = multiprocessing.get_context("fork"), tmp_path / "log"
    writers = [fork.Process(target=write_much, args=(path, name)) for name in "ab"]
    for step in "start", "join":
        for writer in writers:
            getattr(writer, step)()
    assert [writer.exitcode for writer in writers] == [0, 0]
    kernels = [json.loads(line)["kernel"] for line in path.read_text().splitlines()]
    assert sorted(kernels) == sorted(f"{name}{number}" for name in "ab" for number in range(150))


def test_what_a_killed_process_left_goes_and_what_a_living_one_holds_stays(tmp_path):
    script = f"""
from pathlib import Path
from ansorlite.runtime import files
with files.scratch_folder({str(tmp_path)!r}), files.replacing(Path({str(tmp_path)!r}, "[m]")):
    print(flush=True), input()
"""

    def next_run():
        with files.scratch_folder(os.fspath(tmp_path)), files.replacing(tmp_path / "[m]"):
            pass
        return len(list(tmp_path.iterdir()))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdout.readline()
        assert next_run() == 3
        process.send_signal(signal.SIGKILL)
        process.wait()
    assert next_run() == 1
